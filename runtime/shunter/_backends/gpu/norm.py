"""Plans for layer_norm and rms_norm."""

import math

import numpy as np

from shunter._backends.gpu.elementwise import computed_bits
from shunter._backends.gpu.lines import enough_lanes
from shunter._backends.gpu.plan import Plan, Task, two_words
from shunter._backends.planning import divide_up, norm_vectors
from shunter._dtypes import FLOAT32, FLOAT64
from shunter._ops.base import scalar_array
from shunter._ops.layers import NormCall

_USUAL_CHAIN, _LONGEST_CHAIN = 16, 64  # of one thread's running sum
# As in norm.kernel: a line whose values are all below the first is multiplied by the second, or its squares might
# vanish; unless eps is large enough to hide that.
_TINY = {FLOAT32: (2.0**-36, 2.0**86), FLOAT64: (2.0**-400, 2.0**600)}


def _lanes(plan: Plan, length: int) -> int:
    return min(plan.group_size, enough_lanes(length, _USUAL_CHAIN))


def has_short_rows(plan: Plan, call: NormCall) -> bool:
    """Whether one group can take a whole row, as the kernel needs."""
    x, *_, out = plan.operands
    are_bindable = all(plan.can_bind(each, 1) for each in (x, out, *norm_vectors(call, plan.operands).values()))
    return not x.size or (are_bindable and x.shape[-1] <= _lanes(plan, x.shape[-1]) * _LONGEST_CHAIN)


def plan_norm(plan: Plan, call: NormCall) -> None:
    x, *_, out = plan.operands
    if not x.size:
        return
    vectors = {name: vector.broadcast_to(x.shape) for name, vector in norm_vectors(call, plan.operands).items()}
    lanes = _lanes(plan, x.shape[-1])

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
            call=call,
        )
    )


def _eps_of(call: NormCall) -> float:
    """One that is too small for the dtype must not become 0, or a constant line would give NaN."""
    eps: float = call.eps
    return max(eps, float(np.finfo(call.computed_in).smallest_subnormal)) if eps else eps


def scaled_tiny_eps(call: NormCall) -> float | None:
    """eps for a tiny line once that is scaled; None if no line needs to be."""
    tiny, unit = _TINY[call.computed_in]
    if call.eps >= tiny * tiny:
        return None
    # One that vanished would make a line of zeros NaN.
    return call.eps and max(call.eps * unit * unit, float(np.finfo(call.computed_in).tiny))
