"""Calls and runs alike, as whoever schedules them sees them."""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

from shunter._backends.interface import HOST
from shunter._dtypes import Array
from shunter._layout import Layout, dense
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._pipeline import Linked
from shunter._runtime import Runtime
from shunter.serving.calls import BLAS, Outcome, PreparedCall, prepare
from shunter.serving.runs import PreparedRun


class Prepared(Protocol):
    """A checked call or run. Making one reads no values."""

    @property
    def outputs(self) -> tuple[Layout, ...]: ...
    @property
    def seconds(self) -> float: ...
    @property
    def peak_bytes(self) -> int: ...
    def explain(self) -> dict[str, Any]: ...
    def run(self) -> Outcome: ...


class Preparer:
    """All work passes here on its way to the runtime, so a subclass can send it elsewhere."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime

    def call(self, op: Op, arguments: Mapping[str, Any]) -> Prepared:
        return prepare(self.runtime, op, arguments)

    def run(self, linked: Linked, inputs: list[Handle]) -> Prepared:
        return PreparedRun(self.runtime, linked, inputs)


def backend_in_place_of_blas(prepared: Prepared) -> str | None:
    """The CPU's own best, if the call would go to BLAS without being pinned to it."""
    if isinstance(prepared, PreparedCall):
        engine = prepared.runtime._engine
        if engine.selector.get() in ("auto", HOST) and prepared.may_use_blas:
            return [x.name for x in engine.hardware.host.backends if x.name != BLAS][-1]
    return None


def layouts_of(values: Iterable[Handle | Array]) -> tuple[Layout, ...]:
    return tuple([x._layout if isinstance(x, Handle) else dense(x.dtype, x.shape) for x in values])
