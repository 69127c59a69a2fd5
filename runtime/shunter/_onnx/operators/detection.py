"""Choosing among the boxes that a detector found."""

import math
from typing import Any

from shunter._dtypes import INT64
from shunter._onnx.operators.control import looped
from shunter._onnx.operators.indexing import nonzero
from shunter._onnx.operators.table import X, operator
from shunter._onnx.steps import Steps


@operator("NonMaxSuppression")
def non_max_suppression(
    ops: Steps,
    boxes: X,
    scores: X,
    most: X | None = None,
    overlap: X | None = None,
    least: X | None = None,
    *,
    center_point_box: int = 0,
) -> Any:
    """Each turn takes the best box that is left, in every image and class at once."""
    first, second = boxes[:, None, :, :2], boxes[:, None, :, 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = ops.minimum(first, second), ops.maximum(first, second)

    def area(a: X, b: X) -> Any:
        sides = ops.relu(b - a)
        return sides[..., 0] * sides[..., 1]

    def turn(_: X, is_left: X) -> list[Any]:
        best = ops.argmax(ops.where(is_left, ops.maximum(scores, -3e38), -math.inf), -1, keepdims=True)
        own_low, own_high = (ops.take_along_axis(x, best[..., None], 2) for x in (low, high))
        shared = area(ops.maximum(low, own_low), ops.minimum(high, own_high))
        overlaps = shared / (area(low, high) + area(own_low, own_high) - shared) > (
            ops.scalar(overlap) if overlap else 0
        )
        stays = is_left & ~overlaps & ops.not_equal(ops.arange(scores.shape[-1]), best)
        return [ops.reshape(stays, is_left.shape), ops.where(ops.any(is_left, -1), best[..., 0], -1)]

    def goes_on(number: X, is_left: X) -> Any:
        return (number < (ops.scalar(most) if most else 0)) & ops.any(is_left)

    _, chosen = looped(ops, [scores > ops.scalar(least) if least else ops.equal(scores, scores)], goes_on, turn)
    chosen = ops.moveaxis(chosen, 0, -1)
    image, kind, rank = (nonzero(ops, chosen >= 0)[at] for at in range(3))
    box = ops.take(chosen.flattened(), (image * chosen.shape[1] + kind) * chosen.shape[2] + rank)
    return ops.stack([image, kind, box.astype(INT64)], 1)
