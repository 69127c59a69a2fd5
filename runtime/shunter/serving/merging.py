"""One result from the parts that the shards give, in row order."""

from collections.abc import Sequence

import numpy as np

from shunter._dtypes import Array
from shunter._functions.several_results import topk
from shunter._layout import Layout
from shunter._ops.gathering import NO_INDEX
from shunter._runtime import Runtime
from shunter._tensor import Tensor


def joined(runtime: Runtime, layout: Layout, parts: Sequence[Array], axis: int) -> Tensor:
    tensor, values = runtime._new(layout)
    np.concatenate(parts, axis, out=values)
    return tensor


def summed(runtime: Runtime, layout: Layout, parts: Sequence[Array]) -> Tensor:
    """The parts are in the dtype that the product accumulates in, so the result is rounded only once."""
    tensor, values = runtime._new(layout)
    total = np.array(parts[0])
    with np.errstate(all="ignore"):
        for part in parts[1:]:
            total += part
        np.copyto(values, total, casting="unsafe")
    return tensor


def best(
    runtime: Runtime, parts: Sequence[tuple[int, Array, Array]], k: int, axis: int, largest: bool
) -> tuple[Tensor, Tensor]:
    """A part is a shard's first row, and its best values and their indices.

    Equal values are in the order of their rows within a part and from part to part, so ties still go to the lower.
    """
    values = np.concatenate([values for _, values, _ in parts], axis)
    rows = np.concatenate([np.where(indices < 0, NO_INDEX, indices + start) for start, _, indices in parts], axis)
    chosen, places = topk(runtime.tensor(values, values.dtype, copy=False), k, axis, largest, mask=rows >= 0)
    found = places.numpy()
    return chosen, runtime.tensor(np.where(found < 0, NO_INDEX, np.take_along_axis(rows, np.maximum(found, 0), axis)))
