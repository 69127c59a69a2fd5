"""Plans for layer_norm and rms_norm."""

import math

import numpy as np

from shunter._backends.gpu.along_axis import fold_last_axis, power_of_two_from
from shunter._backends.gpu.elementwise import computed_bits, fill, map_onto
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import Operand, divide_up, norm_vectors
from shunter._dtypes import FLOAT32, FLOAT64
from shunter._ops.base import broadcast_shape, scalar_array
from shunter._ops.folds import Fold
from shunter._ops.layers import NormCall

_USUAL_CHAIN, _LONGEST_CHAIN = 8, 64  # of one thread's running sum
# As in norm.kernel: a line with a value beyond the first is multiplied by the second, or its squares might overflow.
_HUGE = {FLOAT32: (2.0**50, 2.0**-76), FLOAT64: (2.0**480, 2.0**-540)}
# Likewise a line whose values are all below the first, or they might vanish; unless eps is large enough to hide that.
_TINY = {FLOAT32: (2.0**-36, 2.0**86), FLOAT64: (2.0**-400, 2.0**600)}


def plan_norm(plan: Plan, call: NormCall) -> None:
    x, *_, out = plan.operands
    if not x.size:
        return
    vectors = {name: vector.broadcast_to(x.shape) for name, vector in norm_vectors(call, plan.operands).items()}
    lanes = min(plan.group_size, power_of_two_from(divide_up(x.shape[-1], _USUAL_CHAIN)))
    if x.shape[-1] > lanes * _LONGEST_CHAIN or not all(plan.can_bind(each, 1) for each in (x, out, *vectors.values())):
        _normalize_in_passes(plan, call, vectors)
        return

    def words(value: float) -> tuple[int, int]:
        return two_words(computed_bits(scalar_array(call.op.name, value, call.computed_in).flat[0]))

    tiny_eps = scaled_tiny_eps(call)
    flags = (call.centred, "weight" in vectors, "bias" in vectors, tiny_eps is not None)
    plan.add(
        Task(
            "norm",
            call.computed_in,
            [x, vectors.get("weight"), vectors.get("bias"), out],
            groups=lambda shape: divide_up(math.prod(shape[:3]) * lanes, plan.group_size),
            arguments=lambda starts: (lanes, 1, *words(_eps_of(call)), *words(tiny_eps or 0)),
            opcode=sum(flag << bit for bit, flag in enumerate(flags)),
            own_axes=1,
            uncut_axes=1,
        )
    )


def _eps_of(call: NormCall) -> float:
    """One that is too small for the dtype must not become 0, or a constant line would give NaN."""
    eps: float = call.eps
    return max(eps, float(np.finfo(call.computed_in).smallest_subnormal)) if eps else eps


def scaled_tiny_eps(call: NormCall) -> float | None:
    """eps for a tiny line once that is scaled; None if no line needs to be."""
    tiny, unit = _TINY[call.computed_in]
    return call.eps * unit * unit if call.eps < tiny * tiny else None


def _normalize_in_passes(plan: Plan, call: NormCall, vectors: dict[str, Operand]) -> None:
    """A line too long for one group is shared among many."""
    x, *_, out = plan.operands
    dtype, eps = call.computed_in, _eps_of(call)

    def constant(value: float) -> Operand:
        operand = plan.temporary(dtype, ())
        fill(plan, scalar_array(call.op.name, value, dtype).flat[0], operand)
        return operand

    def apply(kernel: str, *inputs: Operand, onto: Operand | None = None) -> Operand:
        result = onto or plan.temporary(dtype, broadcast_shape(*(each.shape for each in inputs)) or ())
        map_onto(plan, kernel, dtype, inputs, result)
        return result

    def average(fold: Fold, terms: Operand) -> Operand:
        return apply("divide", fold_last_axis(plan, fold, terms, dtype), length)

    length, (huge, huge_unit) = constant(x.shape[-1]), _HUGE[dtype]
    y = apply("abs", x)
    magnitude = fold_last_axis(plan, Fold.MAX, y, dtype)
    is_huge = apply("greater", magnitude, constant(huge))
    huge_eps = max(eps * huge_unit * huge_unit, min(eps, float(np.finfo(dtype).tiny)))
    unit = apply("where", is_huge, constant(huge_unit), constant(1))
    scaled_eps = apply("where", is_huge, constant(huge_eps), constant(eps))
    if (tiny_eps := scaled_tiny_eps(call)) is not None:
        tiny, tiny_unit = _TINY[dtype]
        is_tiny = apply("less", magnitude, constant(tiny))
        unit = apply("where", is_tiny, constant(tiny_unit), unit)
        scaled_eps = apply("where", is_tiny, constant(tiny_eps), scaled_eps)
    apply("multiply", x, unit, onto=y)
    for _ in range(2 * call.centred):  # the second takes what rounding the first mean left
        apply("subtract", y, average(Fold.SUM, y), onto=y)
    variance = apply("add", average(Fold.SUM_OF_SQUARES, y), scaled_eps)
    steps = [("divide", apply("sqrt", variance))]
    steps += [("multiply" if name == "weight" else "add", vector) for name, vector in vectors.items()]
    for number, (kernel, operand) in enumerate(steps, 1):
        apply(kernel, y, operand, onto=out if number == len(steps) else y)
