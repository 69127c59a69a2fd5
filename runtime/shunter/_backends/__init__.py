"""Devices, and the families of kernels that run on them."""
