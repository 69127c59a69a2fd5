"""What is done for large files: runs on all cores, arrays that are read in place, and blocks of a stream."""

import gzip
import io
import json
import os
import random
import subprocess
import sys
import tempfile
import zipfile
import zlib
from functools import partial

import numpy as np
import pytest
import safetensors.numpy

from shunter import ArgumentError, FormatError, LimitError, ShunterError
from shunter._formats import JsonValue, StreamedMatrix, UnpackBudget, json_runs, read, write, zip_records

LIMIT = 1 << 30
MATRIX = np.arange(30_000, dtype=np.uint16).reshape(100, 300)


def saved(save, *arrays, **named):
    save(file := io.BytesIO(), *arrays, **named)
    return file.getvalue()


def outcome(text, path):
    try:
        value = JsonValue.parse(text)
        for step in path:
            value = value.items()[step] if isinstance(step, int) else value.fields().get(step, value)
        array = value.to_tensor().to_array(max_bytes=LIMIT)
    except ShunterError as error:
        return str(error)
    return array.dtype, array.shape, array.tobytes()


def test_json_in_runs_gives_the_same_values_and_errors(monkeypatch):
    rng, taken = random.Random(0), 0
    damage = [b"", b",", b"]", b"[", b"],[", b"e99", b'"', b"true", b"}", b"{}", b",1", b'"NaN",', b" ", b"[]"]
    for _ in range(600):
        array = np.arange(400).reshape(rng.choice([(400,), (80, 5), (20, 4, 5), (400, 1)])) * rng.choice([1, 0.5])
        x = (array > 9 if rng.random() < 0.2 else array).tolist()
        document, path = rng.choice(
            [
                (x, ()),
                ({"k": 1, "x": x, "y": [1]}, ("x",)),
                ({"inputs": [{"name": "a", "data": x}, {"data": x}]}, ("inputs", -1)),
                ({"tensors": [x, x]}, ("tensors", -1)),
                ({"note": json.dumps(x), "x": x}, (rng.choice(["note", "x"]),)),
            ]
        )
        text = bytearray(rng.choice([b"", b" "]) + json.dumps(document, indent=rng.choice([None, None, 1])).encode())
        for _ in range(rng.choice([0, 1, 1, 2])):
            at = rng.choice([rng.randrange(len(text)), len(text) - rng.randint(1, 5)])
            text[at : at + rng.randint(0, 2)] = rng.choice(damage)
        expected = outcome(text, path)
        with monkeypatch.context() as patched:
            patched.setattr(json_runs, "_RUN_BYTES", 300)
            taken += bool(json_runs.find_long_lists(memoryview(text)))
            assert outcome(text, path) == expected, text
    assert 200 < taken < 550


@pytest.mark.parametrize("order", ["C", "F"])
def test_large_json_is_written_and_read(order):
    array = np.asarray(np.random.default_rng(0).standard_normal((300, 400)), order=order)
    text = b"".join(write(array, "json"))
    assert json.loads(text) == array.tolist()
    assert json_runs.find_long_lists(memoryview(text))
    np.testing.assert_array_equal(JsonValue.parse(text).to_tensor().to_array(array.dtype, max_bytes=LIMIT), array)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_large_json_is_written_after_a_fork_and_at_exit():
    program = """
import atexit, os, signal, numpy
from shunter._formats import write
def count():
    print(b"".join(write(numpy.ones(100_000, int), "json")).count(b"1"), flush=True)
count()
if not os.fork():
    signal.alarm(30)
    count()
    os._exit(0)
os.wait()
atexit.register(count)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split() == ["100000"] * 3


@pytest.mark.parametrize("rows", [70, 1400])  # The larger is shared out among threads.
def test_npz_is_read_where_it_lies(rows):
    rng = np.random.default_rng(0)
    arrays = {"a": rng.random((rows, 600)), "odd name": np.asfortranarray(rng.random((3, 5), np.float32))}
    arrays |= {"none": np.ones((0, 3)), "one": np.int8(7), "flags": rng.random(9) < 0.5}
    data = bytearray(saved(np.savez, **arrays))
    found = read(data, max_bytes=LIMIT, budget=UnpackBudget(0)).value
    for name, array in arrays.items():
        np.testing.assert_array_equal(found[name], array, strict=True)
    assert np.shares_memory(found["a"], np.frombuffer(data, np.uint8))


def test_a_damaged_npz_gives_no_other_values():
    data = saved(np.savez, a=np.arange(5.0), b=np.arange(3))
    for at in range(len(data)):
        damaged = bytearray(data)
        damaged[at] ^= 0x11
        try:
            found = read(damaged, max_bytes=LIMIT, hint="x.npz").value
        except FormatError:
            continue
        assert [x.tolist() for x in found.values()] in ([[0, 1, 2, 3, 4], [0, 1, 2]], [[0, 1, 2, 3, 4]])


def test_arrays_that_share_their_bytes_are_refused():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in ("a.npy", "b.npy"):
            archive.writestr(name, saved(np.save, MATRIX))
        archive.getinfo("b.npy").header_offset = 0
    with pytest.raises(FormatError, match="overlap"):
        read(bytearray(file.getvalue()), max_bytes=LIMIT)


@pytest.mark.parametrize("zip64_from", [0, 1000, 1 << 31])
def test_numpy_reads_our_npz(monkeypatch, zip64_from):
    monkeypatch.setattr(zip_records, "_ZIP64_FROM", zip64_from)
    arrays = {"small": np.arange(3), "größe": MATRIX.T, "after": np.float16(2)}
    data = b"".join(write(arrays, "npz"))
    for found in (np.load(io.BytesIO(data)), read(data, max_bytes=LIMIT).value):
        assert list(found) == list(arrays)
        for name, array in arrays.items():
            np.testing.assert_array_equal(found[name], array, strict=True)


@pytest.mark.parametrize(
    "unpack",
    [
        lambda budget, data: read(gzip.compress(data), max_bytes=LIMIT, budget=budget),
        lambda budget, data: read(gzip.compress(data) + gzip.compress(b""), max_bytes=LIMIT, budget=budget),
        lambda budget, data: read(
            saved(np.savez_compressed, np.load(io.BytesIO(data))), max_bytes=LIMIT, budget=budget
        ),
        lambda budget, data: budget.unpack(memoryview(zlib.compress(data)), "deflate"),
    ],
    ids=["gzip", "lying gzip", "npz", "deflate"],
)
def test_unpacked_bytes_are_claimed_from_one_budget(unpack):
    data, claims = saved(np.save, np.arange(300_000) % 999), []
    budget = UnpackBudget(len(data) * 3 // 2, claims.append)
    unpack(budget, data)
    assert len(data) - 2**16 < sum(size for size in claims if size >= 2**16) <= len(data)
    with pytest.raises(LimitError):
        unpack(budget, data)


def streamed(data, max_bytes=LIMIT):
    matrix = StreamedMatrix.announced_by(data[: StreamedMatrix.START_BYTES], None)
    return matrix and list(matrix.blocks(io.BytesIO(data).read, 33, tempfile.TemporaryFile, max_bytes))


def zipped_folder(array):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.mkdir("folder")
        archive.writestr("folder/x.npy", saved(np.save, array))
    return file.getvalue()


@pytest.mark.parametrize(
    "save",
    [
        partial(saved, np.save),
        lambda x: saved(np.save, np.asfortranarray(x.astype(">u2"))),
        partial(saved, np.savez),
        lambda x: saved(np.savez_compressed, np.asfortranarray(x)),
        zipped_folder,
        lambda x: safetensors.numpy.save({"x": x}, {"about": "it"}),
    ],
)
def test_a_matrix_streams_in_blocks(save):
    blocks = streamed(save(MATRIX))
    assert [len(block) for block in blocks] == [33, 33, 33, 1]
    np.testing.assert_array_equal(np.concatenate(blocks), MATRIX.astype(np.int32), strict=True)
    assert streamed(save(MATRIX.ravel())) is None
    with pytest.raises(FormatError):
        streamed(save(MATRIX)[:-30])


def test_a_streamed_archive_is_bounded_and_holds_one_tensor():
    with pytest.raises(LimitError, match="more than 1,000 bytes"):
        streamed(saved(np.savez, MATRIX), max_bytes=1000)
    with pytest.raises(ArgumentError, match="holds 2"):
        streamed(saved(np.savez, MATRIX, MATRIX))
