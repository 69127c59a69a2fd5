"""Pipelines on the command line."""

import io
import json

import numpy as np
import pytest

from shunter import Runtime, relu

Q = np.array([[1.0, 2.0], [-1.0, 0.5]], np.float32)
DOCS = np.array([[1.0, 0.0], [0.0, 1.0], [1.5, 1.0]], np.float32)
SEARCH = {
    "version": 1,
    "inputs": {"q": {"dtype": "float32", "shape": [-1, 2]}},
    "steps": [
        {"op": "take", "x": {"ref": "docs"}, "indices": {"ref": "order"}, "out": "chosen"},
        {"op": "matmul", "a": "q", "b": "chosen", "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 1, "out": ["best", "index"]},
    ],
    "outputs": ["best", "index"],
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    (tmp_path / "search.json").write_text(json.dumps(SEARCH), "utf-8-sig")
    (tmp_path / "wrong.json").write_text(json.dumps(SEARCH).replace("take", "takes"))
    (tmp_path / "order.json").write_text("[2, 1, 0]")
    (tmp_path / "docs.csv").write_text("0;1\n1;0\n0;1\n1,5;1\n")
    np.save(tmp_path / "q.npy", Q)
    np.savez(tmp_path / "refs.npz", docs=DOCS, order=[0, 1, 2], spare=[0])


def test_text_takes_its_dtype_from_the_pipeline(shunter, tmp_path):
    words = "run search.json order=order.json q=- docs=docs.csv --header -o out.npz --explain --backend cpu/scalar"
    done = shunter(*words.split(), input="x;y\n1;2\n-1;0,5\n")
    out, scores = np.load(tmp_path / "out.npz"), Q @ DOCS[::-1].T
    np.testing.assert_array_equal(out["best"], scores.max(1, keepdims=True), strict=True)
    np.testing.assert_array_equal(out["index"], scores.argmax(1, keepdims=True))
    assert "3 steps in" in done.stderr
    assert "cpu/scalar" in done.stderr


def test_an_archive_gives_tensors_by_name_and_a_bare_file_the_next_input(shunter):
    done = shunter("run", "search.json", "refs.npz", "q.npy")
    assert done.stdout == "# best\n3.5\n0.5\n# index\n2\n1\n"
    assert "'spare'" in done.stderr


def test_a_saved_pipeline_brings_its_weights(shunter, tmp_path):
    with Runtime() as rt:
        rt.compile(lambda x: relu(x @ DOCS.T), {"x": {"shape": [-1, 2]}}).save(tmp_path / "layer.safetensors")
    printed = np.loadtxt(io.StringIO(shunter("run", "layer.safetensors", "x=q.npy").stdout), delimiter=",")
    np.testing.assert_array_equal(printed, np.maximum(Q @ DOCS.T, 0))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("absent.json", 1, "cannot read absent.json"),
        ("wrong.json refs.npz q.npy", 1, "wrong.json: step 0"),
        ("search.json refs.npz q=order.json", 1, "takes float32[-1, 2]"),
        ("search.json q=q.npy", 2, "ref 'docs'"),
        ("search.json refs.npz qq=q.npy", 2, "did you mean 'q'"),
        ("search.json refs.npz q.npy -o out.npy", 2, ".npz"),
    ],
)
def test_errors_are_short(shunter, words, status, message):
    done = shunter("run", *words.split(), status=status)
    assert message in done.stderr
    assert not done.stdout
