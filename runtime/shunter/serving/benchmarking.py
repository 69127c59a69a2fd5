"""What `shunter bench` and `shunter tune` need of a runtime's insides."""

import time
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from shunter import Runtime
from shunter._dtypes import Array, DType, Shape
from shunter._execution.tensors import new_tensor
from shunter._graph import Graph
from shunter._graph.aliasing import refuse_written_sources
from shunter._graph.types import sizes_from_shapes
from shunter._layout import dense
from shunter._native import Handle
from shunter._ops.composite import Cutting
from shunter._ops.views import View
from shunter._pipeline import Linked
from shunter._sizes import Size, filled_in
from shunter.serving.calls import PreparedCall
from shunter.serving.pipelines import parse_inputs
from shunter.serving.runs import PreparedRun

_USUAL_SIZE = 128  # of a named size that is not given; but on a first axis, which is as a rule a batch, it is 1


def allowed_backends(runtime: Runtime) -> list[str]:
    """Those that its `backend` option allows; under auto, all. It waits for drivers to open."""
    names, engine = runtime.backends(), runtime._engine
    if engine.options.backend == "auto":
        return names
    return [backend.name for backend in engine.dispatcher.select(engine.options.backend)]


def wait_until_quiet(runtime: Runtime, backend: str) -> None:
    """Another library's threads spin for a while after its last call, and would slow the next backend."""
    time.sleep(runtime._engine.dispatcher.select(backend)[0].linger_seconds)


def flops_of(call: PreparedCall) -> float:
    if isinstance(call.op, View | Cutting):
        return 0
    return call.op.describe(tuple(x._layout for x in call.operands), call.op.settle(call.options)).flops


def tune_now(call: PreparedCall) -> None:
    """Runs the call, and every trial that it asks for."""
    engine = call.runtime._engine
    for _ in range(2 if call.op.weights >= 0 else 1):  # Weights are packed on their second use.
        engine.forget_rules()  # or a small call would pass the tuner by
        call.run()
    engine.tuner.finish()


class SampleRun:
    """A pipeline with an array for each input: those that are `given`, and made-up ones of `shapes`."""

    def __init__(self, runtime: Runtime, linked: Linked, given: Mapping[str, Any], shapes: Mapping[str, str]) -> None:
        self._runtime, self._linked = runtime, linked
        self._graph = graph = linked.plans.graph
        refuse_written_sources(graph, "the command line")
        sampled = replace(graph, inputs={name: graph.inputs[name] for name in given})
        tensors = dict(zip(sampled.inputs, parse_inputs(runtime, sampled, given, None), strict=True))
        self.shapes = _settled(graph, {**shapes, **{name: x._layout.shape for name, x in tensors.items()}})
        self._inputs = [
            tensors[name] if name in tensors else _made_up(runtime, x.dtype, self.shapes[name])
            for name, x in graph.inputs.items()
        ]
        self._arrays = dict(zip(graph.inputs, map(runtime._engine.memory.read, self._inputs), strict=True))

    def predicted_seconds(self) -> float:
        return float(PreparedRun(self._runtime, self._linked, self._inputs).explain()["predicted_seconds"])

    def seconds(self) -> float:
        """Of a whole call, with the inputs and the results on the host."""
        start = time.perf_counter()
        for result in self._linked.run(parse_inputs(self._runtime, self._graph, self._arrays, None)):
            self._runtime._engine.memory.read(result)
        return time.perf_counter() - start


def _settled(graph: Graph, known: Mapping[str, str | Shape]) -> dict[str, Shape]:
    sizes = sizes_from_shapes(graph.inputs, known)
    for declared in graph.inputs.values():
        for axis, size in enumerate(declared.shape):
            if isinstance(size, Size):
                sizes.setdefault(str(size), _USUAL_SIZE if axis else 1)
    return {name: filled_in(x.shape, sizes) for name, x in graph.inputs.items()}


def _made_up(runtime: Runtime, dtype: DType, shape: Shape) -> Handle:
    """Floats between 0 and 1. Others are 1, which is a valid token, and a mask that hides nothing."""
    tensor, values = new_tensor(runtime._engine, dense(dtype, shape))
    pattern: Array = np.random.default_rng(0).random(4093) if dtype.kind == "f" else np.ones(1)
    values.flat[:] = pattern.astype(dtype)
    return tensor
