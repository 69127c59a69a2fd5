"""Ops that gather, join or generate values."""

import math
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, INT64, DType, Shape, shape_text, widened_dtype
from shunter._errors import DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, default_dtype, scalar_array

# Specimens hold the integers from 0 to this, so any of them is an index into an axis one longer.
LARGEST_SPECIMEN_INTEGER = 3


class Take(Op):
    """Details: `axis`."""

    operands = ("x", "indices")
    options = (Option.integer("axis", 0),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        x, indices = inputs
        axis = self.axis_of(x, options[0])
        if indices.dtype.kind != "i" and indices.size:
            raise DTypeError(f"take: indices are {indices.dtype}; they must be integers")
        output = dense(x.dtype, x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
        touched = 2 * output.nbytes + indices.nbytes
        return Call(self, inputs, (output,), x.dtype, 0, {"axis": axis}, touched)

    def cuts(self, call: Call) -> Iterator[Cut]:
        (x, indices), axis = call.inputs, call.details["axis"]
        sources = [(other, None) for other in range(x.rank)]
        spliced = [*sources[:axis], *((None, other) for other in range(indices.rank)), *sources[axis + 1 :]]
        return (Cut(position, input_axes) for position, input_axes in enumerate(spliced))

    def workload(self, call: Call) -> Workload:
        (x, indices), axis = call.inputs, call.details["axis"]
        return Workload("", (math.prod(x.shape[:axis]), indices.size, math.prod(x.shape[axis + 1 :])))

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        (x, indices), (outer, count, inner) = call.inputs, extents
        table = dense(x.dtype, (outer, LARGEST_SPECIMEN_INTEGER + 1, inner))
        return Specimen((table, dense(indices.dtype, (count,))), (1,), by_rows=1)


class _BySize(Op):
    def working_dtype(self, call: Call) -> DType:
        return call.outputs[0].dtype

    def workload(self, call: Call) -> Workload:
        return Workload("", (call.outputs[0].size,))


class Concat(_BySize):
    """Details: `axis`."""

    operands = ("tensors",)
    variadic = True
    options = (Option.integer("axis", 0),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        first = inputs[0]
        axis = self.axis_of(first, options[0])
        before, after = first.shape[:axis], first.shape[axis + 1 :]
        for position, x in enumerate(inputs):
            if x.rank != first.rank or x.shape[:axis] != before or x.shape[axis + 1 :] != after:
                raise ShapeError(
                    f"concat: tensor 0 is {shape_text(first.shape)} and tensor {position} is {shape_text(x.shape)}; "
                    f"they may differ only along axis {axis}"
                )
        dtype = reduce(np.promote_types, (x.dtype for x in inputs))
        output = dense(dtype, (*before, sum(x.shape[axis] for x in inputs), *after))
        return Call(self, inputs, (output,), dtype, 0, {"axis": axis})

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((dense(call.computed_in, extents),), (0,), by_rows=1)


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


class Full(_BySize):
    """Details: `value`, a NumPy scalar."""

    operands = ()
    options = (Option.integers("shape"), Option("value", "number", _parse_number), Option.dtype())

    def settle(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        shape, value, dtype = super().settle(options)
        if dtype is None:
            dtype = widened_dtype(value.dtype) if isinstance(value, np.generic) else default_dtype(type(value))
        # As bytes, because 0.0 and -0.0 are equal and NaN is not even itself.
        return shape, scalar_array(self.name, value, dtype, must_fit=True).tobytes(), dtype

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        shape, value, dtype = options
        if any(size < 0 for size in shape):
            raise ShapeError(f"full: shape {shape} has a negative size")
        return Call(self, (), (dense(dtype, shape),), dtype, 0, {"value": np.frombuffer(value, dtype)[0]})

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((), (extents, call.details["value"].tobytes(), call.computed_in), by_rows=0)


class Arange(_BySize):
    operands = ()
    options = (Option.integer("stop"), Option.dtype())

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        stop, dtype = options
        dtype = INT64 if dtype is None else dtype
        if dtype == BOOL and stop > 2:
            raise DTypeError(f"arange: bool cannot count to {stop}; use an integer dtype")
        return Call(self, (), (dense(dtype, (max(0, stop),)),), dtype, 0, {})

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        return Specimen((), (extents[0], call.computed_in), by_rows=0)


MOVEMENT = (
    Take("take", "The entries of x at these indices along an axis; negative ones count from the end."),
    Concat("concat", "The tensors joined along an axis."),
    Full("full", "A tensor of one value."),
    Arange("arange", "0, 1, ... up to but not including stop; int64 by default."),
)
