"""The quicker ways to read a body give what the ordinary way gives."""

import gzip
import random

import numpy as np
import pytest

from shunter_service.http.forms import split_body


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


@pytest.mark.parametrize(
    ("query", "member"), [("?store=repeated", ""), ("", ', "store": "repeated"'), ("", ', "\\u0073tore": "repeated"')]
)
def test_a_repeated_request_still_stores(service, query, member):
    service.post("/tensor/abs", json={"x": [1]})
    for value in (2, 3):
        assert "stored" in service.post(f"/tensor/abs{query}", content=f'{{"x": [{value}]{member}}}').json()
        assert service.get("/tensors/repeated").json()["data"] == [value]
    service.delete("/tensors/repeated")


def test_large_json_in_and_out(service, refused):
    a = np.random.default_rng(0).standard_normal((300, 400), np.float32)
    answer = service.post("/tensor/add", json={"a": a.tolist(), "b": {"data": a[0].tolist()}})
    np.testing.assert_array_equal(np.float32(answer.json()["result"]), a + a[0])
    rows = a.tolist()
    rows[250][7] = 1e39
    refused(service.post("/tensor/abs", json={"x": rows}), 422, "dtype", "x[250][7]")


def test_the_files_of_a_form_stay_in_its_body():
    rng = random.Random(0)
    files = [rng.randbytes(size) + b"\r\n--" for size in (0, 1, 300_000, 31, 600_001)]
    head = b'--b\r\nContent-Disposition:;name="x";filename=""\r\n\r\n'
    data = memoryview(bytearray(b"".join(head + file + b"\r\n" for file in files) + b"--b--"))
    _, uploads = split_body("multipart/form-data; boundary=b", data)
    assert [bytes(upload.data) for upload in uploads] == files
    assert all(x.data.obj is data.obj and np.frombuffer(x.data, np.uint8).ctypes.data % 8 == 0 for x in uploads)
