"""GPU kernels that move runs of elements are right at every alignment, and the checks reach those paths."""

import os
from contextlib import suppress
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import shunter
from shunter._backends.gpu import plan
from tests.backends.faulty import set_aside
from tests.conformance.quantized import matrix_in
from tests.conformance.reference import REFERENCES
from tests.conformance.test_groups import whole
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

FLOATS = "float32", "float16"


@pytest.fixture
def large_builds():
    with patch.object(plan, "_SPECIALIZED_FROM", 1):
        yield


@pytest.fixture
def rt(gpu_runtime, large_builds):
    yield gpu_runtime
    assert not any(device.get("set_aside") for device in gpu_runtime.devices()["devices"])


def on_card(rt, values):
    """So that its views keep their offsets."""
    return rt.tensor(values).to((-rt.ones(1)).backend.partition("/")[0])


# Pairs of views of a 12 x 528 matrix.
VIEWS = [
    np.s_[:, :, :, :],
    np.s_[0, :523, 1, :523],  # a ragged end
    np.s_[0, 1:, 1, :-1],  # one off its alignment
    np.s_[0, 4:, 1, 4:],  # aligned for four, but not for eight
    np.s_[:, :264, 3, 8:272],  # a row for all
    np.s_[:, :261, 3, :261],  # long ragged rows
    np.s_[:, :5, 3, :5],  # short ones
    np.s_[:, :, :, 2:3],  # a column for all
    np.s_[:, :, 2, 2],  # one element for all
    np.s_[:, ::2, ::-1, ::-2],
]


@pytest.mark.parametrize("dtype", [*FLOATS, "int8", "int64"])
def test_an_op_on_views(rt, dtype):
    x, y = whole((12, 528), dtype), whole((12, 528), dtype, 1)
    a, b = on_card(rt, x), on_card(rt, y)
    for view in VIEWS:
        assert_array_equal((a[view[:2]] - b[view[2:]]).numpy(), x[view[:2]] - y[view[2:]], str(view), strict=True)
    assert_array_equal((a * 3).numpy(), x * 3, strict=True)


@pytest.mark.parametrize("dtypes", [("float16", "float16"), ("float16", "int8"), ("float32", "int64")], ids=str)
def test_a_program_on_views(rt, dtypes):
    x, y = whole((12, 528), dtypes[0]), whole((12, 528), dtypes[1], 1)
    a, b = on_card(rt, x), on_card(rt, y)
    pipeline = rt.compile(lambda a, b: shunter.where(b > 0, a, a * 2))
    for view in VIEWS:
        u, v = x[view[:2]], y[view[2:]]
        assert_array_equal(pipeline(a[view[:2]], b[view[2:]]).numpy(), np.where(v > 0, u, u * 2), str(view))


def test_a_program_that_counts(rt):
    x = whole((7, 301))
    result = rt.compile(lambda x: x + shunter.arange(301, dtype="float32"))(x)
    assert_array_equal(result.numpy(), x + np.arange(301))


@pytest.mark.parametrize("dtype", [*FLOATS, "bool"])
def test_a_write_to_a_view_leaves_its_neighbours(rt, dtype):
    x, y = whole((12, 528), dtype), whole((12, 528), dtype, 1)
    b = on_card(rt, y)
    for view in VIEWS:
        a, expected = on_card(rt, x), x.copy()
        a[view[:2]], expected[view[:2]] = b[view[2:]], y[view[2:]]
        assert_array_equal(a.numpy(), expected, str(view))


@pytest.mark.parametrize("dtypes", [("float32", "float16"), ("float16", "float32"), ("int8", "int8")], ids=str)
@pytest.mark.parametrize("rows", [1, 3])
def test_a_few_rows_against_views(rt, dtypes, rows):
    x, w = whole((rows, 304), dtypes[0]), whole((304, 304), dtypes[1], 1)
    a, b, dtype = on_card(rt, x), on_card(rt, w), "int32" if "int8" in dtypes else "float32"
    for a_from, b_from, depth, columns in ((0, 0, 304, 72), (1, 0, 299, 70), (0, 1, 296, 67), (4, 8, 7, 9)):
        u, k, n = x[:, a_from : a_from + depth].astype(dtype), slice(b_from, b_from + depth), slice(b_from, columns)
        row = a[:, a_from : a_from + depth]
        assert_array_equal(shunter.matmul(row, b[k, n], dtype=dtype).numpy(), u @ w[k, n])
        assert_array_equal(shunter.matmul(row, b[n, k].T, dtype=dtype).numpy(), u @ w[n, k].T)


@pytest.mark.parametrize("bits", [16, 8, 4])
def test_a_view_against_a_quantized_matrix(rt, bits):
    x = whole((2, 608))
    with rt.use("cpu"):
        q = shunter.quantize(rt.tensor(whole((21, 603), seed=1)), bits)
    for start in (0, 1):
        result = on_card(rt, x)[:, start : start + 603] @ q.T
        assert_allclose(result.numpy(), x[:, start : start + 603] @ matrix_in(q).T, atol=1e-3, rtol=0)


@pytest.mark.parametrize("dtype", FLOATS)
def test_attention_on_views(rt, dtype):
    arrays = [whole((70, 136), dtype, seed) / 2 for seed in range(3)]
    tensors = [on_card(rt, x) for x in arrays]
    for view in (np.s_[:, :128], np.s_[:, 1:127]):
        expected = REFERENCES["attention"](*(x[view] for x in arrays))
        assert not expected.fault_in(shunter.attention(*(x[view] for x in tensors)).numpy())


_X = whole((8, 40))
CALLS = {
    "map": lambda x: x + x,
    "chain": lambda x: shunter.relu(x * 2 + 1),
    "matvec along k": lambda x: x[:2] @ x.T,
    "matvec across k": lambda x: x[:2, :8] @ x,
    "quantized_matvec": lambda x: x[:2] @ _QUANTIZED.T,
    "attention": lambda x: shunter.attention(x, x, x),
}
_QUANTIZED = shunter.quantize(_X, 8)
VECTOR_LOAD = "run[4 * run_n + 1] = run_four.y;", "run[4 * run_n + 1] = run_four.x;"
SCALAR_LOAD = "VECTOR2(LOAD_NARROW(buffer, dtype, i), 0)", "VECTOR2(0, 0)"
FAULTS = [
    *((name, *fault) for name in CALLS for fault in (VECTOR_LOAD, SCALAR_LOAD)),
    *((name, "VECTOR4(run[4 * run_n], ", "VECTOR4(0, ") for name in ("map", "chain")),
    *((name, "spot = advanced(spot, spot_step, SIZES);", ";") for name in ("map", "chain")),
    *((name, "offsets[item - 1] + apart * strides.w;", "offsets[0];") for name in ("map", "chain")),
    *((f"matvec {way} k", "k = end_of_runs + LANE;", "k = end;") for way in ("along", "across")),
]


@pytest.mark.parametrize(("name", "right", "wrong"), FAULTS)
def test_a_fault_on_one_path_is_caught(large_builds, name, right, wrong):
    machine, kernel = Machine(), name.split()[0]
    opened, compiler = shim.open_shim(machine), machine.modules["compiler"]

    def render_wrongly(dialect, source, constants, render=compiler.render):
        text = render(dialect, source, constants)
        return text.replace(right, wrong) if source.kernel == kernel else text

    with (
        patch.object(compiler, "render", render_wrongly),
        shim.runtime_on(opened, backend="cuda:0/tiled", tuning="off", cache_dir=os.devnull) as rt,
        suppress(shunter.BackendUnavailableError),
    ):
        rt.compile(CALLS[name])(_X)
    assert any(x.startswith(kernel) and "wrong answer" in reason for x, reason in set_aside(rt).items())
