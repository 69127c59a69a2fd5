"""Made-up operands for a check, with the answers that they should give. They are the same in every process."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.checks.bounds import TOLERANCES, Bounds, evaluate, layout_of, run_on_cpu
from shunter._backends.gpu.plan import COUNTED
from shunter._dtypes import INT64, Array, DType, Shape, bits_of, is_integer, value_of
from shunter._layout import Layout
from shunter._ops.base import CONSTANT, Call, Program
from shunter._ops.gathering import LARGEST_SPECIMEN_INTEGER
from shunter._ops.matmul import MATMUL

FIRST_COUNT = -3
_FLOAT_NUMBERS, _INTEGER_NUMBERS = (0.125, 0.25, 0.5, 0.75, 1.25, 1.5, 2.0), (1, 2, 3)
_DRAWS_OF_NUMBERS, _ENOUGH_VARIETY = 16, 0.3
_LARGE_INTEGERS = {1: 2**7, 2: 2**15, 4: 2**30, 8: 2**40}  # by item size; unsigned dtypes wrap the negative ones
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
    if is_integer(dtype):
        lowest = -LARGEST_SPECIMEN_INTEGER if dtype.kind == "i" else 0
        return generator.integers(lowest, LARGEST_SPECIMEN_INTEGER + 1, shape).astype(dtype)
    values = generator.uniform(-2, 2, shape)
    return np.where(generator.random(shape) < 0.5, np.round(4 * values) / 4, values).astype(dtype)


def with_large_integers(values: Array, where: Array, seed: int) -> Array:
    """Small integers alone would not show a kernel that loses their upper bits."""
    if not is_integer(values.dtype):
        return values
    limit = _LARGE_INTEGERS[values.itemsize]
    large = np.random.default_rng([seed, 1]).integers(-limit, limit, values.shape)
    return np.where(where, large.astype(values.dtype), values)


def as_factors(values: Array) -> Array:
    """Like them, but such that a long product neither overflows nor comes to 0."""
    if values.dtype.kind == "f":
        return np.copysign(np.exp2(values / 16), values)
    if values.dtype.kind == "b":
        return values | (np.arange(values.size).reshape(values.shape) % 601 > 9)
    return values | 1


def of_call(call: Call, inputs: Sequence[Array] = ()) -> Sample:
    """For an op that does not amplify rounding. The call is small, and its inputs are dense."""
    inputs = inputs or [made_up(x.dtype, x.shape, seed) for seed, x in enumerate(call.inputs)]
    expected = []
    for values in run_on_cpu(call, inputs):
        bounds = Bounds.exactly(values)
        if values.dtype.kind == "f":
            sizes = np.nan_to_num(bounds.magnitudes(), posinf=0)
            bounds = bounds.widened(TOLERANCES[values.itemsize] * (sizes + sizes.max() / 5))
        expected.append(bounds)
    return Sample(inputs, expected)


def of_picking(call: Call, indices: Array | None = None) -> Sample:
    """For an op that only picks values of its first input, so that the CPU's answer is the only right one."""
    x, *others = (made_up(x.dtype, x.shape, seed) for seed, x in enumerate(call.inputs))
    is_odd_line = np.indices(x.shape)[0] % 2 == 1  # the others keep their ties
    inputs = [with_large_integers(x, is_odd_line, 0), *(others if indices is None else [indices])]
    return Sample(inputs, [Bounds.exactly(values) for values in run_on_cpu(call, inputs)])


def product(dtypes: Sequence[DType], computed_in: DType, sizes: Shape, by_columns: bool) -> tuple[list[Array], Bounds]:
    """a and b, and a @ b. `sizes` are those of the batch, if any, and m, n and k."""
    *batch, m, n, k = sizes
    a, b = made_up(dtypes[0], (*batch, m, k), 100), made_up(dtypes[1], (*batch, k, n), 101)
    # In every other row and column, which leaves some products small.
    a = with_large_integers(a, np.arange(m)[:, None] % 2 == 1, 100)
    b = with_large_integers(b, np.arange(n) % 2 == 1, 101)
    if b.dtype.kind == "f":
        b /= 4  # or most products would saturate an activation

    def multiply(a: Array, b: Array) -> Array:
        a, b = (x.astype(computed_in) for x in (a, b))
        return run_on_cpu(MATMUL.describe((layout_of(a), layout_of(b)), (False, False, computed_in)), [a, b])[0]

    bounds = Bounds.exactly(multiply(a, b))
    if computed_in.kind == "f":
        bounds = bounds.widened(TOLERANCES[computed_in.itemsize] * multiply(np.abs(a), np.abs(b)))
    return [np.ascontiguousarray(x.mT).mT if by_columns else x for x in (a, b)], bounds


def with_made_up_numbers(program: Program, kinds: Sequence[DType | None]) -> Program:
    """A kernel serves any numbers, and the caller's own, such as a factor of 0, could hide a fault.

    So could ours, as the bounds of a clamp in the wrong order do. They are drawn until the result varies.
    """
    if not any(each.kernel == CONSTANT for each in program):
        return program
    best, best_variety = program, -1.0
    for seed in range(_DRAWS_OF_NUMBERS):
        drawn = _with_numbers(program, np.random.default_rng(seed))
        _, result = through_program(drawn, kinds, (128,))
        _, counts = np.unique(result.low[result.known], return_counts=True)
        variety = (counts.sum() - counts.max(initial=0)) / result.known.size  # the share unlike the commonest value
        if variety > best_variety:
            best, best_variety = drawn, variety
        if variety >= _ENOUGH_VARIETY:
            break
    return best


def _with_numbers(program: Program, generator: np.random.Generator) -> Program:
    """Signs are kept."""
    instructions = list(program)
    for n, each in enumerate(program):
        if each.kernel == CONSTANT:
            number = generator.choice(_FLOAT_NUMBERS if each.dtype.kind == "f" else _INTEGER_NUMBERS)
            sign = -1 if value_of(each.given[0], each.dtype).item() < 0 else 1
            instructions[n] = each._replace(given=(bits_of(each.dtype.type(sign * number)),))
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
    values, is_large = (
        made_up(dtype, positive.shape, seed),
        np.random.default_rng([seed, 2]).random(positive.shape) < 0.1,
    )
    return with_large_integers(np.where(positive, np.abs(values), values), is_large, seed)
