"""The factorizations, which are held to what defines them."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shunter
from shunter import linalg
from shunter._ops.composites.linalg import FACTORIZATIONS


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int32"])
def test_factorizations_of_a_stack(dtype):
    a = np.random.default_rng(0).integers(-2, 3, (2, 4, 4))
    a = a @ a.mT + 9 * np.eye(4)
    x, eye = shunter.asarray(a.astype(dtype)), np.broadcast_to(np.eye(4), a.shape)
    (q, r), (u, s, vh), lower, (w, v) = linalg.qr(x), linalg.svd(x), linalg.cholesky(x), linalg.eigh(x)
    for ours, expected in [
        (q @ r, a),
        (u * s[:, None] @ vh, a),
        (lower @ linalg.cholesky(x, upper=True), a),
        (v * w[:, None] @ v.mT, a),
        (linalg.inv(x) @ x, eye),
        (linalg.pinv(x, rtol=1e-6) @ x, eye),
        (linalg.matrix_power(x, -2) @ x @ x, eye),
        (linalg.solve(x, x), eye),
        (linalg.svdvals(x)[:, ::-1], w),
        (shunter.sort(linalg.eigvals(x)), linalg.eigvalsh(x)),
        (linalg.slogdet(x).logabsdet, np.log(np.linalg.det(a))),
        (linalg.det(x[:, :2, :2]), np.linalg.det(a[:, :2, :2])),
        (linalg.matrix_norm(x, ord=2), s[:, 0]),
        (linalg.matrix_norm(x, ord="nuc", keepdims=True), np.trace(a, 0, 1, 2)[:, None, None]),
    ]:
        assert ours.dtype == ("float64" if dtype == "int32" else dtype)
        assert_allclose(ours.numpy(), expected, atol={"float16": 0.2, "float32": 1e-4}.get(dtype, 1e-11))
    assert linalg.matrix_rank(x).tolist() == [4, 4]


def test_errors_are_ours():
    with pytest.raises(np.linalg.LinAlgError, match=r"^inv: singular matrix") as caught:
        linalg.inv(shunter.zeros((2, 2)))
    assert isinstance(caught.value, shunter.ShunterError)
    with pytest.raises(shunter.ShapeError, match=r"^det: x is 2x3, and must be a square matrix"):
        linalg.det(shunter.ones((2, 3)))
    with pytest.raises(shunter.ShapeError, match=r"^solve: 2x2 and a vector of 3"):
        linalg.solve(shunter.eye(2), shunter.ones(3))
    with pytest.raises(shunter.DTypeError, match=r"^eig: the result is complex"):
        linalg.eig([[0, 1], [-1, 0]])


@pytest.mark.parametrize("name", FACTORIZATIONS)
def test_a_trace_and_a_pipeline_refuse_a_factorization_by_name(rt, name):
    for module in (linalg, np.linalg):
        with pytest.raises(shunter.ArgumentError, match=f"{name} needs a factorization"):
            rt.compile(lambda x, module=module: getattr(module, name)(*[x] * (1 + (name == "solve"))))(rt.ones((2, 2)))
    with pytest.raises(shunter.ArgumentError, match=f"{name} needs a factorization"):
        rt.load_pipeline({"version": 2, "steps": [{"op": name, "x": [[1.0]], "out": "y"}], "outputs": ["y"]})


def test_a_trace_refuses_the_norms_and_powers_that_need_one(rt):
    for function in (lambda x: linalg.matrix_norm(x, ord=2), lambda x: linalg.matrix_power(x, -1)):
        with pytest.raises(shunter.ArgumentError, match=r"matrix_(norm|power): .* needs a factorization"):
            rt.compile(function)(rt.ones((2, 2)))
