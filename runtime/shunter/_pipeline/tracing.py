"""Records a function's ops as a graph."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from shunter._dtypes import to_supported
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.operands import adopted, array_beside, from_lender, is_lender, share
from shunter._execution.recording import recorder
from shunter._graph import Argument, Graph, Literal, Ref
from shunter._graph.builder import GraphBuilder
from shunter._graph.sizes import Size, TensorType
from shunter._layout import dense
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.base import Op
from shunter._ops.numbers import NUMBERS
from shunter._ops.views import View
from shunter._pipeline.traced_indexing import index_steps
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class _Tracing(str):
    """As the selector, it equals the user's but is not the same object, so no op takes the launcher's short cut."""

    __slots__ = ()


class Traced(Tensor):
    """Stands for a tensor that a later run will have."""

    __slots__ = ("_is_aliased", "_name", "_trace", "_type")
    _is_aliased: bool  # whether a write to it would have to show through another tensor
    _name: str
    _trace: Trace
    _type: TensorType

    @property
    def shape(self) -> Any:
        return self._type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return int(math.prod(self.shape))

    def __repr__(self) -> str:
        return f"Tensor(traced, {self._type})"

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise ArgumentError("a traced tensor has no memory to share")

    def to(self, device: str) -> NoReturn:
        raise ArgumentError("a traced tensor cannot be moved; pin the ops that read it with rt.use")


class Trace:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.tensors: dict[str, Handle] = {}  # captured, by their refs' names
        self._builder = GraphBuilder(lambda name: type_of(self.tensors[name]))
        self._captured: dict[int, tuple[object, Ref]] = {}  # by identity, which holding them keeps
        self._selector: str | None = None

    @contextmanager
    def recording(self) -> Iterator[None]:
        selector = self.engine.selector
        tokens = recorder.set(self), selector.set(_Tracing(selector.get()))
        try:
            yield
        finally:
            recorder.reset(tokens[0])
            selector.reset(tokens[1])

    @contextmanager
    def pinning(self, selector: str) -> Iterator[None]:
        self._selector, outer = selector, self._selector
        try:
            yield
        finally:
            self._selector = outer

    def add_input(self, name: str, fields: object) -> Traced:
        self._builder.add_input(name, fields)
        return self._traced(name, is_aliased=True)

    @property
    def input_names(self) -> list[str]:
        return list(self._builder.inputs)

    def unused_name(self, stem: str) -> str:
        return self._builder.unused_name(stem)

    def apply(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
        builder = self._builder
        out = [
            builder.unused_name(f"{result}.{len(builder.steps)}")
            for result in (op.results if op.results[1:] else [op.name])
        ]
        with builder.naming_the_next(op.name):
            operands = [self._argument(x, arguments) for x in arguments]
            names = op.operand_names(len(operands), options)
            keywords: dict[str, Any] = {names[0]: operands} if op.variadic else dict(zip(names, operands, strict=True))
            keywords |= zip((option.name for option in op.options), options, strict=False)
            builder.add_step(op, keywords, out, self._selector)
        is_view = isinstance(op, View)
        if is_view and isinstance(arguments[0], Traced):
            arguments[0]._is_aliased = True
        results = tuple(self._traced(name, is_view) for name in out)
        return results if len(results) > 1 else results[0]

    def index(self, x: Any, index: Any) -> Any:
        return index_steps(lambda name, arguments, *options: self.apply(OPS[name], arguments, options), x, index)

    def overwrite(self, op: Op, result: Any, out: Any) -> None:
        """`h += bias` just makes `h` stand for the sum, as long as no other tensor would have to change with it."""
        if not isinstance(out, Traced) or out._is_aliased:
            raise ArgumentError(
                f"{op.name}: a traced function cannot write to an input, a captured tensor, a view or what it views; "
                "give the result a new name, as in y = x + 1"
            )
        if out.shape != result.shape:
            raise ShapeError(f"{op.name}: the result is {result._type}, but out is {out._type}")
        op.require_result_dtype(result.dtype, out.dtype)
        out._name = (result if result.dtype == out.dtype else result.astype(out.dtype))._name

    def finish(self, results: Sequence[Any], names: Sequence[str] | None = None) -> Graph:
        """The graph so far. With `names`, the results are given those."""
        own: list[str] = []
        for x in results:
            is_own = isinstance(x, Traced) and x._trace is self and x._name not in (*own, *self._builder.inputs)
            own.append((x if is_own else self.apply(OPS["astype"], (x,), (x.dtype,)))._name)
        graph = self._builder.finish(own)
        return _renamed(graph, dict(zip(own, names, strict=True))) if names else graph

    def _traced(self, name: str, is_aliased: bool) -> Traced:
        kind = self._builder.type_of(name)
        x: Traced = self.engine.placeholder(Traced, dense(kind.dtype, ()))
        x._trace, x._name, x._type, x._is_aliased = self, name, kind, is_aliased
        return x

    def _argument(self, x: Any, beside: tuple[Any, ...]) -> Argument:
        if isinstance(x, Traced):
            if x._trace is not self:
                raise ArgumentError("an operand was left over from tracing another function; pass it as an input")
            return x._name
        if isinstance(x, Size):
            raise ArgumentError(
                f"the size {x} changes from call to call, and is no operand; sum full(({x},), 1) for it"
            )
        if type(x) in NUMBERS:
            number: float = x
            return number
        if id(x) not in self._captured:
            if (tensor := _by_reference(self.engine, x)) is None:
                return Literal(np.array(to_supported(array_beside(x, beside)), order="C"))
            self.tensors[name := f"weight.{len(self.tensors)}"] = tensor
            self._captured[id(x)] = x, Ref(name)
        return self._captured[id(x)][1]


def _by_reference(engine: Engine, x: Any) -> Handle | None:
    if isinstance(x, Handle):
        return adopted(engine, x)
    if is_lender(x):
        return from_lender(engine, x)
    return share(engine, np.asarray(x)) if isinstance(x, np.ndarray) else None


def type_of(tensor: Handle) -> TensorType:
    return TensorType(tensor._layout.dtype, tensor._layout.shape)


def _renamed(graph: Graph, names: dict[str, str]) -> Graph:
    taken = {*graph.inputs, *(name for step in graph.steps for name in step.out)} - names.keys()
    if clashes := taken.intersection(names.values()):
        raise ArgumentError(f"outputs: {clashes.pop()!r} is already the name of an input or a step's result")

    def new(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(new, value))
        return names.get(value, value) if isinstance(value, str) else value

    steps = []
    for step in graph.steps:
        operands = {
            name: new(x) for name, x in step.keywords.items() if name in step.op.operands + step.op.optional_operands
        }
        steps.append(
            replace(step, keywords={**step.keywords, **operands}, arguments=new(step.arguments), out=new(step.out))
        )
    return replace(graph, steps=tuple(steps), outputs={names[name]: kind for name, kind in graph.outputs.items()})
