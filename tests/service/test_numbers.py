"""Numbers in text take the dtypes that they would in NumPy, and lose no digit on the way."""

import io
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

BIG = 2**53 + 1
NPY = {"accept": "application/x-npy"}
BINARY = {"add": np.add, "multiply": np.multiply, "maximum": np.maximum, "equal": np.equal, "less": np.less}


def typed(data, dtype):
    return np.array(data, dtype)


def as_json(arguments):
    return json.dumps(arguments, default=lambda array: {"dtype": array.dtype.name, "data": array.tolist()})


def result_of(answer):
    assert answer.is_success, answer.text
    if answer.headers["content-type"] == NPY["accept"]:
        return np.load(io.BytesIO(answer.content))
    return np.array(answer.json()["result"], answer.json()["dtype"])


@pytest.mark.parametrize("dtype", ["bool", "int8", "int32", "int64", "float16", "float32", "float64"])
def test_a_bare_number_is_weak(service, dtype):
    x = typed([0, 1, 3], dtype)
    for op, reference in BINARY.items():
        for number in (3, -2, 0.1, 1.0):
            for a, b in ((x, number), (number, x)):
                answer = service.post(f"/tensor/{op}", content=as_json({"a": a, "b": b}))
                assert_array_equal(result_of(answer), reference(a, b), strict=True)


CASES = [
    ("equal", {"a": typed([BIG], "int64"), "b": BIG - 1}, typed([False], bool)),
    ("equal", {"a": typed([BIG, BIG], "int64"), "b": [BIG - 1, BIG]}, typed([False, True], bool)),
    ("equal", {"a": [BIG, 2**24], "b": 2**24 + 1}, typed([False, False], bool)),
    ("less", {"a": typed([2**63 - 1], "int64"), "b": 2**63}, typed([True], bool)),
    ("less", {"a": typed([1700000001], "int32"), "b": 1700000001.5}, typed([True], bool)),
    ("less", {"a": typed([1700000001], "int64"), "b": [1700000001.5]}, typed([True], bool)),
    ("less", {"a": typed([1], "int8"), "b": [1.00000001]}, typed([True], bool)),
    ("less", {"a": 1700000000, "b": 1700000000.5}, typed(True, bool)),
    ("less", {"a": [1700000000], "b": [1700000000.5]}, typed([True], bool)),
    ("where", {"condition": [1e-50], "a": [1], "b": [2]}, typed([1], "float32")),
    ("add", {"a": typed([BIG], "int64"), "b": 2}, typed([BIG + 2], "int64")),
    ("add", {"a": typed([1], "int32"), "b": [BIG]}, typed([BIG + 1], "int64")),
    ("add", {"a": typed([0], "int32"), "b": [0.1]}, typed([0.1], "float64")),
    ("add", {"a": BIG, "b": 2}, typed(BIG + 2, "int64")),
    ("where", {"condition": [True, False], "a": typed([5, 5], "int64"), "b": BIG}, typed([5, BIG], "int64")),
    ("concat", {"tensors": [typed([1], "int32"), typed([2], "float32"), [0.1]]}, typed([1, 2, 0.1], "float64")),
    ("astype", {"x": [0.1], "dtype": "float64"}, typed([0.1], "float64")),
    ("astype", {"x": 0.1, "dtype": "float64"}, typed(0.1, "float64")),
    ("astype", {"x": [BIG], "dtype": "int64"}, typed([BIG], "int64")),
    ("astype", {"x": [1700000001.5], "dtype": "int32"}, typed([1700000001], "int32")),
    ("astype", {"x": [1e-50], "dtype": "bool"}, typed([True], bool)),
    ("matmul", {"a": [[0.1]], "b": [[1]], "dtype": "float64"}, typed([[0.1]], "float64")),
    ("matmul", {"a": [[0.1]], "b": typed([[1]], "float32"), "dtype": "float64"}, typed([[0.1]], "float64")),
    ("matmul", {"a": [[0.1]], "b": typed([[1]], "float16"), "dtype": "float32"}, typed([[0.1]], "float32")),
    ("matmul", {"a": [[0.1]], "b": typed([[1]], "int32")}, typed([[0.1]], "float64")),
    # These have nothing wider to reach.
    ("add", {"a": [1, 2], "b": 1}, typed([2, 3], "float32")),
    ("matmul", {"a": [[2]], "b": typed([[3]], "int8")}, typed([[6]], "float32")),
    ("take", {"x": [0.1, 0.2], "indices": typed([1], "int64")}, typed([0.2], "float32")),
]
each_case = pytest.mark.parametrize(("op", "arguments", "expected"), CASES, ids=[as_json(case[:2]) for case in CASES])


@each_case
def test_in_json(service, op, arguments, expected):
    for _ in range(3):  # The service learns a request that is repeated.
        answer = service.post(f"/tensor/{op}", content=as_json(arguments))
        assert_array_equal(result_of(answer), expected, strict=True)


@each_case
def test_in_a_form(service, npy, op, arguments, expected):
    files, fields = [], {}
    for name, value in arguments.items():
        if isinstance(value, str):
            fields[name] = value
            continue
        for x in value if name == "tensors" else [value]:
            files.append((name, ("x.npy", npy(x)) if isinstance(x, np.ndarray) else ("x.json", json.dumps(x))))
    answer = service.post(f"/tensor/{op}", files=files, data=fields, headers=NPY)
    assert_array_equal(result_of(answer), expected, strict=True)


@each_case
def test_as_a_pipelines_constants(module_service, op, arguments, expected):
    pipeline = {"version": 2, "steps": [{"op": op, **arguments, "out": "y"}], "outputs": ["y"]}
    module_service.put("/pipelines/constants", content=as_json(pipeline)).raise_for_status()
    answer = module_service.post("/pipelines/constants/run", headers=NPY)
    assert_array_equal(result_of(answer), expected, strict=True)


def test_on_the_command_line(shunter, tmp_path):
    np.save(tmp_path / "ids.npy", typed([BIG, BIG - 1], "int64"))
    (tmp_path / "number.json").write_text(str(BIG - 1))
    shunter("run", "equal", "ids.npy", "number.json", "-o", "same.npy")
    assert np.load(tmp_path / "same.npy").tolist() == [False, True]
    (tmp_path / "tenth.json").write_text("[0.1]")
    assert shunter("run", "astype", "tenth.json", "--dtype", "float64").stdout.strip() == "0.1"


def test_beside_a_resident_tensor(module_service, npy):
    service = module_service
    service.put("/tensors/ids", content=npy(typed([[BIG]], "int64")))
    service.patch("/tensors/ids", json=[[BIG - 1]])
    for request in (
        {"json": {"b": BIG - 1}},
        {"content": f"{BIG - 1}\n"},
        {"params": {"b": f"[{BIG - 1}]"}},
        {"params": {"b": json.dumps({"data": BIG - 1})}},
    ):
        side = "b" if "content" in request else "a"  # A bare file is the first argument.
        query = {side: "ids", **request.pop("params", {})}
        assert service.post("/tensor/equal", params=query, **request).json()["result"] == [[False], [True]]


def test_json_beside_csv(service):
    answer = service.post("/tensor/add", files={"a": ("a.json", "[[0.1]]"), "b": ("b.csv", "0.0")})
    assert_array_equal(result_of(answer), [[0.1]], strict=True)


def test_a_large_list(service):
    x = np.random.default_rng(0).random((300, 300))
    answer = service.post("/tensor/astype?dtype=float64", json={"x": x.tolist()}, headers=NPY)
    assert_array_equal(result_of(answer), x, strict=True)


def test_a_norm_of_integers(service):
    x, weight, bias = typed([1, 2, 6], "int32"), [1, 2, 5], [0.1, 0.2, 0.3]
    answer = service.post("/tensor/layer_norm", content=as_json({"x": x, "weight": weight, "bias": bias}))
    assert_allclose(result_of(answer), (x - x.mean()) / np.sqrt(x.var() + 1e-5) * weight + bias, rtol=1e-12)


@pytest.mark.parametrize(
    ("dtype", "text", "value"),
    [("int64", str(BIG), BIG), ("int32", "1700000001.0", 1700000001), ("float64", "0.1", 0.1)],
)
def test_rows_and_a_pipelines_inputs(module_service, npy, dtype, text, value):
    service = module_service
    service.put("/tensors/rows", content=npy(np.zeros((0, 1), dtype)))
    for body in (f"[[{text}]]", f"{text}\n"):
        service.patch("/tensors/rows", content=body)
    assert service.get("/tensors/rows").json()["data"] == [value, value]

    steps = [{"op": "abs", "x": "x", "out": "y"}]
    pipeline = {"version": 1, "inputs": {"x": {"dtype": dtype, "shape": []}}, "steps": steps, "outputs": ["y"]}
    service.put("/pipelines/same", json=pipeline)
    assert service.post("/pipelines/same/run", content=f'{{"inputs": {{"x": {text}}}}}').json()["outputs"]["y"] == value
    datatype = dtype.upper().replace("FLOAT", "FP")
    inference = f'{{"inputs": [{{"name": "x", "shape": [], "datatype": "{datatype}", "data": [{text}]}}]}}'
    assert service.post("/v2/models/same/infer", content=inference).json()["outputs"][0]["data"] == [value]


def test_a_number_that_does_not_fit_is_refused(service, refused):
    refused(service.post("/tensor/add", content=as_json({"a": typed([1], "int8"), "b": 300})), 422, "dtype", "300")
    refused(service.post("/tensor/add", json={"a": [1], "b": 2**24 + 1}), 422, "dtype", "input_dtype")
    refused(service.post("/tensor/abs", content='{"x": 1e999}'), 422, "dtype")
    assert service.post("/tensor/abs", content='{"x": %s}' % ("9" * 5000)).status_code == 400
