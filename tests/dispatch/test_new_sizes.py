"""Native code plans small calls of new sizes alone, and shows Python a sample of them."""

import numpy as np
import pytest

import shunter
from shunter._execution import engine


@pytest.mark.parametrize("function", [shunter.tanh, shunter.softmax, lambda x: x * x, lambda x: x.sum(0)])
def test_python_sees_a_call_when_enough_kernel_time_has_passed(monkeypatch, function):
    seen = []
    monkeypatch.setattr(engine.Engine, "run", lambda *args, run=engine.Engine.run: seen.append(args) or run(*args))
    for seconds, count in ((1e6, 1), (0, 5)):
        seen.clear()
        monkeypatch.setattr(engine, "_BUSY_SECONDS_BETWEEN_REVIEWS", seconds + 1e-9)
        with shunter.Runtime(backend="cpu", tuning="frozen") as rt:
            for size in range(2, 7):
                function(rt.tensor(np.ones((size, 3), "float32")))
        assert len(seen) == count
