"""Work with other libraries: on memory that they own, or as their backend."""

from importlib import import_module
from types import ModuleType

from shunter.interop import opencl

__all__ = ["opencl"]


def __getattr__(name: str) -> ModuleType:
    if name != "onnx":  # which needs its extra
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.onnx")
