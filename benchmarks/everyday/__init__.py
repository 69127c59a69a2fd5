"""Everyday calls against NumPy and PyTorch."""
