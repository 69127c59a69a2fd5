"""What is refused at load, and how."""

import logging
import os

import numpy as np
import onnx
import pytest

import shunter
from shunter._onnx import progress
from tests.models.making import dense_layer, model_of, normal, renamed


def refusal(rt, model, error=shunter.FormatError):
    with pytest.raises(error) as caught:
        rt.load_pipeline(model.SerializeToString() if isinstance(model, onnx.ModelProto) else model)
    assert rt._engine.hardware.host.pool.used_bytes == 0
    return str(caught.value)


def test_a_file_that_is_cut_anywhere(rt, tmp_path):
    data = dense_layer().SerializeToString()
    for length in {*range(40), *range(0, len(data), 997), *range(len(data) - 40, len(data) - 9)}:
        (tmp_path / "model.onnx").write_bytes(data[:length])
        assert "model.onnx: it is not a whole ONNX model" in refusal(rt, tmp_path / "model.onnx")


def test_any_changed_byte_gives_a_model_or_one_of_our_errors(rt):
    text = """(float[n, 2, 5] x) => (float[n, 3, 2] y) {
        c = Conv<pads = [1, 1], strides = [2]>(x, w) s = Slice(c, one, three, two) y = Softmax<axis = 1>(s)
    }"""
    data, loaded = model_of(text, w=normal(3, 2, 1), one=[1], two=[2], three=[3]).SerializeToString(), 0
    for at in range(1, len(data)):
        for value in (data[at] ^ 1, 0xFF):
            try:
                rt.load_pipeline(data[:at] + bytes([value]) + data[at + 1 :])(normal(1, 2, 5))
                loaded += 1
            except shunter.ShunterError:
                pass
    assert 0 < loaded < len(data)


def test_other_files_with_a_models_name(rt, tmp_path):
    path = tmp_path / "model.onnx"
    assert "No such file" in refusal(rt, path)
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert "Git LFS pointer" in refusal(rt, path)
    path.write_text("<!doctype html><title>Not found</title>")
    assert "not a whole ONNX model" in refusal(rt, path)


def test_a_cycle(rt):
    model = model_of("(float[2] x) => (float[2] y) { a = Add(x, y) y = Relu(a) }")
    assert "the model has a cycle, through the node" in refusal(rt, model)


def test_two_nodes_with_one_output(rt):
    assert "'y' is the output of two nodes" in refusal(
        rt, model_of("(float x) => (float y) { y = Neg(x) y = Relu(x) }")
    )


def test_a_function_that_calls_itself_or_doubles_without_end(rt):
    head = '<domain: "own", opset_import: ["": 17, "own": 1]>'
    model = model_of(f"(float[2] x) => (float[2] y) {{ y = own.F(x) }} {head} F (a) => (b) {{ b = own.F(a) }}")
    assert "cannot call themselves" in refusal(rt, model, shunter.LimitError)
    levels = [f"{head} F{n} (a) => (b) {{ c = own.F{n + 1}(a) b = own.F{n + 1}(c) }}" for n in range(25)]
    levels.append(f"{head} F25 (a) => (b) {{ b = Identity(a) }}")
    text = f"(float[2] x) => (float[2] y) {{ y = own.F0(x) }} {' '.join(levels)}"
    assert "at most 50,000 nodes" in refusal(rt, model_of(text), shunter.LimitError)


def test_too_many_nodes(rt):
    model = dense_layer()
    model.graph.node.extend([onnx.helper.make_node("Identity", ["x"], ["same"])] * 50_000)
    assert "at most 50,000 nodes" in refusal(rt, model, shunter.LimitError)


@pytest.mark.parametrize("is_raw", [True, False])
def test_a_tensor_that_claims_more_than_it_has(rt, is_raw):
    model = dense_layer()
    weights = model.graph.initializer[0]
    weights.dims[:] = 10**6, 10**6
    if not is_raw:
        weights.ClearField("raw_data")
        weights.float_data.append(1)
    assert "'w' claims 1,000,000,000,000 elements" in refusal(rt, model)


def test_weights_beyond_the_memory_limit():
    with shunter.Runtime(memory_limit="1MiB") as rt:
        assert "memory_limit" in refusal(rt, dense_layer(600, 600), shunter.LimitError)


def test_a_huge_constant_is_not_made_at_load(rt):
    text = "(float[1] x) => (float[a, b] y) { ones = ConstantOfShape(shape) y = Add(ones, x) }"
    pipeline = rt.load_pipeline(model_of(text, shape=[10**6, 10**6]).SerializeToString())
    with pytest.raises(shunter.LimitError):
        pipeline(x=[1])


def test_all_missing_operators_are_named(rt):
    text = """(float[2] x, bool c) => (float[2] y) {
        a = own.Secret(x) b = SequenceConstruct(a)
        y = If(c) <then_branch = t () => (float[2] z) { z = Det(x) },
                   else_branch = e () => (float[2] z) { z = Relu(x) }>
    }"""
    assert refusal(rt, model_of(text)).endswith("lacks: Det, SequenceConstruct, own.Secret")


def test_strings_sequences_and_names_that_cannot_be_printed(rt):
    assert "STRING is not" in refusal(
        rt, model_of("(string[2] x) => (string[2] y) { y = Identity(x) }"), shunter.DTypeError
    )
    assert "input 'x': it is of a sequence" in refusal(
        rt, model_of("(seq(float[2]) x) => (float[2] y) { y = Identity(x) }")
    )
    assert r"'x\n\x1b[2J' cannot be a name" in refusal(
        rt, renamed(dense_layer(), {"x": "x\n\x1b[2J"}), shunter.ArgumentError
    )


def test_a_wrong_node_is_named(rt):
    model = model_of("(float[n, 3] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=normal(4, 5))
    assert "the node 'y' (MatMul): matmul: a is nx3 and b is 4x5" in refusal(rt, model, shunter.ShapeError)


@pytest.fixture
def external(tmp_path):
    """Saves the model with its data in the file that it is given. The data itself is in model/weights.data."""
    (tmp_path / "model").mkdir()
    model, path = dense_layer(), tmp_path / "model" / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.data")
    (tmp_path / "outside.data").write_bytes((path.parent / "weights.data").read_bytes())

    def save(location, **entries):
        weights = model.graph.initializer[0]
        del weights.external_data[:]
        for key, value in ({"location": location} | entries).items():
            weights.external_data.add(key=key, value=value)
        path.write_bytes(model.SerializeToString())
        return path

    return save


def test_external_data_is_read_from_the_models_folder_and_then_not_needed(rt, external, tmp_path):
    x, path = normal(2, 96), external("./weights.data")
    wanted = rt.load_pipeline(dense_layer().SerializeToString())(x=x)["y"].numpy()
    # As Hugging Face's cache lays a model out.
    (tmp_path / "snapshot").mkdir()
    for name in ("model.onnx", "weights.data"):
        (tmp_path / "snapshot" / name).symlink_to(path.with_name(name))
    pipelines = [rt.load_pipeline(each) for each in (path, tmp_path / "snapshot" / "model.onnx")]
    path.with_name("weights.data").write_bytes(b"")
    path.write_bytes(b"")
    for pipeline in pipelines:
        np.testing.assert_array_equal(pipeline(x=x)["y"].numpy(), wanted)


def test_external_data_elsewhere(rt, external, tmp_path):
    (tmp_path / "model" / "link.data").symlink_to(tmp_path / "outside.data")
    os.mkfifo(tmp_path / "model" / "pipe")
    for location in ("../outside.data", "..\\outside.data", str(tmp_path / "outside.data"), "link.data"):
        assert "outside the model's folder" in refusal(rt, external(location))
    assert "missing from the model's folder" in refusal(rt, external("other.data"))
    assert "not a regular file" in refusal(rt, external("pipe"))
    assert "claims 15,360 elements" in refusal(rt, external("weights.data", offset="4000"))
    assert "whole numbers" in refusal(rt, external("weights.data", offset="-4"))
    assert "did not come with the model" in refusal(rt, external("weights.data").read_bytes())


def test_a_long_load_says_how_far_it_is(rt, monkeypatch, caplog):
    monkeypatch.setattr(progress, "_SECONDS_BETWEEN_LINES", 0)
    with caplog.at_level(logging.INFO, "shunter.loading"):
        rt.load_pipeline(dense_layer().SerializeToString())
    assert caplog.messages[-1] == "Loading the model's weights: 100%"
