"""Buffers of other contexts, on a real driver."""

import gc
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from shunter._backends.gpu import plan
from shunter.interop import opencl
from tests.conformance.operands import BY_NAME
from tests.drivers import missing
from tests.pipelines.plans import whole

VALUES = whole(12, 16)
HOST_ACCESS = ["", "HOST_NO_ACCESS", "HOST_READ_ONLY", "HOST_WRITE_ONLY"]


class Program:
    """Somebody else's, with a context of its own."""

    def __init__(self, cl, platform=0):
        self.cl, self.context = cl, cl.Context(cl.get_platforms()[platform].get_devices()[:1])
        self.queue = cl.CommandQueue(self.context)

    def buffer(self, values=VALUES, *names):
        flags = sum(getattr(self.cl.mem_flags, name) for name in names if name)
        flags |= 0 if "USE_HOST_PTR" in names else self.cl.mem_flags.COPY_HOST_PTR
        return self.cl.Buffer(self.context, flags, hostbuf=values.copy())

    def read(self, buffer):
        """Whatever its flags."""
        values, open_one = np.empty(buffer.size // 4, np.float32), self.cl.Buffer(self.context, 0, buffer.size)
        self.cl.enqueue_copy(self.queue, open_one, buffer)
        self.cl.enqueue_copy(self.queue, values, open_one)
        return values


@pytest.fixture
def program(cl):
    return Program(cl)


def routes(rt):
    taken = [row["route"] for row in rt.profile()["transfers"] if "route" in row]
    rt.reset_profile()
    return taken


def settled_count(thing, expected):
    """The driver lets go on its own threads, a moment after work has ended."""
    gc.collect()
    for _ in range(500):
        if thing.reference_count == expected:
            break
        time.sleep(0.01)
    return thing.reference_count


def test_inspect(cl, program):
    parent = program.buffer(whole(1024), "USE_HOST_PTR", "READ_ONLY", "HOST_READ_ONLY")
    part = parent.get_sub_region(1024, 512)
    for mem in (part, part.int_ptr):
        info = opencl.inspect(mem)
        assert (info.size, info.readable, info.writable) == (512, True, False)
        assert (info.context, info.device) == (program.context, program.context.devices[0])
        assert (info.host_pointer, info.flags) == (parent.hostbuf.ctypes.data + 1024, parent.flags)
    info = opencl.inspect(program.buffer(VALUES, "WRITE_ONLY"))
    assert (info.host_pointer, info.readable, info.writable) == (None, False, True)


@pytest.mark.parametrize("host", HOST_ACCESS)
@pytest.mark.parametrize("memory", ["", "USE_HOST_PTR", "ALLOC_HOST_PTR"])
@pytest.mark.parametrize("access", ["READ_WRITE", "READ_ONLY", "WRITE_ONLY"])
def test_every_flag(rt, program, access, memory, host):
    buffer = program.buffer(VALUES, access, memory, host)
    wrapped, copied = opencl.wrap(rt, buffer.int_ptr, (11, 16), "float32", offset=64), rt.zeros((11, 16))
    reading = "staged" if host in ("HOST_NO_ACCESS", "HOST_WRITE_ONLY") else "mapped"
    for selector, route in (("cpu", reading), ("opencl", "device copy" if access == "WRITE_ONLY" else "in place")):
        with rt.use(selector):
            assert_array_equal((-wrapped).numpy(), -VALUES[1:])
        assert routes(rt) == [route]
    opencl.copy_from(copied, buffer, 64)
    assert (copied.tolist(), routes(rt)) == (VALUES[1:].tolist(), [reading])

    expected = VALUES.copy()
    if access == "READ_ONLY":
        for write in (
            lambda: opencl.copy_to(copied, buffer),
            lambda: opencl.copy_from(wrapped, program.buffer()),
            lambda: wrapped.__setitem__(0, 1),
            lambda: shunter.negative(copied, out=wrapped),
        ):
            with pytest.raises(shunter.ArgumentError, match=r"read-only|writable"):
                write()
    else:
        opencl.copy_to(rt.ones(16), buffer, 128)
        assert routes(rt) == ["staged" if host in ("HOST_NO_ACCESS", "HOST_READ_ONLY") else "mapped"]
        wrapped[4, ::2] = expected[5, ::2] = 9
        expected[2] = 1
    assert_array_equal(program.read(buffer), expected.ravel())


@pytest.mark.parametrize("skipped", [1, 2, 3])
def test_vector_loads_from_a_buffer_that_starts_off_their_alignment(rt, program, skipped):
    values = whole(16 * 64 + skipped)
    wrapped = opencl.wrap(rt, program.buffer(values), (16, 64), "float32", offset=4 * skipped)
    x = values[skipped:].reshape(16, 64)
    with rt.use("opencl"), patch.object(plan, "_SPECIALIZED_FROM", 1):
        assert_array_equal((-wrapped).numpy(), -x)
        assert_array_equal(rt.compile(lambda x: x * 2 + 1)(wrapped).numpy(), x * 2 + 1)
        assert_array_equal((wrapped[:1] @ wrapped.T).numpy(), x[:1] @ x.T)


def test_an_outside_write_is_seen_by_ops_and_pipelines_on_every_device(cl, rt, program):
    buffer = program.buffer()
    wrapped, x = opencl.wrap(rt, buffer, VALUES.shape, "float32"), rt.ones((3, 12))
    pipeline = rt.compile(lambda x: x @ wrapped)
    for device in {name.partition("/")[0] for name in rt.backends()}:
        for value in (1, 2, 3):
            cl.enqueue_copy(program.queue, buffer, np.full_like(VALUES, value))
            with rt.use(device):
                results = x @ wrapped, pipeline(x)
            cl.enqueue_copy(program.queue, buffer, VALUES)  # too late for them
            assert [(result.tolist(), result.backend.partition("/")[0]) for result in results] == [
                ([[12 * value] * 16] * 3, device)
            ] * 2


def test_work_in_a_context_stays_there(rt, program):
    source, target = program.buffer(VALUES, "HOST_NO_ACCESS"), program.buffer(VALUES, "HOST_NO_ACCESS")
    wrapped = opencl.wrap(rt, source, VALUES.shape, "float32")
    with rt.use("opencl"):
        result = shunter.negative(-wrapped)
        opencl.copy_to(result[:6], target, 6 * 64)
        shunter.negative(wrapped[6:], out=opencl.wrap(rt, target, (6, 16), "float32"))
    assert {(row["source"], row["target"]) for row in rt.profile()["transfers"]} == {("opencl:0", "opencl:0")}
    assert routes(rt) == ["in place", "device copy"]
    assert_array_equal(program.read(target), np.concatenate([-VALUES[6:], VALUES[:6]]).ravel())


@pytest.mark.parametrize("dtype", BY_NAME)
def test_dtypes_that_arrays_would_lose(cl, rt, program, dtype):
    values = np.iinfo(dtype).max - np.arange(12, dtype=dtype).reshape(3, 4)
    buffer, copied, back = program.buffer(values), rt.zeros((3, 4), dtype), np.empty((4, 3), dtype)
    assert_array_equal(opencl.wrap(rt, buffer, (3, 4), dtype).numpy(), values, strict=True)
    opencl.copy_from(copied, buffer)
    opencl.copy_to(copied.T, buffer)
    cl.enqueue_copy(program.queue, back, buffer)
    assert_array_equal(back, values.T)


def test_copies_within_one_buffer(rt, program):
    buffer = program.buffer(values := np.arange(1024, dtype=np.float32))
    first = opencl.wrap(rt, buffer, 512, "float32")
    opencl.copy_to(first, buffer)
    assert routes(rt) == ["in place"]
    opencl.copy_to(first, buffer.get_sub_region(1024, 3072))  # which overlaps it
    values[256:768] = values[:512].copy()
    assert (program.read(buffer).tolist(), routes(rt)) == (values.tolist(), ["device copy"])


def check_copies_between(rt, one, other):
    """Gives the routes."""
    for host in HOST_ACCESS:
        for other_host in HOST_ACCESS:
            source, target = one.buffer(VALUES, host), other.buffer(0 * VALUES, other_host)
            opencl.copy_from(opencl.wrap(rt, target, (6, 16), "float32"), source)
            opencl.copy_to(opencl.wrap(rt, source, (6, 16), "float32", 384), target, 384)
            assert_array_equal(other.read(target), VALUES.ravel())
    return set(routes(rt))


def test_two_contexts(cl, rt, program, monkeypatch):
    monkeypatch.setattr("shunter._backends.opencl.routes.CHUNK_BYTES", 100)
    other = Program(cl)
    assert check_copies_between(rt, program, other) == {"mapped", "staged"}
    a, b = (opencl.wrap(rt, each.buffer(), VALUES.shape, "float32") for each in (program, other))
    with rt.use("opencl"):
        assert_array_equal((a + b).numpy(), 2 * VALUES)
        opencl.copy_to(result := -rt.tensor(VALUES), buffer := other.buffer())
        assert (other.read(buffer).tolist(), result.location) == ((-VALUES).ravel().tolist(), {"opencl:0"})
        opencl.copy_from(result, program.buffer())
        assert (result.location, result.tolist()) == ({"opencl:0"}, VALUES.tolist())


def test_a_second_platform(cl, tmp_path):
    libraries = list(Path("/usr/lib").glob("**/oclgrind/liboclgrind-rt-icd.so")) or missing("opencl", "Oclgrind")
    for vendor in Path("/etc/OpenCL/vendors").glob("pocl*.icd"):
        (tmp_path / vendor.name).write_text(vendor.read_text())
    (tmp_path / "oclgrind.icd").write_text(str(libraries[0]))
    script = """
import pyopencl as cl, shunter
from shunter._backends.opencl import routes
from tests.interop.test_opencl import *
routes.CHUNK_BYTES = 100
rt, programs = shunter.Runtime(tuning="frozen"), [Program(cl, 0), Program(cl, 1)]
assert programs[0].context.devices[0].platform != programs[1].context.devices[0].platform
print(sorted(check_copies_between(rt, *programs) | check_copies_between(rt, *programs[::-1])))
a, b = (opencl.wrap(rt, each.buffer(), VALUES.shape, "float32") for each in programs)
assert a.location != b.location and (a + b).tolist() == (2 * VALUES).tolist()
"""
    environment, root = os.environ | {"OCL_ICD_VENDORS": str(tmp_path)}, Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "['mapped', 'staged']\n"), done.stderr


def test_svm(cl, rt, program):
    shared = cl.fsvm_empty(program.context, VALUES.shape, np.float32)
    shared[:] = VALUES
    buffer = cl.SVM(shared).as_buffer(program.context)
    assert opencl.inspect(buffer).host_pointer == shared.ctypes.data
    opencl.copy_to(-opencl.wrap(rt, buffer, VALUES.shape, "float32"), buffer)
    assert (shared.tolist(), set(routes(rt))) == ((-VALUES).tolist(), {"svm"})


def test_views_and_odd_offsets(rt, program):
    buffer = program.buffer(0 * VALUES)
    opencl.copy_to(rt.tensor(VALUES[:5]).T, buffer, 3)
    with rt.use("opencl"):
        assert_array_equal((-opencl.wrap(rt, buffer, (16, 5), "float32", 3)).numpy(), -VALUES[:5].T)
    target = rt.zeros((5, 32))
    opencl.copy_from(target[:, ::2].T, buffer, 3)
    assert_array_equal(target.numpy()[:, ::2], VALUES[:5])
    assert opencl.wrap(rt, buffer, (0, 4), "float32", buffer.size).shape == (0, 4)


def test_a_copy_waits_for_events(cl, rt, program):
    buffer, gate, tensor = program.buffer(0 * VALUES), cl.UserEvent(program.context), rt.ones(VALUES.shape)
    written = cl.enqueue_copy(program.queue, buffer, VALUES, wait_for=[gate], is_blocking=False)
    pending = opencl.copy_from(tensor, buffer, wait=False, wait_for=[written])
    assert not pending.done()
    opencl.copy_from(rt.ones(1), program.buffer())  # is not held up
    gate.set_status(cl.command_execution_status.COMPLETE)
    pending.wait()
    assert_array_equal(tensor.numpy(), VALUES)


def test_a_copy_takes_its_place_on_the_callers_queue(cl, rt, program):
    buffer, gate, tensor = program.buffer(), cl.UserEvent(program.context), rt.ones(VALUES.shape)
    cl.enqueue_fill_buffer(program.queue, buffer, np.float32(5), 0, buffer.size, wait_for=[gate])
    pending = opencl.copy_to(tensor[:6], buffer, wait=False, queue=program.queue)
    tensor[:] = 7  # too late for it
    later = cl.enqueue_copy(program.queue, seen := np.empty_like(VALUES), buffer, is_blocking=False)
    gate.set_status(cl.command_execution_status.COMPLETE)
    later.wait()
    assert (seen[:, 0].tolist(), pending.wait()) == ([1] * 6 + [5] * 6, None)


def test_wrong_arguments_change_nothing(cl, rt, program):
    buffer, tensor = program.buffer(), rt.ones(VALUES.shape)
    format = cl.ImageFormat(cl.channel_order.RGBA, cl.channel_type.FLOAT)
    image = cl.create_image(program.context, cl.mem_flags.READ_WRITE, format, shape=(16, 12))
    for mem, offset, error, words in [
        (buffer, 4, shunter.ShapeError, "768 bytes, which at offset 4 do not lie in the buffer's 768"),
        (buffer, -4, shunter.ShapeError, "offset -4"),
        (buffer, 0.5, shunter.ArgumentError, "whole number"),
        (program.buffer(VALUES[1:]), 0, shunter.ShapeError, "buffer's 704"),
        (0, 0, shunter.ArgumentError, "null"),
        (None, 0, shunter.ArgumentError, "null"),
        (17, 0, shunter.ArgumentError, "cannot be the handle"),
        (VALUES, 0, shunter.ArgumentError, "needs a pyopencl buffer"),
        (image, 0, shunter.ArgumentError, "image"),
        (image.int_ptr, 0, shunter.ArgumentError, "image"),
    ]:
        for call in (opencl.copy_from, opencl.copy_to, lambda x, m, at: opencl.wrap(rt, m, x.shape, x.dtype, at)):
            with pytest.raises(error, match=words):
                call(tensor, mem, offset)
    assert (program.read(buffer).tolist(), tensor.numpy().all()) == (VALUES.ravel().tolist(), True)


def test_a_tensor_keeps_its_buffer_alive(rt, program):
    buffer = program.buffer(VALUES, "USE_HOST_PTR")
    wrapped = opencl.wrap(rt, buffer, VALUES.shape, "float32")[2:]
    assert buffer.reference_count == 2
    buffer.release()
    del buffer
    [np.zeros_like(VALUES) for _ in range(9)]
    assert_array_equal(wrapped.numpy(), VALUES[2:])


def test_eight_threads_leave_the_reference_counts_as_they_were(cl, program):
    other = Program(cl)
    buffers = [(program.buffer(VALUES, HOST_ACCESS[n % 4]), other.buffer()) for n in range(8)]
    watched = [program.context, other.context, *(buffer for pair in buffers for buffer in pair)]
    before = [thing.reference_count for thing in watched]

    def work(number):
        source, target = buffers[number]
        for step in range(25):
            opencl.copy_to(rt.tensor(VALUES + step), source, wait=False).wait()
            wrapped = opencl.wrap(rt, source, VALUES.shape, "float32")
            with rt.use(("cpu", "opencl")[step % 2]):
                opencl.copy_to(-wrapped, target)
            opencl.copy_from(result := rt.zeros(VALUES.shape), target)
            assert_array_equal(result.numpy(), -VALUES - step)

    with shunter.Runtime(tuning="frozen") as rt, ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    for source, target in buffers:  # PoCL's buffers keep their last event, and so its queue
        assert_array_equal(other.read(target), -program.read(source))
    assert [settled_count(thing, count) for thing, count in zip(watched, before, strict=True)] == before


def test_ten_thousand_wraps_and_many_contexts_leak_nothing(cl, rt, program):
    buffer = program.buffer()

    def rounds(count):
        for _ in range(count):
            opencl.wrap(rt, buffer, 4, "float32")
        gc.collect()
        return sys.getallocatedblocks()

    first, before = rounds(100), program.context.reference_count
    assert rounds(10_000) - first < 1000
    assert (buffer.reference_count, program.context.reference_count) == (1, before)
    for _ in range(10):
        opencl.wrap(rt, Program(cl).buffer(), 4, "float32")
    gc.collect()
    assert program.context.reference_count < before


def test_eight_threads_read_one_buffer(rt, program):
    wrapped = opencl.wrap(rt, program.buffer(), VALUES.shape, "float32")
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: float(wrapped.sum()), range(1000))) == {VALUES.sum()}


@pytest.mark.parametrize("by_columns", [False, True])
def test_threads_that_write_different_elements_lose_none(rt, program, by_columns):
    buffer = program.buffer(np.zeros_like(VALUES))
    places = [(slice(None), n) for n in range(16)] if by_columns else list(np.ndindex(VALUES.shape))

    def write(place):
        opencl.wrap(rt, buffer, VALUES.shape, "float32")[place] = VALUES[place]

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, places))
    assert_array_equal(program.read(buffer), VALUES.ravel())


@pytest.mark.parametrize("host", HOST_ACCESS)
def test_a_write_moves_only_the_span_that_it_changes(rt, program, host):
    buffer, expected = program.buffer(VALUES, host), VALUES.copy()
    wrapped = opencl.wrap(rt, buffer, VALUES.shape, "float32")
    wrapped[3, 5:2:-1] = expected[3, 5:2:-1] = [70, 80, 90]
    wrapped[4:4] = 1
    assert [row["bytes"] for row in rt.profile()["transfers"]] == [12, 12]
    assert_array_equal(program.read(buffer), expected.ravel())


def test_wrap_names_itself_for_a_wrong_shape_or_byte_order(rt, program):
    with pytest.raises(shunter.ShapeError, match=r"^wrap: shape"):
        opencl.wrap(rt, program.buffer(), (-1,), "float32")
    with pytest.raises(shunter.DTypeError, match="byte order"):
        opencl.wrap(rt, program.buffer(), 4, ">f4")


def test_copies_on_one_queue_hand_their_values_on(cl, rt, program):
    tensor, target, gate = rt.zeros(VALUES.shape), program.buffer(0 * VALUES), cl.UserEvent(program.context)
    filling = opencl.copy_from(tensor, program.buffer(), wait=False, wait_for=[gate], queue=program.queue)
    sending = opencl.copy_to(tensor, target, wait=False, queue=program.queue)
    gate.set_status(cl.command_execution_status.COMPLETE)
    filling.wait()
    sending.wait()
    assert_array_equal(program.read(target), VALUES.ravel())


def test_a_forked_child_is_refused_and_the_exit_waits_for_a_copy(cl):
    script = """
import atexit, os, signal, threading
atexit.register(lambda: print(pending.done()))
import pyopencl as cl, shunter
from shunter.interop import opencl
rt, context = shunter.Runtime(tuning="frozen"), cl.Context(cl.get_platforms()[0].get_devices()[:1])
buffer = cl.Buffer(context, 0, 16)
wrapped = opencl.wrap(rt, buffer, 4, "float32")
if os.fork() == 0:
    signal.alarm(20)
    for use in (lambda: wrapped + 1, lambda: wrapped.__setitem__(0, 1), lambda: opencl.copy_to(rt.ones(4), buffer)):
        try:
            use()
        except shunter.BackendUnavailableError as error:
            print("forked" in str(error), flush=True)
    os._exit(0)
os.wait()
gate = cl.UserEvent(context)
pending = opencl.copy_to(rt.ones(4), buffer, wait=False, wait_for=[gate])
opener = threading.Timer(0.2, gate.set_status, [cl.command_execution_status.COMPLETE])
opener.daemon = True
opener.start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, ["True"] * 4), done.stderr
