"""A pipeline that is built op by op, each taking the result of the last."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self

from shunter._errors import ArgumentError, suggest
from shunter._execution.quantized import on_parts
from shunter._execution.recording import refuse_while_tracing
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.base import Op
from shunter._pipeline import Linked, Pipeline
from shunter._pipeline.inputs import in_order
from shunter._pipeline.tracing import Trace

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class Chain(Pipeline):
    """Every op is a method that adds a step and returns the chain. After the first, an op's first operand is the last
    result (of topk, its values), so `.matmul(a, b).add(bias)` is `a @ b + bias`.
    """

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self._trace = Trace(engine, of_a_function=False)
        self._results: tuple[Any, ...] = ()
        self._linked: Linked | None = None

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name not in OPS:
            raise AttributeError(f"a pipeline has no op {name!r}; {suggest(name, [*OPS, 'execute'])}")
        return lambda *args, **keywords: self._add(OPS[name], args, keywords)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *OPS]

    def execute(self) -> Any:
        """Runs it, and gives its last tensor."""
        return self()

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        refuse_while_tracing("computed by a chain")
        linked, _ = self._prepare(inputs, named_inputs)
        results = linked.run([])
        return tuple(results) if results[1:] else results[0]

    def _add(self, op: Op, args: tuple[Any, ...], keywords: dict[str, Any]) -> Self:
        if self._results:
            if not op.operands:
                raise ArgumentError(f"{op.name} takes no tensor, so it can only begin a chain")
            last: Any = self._results[0]
            if op.variadic:
                others, args = (args[0], args[1:]) if args else (keywords.pop(op.operands[0], ()), ())
                last = [last, *op.spread(others)]
            args = (last, *args)
        results = self._trace.apply(*on_parts(self._engine, op, *op.bind(args, keywords)))
        self._results, self._linked = results if isinstance(results, tuple) else (results,), None
        return self

    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        in_order((), args, keywords)
        return self._latest(), []

    def _latest(self) -> Linked:
        if not self._results:
            raise ArgumentError("the pipeline has no step; add one, as in rt.pipeline().matmul(a, b)")
        if not self._linked:
            names = ["values", "indices"] if self._results[1:] else ["output"]
            self._linked = self._trace.finish(self._results, names)
        return self._linked.refreshed()
