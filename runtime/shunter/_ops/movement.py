"""Ops that join, pad or generate values."""

from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, DType, Shape, shape_text, widened_dtype
from shunter._errors import DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import (
    Call,
    Op,
    Option,
    Specimen,
    Workload,
    call_type,
    default_dtype,
    fitting,
    parse_integers,
    parse_nested,
    parse_size,
    scalar_array,
)
from shunter._sizes import Size, assume, equal, maximum


def _parse_number(value: Any) -> np.generic | bool | int | float:
    if getattr(value, "ndim", None) == 0:  # an array, or any library's tensor
        value = np.asarray(value)[()]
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


class _BySize(Op):
    def workload(self, call: Call) -> Workload:
        return Workload("", (call.outputs[0].size,))


@call_type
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


def _parse_widths(value: Any) -> Shape:
    """NumPy's pairs become one list."""
    value = parse_nested(value)
    if isinstance(value, list | tuple) and all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in value):
        value = [width for pair in value for width in pair]
    return parse_integers(value, parse_size)


def widths_for(shape: Shape, given: Shape) -> Shape:
    """Those before and after each axis."""
    count = 2 * len(shape)
    widths = (given * count)[:count] if len(given) in (1, 2) else given
    if len(widths) != count or not all(assume(width >= 0) for width in widths):
        raise ShapeError(f"pad: x is {shape_text(shape)}, so pad_width is 1, 2 or {count} widths from 0, not {given}")
    return widths


@call_type
class PadCall(Call):
    before: Shape  # the width of the border in front, on each axis
    value: np.generic


class Pad(_BySize):
    options = (
        Option("pad_width", "integers", _parse_widths, takes_sizes=True),
        Option("constant_values", "number", parse_fill, 0),
    )

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> PadCall:
        (x,), (given, fill) = inputs, options
        widths = widths_for(x.shape, given)
        output = dense(x.dtype, tuple(map(sum, zip(widths[::2], x.shape, widths[1::2], strict=True))))
        return PadCall(self, inputs, (output,), x.dtype, 0, widths[::2], exact_fill(self.name, fill, x.dtype))

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.computed_in, extents),), ((1,), 1), by_rows=0)


@call_type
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
            kind = float if isinstance(value, float) else type(value)
            dtype = widened_dtype(value.dtype) if isinstance(value, np.generic) else default_dtype(kind)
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
ARANGE = Arange("arange", "0, 1, ... up to but not including stop; int64 by default.")
PAD = Pad("pad", "x within a border of one value.")
CONCAT = Concat("concat", "The tensors joined along an axis.")
