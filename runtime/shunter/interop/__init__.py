"""Work on memory that other libraries own."""

from shunter.interop import opencl

__all__ = ["opencl"]
