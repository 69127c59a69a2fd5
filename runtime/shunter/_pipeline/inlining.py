"""A pipeline that is called from a function that is being traced: its steps become that function's."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from shunter._errors import ShapeError
from shunter._execution.python_data import is_lender
from shunter._graph import Argument, Graph, Ref
from shunter._graph.builder import naming
from shunter._graph.sizes import Size, filled_in
from shunter._native import Handle
from shunter._pipeline import Linked
from shunter._pipeline.inputs import as_tensor, in_order, require_widening
from shunter._pipeline.tracing import Trace


def inline(trace: Trace, linked: Linked, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Any]:
    """Gives its outputs. It takes and refuses the inputs that it would alone."""
    graph = linked.plans.graph
    values: dict[Argument, Any] = {Ref(name): x for name, x in linked.tensors.items()}
    for copy in linked.copies.values():
        if (source := copy.source()) is not None:
            trace.follow(source, copy.tensor)
    sizes: dict[Size, Any] = {}
    values.update(_inputs(trace, graph, in_order(graph.inputs, args, keywords), sizes))
    for step in graph.steps:
        with trace.pinning(step.backend) if step.backend else nullcontext():
            results = trace.apply(step.op, step.operands(values), filled_in(step.options, sizes))
        values.update(zip(step.out, results if isinstance(results, tuple) else (results,), strict=True))
    for tensor, axis, size in graph.assumptions:
        if not _has_size(trace, values[tensor], axis, size, sizes):
            raise ShapeError(f"axis {axis} of {tensor!r} in the inner pipeline is not {size}, as it was when traced")
    return [trace.result_from(values[name]) for name in graph.outputs]


def _inputs(trace: Trace, graph: Graph, given: tuple[Any, ...], sizes: dict[Size, Any]) -> dict[Argument, Any]:
    tensors: dict[Argument, Any] = {}
    for (name, declared), value in zip(graph.inputs.items(), given, strict=True):
        with naming(f"input {name!r}"):
            is_array = isinstance(value, Handle | np.ndarray) or is_lender(value)
            x: Any = trace.as_input(value) if is_array else as_tensor(trace.engine, value, declared.dtype)
            require_widening(x.dtype, declared.dtype)
        fits = (_has_size(trace, x, axis, size, sizes) for axis, size in enumerate(declared.shape))
        if x.ndim != len(declared.shape) or not all(fits):
            raise ShapeError(f"input {name!r} has the shape {list(x.shape)}, but the pipeline takes {declared}")
        tensors[name] = x if x.dtype == declared.dtype else x.astype(declared.dtype)
    return tensors


def _has_size(trace: Trace, x: Any, axis: int, size: int | Size, sizes: dict[Size, Any]) -> bool:
    """A name that is new takes the size that x has."""
    if isinstance(size, Size) and size not in sizes:
        sizes[size] = x.shape[axis]
        return True
    return trace.require_size(x, axis, filled_in(size, sizes))
