"""scikit-learn and SciPy on tensors, against the same on arrays. SciPy has to be told before it is imported."""

import os
import sys

os.environ["SCIPY_ARRAY_API"] = "1"

import numpy as np
import sklearn
from scipy import special, stats
from sklearn import preprocessing
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

import shunter


def fitted(model, x, y, *attributes):
    model.fit(x, y)
    methods = [name for name in ("transform", "predict", "predict_proba") if hasattr(model, name)]
    results = [getattr(model, name)(x) for name in methods] + [getattr(model, name) for name in attributes]
    return results + ([model.inverse_transform(results[0])] if hasattr(model, "inverse_transform") else [])


CASES = {
    "PCA": lambda x, y, labels: fitted(PCA(3, svd_solver="full"), x, None, "components_", "explained_variance_"),
    "PCA by covariance": lambda x, y, labels: fitted(PCA(3, svd_solver="covariance_eigh", whiten=True), x, None),
    "randomized PCA": lambda x, y, labels: fitted(
        PCA(3, svd_solver="randomized", power_iteration_normalizer="QR", random_state=0), x, None
    ),
    "Ridge": lambda x, y, labels: fitted(Ridge(solver="svd"), x, y, "coef_"),
    "LinearDiscriminantAnalysis": lambda x, y, labels: fitted(LinearDiscriminantAnalysis(), x, labels, "means_"),
    "StandardScaler": lambda x, y, labels: fitted(preprocessing.StandardScaler(), x, None, "scale_"),
    "MinMaxScaler": lambda x, y, labels: fitted(preprocessing.MinMaxScaler(clip=True), x, None),
    "MaxAbsScaler": lambda x, y, labels: fitted(preprocessing.MaxAbsScaler(), x, None),
    "Normalizer": lambda x, y, labels: fitted(preprocessing.Normalizer(), x, None),
    "softmax": lambda x, y, labels: [special.softmax(x), special.softmax(x, axis=1)],
    "zscore": lambda x, y, labels: [stats.zscore(x), stats.zscore(x, axis=1, ddof=1)],
}


def main(devices):
    generator = np.random.default_rng(0)
    labels = generator.integers(0, 3, 120)
    x = generator.standard_normal((120, 6)) * np.arange(1, 7) + labels[:, None] * generator.standard_normal(6)
    for dtype, tolerance in (("float64", 1e-9), ("float32", 1e-3)):
        arrays = x.astype(dtype), (x @ np.arange(6.0) + labels).astype(dtype), labels
        for name, case in CASES.items():
            expected = case(*arrays)
            for device in devices:
                with sklearn.config_context(array_api_dispatch=True):
                    results = case(*(shunter.asarray(each, device=device, copy=True) for each in arrays))
                for result, wanted in zip(results, expected, strict=True):
                    assert isinstance(result, shunter.Tensor), f"{name} gave {type(result)}"
                    assert result.device == device, name
                    np.testing.assert_allclose(result.numpy(), wanted, tolerance, tolerance, err_msg=name, strict=True)
                print(name, dtype, device)


if __name__ == "__main__":
    main(sys.argv[1:])
