"""No step within an operator overflows float16 where the result fits."""

import numpy as np
import pytest

from tests.models.making import model_of, peers_answers

X = np.random.default_rng(0).uniform(20_000, 40_000, (2, 2, 4, 4)).astype("float16")


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Mean(x, x, x)",
        "n = Neg(x) y = Sum(x, x, n)",
        "y = ReduceLogSum(x)",
        "y = ReduceLogSumExp(x)",
        "y = ReduceMean(x)",
        "h = Mul(x, small) y = LpPool<kernel_shape = [2, 2]>(h)",
        "h = Mul(x, small) y = GlobalLpPool(h)",
        "y = AveragePool<kernel_shape = [2, 2]>(x)",
        "y = LpNormalization<p = 1>(x)",
        "y = MeanVarianceNormalization(x)",
        "y = InstanceNormalization(x, pair, pair)",
        "m = Flatten(x) y = Gemm<alpha = 1e-7, transB = 1>(m, m)",
        "m = Flatten(x) y = Gemm<alpha = 1e-6, beta = -2.0, transB = 1>(m, m, large)",
        'y = Einsum<equation = "abcd,abcd,e->abcde">(x, x, tiny)',
    ],
)
def test_the_result_is_that_of_float32(rt, nodes):
    constants = {"small": 0.01, "pair": [1, 2], "large": [40_000], "tiny": [2**-20]}

    def model(name, dtype):
        given = {key: np.array(x, "float16").astype(dtype) for key, x in constants.items()}
        return model_of(f"({name}[2, 2, 4, 4] x) => ({name}[] y) {{ {nodes} }}", **given)

    wanted = peers_answers(model("float", "float32"), {"x": X.astype("float32")})["y"].astype("float16")
    assert np.isfinite(wanted).all()
    result = rt.load_pipeline(model("float16", "float16").SerializeToString())(X)["y"].numpy()
    np.testing.assert_allclose(result, wanted, 2e-3, 1e-4, strict=True)
