"""The norms, which refuse PyTorch's arguments, and einsum, which takes NumPy's."""

from __future__ import annotations

from typing import Any

import numpy as np

from shunter._execution.python_data import refuse_a_shape_as_weight
from shunter._functions.calling import Operand, apply
from shunter._ops import OPS
from shunter._ops.layers import LAYER_NORM, RMS_NORM
from shunter._tensor import Tensor

__all__ = ["einsum", "layer_norm", "rms_norm"]


def _refuse_the_width_as_weight(x: Any, weight: int) -> None:
    if type(width := (np.shape(x) or [None])[-1]) is int:
        refuse_a_shape_as_weight((width,), (weight,))


def layer_norm(
    x: Operand, weight: Operand | None = None, bias: Operand | None = None, eps: float = 1e-5, *, out: Any = None
) -> Tensor:
    """x with mean 0 and variance 1 along its last axis, times weight, plus bias."""
    if type(weight) is int:
        _refuse_the_width_as_weight(x, weight)
    # As `bind` would give them, in a fraction of its time.
    if bias is None:
        operands, present = ((x,), ()) if weight is None else ((x, weight), ("weight",))
        return apply(LAYER_NORM, operands, (eps, present), out)
    if weight is None:
        return apply(LAYER_NORM, (x, bias), (eps, ("bias",)), out)
    return apply(LAYER_NORM, (x, weight, bias), (eps, ("weight", "bias")), out)


def rms_norm(x: Operand, weight: Operand | None = None, eps: float = 1e-5, *, out: Any = None) -> Tensor:
    """x over the root of its mean square along its last axis, times weight."""
    if type(weight) is int:
        _refuse_the_width_as_weight(x, weight)
    return apply(RMS_NORM, (x,) if weight is None else (x, weight), (eps,), out)


def einsum(subscripts: str, *tensors: Operand, optimize: object = True, out: Any = None) -> Tensor:
    """Sums of products by NumPy's subscripts, such as "ij,jk->ik", as matmuls. Their order is always optimized."""
    return apply(OPS["einsum"], OPS["einsum"].spread(tensors), (subscripts,), out)
