"""The quicker ways to read a body give what the ordinary way gives."""

import gzip
import io
import itertools
import random

import numpy as np
import pytest

from shunter.serving import ShunterError, outline_of, read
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


def npz(**arrays):
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@pytest.mark.parametrize("accept", ["x-npz", "x-npy", "json"])
@pytest.mark.parametrize(
    ("path", "arrays"),
    [
        ("matmul", lambda n: {"b": np.float32([[n], [2]]), "a": np.float32([[3, n]])}),
        ("add", lambda n: {"a": np.array([n, 1], ">f8"), "b": np.int8([n])}),
        ("abs", lambda n: {"x": np.asfortranarray([[n, 2, 3], [4, 5, 6]])}),
        ("abs", lambda n: {"x": np.uint64([n << 62])}),
        ("logical_not", lambda n: {"x": np.uint8([n, 0]).view(bool)}),
        ("sum", lambda n: {"x": np.eye(2, 3), "axis": np.array([n])}),
        ("take", lambda n: {"x": np.array([5, 6]), "indices": np.array([n])}),
        ("topk?k=1", lambda n: {"x": np.array([n, 1.5])}),
    ],
)
def test_a_repeated_npz(service, path, arrays, accept):
    for number in (0, 1, 2, 0):
        body, headers = npz(**arrays(number)), {"accept": f"application/{accept}"}
        ordinary = service.post(f"/tensor/{path}", content=gzip.compress(body), headers=headers)
        repeated = service.post(f"/tensor/{path}", content=body, headers=headers)
        if accept == "json":
            assert without_timings(repeated) == without_timings(ordinary)
        else:
            assert (repeated.status_code, repeated.content) == (ordinary.status_code, ordinary.content)
        assert repeated.headers.keys() == ordinary.headers.keys()


def test_damage_to_any_byte_of_a_repeated_npz_is_met_as_ever():
    whole = npz(a=np.float32([1, 2]), b=np.float32([3, 4]))
    key, matched = outline_of(memoryview(whole)).key, 0
    for at, flip in itertools.product(range(len(whole)), (1, 0x80)):
        (body := bytearray(whole))[at] ^= flip
        if (outline := outline_of(memoryview(body))) and outline.key == key:
            arrays = {name: np.empty(2, np.float32) for name in "ab"}
            if all(outline.fill(*pair) for pair in arrays.items()):
                np.testing.assert_equal(read(body, max_bytes=1 << 20).value, arrays)
            else:
                with pytest.raises(ShunterError, match="CRC"):
                    read(body, max_bytes=1 << 20)
            matched += 1
    assert matched >= 2 * 16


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
