"""Ops that gather, join or generate values."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, DType, Shape, shape_text, widened_dtype
from shunter._errors import DTypeError, OutOfRangeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, default_dtype, fitting, scalar_array
from shunter._sizes import Size, assume, equal, maximum

# Specimens hold the integers from 0 to this, so any of them is an index into an axis one longer.
LARGEST_SPECIMEN_INTEGER = 3

# The index of a place that a masked topk could not fill. It is exact in int32, float32 and JSON, and names no row.
NO_INDEX = -(2**31)
_UNFILLED = f"index {NO_INDEX} is NO_INDEX, a place that topk could not fill"


def out_of_range(shape: Shape, axis: int, index: int) -> OutOfRangeError:
    """take's error for this index."""
    if index == NO_INDEX:
        return OutOfRangeError(f"take: {_UNFILLED}; give fill a value for such places")
    return OutOfRangeError(
        f"take: x is {shape_text(shape)}, and index {index} is out of range for axis {axis} of size {shape[axis]}"
    )


def refuse_no_index(indices: Any) -> None:
    """For NumPy's indexing, which would count it from the end of an axis that is long enough."""
    array = np.asarray(indices)
    if array.dtype.kind == "i" and (array == NO_INDEX).any():
        raise OutOfRangeError(f"{_UNFILLED}; use take with fill, or keep only the indices that are not negative")


def _parse_number(value: Any) -> np.generic | bool | int | float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, str):
        for parse in (lambda word: {"true": True, "false": False}[word.lower()], int, float):
            with suppress(KeyError, ValueError):
                return parse(value)
    if isinstance(value, bool | int | float | np.bool_ | np.integer | np.floating):
        return value
    raise ValueError("must be a number")


def _parse_value(value: Any) -> np.generic | bool | int | float:
    return value if isinstance(value, Size) else _parse_number(value)


class _FloatKey(float):
    """Options are keys, so here -0.0 differs from 0.0, and NaN equals itself."""

    __slots__ = ()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _FloatKey) and self.hex() == other.hex()

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.hex())


def parse_fill(value: Any) -> bool | int | float:
    number = _parse_number(value)
    if isinstance(number, float | np.floating):
        return _FloatKey(number)
    return bool(number) if isinstance(number, bool | np.bool_) else int(number)


def exact_fill(op: str, fill: float, dtype: DType) -> np.generic:
    """A float dtype may round it; any other has to hold that very number."""
    number = float(fill) if isinstance(fill, float) else fill
    with suppress(DTypeError):
        value: np.generic = scalar_array(op, number, dtype, must_fit=True).flat[0]
        if dtype.kind == "f" or value.item() == number:
            return value
    raise DTypeError(f"{op}: x is {dtype}, which cannot hold the fill {number!r:.40}; convert x with astype")


@dataclass(frozen=True, eq=False)
class TakeCall(Call):
    axis: int
    fill: np.generic | None

    @property
    def bytes(self) -> int:
        return 2 * self.outputs[0].nbytes + self.inputs[1].nbytes


class Take(Op):
    operands = ("x", "indices")
    options = (Option.integer("axis", 0), Option("fill", "number", parse_fill, None))

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> TakeCall:
        x, indices = inputs
        axis = self.axis_of(x, options[0])
        if indices.dtype.kind != "i" and not assume(equal(indices.size, 0)):
            raise DTypeError(f"take: indices are {indices.dtype}; they must be integers")
        output = dense(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
        fill = None if options[1] is None else exact_fill(self.name, options[1], x.dtype)
        return TakeCall(self, inputs, (output,), x.dtype, 0, axis, fill)

    def cuts(self, call: TakeCall) -> Iterator[Cut]:
        (x, indices), axis = call.inputs, call.axis
        sources = [(other, None) for other in range(x.rank)]
        spliced = [*sources[:axis], *((None, other) for other in range(indices.rank)), *sources[axis + 1 :]]
        return (Cut(position, input_axes) for position, input_axes in enumerate(spliced))

    def workload(self, call: TakeCall) -> Workload:
        (x, indices), axis = call.inputs, call.axis
        return Workload("", (math.prod(x.shape[:axis]), indices.size, math.prod(x.shape[axis + 1 :])))

    def specimen(self, call: TakeCall, extents: Shape) -> Specimen:
        (x, indices), (outer, count, inner) = call.inputs, extents
        table = dense(x.dtype, (outer, LARGEST_SPECIMEN_INTEGER + 1, inner))
        fill = None if call.fill is None else parse_fill(call.fill)
        return Specimen((table, dense(indices.dtype, (count,))), (1, fill), by_rows=1)


class _BySize(Op):
    def workload(self, call: Call) -> Workload:
        return Workload("", (call.outputs[0].size,))


@dataclass(frozen=True, eq=False)
class ConcatCall(Call):
    axis: int

    @property
    def dtype(self) -> DType:
        return self.computed_in


class Concat(_BySize):
    operands = ("tensors",)
    variadic = True
    options = (Option.integer("axis", 0),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ConcatCall:
        first = inputs[0]
        axis = self.axis_of(first, options[0])
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for position, x in enumerate(inputs):
            others = map(equal, x.shape[:axis] + x.shape[axis + 1 :], before + after)
            if x.rank != first.rank or not all(map(assume, others)):
                raise ShapeError(
                    f"concat: tensor 0 is {shape_text(first.shape)} and tensor {position} is {shape_text(x.shape)}; "
                    f"they may differ only along axis {axis}"
                )
        dtype = reduce(np.promote_types, (x.dtype for x in inputs))
        output = dense(dtype, (*before, sum(x.shape[axis] for x in inputs), *after))
        return ConcatCall(self, inputs, (output,), dtype, 0, axis)

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.computed_in, extents),), (0,), by_rows=1)


@dataclass(frozen=True, eq=False)
class FullCall(Call):
    value: Any  # a NumPy scalar; or a Size, which lowering turns into a count


class Full(_BySize):
    operands = ()
    options = (Option.sizes("shape"), Option("value", "number", _parse_value, takes_sizes=True), Option.dtype())

    def settle(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        shape, value, dtype = super().settle(options)
        if isinstance(value, Size):
            return shape, value, INT64 if dtype is None else dtype
        if dtype is None:
            dtype = widened_dtype(value.dtype) if isinstance(value, np.generic) else default_dtype(type(value))
        # As bytes, because 0.0 and -0.0 are equal and NaN is not even itself.
        return shape, scalar_array(self.name, value, dtype, must_fit=True).tobytes(), dtype

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> FullCall:
        shape, value, dtype = options
        if not all(assume(size >= 0) for size in shape):
            raise ShapeError(f"full: shape {shape} has a negative size")
        value = fitting(self.name, value, dtype) if isinstance(value, Size) else np.frombuffer(value, dtype)[0]
        return FullCall(self, (), (dense(dtype, shape),), dtype, 0, value)

    def specimen(self, call: FullCall, extents: Shape) -> Specimen:
        return Specimen((), (extents, call.value.tobytes(), call.computed_in), by_rows=0)


class Arange(_BySize):
    operands = ()
    options = (Option.size("stop"), Option.dtype())

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        stop, dtype = options
        dtype = INT64 if dtype is None else dtype
        if dtype == BOOL and not assume(stop <= 2):
            raise DTypeError(f"arange: bool cannot count to {stop}; use an integer dtype")
        return Call(self, (), (dense(dtype, (maximum(0, stop),)),), dtype, 0)

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((), (extents[0], call.computed_in), by_rows=0)


FULL = Full("full", "A tensor of one value.")
MOVEMENT = (
    Take(
        "take",
        "The entries of x at these indices along an axis; negative ones count from the end, and NO_INDEX gives fill.",
    ),
    Concat("concat", "The tensors joined along an axis."),
    FULL,
    Arange("arange", "0, 1, ... up to but not including stop; int64 by default."),
)
