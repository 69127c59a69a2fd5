"""A place that a masked topk cannot fill fetches no row: eagerly, in pipelines, and in those of version 1."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.pipelines.plans import groups_of, variants_of, whole

NO_INDEX = -(2**31)
IDS = np.array([10, 11, 12, 13])
SCORES = np.array([[4, 3, 2, 1]], np.float32)
TWO, THREE = np.array([False, True, True, False]), np.array([True, True, True, False])


def test_its_value():
    assert shunter.NO_INDEX == NO_INDEX
    assert "NO_INDEX" in shunter.__all__


FETCHES = {
    "take": lambda ids, index: shunter.take(ids, index),
    "int32": lambda ids, index: shunter.take(ids, index.astype("int32")),
    "float32": lambda ids, index: shunter.take(ids, index.astype("float32").astype("int64")),
    "brackets": lambda ids, index: ids[index],
    "brackets on int32": lambda ids, index: ids[index.astype("int32")],
    "second axis": lambda ids, index: ids.reshape((1, 4))[:, index],
}


@pytest.mark.parametrize("name", FETCHES)
def test_an_unfilled_place_fetches_no_row(rt, name):
    ids = rt.tensor(IDS)

    def search(scores, mask):
        return FETCHES[name](ids, shunter.topk(scores, 3, mask=mask)[1])

    for function in (search, rt.compile(search)):
        for _ in range(2):
            assert function(rt.tensor(SCORES), THREE).numpy().ravel().tolist() == [10, 11, 12]
            with pytest.raises(shunter.ShapeError, match="fill"):
                function(rt.tensor(SCORES), TWO)


def test_no_axis_is_long_enough_to_wrap_it(rt):
    table = rt.tensor(np.broadcast_to(np.int8(7), 2**31 + 5), copy=False)
    assert shunter.take(table, [NO_INDEX - 1, NO_INDEX, NO_INDEX + 1], fill=0).tolist() == [7, 0, 7]
    for fetch in (shunter.take, lambda table, index: table[index]):
        for index in ([NO_INDEX], rt.tensor([NO_INDEX], "int32"), NO_INDEX):
            with pytest.raises(IndexError, match="fill"):
                fetch(table, index)
            with pytest.raises(IndexError, match="fill"):
                rt.compile(lambda table: fetch(table, index))(table)  # noqa: B023


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [
        *(("int8", fill) for fill in (128, -129, 0.5, math.nan)),
        *(("int64", fill) for fill in (2**63, 2.0**63, math.inf)),
        *(("bool", fill) for fill in (2, -1, math.nan)),
        ("float16", 1e5),
        ("float32", 1e39),
        ("float64", 10**400),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_fill_that_does_not_fit_is_refused(rt, dtype, fill):
    with pytest.raises(shunter.DTypeError, match=f"{dtype}.*fill"):
        shunter.take(rt.zeros(3, dtype), [0], fill=fill)


@pytest.mark.parametrize("fill", ["none", [0], 1j])
def test_a_fill_is_a_number(rt, fill):
    with pytest.raises(shunter.ArgumentError, match="fill must be a number"):
        shunter.take(rt.zeros(3), [0], fill=fill)


@pytest.mark.parametrize(
    ("dtype", "fills"),
    [
        ("int64", [2**53 + 1, 2**53, -(2**63), 2.0, np.int8(-1), 0]),
        ("float64", [0.1, 0.0, -0.0, np.float32(0.0), np.float32(-0.0), 1e-320, math.nan, math.inf, -math.inf]),
        ("float16", [0.1, 65504, -math.inf]),
        ("bool", [True, False, 1]),
    ],
)
def test_a_fill_keeps_its_bits_in_repeated_calls_and_in_json(rt, dtype, fills):
    x, index = rt.ones(2, dtype), rt.tensor([NO_INDEX, -1])
    expected = np.array([[fill, 1] for fill in fills], dtype).tobytes()

    def each_fill(index):
        return shunter.concat([shunter.take(x, index, 0, fill) for fill in fills])

    compiled = rt.compile(each_fill)
    for function in (each_fill, each_fill, compiled):
        assert function(index).numpy().tobytes() == expected
    json.loads(compiled.to_json(), parse_constant=pytest.fail)
    assert rt.load_pipeline(compiled.to_json())(index)["output"].numpy().tobytes() == expected


def step(op, out, **arguments):
    return {"op": op, "out": out, **arguments}


def version_1(*steps, indices="places"):
    """A search of three places, these steps, and a take."""
    return {
        "version": 1,
        "inputs": {"scores": {"shape": [-1, 4]}, "mask": {"dtype": "bool", "shape": [4]}},
        "steps": [
            step("topk", ["best", "index"], x="scores", k=3, mask="mask"),
            *steps,
            step("take", "ids", x={"ref": "ids"}, indices=indices),
        ],
        "outputs": ["ids", "index", *{indices} - {"index"}],
    }


def whole_numbers(*numbers):
    return {"dtype": "int64", "data": numbers}


def each_form(rt, document):
    """As loaded, as saved and loaded again, and as a part of a traced function."""
    pipeline = rt.load_pipeline(document, {"ids": IDS})
    return pipeline, rt.load_pipeline(pipeline.to_json(), {"ids": IDS}), rt.compile(lambda *inputs: pipeline(*inputs))


# The steps, and what is taken when all three places are filled.
UNGUARDED = {
    "directly": ([], [10, 11, 12]),
    "reshape": ([step("reshape", "places", x="index", shape=[-1])], [10, 11, 12]),
    "slice": ([step("slice", "places", x="index", axis=1, step=-2)], [12, 10]),
    "transpose": ([step("transpose", "places", x="index")], [10, 11, 12]),
    "int8": ([step("astype", "places", x="index", dtype="int8")], [10, 11, 12]),
    "float16": (
        [step("astype", "half", x="index", dtype="float16"), step("astype", "places", x="half", dtype="int32")],
        [10, 11, 12],
    ),
    "concat": ([step("concat", "places", tensors=[whole_numbers([-1]), "index"], axis=1)], [13, 10, 11, 12]),
    "where": ([step("where", "places", condition=[False, True, True], a="index", b=-1)], [13, 11, 12]),
    "where that broadcasts": (
        [step("where", "places", condition=True, a="index", b=whole_numbers([0], [0]))],
        [10, 11, 12] * 2,
    ),
    "take": ([step("take", "places", x="index", indices=[2, 0], axis=1)], [12, 10]),
    "arithmetic": (
        [step("multiply", "same", a=1, b="index"), step("subtract", "places", a="same", b=1)],
        [13, 10, 11],
    ),
    "counted back from a row": ([step("subtract", "places", a=2, b="index")], [12, 11, 10]),
    "an upper bound": ([step("minimum", "places", a="index", b=1)], [10, 11, 11]),
    "min": ([step("min", "places", x="index", axis=1)], [10]),
}


@pytest.mark.parametrize("name", UNGUARDED)
def test_in_version_1_an_unfilled_place_that_reaches_take_is_an_error(rt, name):
    steps, expected = UNGUARDED[name]
    forms = each_form(rt, version_1(*steps, indices="places" if steps else "index"))
    for pipeline in forms:
        assert pipeline(SCORES, THREE)["ids"].numpy().ravel().tolist() == expected
        with pytest.raises(IndexError, match="fill"):
            pipeline(SCORES, TWO)
    with pytest.raises(IndexError, match=f"^step {len(steps) + 1}: take"):
        forms[0](SCORES, TWO)


# The steps, and the places that they make of [1, 2, -1].
GUARDED = {
    "maximum": ([step("maximum", "places", a="index", b=0)], [1, 2, 0]),
    "less": ([step("less", "no", a="index", b=0), step("where", "places", condition="no", a=0, b="index")], [1, 2, 0]),
    "a last row for padding": (
        [step("equal", "no", a="index", b=-1), step("where", "places", condition="no", a=-1, b="index")],
        [1, 2, -1],
    ),
    "a first row for padding": ([step("add", "places", a="index", b=1)], [2, 3, 0]),
    "a later row for padding": ([step("maximum", "places", a="index", b=2)], [2, 2, 2]),
    "the largest": ([step("max", "places", x="index", axis=1)], [2]),
    "sliced off": ([step("slice", "places", x="index", axis=1, stop=2)], [1, 2]),
    "not taken": ([step("take", "places", x="index", indices=[1], axis=1)], [2]),
    "beside a -1 of its own": (
        [
            step("concat", "both", tensors=[whole_numbers([-1]), "index"], axis=1),
            step("slice", "places", x="both", axis=1, stop=3),
        ],
        [-1, 1, 2],
    ),
    "compared after a cast": (
        [
            step("astype", "small", x="index", dtype="int8"),
            step("not_equal", "yes", a="small", b=-1),
            step("multiply", "places", a="small", b="yes"),
        ],
        [1, 2, 0],
    ),
}


@pytest.mark.parametrize("name", GUARDED)
def test_a_version_1_pipeline_that_guards_itself_gives_what_it_gave(rt, name):
    steps, places = GUARDED[name]
    for pipeline in each_form(rt, version_1(*steps)):
        outputs = {name: x.numpy().ravel().tolist() for name, x in pipeline(SCORES, TWO).items()}
        assert outputs == {"ids": IDS[places].tolist(), "index": [1, 2, -1], "places": places}


@pytest.mark.parametrize(("version", "unfilled"), [(1, -1), (2, NO_INDEX)])
def test_a_masked_search_stays_fused_and_screened(rt, version, unfilled):
    steps = [
        step("matmul", "scores", a="q", b={"ref": "docs"}, transpose_b=True),
        step("topk", ["best", "index"], x="scores", k=3, mask="mask"),
        step("take", "ids", x={"ref": "ids"}, indices="index", fill=-5),
    ]
    inputs = {"q": {"shape": [1, 64]}, "mask": {"dtype": "bool", "shape": [-1]}}
    document = {"version": version, "inputs": inputs, "steps": steps, "outputs": ["index", "ids"]}
    tensors = {"docs": rt.tensor(whole(100_000, 64)), "ids": rt.arange(100_000) + 1}
    q, mask = whole(1, 64), np.arange(100_000) == 70_000
    with rt.use("cpu"):
        pipeline = rt.load_pipeline(document, tensors)
        for _ in range(3):
            outputs = pipeline(q, mask)
            assert_array_equal(outputs["index"].numpy(), [[70_000, unfilled, unfilled]])
            assert_array_equal(outputs["ids"].numpy(), [[70_001, -5, -5]])
        assert "matmul+topk" in groups_of(pipeline, q, mask)
        assert "screened" in variants_of(pipeline, q, mask)
