"""benchmarks/gpu.py at tiny sizes: stand-ins for the card, NumPy for CuPy, and PyTorch on the CPU."""

import inspect
import os
import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

import shunter
from benchmarks import gpu, gpu_cases, gpu_contenders, gpu_race
from benchmarks.gpu_race import Result
from tests.cuda import shim
from tests.cuda.shim.machine import Machine as CudaMachine
from tests.simulated import Machine

LISTS = ("OPS", "MODELS", "PLACEMENTS")


def tiny(case):
    most = 2 if case.op == "model" else 12
    return replace(case, shapes=tuple(tuple(min(size, most) for size in shape) for shape in case.shapes))


class NumpyAsCupy:
    """Notes each call, so that it can be held to the real CuPy."""

    __version__ = "0"

    def __init__(self):
        self.calls = []
        stream, pool = SimpleNamespace(synchronize=lambda: None), SimpleNamespace(free_all_blocks=lambda: None)
        self.cuda, self.get_default_memory_pool = SimpleNamespace(get_current_stream=lambda: stream), lambda: pool
        self.asnumpy = self.noting("asnumpy", np.array)
        self.special = SimpleNamespace(softmax=self.noting("softmax", scipy.special.softmax))

    def noting(self, name, function):
        return lambda *args, **keywords: self.calls.append((name, args, keywords)) or function(*args, **keywords)

    def __getattr__(self, name):
        return self.noting(name, getattr(np, name))


@pytest.fixture
def cupy():
    return NumpyAsCupy()


@pytest.fixture
def benchmark(monkeypatch, capsys, cupy):
    """Runs the program on a runtime, and gives its exit status and its output."""
    pytest.importorskip("torch")
    for name in LISTS:
        monkeypatch.setattr(gpu_cases, name, [tiny(case) for case in getattr(gpu_cases, name)])
    monkeypatch.setattr(gpu_cases, "MODELS", gpu_cases.MODELS[:1])
    for name in ("COPY", "KERNEL"):
        monkeypatch.setattr(gpu_cases, name, tiny(getattr(gpu_cases, name)))
    monkeypatch.setattr(gpu_race, "_TURN_SECONDS", 1e-6)
    monkeypatch.setattr(gpu_contenders, "_SETTLING_SECONDS", 1e-4)
    monkeypatch.setattr(gpu.Torch.__init__, "__defaults__", ("cpu",))

    def run(runtime, *flags):
        with monkeypatch.context() as patch:
            patch.setitem(sys.modules, "cupy", cupy)
            patch.setitem(sys.modules, "cupyx.scipy.special", cupy.special)
            patch.setattr(gpu, "shunter", SimpleNamespace(Runtime=lambda: runtime))
            patch.setattr(sys, "argv", ["", "--rounds=1", *flags])
            return gpu.main(), capsys.readouterr().out

    return run


def simulated(**facts):
    machine = Machine()
    # As for a fault that only large sizes show, which the runtime's own checks miss.
    machine.add(**facts).backends[0].builds = lambda *arguments: []
    return machine.runtime()


def rows_of(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith("| ")]


def test_every_contender_runs_every_case_and_is_right(benchmark):
    status, text = benchmark(simulated())
    assert (status, "Note" in text, "WRONG" in text) == (0, False, False), text
    for case in (case for name in LISTS for case in getattr(gpu_cases, name)):
        row = next(row for row in rows_of(text) if row[0] == case.name and (case.group in row or "host" not in row[1]))
        assert all(row[:7]), row


def test_on_the_shim_each_backend_is_timed(benchmark, monkeypatch):
    monkeypatch.setattr(gpu_cases, "MODELS", [])
    status, text = benchmark(shim.runtime_on(shim.open_shim(CudaMachine())))
    assert (status, "Note" in text, "WRONG" in text) == (0, False, False), text
    speeds = {row[0]: row[-1] for row in rows_of(text) if row[0].startswith("cuda:0/")}
    assert speeds.keys() == {"cuda:0/tiled", "cuda:0/cublas"}
    assert (speeds["cuda:0/tiled"].endswith("MISSED"), speeds["cuda:0/cublas"].endswith("x")) == (True, True)


def test_the_real_cupy_takes_every_call(real_cupy, benchmark, cupy, monkeypatch):
    from cupyx.scipy.special import softmax

    monkeypatch.setattr(gpu_cases, "MODELS", [])
    benchmark(simulated())
    assert {"argpartition", "softmax", "swapaxes", "asnumpy"} <= {name for name, _, _ in cupy.calls}
    for name, args, keywords in cupy.calls:
        inspect.signature(softmax if name == "softmax" else getattr(real_cupy, name)).bind(*args, **keywords)
    assert callable(real_cupy.cuda.get_current_stream)
    assert callable(real_cupy.cuda.Stream.synchronize)
    assert callable(real_cupy.get_default_memory_pool().free_all_blocks)


def test_a_wrong_answer_is_found_in_every_case_and_fails_the_run(benchmark):
    status, text = benchmark(simulated(wrong=lambda call: call.outputs[-1].size > 1))
    found = set(re.findall(r"^WRONG: cuda:0's answer for (.*)$", text, re.MULTILINE))
    # Of a tiny matvec only the first element is checked, which this card leaves right.
    cases = [case for name in LISTS for case in getattr(gpu_cases, name) if case.op != "matvec"]
    assert (status, found) == (1, {"copy", *(case.name for case in cases)})


def test_a_kernel_that_was_set_aside_as_wrong_fails_the_run(benchmark):
    machine = Machine()
    machine.add(wrong=lambda call: call.op.name == "astype")
    status, text = benchmark(machine.runtime(cache_dir=os.devnull), "--seconds=0")
    assert (status, "WRONG: cuda:0 set aside" in text) == (1, True), text


@pytest.mark.parametrize("case", [case for case in gpu_cases.OPS if case.op == "matvec"], ids=lambda case: case.name)
def test_a_matvec_is_held_to_its_own_weights(case):
    case = replace(case, shapes=((1, 64), (200, 64)))
    x, weights = case.inputs()
    others = shunter.quantize(weights, 8 if case.bits == 4 else 4)
    ours = shunter.quantize(weights, case.bits) if case.bits else shunter.asarray(weights)
    assert [case.checker()(case.answer(x @ each.T)) for each in (ours, others)] == [True, False]


def test_a_peer_that_is_missing_inaccurate_or_broken_is_noted_and_is_no_failure(benchmark, cupy, monkeypatch):
    monkeypatch.setattr(gpu_cases, "MODELS", [])
    monkeypatch.setattr(gpu.Torch.__init__, "__defaults__", ("no such device",))
    cupy.special.softmax, cupy.argpartition = (
        lambda x, axis: 0 * np.isfinite(x),
        partial(np.argpartition, no_such_keyword=1),
    )
    status, text = benchmark(simulated())
    assert (status, "WRONG" in text) == (0, False)
    for note in ("PyTorch is not measured", "CuPy's answer for softmax", "CuPy could not run topk"):
        assert f"Note: {note}" in text


def test_without_time_or_a_card_it_says_so_and_passes(benchmark):
    status, text = benchmark(simulated(), "--seconds=0")
    assert (status, text.count("Out of time before")) == (0, 4)
    assert benchmark(Machine().runtime()) == (0, "Nothing is measured, since no card was found. \n")


@pytest.mark.parametrize(("slack", "verdict"), [(0.99, "met"), (1.01, "MISSED")])
def test_each_target_is_held_against_the_best_rival_and_a_miss_is_no_failure(benchmark, monkeypatch, slack, verdict):
    def race(case, ours, peers, rounds):
        if case.op == "copy":
            return Result({"cuda:0": 3 * case.bytes, "CuPy": case.bytes, "PyTorch": 2 * case.bytes})
        auto = case.bytes / 0.8 if case.op in ("add", "softmax") else 1
        best = auto * (1.5 if case.op == "model" else 0.95 if peers else 1 / 1.05)
        rivals = [x.name for x in (peers or ours[1:])]
        return Result({"auto": auto * slack} | {name: best * (len(rivals) - n) for n, name in enumerate(rivals)})

    monkeypatch.setattr(gpu, "race", race)
    status, text = benchmark(simulated())
    with_a_bandwidth_target = 3
    count = sum(len(getattr(gpu_cases, name)) for name in LISTS) + with_a_bandwidth_target
    assert (status, re.findall(r" (met|MISSED) \|", text)) == (0, [verdict] * count)
