"""The examples, run as their users would. They fetch all-MiniLM-L6-v2 from Hugging Face."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import shunter
from benchmarks.models.files import model_file
from benchmarks.models.first_answer import onnxruntime_runner
from examples.local_service import connect
from examples.minilm import MODEL
from tests.drivers import missing


def run(example, *arguments):
    path = Path(__file__).parents[2] / "examples" / example
    done = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def embed(*arguments):
    """Its first line, once its cosines have been found to be those of ONNX Runtime's embeddings."""
    sentences = ["It rains.", "Water is falling from the sky."]
    heading, *lines = run("sentence_embeddings.py", *sentences, *arguments).splitlines()
    peer = onnxruntime_runner(model_file("minilm"), threads=1)
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.padding = None
    means = []
    for ids in (np.array([each.ids]) for each in tokenizer.compile().encode_batch(sentences)):
        (states,) = peer({"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)})
        means.append(states[0].mean(axis=0))
    unit = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose([list(map(float, line.split()[:2])) for line in lines], unit @ unit.T, atol=1e-4)
    return heading


@pytest.mark.parametrize("form", [[], ["--from-python"]])
def test_minilm(form):
    assert "from cpu/" in embed("--backend", "cpu", *form)


def test_minilm_in_a_service():
    with connect(None) as client:
        assert (url := str(client.base_url)) in embed("--url", url)


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_minilm_on_a_driver(api):
    with shunter.Runtime() as rt:
        if f"{api}:0/tiled" not in rt.backends():
            missing(api, "a device")
    assert f"from {api}:0/tiled" in embed("--backend", api)


def test_a_pipeline_on_another_programs_opencl_buffer():
    with shunter.Runtime() as rt:
        if "opencl:0/tiled" not in rt.backends():
            missing("opencl", "a device")
    output = run("opencl_buffer.py")
    assert all(words in output for words in ("in place", "device copy", "agrees with float64 NumPy"))
    assert not re.search("to cpu", output)


def test_kmeans_on_the_word_table(tmp_path):
    output = run("kmeans.py", "--output", tmp_path / "clusters.png")
    assert float(re.search(r"gives (\S+)% of the words", output)[1]) >= 99.9
    assert (tmp_path / "clusters.png").read_bytes().startswith(b"\x89PNG")
