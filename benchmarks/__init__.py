"""Shunter beside NumPy, PyTorch and ONNX Runtime. docs/performance.md has the method and the figures."""
