"""Which of a trace's tensors are views of one another, and what a write to one of them records."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol, cast

from shunter._dtypes import shape_text
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.python_data import is_python_data
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._ops.writes import ASSIGN
from shunter._pipeline.traced import Family, Traced, Viewing

A_LIST = "a list argument, since the caller would not see it; write to rt.tensor(x)"
_MADE_OUTSIDE = (
    "a captured array, or to a tensor that it made from data, since each call would find what the last one left; "
    "write to a copy, as +rt.tensor(x) is, or pass it as an argument"
)


class _Trace(Protocol):
    def apply(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any: ...

    def operand(self, x: Any) -> Any: ...

    def require_shape(self, x: Any, shape: Sequence[Any]) -> bool: ...


class Writes:
    def __init__(self, trace: _Trace) -> None:
        self._trace = trace
        self.block, self._writes = object(), 0  # the one that is being traced, and how many there have been
        self._new_storages: dict[int, Any] = {}  # of the real tensors that the function made, by identity

    def note_view(self, x: Traced, base: Any, again: Callable[[Any], Any], exact: Any = None) -> None:
        is_gathered = exact or (isinstance(base, Traced) and base._view and base._view.gathered_at)
        x._view = Viewing(base, again, self.moment if is_gathered else None, exact)
        x._family = self.family_of(base)
        x._family.views.append(weakref.ref(x))

    @property
    def moment(self) -> object:
        """A block may run after any write in it, if it is a loop's."""
        return self.block, self._writes

    def note_new(self, x: Handle) -> None:
        """A real tensor that the function made is made only once, so a write to it would be seen by the next call."""
        storage = x._storage
        self._new_storages[id(storage)] = storage

    def write(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> None:
        target, *others = arguments
        if reason := self.family_of(target).why_unwritable:
            raise ArgumentError(f"a traced function cannot write to {reason}")
        self._trace.apply(op, (self._as_a_view(target), *others), options)
        self._writes += 1

    def _as_a_view(self, x: Any) -> Any:
        if not (isinstance(x, Traced) and x._view and x._view.gathered_at):
            return x
        return (x._view.exact or x._view.again)(self._as_a_view(x._view.base))

    def overwrite(self, op: Op, result: Any, out: Any) -> None:
        """Where nothing else could see it, `h += bias` just makes `h` stand for the sum, which then fuses."""
        if not isinstance(out, Handle):
            raise ArgumentError(f"{op.name}: a traced function cannot write to {_MADE_OUTSIDE}")
        if not self._trace.require_shape(result, cast(Any, out).shape):
            raise ShapeError(f"{op.name}: the result is {result._type}, but out is {shape_text(cast(Any, out).shape)}")
        op.require_result_dtype(result.dtype, dtype := out._layout.dtype)
        family = self.family_of(self._trace.operand(out))
        family.views = [view for view in family.views if view() is not None]
        is_alone = not (family.is_the_callers or family.why_unwritable or family.views) and family.block is self.block
        if is_alone and isinstance(out, Traced):
            out._name = (result if result.dtype == dtype else result.astype(dtype))._name
        else:
            self.write(ASSIGN, (out, result), ())

    @contextmanager
    def in_a_block(self) -> Iterator[None]:
        self.block, outer = object(), self.block
        try:
            yield
        finally:
            self.block = outer

    def family_of(self, x: Any) -> Family:
        if isinstance(x, Traced) and x._trace is cast(object, self._trace):
            return x._family
        is_older = isinstance(x, Handle) and id(x._storage) not in self._new_storages
        return Family(self.block, not is_python_data(x), None if is_older else _MADE_OUTSIDE)
