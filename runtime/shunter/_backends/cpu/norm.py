"""Plans for layer_norm and rms_norm."""

import numpy as np

from shunter._backends.cpu.elementwise import dense_copy
from shunter._backends.cpu.steps import PlanWriter, StepKind
from shunter._backends.planning import Operand, norm_vectors, with_fewest_batch_axes
from shunter._dtypes import bits_of
from shunter._ops.base import Call


def plan_norm(plan: PlanWriter, call: Call) -> None:
    x, *_, out = plan.operands
    if not x.size:
        return
    dtype, vectors = call.computed_in, norm_vectors(call, plan.operands)

    def contiguous(vector: Operand | None) -> list[Operand]:
        if vector is None:
            return []
        readable = vector.dtype == dtype and vector.strides == (dtype.itemsize,)
        return [vector if readable else dense_copy(plan, vector, dtype)]

    weight, bias = contiguous(vectors.get("weight")), contiguous(vectors.get("bias"))
    x, out = with_fewest_batch_axes([x, out], 1, least=1)
    *outer, rows, length = x.shape
    options = (call.details["centred"], bits_of(np.float64(call.details["eps"])), dtype)
    plan.add(StepKind.NORM, plan.threads, options, outer, rows, length, x, out, weight, bias)
