"""Large weights are packed on another thread, which neither stalls a call nor takes its memory."""

import threading

import numpy as np
import pytest

import shunter
from shunter._memory import Memory


@pytest.fixture
def slow_packing(monkeypatch):
    """The packer holds its form until the second event is set."""
    begun, may_end = threading.Event(), threading.Event()

    def packed(self, tensor, packing, real=Memory.packed):
        form = real(self, tensor, packing)
        begun.set()
        assert may_end.wait(30)
        return form

    monkeypatch.setattr(Memory, "packed", packed)
    yield begun, may_end
    may_end.set()


@pytest.mark.parametrize("compiled", [False, True])
def test_calls_go_on_meanwhile_and_get_its_memory(slow_packing, compiled):
    begun, may_end = slow_packing
    with shunter.Runtime(backend="cpu", tuning="off", memory_limit="16MiB") as rt:
        weights, x = rt.ones((1024, 1280)), rt.ones((32, 1024))
        for _ in range(4):
            np.testing.assert_array_equal((x @ weights).numpy(), 1024)
        assert begun.wait(30)

        def large(x):
            return shunter.broadcast_to(x[0], (2304, 1024)) + 1

        threading.Timer(0.2, may_end.set).start()
        assert (rt.compile(large) if compiled else large)(x).min().item() == 2


def test_float16_weights_are_packed_in_two_bytes():
    with shunter.Runtime(backend="cpu", tuning="off") as rt:
        weights, pool = rt.ones((1024, 1536), "float16"), rt._engine.hardware.host.pool
        for _ in range(3):
            np.testing.assert_array_equal((rt.ones((32, 1024)) @ weights).numpy(), 1024)
        rt.synchronize()
        converts = not {"cpu/avx2", "cpu/neon"}.isdisjoint(rt.backends())
        assert pool.evictable_bytes == weights.nbytes * (1 if converts else 2)
