"""Ops that are made of other ops. composites.py has them; this is how one function becomes an op.

The function is run whenever a graph is built or lowered, on placeholders. So its steps fuse with their neighbours, and
every backend and export has it. Its sizes may be named, so it asks about them as a shape rule does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from shunter._dtypes import DType, Shape
from shunter._errors import ArgumentError, DTypeError, ShapeError
from shunter._layout import Layout
from shunter._ops.base import OPS, Call, Op, OperandType, Option, default_dtype
from shunter._ops.numbers import is_number, operand_layouts
from shunter._ops.views import View
from shunter._ops.writes import WRITES


class HasLayout(Protocol):
    @property
    def layout(self) -> Layout: ...


# Applies an op to values and numbers, with settled options.
Apply = Callable[[Op, Sequence[Any], tuple[Any, ...]], Sequence[HasLayout]]


class Ops:
    """Has each op as a method, which takes what the op's own function does."""

    def __init__(self, apply: Apply) -> None:
        self._apply = apply

    def __getattr__(self, name: str) -> Callable[..., Any]:
        op = OPS.get(name) or WRITES[name]

        def call(*args: Any, **keywords: Any) -> Any:
            operands, options = op.bind(args, keywords)
            values = [x.value if isinstance(x, Placeholder) else x for x in operands]
            results = tuple(Placeholder(self, x) for x in self._apply(op, values, op.settle(options)))
            return results[0] if len(results) == 1 else results

        return call


def _operators(name: str) -> tuple[Callable[[Placeholder, Any], Placeholder], ...]:
    return (lambda x, other: getattr(x.ops, name)(x, other)), (lambda x, other: getattr(x.ops, name)(other, x))


@dataclass(frozen=True, slots=True, eq=False)
class Placeholder:
    """A tensor as a composite's function sees it."""

    ops: Ops
    value: HasLayout

    @property
    def shape(self) -> Shape:
        return self.value.layout.shape

    @property
    def dtype(self) -> DType:
        return self.value.layout.dtype

    def astype(self, dtype: DType) -> Placeholder:
        return self if dtype == self.dtype else self.ops.astype(self, dtype)

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __lt__, __gt__ = _operators("less")


class _Described(NamedTuple):
    layout: Layout


class Composite(Op):
    def __init__(self, function: Callable[..., Placeholder], options: tuple[Option, ...]) -> None:
        self.function, self.options = function, options
        parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        operands = [name for name in parameters if name not in (option.name for option in options)]
        required = len(operands) - len(function.__defaults__ or ())
        self.operands, self.optional_operands = tuple(operands[:required]), tuple(operands[required:])
        super().__init__(function.__name__, str(function.__doc__))

    def expand(self, apply: Apply, operands: Sequence[HasLayout], options: tuple[Any, ...]) -> HasLayout:
        ops, names = Ops(apply), self.operand_names(len(operands), options)
        tensors = {name: Placeholder(ops, x) for name, x in zip(names, operands, strict=True)}
        try:
            result = self.function(ops, **tensors, **{x.name: y for x, y in zip(self.options, options, strict=False)})
        except (ArgumentError, DTypeError, ShapeError) as error:  # To users, the op that failed is this one.
            inner, _, cause = str(error).partition(": ")
            raise type(error)(f"{self.name}: {cause if inner in OPS else error}") from None
        return result.value

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        """No backend is given this call. It tells the result and about how much work that is."""
        flops = []

        def apply(op: Op, operands: Sequence[Any], settled: tuple[Any, ...]) -> list[_Described]:
            layouts = operand_layouts(op, [x if is_number(x) else x.layout for x in operands])
            if isinstance(op, View):
                return list(map(_Described, op.result_layouts(layouts, settled)))
            flops.append((call := op.describe(layouts, settled)).flops)
            return list(map(_Described, call.outputs))

        result = self.expand(apply, list(map(_Described, inputs)), options).layout
        return Call(self, inputs, (result,), result.dtype, sum(flops))

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        """A number takes the dtype that the operands have in common."""
        has_tensor = any(isinstance(kind, np.dtype) for kind in types)
        kinds = (
            kind if isinstance(kind, np.dtype) else kind() if has_tensor else default_dtype(kind) for kind in types
        )
        common = np.result_type(*kinds)
        return tuple(kind if isinstance(kind, np.dtype) else common for kind in types)


COMPOSITES: list[Composite] = []


def composite(*options: Option) -> Callable[[Callable[..., Placeholder]], Composite]:
    """The function takes `ops`, its operands and these options, by name. An operand that defaults to None is optional.

    Its docstring is the op's summary.
    """

    def register(function: Callable[..., Placeholder]) -> Composite:
        COMPOSITES.append(op := Composite(function, options))
        return op

    return register
