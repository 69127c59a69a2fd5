"""Each kind of fused group, in every variant, at sizes around its blocks. Small whole numbers keep every sum exact."""

import numpy as np
import pytest

import shunter
from tests.conformance.operands import DTYPES, LAYOUTS, edge_values
from tests.conformance.reference import ELEMENTWISE, REFERENCES


def whole(shape, dtype="float32", seed=0):
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def best(scores, k, **options):
    return tuple(x.values for x in REFERENCES["topk"](scores, k, **options))


PRODUCTS = [(1, 70, 9), (3, 300, 270), (70, 3, 20), (50, 33, 300), (200, 130, 5), (7, 5000, 8)]


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
@pytest.mark.parametrize("order", "CF")
def test_bias_and_activation_in_a_matmul(backend, dtype, order):
    for m, n, k in backend.affordable_products(PRODUCTS):
        a, b, bias = whole((m, k), dtype), whole((k, n), dtype, 1).copy(order), whole(n, dtype, 2)
        expected = np.maximum(a @ b + bias, 0)
        backend.check_group("matmul+add+relu", lambda a, b, bias: shunter.relu(a @ b + bias), (a, b, bias), expected)


@pytest.mark.parametrize("layout", ["dense", "fortran", "reversed", "first axis broadcast"])
def test_an_epilogue_of_several_operands_over_a_batch(backend, layout):
    def function(a, b, residual, scale):
        product = a @ b
        return (
            shunter.where(product > 0, product * scale, residual) + shunter.arange(a.shape[1], dtype="float32")[:, None]
        )

    for b in (whole((6, 40)), whole((3, 6, 40))):
        a, residual, scale = whole((3, 21, 6), seed=1), LAYOUTS[layout](whole((3, 21, 40), seed=2)), whole((3, 1, 1))
        expected = np.where(a @ b > 0, a @ b * scale, residual) + np.arange(21, dtype="f4")[:, None]
        backend.check_group("matmul+greater+multiply+where+add", function, (a, b, residual, scale), expected)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("masked", [False, True])
def test_search(backend, order, masked):
    sizes = [(1, 3000, 8, 10), (5, 2100, 20, 1), (200, 70, 3, 70), (2, 9, 300, 4), (17, 4200, 4, 3)]
    for m, n, k, count in backend.affordable_products(sizes):
        queries, rows = whole((m, k)), whole((n, k), seed=1).copy(order)
        mask = np.random.default_rng(0).random((m, n)) < 0.1 if masked else None

        def function(queries, rows, *mask, count=count):
            return shunter.topk(queries @ rows.T, count, mask=mask[0] if mask else None)

        expected = best(queries @ rows.T, count, mask=mask)
        backend.check_group("matmul+topk", function, (queries, rows, *[mask] * masked), *expected)


def test_search_among_rows_with_a_scale_a_mask_and_non_finite_scores(backend):
    rows, queries, scale = whole((700, 6)), whole((6, 3), seed=1), whole((700, 1), seed=2)
    scale[[5, 400, 699], 0] = np.nan, np.inf, -np.inf
    mask = np.arange(700)[:, None] % 7 != 0
    for largest in (True, False):

        def function(rows, queries, scale, mask, largest=largest):
            return shunter.topk((rows @ queries) * scale, 8, axis=0, largest=largest, mask=mask)

        with np.errstate(invalid="ignore"):
            expected = best((rows @ queries) * scale, 8, axis=0, largest=largest, mask=mask)
        backend.check_group("matmul+multiply+topk", function, (rows, queries, scale, mask), *expected)
    vector = queries[:, 0].astype(np.int32)
    rows = rows.astype(np.int32).reshape(2, 350, 6)
    backend.check_group("matmul+topk", lambda a, b: shunter.topk(a @ b, 4), (rows, vector), *best(rows @ vector, 4))


@pytest.mark.parametrize("axis", [None, 0, 1, 2, (0, 2)])
@pytest.mark.parametrize("op", ["sum", "max"])
def test_elementwise_ops_in_a_reduction(backend, op, axis):
    for shape, order in (((3, 70, 5), "C"), ((9, 4, 300), "F"), ((2, 3, 5000), "C")):
        a, b = whole(shape).copy(order), whole(shape[1:], "int8", 1)

        def function(a, b):
            return getattr(shunter, op)(abs(a * b - 2), axis)

        backend.check_group(f"multiply+subtract+abs+{op}", function, (a, b), getattr(np, op)(abs(a * b - 2), axis))


def test_a_long_count_of_bytes_that_come_from_floats_is_exact(backend):
    """Its sum is odd, and past the integers that float32 holds."""
    x = np.full((14, 70_001), 254, np.float32)
    x[:, ::1000] = 8
    expected = (x + 1).astype("uint8").sum(1)
    backend.check_group("add+astype+sum", lambda x: shunter.sum((x + 1).astype("uint8"), 1), (x,), expected)


@pytest.mark.parametrize("dtype", ["int8", "int64", "float16", "float32"])
def test_a_group_rounds_and_wraps_as_its_ops_do(backend, dtype):
    a = edge_values(dtype)
    a, b = np.repeat(a, a.size), np.tile(a, a.size)
    with np.errstate(all="ignore"):
        expected = -np.maximum(a + b, b) - a
    backend.check_group("add+maximum+negative+subtract", lambda a, b: -shunter.maximum(a + b, b) - a, (a, b), expected)


def test_a_group_is_not_simplified_across_its_ops(backend):
    a = np.float32([1 + 2**-12, 3e19])  # a fused multiply-add would round the squares less
    backend.check_group(
        "multiply+subtract", lambda a, b: a * a - b, (a, np.float32([1, 3e38])), np.float32([2**-11, np.inf])
    )
    for dtype in ("int32", "int64"):
        a = edge_values(dtype)
        backend.check_group("add+greater", lambda a, b: a + b > b, (a, a[::-1]), a + a[::-1] > a[::-1])


def fused_and_op_by_op(backend, function, *arrays):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    with backend.using(backend.runtime):
        tensors = [backend.runtime.tensor(x, x.dtype) for x in arrays]
        return backend.runtime.compile(function)(*tensors).numpy(), function(*tensors).numpy()


def row_by_row(rows, results):
    """One program in which each result is chosen for one row."""
    chosen = results[0]
    for number, result in enumerate(results[1:], 1):
        chosen = shunter.where(rows == number, result, chosen)
    return chosen


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_elementwise_op_in_a_group(backend, dtype):
    names = [name for name in ELEMENTWISE if dtype != "bool" or name not in ("subtract", "negative", "sign")]
    names = [name for name in names if not ("float" in dtype and name.startswith("bitwise"))]
    edges = edge_values(dtype)
    rows, a, b = (
        x.reshape(len(names), -1) for x in np.meshgrid(np.int8(range(len(names))), edges, edges, indexing="ij")
    )

    def function(rows, a, b, exponents):
        operands = {name: (a, exponents if name == "pow" else b)[: ELEMENTWISE[name].arity] for name in names}
        results = [getattr(shunter, name)(*operands[name]) for name in names]
        # Integers keep all their bits.
        return row_by_row(rows, [x if x.dtype == dtype else shunter.astype(x, dtype) for x in results])

    fused, expected = fused_and_op_by_op(
        backend, function, rows, a, b, b if b.dtype.kind == "f" else np.maximum(b, False)
    )
    np.testing.assert_array_equal(fused, expected, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_conversion_in_a_group(backend, dtype):
    with np.errstate(over="ignore"):
        odd = np.array([2**24 + 1, 2**62 + 2**38 + 1, 2049, 300, -129]).astype(dtype)
    rows, x = np.meshgrid(np.int8(range(len(DTYPES))), np.concatenate([edge_values(dtype), odd]), indexing="ij")

    def function(rows, x):
        return row_by_row(rows, [shunter.astype(shunter.astype(x, each), dtype) for each in DTYPES])

    np.testing.assert_array_equal(*fused_and_op_by_op(backend, function, rows, x), strict=True)


def test_a_fault_inside_a_group_is_reported(backend):
    error, words = (
        (shunter.DTypeError, "negative powers")
        if backend.has_every_op
        else (shunter.BackendUnavailableError, "cannot run")
    )
    with backend.using(backend.runtime), pytest.raises(error, match=f"steps 0, 1: .*{words}"):
        backend.runtime.compile(lambda a: 2 ** (a - 1))(np.arange(3)).numpy()
