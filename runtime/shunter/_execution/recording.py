"""While a function is traced, its ops go to a recorder in place of the engine."""

from __future__ import annotations

from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from shunter._errors import ArgumentError
from shunter._ops.base import Op

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class Recorder(Protocol):
    engine: Engine

    def apply(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...], out: Any = None) -> Any: ...

    def follow(self, source: Any, copy: Any) -> None: ...

    def index(self, x: Any, index: Any) -> Any: ...

    def overwrite(self, op: Op, result: Any, out: Any) -> None: ...

    def pinning(self, selector: str) -> AbstractContextManager[None]: ...


recorder: ContextVar[Recorder | None] = ContextVar("shunter_recorder", default=None)


def refuse_while_tracing(doing: str) -> None:
    if recorder.get():
        raise ArgumentError(
            f"a tensor cannot be {doing} while a function is traced, since tracing only records ops to run later; "
            "do it outside the function, or use ops such as where and concat"
        )
