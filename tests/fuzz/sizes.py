"""Size expressions: against Python's own arithmetic, and in the requests to pipelines that run others."""

import json
from contextlib import suppress
from urllib.parse import urlencode

import numpy as np

from shunter import ShunterError
from tests.fuzz.served import answer, small_runtime

EXPRESSIONS = [
    "n",
    "n + 1",
    "n-1",
    "2 * k - n // 3",
    "(n + k) % 4 * m",
    "min(n, k + 1, 7) - max(m, 2)",
    "(n > k) * n + (m == 2)",
    "broadcast(n, m) // (k + 1)",
    "-n * -k % (m + 2)",
]
_CALLS = [(3, 2, 3), (5, 9, 1), (1, 0, 2), (0, 1, 0), (4, 2**31, 4)]  # n, k and m
_NAMES = ("inner", "middle", "outer")


def _broadcast(*sizes):
    (size,) = set(sizes) - {1} or {1}
    return size


_FUNCTIONS = {"min": min, "max": max, "broadcast": _broadcast}


def _uses(text):
    """Steps that take the size, each with its result as NumPy has it."""
    yield {"op": "full", "shape": [], "value": text, "dtype": "int64"}, lambda x, size: np.array(size)
    yield {"op": "full", "shape": [text, 2], "value": 1}, lambda x, size: np.ones((size, 2))
    yield {"op": "index", "x": "x", "index": [[None, text, None]]}, lambda x, size: x[:size]
    yield {"op": "add", "a": "x", "b": {"size": text}}, lambda x, size: x.astype(object) + size


def parse_expression(data):
    """A pipeline that takes the text, and answers a call, must have taken it as Python does."""
    text = data.decode(errors="replace")
    steps, references = zip(*_uses(text), strict=True)
    choice = len(data) % len(steps)
    graph = {"version": 2, "inputs": {"x": {"dtype": "int64", "shape": ["n"]}}, "sizes": {"k": 2, "m": 3}}
    loaded = small_runtime().load_pipeline(graph | {"steps": [steps[choice] | {"out": "y"}], "outputs": ["y"]})
    with suppress(ShunterError):
        loaded = small_runtime().load_pipeline(loaded.to_json()) if sum(data) % 2 else loaded
    for n, k, m in _CALLS:
        with suppress(ShunterError):
            found = loaded(x=np.arange(n), k=k, m=m)["y"].numpy()
            try:
                size = eval(text.strip(), {"__builtins__": _FUNCTIONS, "n": n, "k": k, "m": m})
            except (ZeroDivisionError, ValueError, SyntaxError, NameError):
                continue  # A part that does not matter may have been dropped, and an option may be a word.
            if isinstance(size, int) and abs(size) < 2**62:
                assert np.array_equal(found, references[choice](np.arange(n), int(size))), (text, n, k, m)


def parse_requests(data):
    """Stores the pipelines of a JSON object in order, and runs each with its `body` and `query`."""
    try:
        given = {**json.loads(data)}
        query = urlencode(given.get("query", {})).encode()
    except (ValueError, TypeError, RecursionError):
        return []
    if b"backend" in data:
        return []  # which would open drivers
    statuses = [answer("PUT", b"/tensors/docs", b"[[1, 2], [3, 4], [5, 6]]")[0]]
    try:
        for name, graph in given.items():
            # "outer again" replaces the pipeline "outer".
            if (name := name.partition(" ")[0]) in _NAMES:
                path = f"/pipelines/{name}".encode()
                statuses.append(answer("PUT", path, json.dumps(graph).encode())[0])
        for name in _NAMES:
            body = json.dumps(given.get("body")).encode()
            statuses.append(answer("POST", f"/pipelines/{name}/run?".encode() + query, body)[0])
            statuses.append(answer("GET", f"/v2/models/{name}".encode())[0])
    finally:
        left = list(reversed(_NAMES))
        for _ in _NAMES:  # One that is in use stays until its user has gone.
            left = [name for name in left if answer("DELETE", f"/pipelines/{name}".encode())[0] == 409]
    assert not left
    return statuses


def _pipeline(*steps, **fields):
    inputs = {"q": {"dtype": "float32", "shape": ["n", 2]}}
    return {"version": 2, "inputs": inputs, "sizes": {"k": 2}, "steps": steps, "outputs": ["y"], **fields}


def requests_to_pipelines():
    scores = {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "s"}
    if_true, if_false = ({"steps": [{"op": op, "x": "q", "out": op}], "outputs": [op]} for op in ("abs", "sign"))
    inners = [
        _pipeline(scores, {"op": "topk", "x": "s", "k": "min(k, 3)", "out": ["y", "index"]}, requires=["n <= 8"]),
        _pipeline({"op": "full", "shape": ["n * k", 2], "value": "k - 1", "out": "y"}),
        _pipeline({"op": "index", "x": "q", "index": [[None, "k + 1", None]], "out": "y"}),
        _pipeline({"op": "unique_values", "x": "q", "out": "y"}),
        _pipeline(
            {"op": "full", "shape": [], "value": "n > k", "dtype": "bool", "out": "c"},
            {"op": "cond", "condition": "c", "if_true": if_true, "if_false": if_false, "out": ["y"]},
        ),
    ]
    middle = _pipeline({"pipeline": "inner", "inputs": {"q": "q"}, "sizes": {"k": "k + 1"}, "out": ["y"]})
    outer = _pipeline(
        {"pipeline": "middle", "inputs": {"q": {"ref": "docs"}}, "out": ["a"]},
        {"pipeline": "inner", "inputs": {"q": "q"}, "out": {"y": "y"}},
        outputs=["a", "y"],
    )
    for number, inner in enumerate(inners):
        sizes = {"body": {"sizes": {"k": 1}}} if number % 2 else {"body": {}, "query": {"size.k": "1"}}
        sizes["body"]["inputs"] = {"q": [[1, 2], [3, 4]]}
        stored = {"inner": inners[0], "middle": middle, "outer": outer, "inner again": inner}
        yield json.dumps(stored | sizes).encode()
