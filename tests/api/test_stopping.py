"""Long kernels end soon after they are told to, and leave the runtime and its tensors whole."""

import contextvars
import signal
import threading
import time

import numpy as np
import pytest

import shunter
from shunter._errors import StoppedError
from shunter._native import STOP_TOKEN, StopToken


def repeated(rt, *shape, dtype="float32"):
    return rt.tensor(np.broadcast_to(np.ones(shape[-1] if len(shape) > 1 else 1, dtype), shape), copy=False)


# Each would take many seconds.
WORK = {
    "attention": lambda rt: shunter.attention(*[repeated(rt, 200_000, 64)] * 3),
    "dot": lambda rt: repeated(rt, 2**35)[None] @ repeated(rt, 2**35)[:, None],
    "tall matmul": lambda rt: repeated(rt, 50_000, 200_000) @ repeated(rt, 200_000, 256),
    "sum": lambda rt: rt.compile(lambda x: shunter.pow(shunter.arange(2 * 10**9), x).sum())(rt.full((), 2**62)),
    "argmax": lambda rt: repeated(rt, 2**38).argmax(),
    "scatter": lambda rt: shunter.scatter(rt.zeros(2), repeated(rt, 2**36, dtype="int64"), 1.0, combine="add"),
    "search": lambda rt: rt.compile(lambda q, t: shunter.topk(q @ t.T, 3))(rt.ones((8, 64)), repeated(rt, 2**31, 64)),
    "blas": lambda rt: with_blas(rt, np.ones((12_000, 6000), "f4"), np.ones((6000, 6000), "f4")),
}


def with_blas(rt, a, b):
    with rt.use("cpu/blas"):
        return rt.tensor(a, copy=False) @ b


@pytest.fixture
def rt():
    with shunter.Runtime(backend="cpu", tuning="off") as runtime:
        yield runtime


def seconds_to_stop(work, error, tell):
    told = []
    timer = threading.Timer(0.4, lambda: (told.append(time.monotonic()), tell()))
    timer.start()
    with pytest.raises(error):
        work()
    timer.join()
    return time.monotonic() - told[0]


@pytest.mark.parametrize("name", WORK)
def test_ctrl_c(rt, name, request):
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts without it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))
    main = threading.get_ident()
    seconds = seconds_to_stop(
        lambda: WORK[name](rt), KeyboardInterrupt, lambda: signal.pthread_kill(main, signal.SIGINT)
    )
    assert seconds < 3  # on a crowded machine too
    assert (rt.ones((300, 300)) @ rt.ones((300, 300))).sum().item() == 300**3


@pytest.mark.parametrize("name", ["attention", "sum", "blas"])
def test_a_token_stops_only_its_own_work(rt, name):
    token, context = StopToken(), contextvars.copy_context()
    context.run(STOP_TOKEN.set, token)
    assert seconds_to_stop(lambda: context.run(WORK[name], rt), StoppedError, token.set) < 3
    assert (rt.ones((300, 300)) @ rt.ones((300, 300))).sum().item() == 300**3


def test_out_is_untouched_by_a_stopped_op(rt):
    token, context, out = StopToken(), contextvars.copy_context(), rt.zeros((200_000, 64))
    context.run(STOP_TOKEN.set, token)
    q = repeated(rt, 200_000, 64)
    seconds_to_stop(lambda: context.run(shunter.attention, q, q, q, out=out), StoppedError, token.set)
    assert not out.numpy().any()


def test_a_signal_handler_that_does_not_raise_may_compute(rt, request):
    seen, x = [], rt.ones((400, 400))
    usual = signal.signal(signal.SIGUSR1, lambda *_: seen.append((x @ x).sum().item()))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, usual))
    timer = threading.Timer(0.05, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1))
    timer.start()
    result = shunter.attention(*[repeated(rt, 20_000, 64)] * 3)
    timer.join()
    assert seen == [400**3]
    np.testing.assert_allclose(result.numpy(), 1, rtol=1e-4)


def test_folding_constants_stays_within_the_memory_limit():
    steps = [{"op": "abs", "x": [1.0] * 8, "out": "c0"}]
    steps += [{"op": "concat", "tensors": [f"c{n}"] * 2, "out": f"c{n + 1}"} for n in range(20)]
    steps += [{"op": "negative", "x": f"c{n}", "out": f"c{n + 1}"} for n in range(20, 70)]
    steps += [{"op": "max", "x": "c70", "out": "y"}]
    with shunter.Runtime(memory_limit="128MiB") as rt:
        pipeline = rt.load_pipeline({"version": 2, "steps": steps, "outputs": ["y"]})
        assert pipeline()["y"].item() == 1
        assert rt._engine.hardware.host.pool.used_bytes < 8 << 20
