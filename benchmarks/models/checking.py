"""Whether a runtime's answers are ONNX Runtime's."""

import numpy as np

from benchmarks.models.files import model_file
from benchmarks.models.first_answer import onnxruntime_runner

_MOST_DIFFERENCE = 2e-5
_MOST_DIFFERENCE_OF_A_VOICE = 1e-3  # A sample's phase depends on all the layers before it.


def difference(results, wanted) -> float:
    """The largest of the outputs' errors, each as a share of that output's norm."""
    assert [(x.dtype, x.shape) for x in results] == [(x.dtype, x.shape) for x in wanted]
    return max(float(np.linalg.norm(a - b) / np.linalg.norm(b)) for a, b in zip(results, wanted, strict=True))


def agrees(model: str, inputs, results, wanted) -> bool:
    if not model.endswith("-int8"):
        return difference(results, wanted) <= (_MOST_DIFFERENCE_OF_A_VOICE if model == "piper" else _MOST_DIFFERENCE)
    # A last bit can move a quantized value by a whole step, and that moves many more. So ONNX Runtime differs from
    # itself by several percent when its own rewrites are turned off. Both must be as near to the float model.
    exact = onnxruntime_runner(model_file(model.removesuffix("-int8")), threads=1)(inputs)
    error = difference(wanted, exact)
    return difference(results, exact) <= 1.05 * error and difference(results, wanted) <= error
