"""`shunter devices --check`: each family of kernels on each GPU, against the CPU."""
