"""The functions of the driver and of cuBLAS that native code calls, or that CuPy does not have."""

from ctypes import CDLL, c_void_p, cast
from functools import cache
from typing import Any

from cupy.cuda import driver


@cache
def function(name: str) -> Any:
    """cuBLAS has to be loaded. Its name then means the very library that CuPy uses."""
    is_cublas = name.startswith("cublas")
    return getattr(CDLL(f"libcublas.so.{driver.get_build_version() // 1000}" if is_cublas else "libcuda.so.1"), name)


def address_of(name: str) -> int | None:
    return cast(function(name), c_void_p).value
