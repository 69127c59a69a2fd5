"""Whole graphs against ONNX Runtime: sizes, branches, loops and functions."""

import numpy as np
import onnx
import pytest

import shunter
from tests.models.making import checked, dense_layer, model_of, normal, renamed
from tests.pipelines.plans import groups_of

HEADS = """(float[batch, length, 8] x) => (float[batch, 2, length, 4] y, int64 count) {
    shape = Shape(x)
    front = Slice(shape, zero, two)
    wanted = Concat<axis = 0>(front, rest)
    heads = Reshape(x, wanted)
    length = Gather(shape, one)
    places = Range(first, length, one)
    floats = Cast<to = 1>(places)
    column = Unsqueeze(floats, last)
    turned = Transpose<perm = [0, 2, 1, 3]>(heads)
    y = Add(turned, column)
    count = Size(x)
}"""


def test_arithmetic_on_shapes_leaves_one_plan_for_all_sizes(rt):
    model = model_of(HEADS, zero=[0], two=[2], rest=[-1, 4], one=1, first=0, last=[-1])
    pipeline = checked(rt, model, *({"x": normal(*shape, 8)} for shape in ((2, 5), (3, 17), (7, 2))))
    plans = pipeline._linked.plans
    assert not plans.cut
    assert len(plans._schedules.get((plans._general([rt.tensor(normal(2, 5, 8))._layout]), True))) == 1
    assert pipeline(x=normal(0, 3, 8))["y"].shape == (0, 2, 3, 4)


def test_shapes_and_sizes_that_depend_on_data(rt):
    text = """(float[n] x, int64[2] shape) => (float[a, b] y, float[k] positive) {
        y = Reshape(x, shape)
        above = Greater(x, zero)
        places = NonZero(above)
        listed = Transpose(places)
        positive = GatherND(x, listed)
    }"""
    calls = [{"x": normal(12), "shape": np.array(shape)} for shape in ([3, 4], [-1, 2], [0, 1])]
    pipeline = checked(
        rt, model_of(text, zero=np.float32(0)), *calls, {"x": -np.ones(2, "f"), "shape": np.array([1, -1])}
    )
    with pytest.raises(shunter.ShapeError, match="12 elements do not fit"):
        pipeline(x=normal(12), shape=np.array([5, 2]))


LOOP = """(float[n] x, int64 turns) => (float[m] grown, float[t, n] history) {
    grown, history = Loop(turns, yes, x) <
        body = body (int64 turn, bool holds, float[?] row) => (bool more, float[?] longer, float[n] kept) {
        total = ReduceSum<keepdims = 0>(row)
        more = Less(total, limit)
        is_even = Mod(turn, two)
        odd = Cast<to = 9>(is_even)
        kept = If(odd) <
            then_branch = a () => (float[n] z) { z = Neg(x) },
            else_branch = b () => (float[n] z) { z = Add(x, total) }>
        longer = Concat<axis = 0>(row, kept)
    }>
}"""


def test_a_loop_with_a_branch_a_growing_state_and_stacked_outputs(rt, tmp_path):
    model = model_of(LOOP, yes=True, limit=np.float32(40), two=2)
    calls = [{"x": np.arange(size, dtype="f"), "turns": np.array(turns)} for size, turns in ((3, 2), (3, 50), (1, 4))]
    pipeline = checked(rt, model, *calls)
    assert pipeline(x=normal(3), turns=0)["history"].shape == (0, 3)
    pipeline.save(tmp_path / "loop.safetensors")
    for again in (rt.load_pipeline(tmp_path / "loop.safetensors"), rt.load_pipeline(pipeline.to_json())):
        assert again(**calls[1])["history"].tolist() == pipeline(**calls[1])["history"].tolist()


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_both_ways_with_padded_rows(rt, op, gates):
    text = f"""(float[t, n, 3] x, int32[n] lengths) => (float[t, 2, n, 5] y, float[2, n, 5] last) {{
        y, last = {op}<hidden_size = 5, direction = "bidirectional", clip = 1.5>(x, w, r, b, lengths)
    }}"""
    model = model_of(
        text, w=normal(2, 5 * gates, 3, seed=1), r=normal(2, 5 * gates, 5, seed=2), b=normal(2, 10 * gates)
    )
    checked(
        rt, model, *({"x": normal(max(own), len(own), 3), "lengths": np.array(own, "i")} for own in ([4, 2, 3], [1]))
    )


def test_a_models_own_functions_and_nodes_out_of_order(rt):
    text = """(float[n] x) => (float[n] y) { half = own.Scaled<factor = 0.5>(x) y = own.Scaled(half) }
        <domain: "own", opset_import: ["": 17]>
        Scaled <factor: float = 3.0> (a) => (b) { c = Constant<value_float: float = @factor>() b = Mul(a, c) }"""
    model = model_of(text)
    model.graph.node.reverse()
    assert rt.load_pipeline(model.SerializeToString())(x=[2, 4])["y"].tolist() == [3, 6]


def test_random_nodes_draw_afresh_unless_they_have_a_seed(rt):
    text = """(float[n] x) => (float[n] a, float[n] b, float[n] seeded) {
        a = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        b = RandomNormalLike<mean = 3.0, scale = 2.0>(x)
        seeded = RandomUniformLike<seed = 1.0, low = 2.0, high = 4.0>(x)
    }"""
    pipeline = rt.load_pipeline(rt.load_pipeline(model_of(text).SerializeToString()).to_json())
    first, second = ({name: y.numpy() for name, y in pipeline(x=np.zeros(40_000, "f")).items()} for _ in range(2))
    assert abs(np.corrcoef([first["a"], first["b"], second["a"]]) - np.eye(3)).max() < 0.05
    assert (first["a"].mean(), first["a"].std()) == pytest.approx((3, 2), abs=0.1)
    assert (first["seeded"].min(), first["seeded"].max()) == pytest.approx((2, 4), abs=0.01)
    np.testing.assert_array_equal(first["seeded"], second["seeded"])


def test_images_keep_their_channels_last_from_one_convolution_to_the_next(rt):
    text = """(float[n, 3, h, w] x) => (float[n, 24, a, b] y) {
        first = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, w1)
        normed = BatchNormalization(first, scale, shift, mean, variance)
        active = HardSwish(normed)
        pooled = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(active)
        joined = Concat<axis = 1>(active, pooled)
        padded = Pad(joined, widths)
        separate = Conv<group = 32>(padded, w2)
        means = GlobalAveragePool(separate)
        gated = Mul(separate, means)
        larger = Resize<mode = "nearest">(gated, , factors)
        y = ConvTranspose<strides = [2, 2]>(larger, w3)
    }"""
    vectors = {name: normal(16, seed=seed) for seed, name in enumerate(("scale", "shift", "mean"))}
    weights = {"w1": normal(16, 3, 3, 3) / 5, "w2": normal(32, 1, 3, 3) / 3, "w3": normal(32, 24, 2, 2) / 6}
    others = {"variance": normal(16) ** 2 + 0.5, "widths": [0, 0, 1, 1] * 2, "factors": np.float32([1, 1, 2, 2])}
    model = model_of(text, **vectors, **weights, **others)
    pipeline = checked(rt, model, {"x": normal(2, 3, 17, 12)}, {"x": normal(1, 3, 8, 31)}, tolerance=2e-4)
    groups = groups_of(pipeline, normal(2, 3, 17, 12))
    assert groups[0].startswith("convolve+add+multiply+add+relu"), "the batch norm is in the weights and the bias"
    assert groups.count("astype") == 2, "only the enlarged result is rearranged, and then returned in the usual order"


def test_scales_go_into_weights_and_matmuls_of_one_input_are_joined(rt):
    text = """(float[n, 64] x) => (float[n, 4, 16] y) {
        q0 = MatMul(x, wq) q1 = Add(q0, bq) q2 = Div(q1, root) q = Reshape(q2, heads)
        k0 = Gemm<transB = 1>(x, wk) k = Reshape(k0, heads)
        y = Max(q, k)
    }"""
    model = model_of(
        text, wq=normal(64, 64), wk=normal(64, 64, seed=1), bq=normal(64), root=np.float32(3), heads=[0, 4, 16]
    )
    pipeline = checked(rt, model, {"x": normal(5, 64)}, {"x": normal(1, 64)})
    assert groups_of(pipeline, normal(5, 64)) == ["matmul+add", "maximum"]


def test_weights_that_two_nodes_read_keep_their_values(rt):
    text = (
        "(float[n, 64] x) => (float[n, 64] y, float[n, 64] z) { p = MatMul(x, w) y = Mul(p, three) z = MatMul(y, w) }"
    )
    checked(rt, model_of(text, w=normal(64, 64) / 8, three=np.float32(3)), {"x": normal(5, 64)})


def test_any_printable_name_is_kept_and_stays_text_in_exported_source(rt, tmp_path):
    names = {"x": "input:0", "y": '/out */ "é" <b>\\'}
    model = renamed(dense_layer(), names)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch + 1"
    pipeline = checked(rt, model, {"input:0": normal(3, 96)})
    assert list(rt.load_pipeline(pipeline.to_json())(normal(2, 96))) == [names["y"]]
    pipeline.export(tmp_path / "model.c", "c", shapes={"input:0": (1, 96)})
    (line,) = (line for line in (tmp_path / "model.c").read_text().splitlines() if "/out" in line)
    assert line.startswith("// ")
    assert line.endswith("bytes")


def test_a_model_runs_inside_a_traced_function(rt, tmp_path):
    onnx.save(dense_layer(), tmp_path / "model.bin")
    layer, x = rt.load_pipeline(tmp_path / "model.bin"), normal(4, 96)
    alone = layer(x=x)["y"].numpy()
    np.testing.assert_allclose(rt.compile(lambda x: layer(x=x)["y"] + 1)(x).numpy(), alone + 1, atol=1e-5)


SQUEEZE_IF_ONE = """
    shape = Shape(x)
    size = Gather(shape, zero)
    is_one = Equal(size, one)
    squeezed = If(is_one) <
        then_branch = a () => (float[] z) { z = Squeeze(x, zero) },
        else_branch = b () => (float[] z) { z = Identity(x) }>
"""


def without_output_shapes(model):
    for x in (*model.graph.output, *(y for node in model.graph.node for z in node.attribute for y in z.g.output)):
        x.type.tensor_type.ClearField("shape")
    return model


@pytest.mark.parametrize("squeezing", ["squeezed = Squeeze(x)", SQUEEZE_IF_ONE], ids=["Squeeze", "If"])
def test_a_rank_that_depends_on_the_call(rt, squeezing):
    def model(rest):
        return without_output_shapes(model_of(f"(float[n, m] x) => (float y) {{ {squeezing} {rest} }}", **constants))

    constants = {"zero": [0], "one": [1], "flat": [-1], "nought": np.float32(0)}
    # Axis 0 is another axis once one has gone.
    joined = model("both = Softmax<axis = 0>(squeezed) y = Reshape(both, flat)")
    checked(rt, joined, *({"x": normal(*shape)} for shape in ((1, 3), (2, 3), (4, 1))))

    signs = model("above = Greater(squeezed, nought) places = NonZero(above) y = Size(places)")
    signs.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.INT64
    checked(rt, signs, {"x": normal(1, 3)}, {"x": normal(2, 3)})

    x = normal(1, 3)
    np.testing.assert_array_equal(checked(rt, model("y = Neg(squeezed)"), {"x": normal(2, 3)})(x=x)["y"].numpy(), -x)

    of_matrices = checked(rt, model("y = Transpose<perm = [1, 0]>(squeezed)"), {"x": normal(2, 3)})
    with pytest.raises(shunter.ShapeError, match="n = 1"):
        of_matrices(x=x)


def test_a_squeezed_slice_needs_no_cut(rt):
    text = f"(float[n, 3] whole) => (float[3] squeezed) {{ x = Slice(whole, zero, one) {SQUEEZE_IF_ONE} }}"
    model = without_output_shapes(model_of(text, zero=[0], one=[1]))
    assert not checked(rt, model, {"whole": normal(1, 3)}, {"whole": normal(5, 3)})._linked.plans.cut


def test_a_rank_that_depends_on_data(rt):
    squeezing = "above = Greater(x, limit) places = NonZero(above) squeezed = Squeeze(places)"
    text = f"(float[n] x) => (int64[k] y) {{ {squeezing} y = Reshape(squeezed, flat) }}"
    constants = {"limit": np.float32(0), "flat": [-1], "two": 2, "yes": True}
    checked(rt, model_of(text, **constants), *({"x": np.array(x, "f")} for x in ([1, -1, 1], [-1, 1], [-1])))

    body = f"body (int64 turn, bool holds) => (bool more, int64[] squeezed) {{ more = Identity(holds) {squeezing} }}"
    looping = model_of(f"(float[n] x) => (int64[] y) {{ y = Loop(two, yes) <body = {body}> }}", **constants)
    with pytest.raises(shunter.FormatError, match=r"Loop.*number of axes depends on what it computes"):
        rt.load_pipeline(looping.SerializeToString())
