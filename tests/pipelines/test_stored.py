"""Pipelines as JSON and as saved files."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from safetensors import safe_open

import shunter
from tests.pipelines.plans import whole

DOCS = np.array([[1, 0], [0, 1], [2, 2], [-1, 3]], np.float32)
HERE = Path(__file__).parent


def search(**changes):
    return json.loads((HERE / "search-v1.json").read_text()) | changes


def with_step(**fields):
    return search(steps=[search()["steps"][0], {"op": "relu", "x": "scores", "out": "y"} | fields], outputs=["y"])


@pytest.mark.parametrize(("name", "tensors"), [("search-v1.json", {"docs": DOCS}), ("search-v1.safetensors", {})])
def test_version_1_opens(rt, name, tensors):
    outputs = rt.load_pipeline(HERE / name, tensors)(q=[[1, 0], [0, 1], [-1, -2]])
    assert_array_equal(outputs["best"].numpy(), [[2, 1], [3, 2], [-1, -2]])
    assert_array_equal(outputs["index"].numpy(), [[2, 0], [3, 2], [0, 1]])


@pytest.mark.parametrize("suffix", ["json", "safetensors"])
@pytest.mark.parametrize(("version", "unfilled", "last_step"), [(1, -1, 8), (2, -(2**31), 5)])
def test_a_masked_search_of_each_version_opens(rt, tmp_path, suffix, version, unfilled, last_step):
    pipeline = rt.load_pipeline(HERE / f"masked-v{version}.{suffix}")
    with pytest.raises(IndexError, match=f"step {last_step}: take.*fill"):
        pipeline(q=[[1, 0]], allowed=[False, True, False, False])
    pipeline.save(saved := tmp_path / "saved.safetensors")
    assert json.loads(pipeline.to_json())["version"] == 2
    for each in (pipeline, rt.load_pipeline(saved)):
        outputs = each(q=[[1, 0]], allowed=[True, True, False, False])
        assert {name: x.tolist() for name, x in outputs.items()} == {
            "index": [[0, 1, unfilled]],
            "ids": [[10, 11, -7]],
            "first_two": [[10, 11]],
        }
        with pytest.raises(IndexError, match="fill"):
            each(q=[[1, 0]], allowed=[False, True, False, False])


def test_refs_stay_refs_and_follow_their_tensor(rt):
    docs = rt.tensor(DOCS)
    text = rt.load_pipeline(json.dumps(search()), {"docs": docs}).to_json()
    assert json.loads(text) == search(version=2)
    pipeline = rt.load_pipeline(text, tensors={"docs": docs})
    docs[1] = 9
    assert pipeline(q=[[1, 0]])["index"].numpy().tolist() == [[1, 2]]


def test_a_saved_function_keeps_its_weights_and_its_varying_sizes(rt, tmp_path):
    weights, table = whole(3, 5), whole(100, 5, seed=1)
    held = rt.tensor(weights)

    def function(x):
        return shunter.maximum(x @ held + rt.tensor(table)[: x.shape[1]], -np.inf) * table[0].tolist()

    compiled = rt.compile(function, inputs={"x": {"shape": [-1, "length", 3]}}, outputs="y")
    compiled.save(path := tmp_path / "model.safetensors")
    text = compiled.to_json()
    held[:] = 0
    with safe_open(path, "numpy") as file:
        assert any(np.array_equal(file.get_tensor(name), weights) for name in file.keys())  # noqa: SIM118
        assert json.loads(file.metadata()["shunter.pipeline"])["version"] == 2
    json.loads(text, parse_constant=pytest.fail)
    for source in (path, str(path), text):
        for x in (whole(2, 7, 3), whole(1, 100, 3)):
            expected = (x @ weights + table[: x.shape[1]]) * table[0]
            assert_array_equal(rt.load_pipeline(source)(x=x)["y"].numpy(), expected)


@pytest.mark.parametrize(
    ("document", "error", "words"),
    [
        (search(version=3), shunter.FormatError, "version 3"),
        (search(step=[]), shunter.FormatError, "'step'.*steps"),
        (search(steps={}), shunter.FormatError, "steps"),
        (search(outputs=["bets"]), shunter.ShunterError, "outputs.*'bets'.*best"),
        (search(outputs=[]), shunter.ShunterError, "outputs"),
        (search(inputs={"q": {"shape": [-1, 3]}}), shunter.ShapeError, r"step 0 \(matmul to scores\)"),
        (search(inputs={"q": {"dtype": "complex64", "shape": [2]}}), shunter.DTypeError, "complex64"),
        (search(inputs={"q": {"shape": [-2]}}), shunter.ShunterError, "'q'"),
        (with_step(op="rleu"), shunter.ShunterError, "step 1.*relu"),
        (with_step(x="y"), shunter.ShunterError, "step 1.*'y' is neither an input nor the result of an earlier step"),
        (with_step(x={"ref": "dogs"}), shunter.ShunterError, "step 1.*'dogs'.*docs"),
        (with_step(x=[[1], [2, 3]]), shunter.FormatError, "step 1"),
        (with_step(x=None), shunter.ShunterError, "step 1"),
        (with_step(axis=0), shunter.ShunterError, "step 1.*axis"),
        (with_step(op="sum", axis=2), shunter.ShapeError, "step 1.*axis"),
        (with_step(op="topk", k="size", out=["y", "z"]), shunter.ShunterError, "step 1.*'size'"),
        (with_step(op="topk", k=1), shunter.ShunterError, "step 1.*2 names"),
        (with_step(out="scores"), shunter.ShunterError, "step 1.*two tensors"),
        (with_step(out="a\nb"), shunter.ShunterError, "step 1.*cannot be a name"),
        (with_step(backend=3), shunter.ShunterError, "step 1.*backend"),
        ('{"version": 1,', shunter.FormatError, "JSON"),
    ],
)
def test_a_bad_graph_is_refused_when_it_is_built(rt, document, error, words):
    with pytest.raises(error, match=words):
        rt.load_pipeline(document, {"docs": DOCS})


def test_files_that_are_no_pipeline(rt, tmp_path):
    shunter.save(weights := tmp_path / "weights.safetensors", {"docs": DOCS})
    (cut := tmp_path / "cut.safetensors").write_bytes((HERE / "search-v1.safetensors").read_bytes()[:-4])
    for path in (weights, cut):
        with pytest.raises(shunter.FormatError, match=path.name):
            rt.load_pipeline(path)


def test_wrong_inputs_are_named(rt):
    pipeline = rt.load_pipeline(search(), {"docs": DOCS})
    for inputs, words in (({}, "q must be given"), ({"p": DOCS}, "'p'"), ({"q": whole(1, 3)}, "'q'.*1x3|'q'.*1, 3")):
        with pytest.raises(shunter.ShunterError, match=words):
            pipeline(**inputs)


@pytest.mark.parametrize(("version", "dtype"), [(1, "float64"), (2, "int64")])
def test_a_list_of_integers_keeps_the_result_dtype_of_its_version(rt, version, dtype):
    inputs, step = {"x": {"dtype": "int32", "shape": [2]}}, {"op": "add", "a": "x", "b": [1, 2], "out": "y"}
    y = rt.load_pipeline({"version": version, "inputs": inputs, "steps": [step], "outputs": ["y"]})(x=[5, 5])["y"]
    assert (y.tolist(), y.dtype) == ([6, 7], dtype)
