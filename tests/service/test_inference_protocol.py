"""/v2, through NVIDIA's own client and by hand."""

import gzip
import json
import zlib
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import tritonclient.http as triton
from numpy.testing import assert_allclose, assert_array_equal
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import shunter
from shunter._dtypes import DTYPES

RNG = np.random.default_rng(0)
DOCS = RNG.standard_normal((300, 16), np.float32)
SEARCH = {
    "version": 1,
    "inputs": {"q": {"dtype": "float32", "shape": [-1, 16]}},
    "steps": [
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 3, "out": ["best", "index"]},
    ],
    "outputs": ["best", "index", "scores"],
}


def echo(shape=(-1,), **dtypes):
    """A pipeline that gives each input back as NAME.out."""
    return {
        "version": 1,
        "inputs": {name: {"dtype": dtype, "shape": shape} for name, dtype in dtypes.items()},
        "steps": [{"op": "astype", "x": name, "dtype": dtype, "out": f"{name}.out"} for name, dtype in dtypes.items()],
        "outputs": [f"{name}.out" for name in dtypes],
    }


@pytest.fixture(scope="module")
def own(module_service):
    with shunter.Client(str(module_service.base_url)) as own:
        own.put("docs", DOCS)
        own.put_pipeline("search", SEARCH)
        own.put_pipeline("all", echo((-1, "width"), **{dtype.name: dtype.name for dtype in DTYPES}))
        for dtype in ("int32", "int64", "float32"):
            own.put_pipeline(dtype, echo(x=dtype))
        yield own


@pytest.fixture(scope="module")
def client(own, module_service):
    with triton.InferenceServerClient(f"127.0.0.1:{module_service.port}", concurrency=4) as client:
        yield client


def tensor(name, array, binary=True):
    return triton.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)


def test_health_and_metadata(client):
    for _ in range(3):  # It leaves these bodies unread.
        assert client.is_server_live()
        assert client.is_server_ready()
        assert client.is_model_ready("search")
    assert client.is_model_ready("search", "1")
    assert not client.is_model_ready("search", "2")
    assert not client.is_model_ready("absent")
    server = client.get_server_metadata()
    assert (server["name"], server["version"]) == ("shunter", shunter.__version__)
    assert "binary_tensor_data" in server["extensions"]
    assert {"name": "search", "version": "1", "state": "READY", "reason": ""} in client.get_model_repository_index()
    for version in ("", "1"):
        model = client.get_model_metadata("search", version)
        assert model["inputs"] == [{"name": "q", "datatype": "FP32", "shape": [-1, 16]}]
        assert model["outputs"][1] == {"name": "index", "datatype": "INT64", "shape": [-1, 3]}
        config = client.get_model_config("search", version)
        assert config["input"] == [{"name": "q", "data_type": "TYPE_FP32", "dims": [-1, 16]}]
        assert (config["max_batch_size"], len(config["output"])) == (0, 3)


def test_metadata_follows_a_resident_tensor(client, own):
    own.put("growing", DOCS)
    own.put_pipeline("growing", json.dumps(SEARCH).replace('"docs"', '"growing"'))
    own.patch("growing", DOCS[:5])
    assert client.get_model_metadata("growing")["outputs"][2]["shape"] == [-1, 305]


@pytest.mark.parametrize("packing", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_a_search(client, binary, packing):
    q = RNG.standard_normal((400, 16), np.float32)
    wanted = [triton.InferRequestedOutput("index", not binary), triton.InferRequestedOutput("scores", binary)]
    result = client.infer(
        "search", [tensor("q", q, binary)], "1", wanted, 'a "β"\n', priority=1,
        request_compression_algorithm=packing, response_compression_algorithm=packing,
    )  # fmt: skip
    scores = q.astype(float) @ DOCS.T
    assert_array_equal(result.as_numpy("index"), np.argsort(-scores)[:, :3], strict=True)
    assert (abs(result.as_numpy("scores") - scores) <= 2e-5 * (abs(q) @ abs(DOCS.T))).all()
    response = result.get_response()
    assert (response["model_name"], response["model_version"], response["id"]) == ("search", "1", 'a "β"\n')
    assert [(x["name"], "data" in x) for x in response["outputs"]] == [("index", binary), ("scores", not binary)]


@pytest.mark.parametrize("shape", [(0, 3), (3, 5), (501, 333)])
@pytest.mark.parametrize("forms", ["binary", "json", "mixed"])
def test_every_dtype_keeps_its_bits(client, shape, forms):
    shape = shape if forms == "binary" else (min(shape[0], 9), shape[1])
    arrays = {}
    for dtype in DTYPES:
        array = RNG.integers(0, 2 if dtype.kind == "b" else 256, (shape[0], shape[1] * dtype.itemsize), np.uint8)
        arrays[dtype.name] = array = array.view(dtype)
        if dtype.kind == "f" and array.size:
            array[np.isnan(array)] = np.nan
            array[0, :4] = np.nan, np.inf, -np.inf, -0.0
    binary = {name: {"binary": True, "json": False}.get(forms, n % 2 == 0) for n, name in enumerate(arrays)}
    wanted = [triton.InferRequestedOutput(f"{name}.out", binary[name]) for name in arrays]
    for request_id in ("", "1", "12", "123"):  # The JSON's length decides how the bytes after it are aligned.
        result = client.infer("all", [tensor(n, x, binary[n]) for n, x in arrays.items()], "", wanted, request_id)
        for name, array in arrays.items():
            got = result.as_numpy(f"{name}.out")
            assert (got.dtype, got.shape, got.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("dtype", ["int8", "int16", "uint8", "uint16", "uint32", "uint64", "float16", "bfloat16"])
def test_narrower_datatypes_are_widened(client, dtype):
    if "float" in dtype:
        model, x = "float32", np.array([-1.5, 3e4]).astype(getattr(ml_dtypes, dtype, dtype))
    else:
        model, x = "int64", np.array([np.iinfo(dtype).min, min(np.iinfo(dtype).max, 2**63 - 1)], dtype)
    for binary in (True, dtype == "bfloat16"):
        assert_array_equal(
            client.infer(model, [tensor("x", x, binary)]).as_numpy("x.out"), x.astype(model), strict=True
        )


def test_scalars_no_inputs_and_a_pinned_backend(client, own):
    own.put_pipeline("scalar", echo((), x="float64"))
    for binary in (True, False):
        wanted = [triton.InferRequestedOutput("x.out", binary)]
        inputs = [tensor("x", np.array(0.1), binary)]
        result = client.infer("scalar", inputs, outputs=wanted, parameters={"backend": "cpu/scalar"})
        assert_array_equal(result.as_numpy("x.out"), np.array(0.1), strict=True)
        assert result.get_response()["parameters"] == {"backend": "cpu/scalar"}
    own.put_pipeline("count", {"version": 1, "steps": [{"op": "arange", "stop": 3, "out": "n"}], "outputs": ["n"]})
    assert client.infer("count", []).as_numpy("n").tolist() == [0, 1, 2]


def test_concurrent_queries_get_their_own_answers(client, module_service):
    nearest = np.argsort(-DOCS.astype(float) @ DOCS.T)[:, :3]
    pending = [client.async_infer("search", [tensor("q", DOCS[n : n + 1])]) for n in range(8)]
    assert_array_equal([each.get_result().as_numpy("index")[0] for each in pending], nearest[:8])

    def ask(n):
        body = {"id": str(n), "inputs": [{"name": "q", "shape": [1, 16], "datatype": "FP32", "data": DOCS[n].tolist()}]}
        response = module_service.post("/v2/models/search/infer", json=body).json()
        return response["id"], response["outputs"][1]["data"]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(64))) == [(str(n), nearest[n].tolist()) for n in range(64)]


def test_errors_reach_the_client(client):
    q = tensor("q", DOCS[:1])
    shared = triton.InferInput("q", [1, 16], "FP32").set_shared_memory("region", 64)
    for status, words, model, inputs, options in [
        (404, "did you mean 'search'", "serch", [q], {}),
        (404, "no version '2'", "search", [q], {"model_version": "2"}),
        (422, "q must be given", "search", [], {}),
        (422, "'q' is named twice", "search", [q, q], {}),
        (422, "no input 'x'", "search", [tensor("x", DOCS)], {}),
        (422, r"shape \[1, 15\]", "search", [tensor("q", DOCS[:1, 1:])], {}),
        (422, "'FP64', and the model takes FP32", "search", [tensor("q", DOCS.astype(float))], {}),
        (422, "'BYTES'", "search", [tensor("q", np.array([b"word"], object))], {}),
        (422, "does not fit int64", "int64", [tensor("x", np.array([2**63], np.uint64))], {}),
        (422, "did you mean 'best'", "search", [q], {"outputs": [triton.InferRequestedOutput("bests")]}),
        (422, "classification", "search", [q], {"outputs": [triton.InferRequestedOutput("best", class_count=1)]}),
        (422, "shared_memory_region", "search", [shared], {}),
        (422, "cuda:9", "search", [q], {"parameters": {"backend": "cuda:9"}}),
    ]:
        with pytest.raises(InferenceServerException, match=words) as raised:
            client.infer(model, inputs, **options, response_compression_algorithm="gzip")
        assert raised.value.status() == str(status)


def request(**fields):
    return json.dumps({"inputs": [{"name": "x", "shape": [2], "datatype": "INT32"} | fields]}).encode()


SIZED = request(parameters={"binary_data_size": 8})
PLAIN = request(data=[1, 2])
LENGTH = "inference-header-content-length"


@pytest.mark.parametrize(
    ("body", "headers", "status", "code", "words"),
    [
        (b"", {}, 400, "format", "invalid JSON"),
        (b"{}", {}, 422, "format", 'no "inputs"'),
        (b'{"inputs": [], "id": 7}', {}, 422, "format", "id must be a string"),
        (request(), {}, 422, "format", "either"),
        (request(data=[1, 2, 3]), {}, 422, "format", "does not fill"),
        (request(data=[1, 2.5]), {}, 422, "dtype", "inputs[0].data[1]"),
        (request(data=[1, 256], datatype="UINT8"), {}, 422, "dtype", "256 does not fit uint8"),
        (request(data=[], shape=[-1]), {}, 422, "shape", "list of sizes"),
        (request(shape=[2**40], parameters={"binary_data_size": 2**42}), {}, 400, "format", "0 follow"),
        (request(parameters={"binary_data_size": -8}), {}, 422, "shape", "-8 bytes"),
        (SIZED + bytes(8), {}, 400, "format", "invalid JSON"),
        (SIZED + bytes(9), {LENGTH: str(len(SIZED))}, 400, "format", "9 follow"),
        (SIZED + bytes(8), {LENGTH: "9999"}, 400, "format", "9999"),
        (SIZED + bytes(8), {LENGTH: "-8"}, 400, "format", "-8"),
        (bytes(7), {LENGTH: "0"}, 422, "shape", "7 bytes"),
        (PLAIN, {"content-encoding": "br"}, 400, "format", "'br'"),
        (PLAIN, {"content-encoding": "deflate"}, 400, "format", "damaged"),
        (zlib.compress(PLAIN)[:-1], {"content-encoding": "deflate"}, 400, "format", "cut short"),
        (zlib.compress(PLAIN) + b" ", {"content-encoding": "deflate"}, 400, "format", "other bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_body_is_refused(own, module_service, refused, body, headers, status, code, words):
    refused(module_service.post("/v2/models/int32/infer", content=body, headers=headers), status, code, words)


def test_nested_data_and_a_body_without_json(own, module_service):
    body = {"inputs": [{"name": "q", "shape": [2, 16], "datatype": "FP32", "data": DOCS[:2].tolist()}]}
    response = module_service.post("/v2/models/search/infer", json=body).json()
    assert_allclose(response["outputs"][2]["data"], (DOCS[:2].astype(float) @ DOCS.T).ravel(), atol=1e-4)
    answer = module_service.post("/v2/models/float32/infer", content=DOCS.tobytes(), headers={LENGTH: "0"})
    assert answer.content[int(answer.headers[LENGTH]) :] == DOCS.tobytes()


@pytest.mark.parametrize(
    ("accepted", "chosen"),
    [("", None), ("br", None), ("gzip;q=0", None), ("deflate, gzip", "gzip"), ("gzip; q=0.5, deflate", "deflate")],
)
def test_the_answer_is_packed_as_the_client_prefers(own, module_service, accepted, chosen):
    answer = module_service.post("/v2/models/int32/infer", content=PLAIN, headers={"accept-encoding": accepted})
    assert (answer.headers.get("content-encoding"), answer.json()["outputs"][0]["data"]) == (chosen, [1, 2])


@pytest.mark.parametrize(("encoding", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_unpacking_is_bounded(small_service, refused, encoding, pack):
    small_service.put("/pipelines/packed", json=echo(x="int8"))
    headers = {"content-encoding": encoding, LENGTH: "0"}
    within, past = (
        small_service.post("/v2/models/packed/infer", content=pack(bytes(size)), headers=headers)
        for size in (2**20, 2**20 + 1)
    )
    small_service.delete("/pipelines/packed")
    assert within.content.endswith(b"]}" + bytes(2**20))
    refused(past, 413, "limit", "1,048,576")
