"""Wrapping and copying OpenCL buffers, against a hand-written read and then write."""

import importlib.util
import timeit
import tracemalloc
from collections.abc import Callable
from typing import Any

import numpy as np

import shunter
from benchmarks.report import table
from shunter._table import duration_text, size_text
from shunter.interop import opencl

_COPIED_BYTES = 256 << 20
_ROUNDS = 7


def _fastest(calls: list[Callable[[], object]], number: int) -> list[float]:
    rounds = [[timeit.timeit(call, number=number) / number for call in calls] for _ in range(_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


def _copy_row(cl: Any, rt: shunter.Runtime, queues: list[Any], name: str, flags: int) -> list[str]:
    values = np.random.default_rng(0).random(_COPIED_BYTES // 4, np.float32)
    source, target = (cl.Buffer(q.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=values) for q in queues)
    # The hand-written copy gets buffers that the host may touch, and an array that is already paged in.
    plain = [cl.Buffer(q.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=values) for q in queues]
    between, wrapped = np.ones_like(values), opencl.wrap(rt, source, values.shape, "float32")

    def by_hand() -> None:
        cl.enqueue_copy(queues[0], between, plain[0])
        cl.enqueue_copy(queues[1], plain[1], between)

    def by_hand_through_a_buffer() -> None:
        cl.enqueue_copy(queues[0], plain[0], source)
        by_hand()
        cl.enqueue_copy(queues[1], target, plain[1]).wait()

    cl.enqueue_fill_buffer(queues[1], target, np.float32(0), 0, _COPIED_BYTES).wait()
    rt.reset_profile()
    tracemalloc.start()
    opencl.copy_to(wrapped, target)
    staging = tracemalloc.get_traced_memory()[1] + rt._engine.hardware.host.pool.used_bytes
    tracemalloc.stop()
    (row,) = rt.profile()["transfers"]
    assert np.array_equal(opencl.wrap(rt, target, values.shape, "float32").numpy(), values)
    ours, theirs = _fastest(
        [lambda: opencl.copy_to(wrapped, target), by_hand_through_a_buffer if flags else by_hand], 1
    )
    measured = f"{duration_text(ours)}, **{theirs / ours:.2f}** times as fast as by hand"
    return [
        f"Copy {size_text(_COPIED_BYTES)} across contexts, {name}",
        f"{measured}; {row['route']}, {size_text(staging)} on the host",
    ]


def interop_table() -> str:
    with shunter.Runtime() as rt:
        if not importlib.util.find_spec("pyopencl") or "opencl:0/tiled" not in rt.backends():
            return "There is no OpenCL device to measure."
        import pyopencl as cl

        device = cl.get_platforms()[0].get_devices()[0]
        queues = [cl.CommandQueue(cl.Context([device])) for _ in range(2)]
        buffers = [cl.Buffer(queues[0].context, cl.mem_flags.READ_WRITE, size) for size in (1 << 10, 1 << 30)]
        wraps = _fastest([lambda x=x: opencl.wrap(rt, x, x.size // 4, "float32") for x in buffers], 1000)
        rows = [[f"Wrap {size_text(x.size)}", duration_text(each)] for x, each in zip(buffers, wraps, strict=True)]
        rows.append(_copy_row(cl, rt, queues, "plain buffers", 0))
        rows.append(_copy_row(cl, rt, queues, "both barred to the host", cl.mem_flags.HOST_NO_ACCESS))
    return table([f"On {device.platform.name}", "Measured"], rows)
