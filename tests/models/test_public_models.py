"""Public models agree with ONNX Runtime. All but the first two take gigabytes, and most need `make models`."""

import numpy as np
import pytest

import shunter
from benchmarks.models.checking import agrees, difference
from benchmarks.models.files import model_file
from benchmarks.models.first_answer import onnxruntime_runner
from benchmarks.models.inputs import CASES, inputs_of, sentences
from tests.cuda import shim
from tests.cuda.shim.machine import Machine


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if "minilm" in name else pytest.mark.slow) for name in CASES]
)
def test_at_several_sizes(rt, name):
    path = model_file(name)
    pipeline, peer = rt.load_pipeline(path), onnxruntime_runner(path, threads=1)
    for size in CASES[name][1]:
        inputs = inputs_of(name, size)
        assert agrees(name, inputs, [x.numpy() for x in pipeline(**inputs).values()], peer(inputs)), size


def test_a_sentence_that_is_wholly_masked(rt):
    path, inputs = model_file("minilm"), inputs_of("minilm", "1 x 16")
    inputs["attention_mask"] = np.zeros_like(inputs["attention_mask"])
    pipeline = rt.load_pipeline(path)
    assert " attention " in pipeline.explain(**inputs)
    assert difference([x.numpy() for x in pipeline(**inputs).values()], onnxruntime_runner(path, 1)(inputs)) <= 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["vulkan:0", "opencl:0", "cuda:0/tiled", "cuda:0"])
def test_minilm_on_each_stand_in_for_a_gpu(backend):
    path, is_cuda = model_file("minilm"), backend.startswith("cuda")
    options = {"backend": backend, "tuning": "frozen"}
    with shim.runtime_on(shim.open_shim(Machine()), **options) if is_cuda else shunter.Runtime(**options) as rt:
        pipeline, peer = rt.load_pipeline(path), onnxruntime_runner(path, threads=1)
        for length in (7, 7, 5):  # The last is a new size for the second's plan.
            inputs = sentences(1, length)
            results = pipeline(**inputs).values()
            assert all(x.backend.startswith(backend) for x in results)
            assert agrees("minilm", inputs, [x.numpy() for x in results], peer(inputs))
