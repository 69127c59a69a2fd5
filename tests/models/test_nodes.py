"""ONNX's own tests of single nodes, and of the functions that define some."""

import re
import warnings
import zlib
from functools import cache

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import shunter
from shunter.interop import onnx as backend
from tests.drivers import missing

PLAIN_TYPES = {*range(1, 8), *range(9, 14), TensorProto.BFLOAT16}
# What the error must say.
REFUSED = {
    "lacks: BitCast": "bitcast",
    "lacks: Col2Im": "col2im",
    "lacks: DeformConv": ".*deform_conv",
    "lacks: DequantizePacked": "dequantize_?packed",
    "lacks: Det": "det_",
    "lacks: ImageDecoder": "image_decoder",
    "lacks: MelWeightMatrix": "melweightmatrix",
    "lacks: Optional": "optional_",
    "lacks: RoiAlign": "roialign",
    "lacks: TfIdfVectorizer": "tfidf",
    "training mode": "training_dropout|batchnorm_.*training_mode",
    "Scan is read from opset 9": "scan_sum",
}
# These pass with this absolute tolerance. docs/reference/onnx.md gives the reasons.
ROUNDED_OTHERWISE = {
    "logsoftmax_small_log_probability_float16.*expanded": 2**-10,
    "logsoftmax_small_log_probability_float32|sce_small_loss_float32": 2**-22,
    "logsoftmax_small_log_probability_float64|sce_small_loss_float64": 2**-52,
    "attention_4d_causal_fp16_expanded": 2**-11,
    "dft_inverse": 2**-22,
}
RANDOM = "bernoulli"
# The case counts places beyond the padding, which PyTorch and ONNX Runtime do not, nor the standard's text.
AS_ONNX_RUNTIME = "averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@cache
def cases():
    from onnx.backend.test.case.node import collect_testcases

    def is_plain(graph):
        types = {x.type.tensor_type.elem_type for x in (*graph.input, *graph.output)}
        return types <= PLAIN_TYPES and all(node.domain in ("", "ai.onnx") for node in graph.node)

    with warnings.catch_warnings(action="ignore"):
        return [case for case in collect_testcases(None) if is_plain(case.model.graph)]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, TensorProto) else np.asarray(x)


def matching(patterns, name):
    return (pattern for pattern in patterns if re.match(f"test_({pattern})", name))


def compare(case, got, wanted):
    """Gives whether it is within the case's own tolerance."""
    assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
    if any(matching([RANDOM], case.name)):
        assert set(got.flat) <= {0, 1}
        return False
    if wanted.dtype.kind in "biu":
        np.testing.assert_array_equal(got, wanted)
        return True
    rtol = 2**-6 if wanted.dtype.name == "bfloat16" else case.rtol  # as ONNX's own runner has it
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    atol = max([case.atol, *(ROUNDED_OTHERWISE[pattern] for pattern in matching(ROUNDED_OTHERWISE, case.name))])
    np.testing.assert_allclose(got, wanted, rtol, atol)
    return np.allclose(got, wanted, rtol, case.atol, equal_nan=True)


def passes(case, runtime):
    """Whether it passes as it stands. Any other outcome has to be one of those above."""
    for message, pattern in REFUSED.items():
        if any(matching([pattern], case.name)):
            with pytest.raises(shunter.FormatError, match=message):
                backend.prepare(case.model, runtime=runtime)
            return False
    model, is_exact = backend.prepare(case.model, runtime=runtime), True
    for inputs, outputs in case.data_sets:
        inputs = list(map(as_array, inputs))
        if any(matching([AS_ONNX_RUNTIME], case.name)):
            from tests.models.making import peers_answers

            outputs, is_exact = peers_answers(case.model, {"x": inputs[0]}).values(), False
        for got, wanted in zip(model.run(inputs), outputs, strict=True):
            is_exact &= compare(case, got, as_array(wanted))
    return is_exact


def passed_of(chosen, runtime):
    passed, failures = 0, []
    for case in chosen:
        try:
            passed += passes(case, runtime)
        except (AssertionError, shunter.ShunterError, pytest.fail.Exception) as error:
            failures.append(f"{case.name}: {' '.join(str(error).split()):.300}")
    assert not failures, "\n".join(failures)
    return passed


def test_every_case_on_the_cpu(rt):
    passed = passed_of(cases(), rt)
    print(f"{passed} of {len(cases())} pass")
    assert passed >= 0.94 * len(cases())


@pytest.mark.parametrize("one_in", [40, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_a_sample_on_a_driver(api, one_in):
    with shunter.Runtime(tuning="frozen") as runtime:
        if f"{api}:0/tiled" not in runtime.backends():
            missing(api, "a device")
        chosen = [case for case in cases() if zlib.crc32(f"{api} {case.name}".encode()) % one_in == 0]
        with runtime.use(api):
            assert passed_of(chosen, runtime) >= 0.8 * len(chosen)


def test_the_backend_interface():
    (case,) = (case for case in cases() if case.name == "test_add")
    ((inputs, (wanted,)),) = case.data_sets
    assert backend.supports_device("CPU")
    assert not backend.supports_device("CUDA:7")
    np.testing.assert_array_equal(backend.run_model(case.model, inputs, "CPU")[0], wanted)
    np.testing.assert_array_equal(backend.prepare(case.model).run(dict(zip("xy", inputs, strict=True)))["sum"], wanted)
