"""The backend under test: it runs a call in every way that it can, and each answer is held to the reference."""

import math
import os
from contextlib import contextmanager
from dataclasses import dataclass, replace
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter import _runtime
from shunter._backends.cpu import device, simd
from shunter._backends.planning import MatmulOperands, round_up
from shunter._detect.cpu import _BYTE_DOTS, Caches, detect_cpu
from shunter._native import Reuse
from tests.conformance.backends import traits_of
from tests.conformance.operands import as_operand
from tests.conformance.reference import REFERENCES, VIEWS, RefusedError

# With these, streaming stores and the paths of many blocks begin at a few thousand elements.
_TINY_CACHES = Caches(l1=1 << 10, l2=8 << 10, l3=16 << 10)


@dataclass(frozen=True)
class Setup:
    name: str
    runtime: shunter.Runtime
    threads: int | None = None  # None leaves every choice to the runtime


def open_setups():
    # It also does without the dot products of bytes, so that both of int8's paths run where there are such.
    features = tuple(name for name in detect_cpu().features if name not in _BYTE_DOTS.values())
    with patch.object(device, "detect_cpu", lambda: replace(detect_cpu(), caches=_TINY_CACHES, features=features)):
        cramped = shunter.Runtime(threads=3, tuning="off")
    # These two also run on GPUs. They keep no kernels on disk, since PoCL compiles again to give one.
    return [
        Setup("as dispatched", shunter.Runtime(tuning="frozen", cache_dir=os.devnull)),
        Setup("1 thread", _poisoning(shunter.Runtime(threads=1, tuning="off", cache_dir=os.devnull)), 1),
        Setup("3 threads and tiny caches", _poisoning(cramped), 3),
        Setup("5 threads", _poisoning(shunter.Runtime(threads=5, tuning="off")), 5),
    ]


def _poisoning(runtime):
    """Or else a recycled block would hand the last variant's right answer to one that wrote nothing."""
    host = runtime._engine.hardware.host
    allocate = host.allocate

    def allocate_poisoned(size, recycle=True):
        buffer = allocate(size, recycle)
        np.frombuffer(buffer, np.uint8).fill(0xFF)
        return buffer

    memory = runtime._engine.memory
    allocate_anywhere = memory.allocate

    def allocate_poisoned_anywhere(place, size, *rest, **options):
        buffer = allocate_anywhere(place, size, *rest, **options)
        if place is not host:
            place.upload(b"\xff" * size, buffer)
        return buffer

    host.allocate, memory.allocate = allocate_poisoned, allocate_poisoned_anywhere
    return runtime


class Subject:
    def __init__(self, name, setups):
        self.name = name
        self.traits = traits_of(name)
        self._setups = setups if self.traits.plans_for_host else setups[:2]
        self.runtime = setups[0].runtime
        self.runtimes = [setup.runtime for setup in self._setups[::2]]
        self.has_every_op = self.traits.has("add", {"float32"}, {"float32"})
        self.variants_run = set()

    def __repr__(self):
        return self.name

    def affordable(self, shapes):
        return _some(shape for shape in shapes if np.prod(shape) <= self.traits.most_elements)

    def affordable_products(self, sizes):
        return _some(size for size in sizes if math.prod(size) <= self.traits.most_multiply_adds)

    def check(self, op, *args, **options):
        """Asserts the reference's answer in every variant, or the reference's error, or the refusal in TRAITS."""
        arrays = _arrays_in([*args, *options.values()])
        before = [array.tobytes() for array in arrays]
        try:
            with np.errstate(all="ignore"):
                expected = REFERENCES[op](*args, **options)
        except RefusedError as refused:
            lacking = () if self._has(op, arrays) else (shunter.BackendUnavailableError,)
            return self._check_error((refused.error, *lacking), op, args, options)
        expected = expected if isinstance(expected, tuple) else (expected,)
        if not self._has(op, arrays, expected):
            return self._check_error(shunter.BackendUnavailableError, op, args, options)
        for way, results in self._answers(op, args, options):
            for result, wanted in zip(results if isinstance(results, tuple) else (results,), expected, strict=True):
                assert op in VIEWS or result.backend == self.name, f"{op} ran on {result.backend}"
                if fault := wanted.fault_in(result.numpy()):
                    operands = ", ".join(f"{x.dtype}{list(x.shape)} by {x.strides}" for x in arrays)
                    raise AssertionError(f"{op} of {operands} on {self.name}, {way}: {fault}")
        assert before == [array.tobytes() for array in arrays], f"{op} changed an operand"

    def check_value(self, value, op, *args, **options):
        """As `check`, for a case whose answer is known."""
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(REFERENCES[op](*args, **options).values, value, rtol=0, atol=5e-6)
        self.check(op, *args, **options)

    def check_group(self, label, function, args, *expected):
        """Asserts that the function is one fused group, and that every variant gives exactly these arrays."""

        def call(*operands):
            pipeline = shunter.default_runtime().compile(function)
            results = pipeline(*operands)
            plan = pipeline.explain(*operands)
            assert not label or f" {label} " in plan
            assert "in 1 kernel," in plan
            return results

        has_matmul = (label or "").startswith("matmul") and self._has("matmul", args[:2], expected[:1])
        if not self.has_every_op and not (self.traits.has_matmul_groups and has_matmul):
            pytest.skip("it has only matmul")
        for way, results in self._answers(call, args, {}):
            for result, wanted in zip(results if isinstance(results, tuple) else (results,), expected, strict=True):
                assert result.backend == self.name
                np.testing.assert_array_equal(result.numpy(), wanted, f"{label} on {self.name}, {way}", strict=True)

    def _has(self, op, operands, results=()):
        return op in VIEWS or self.traits.has(op, *({x.dtype.name for x in each} for each in (operands, results)))

    def _check_error(self, error, op, args, options):
        with pytest.raises(error, match=op):
            self._call(self.runtime, op, args, options)

    @contextmanager
    def using(self, runtime):
        # Ops on plain arrays run on the default runtime.
        _runtime._default, usual = runtime, _runtime._default
        try:
            with runtime.use(self.name):
                yield
        finally:
            _runtime._default = usual

    def _call(self, runtime, op, args, options):
        with self.using(runtime):
            return (op if callable(op) else getattr(shunter, op))(*as_operand(runtime, list(args)), **options)

    def answers(self, function, args):
        """Of a function that is one op, in every way that it can run, each with a name for that way."""
        return self._answers(function, args, {})

    def _answers(self, op, args, options):
        for setup in self._setups:
            if setup.threads and op not in VIEWS:
                yield from self._forced_answers(setup, op, args, options)
                continue
            yield setup.name, self._call(setup.runtime, op, args, options)
            # The second call on tensors may pack the weights, and the third does not come through Python.
            tensors = [setup.runtime.tensor(x, x.dtype.name) if isinstance(x, np.ndarray) else x for x in args]
            for call in range(3 if op == "matmul" else 2):
                yield f"call {call} on tensors", self._call(setup.runtime, op, tensors, options)

    def _forced_answers(self, setup, op, args, options):
        engine = setup.runtime._engine
        (backend,) = engine.dispatcher.select(self.name)
        variants, asked, done = [], [], 0
        engine.most_packed_at_once = 2**40  # a forced variant has none to stand in for it meanwhile

        def only_the_next(call, reuse):
            if variants and call.op is not asked[0]:  # a step of the op's definition
                return type(backend).variants(backend, call, reuse)
            asked.append(call.op)
            variants[:] = variants or self._affordable_variants(call, _every_variant(backend, call, setup.threads))
            return [variants[done]]

        while done < max(1, len(variants)):
            engine.forget()
            backend.variants = only_the_next
            try:
                results = self._call(setup.runtime, op, args, options)
            finally:
                del backend.variants
            self.variants_run.add(variants[done].name)
            yield f"{setup.name}, {variants[done].name}", results
            done += 1

    def _affordable_variants(self, call, variants):
        padded = {variant: _padded_multiply_adds(call, variant) for variant in variants}
        most = max(self.traits.most_padded_multiply_adds, min(padded.values()))
        return [variant for variant in variants if padded[variant] <= most]


def _padded_multiply_adds(call, variant):
    if "tile_m" not in dict(variant.settings):
        return 0
    count, m, n, k = MatmulOperands.of(call.core).sizes
    m, n = (n, m) if variant.method.endswith("-transposed") else (m, n)
    return count * round_up(m, variant["tile_m"]) * round_up(n, variant["tile_n"]) * k


def _every_variant(backend, call, threads):
    """Also those that its estimates rule out here, since on another machine or at another size they would not."""
    with patch.object(simd, "_WORTH_COMPARING", math.inf):
        offered = [variant for reuse in Reuse for variant in type(backend).variants(backend, call, reuse)]
    return list(dict.fromkeys(_with_threads(variant, threads) for variant in offered))


def _with_threads(variant, threads):
    settings = tuple((name, threads if name == "threads" else value) for name, value in variant.settings)
    return replace(variant, settings=settings)


def _arrays_in(arguments):
    flat = [x for argument in arguments for x in (argument if isinstance(argument, list) else [argument])]
    return [x for x in flat if isinstance(x, np.ndarray)]


def _some(cases):
    cases = list(cases)
    assert cases, "the backend's size budget leaves this test no case"
    return cases
