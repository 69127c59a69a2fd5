"""The three streams wait for each other exactly where they must, and the shim shows it when they do not."""

import numpy as np
import pytest

import shunter
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

SIZE = 1000


def read_of_a_result(rt):
    return (rt.ones(SIZE) + 1).numpy() == 2


def kernel_after_an_upload(rt):
    result = rt.full(SIZE, 3.0) * 2
    rt._engine.hardware.others[0].finish()  # A download would wait for the upload itself.
    return result.numpy() == 6


def upload_into_a_block_that_a_kernel_still_reads(rt):
    results = [-rt.full(SIZE, float(value)).to("cuda:0") for value in range(4)]
    return np.array([result.numpy() == -value for value, result in enumerate(results)])


@pytest.mark.parametrize(
    ("scenario", "lane", "copies_hurry"),
    [
        (read_of_a_result, lambda driver: driver._downloads.lane, False),
        (kernel_after_an_upload, lambda driver: driver._compute, False),
        (upload_into_a_block_that_a_kernel_still_reads, lambda driver: driver._uploads.lane, True),
    ],
)
@pytest.mark.parametrize("waits", [True, False])
def test_each_wait_is_there_and_is_needed(scenario, lane, copies_hurry, waits):
    machine = Machine(copies_hurry=copies_hurry)
    opened = shim.open_shim(machine)
    (device,) = opened.found["cuda"].devices
    device.start()
    if not waits:
        machine.streams_that_never_wait.add(lane(device.driver).handle)
    with shim.runtime_on(opened, backend="cuda:0/tiled") as rt:
        assert scenario(rt).all() == waits


def test_copies_of_other_buffers_do_not_wait_for_kernels():
    machine = Machine(copies_hurry=True)
    opened = shim.open_shim(machine)
    (device,) = opened.found["cuda"].devices
    with shim.runtime_on(opened, backend="cuda:0/tiled") as rt:
        block, back = device.allocate(5), bytearray(5)
        x = rt.ones(SIZE)
        queued = x + 1
        device.upload(b"hello", block).wait()
        device.download(block, back).wait()
        assert (back, machine.kernels_run) == (b"hello", [])
        assert (queued.numpy() == 2).all()


@pytest.mark.parametrize("copies_hurry", [False, True])
def test_copies_longer_than_the_staging_ring_arrive_whole(copies_hurry):
    machine = Machine(copies_hurry=copies_hurry)
    (device,) = shim.open_shim(machine).found["cuda"].devices
    chunk, generator = machine.modules["staging"].CHUNK_BYTES, np.random.default_rng(0)
    sent = [generator.bytes(size) for size in (1, chunk, chunk + 1, 11 * chunk + 7)]
    blocks = [device.allocate(len(data)) for data in sent]
    for data, block in zip(sent, blocks, strict=True):
        source = bytearray(data)
        device.upload(source, block)
        source[:] = bytes(len(source))
    for data, block in zip(sent, blocks, strict=True):
        device.download(block, back := bytearray(len(data))).wait()
        assert back == data


def test_the_callers_context_and_stream_are_left_as_they_were():
    machine = Machine()
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0/cublas") as rt:
        assert machine.thread.context == 0
        machine.cupy_cuda.runtime.setDevice(0)
        theirs = machine.cupy_cuda.Stream(non_blocking=True).use()
        machine.thread.context = 77
        assert (rt.ones((9, 9)) @ rt.ones((9, 9))).numpy()[0, 0] == 9
        assert (machine.thread.context, machine.thread.stream) == (77, theirs)


def test_the_profile_has_the_events_times():
    with shim.runtime_on(shim.open_shim(Machine()), backend="cuda:0/tiled") as rt:
        rt.ones(SIZE) + 1
        rt.synchronize()
        (row,) = rt.profile()["ops"]
    assert (row["backend"], row["seconds"]) == ("cuda:0/tiled", pytest.approx(1e-6, rel=0.05))


def test_a_card_that_others_have_filled_is_a_limit_and_not_a_failure():
    machine = Machine()
    with shim.runtime_on(shim.open_shim(machine), backend="cuda:0/tiled") as rt:
        x = rt.ones(SIZE)
        rt._engine.hardware.others[0].trim()
        machine.free_bytes = 0
        with pytest.raises(shunter.LimitError):
            x + 1
        machine.free_bytes = 1 << 30
        assert ((x + 1).numpy() == 2).all()


def test_a_fault_sets_the_card_aside_and_the_cpu_goes_on():
    machine = Machine()
    with shim.runtime_on(shim.open_shim(machine)) as rt:
        x = rt.ones(SIZE)
        with rt.use("cuda:0"):
            lost = x + 1
        machine.fault = "an illegal address"
        with pytest.raises(shunter.BackendUnavailableError, match="an illegal address"):
            lost.numpy()
        assert rt.devices()["devices"][1]["state"] == "failed"
        assert (x + 1).backend.startswith("cpu/")
