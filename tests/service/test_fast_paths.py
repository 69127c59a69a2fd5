"""The quicker ways to read a body give what the ordinary way gives."""

import gzip
import io
import json
import random

import numpy as np
import pytest

from shunter import ShunterError
from shunter._formats import JsonValue
from shunter_service.http import large_json
from shunter_service.http.forms import split_body
from shunter_service.http.npz_in_place import read_in_place, zip_members

LIMIT = 1 << 30


def without_timings(answer):
    fields = answer.json()
    return (
        answer.status_code,
        list(fields),
        {k: v for k, v in fields.items() if k not in ("cycles", "seconds", "backend")},
    )


@pytest.mark.parametrize(
    ("path", "template", "values"),
    [
        ("matmul", '{"a": [[%s, 2]], "b": [[3], [4]]}', ["1", "7", "16777217", "1.5", "1e39", '"NaN"', "true", "[1]"]),
        ("add", '{"a": [%s], "b": 2}', ["1", "2", "0.5"]),
        ("topk?k=2", '{"x": [1, %s, 3], "mask": [true, true, false]}', ["5", "0", "01", "5,"]),
        ("take", '{"x": [5, 6], "indices": [%s]}', ["0", "1", "2", "0.5"]),
        ("sum", '{"x": [[1, 2]], "axis": [%s]}', ["0", "1", "2"]),
        ("softmax", '{"x": [[1, 2]], "axis": %s}', ["0", "1", "0"]),
        ("less?input_dtype=float64", '{"a": [%s], "b": [0.1]}', ["0.1", "0.09999999999"]),
        ("concat", '{"tensors": [[1], [%s]]}', ["2", "3"]),
        ("astype", '{"x": [%s], "dtype": "int8"}', ["2.5", "-3.5"]),
    ],
)
def test_a_repeated_request(service, path, template, values):
    for value in values * 2:
        body = (template % value).encode()
        ordinary = service.post(f"/tensor/{path}", content=gzip.compress(body))
        repeated = service.post(f"/tensor/{path}", content=body)
        assert without_timings(repeated) == without_timings(ordinary)
        assert repeated.headers.keys() == ordinary.headers.keys()


def outcome(read_tensor):
    try:
        array = read_tensor().to_array(max_bytes=LIMIT)
    except ShunterError as error:
        return str(error)
    return array.dtype, array.shape, array.tobytes()


def test_json_that_is_read_in_runs(monkeypatch):
    monkeypatch.setattr(large_json, "_RUN_BYTES", 300)
    rng, taken = random.Random(0), 0
    for _ in range(1000):
        shape = rng.choice([(400,), (80, 5), (20, 4, 5), (400, 1)])
        array = np.arange(400).reshape(shape) * rng.choice([1, 0.5])
        fields = {"k": 1, "x": (array > 9 if rng.random() < 0.2 else array).tolist(), "y": [1]}
        text = bytearray(json.dumps(fields, indent=rng.choice([None, None, 1])).encode())
        for _ in range(rng.choice([0, 1, 1, 2])):
            at = rng.randrange(len(text))
            text[at : at + rng.randint(0, 2)] = rng.choice(
                [b"", b",", b"]", b"[", b"],[", b"e99", b'"', b"true", b"}", b"{}", b",1"]
            )
        if skeleton := large_json.read_skeleton(memoryview(text), ["x"]):
            taken += 1
            ordinary, value = JsonValue.parse(text).fields(), skeleton.document.fields()["x"]
            assert ordinary.keys() == skeleton.document.fields().keys()
            assert outcome(lambda: skeleton.tensor_at(value)) == outcome(ordinary["x"].to_tensor)  # noqa: B023
    assert 250 < taken < 800


def test_large_json_in_and_out(service, refused):
    a = np.random.default_rng(0).standard_normal((300, 400), np.float32)
    answer = service.post("/tensor/add", json={"a": a.tolist(), "b": {"data": a[0].tolist()}})
    np.testing.assert_array_equal(np.float32(answer.json()["result"]), a + a[0])
    rows = a.tolist()
    rows[250][7] = 1e39
    refused(service.post("/tensor/abs", json={"x": rows}), 422, "dtype", "x[250][7]")


def test_npz_is_read_where_it_lies():
    rng = np.random.default_rng(0)
    arrays = {"a": rng.random((700, 600)), "odd name": np.asfortranarray(rng.random((3, 5), np.float32))}
    arrays |= {"none": np.ones((0, 3)), "one": np.int8(7), "flags": rng.random(9) < 0.5}
    np.savez(file := io.BytesIO(), **arrays)
    data = memoryview(bytearray(file.getvalue()))
    found = read_in_place(data, zip_members(data), LIMIT)
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    assert np.shares_memory(found["a"], np.frombuffer(data, np.uint8))


def test_a_damaged_npz_is_left_to_the_ordinary_reader():
    np.savez(file := io.BytesIO(), a=np.arange(5.0), b=np.arange(3))
    for at in range(len(file.getvalue())):
        damaged = bytearray(file.getvalue())
        damaged[at] ^= 0x11
        data = memoryview(damaged.copy())
        if found := read_in_place(data, zip_members(data), LIMIT):
            assert [x.tolist() for x in found.values()] in ([[0, 1, 2, 3, 4], [0, 1, 2]], [[0, 1, 2, 3, 4]])
        else:
            assert data == damaged


def test_the_files_of_a_form_stay_in_its_body():
    rng = random.Random(0)
    files = [rng.randbytes(size) + b"\r\n--" for size in (0, 1, 300_000, 31, 600_001)]
    head = b'--b\r\nContent-Disposition:;name="x";filename=""\r\n\r\n'
    data = memoryview(bytearray(b"".join(head + file + b"\r\n" for file in files) + b"--b--"))
    _, uploads = split_body("multipart/form-data; boundary=b", data)
    assert [bytes(upload.data) for upload in uploads] == files
    assert all(x.data.obj is data.obj and np.frombuffer(x.data, np.uint8).ctypes.data % 8 == 0 for x in uploads)
