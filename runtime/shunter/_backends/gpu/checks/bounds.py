"""What a right kernel may answer, worked out with the CPU's scalar kernels.

Two right kernels round differently, and a program can amplify that, or turn it into another integer or truth value.
So no fixed tolerance fits every program. Each value is an interval instead, which is carried through the instructions.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from shunter._backends.cpu.device import CpuDevice
from shunter._dtypes import FLOAT64, INT32, INT64, Array, DType, Shape, is_integer, value_of
from shunter._layout import Layout, strided
from shunter._native import Reuse, lend
from shunter._ops.base import CONSTANT, CONVERT, Call, Instruction, Program
from shunter._ops.folds import Fold
from shunter._ops.fused import MAP, cost_of
from shunter._options import Options

# By item size. Both sides round, so these are wider than the accuracy that is promised.
TOLERANCES = {2: 4e-3, 4: 5e-5, 8: 1e-12}
_ARITHMETIC = ("add", "subtract", "multiply", "divide")
_ULPS = 4  # of those; a device need not round to nearest, and OpenCL may divide with 2.5
_WIDEST = 0.05  # of an interval, relative to its values or to 1; a wider one says nothing


@dataclass(frozen=True, slots=True)
class Bounds:
    """Where an element is `known`, a right answer lies from `low` to `high`. Elsewhere it may be anything."""

    low: Array
    high: Array
    known: Array

    @classmethod
    def exactly(cls, values: Array) -> "Bounds":
        return cls(values, values, np.ones(values.shape, bool))

    @property
    def dtype(self) -> DType:
        return self.low.dtype

    def widened(self, error: Array) -> "Bounds":
        """Infinity and NaN are never known, since a device without float controls need not keep them."""
        low, high = (self.low - error).astype(self.dtype), (self.high + error).astype(self.dtype)
        return Bounds(low, high, self.known & np.isfinite(low) & np.isfinite(high))

    def magnitudes(self) -> Array:
        return np.maximum(np.abs(self.low.astype(FLOAT64)), np.abs(self.high.astype(FLOAT64)))  # type: ignore[no-any-return]

    def fault_in(self, answer: Array) -> str | None:
        wrong = self.known & ~((self.low <= answer) & (answer <= self.high))
        if not wrong.any():
            return None
        place = tuple(np.argwhere(wrong)[0])
        low, high = self.low[place], self.high[place]
        wanted = low if low == high else f"{low / 2 + high / 2:.6g}"
        return f"{wrong.sum()} of {wrong.size} values differ from the CPU's, such as {answer[place]} for {wanted}"


@cache
def _host() -> CpuDevice:
    """No runtime's, so that checks count in neither its profile nor its memory."""
    return CpuDevice(Options(threads=1, simd_width=0))


def layout_of(array: Array) -> Layout:
    return strided(array.dtype, array.shape, array.strides)


def run_on_cpu(call: Call, inputs: Sequence[Array]) -> list[Array]:
    backend = _host().reference
    kernel = backend.compile(call, backend.variants(call, Reuse.FRESH)[0])
    outputs = [np.empty(layout.shape, layout.dtype) for layout in call.outputs]
    regions = [(lend(array), 0) for array in (*inputs, *outputs)]
    kernel.launch(regions, _host().allocate(kernel.scratch_bytes, recycle=False)).wait()
    return outputs


def evaluate(program: Program, operands: Sequence[Bounds], shape: Shape) -> Bounds:
    """The operands all have this shape, and the program does not count."""
    registers = list(operands)
    for each in program:
        if each.kernel == CONSTANT:
            registers.append(Bounds.exactly(np.full(shape, value_of(each.given[0], each.dtype))))
        else:
            registers.append(_apply(each.kernel, [registers[n] for n in each.inputs], each.dtype))
    return registers[-1]


def converted(x: Bounds, dtype: DType) -> Bounds:
    return x if x.dtype == dtype else _apply(CONVERT, [x], dtype)


def _apply(kernel: str, inputs: list[Bounds], dtype: DType) -> Bounds:
    known = _has_one_answer(kernel, inputs, dtype)
    if kernel == "pow" and dtype.kind != "f":  # the CPU would refuse all of it for one negative power
        inputs = [inputs[0], Bounds.exactly(np.maximum(inputs[1].low, 0))]
    # An op is at its least and greatest where each input is at one of these points.
    points = [np.stack(side) for side in zip(*itertools.product(*map(_points, inputs)), strict=True)]
    instruction = Instruction(kernel, tuple(range(len(inputs))), dtype)
    call = MAP.describe(tuple(map(layout_of, points)), (kernel, points[0].shape, (instruction,)))
    (values,) = run_on_cpu(call, points)
    result = Bounds(values.min(axis=0), values.max(axis=0), known)
    if dtype.kind == "f":
        result = result.widened(_rounding_error(instruction, inputs, result))
        known = result.known & (result.high - result.low <= _WIDEST * (1 + result.magnitudes()))
    else:
        known = known & (result.low == result.high)
    # A harmless value stands in for those that are not known.
    one = dtype.type(1)
    return Bounds(np.where(known, result.low, one), np.where(known, result.high, one), known)


def _points(x: Bounds) -> list[Array]:
    """The interval's ends; and 0 if it is inside, where ops have their poles and turns."""
    if np.array_equal(x.low, x.high):
        return [x.low]
    if not ((x.low < 0) & (x.high > 0)).any():
        return [x.low, x.high]
    return [x.low, x.high, np.clip(np.zeros_like(x.low), x.low, x.high)]


def _has_one_answer(kernel: str, inputs: list[Bounds], dtype: DType) -> Array:
    """False where the result could be anything, whatever it is at the inputs' points."""
    a, b = inputs[0], inputs[-1]
    if kernel == "where":
        return a.known & np.where(a.low, inputs[1].known, b.known)
    known: Array = a.known & b.known
    if kernel in ("equal", "not_equal"):
        are_exact = (a.low == a.high) & (b.low == b.high)
        known &= are_exact | (a.high < b.low) | (b.high < a.low)
    elif kernel == "pow" and dtype.kind != "f":
        known &= b.low >= 0
    elif kernel == CONVERT and a.dtype.kind == "f" and is_integer(dtype):
        known &= np.trunc(a.low) == np.trunc(a.high)  # the ends may wrap to the same integer
    elif kernel in ("copysign", "atan2"):  # they show the sign of a zero, which a device need not keep
        signed = b if kernel == "copysign" else a
        known &= (signed.low > 0) | (signed.high < 0)
    elif kernel == "remainder" and dtype.kind == "f":  # it jumps wherever the quotient does
        quotients = _apply("floor_divide", inputs, dtype)
        are_exact = (a.low == a.high) & (b.low == b.high)
        known &= are_exact | (quotients.known & (quotients.high - quotients.low < 0.5))
    return known


def _rounding_error(instruction: Instruction, inputs: list[Bounds], result: Bounds) -> Array:
    dtype, x, magnitudes = result.dtype, inputs[0], result.magnitudes()
    if cost_of((instruction,)) > 1:
        # The last term is for gelu and silu, which turn between the ends of an interval.
        width = x.high.astype(FLOAT64) - x.low if len(inputs) == 1 else 0
        error = TOLERANCES[dtype.itemsize] * (magnitudes + 0.1) + width**2
        return np.where((magnitudes == 0) & (x.magnitudes() == 0), 0, error)  # such as sqrt(0), which is exact
    rounds: Array | bool = instruction.kernel in _ARITHMETIC
    if instruction.kernel == CONVERT and dtype.itemsize > 2:  # float16 is rounded by our own code
        rounds = (result.low.astype(x.dtype) != x.low) | (result.high.astype(x.dtype) != x.high)
    limits = np.finfo(dtype)
    # A subnormal may be flushed to 0.
    return np.where(rounds & (magnitudes > 0), _ULPS * limits.eps * magnitudes + limits.tiny, 0)


def folded(
    fold: Fold, x: Bounds, computed_in: DType, dtype: DType, *, averages: bool = False, takes_root: bool = False
) -> Bounds:
    """Along the last axis, which is kept."""
    running = _running(fold, x, computed_in, dtype)
    total = Bounds(running.low[..., -1:], running.high[..., -1:], running.known[..., -1:])
    if averages:
        total = Bounds(total.low / x.low.shape[-1], total.high / x.low.shape[-1], total.known)
    if takes_root:
        total = Bounds(np.sqrt(np.maximum(total.low, 0)), np.sqrt(total.high), total.known)
    return _as_stored(fold, total, computed_in, dtype)


def scanned(fold: Fold, x: Bounds, computed_in: DType, dtype: DType) -> Bounds:
    """Along the last axis."""
    return _as_stored(fold, _running(fold, x, computed_in, dtype), computed_in, dtype)


def _running(fold: Fold, x: Bounds, computed_in: DType, dtype: DType) -> Bounds:
    """The fold up to each place. Sums and products of floats are given in float64."""
    if dtype.kind != "f" and (computed_in == INT32 or computed_in.kind == "f"):
        computed_in = INT64
    x = converted(x, computed_in)
    ends, known = np.stack([x.low, x.high]), np.logical_and.accumulate(x.known, axis=-1)
    if not _rounds(fold, dtype):
        return Bounds(*getattr(np, fold.combine).accumulate(ends, axis=-1), known)  # type: ignore[call-arg]

    ends, limits, tolerance = ends.astype(FLOAT64), np.finfo(x.dtype), TOLERANCES[x.dtype.itemsize]
    sizes = np.stack([np.abs(np.clip(0, *ends)), x.magnitudes()])  # the least and the greatest
    if fold is Fold.PRODUCT:
        # No run of neighbours, which a kernel may multiply first, leaves the range.
        logarithms = np.log(np.where(sizes > 0, sizes, 1)).cumsum(axis=-1)
        known &= np.maximum.accumulate(np.abs(logarithms).max(axis=0), axis=-1) < -np.log(limits.tiny) / 3
        margin = tolerance + limits.eps * np.arange(ends.shape[-1])
        least, most = sizes.cumprod(axis=-1) * np.stack([1 - margin, 1 + margin]).reshape(2, *[1] * (ends.ndim - 2), -1)
        sign = np.sign(ends[1]).cumprod(axis=-1) * (least > 0)
        return Bounds(np.where(sign > 0, least, -most), np.where(sign < 0, -least, most), known)

    ends = sizes**2 if fold.squares else ends
    error = tolerance * np.abs(ends).max(axis=0)
    # The kernel's own total may overflow where this one does not.
    known &= np.abs(ends).sum(axis=0).cumsum(axis=-1) < limits.max
    return Bounds((ends[0] - error).cumsum(axis=-1), (ends[1] + error).cumsum(axis=-1), known)


def _rounds(fold: Fold, dtype: DType) -> bool:
    return dtype.kind == "f" and fold not in (Fold.MAX, Fold.MIN)


def _as_stored(fold: Fold, total: Bounds, computed_in: DType, dtype: DType) -> Bounds:
    if _rounds(fold, dtype):
        total = Bounds(total.low.astype(computed_in), total.high.astype(computed_in), total.known)
        total = total.widened(np.finfo(computed_in).tiny ** 0.5)  # tiny squares vanish
    return converted(total, dtype)


def best(x: Bounds, k: int, largest: bool) -> list[Bounds]:
    """topk's values and indices along the last axis. An index is known if no other place could have its value."""
    ranks = slice(-1, -k - 1, -1) if largest else slice(k)
    low, high = (np.sort(end, axis=-1)[..., ranks] for end in (x.low, x.high))
    known = np.broadcast_to(x.known.all(axis=-1, keepdims=True), low.shape)
    candidates = (x.low[..., None, :] <= high[..., None]) & (low[..., None] <= x.high[..., None, :])
    indices = candidates.argmax(axis=-1)
    return [Bounds(low, high, known), Bounds(indices, indices, known & (candidates.sum(axis=-1) == 1))]
