"""The dtypes by name, and what the Array API standard lets a program ask about them and about the devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import DTYPES, FLOAT32, INT64, MAX_RANK, DType, parse_dtype
from shunter._errors import ArgumentError, DTypeError
from shunter._execution.placing import AUTO
from shunter._functions.calling import DTypeLike, engine_for
from shunter._layout import dense
from shunter._ops import OPS
from shunter._tensor import Tensor

__all__ = ["can_cast", "finfo", "iinfo", "isdtype", "result_type"]
_KINDS = {
    "bool": "b",
    "signed integer": "i",
    "unsigned integer": "u",
    "integral": "iu",
    "real floating": "f",
    "complex floating": "c",
    "numeric": "iufc",
}
Kind = DTypeLike | tuple[DTypeLike, ...]


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(x: Any) -> DType:
    return parse_dtype(x.dtype if isinstance(x, Tensor | np.ndarray | np.generic) else x)


def finfo(type: DTypeLike | Tensor, /) -> FloatInfo:
    """The limits of a float dtype, as Python's numbers."""
    if (dtype := _dtype_of(type)).kind != "f":
        raise DTypeError(f"finfo: {dtype} is no float; use iinfo for integers")
    limits = np.finfo(dtype)
    return FloatInfo(limits.bits, *map(float, (limits.eps, limits.max, limits.min, limits.smallest_normal)), dtype)  # type: ignore[call-arg, arg-type]


def iinfo(type: DTypeLike | Tensor, /) -> IntegerInfo:
    """The limits of an integer dtype."""
    if (dtype := _dtype_of(type)).kind not in "iu":
        raise DTypeError(f"iinfo: {dtype} is no integer; use finfo for floats")
    limits = np.iinfo(dtype)
    return IntegerInfo(limits.bits, limits.max, limits.min, dtype)


def isdtype(dtype: DTypeLike, kind: Kind) -> bool:
    """Whether it is that dtype, or of a kind such as "integral" or "real floating", or one of a tuple of those."""
    if isinstance(kind, tuple):
        return any(isdtype(dtype, each) for each in kind)
    if not isinstance(kind, str):
        return parse_dtype(dtype) == parse_dtype(kind)
    if kind not in _KINDS:
        raise ArgumentError(f"isdtype: {kind!r:.80} is no kind of dtype; the kinds are {', '.join(_KINDS)}")
    return parse_dtype(dtype).kind in _KINDS[kind]


def result_type(*arrays_and_dtypes: DTypeLike | Tensor | float) -> DType:
    """The dtype that these have in common. A Python number takes its dtype from the others."""
    numbers: list[Any] = [x for x in arrays_and_dtypes if type(x) in (bool, int, float)]
    dtypes = [_dtype_of(x) for x in arrays_and_dtypes if type(x) not in (bool, int, float)]
    if not dtypes:
        raise ArgumentError("result_type: needs at least one tensor or dtype")
    return np.result_type(*dtypes, *numbers)


def can_cast(from_: DTypeLike | Tensor, to: DTypeLike, /) -> bool:
    """Whether promotion leads from the one to the other."""
    return bool(np.can_cast(_dtype_of(from_), parse_dtype(to)))


def _computes_in(device: str, dtype: DType) -> bool:
    call = OPS["add"].describe((dense(dtype, (1,)),) * 2, ())
    return any(not backend.refusal(call) for backend in engine_for().hardware.pinned(device))


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> str:
        return AUTO

    def devices(self) -> tuple[str, ...]:
        """It waits for drivers to open."""
        hardware = engine_for().hardware
        hardware.drivers.open_all()
        return AUTO, hardware.host.id, *(device.id for device in hardware.others if not device.failure)

    def default_dtypes(self, *, device: str | None = None) -> dict[str, DType | None]:
        return {"real floating": FLOAT32, "complex floating": None, "integral": INT64, "indexing": INT64}

    def dtypes(self, *, device: str | None = None, kind: Kind | None = None) -> dict[str, DType]:
        """Those of the standard, which has no float16, that the device computes in."""
        found = [x for x in DTYPES if x.name != "float16" and (kind is None or isdtype(x, kind))]
        if device not in (None, AUTO):
            found = [x for x in found if _computes_in(str(device), x)]
        return {x.name: x for x in found}
