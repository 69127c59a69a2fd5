"""Made-up inputs, on which a stored pipeline can be planned and warmed before any request has come."""

import math
from collections.abc import Sequence

import numpy as np

from shunter._dtypes import Shape
from shunter._errors import LimitError
from shunter._execution.tensors import new_tensor
from shunter._graph import Graph
from shunter._layout import dense
from shunter._native import Handle
from shunter._runtime import Runtime
from shunter._sizes import Size

_MOST_BYTES = 64 << 20


def sample_shapes(graph: Graph, batch: int, length: int) -> list[Shape]:
    """A named size is `batch` if it first comes on a first axis, and else `length`."""
    values: dict[int, int] = {}
    return [
        tuple(
            values.setdefault(n, length if axis else batch) if isinstance(n, Size) else n
            for axis, n in enumerate(x.shape)
        )
        for x in graph.inputs.values()
    ]


def sample_inputs(runtime: Runtime, graph: Graph, shapes: Sequence[Shape]) -> list[Handle]:
    """Integers are 1, which serves as a token, a mask and an index. Floats differ, so that a search has no ties."""
    layouts = [dense(x.dtype, shape) for x, shape in zip(graph.inputs.values(), shapes, strict=True)]
    if (size := sum(x.nbytes for x in layouts)) > _MOST_BYTES:
        raise LimitError(f"its inputs would take {size:,} bytes, too many to make up")
    random, inputs = np.random.default_rng(0), []
    for layout in layouts:
        tensor, values = new_tensor(runtime._engine, layout)
        is_float = layout.dtype.kind == "f"
        values[...] = (
            np.resize(random.standard_normal(min(math.prod(layout.shape), 4099), np.float32), layout.shape)
            if is_float
            else 1
        )
        inputs.append(tensor)
    return inputs
