"""shunter.Client, against a live service and against a server that refuses as it is told."""

import json
import pickle
import subprocess
import sys
import threading
import time
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from shunter._client import connection
from shunter._dtypes import DTYPES
from shunter._ops import OPS
from shunter.serving.op_samples import sample_arguments
from tests.conformance.composite_table import function_of

RNG = np.random.default_rng(0)
SEARCH = {
    "version": 1,
    "inputs": {"q": {"dtype": "float32", "shape": [-1, 8]}},
    "steps": [
        {"op": "matmul", "a": "q", "b": {"ref": "client.docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 3, "out": ["best", "index"]},
    ],
    "outputs": ["best", "index"],
}


@pytest.fixture(scope="module")
def client(module_service):
    with shunter.Client(str(module_service.base_url)) as client:
        yield client


def test_importing_shunter_does_not_import_httpx():
    subprocess.run([sys.executable, "-c", "import shunter, sys; assert 'httpx' not in sys.modules"], check=True)


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_op_gives_what_its_function_does(client, op):
    starts = count(1, 4)
    arguments = sample_arguments(op, 2, lambda: np.arange(4.0).reshape(2, 2) + next(starts))
    got, wanted = client.call(op.name, **arguments), function_of(op.name)(**arguments)
    for array, tensor in zip(got, wanted, strict=True) if op.results[1:] else [(got, wanted)]:
        assert_allclose(array, tensor.numpy(), rtol=1e-12, strict=True)


def test_large_and_strided_arrays(client):
    a, b = RNG.standard_normal((700, 600)).astype(">f4")[::-1], RNG.standard_normal((600, 600), np.float32).T
    result = client.call("matmul", a, b, transpose_b=True)
    assert (abs(result - a.astype(float) @ b.T) <= 2e-5 * (abs(a) @ abs(b.T))).all()
    assert result.flags.writeable


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_resident_tensors_keep_their_bits(client, dtype):
    array = RNG.uniform(0 if dtype.kind == "u" else -50, 50, (5, 3)).astype(dtype)
    assert client.put("client.x", shunter.default_runtime().tensor(array, dtype))["dtype"] == dtype.name
    assert client.patch("client.x", array[:2])["row"] == 5
    client.patch("client.x", array[4:], row=0)
    client.patch("client.x", array[:2].tolist(), row=[3, 1])
    assert_array_equal(client.get("client.x"), array[[4, 1, 2, 0, 4, 0, 1]], strict=True)
    client.delete("client.x")
    with pytest.raises(shunter.ShunterError, match=r"no resident tensor 'client\.x'") as raised:
        client.get("client.x")
    assert raised.value.code == pickle.loads(pickle.dumps(raised.value)).code == "not_found"


@pytest.mark.parametrize("x", [np.array([3, 2**24 + 1], np.int32), np.array([1.0]), np.array(2, np.float16)])
@pytest.mark.parametrize("number", [2, 0.1, True])
def test_numbers_take_their_dtype_as_in_numpy(client, x, number):
    client.put("client.x", x)
    assert_array_equal(client.call("multiply", x, number), x * number, strict=True)
    assert_array_equal(client.call("multiply", number, "client.x"), x * number, strict=True)


def test_options_and_lists(client):
    x = np.arange(6.0).reshape(2, 3)
    client.put("client.x", x)
    assert_array_equal(client.call("concat", [x + 1, "client.x", x + 2], axis=1), np.hstack([x + 1, x, x + 2]))
    assert_array_equal(client.call("add", "client.x", [0.1, 0.2, 0.3]), x + np.array([0.1, 0.2, 0.3]))
    assert_array_equal(client.call("take", "client.x", [1]), x[[1]])
    assert_array_equal(client.call("sum", x, (0, 1), keepdims=True), [[15]])
    assert_array_equal(client.call("astype", x, np.int8), x.astype(np.int8), strict=True)
    assert_array_equal(client.call("full", (), np.float64(0.1)), np.array(0.1), strict=True)
    assert_array_equal(client.call("layer_norm", x[:, :1], bias=np.array([7.0])), [[7], [7]])
    result, decision = client.call("negative", x, backend="cpu/scalar", explain=True)
    assert (result.tolist(), decision["backend"]) == ((-x).tolist(), "cpu/scalar")
    assert client.call("negative", x, store="client.y")[0]["shape"] == [2, 3]
    assert_array_equal(client.get("client.y"), -x)
    assert any(row["op"] == "negative" for row in client.profile()["ops"])


def test_a_pipeline_as_json_follows_its_resident_tensor(client, tmp_path):
    docs = RNG.standard_normal((50, 8), np.float32)
    client.put("client.docs", docs)
    (path := tmp_path / "search.json").write_text(json.dumps(SEARCH))
    for form in (SEARCH, json.dumps(SEARCH), path, str(path)):
        assert client.put_pipeline("client.search", form)["refs"] == ["client.docs"]
    nearest = np.argsort(-docs.astype(float) @ docs.T)[:, :3]
    for q in (docs, docs.tolist(), "client.docs"):
        outputs = client.run("client.search", {"q": q})
        assert list(outputs) == ["best", "index"]
        assert_array_equal(outputs["index"], nearest)
    client.patch("client.docs", docs[:1] * 100)
    assert client.run("client.search", {"q": docs[:1]})["index"][0, 0] == 50
    with pytest.raises(shunter.ShunterError, match="in use"):
        client.delete("client.docs")


def test_a_pipeline_object_takes_its_weights_along(client):
    weights, x = RNG.standard_normal((2, 40, 40))
    with shunter.Runtime() as rt:
        w = rt.tensor(weights)
        model = rt.compile(lambda store: store @ w, {"store": {"dtype": "float64", "shape": [-1, 40]}}, ["y"])
        assert client.put_pipeline("client.model", model)["bytes"] == weights.nbytes
    client.put("client.x", x)
    for given in (x, "client.x"):  # The input has the name of an option.
        assert_allclose(client.run("client.model", {"store": given})["y"], x @ weights, atol=1e-12)


def test_errors_are_the_runtimes_own(client):
    x = np.ones((2, 3))
    for error, words, op, args, options in [
        (shunter.ShapeError, "inner sizes 3 and 2", "matmul", (x, x), {}),
        (shunter.DTypeError, "complex", "abs", (x.astype(complex),), {}),
        (shunter.DTypeError, "indices", "take", (x, x), {}),
        (shunter.ArgumentError, "did you mean 'matmul'", "matmull", (x, x), {}),
        (shunter.ArgumentError, "did you mean 'axis'", "sum", (x,), {"axes": 0}),
        (shunter.BackendUnavailableError, "cuda:9", "abs", (x,), {"backend": "cuda:9"}),
        (shunter.LimitError, "bytes", "full", ((2**20, 2**20), 1.0), {}),
    ]:
        with pytest.raises(error, match=words):
            client.call(op, *args, **options)
    with pytest.raises(shunter.FormatError):
        client.put_pipeline("client.bad", "{")


@pytest.mark.parametrize("name", ["", "..", "../profile", "a/run", "a?row=1", "a#b", "a%41", "a,b", "[1]", "a\r\n", 7])
def test_a_name_is_never_read_as_part_of_the_url(client, name):
    client.put("a", [1.0])
    for attempt in (client.get, client.delete, lambda n: client.run(n, {})):
        with pytest.raises(shunter.ArgumentError, match="cannot be a name"):
            attempt(name)
    if name in ("", "a\r\n", 7):  # An input may have any of the others.
        with pytest.raises(shunter.ArgumentError, match="cannot be a name"):
            client.run("a", {name: [1]})
    if isinstance(name, str):
        with pytest.raises(shunter.ArgumentError, match="cannot be a name"):
            client.call("concat", [name])


@pytest.fixture
def scripted(monkeypatch):
    """A server that gives the `answers` put before it, and the `waits` that a client makes between them."""
    script = SimpleNamespace(answers=[], bodies=[], waits=[])

    class Handler(BaseHTTPRequestHandler):
        def do_PUT(self):
            script.bodies.append(self.rfile.read(int(self.headers["content-length"])))
            status, retry_after, body = script.answers.pop(0)
            self.send_response(status)
            self.send_header("content-type", "application/json" if body.startswith(b"{") else "text/html")
            if retry_after is not None:
                self.send_header("retry-after", retry_after)
            self.end_headers()
            self.wfile.write(body)

    monkeypatch.setattr(connection, "time", SimpleNamespace(sleep=script.waits.append, time=time.time))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        script.url = f"127.0.0.1:{server.server_port}"
        yield script
        server.shutdown()


BUSY = b'{"error": "the queue is full", "code": "busy"}'


def test_a_503_is_sent_again_whole_after_the_time_that_it_asks(scripted):
    later = formatdate(time.time() + 20, usegmt=True)
    scripted.answers += [(503, "2", BUSY), (503, "soon", b"<html>"), (503, later, BUSY), (200, None, b'{"version": 1}')]
    assert shunter.Client(scripted.url).put("x", np.ones(100_000)) == {"version": 1}
    assert len(set(scripted.bodies)) == 1
    assert len(scripted.bodies[3]) > 800_000
    for wait, (least, most) in zip(scripted.waits, [(2, 2.5), (0.2, 0.25), (10, 25)], strict=True):
        assert least <= wait <= most


@pytest.mark.parametrize(
    ("status", "retry_after", "attempts"), [(503, "0", 4), (503, "23", 3), (503, "3600", 1), (504, "1", 1)]
)
def test_retries_are_bounded(scripted, status, retry_after, attempts):
    scripted.answers += [(status, retry_after, BUSY)] * 9
    with pytest.raises(shunter.ShunterError, match="the queue is full"):
        shunter.Client(scripted.url, retries=3).put("x", [1])
    assert len(scripted.bodies) == attempts


def test_what_is_not_the_service(scripted):
    scripted.answers += [(502, None, b"<html>"), (200, None, b"<html>")]
    client = shunter.Client(scripted.url)
    for words in ("not Shunter's: 502", "not Shunter's: 200", "no answer from 127.0.0.1"):
        with pytest.raises(shunter.ShunterError, match=words) as raised:
            client.put("x", [1])
        assert raised.value.code == "connection"
    for url in ("ftp://localhost", "http://", "http://localhost:port"):
        with pytest.raises(shunter.ArgumentError, match="URL"):
            shunter.Client(url)


def test_calls_whose_functions_take_or_give_more_than_their_ops(client):
    x = np.arange(4.0).reshape(2, 2)
    assert_array_equal(client.call("einsum", "ij,j", x, x[1]), x @ x[1], strict=True)
    assert_array_equal(client.call("linspace", np.float64(0), 1, 5), np.linspace(0, 1, 5), strict=True)
    assert_array_equal(client.call("take", x, [3], axis=None), [3.0], strict=True)
    assert_array_equal(x[client.call("nonzero", x)], [1, 2, 3])
