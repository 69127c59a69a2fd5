"""Every op keeps its accuracy, against float64 NumPy, at the edges of its dtypes and of the generated blocks."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from shunter._export import units
from shunter._ops import OPS
from tests.conformance.composite_table import COMPOSITES, CUTTING, EXTENDED, SCALAR_COMPOSITES, function_of
from tests.conformance.operands import DTYPES, FLOATS, edge_values, values
from tests.conformance.reference import (
    ELEMENTWISE,
    NO_INDEX,
    REDUCTIONS,
    REFERENCES,
    SCANS,
    SOFTMAXES,
    SORTS,
    RefusedError,
)
from tests.conformance.test_composites import scalar_arguments
from tests.conformance.test_gathering import COMBINES, indices_for
from tests.conformance.test_range import SCALES, rows_of_every_scale
from tests.conformance.test_scans_and_sorts import factors
from tests.export.programs import HOST, OTHER, answers, build, declared

slow = pytest.mark.slow
_seeds = itertools.count()


class Weight:
    """An operand that is captured; the others are inputs."""

    def __init__(self, array):
        self.array = array


def unit(*shape, dtype="float32"):
    return (values(shape, "float64", seed=next(_seeds)) / 3).astype(dtype)


def any_bits(count, dtype):
    """Floats of every size."""
    return values(count, dtype.replace("float", "int"), seed=next(_seeds)).view(dtype)


def elementwise_cases(dtypes):
    for dtype in dtypes:
        edges = x = edge_values(dtype)
        if dtype in FLOATS:
            spread = np.geomspace(1e-4, 750, 200)
            x = np.concatenate([edges, spread, -spread, np.linspace(-7, 7, 201)]).astype(dtype)
            x = np.concatenate([x, any_bits(200, dtype)])
        for op, reference in ELEMENTWISE.items():
            b = np.abs(edges[:9]) if op == "pow" and dtype not in FLOATS else edges
            yield op, (x,) if reference.arity == 1 else (edges[:, None], b), {}
        yield "gelu", (x,), {"approximate": "tanh"}
        yield "where", (edges[:, None], edges, edges[::-1]), {}
        for other in DTYPES:
            # NumPy's integers for floats that do not fit depend on the processor.
            fits = (np.abs(x) < 100) & ((x > -1) | (other[0] != "u")) if dtype in FLOATS and "int" in other else ...
            yield "astype", (x[fits], other), {}
        if dtype in FLOATS:
            yield "pow", (np.abs(x[:, None]), np.array([-100.5, -3, 0.3, 17, 65, 2001], dtype)), {}
            for op in ("floor_divide", "remainder", "atan2"):
                yield op, (x[::3, None], x[::17]), {}
    yield "astype", (np.array([2.0**63, 2.0**64 - 2048]), "uint64"), {}
    # The first is the float64 that lies nearest to a multiple of pi / 2.
    angles = np.concatenate([[6381956970095103 * 2.0**797], np.geomspace(1e5, 1e308, 400), np.arange(99) * np.pi / 2])
    for op in ("sin", "cos"):
        yield op, (angles,), {}
    yield "less", (edge_values("int64")[:, None], Weight(edge_values("uint64"))), {}
    yield "astype", (np.arange(1 << 16, dtype=np.uint16).view(np.float16), "float32"), {}


def composite_cases(dtype):
    for op, composite in COMPOSITES.items():
        calls = composite.calls(*(values((5, 9), dtype, seed=next(_seeds)) for _ in range(2)))
        for args, keywords in calls[: {"repeat": 2}.get(op, 0 if op in CUTTING else None if dtype == "float32" else 1)]:
            if not any(isinstance(x, np.ndarray) for x in keywords.values()):
                yield op, args, keywords
    for op in SCALAR_COMPOSITES:
        yield op, scalar_arguments(op, dtype), {}


def axis_cases(dtypes):
    for dtype in dtypes:
        for op in (*REDUCTIONS, *SOFTMAXES, *SCANS):
            make = factors if "prod" in op else values
            yield op, (make((5, 77), dtype, "non-finite", next(_seeds)),), {"axis": 1}
            yield op, (make((2, 9, 70), dtype, "tied", next(_seeds)),), {"axis": 1}
        tied = values((3, 50), dtype, "edge")
        for axis, op in enumerate(SORTS):
            yield op, (tied,), {"axis": axis, "descending": not axis}
        if dtype in ("float32", "int32", "float64"):
            yield from composite_cases(dtype)
        yield "broadcast_to", (tied[:, :1], (2, 3, 4)), {}
        yield "sliding_window", (tied, 47), {}
        yield "topk", (tied, 50), {"largest": False}
        yield "topk", (tied, 23), {"mask": values((3, 50), "bool")}
        yield "concat", ([tied, unit(3, 2, dtype="float16"), tied[:, :0]],), {"axis": 1}
        yield "sum", (tied[:, :0],), {"axis": 1}
        yield "arange", (2,), {"dtype": dtype}
        yield "full", ((2, 3), 1, dtype), {}
        if dtype in FLOATS:
            for op in ("sum", "cumulative_sum"):
                yield op, (np.full(200_001, 0.1, dtype),), {}
            yield "layer_norm", (unit(3, 70, dtype=dtype) + 1000, unit(70, dtype=dtype), unit(1, dtype=dtype)), {}
            yield "rms_norm", (unit(3, 9, dtype=dtype), Weight(unit(9, dtype=dtype))), {}
        if dtype in SCALES:
            yield from range_cases(rows_of_every_scale(37, dtype))
            large = np.finfo(dtype).max / 4
            yield "prod", (np.tile(np.array([large, 1 / large], dtype), 160),), {}
    yield "reshape", (unit(2, 3), (3, 2)), {}
    yield "transpose", (unit(2, 3, 4), (2, 0, 1)), {}
    yield "slice", (unit(9, 2), 0, 7, 1, -2), {}


def range_cases(x):
    for op, scaled in (("mean", x), ("norm", x / 100)):
        yield op, (scaled,), {"axis": 1}
        yield op, (np.tile(scaled.T, 12).copy(),), {"axis": 0}
    for op in ("layer_norm", "rms_norm"):
        yield op, (x[:-1],), {"eps": 0}
        yield op, (np.vstack([x, np.full_like(x[:1], x.max())]),), {}
    yield "layer_norm", (np.full_like(x[:1], x.max() / 64),), {"eps": 1e-300}


def gathering_cases(dtypes):
    for dtype in dtypes:
        x = values((3, 50), dtype, "edge")
        yield "take", (x, np.array([[-50, 49], [0, -1]], np.int32)), {"axis": 1}
        for fill in edge_values(dtype)[-2:]:
            yield "take", (x, np.array([NO_INDEX, -1, 3, NO_INDEX], np.int32)), {"axis": 1, "fill": fill.item()}
        yield "take", (x[:0], np.array([NO_INDEX])), {"fill": 1}
        yield "take_along_axis", (x, indices_for((3, 7), 50)), {}
        yield "take_along_axis", (Weight(x), indices_for((9, 1), 3)), {"axis": 0}
        for combine in COMBINES:  # with repeated indices, whose order shows
            given = factors((9, 50), dtype, seed=next(_seeds))
            yield "scatter", (x, indices_for((9, 1), 3), given), {"axis": 0, "combine": combine}
        yield "scatter", (Weight(x), indices_for((3, 70), 50), values(70, "bool")), {"combine": "add"}
        if "int" in dtype:
            yield "take_along_axis", (unit(1, 4), values((2, 5), dtype, "tied")), {}
        yield "first_nonzero", (values((3, 9), dtype, "tied"), 24), {}
        yield "pad", (x, ((1, 0), (2, 3))), {"constant_values": 1}
    yield "take_along_axis", (unit(0, 4), np.array([[7]])), {}
    yield "scatter", (unit(2, 4), np.zeros((2, 0), np.int64), unit(1)), {}
    yield "pad", (Weight(unit(200, 100)), ((0, 300), (0, 0))), {}


def product_cases(dtypes):
    for dtype in dtypes:
        for m, k, n in [(1, 40, 150), (151, 300, 37), (3, 70, 2), (2, 0, 5)]:
            a, b = (values(shape, dtype, seed=next(_seeds)) for shape in ((m, k), (k, n)))
            yield "matmul", (a, Weight(b)), {}
        yield (
            "matmul",
            (values((2, 1, 9, 7), dtype), values((3, 21, 9), dtype)),
            {"transpose_a": True, "transpose_b": True},
        )
        if dtype in FLOATS:
            q, k, v = (unit(2, length, width, dtype=dtype) for length, width in ((140, 9), (150, 9), (150, 19)))
            yield "attention", (q, k, v), {"causal": True}
            for queries, keys in ((1, 150), (20, 150), (20, 5)):
                yield (
                    "attention",
                    (unit(6, queries, 9, dtype=dtype), k[:, :keys], v[:, :keys]),
                    {"causal": "lower_right"},
                )
            shown, k, v = values((13, 150), "bool"), k.copy(), v.copy()
            shown[4], shown[:, 140], k[:, 140], v[:, 140] = False, False, np.nan, np.inf
            yield "attention", (q[:, :13], k, v, shown), {}
            yield "attention", (q[:, :13], Weight(k[0]), Weight(v[0]), np.where(shown, 0.5, -np.inf).astype(dtype)), {}
            yield "attention", (q, k[:, :0], v[:, :0]), {}
    yield "matmul", (np.full((2, 16384), 0.1, "f4"), np.full((16384, 5), 0.1, "f4")), {}
    yield "matmul", (values((7, 300), "int8"), Weight(values((300, 20), "int8"))), {"dtype": "int32"}


def every_case(dtypes):
    return [*elementwise_cases(dtypes), *axis_cases(dtypes), *gathering_cases(dtypes), *product_cases(dtypes)]


def _mapped(x, array, weight):
    if isinstance(x, list | tuple):
        return type(x)(_mapped(item, array, weight) for item in x)
    if isinstance(x, dict):
        return {name: _mapped(item, array, weight) for name, item in x.items()}
    return array(x) if isinstance(x, np.ndarray) else weight(x.array) if isinstance(x, Weight) else x


def check(rt, folder, cases, target, references=REFERENCES, **options):
    calls, expected, inputs = [], [], []
    for op, args, keywords in cases:
        try:
            with np.errstate(all="ignore"):
                wanted = references[op](*_mapped(args, np.asarray, np.asarray), **keywords)
        except RefusedError:
            continue
        calls.append((op, args, keywords))
        _mapped((args, keywords), inputs.append, id)
        label = f"{op}{_mapped(args, lambda x: f'{x.dtype}{list(x.shape)}', np.shape)}"
        expected += [(label, each) for each in (wanted if isinstance(wanted, tuple) else (wanted,))]

    def together(*given):
        remaining = iter(given)
        bound = _mapped(calls, lambda _: next(remaining), lambda x: rt.tensor(x, x.dtype))
        return [function_of(op)(*args, **keywords) for op, args, keywords in bound]

    command = build(rt.compile(together, inputs=declared(inputs)), folder, target, **options)
    results = answers(command, inputs, [(each.dtype, each.values.shape) for _, each in expected])
    faults = [(label, each.fault_in(got)) for (label, each), got in zip(expected, results, strict=True)]
    wrong = [f"{label}: {fault}" for label, fault in faults if fault]
    assert not wrong, "\n".join(wrong)


def test_the_options_that_composites_add_to_primitives(rt, tmp_path):
    pairs = [[values((5, 9), dtype, seed=seed) for seed in (0, 1)] for dtype in ("float32", "int32")]
    cases = [(op, *call) for op, row in EXTENDED.items() for pair in pairs for call in row.calls(*pair)]
    check(rt, tmp_path, cases, "c", {op: row.reference for op, row in EXTENDED.items()}, isa="portable")


def test_no_op_is_left_out():
    assert {op for op, _, _ in every_case(["float32"])} == OPS.keys() - {*CUTTING} | {"repeat"}


@pytest.mark.parametrize(
    ("target", "dtypes", "options"),
    [
        ("c", ["bool", "int8", "float32", "float64"], {"isa": "portable"}),
        ("rust", ["int8", "float32"], {"isa": "portable"}),
        ("elf", ["float32"], {"arch": OTHER}),
        pytest.param("rust", DTYPES, {}, marks=slow),
        pytest.param("elf", DTYPES, {"arch": HOST}, marks=slow),
        pytest.param("elf", DTYPES, {"mode": "runtime"}, marks=slow),
        pytest.param("openmp", ["int32", "float32"], {"flags": ["-O3"]}, marks=slow),
        pytest.param(
            "c",
            DTYPES,
            {"isa": "portable", "flags": ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover"]},
            marks=slow,
        ),
    ],
    ids=str,
)
def test_ops(rt, tmp_path, target, dtypes, options):
    """Every case of these dtypes, and a sample of the others'."""
    others = [dtype for dtype in DTYPES if dtype not in dtypes]
    sample = random.Random(target).sample(every_case(others), 30 * len(dtypes)) if others else []
    check(rt, tmp_path, every_case(dtypes) + sample, target, **options)


def test_sums_that_widen_survive_the_vectorizer(rt, tmp_path):
    cases = [("sum", (values((5, 77), dtype),), {"axis": 1}) for dtype in ("bool", "int8", "uint16")]
    check(rt, tmp_path, cases, "c", flags=["-O3"])


def test_products_on_threads(rt, tmp_path):
    check(rt, tmp_path, product_cases(["float32"]), "openmp", isa="portable")


def test_the_512_bit_tiles_on_a_narrower_unit(rt, tmp_path, monkeypatch):
    monkeypatch.setattr(units, "PORTABLE", replace(units.AVX512, name="portable", arch=None, features=""))
    check(rt, tmp_path, product_cases(["float32"]), "c", isa="portable", flags=["-Wno-psabi"])
