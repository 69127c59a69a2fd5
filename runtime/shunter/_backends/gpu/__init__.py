"""What CUDA, Vulkan and OpenCL share: the memory pool, the planner and the `tiled` backend."""
