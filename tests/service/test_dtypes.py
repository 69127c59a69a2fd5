"""The dtypes that arise only by name, in the service, the client and the command line."""

import io
import json
import tarfile
import time

import numpy as np
import pytest
import safetensors.numpy
import tritonclient.http as triton
from numpy.testing import assert_array_equal
from tritonclient.utils import np_to_triton_dtype

import shunter as s
from tests.api.test_dtypes import WIDENED, each_dtype, extremes
from tests.service.conftest import running_service


@pytest.fixture(scope="module")
def client(module_service):
    with s.Client(str(module_service.base_url)) as made:
        yield made


def tensor(array):
    return s.default_runtime().tensor(array, array.dtype)


def typed(array):
    return {"dtype": array.dtype.name, "data": array.tolist()}


def result(answer):
    assert answer.status_code == 200, answer.text
    body = answer.json()
    return np.array(body["result"], body["dtype"])


def same(got, expected):
    assert_array_equal(got, expected, strict=True)


def doubling(dtype):
    steps = [{"op": "add", "a": "x", "b": "x", "out": "y"}]
    return {"version": 2, "inputs": {"x": {"dtype": dtype, "shape": [-1, 3]}}, "steps": steps, "outputs": ["y"]}


@each_dtype
def test_a_body_is_widened_unless_its_dtype_is_named(module_service, npy, dtype):
    array, post = extremes(dtype), module_service.post
    small = array // 2
    for body in (npy(small), npy(x=small), safetensors.numpy.save({"x": small})):
        same(result(post("/tensor/abs", content=body)), abs(small.astype(WIDENED[dtype])))
        assert module_service.put("/tensors/x", content=body).json()["dtype"] == WIDENED[dtype]
        assert module_service.put(f"/tensors/x?input_dtype={dtype}", content=body).json()["dtype"] == dtype
    for request in (
        {"json": {"a": typed(array), "b": 1}},
        {"json": {"a": array.tolist(), "b": 1, "input_dtype": dtype}},
        {"content": npy(a=array, b=np.ones(3, dtype)), "params": {"input_dtype": dtype}},
        {"files": {"a": npy(array), "b": b"1,1,1\n"}, "data": {"input_dtype": dtype}},
    ):
        same(result(post("/tensor/add", **request)), array + 1)


@each_dtype
def test_answers_keep_it_in_every_format(module_service, dtype):
    array = extremes(dtype)
    readers = {
        "application/x-npy": np.load,
        "application/x-npz": lambda file: np.load(file)["result"],
        "application/x-safetensors": lambda file: safetensors.numpy.load(file.read())["result"],
        "text/csv": lambda file: np.loadtxt(file, dtype, delimiter=","),
    }
    for accept, read in readers.items():
        answer = module_service.post("/tensor/transpose", json={"x": typed(array)}, headers={"accept": accept})
        same(read(io.BytesIO(answer.content)), array.T)
    for _ in range(2):  # The second is answered from what the first left.
        same(result(module_service.post("/tensor/astype", json={"x": array.tolist(), "dtype": dtype})), array)


def test_text_beside_uint64(module_service, refused):
    values = [2**64 - 1, 1]
    a = {"dtype": "uint64", "data": values}

    def post(op, b):
        return module_service.post(f"/tensor/{op}", json={"a": a, "b": b})

    same(result(post("subtract", values)), np.zeros(2, np.uint64))
    same(result(post("equal", [2**64 - 2, 1])), np.array([False, True]))
    same(result(post("greater", [-1, 1])), np.array([True, False]))
    same(result(post("add", [1, -1])), np.array(values, np.uint64) + [1, -1])  # noqa: RUF005
    for number in (-1, 2**64):
        refused(post("add", number), 422, "dtype", "does not fit uint64")


@each_dtype
def test_rows_that_would_change_are_refused(module_service, npy, refused, dtype):
    limits = np.iinfo(dtype)
    module_service.put("/tensors/rows", json=typed(np.zeros(1, dtype)))
    same_size = f"{'u' if limits.min else 'i'}{limits.bits // 8}"
    for rows in (np.array([-1]).astype(same_size), np.array([float(limits.max + 1)]), np.array([np.nan])):
        refused(module_service.patch("/tensors/rows", content=npy(rows)), 422, "dtype", "would change")
    refused(module_service.patch("/tensors/rows", json=[limits.max + 1]), 422, "dtype", "does not fit")
    assert module_service.patch("/tensors/rows", content=npy(np.int8([5]))).json()["shape"] == [2]


def test_it_outlives_a_restart_and_a_snapshot(tmp_path):
    expected = {}
    with running_service(tmp_path / "log") as service, s.Client(str(service.base_url)) as own:
        for dtype in WIDENED:
            array = extremes(dtype)
            own.put("source", tensor(array))
            own.call("add", "source", 0, store=f"{dtype}.stored")
            own.put(dtype, "source")
            own.patch(dtype, array)
            own.patch(dtype, array[1].tolist(), row=0)
            own.patch(dtype, "source", row=[3, 1])
            own.put_pipeline(dtype, s.default_runtime().compile(lambda array=array: +tensor(array), {}))
            expected |= {dtype: array[[1, 1, 0, 0]], f"{dtype}.stored": array}
        with tarfile.open(fileobj=io.BytesIO(service.get("/snapshot").content)) as archive:
            archive.extractall(tmp_path / "restored", filter="data")
    for folder in ("log-data", "restored"):
        flags = "--data-dir", tmp_path / folder
        with running_service(tmp_path / "again", *flags) as service, s.Client(str(service.base_url)) as own:
            while service.get("/ready").status_code != 200:
                time.sleep(0.02)
            for name, array in expected.items():
                same(own.get(name), array)
            for dtype in WIDENED:
                same(own.run(dtype, {})["output"], extremes(dtype))


@each_dtype
def test_the_client_gives_what_this_process_does(client, dtype):
    array = extremes(dtype)
    t, small = tensor(array), array // 2
    client.put("t", t)
    assert client.put("widened", small)["dtype"] == WIDENED[dtype]
    others = (
        1,
        [0.5],
        array[0].tolist(),
        t,
        small,
        array[0, 1],
        *(tensor(extremes(name)[0]) for name in ("int16", "uint8")),
    )
    for other in others:
        expected = s.maximum(t, other).numpy()
        same(client.call("maximum", t, other), expected)
        same(client.call("maximum", "t", other), expected)
    same(client.call("concat", [t, t]), np.concatenate([array, array]))


@each_dtype
def test_a_declared_input_takes_every_body(client, module_service, dtype):
    array = extremes(dtype)
    client.put_pipeline("double", doubling(dtype))
    client.put("x", tensor(array))
    for x in (array, array.tolist(), tensor(array), "x"):
        same(client.run("double", {"x": x})["y"], array + array)
    with triton.InferenceServerClient(f"127.0.0.1:{module_service.port}") as other:
        datatype = np_to_triton_dtype(array.dtype)
        assert other.get_model_metadata("double")["outputs"][0]["datatype"] == datatype
        for binary in (True, False):
            x = triton.InferInput("x", array.shape, datatype).set_data_from_numpy(array, binary)
            wanted = [triton.InferRequestedOutput("y", binary)]
            same(other.infer("double", [x], outputs=wanted).as_numpy("y"), array + array)


def test_the_command_line(shunter, tmp_path):
    array = extremes("uint64")
    np.save(tmp_path / "x.npy", array)
    assert "input_dtype" in shunter("run", "abs", "x.npy", status=1).stderr
    shunter("run", "add", "x.npy", "x.npy", "--input-dtype", "uint64", "-o", "y.npy")
    same(np.load(tmp_path / "y.npy"), array + array)
    weights, rt = tensor(array), s.default_runtime()
    rt.compile(lambda x: x + weights, doubling("uint64")["inputs"]).save(tmp_path / "p.safetensors")
    printed = shunter("run", "p.safetensors", "x.npy").stdout
    assert [json.loads(f"[{line}]") for line in printed.split()] == (array + array).tolist()
