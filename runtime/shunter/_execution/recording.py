"""While a function is traced, its ops go to a recorder in place of the engine."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from shunter._dtypes import DType
from shunter._errors import ArgumentError
from shunter._ops.base import Op

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class WriteRecorder(Protocol):
    def note_new(self, x: Any) -> None: ...

    def write(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> None: ...

    def overwrite(self, op: Op, result: Any, out: Any) -> None: ...


class Recorder(Protocol):
    engine: Engine
    read_once: list[Any]

    @property
    def writes(self) -> WriteRecorder: ...

    def apply(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...], out: Any = None) -> Any: ...

    def follow(self, source: Any, copy: Any) -> None: ...

    def stands_in(self, x: Any) -> bool: ...

    def is_a_size(self, x: Any) -> bool: ...

    def tensor_from(self, x: Any, dtype: DType | None, copy: bool) -> Any: ...

    def index(self, x: Any, index: Any) -> Any: ...

    def view(self, x: Any, index: tuple[Any, ...]) -> Any: ...

    def item(self, x: Any) -> Any: ...

    def as_input(self, x: Any) -> Any: ...

    def as_array(self, x: Any, dtype: DType | None) -> Any: ...

    def call_numpy(self, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any: ...

    def broadcast_shape(self, shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...] | None: ...

    def in_dtype(self, x: Any, dtype: DType) -> Any: ...

    def require_shape(self, x: Any, shape: Sequence[Any]) -> bool: ...

    def pinning(self, selector: str) -> AbstractContextManager[None]: ...


recorder: ContextVar[Recorder | None] = ContextVar("shunter_recorder", default=None)
_engines: set[weakref.ref[Engine]] = set()


class _Tracing(str):
    """As the selector, it equals the user's but is not the same object, so no op takes the launcher's short cut."""

    __slots__ = ()


@contextmanager
def recording(trace: Recorder) -> Iterator[None]:
    # Every engine's selector, since the function may use the tensors of any runtime.
    selectors = [engine.selector for reference in tuple(_engines) if (engine := reference())]
    with ExitStack() as undo:
        undo.callback(recorder.reset, recorder.set(trace))
        for selector in selectors:
            undo.callback(selector.reset, selector.set(_Tracing(selector.get())))
        yield


def register(engine: Engine) -> None:
    _engines.add(weakref.ref(engine, _engines.discard))


def refuse_while_tracing(doing: str) -> None:
    if recorder.get():
        raise ArgumentError(
            f"a tensor cannot be {doing} while a function is traced, since tracing only records ops to run later; "
            "do it outside the function, or use where, cond or while_loop; an integer's item() is a size"
        )
