"""The methods that NumPy's arrays have, with NumPy's arguments. Its own functions call them so in a trace."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np
import numpy.typing as npt

from shunter._dtypes import parse_dtype
from shunter._errors import ArgumentError
from shunter._execution.apply import apply_on, with_role, write_out
from shunter._execution.recording import recorder
from shunter._native import Handle, replay
from shunter._ops import OPS

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._tensor import Tensor

Axes = int | Sequence[int] | None
_ASTYPE, _RESHAPE = OPS["astype"].plain, OPS["reshape"].plain


class _Reduction(Protocol):
    def __call__(
        self, axis: Axes = None, keepdims: bool = False, *, dtype: npt.DTypeLike | None = None, out: Any = None
    ) -> Tensor: ...


def _reduction(name: str) -> _Reduction:
    op = OPS[name].plain

    def method(self: Any, axis: Any = None, keepdims: bool = False, *, dtype: Any = None, out: Any = None) -> Any:
        if dtype is None and out is None and (result := replay(op, (self,), (axis, keepdims), 0)) is not None:
            return result
        # np.sum(t) and its kind come here, and pass dtype and out.
        result = (self if dtype is None else self.astype(dtype))._apply(name, axis, keepdims)
        if dtype is not None and not name.startswith("arg") and result.dtype != parse_dtype(dtype):
            result = result.astype(dtype)
        return result if out is None else write_out(op, result, out)

    method.__name__, method.__doc__ = name, OPS[name].summary
    return cast(_Reduction, method)


def _require_rows_first(name: str, order: object) -> None:
    if order != "C":
        raise ArgumentError(f'{name}: has only the order "C", not {order!r:.20}; for "F", transpose before and after')


def _namespace() -> Any:
    import shunter

    return shunter


class Methods(Handle):
    __slots__ = ()
    _engine: Engine

    def _apply(self, name: str, *options: Any) -> Tensor:
        op = OPS[name].plain
        result: Tensor | None = replay(op, (self,), options, op.size_options)
        return apply_on(self._engine, op, (self,), options) if result is None else result

    @property
    def T(self) -> Tensor:
        return self._apply("transpose", None)

    @property
    def mT(self) -> Tensor:
        return self._apply("matrix_transpose")

    @property
    def real(self) -> Tensor:
        return cast("Tensor", self)

    @property
    def imag(self) -> Tensor:
        return self._apply("imag")

    def conj(self) -> Tensor:
        return self._apply("conj")

    def transpose(self, *axes: Axes) -> Tensor:
        return self._apply("transpose", axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: int | Sequence[int], order: str = "C") -> Tensor:
        _require_rows_first("reshape", order)
        return self._apply("reshape", shape[0] if len(shape) == 1 else shape)

    def ravel(self, order: str = "C") -> Tensor:
        """As one vector, which is a view if it can be."""
        _require_rows_first("ravel", order)
        return self._apply("reshape", cast("Tensor", self).size)

    def flatten(self, order: str = "C") -> Tensor:
        """A copy, as one vector."""
        _require_rows_first("flatten", order)
        dtype, size = self._layout.dtype, cast("Tensor", self).size  # In a trace, the layout lacks the named sizes.
        if (copy := replay(_ASTYPE, (self,), (dtype,), 0)) is None:
            copy = self._apply("astype", dtype)
        vector: Tensor | None = replay(_RESHAPE, (copy,), (size,), _RESHAPE.size_options)
        return copy._apply("reshape", size) if vector is None else vector

    def squeeze(self, axis: Axes = None) -> Tensor:
        if axis is None and not recorder.get() and 1 in (shape := self._layout.shape):
            axis = tuple([at for at, size in enumerate(shape) if size == 1])  # With these, the call has a rule.
        return self._apply("squeeze", axis)

    def swapaxes(self, axis1: int, axis2: int) -> Tensor:
        return self._apply("swapaxes", axis1, axis2)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
        return self._apply("diagonal", offset, axis1, axis2)

    def trace(self, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: npt.DTypeLike | None = None) -> Tensor:
        return self.diagonal(offset, axis1, axis2).sum(-1, dtype=dtype)

    def astype(self, dtype: npt.DTypeLike, *, copy: bool = True) -> Tensor:
        if not copy and parse_dtype(dtype) == self._layout.dtype:
            return cast("Tensor", self)
        return with_role(_ASTYPE, (self,), self._apply("astype", dtype))

    def copy(self, order: str = "C") -> Tensor:
        """The values are the same in any order, so that is ignored."""
        return self.astype(self._layout.dtype)

    def fill(self, value: float) -> None:
        cast("Tensor", self)[...] = value

    sum = _reduction("sum")
    prod = _reduction("prod")
    mean = _reduction("mean")
    max = _reduction("max")
    min = _reduction("min")
    argmax = _reduction("argmax")
    argmin = _reduction("argmin")
    norm = _reduction("norm")
    any = _reduction("any")
    all = _reduction("all")

    def var(
        self, axis: Axes = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        return self._call("var", self if dtype is None else self.astype(dtype), axis, keepdims, ddof, out=out)

    def std(
        self, axis: Axes = None, dtype: Any = None, out: Any = None, ddof: float = 0, keepdims: bool = False
    ) -> Tensor:
        return self._call("std", self if dtype is None else self.astype(dtype), axis, keepdims, ddof, out=out)

    def cumsum(self, axis: int | None = None, dtype: npt.DTypeLike | None = None, out: Any = None) -> Tensor:
        return self._call("cumsum", self, axis, dtype, out=out)

    def cumprod(self, axis: int | None = None, dtype: npt.DTypeLike | None = None, out: Any = None) -> Tensor:
        return self._call("cumprod", self, axis, dtype, out=out)

    def clip(self, min: npt.ArrayLike | None = None, max: npt.ArrayLike | None = None, out: Any = None) -> Tensor:
        return self._call("clip", self, min, max, out=out)

    def round(self, decimals: int = 0, out: Any = None) -> Tensor:
        return self._call("round", self, decimals, out=out)

    def argsort(self, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None) -> Tensor:
        """Every kind of sort is stable."""
        return self._call("argsort", self.ravel(), 0) if axis is None else self._call("argsort", self, axis)

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """In place, as NumPy's is."""
        self._call("sort", self, axis, out=self)

    def searchsorted(self, v: npt.ArrayLike, side: str = "left", sorter: npt.ArrayLike | None = None) -> Tensor:
        return self._call("searchsorted", self, v, side, sorter)

    def nonzero(self) -> tuple[Tensor, ...]:
        return cast("tuple[Tensor, ...]", _namespace().nonzero(self))

    def take(self, indices: npt.ArrayLike, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
        """Without an axis, from the tensor as one vector."""
        if mode != "raise":
            raise ArgumentError(f"take: has no mode {mode!r:.40}; use indices % n or clip")
        return self._call("take", self, indices, axis, out=out)

    def repeat(self, repeats: npt.ArrayLike, axis: int | None = None) -> Tensor:
        return self._call("repeat", self, repeats, axis)

    def dot(self, b: npt.ArrayLike) -> Tensor:
        ranks = self._layout.rank, np.ndim(b)
        if 0 in ranks or ranks[1] <= 2:
            return self._call("multiply" if 0 in ranks else "matmul", self, b)
        return self._call("tensordot", self, b, (-1, -2))

    def _call(self, name: str, *args: Any, **keywords: Any) -> Tensor:
        return cast("Tensor", getattr(_namespace(), name)(*args, **keywords))
