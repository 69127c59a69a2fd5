"""Our ops as ONNX's operators call them. Each becomes a step of the graph, unless its result is known already."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import BOOL, INT64, Array, DType, Shape, is_integer
from shunter._errors import ContentError, ShapeError
from shunter._graph import Argument, Block, Literal
from shunter._graph.builder import GraphBuilder
from shunter._graph.control import size_name
from shunter._layout import Layout, dense
from shunter._onnx.known import FOLDED, MOST_SIZES, VIEWS, folded, of_sizes
from shunter._ops.base import Op
from shunter._ops.composite import Ops, Placeholder
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import ARANGE, FULL
from shunter._ops.numbers import operand_layouts
from shunter._sizes import Size, maximum

_SMALL_ELEMENTS = 64
_LARGEST_FROM_NOTHING = 1 << 16  # bytes that a folded op may make, beyond a few times its operands


class Quantized(NamedTuple):
    """What a tensor of floats was made from: (values - zero) * scale. Those two broadcast."""

    values: Placeholder
    scale: Placeholder
    zero: Placeholder | None


@dataclass(frozen=True, slots=True, eq=False)
class NarrowMatrix:
    """A constant that is (values - zeros) * scales, with one of those two for each block; or without them, bfloat16."""

    values: Array
    scales: Array | None = None
    zeros: Array | None = None
    blocks: Shape = ()  # their size along each axis
    converted: dict[bool, Any] = field(default_factory=dict)  # for a product, by whether that transposes it

    def transposed(self) -> NarrowMatrix:
        scales, zeros = (None if x is None else x.T for x in (self.scales, self.zeros))
        return NarrowMatrix(self.values.T, scales, zeros, self.blocks[::-1])


@dataclass(slots=True, eq=False)
class Value:
    layout: Layout
    argument: Argument | None = None  # None for named sizes, and until `later` has been called
    known: Array | None = None
    later: Callable[[], Placeholder] | None = None  # It makes the tensor, which a quantized op may never ask for.
    parts: Sequence[Placeholder] = ()  # of a vector that was joined from them, some of which may be known
    quantized: Quantized | None = None
    narrow: NarrowMatrix | None = None
    signed: Callable[[], Placeholder] | None = None  # For uint8, it makes the same less 128 as int8


def value_of(x: Placeholder) -> Value:
    assert isinstance(x.value, Value)
    return x.value


def is_from_data(size: int) -> bool:
    """Whether it was read from a tensor, and so may be any number."""
    return isinstance(size, Size) and size.atom is not None and not size.atom.arguments and size.bounds[0] < 0


class UndecidedError(Exception):
    """A rank depends on this condition. See forks.py."""

    def __init__(self, condition: Placeholder) -> None:
        self.condition = condition


class Steps(Ops):
    """`opset`, `output_count` and `stem` are those of the node that is being read."""

    opset = output_count = 0
    stem = "input"

    def __init__(self, builder: GraphBuilder, reserved: set[str], foldable_bytes: int) -> None:
        super().__init__(self._add)
        self.builder, self._reserved, self._foldable_bytes = builder, reserved, foldable_bytes
        self._numbers = itertools.count()
        self._small: dict[Hashable, Value] = {}
        self._done: dict[Hashable, Any] = {}  # in this block and those around it
        self.decided: dict[Value, bool] = {}  # the conditions of the forks that this block is within

    def _prepared(self, op: Op, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return options  # The builder settles them itself.

    def new_name(self) -> str:
        stem = re.sub("[^A-Za-z0-9_.]+", ".", self.stem[-60:]).strip(".")
        while (name := f"{stem}.{next(self._numbers)}") in self._reserved:
            pass
        return name

    def named(self, name: str) -> Placeholder:
        kind = self.builder.type_of(name)
        return Placeholder(self, Value(dense(kind.dtype, kind.shape), name))

    def constant(self, values: Any, dtype: DType | None = None) -> Placeholder:
        array = np.asarray(values, dtype)
        return Placeholder(self, self._value_for(array, array.dtype))

    def vector(self, sizes: Any) -> Placeholder:
        """int64, of numbers and named sizes; or a scalar, of one."""
        return Placeholder(self, self._value_for(of_sizes(sizes, INT64), INT64))

    # These three are composites, which are not folded, and so they are spelled in the plain ops.
    def arange(self, stop: int, dtype: DType = INT64) -> Any:
        return self._call(ARANGE, stop, dtype)

    def zeros(self, shape: Shape, dtype: DType) -> Any:
        return self._call(FULL, shape, 0, dtype)

    def ones(self, shape: Shape, dtype: DType) -> Any:
        return self._call(FULL, shape, 1, dtype)

    def _value_for(self, array: Array, dtype: DType) -> Value:
        if array.size > _SMALL_ELEMENTS and array.dtype != object:
            return Value(dense(dtype, array.shape), Literal(array), array)
        key = dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()
        if key not in self._small:
            array = array.copy()
            self._small[key] = Value(
                dense(dtype, array.shape), None if array.dtype == object else Literal(array), array
            )
        return self._small[key]

    def known(self, x: Placeholder) -> Array | None:
        """Its values, if they are constants or named sizes."""
        return self._made(value_of(x)).known

    def numbers(self, x: Placeholder | None) -> list[Any] | None:
        """Its values in a row, if they are constants."""
        array = None if x is None else self.known(x)
        return None if array is None or array.dtype == object else array.reshape(-1).tolist()

    def length(self, x: Placeholder) -> int:
        """Of a tensor that lists axes or sizes."""
        if isinstance(x.size, Size) or x.size > MOST_SIZES:
            raise ShapeError(f"a list of axes or sizes must have a fixed length up to {MOST_SIZES}, not {x.size}")
        return x.size

    def integers(self, x: Placeholder) -> list[int]:
        """Its values as sizes. Those that depend on data cut the plan."""
        if not is_integer(x.dtype):
            x = x.astype(INT64)
        length = self.length(x)
        if (array := self.known(x)) is not None:
            return [each if isinstance(each, Size) else int(each) for each in array.flat]
        if parts := value_of(x).parts:
            return [each for part in parts for each in self.integers(part)]
        if (key := ("integers", value_of(x))) not in self._done:
            elements = [self.argument(x.flattened()[at] if x.ndim else x) for at in range(length)]
            self._done[key] = [self.builder.add_item(each, f"n{next(self._numbers)}") for each in elements]
        return list(self._done[key])

    def sizes(self, x: Placeholder) -> list[int]:
        """The same, for those that cannot be negative."""
        sizes = self.integers(x)
        if not all(
            self.builder.require(size >= 0) for size in sizes if is_from_data(size) or not isinstance(size, Size)
        ):
            raise ShapeError(f"the sizes {sizes} cannot be negative")
        return [maximum(0, size) if is_from_data(size) else size for size in sizes]

    def argument(self, x: Placeholder) -> Argument:
        value = self._made(value_of(x))
        if value.argument is not None:
            return value.argument
        assert value.known is not None
        elements = [self.full((1,), each, INT64) for each in value.known.flat]
        joined = self.concat(elements) if elements[1:] else elements[0]
        return self.argument(self.reshape(joined, x.shape).astype(x.dtype))

    def copy_as(self, x: Placeholder, name: str) -> str:
        self.builder.add_step(ASTYPE, {"x": self.argument(x), "dtype": x.dtype}, [name])
        return name

    def _made(self, value: Value) -> Value:
        return self._made(value_of(value.later())) if value.later else value

    def _add(self, op: Op, operands: Sequence[Any], options: tuple[Any, ...]) -> Sequence[Value]:
        operands = [self._made(x) if isinstance(x, Value) else x for x in operands]
        key = op, tuple(x if isinstance(x, Value) else repr(x) for x in operands), repr(options)
        if key not in self._done:
            self._done[key] = self._folded(op, operands, options) or self._step(op, operands, options)
        results: Sequence[Value] = self._done[key]
        return results

    def _folded(self, op: Op, operands: Sequence[Any], options: tuple[Any, ...]) -> list[Value] | None:
        values = [x for x in operands if isinstance(x, Value)]
        if op.name not in FOLDED or op.plain is not op or any(x.known is None for x in values):
            return None
        is_small = op.name in ("take", "concat", "astype") or not options
        if op.name not in VIEWS and not (is_small and all(x.layout.size <= _SMALL_ELEMENTS // 4 for x in values)):
            layouts = operand_layouts(op, [x.layout if isinstance(x, Value) else x for x in operands])
            (out,) = op.result_layouts(layouts, op.settle(options))
            most = min(self._foldable_bytes, 4 * sum(x.layout.nbytes for x in values) + _LARGEST_FROM_NOTHING)
            if isinstance(out.nbytes, Size) or out.nbytes > most:
                return None
        given = [x.known if isinstance(x, Value) else x for x in operands]
        if op.name == "reshape" and values[0].layout.nbytes > self._foldable_bytes:  # It may copy.
            return None
        if not (result := folded(op.name, given, [x.layout.dtype for x in values], options)):
            return None
        if result[0].dtype == object and result[0].size > MOST_SIZES:
            return None
        self._foldable_bytes -= 0 if values and np.may_share_memory(result[0], given[0]) else result[0].nbytes
        return [self._value_for(*result)]

    def _step(self, op: Op, operands: Sequence[Any], options: tuple[Any, ...]) -> list[Value]:
        arguments = [self.argument(Placeholder(self, x)) if isinstance(x, Value) else x for x in operands]
        out = [self.new_name() for _ in op.results]
        self.builder.add_step(op, op.keywords_of(arguments, options), out)
        return [value_of(self.named(name)) for name in out]

    def fresh_seed(self) -> Placeholder:
        self.builder.add_fresh_seed([name := self.new_name()])
        return self.named(name)

    def block(self, fill: Callable[[], Sequence[Placeholder]]) -> Block:
        return self.builder.block(lambda: self._outputs_of(fill))

    def _outputs_of(self, fill: Callable[[], Sequence[Placeholder]]) -> list[str]:
        outer, self._done = self._done, dict(self._done)
        try:
            return [self.copy_as(x, self.new_name()) for x in fill()]
        finally:
            self._done = outer

    def decide(self, condition: int) -> bool:
        if not isinstance(condition, Size):
            return bool(condition)
        if value_of(as_tensor := self.vector(condition).astype(BOOL)) not in self.decided:
            raise UndecidedError(as_tensor)
        return self.decided[value_of(as_tensor)]

    def cond(self, condition: Placeholder, *branches: Callable[[], Sequence[Placeholder]]) -> Sequence[Placeholder]:
        if (taken := self.numbers(condition)) and len(taken) == 1:
            return branches[0 if taken[0] else 1]()
        if value_of(condition) in self.decided:
            return branches[0 if self.decided[value_of(condition)] else 1]()
        if_true, if_false = map(self.block, branches)
        shapes = [(a.shape, b.shape) for a, b in zip(if_true.outputs.values(), if_false.outputs.values(), strict=True)]
        if any(len(a) != len(b) and {*a, *b} != {1} for a, b in shapes):
            raise UndecidedError(condition)
        # A single value may have more axes in one branch. It gets them in both.
        if common := {at: max(a, b) for at, (a, b) in enumerate(shapes) if a != b and {*a, *b} == {1}}:

            def alike(branch: Callable[[], Sequence[Placeholder]]) -> list[Placeholder]:
                return [self.reshape(x, common[at]) if at in common else x for at, x in enumerate(branch())]

            if_true, if_false = (self.block(partial(alike, branch)) for branch in branches)
        out = [self.new_name() for _ in if_true.outputs]
        self.builder.add_cond(self.argument(condition), if_true, if_false, out)
        return list(map(self.named, out))

    def while_loop(
        self,
        state: Sequence[Placeholder],
        condition: Callable[..., Placeholder],
        body: Callable[..., Sequence[Placeholder]],
    ) -> list[Placeholder]:
        """It is read again whenever the body turns out to change more of the state's sizes."""
        arguments, changing = list(map(self.argument, state)), set[tuple[int, int]]()
        while True:
            out = [self.new_name() for _ in state]
            places = {size_name(out[at], axis): (at, axis) for at, x in enumerate(state) for axis in range(x.ndim)}

            def in_block(function: Callable[..., Any], names: Sequence[str] = out) -> list[str]:
                return self._outputs_of(lambda: function(*map(self.named, names)))

            more = self.builder.add_while_loop(
                arguments,
                out,
                [name for name, place in places.items() if place in changing],
                lambda: in_block(lambda *now: [condition(*now).astype(BOOL)]),
                lambda: in_block(body),
            )
            if not more:
                return list(map(self.named, out))
            changing.update(places[name] for name in more)

    def scalar(self, x: Placeholder) -> Placeholder:
        if not isinstance(x.size, Size) and x.size != 1:
            raise ContentError(f"an input must be one value, and has {math.prod(x.shape)}")
        result: Placeholder = self.reshape(x, ()) if x.ndim else x
        return result
