"""The examples, run as their users would. They fetch all-MiniLM-L6-v2 from Hugging Face."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import shunter
from tests.drivers import missing


def run(example, *arguments):
    path = Path(__file__).parents[2] / "examples" / example
    done = subprocess.run([sys.executable, path, *arguments], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    return done.stdout


def differences(output):
    return [float(number) for number in re.findall(r"within (\S+) of ONNX Runtime", output)]


def test_minilm_in_python_and_in_the_service():
    output = run("sentence_embeddings.py", "--backend", "cpu")
    assert [difference <= 1e-4 for difference in differences(output)] == [True] * 3


@pytest.mark.parametrize("api", ["vulkan", "opencl"])
def test_minilm_on_a_driver(api):
    with shunter.Runtime() as rt:
        if f"{api}:0/tiled" not in rt.backends():
            missing(api, "a device")
    output = run("sentence_embeddings.py", "It rains.", "--backend", api, "--no-service")
    assert f"on {api}:0/tiled" in output
    assert [difference <= 1e-4 for difference in differences(output)] == [True]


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
