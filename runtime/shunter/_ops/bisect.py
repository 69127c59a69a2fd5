"""The binary search under searchsorted and isin."""

from collections.abc import Iterator
from typing import Any

from shunter._dtypes import INT64, Shape
from shunter._layout import Layout, dense
from shunter._ops.along_axis import compared_in
from shunter._ops.base import Call, Cut, Op, Option, Specimen, Workload, call_type
from shunter._ops.composite import Ops, Placeholder
from shunter._sizes import fixed


@call_type
class BisectCall(Call):
    after_equals: bool


class Bisect(Op):
    """`a` is a vector, of the dtype of the values."""

    operands = ("a", "values")
    options = (Option.flag("after_equals", False),)

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> BisectCall:
        a, values = inputs
        return BisectCall(
            self, inputs, (dense(INT64, values.shape),), compared_in(a.dtype), 200 * values.size, *options
        )

    def cuts(self, call: Call) -> Iterator[Cut]:
        return (Cut(axis, (None, axis)) for axis in range(call.inputs[1].rank))

    def workload(self, call: Call) -> Workload:
        return Workload("", (call.inputs[1].size,))

    def specimen(self, call: Call, extents: Shape) -> Specimen:
        dtype = call.inputs[0].dtype  # A made-up line is in order only if it has one value.
        return Specimen((dense(dtype, (1,)), dense(dtype, extents)), (False,), by_rows=0)


def _sorts_before(ops: Ops, a: Placeholder, b: Placeholder) -> Any:
    """a < b, where NaN counts as largest."""
    return ~((a >= b) | ops.isnan(a)) if "f" in (a.dtype.kind, b.dtype.kind) else a < b


def places_in_sorted(ops: Ops, lines: Placeholder, values: Placeholder, after_equals: bool) -> Any:
    """A binary search along the last axis, for all values at once. Each halving is a gather."""
    length = lines.shape[-1]
    last_before = ops.full(values.shape, -1, INT64)
    for bit in reversed(range(next(bits for bits in range(64) if fixed(length < 2**bits)))):
        further = ops.minimum(last_before + 2**bit, length - 1)
        there = ops.take_along_axis(lines, further, -1)
        passes = ~_sorts_before(ops, values, there) if after_equals else _sorts_before(ops, there, values)
        last_before = ops.where(passes, further, last_before)
    return last_before + 1


BISECT = Bisect("bisect", "Where each value would go in the sorted vector a.")
