"""ONNX files, which are loaded and then run."""

import threading

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

from shunter._native import STOP_TOKEN, StopToken
from tests.fuzz.served import small_runtime

_LOOP_SECONDS = 1
_GRAPHS = [
    "(float[n, 2] x) => (float[n, 2] y) { p = MatMul(x, w) s = Add(p, w) t = Mul(s, two) y = Softmax<axis = -1>(t) }",
    """(float[n, m] x) => (float[] y) { s = Shape(x) n = Gather(s, zero) r = Range(zero, n, one)
        u = Unsqueeze(r, axes) e = Expand(u, s) f = Cast<to = 1>(e) y = Concat<axis = 0>(f, x) }""",
    """(float[n, 2] x, bool c) => (float[n, 2] y) { y = If(c) <
        then_branch = a() => (float[n, 2] t) { t = Neg(x) }, else_branch = b() => (float[n, 2] e) { e = Abs(x) }> }""",
    """(float[2] x) => (float[2] y, float[k, 2] all) { y, all = Loop(one, "", x) <
        body = b(int64 i, bool c, float[2] v) => (bool go, float[2] next, float[2] seen)
        { go = Identity(c) next = Add(v, v) seen = Identity(v) }> }""",
    """(float[n, 2] x) => (float[] y) { t = own.Twice(x) i = NonZero(t) y = Cast<to = 1>(i) }
        <domain: "own", opset_import: ["": 17]> Twice(a) => (b) { b = Add(a, a) }""",
]
_WEIGHTS = {"w": np.eye(2, dtype="f4"), "two": np.float32(2), "zero": np.int64(0), "one": np.int64(1), "axes": [1]}


def parse_model(data):
    if not data.startswith(b"\x08"):
        return
    pipeline = small_runtime().load_pipeline(data)
    graph = pipeline._latest().plans.graph
    if any(isinstance(n, int) and n > 64 for declared in graph.inputs.values() for n in declared.shape):
        return
    # A model may loop for ever, and is then stopped as a request would be.
    stop = StopToken()
    timer, outer = threading.Timer(_LOOP_SECONDS, stop.set), STOP_TOKEN.set(stop)
    timer.start()
    try:
        for size in (2, 1):
            shapes = {name: [n if type(n) is int else size for n in x.shape[:5]] for name, x in graph.inputs.items()}
            if all(np.prod(shape) < 100_000 for shape in shapes.values()):
                pipeline(**{name: np.ones(shapes[name], x.dtype) for name, x in graph.inputs.items()})
    finally:
        timer.cancel()
        STOP_TOKEN.reset(outer)


def models():
    for text in _GRAPHS:
        model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17, "own": 1]> model {text}')
        used = {name for node in model.graph.node for name in node.input}
        weights = (numpy_helper.from_array(np.asarray(x), name) for name, x in _WEIGHTS.items() if name in used)
        model.graph.initializer.extend(weights)
        yield model.SerializeToString()


def models_of_each_operator():
    """ONNX's own small cases, which take seconds to make. Later inputs become weights, so that they change too."""
    from onnx.backend.test.case.node import collect_testcases

    counts = {}
    for case in collect_testcases(None):
        graph, (inputs, _) = case.model.graph, case.data_sets[0]
        if "expanded" in case.name or not all(isinstance(x, np.ndarray | np.generic) for x in inputs):
            continue
        for declared, array in list(zip(graph.input, inputs, strict=False))[1:]:
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), declared.name))
        del graph.input[1:], graph.output[0].type.tensor_type.shape.dim[:]
        kind = graph.node[0].op_type
        if len(data := case.model.SerializeToString()) < 3000 and counts.get(kind, 0) < 3:
            counts[kind] = counts.get(kind, 0) + 1
            yield data
