"""examples/generate.py, against transformers. It fetches SmolLM2-135M-Instruct from Hugging Face."""

import json
import os
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import shunter
from examples.generate import MODEL, Model, generate, greedy, top_p
from shunter._execution.plan import NativePlan
from tests.examples.test_examples import run

QUESTION = "Explain how a shunting yard works, with emoji \N{STEAM LOCOMOTIVE}."
FEW = 24


@cache
def transformers_answer(count):
    """The Makefile keeps transformers in a folder of its own."""
    command = [sys.executable, Path(__file__).with_name("transformers_answer.py"), MODEL, QUESTION, str(count)]
    environment = os.environ | {"PYTHONPATH": str(Path(sys.prefix, "exporter"))}
    reference = json.loads(subprocess.check_output(command, env=environment))
    assert len(reference["answer"]) == count
    return reference


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", threads=2) as runtime:
        yield runtime


@pytest.mark.parametrize(
    ("bits", "count"), [(32, FEW), *(pytest.param(bits, 200, marks=pytest.mark.slow) for bits in (32, 16))]
)
def test_its_greedy_tokens_are_those_of_transformers(rt, bits, count):
    reference = transformers_answer(count)
    model = Model(rt, bits, len(reference["prompt"]) + count)
    assert list(generate(model, reference["prompt"], count, greedy)) == reference["answer"]


def test_the_command_streams_the_same_text():
    assert run("generate.py", QUESTION, "--max-tokens", str(FEW)) == transformers_answer(FEW)["text"] + "\n"


def test_one_native_plan_writes_the_cache_in_place_at_every_length(rt):
    model, prompt = Model(rt, 4, 600), np.array(transformers_answer(FEW)["prompt"])
    caches = [layer["cache"] for layer in model.layers]
    addresses = [x.numpy().ctypes.data for x in caches]
    whole, plans = model.step(prompt).numpy(), set()
    linked = model.step._latest()
    for first, last in [(0, 20), *((at, at + 1) for at in range(20, len(prompt)))]:
        logits = model.step(ids := rt.tensor(prompt[first:last]), start=first).numpy()
        plans.add(linked.plans.find([ids, *linked.refs], (first,)))
    assert [type(plan) for plan in plans] == [NativePlan]
    assert [x.numpy().ctypes.data for x in caches] == addresses
    assert logits.argmax() == whole.argmax() == transformers_answer(FEW)["answer"][0]
    # A copy of a cache's view would make it grow with the length. Scratch grows only until each thread has its keys.
    early, late = (plans.copy().pop().forecast([ids, *linked.refs], (start,)).host_bytes for start in (300, 599))
    assert late - early < caches[0].nbytes / 10


def test_top_p_draws_from_the_likeliest_tokens_in_proportion(rt):
    logits, sample = rt.tensor(2 * np.log([0.05, 0.3, 0.15, 0.5]), "float32"), top_p(0.75, temperature=2, seed=0)
    counts = Counter(sample(logits) for _ in range(2000))
    assert counts.keys() == {1, 3}
    assert counts[3] / 2000 == pytest.approx(0.5 / 0.8, abs=0.04)
    assert top_p(1e-9, temperature=1, seed=0)(rt.zeros(9)) == 0
