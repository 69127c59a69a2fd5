"""Each op of the standard in a compiled function whose sizes are named, and NumPy's functions there."""

import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from tests.conformance.composite_table import COMPOSITES, CUTTING, EXTENDED, SCALAR_COMPOSITES, Composite, function_of
from tests.conformance.operands import values
from tests.pipelines.plans import whole

SCALAR = {op: Composite(row, lambda x, y, n=row.arity: [(x, y)[:n]]) for op, row in SCALAR_COMPOSITES.items()}
TABLE = COMPOSITES | EXTENDED | SCALAR


def taken_apart(args):
    """Their arrays, and a function that puts others in those places."""
    arrays = [x for each in args for x in (each if isinstance(each, list) else [each]) if isinstance(x, np.ndarray)]

    def filled(tensors):
        rest = iter(tensors)
        fill = lambda x: list(map(fill, x)) if isinstance(x, list) else next(rest) if isinstance(x, np.ndarray) else x  # noqa: E731
        return list(map(fill, args))

    return arrays, filled


@pytest.mark.parametrize("op", TABLE)
def test_one_trace_serves_every_size_and_so_does_its_json(rt, op):
    dtype = "int32" if op == "bitwise_invert" else "float32"
    pairs = ([values(shape, dtype, seed=seed) for seed in (0, 1)] for shape in [(5, 7), (9, 40), (1, 1)])
    for calls in zip(*(TABLE[op].calls(*pair) for pair in pairs), strict=True):
        (args, keywords), (arrays, filled) = calls[0], taken_apart(calls[0][0])
        inputs = {f"x{at}": {"dtype": x.dtype, "shape": [-1] * x.ndim} for at, x in enumerate(arrays)}
        compiled = rt.compile(lambda *tensors: function_of(op)(*filled(tensors), **keywords), inputs)  # noqa: B023
        loaded = rt.load_pipeline(compiled.to_json())
        for given in calls[:1] if op == "diff" and keywords else calls:
            arrays = taken_apart(given[0])[0]
            with warnings.catch_warnings(action="ignore"):
                expected = TABLE[op].reference(*filled(arrays), **keywords)
            expected, results = (x if isinstance(x, tuple) else (x,) for x in (expected, compiled(*arrays)))
            for result, wanted in zip([*results, *loaded(*arrays).values()], expected * 2, strict=True):
                assert not wanted.fault_in(result.numpy()), args


def test_named_sizes_as_options(rt):
    def function(xp, x):
        rows, columns = x.shape
        grid = xp.meshgrid(xp.arange(1, 2 * rows, 2), xp.arange(columns, 0, -1), indexing="ij")
        made = xp.eye(rows, columns, 1) + xp.linspace(0, rows, columns) + xp.full_like(x, rows) + grid[0] * grid[1]
        made += (
            xp.broadcast_arrays(x[:, :1], x)[0] + xp.roll(xp.triu(x, rows - 2), rows, 1) + xp.asarray([rows, 1]).sum()
        )
        return xp.tile(xp.repeat(made, rows, 0), (1, columns))

    compiled = rt.compile(lambda x: function(shunter, x), {"x": {"shape": ["rows", "columns"]}})
    assert '"item"' not in compiled.to_json()
    for x in (whole(3, 4), whole(1, 1), whole(5, 2), whole(0, 3)):
        assert_allclose(compiled(x).numpy(), function(np, x), rtol=1e-6)


def test_a_result_that_is_its_operand_does_not_follow_a_later_write(rt):
    def function(x):
        results = [shunter.positive(x), shunter.einsum("ij->ji", x), shunter.tile(x, 1), shunter.diff(x, 0)]
        x += 1
        return [result * 2 for result in results]

    for ours, expected in zip(rt.compile(function)(rt.ones((2, 2))), function(rt.ones((2, 2))), strict=True):
        assert ours.tolist() == expected.tolist() == [[2, 2], [2, 2]]


def test_what_asarray_makes_in_a_trace_is_new_at_each_call(rt):
    @rt.compile
    def function(x):
        total = shunter.asarray([1.0, 2.0])
        total[0] += x[0]
        return total

    assert [function(rt.ones(2)).tolist() for _ in range(2)] == [[2, 2]] * 2


@pytest.mark.parametrize("op", CUTTING)
def test_export_refuses_a_size_that_depends_on_values_by_name(rt, op, tmp_path):
    compiled = rt.compile(
        lambda x: function_of(op)(*[x] * (1 + (op == "repeat"))), {"x": {"dtype": "int64", "shape": [3]}}
    )
    with pytest.raises(shunter.ArgumentError, match=f"^export: step 0 .*{op}.* depend on values"):
        compiled.export(tmp_path / "model.c", target="c")


def test_such_an_op_is_one_step_of_a_json_pipeline(rt):
    steps = [
        {"op": "unique_counts", "x": "x", "out": ["values", "counts"]},
        {"op": "repeat", "x": "values", "repeats": "counts", "out": "sorted"},
    ]
    graph = {"version": 2, "inputs": {"x": {"shape": ["n"]}}, "steps": steps, "outputs": ["sorted"]}
    assert rt.load_pipeline(graph)([3, 1, 3])["sorted"].tolist() == [1, 3, 3]
    with pytest.raises(shunter.ShapeError, match=r"^step 2 \(tril"):
        rt.load_pipeline(graph | {"steps": [*steps, {"op": "tril", "x": "x", "out": "y"}]})


NUMPY = """
    np.exp(x); np.arctan2(x, 2); np.maximum(x, [0.1, 0, 5]); np.rint(i); np.fabs(i); np.divmod(x, 2)[1]; np.invert(i)
    np.add.reduce(x); np.maximum.reduce(x, 1); np.add.accumulate(x); np.vecdot(x, x); np.isfinite(x); np.square(i)
    np.sum(x, 0); np.mean(x, axis=1, keepdims=True); np.prod(i); np.any(x, 0); np.all(i); np.argmax(x); np.amin(x)
    np.var(x, 0, ddof=1); np.std(i, keepdims=True); np.cumsum(x); np.cumprod(i, 1); np.cumulative_sum(x, axis=0)
    np.take(x, [4, 0]); np.take(x, [1], 1); np.take_along_axis(x, i % 2, 0); np.repeat(x, 2); np.repeat(x, [1, 2], 0)
    np.sort(x); np.sort(x, None); np.argsort(x, 0); np.searchsorted([0.1, 2.5], x); np.isin(i, [2, 7]); np.clip(x, 0, 1)
    np.where(x > 0, x, 0); np.where(i, 0.1, 2); np.where(i)[1]; np.nonzero(x)[0]; np.flatnonzero(i); np.count_nonzero(x)
    np.unique(i); np.unique(np.log(x)); np.unique(i, return_counts=True)[1]; np.unique_all(i).indices
    np.bincount(np.abs(i[0])); np.concatenate([x, i], 1); np.stack([x, x]); np.vstack([x[0], x]); np.hstack([x, x])
    np.reshape(x, -1); np.transpose(x); np.moveaxis(x, 0, 1); np.swapaxes(x, 0, 1); np.flip(x, 1); np.ravel(x)
    np.expand_dims(x, 0); np.squeeze(x[:1]); np.broadcast_to(x, (2, 2, 3)); np.broadcast_arrays(x, x[0])[1]; np.copy(x)
    np.roll(x, 1); np.tile(x, 2); np.pad(x, 1, "edge"); np.pad(x, 1, constant_values=2); np.tril(x); np.triu(x, 1)
    np.diff(x, prepend=0); np.round(x / 3, 2); np.real(x); np.imag(x); np.unstack(x)[1]; np.meshgrid(x[0], i[1])[0]
    np.zeros_like(i); np.ones_like(x, float); np.full_like(x, 2); np.linspace(x[0, 0], 9, 4); np.matrix_transpose(x)
    np.dot(x, x.T); np.outer(x, i); np.einsum("ij,kj", x, x); np.tensordot(x, x); np.cross(x, i); np.trace(x[None].T)
    np.diagonal(x[None].T); np.linalg.norm(x); np.linalg.norm(x, 1); np.linalg.norm(x, axis=1, keepdims=True)
    np.linalg.vector_norm(x, ord=3); np.linalg.matrix_power(x @ x.T, 2); np.linalg.trace(x); np.exp(w) * x[0]
    np.concatenate([w, w]); np.sum(u); np.maximum(u, 3); x * np.ndim(x) * np.shape(x)[1]
"""


@pytest.mark.parametrize("text", [text.strip() for line in NUMPY.strip().splitlines() for text in line.split(";")])
def test_numpys_function_in_a_trace_gives_what_it_does_eagerly(rt, text):
    arrays = (
        np.array([[3, -1, 0], [2.5, 7, -5]], np.float32),
        np.array([[2, 0, 2], [-1, 7, 3]]),
        np.array([200, 1], "u1"),
    )
    function = eval(f"lambda x, i, u: {text}", {"np": np, "w": rt.tensor([0.5, 1, 2])})
    for arguments in (arrays, (*map(rt.tensor, arrays[:2]), arrays[2])):
        with np.errstate(all="ignore"):
            expected = np.asarray(function(*arguments))
        assert_allclose(rt.compile(function)(*arguments).numpy(), expected, rtol=1e-5, strict=True)


def test_a_trace_names_the_numpy_function_that_it_lacks(rt):
    for function, message in [
        (np.median, "np.median would read a tensor"),
        (np.multiply.accumulate, "np.multiply.accumulate would read"),
        (lambda x: np.exp(x, where=True), "np.exp runs as an op .* 'where'"),
    ]:
        with pytest.raises(shunter.ArgumentError, match=message):
            rt.compile(lambda x, function=function: function(x))(rt.ones(3))


def test_outside_a_trace_numpy_gives_arrays_although_tensors_have_its_methods(rt):
    array = whole(2, 3)
    calls = [(name, ()) for name in "all any argsort cumsum cumprod prod real imag round squeeze std var".split()]  # noqa: SIM905
    for name, args in [*calls, ("clip", (0, 1)), ("take", ([1],)), ("repeat", (2,)), ("swapaxes", (0, 1))]:
        result = getattr(np, name)(rt.tensor(array), *args)
        assert isinstance(result, np.ndarray | np.generic), name
        assert_array_equal(result, getattr(np, name)(array, *args), strict=True)
    assert all(isinstance(each(rt.tensor(array)), shunter.Tensor) for each in (np.sum, np.max, np.transpose))


def test_to_device_copies_in_a_trace_too(rt):
    def function(x):
        moved = x.to_device("cpu")
        moved += 1
        return shunter.asarray([x.shape[0], moved[0].astype("int32")]), x + 0

    for run in (function, rt.compile(function, {"x": {"shape": ["n"]}})):
        listed, x = run(rt.ones(3))
        assert (listed.tolist(), listed.dtype, x.tolist()) == ([3, 2], "int32", [1, 1, 1])
