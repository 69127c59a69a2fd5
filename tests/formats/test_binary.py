import gzip
import io
import json
import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from shunter._dtypes import DTYPES
from shunter._errors import DTypeError, FormatError, LimitError
from shunter._formats import read, write
from shunter._formats.npy import parse_npy_header

LIMIT = 1 << 26
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4)


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


def load(data, max_bytes=LIMIT):
    return read(data, max_bytes=max_bytes).value


def npy_claiming(shape, descr="<f4"):
    return saved(np.lib.format.write_array_header_1_0, {"descr": descr, "fortran_order": False, "shape": shape})


def safetensors_with(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def entry(begin, end, shape, dtype="U8"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def zipped(name, data, method=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", method) as archive:
        archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5,), (2, 3, 4)], ids=str)
def test_agrees_with_numpy_and_safetensors(dtype, shape):
    array = np.random.default_rng(0).uniform(0 if dtype.kind == "u" else -100, 100, shape).astype(dtype)
    named = {"odd": np.ones(3, np.int8), "a/é": array}
    results = [
        load(saved(np.save, array)),
        load(saved(np.savez, **named))["a/é"],
        load(saved(np.savez_compressed, **named))["a/é"],
        load(safetensors.numpy.save(named))["a/é"],
        np.load(io.BytesIO(b"".join(write(array, "npy")))),
        np.load(io.BytesIO(b"".join(write(named, "npz"))))["a/é"],
        safetensors.numpy.load(b"".join(write(named, "safetensors")))["a/é"],
    ]
    for result in results:
        np.testing.assert_array_equal(result, array, strict=True)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f8", "f2", "i2", "u8"])
def test_other_orders_load(dtype, order):
    data = saved(np.save, MATRIX.astype(f">{dtype}", order=order))
    np.testing.assert_array_equal(load(data), MATRIX.astype(dtype), strict=True)


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_an_npy_body_can_be_streamed(version):
    data = saved(np.lib.format.write_array, MATRIX, version=version)
    header = parse_npy_header(data)
    assert all(parse_npy_header(data[:size]) is None for size in range(header.data_offset))
    assert header.data_offset + header.data_bytes == len(data)
    np.testing.assert_array_equal(header.read(memoryview(data)), MATRIX)


def test_bfloat16_loads_as_float32():
    values = np.array([1.0, -2.5, 2.0**100, -np.inf, np.nan], "<f4")
    data = safetensors_with({"x": entry(0, 10, [5], "BF16")}, values.view("<u2")[1::2].tobytes())
    np.testing.assert_array_equal(load(data)["x"], values, strict=True)


def test_true_is_always_one():
    assert load(npy_claiming((3,), "|b1") + b"\0\1\xff").tobytes() == b"\0\1\1"


def test_metadata_travels_both_ways(tmp_path):
    metadata = {"graph": json.dumps({"steps": ["é"] * 50_000})}
    assert read(safetensors.numpy.save({"x": MATRIX}, metadata), max_bytes=LIMIT).metadata == metadata
    (tmp_path / "m").write_bytes(b"".join(write({"x": MATRIX}, "safetensors", metadata=metadata)))
    assert safetensors.safe_open(tmp_path / "m", "numpy").metadata() == metadata


def test_reading_makes_no_copy():
    data = saved(np.save, MATRIX)
    assert np.shares_memory(load(data), np.frombuffer(data, np.uint8))
    data = b"".join(write({"odd": np.ones(3, np.int8), "x": MATRIX}, "safetensors"))
    assert np.shares_memory(load(data)["x"], np.frombuffer(data, np.uint8))


@pytest.mark.parametrize("format", ["npy", "npz", "safetensors"])
def test_writing_makes_no_copy(format):
    pieces = write(MATRIX if format == "npy" else {"x": MATRIX}, format)
    assert any(np.shares_memory(np.frombuffer(piece, np.uint8), MATRIX) for piece in pieces)


def test_gzip_is_unpacked():
    data = saved(np.save, MATRIX)
    np.testing.assert_array_equal(load(gzip.compress(data[:50]) + gzip.compress(data[50:])), MATRIX)


REFUSED = {
    "nothing": (b"", "no bytes"),
    "pickle": (pickle.dumps(MATRIX), "pickles"),
    "objects": (saved(np.save, np.array([{}])), "pickles"),
    "objects in npz": (saved(np.savez, x=np.array([{}])), "pickles"),
    "checkpoint": (zipped("model/data.pkl", b""), "pickles"),
    "spreadsheet": (zipped("xl/workbook.xml", b""), "as CSV"),
    "image": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not npy, npz"),
    "huge claim": (npy_claiming((1 << 40,)), "announces"),
    "huge and empty": (npy_claiming((0, 1 << 62, 1 << 62)), "too large"),
    "negative size": (npy_claiming((-1,)), "list of sizes"),
    "rank": (npy_claiming((1,) * 33) + bytes(4), "33 axes"),
    "two arrays": (saved(np.save, MATRIX) * 2, "announces"),
    "short gzip": (gzip.compress(saved(np.save, MATRIX))[:-9], "cut short"),
    "bzip2": (zipped("x.npy", saved(np.save, MATRIX), zipfile.ZIP_BZIP2), "deflate"),
    "long header": (b"\xff\xff\xff\xff\xff\0\0\0{}", "claims"),
    "short body": (safetensors_with({"x": entry(0, 1 << 40, [1 << 40])}, b"x"), "announces"),
    "overlap": (safetensors_with({"x": entry(0, 2, [2]), "y": entry(1, 3, [2])}, b"xyz"), "overlap"),
    "wrong span": (safetensors_with({"x": entry(0, 2, [3])}, b"xy"), "do not fit"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_unreadable_bytes_are_refused(case):
    data, message = REFUSED[case]
    with pytest.raises(FormatError, match=message) as caught:
        load(data)
    assert caught.type is FormatError


@pytest.mark.parametrize("array", [np.ones(2, complex), np.array(["a"])])
def test_other_dtypes_are_refused(array):
    with pytest.raises(DTypeError):
        load(saved(np.save, array))


@pytest.mark.parametrize(
    "pack",
    [
        lambda zeros: gzip.compress(zeros),
        lambda zeros: gzip.compress(zeros) + gzip.compress(b"a trailer that claims little"),
        lambda zeros: saved(np.savez_compressed, x=zeros),
        lambda zeros: safetensors_with({"x": entry(0, 900_000, [450_000], "BF16")}, zeros[:900_000].tobytes()),
    ],
    ids=["gzip", "lying gzip", "npz", "bfloat16"],
)
def test_the_limit_comes_before_the_allocation(pack):
    data = pack(np.zeros(20_000_000, np.uint8))
    tracemalloc.start()
    try:
        with pytest.raises(LimitError):
            load(data, max_bytes=1_000_000)
        assert tracemalloc.get_traced_memory()[1] < 3_500_000
    finally:
        tracemalloc.stop()
