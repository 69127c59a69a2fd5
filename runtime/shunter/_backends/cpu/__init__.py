"""The CPU: our own kernels for each instruction set, and NumPy's BLAS."""
