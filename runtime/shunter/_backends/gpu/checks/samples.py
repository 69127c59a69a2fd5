"""Made-up operands for a check, with the answers that they should give. They are the same in every process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.checks.bounds import TOLERANCES, Bounds, evaluate, layout_of, run_on_cpu
from shunter._backends.gpu.plan import COUNTED
from shunter._dtypes import INT64, Array, DType, Shape, bits_of, value_of
from shunter._layout import Layout
from shunter._ops.base import Call
from shunter._ops.fused import CONSTANT, Program
from shunter._ops.matmul import MATMUL
from shunter._ops.movement import LARGEST_SPECIMEN_INTEGER

FIRST_COUNT = -3
_FLOAT_NUMBERS, _INTEGER_NUMBERS = (0.75, 2.0, 1.25, 0.5, 1.5), (2, 3, 1)
_LARGE_INTEGERS = {1: 2**7, 4: 2**30, 8: 2**40}  # by item size
_LARGEST_USEFUL = 1e4  # a larger float would hide its neighbours' errors in a sum
_REDRAWS = 2


@dataclass(frozen=True, slots=True)
class Sample:
    """Each input lies in memory without gaps, in some order of its axes."""

    inputs: Sequence[Array]
    expected: Sequence[Bounds]

    @property
    def layouts(self) -> list[Layout]:
        outputs = (np.empty(x.low.shape, x.dtype) for x in self.expected)
        return [layout_of(array) for array in (*self.inputs, *outputs)]


def made_up(dtype: DType, shape: Shape, seed: int) -> Array:
    """Values of about unit size and either sign. Half of the floats are quarters, so that some are equal."""
    generator = np.random.default_rng(seed)
    if dtype.kind == "b":
        return generator.random(shape) < 0.6
    if dtype.kind == "i":
        return generator.integers(-LARGEST_SPECIMEN_INTEGER, LARGEST_SPECIMEN_INTEGER + 1, shape).astype(dtype)
    values = generator.uniform(-2, 2, shape)
    return np.where(generator.random(shape) < 0.5, np.round(4 * values) / 4, values).astype(dtype)


def of_call(call: Call, inputs: Sequence[Array] = ()) -> Sample:
    """For an op that does not amplify rounding. The call is small, and its inputs are dense."""
    inputs = inputs or [made_up(x.dtype, x.shape, seed) for seed, x in enumerate(call.inputs)]
    expected = []
    for values in run_on_cpu(call, inputs):
        bounds = Bounds.exactly(values)
        if values.dtype.kind == "f":
            sizes = np.nan_to_num(bounds.magnitudes(), posinf=0)
            bounds = bounds.widened(TOLERANCES[values.itemsize] * (sizes + sizes.max()))
        expected.append(bounds)
    return Sample(inputs, expected)


def product(dtypes: Sequence[DType], computed_in: DType, sizes: Shape, by_columns: bool) -> tuple[list[Array], Bounds]:
    """a and b, and a @ b. `sizes` are those of the batch, if any, and m, n and k."""
    *batch, m, n, k = sizes
    a, b = made_up(dtypes[0], (*batch, m, k), 100), made_up(dtypes[1], (*batch, k, n), 101)
    if b.dtype.kind == "f":
        b /= 4  # or most products would saturate an activation

    def multiply(a: Array, b: Array) -> Array:
        return run_on_cpu(MATMUL.describe((layout_of(a), layout_of(b)), (False, False, computed_in)), [a, b])[0]

    bounds = Bounds.exactly(multiply(a, b))
    if computed_in.kind == "f":
        bounds = bounds.widened(TOLERANCES[computed_in.itemsize] * multiply(np.abs(a), np.abs(b)))
    return [np.ascontiguousarray(x.mT).mT if by_columns else x for x in (a, b)], bounds


def with_made_up_numbers(program: Program) -> Program:
    """A kernel serves any numbers, and the caller's own, such as a factor of 0, could hide a fault. Signs are kept."""
    instructions = list(program)
    for n, each in enumerate(program):
        if each.kernel == CONSTANT:
            numbers = _FLOAT_NUMBERS if each.dtype.kind == "f" else _INTEGER_NUMBERS
            sign = -1 if value_of(each.given[0], each.dtype).item() < 0 else 1
            instructions[n] = each._replace(given=(bits_of(each.dtype.type(sign * numbers[n % len(numbers)])),))
    return tuple(instructions)


def count_steps(shape: Shape) -> Shape:
    """Of an operand that counts, from FIRST_COUNT."""
    return tuple(range(len(shape), 0, -1))


def kinds_of(chain: Chain) -> list[DType | None]:
    """Each operand's dtype, or None if it counts."""
    return [None if x.slot == COUNTED else x.dtype for x in chain.operands]


def through_program(
    program: Program, kinds: Sequence[DType | None], shape: Shape, first: Bounds | None = None
) -> tuple[list[Array], Bounds]:
    """The program's stored operands, and its result. `first` stands in for the first operand, if it is computed.

    Where a result is not known, as the logarithm of a negative number is not, the operands of another place are used.
    """
    generator, given = np.random.default_rng(0), [first] if first else []
    counts = FIRST_COUNT + np.tensordot(count_steps(shape), np.indices(shape, INT64), 1)
    # A program may need all of its operands to be positive, and many would seldom be so by chance.
    positive = generator.random(shape) < 0.3
    kinds = kinds[len(given) :]
    arrays = [counts if dtype is None else _operand(dtype, positive, seed) for seed, dtype in enumerate(kinds, 1)]
    stored = [array for array, dtype in zip(arrays, kinds, strict=True) if dtype is not None]
    for redraws_left in range(0 if first else _REDRAWS, -1, -1):
        result = evaluate(program, [*given, *map(Bounds.exactly, arrays)], shape)
        useful = result.known
        if result.dtype.kind == "f" and (modest := useful & (result.magnitudes() < _LARGEST_USEFUL)).any():
            useful = modest
        if not redraws_left or useful.all() or not useful.any():
            break
        sources = generator.choice(np.flatnonzero(useful), math.prod(shape) - useful.sum())
        for array in stored:
            array[~useful] = array.flat[sources]
    return stored, result


def _operand(dtype: DType, positive: Array, seed: int) -> Array:
    values, generator = made_up(dtype, positive.shape, seed), np.random.default_rng([seed, 1])
    values = np.where(positive, np.abs(values), values)
    if dtype.kind == "i":
        large = generator.integers(-_LARGE_INTEGERS[dtype.itemsize], _LARGE_INTEGERS[dtype.itemsize], values.shape)
        values = np.where(generator.random(values.shape) < 0.1, large, values).astype(dtype)
    return values
