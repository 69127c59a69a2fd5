"""A pipeline that is called from a function that is being traced: its steps become that function's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import numpy as np

from shunter._dtypes import DType, own_dtype
from shunter._errors import ArgumentError, ShapeError
from shunter._execution.indices import is_an_integer
from shunter._execution.python_data import is_lender, to_array
from shunter._execution.tensors import as_it_is
from shunter._graph import Argument, Block, Graph, Ref, Step
from shunter._graph.builder import naming
from shunter._graph.control import COND, FRESH_SEED, ITEM, REQUIRE, WHILE_LOOP, size_name
from shunter._graph.types import parse_declared_size
from shunter._native import Handle
from shunter._pipeline import CONVERTED, Linked
from shunter._pipeline.inputs import as_tensor, in_order, require_widening
from shunter._pipeline.traced import Traced
from shunter._pipeline.traced_control import record_cond, record_while_loop
from shunter._pipeline.traced_sizes import seen, unwrapped
from shunter._pipeline.tracing import Trace
from shunter._sizes import Size
from shunter._sizes.text import renamer


def inline(trace: Trace, linked: Linked, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> list[Any]:
    """Gives its outputs. It takes and refuses the inputs that it would alone."""
    graph = linked.plans.graph
    values: dict[Argument, Any] = {Ref(name): x for name, x in linked.tensors.items()}
    for copy in linked.copies.values():
        if (source := copy.source()) is not None:
            trace.follow(source, copy.tensor)
    keywords, sizes = dict(keywords), dict[str, int]()
    for name, default in graph.sizes.items():
        given = keywords.pop(name, default)
        given = unwrapped(trace.item(given) if is_an_integer(given) else given)
        sizes[name] = given if isinstance(given, Size) else parse_declared_size(name, given)
        if not trace.require(sizes[name] >= 0):
            raise ArgumentError(f"the size {name} must be at least 0, not {given}")
    values.update(_inputs(trace, graph, arguments := in_order(graph.inputs, args, keywords, graph.sizes), sizes))
    outer = renamer(sizes)
    for condition in graph.requires:
        if not trace.require(outer.fill(condition)):
            raise ShapeError(f"the inner pipeline was traced for calls in which {condition}, which this one is not")
    for at in linked.plans.written:
        if at < len(arguments) and values[name := list(graph.inputs)[at]] is not arguments[at]:
            raise ArgumentError(CONVERTED.format(name))
    _record(trace, graph.steps, values, sizes)
    return [trace.result_from(values[name]) for name in graph.outputs]


def _record(trace: Trace, steps: Sequence[Step], values: dict[Argument, Any], sizes: dict[str, int]) -> None:
    def block(inner: Block, names: Sequence[str] = (), tensors: Sequence[Any] = ()) -> list[Any]:
        _bind(names, tensors, values, sizes)
        _record(trace, inner.steps, values, sizes)
        return [values[name] for name in inner.outputs]

    outer = renamer(sizes)
    for step in steps:
        step = step.with_sizes(outer)
        # As arrays, its constants would be widened.
        operands = tuple(
            as_it_is(trace.engine, x) if isinstance(x, np.ndarray) else seen(x) for x in step.operands(values)
        )
        if step.op is ITEM:
            sizes[step.out[0]] = trace.item(operands[0]).size
        elif step.op is REQUIRE:
            if not trace.require(step.options[0]):
                raise ShapeError("the inner pipeline has a condition on its sizes that this call does not meet")
        elif step.op is FRESH_SEED:
            raise ArgumentError("the inner pipeline draws fresh random numbers, which a trace cannot; call it outside")
        elif step.op is COND:
            _bind(step.out, record_cond(trace, operands[0], *(partial(block, x) for x in step.blocks)), values, sizes)
        elif step.op is WHILE_LOOP:
            condition, body = (partial(block, x, step.out) for x in step.blocks)
            state = record_while_loop(trace, lambda now, test=condition: test(now)[0], body, operands)  # type: ignore[misc]
            _bind(step.out, state, values, sizes)
        else:
            with trace.pinning(step.backend) if step.backend else nullcontext():
                if step.op.writes:
                    trace.writes.write(step.op, operands, step.options)
                    continue
                results = trace.apply(step.op, operands, step.options)
            values.update(zip(step.out, results if isinstance(results, tuple) else (results,), strict=True))


def _bind(names: Sequence[str], tensors: Sequence[Any], values: dict[Argument, Any], sizes: dict[str, int]) -> None:
    for name, x in zip(names, tensors, strict=True):
        values[name] = x
        sizes.update((size_name(name, axis), size) for axis, size in enumerate(unwrapped(x.shape)))


def _inputs(trace: Trace, graph: Graph, given: tuple[Any, ...], sizes: dict[str, int]) -> dict[Argument, Any]:
    """A name that is new to `sizes` takes the size that its input has."""
    tensors: dict[Argument, Any] = {}
    for (name, declared), value in zip(graph.inputs.items(), given, strict=True):
        with naming(f"input {name!r}"):
            is_array = isinstance(value, Handle | np.ndarray) or is_lender(value)
            x: Any = trace.as_input(value) if is_array else as_tensor(trace.engine, value, declared.dtype)
            if not np.can_cast(x.dtype, declared.dtype):  # An array has been widened, and may fit as it came.
                require_widening(_dtype_as_given(value) if is_array else x.dtype, declared.dtype)
        pairs = zip(declared.shape, unwrapped(x.shape), strict=False)
        wanted = [sizes.setdefault(str(size), own) if isinstance(size, Size) else size for size, own in pairs]
        if x.ndim != len(declared.shape) or not trace.require_shape(x, wanted):
            raise ShapeError(f"input {name!r} has the shape {list(x.shape)}, but the pipeline takes {declared}")
        tensors[name] = x if x.dtype == declared.dtype else x.astype(declared.dtype)
    return tensors


def _dtype_as_given(x: Any) -> DType:
    if isinstance(x, Traced) and x._given and not x._list:
        return own_dtype(x._given[1])
    return x._layout.dtype if isinstance(x, Handle) else own_dtype(to_array(x).dtype)
