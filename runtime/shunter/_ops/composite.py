"""Ops that are made of other ops. The package `composites` has them; this is how one function becomes an op.

The function is run whenever a graph is built or lowered, on placeholders. So its steps fuse with their neighbours, and
every backend and export has it. Its sizes may be named, so it asks about them as a shape rule does.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from shunter._dtypes import DType, Shape, shape_text
from shunter._errors import ArgumentError, DTypeError, OutOfRangeError, ShapeError, ShunterError
from shunter._layout import Layout
from shunter._ops.base import INNER_OPS, OPS, REQUIRED, Call, Op, OperandType, Option, default_dtype
from shunter._ops.numbers import is_number, operand_layouts
from shunter._ops.views import AS_FLOAT_BITS, View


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
        return partial(self._call, OPS.get(name) or INNER_OPS[name])

    def _call(self, op: Op, /, *args: Any, **keywords: Any) -> Any:
        operands, options = op.bind(args, keywords)
        op, options = op.narrowed(options)
        values = [x.value if isinstance(x, Placeholder) else x for x in operands]
        results = tuple(Placeholder(self, x) for x in self._apply(op, values, self._prepared(op, options)))
        return results[0] if len(results) == 1 else results

    def _prepared(self, op: Op, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return op.settle(options)


def _operators(name: str) -> tuple[Callable[[Placeholder, Any], Placeholder], ...]:
    return (lambda x, other: getattr(x.ops, name)(x, other)), (lambda x, other: getattr(x.ops, name)(other, x))


class Placeholder:
    """A tensor as a composite's function sees it."""

    __slots__ = ("ops", "value")

    def __init__(self, ops: Ops, value: HasLayout) -> None:
        self.ops, self.value = ops, value

    @property
    def shape(self) -> Shape:
        return self.value.layout.shape

    @property
    def dtype(self) -> DType:
        return self.value.layout.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def axis(self, axis: int) -> int:
        """Checked, and counted from the start."""
        if not -self.ndim <= axis < self.ndim:
            raise OutOfRangeError(f"x is {shape_text(self.shape)}, which has no axis {axis}")
        return axis % self.ndim

    def astype(self, dtype: DType) -> Placeholder:
        return self if dtype == self.dtype else self.ops.astype(self, dtype)

    def as_float_bits(self) -> Placeholder:
        """The float32 values that have the bits of these int32 ones."""
        view: Placeholder = self.ops._call(AS_FLOAT_BITS, self)
        return view

    def flattened(self) -> Placeholder:
        return self if self.ndim == 1 else self.ops.reshape(self, (self.size,))

    def __getitem__(self, index: Any) -> Placeholder:
        view: Placeholder = self.ops.index(self, index)
        return view

    def __neg__(self) -> Placeholder:
        result: Placeholder = self.ops.negative(self)
        return result

    def __invert__(self) -> Placeholder:
        result: Placeholder = self.ops.bitwise_invert(self)
        return result

    __add__, __radd__ = _operators("add")
    __sub__, __rsub__ = _operators("subtract")
    __mul__, __rmul__ = _operators("multiply")
    __truediv__, __rtruediv__ = _operators("divide")
    __mod__, __rmod__ = _operators("remainder")
    __and__, __rand__ = _operators("bitwise_and")
    __or__, __ror__ = _operators("bitwise_or")
    __xor__, __rxor__ = _operators("bitwise_xor")
    __rshift__, __rrshift__ = _operators("bitwise_right_shift")
    __lt__, __gt__ = _operators("less")
    __le__, __ge__ = _operators("less_equal")


class _Described(NamedTuple):
    layout: Layout


class Composite(Op):
    """The function takes `ops`, its operands and the options, by name. Its docstring is the op's summary.

    An operand that defaults to None is optional, and one named `tensors` is a list. Python's numbers among the operands
    become `numbers_in`, or else the dtype that all have in common. An op that `extends` another has that one's name and
    more options, and gives way to it wherever they are not used.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        options: tuple[Option, ...] = (),
        *,
        extends: Op | None = None,
        integer_operands: tuple[str, ...] = (),
        vector_operands: tuple[str, ...] = (),
        numbers_in: DType | None = None,
        results: tuple[str, ...] = Op.results,
        optional_operands_last: bool = True,
    ) -> None:
        self.function, self.options, self.results = function, options, results
        self.optional_operands_last = optional_operands_last
        self.integer_operands, self.vector_operands, self.numbers_in = integer_operands, vector_operands, numbers_in
        parameters = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        of_options = [option.name for option in options]
        operands = [name for name in parameters if name not in of_options]
        required = len(operands) - len(function.__defaults__ or ())
        self.operands, self.optional_operands = tuple(operands[:required]), tuple(operands[required:])
        self.variadic = operands == ["tensors"]
        super().__init__(function.__name__, str(function.__doc__))
        self.plain = extends or self

    def narrowed(self, options: tuple[Any, ...]) -> tuple[Op, tuple[Any, ...]]:
        if self.plain is not self:
            given = {x.name: value for x, value in zip(self.options, options, strict=True) if not x.is_default(value)}
            own = tuple(given.pop(x.name, x.default) for x in self.plain.options)
            if not given and all(value is not REQUIRED for value in own):
                with suppress(ArgumentError):  # This op may take kinds of values that the other does not.
                    self.plain.settle(own)
                    return self.plain, own
        return self, options

    def expand(self, ops: Ops, operands: Sequence[HasLayout], options: tuple[Any, ...]) -> list[HasLayout]:
        placeholders = [Placeholder(ops, x) for x in operands]
        names = self.operand_names(len(operands), options)
        tensors = {"tensors": placeholders} if self.variadic else dict(zip(names, placeholders, strict=True))
        try:
            results = self.compute(ops, tensors, {x.name: y for x, y in zip(self.options, options, strict=False)})
        except (ArgumentError, DTypeError, ShapeError) as error:
            raise self.as_its_own(error) from None
        return [x.value for x in (results if isinstance(results, tuple) else (results,))]

    def compute(self, ops: Ops, tensors: dict[str, Any], options: dict[str, Any]) -> Any:
        return self.function(ops, **tensors, **options)

    def as_its_own(self, error: ShunterError) -> ShunterError:
        """To users, the op that failed is this one, and not one of its steps."""
        *places, cause = str(error).split(": ")
        while places and (places[0] in OPS or places[0] in INNER_OPS or places[0].startswith("step ")):
            del places[0]
        return type(error)(": ".join([self.name, *places, cause]))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        """No backend is given this call. It tells the result and about how much work that is."""
        flops = []

        def apply(op: Op, operands: Sequence[Any], settled: tuple[Any, ...]) -> list[_Described]:
            layouts = operand_layouts(op, [x if is_number(x) else x.layout for x in operands])
            if isinstance(op, View):
                return list(map(_Described, op.result_layouts(layouts, settled)))
            flops.append((call := op.describe(layouts, settled)).flops)
            return list(map(_Described, call.outputs))

        (result,) = self.expand(Ops(apply), list(map(_Described, inputs)), options)
        return Call(self, inputs, (result.layout,), result.layout.dtype, sum(flops))

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        names = (self.operands + self.optional_operands) * len(types)
        apart = [name in self.integer_operands for name in names[: len(types)]]
        meeting = [kind for kind, is_apart in zip(types, apart, strict=True) if not is_apart]
        common = self.numbers_in if self.numbers_in is not None or not meeting else self.common_dtype(meeting)
        return tuple(
            default_dtype(kind) if is_apart or common is None or isinstance(kind, np.dtype) else common
            for kind, is_apart in zip(types, apart, strict=True)
        )

    def common_dtype(self, types: Sequence[OperandType]) -> DType:
        if any(isinstance(kind, np.dtype) for kind in types):
            return np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in types))
        return default_dtype(next(kind for kind in (float, int, bool) if kind in types))


class Cutting(Composite):
    """A composite with a size that depends on values, which `ops.item(x)` reads.

    It is never one step: a graph gets the steps that it is made of, and so its function cannot branch on sizes.
    """


def composite(*options: Option, **more: Any) -> Callable[[Callable[..., Any]], Composite]:
    return partial(Composite, options=options, **more)


def cutting(*options: Option, **more: Any) -> Callable[[Callable[..., Any]], Composite]:
    return partial(Cutting, options=options, **more)
