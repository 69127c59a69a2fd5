"""The dtypes that arise only by name: arrays and files are widened, and a tensor never is."""

import copy
import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

import shunter

WIDENED = {"uint8": "int32", "int16": "int32", "uint16": "int32", "uint32": "int64", "uint64": "int64"}
each_dtype = pytest.mark.parametrize("dtype", WIDENED)


@pytest.fixture(scope="module")
def rt():
    with shunter.Runtime(tuning="off", prefer_gpu=False) as runtime:
        yield runtime


def extremes(dtype):
    limits = np.iinfo(dtype)
    return np.array([[limits.min, 1, limits.max], [limits.max - 1, 7, limits.max // 2 + 2]], dtype)


def same(tensor, expected):
    assert_array_equal(np.asarray(tensor), expected, strict=True)


@each_dtype
def test_an_array_is_widened_unless_its_dtype_is_named(rt, dtype):
    array = np.array([200, 3], dtype)
    wide = array.astype(WIDENED[dtype])
    same(rt.tensor(array), wide)
    same(rt.tensor(list(array)), wide)
    same(shunter.multiply(rt.tensor(True), array), wide)
    same(shunter.multiply(rt.tensor(True), array[0]), wide[0])
    same(rt.compile(lambda x: x * array)(array), wide * wide)
    with pytest.raises(shunter.DTypeError, match=f"dtype='{dtype}'"):
        rt.tensor(array, copy=False)
    same(rt.tensor(array.astype(array.dtype.newbyteorder()), dtype), array)
    assert np.shares_memory(np.from_dlpack(rt.tensor(array, dtype, copy=False)), array)


@each_dtype
def test_a_tensor_keeps_its_dtype(rt, dtype):
    array = extremes(dtype)
    t = rt.tensor(array.tolist(), dtype)
    for kept in (t, copy.copy(t), copy.deepcopy(t), pickle.loads(pickle.dumps(t)), rt.tensor(t), t[[0, 1]]):
        same(kept, array)
    with shunter.Runtime(tuning="off", prefer_gpu=False) as other:
        same(other.tensor(t), array)
        same(other.tensor(t, copy=False), array)
        same(other.zeros((), dtype) + t, array)
        same(other.compile(lambda x: x + t)(t), array + array)
    assert [5, 6][t[0, 1]] == 6


@each_dtype
@pytest.mark.parametrize("extension", ["npy", "npz", "safetensors", "json", "csv", "tsv"])
def test_files(rt, tmp_path, dtype, extension):
    array, path = extremes(dtype), tmp_path / f"x.{extension}"
    by_name = extension in ("npz", "safetensors")
    others_read = {
        "npy": np.load,
        "npz": lambda path: np.load(path)["x"],
        "safetensors": lambda path: safetensors.numpy.load_file(path)["x"],
        "json": lambda path: np.array(json.loads(path.read_text()), dtype),
        "csv": lambda path: np.loadtxt(path, dtype, delimiter=","),
        "tsv": lambda path: np.loadtxt(path, dtype),
    }[extension]

    def save(x):
        shunter.save(path, {"x": x} if by_name else x)

    def load(**options):
        return rt.load(path, **options)["x"] if by_name else rt.load(path, **options)

    save(rt.tensor(array, dtype))
    same(others_read(path), array)
    same(load(input_dtype=dtype), array)
    if extension in ("npy", "npz", "safetensors"):
        wide = (array // 2).astype(WIDENED[dtype])
        save(rt.tensor(array // 2, dtype))
        same(load(), wide)
        save(array // 2)
        same(others_read(path), wide)


def test_a_file_that_cannot_be_widened_says_how_to_keep_it(rt, tmp_path):
    np.save(tmp_path / "x.npy", extremes("uint64"))
    with pytest.raises(shunter.DTypeError, match=rf"x\.npy: .*{2**64 - 1} does not fit int64.*input_dtype"):
        rt.load(tmp_path / "x.npy")
    (tmp_path / "x.json").write_text(json.dumps({"dtype": "uint64", "data": [2**64 - 1, 0]}))
    same(rt.load(tmp_path / "x.json"), np.array([2**64 - 1, 0], np.uint64))


def test_widening_a_file_counts_toward_the_memory_limit(tmp_path):
    np.save(tmp_path / "x.npy", np.zeros(20 << 20, np.uint8))
    with shunter.Runtime(memory_limit="64MiB") as small:
        with pytest.raises(shunter.LimitError, match=r"x\.npy"):
            small.load(tmp_path / "x.npy")
        assert small.load(tmp_path / "x.npy", input_dtype="uint8").size == 20 << 20


@each_dtype
def test_numbers_that_do_not_fit_are_refused(rt, tmp_path, dtype):
    t, limits = rt.ones((2,), dtype), np.iinfo(dtype)
    for number in (limits.min - 1, limits.max + 1):
        (tmp_path / "x.json").write_text(f"[1, {number}]")
        for attempt in (
            lambda n: rt.tensor([1, n], dtype),
            lambda n: t + n,
            lambda n: shunter.scatter(t, [0], [n]),
            lambda _: rt.load(tmp_path / "x.json", input_dtype=dtype),
        ):
            with pytest.raises(shunter.DTypeError, match=f"does not fit {dtype}"):
                attempt(number)
        same(t == number, np.array([False, False]))
    with pytest.raises(shunter.DTypeError, match="does not fit"):
        rt.tensor([1, np.int64(limits.min - 1)], dtype)


@each_dtype
@pytest.mark.parametrize("other", [3, 0.5, [1, 2, 3], [True, False, True]], ids=str)
def test_python_data_beside_a_tensor_acts_as_in_numpy(rt, dtype, other):
    array = extremes(dtype)
    same(rt.tensor(array, dtype) * other, array * other)
    same(rt.tensor(array, dtype) > other, array > other)


@each_dtype
def test_a_list_of_floats_keeps_its_digits_where_the_result_does(rt, dtype):
    floats = np.float64 if WIDENED[dtype] == "int64" else np.float32
    same(rt.ones((1,), dtype) * [0.1], np.array([0.1], floats))


def test_lists_of_huge_integers_meet_uint64_exactly(rt):
    values = [2**64 - 1, 2**63 + 1, 1]
    array = np.array(values, np.uint64)
    t = rt.tensor(values, "uint64")
    for function, expected in (
        (lambda x: x == [2**64 - 2, 2**63 + 1, 1], np.array([False, True, True])),
        (lambda x: x - values, np.zeros(3, np.uint64)),
        (lambda x: shunter.bitwise_and(x, [1, 3, 2]), array & np.uint64([1, 3, 2])),
        (lambda x: x + shunter.astype(values, "uint64"), array + array),
    ):
        same(function(t), expected)
        same(rt.compile(function)(t), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint64", "int8", "float16"])
def test_a_list_to_scatter_takes_the_dtype_of_x(rt, dtype):
    same(shunter.scatter(rt.zeros((3,), dtype), [2, 0], [100, 7]), np.array([7, 0, 100], dtype))
    if dtype != "float16":
        with pytest.raises(shunter.DTypeError, match="cannot go into"):
            shunter.scatter(rt.zeros((3,), dtype), [0], [0.5])


@each_dtype
@pytest.mark.parametrize("rows", [1, 100])
def test_weights_and_constants_of_pipelines(rt, tmp_path, dtype, rows):
    array = np.tile(extremes(dtype), (rows, 1))
    weights, inputs = rt.tensor(array, dtype), {"x": {"dtype": dtype, "shape": [3]}}
    traced = rt.compile(lambda x: x + shunter.maximum(weights, weights), inputs)
    from_json = rt.load_pipeline(traced.to_json())
    traced.save(tmp_path / "weights.safetensors")
    from_json.save(tmp_path / "constants.safetensors")
    loaded = [from_json, *(rt.load_pipeline(tmp_path / f"{name}.safetensors") for name in ("weights", "constants"))]
    for pipeline in loaded:
        same(pipeline(array[0])["output"], array[0] + array)
        same(rt.compile(pipeline, inputs)(array[0])["output"], array[0] + array)


@each_dtype
def test_a_declared_input_names_its_dtype(rt, dtype):
    array = extremes(dtype)
    double = rt.compile(lambda x: x + x, {"x": {"dtype": dtype, "shape": [2, 3]}})
    for given in (array, array.tolist(), rt.tensor(array, dtype), array.astype(array.dtype.newbyteorder())):
        same(double(given), array + array)
    small = np.full((2, 3), 200, np.uint8)
    expected = small.astype(dtype) + small.astype(dtype)
    same(double(small), expected)
    same(rt.compile(lambda x: double(x))(small), expected)
    same(rt.compile(lambda: double(small))(), expected)
    with pytest.raises(shunter.DTypeError, match=f"it is int64, and the pipeline takes {dtype}"):
        double(small.astype(np.int64))


def test_a_list_of_numpy_integers_is_taken_if_they_fit(rt):
    echo = rt.compile(lambda x: +x, {"x": {"dtype": "int16", "shape": [2]}})
    same(echo(list(np.arange(2))), np.int16([0, 1]))
    with pytest.raises(shunter.DTypeError, match="does not fit int16"):
        echo(list(np.int64([0, 40_000])))


def test_an_int64_input_takes_a_uint64_array_whose_values_fit(rt):
    echo = rt.compile(lambda x: +x, {"x": {"dtype": "int64", "shape": [1]}})
    same(echo(np.uint64([5])), np.int64([5]))
    with pytest.raises(shunter.DTypeError, match="does not fit int64"):
        echo(np.uint64([2**63]))
    with pytest.raises(shunter.DTypeError, match="it is uint64"):
        echo(rt.tensor([5], "uint64"))


@pytest.mark.parametrize("other", [np.uint64(1), np.uint8(1), np.ones(1, "uint64"), np.ones(1, "uint16")], ids=repr)
def test_unsigned_operands_keep_a_uint64_tensor_exact(rt, other):
    x = rt.tensor([2**63 + 1], "uint64")
    add = rt.compile(lambda x, y: x + y)
    for result in (
        x + other,
        add(x, other),
        *(rt.compile(f)(x) for f in (lambda x: x + other, lambda x: add(x, other))),
    ):
        assert (result.dtype, result.tolist()) == ("uint64", [2**63 + 2])


def test_a_numpy_scalar_keeps_its_dtype_only_beside_a_named_one(rt):
    def add(x, y):
        return x + y, x + np.uint8(1), x + np.ones(1, "uint8")

    for way in (add, rt.compile(add)):
        assert [x.item() for x in way(rt.tensor([255], "uint8"), np.uint8(1))] == [0, 0, 256]
        assert [x.dtype for x in way(rt.tensor([127], "int8"), np.uint8(1))] == ["int32"] * 3
