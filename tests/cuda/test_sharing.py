"""Memory on the shim's cards that another library owns, or is lent."""

import ctypes
import gc
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from shunter import _native
from tests.backends import faulty  # noqa: F401 - for see_steps
from tests.cuda import shim
from tests.cuda.shim.machine import Machine, Queue, card
from tests.pipelines.plans import whole


class CudaArray:
    """Another library's. Its work waits on its stream, by default the legacy one, for as long as nothing needs it."""

    def __init__(self, machine, values, ordinal=0, view=lambda x: x):
        address = machine.allocate(values.nbytes + 256, ordinal)
        whole_array = machine.allocations[address].bytes[12:][: values.nbytes].view(values.dtype).reshape(values.shape)
        whole_array[...] = values
        self.values, self.ordinal, self.stream = view(whole_array), ordinal, machine.default_streams[ordinal]

    def fill_later(self, value):
        self.stream.waiting.append(lambda: self.values.fill(value))


class ByInterface(CudaArray):
    @property
    def __cuda_array_interface__(self):
        return self.values.__array_interface__ | {"stream": 1}


class OnItsOwnStream(CudaArray):
    def __init__(self, machine, values, ordinal=0, **options):
        super().__init__(machine, values, ordinal, **options)
        self.stream = Queue(ordinal)
        self.__cuda_array_interface__ = self.values.__array_interface__ | {"stream": machine.keep(self.stream)}


class ByDlpack(CudaArray):
    def __dlpack_device__(self):
        return 2, self.ordinal

    def __dlpack__(self, *, stream, max_version=None):
        self.told_of, x = stream, self.values
        strides = [stride // x.itemsize for stride in x.strides]
        exporter = _native.exporter(x.ctypes.data, x.shape, strides, (2, 32), (2, self.ordinal), True, self)
        return exporter.__dlpack__(max_version=max_version)


class OffTheCurrentCard(ByInterface, ByDlpack):
    """As PyTorch's tensors are on any card but the thread's current one."""

    def __dlpack__(self, **_):
        raise BufferError("not the current device")


@pytest.fixture(scope="module")
def machine():
    machine = Machine(cards=[card(), card(uuid=b"the second card!")])
    machine.opened = shim.open_shim(machine)
    return machine


@pytest.fixture
def rt(machine):
    with shim.runtime_on(machine.opened) as runtime:
        yield runtime


def floats_at(address, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(address))


@pytest.mark.parametrize("kind", [ByInterface, OnItsOwnStream, ByDlpack, OffTheCurrentCard])
@pytest.mark.parametrize("selector", ["cuda:1/tiled", "cuda:0/tiled", "cpu"])
def test_a_write_on_another_stream_is_seen_by_the_next_op(machine, rt, kind, selector):
    theirs = kind(machine, whole(6, 5), ordinal=1, view=lambda x: x[::-1, 1:4])
    tensor = rt.from_dlpack(theirs)
    assert tensor.location == {"cuda:1"}
    with rt.use(selector):
        assert_array_equal((-tensor).numpy(), -theirs.values)
        theirs.fill_later(7)
        result = rt.ones(3) + theirs
        theirs.fill_later(0)
        theirs.stream.run_until(theirs.stream.end)  # which comes after the op
    assert_array_equal(result.numpy(), np.full((6, 3), 8))
    from_the_card = [row for row in rt.profile()["transfers"] if "route" in row]
    assert [(row["route"], row["bytes"] > 0) for row in from_the_card] == [
        ("in place", False) if selector == "cuda:1/tiled" else ("staged", True)
    ]


@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_op_is_in_order_with_the_current_stream_and_waits_for_nothing(machine, rt, library, is_compiled):
    theirs, handle = ByDlpack(machine, whole(4)), machine.keep(stream := Queue(0))
    theirs.stream, current = stream, SimpleNamespace(ptr=handle, cuda_stream=handle)
    torch = SimpleNamespace(cuda=SimpleNamespace(is_initialized=lambda: True, current_stream=lambda ordinal: current))
    tensor, alive = rt.from_dlpack(theirs), weakref.ref(theirs)
    negative = rt.compile(shunter.negative) if is_compiled else shunter.negative
    with (
        rt.use("cuda:0/tiled"),
        patch.object(machine.thread, "stream", current) if library == "cupy" else patch.dict(sys.modules, torch=torch),
    ):
        for _ in range(3):
            negative(tensor).numpy()
        machine.kernels_run = []
        theirs.fill_later(7)
        result = negative(tensor)
        theirs.fill_later(0)
    assert (machine.kernels_run, stream.finished < stream.end - 2) == ([], True)
    del theirs, tensor
    assert alive()  # or its library might give the memory to another stream
    stream.run_until(stream.end)
    assert_array_equal(result.numpy(), np.full(4, -7))
    assert not alive()


def test_the_producer_is_told_our_stream_and_kept_alive(machine, rt):
    theirs = ByDlpack(machine, whole(4))
    tensor, alive = rt.from_dlpack(theirs), weakref.ref(theirs)
    assert machine.objects[theirs.told_of].card == 0
    del theirs
    assert_array_equal(tensor.numpy(), whole(4))
    del tensor
    assert alive() is None


def test_writes_reach_the_owner_and_nothing_beside(machine, rt):
    theirs = ByInterface(machine, whole(4, 3))
    tensor, expected = rt.from_dlpack(theirs), whole(4, 3)
    tensor[1, 1] = expected[1, 1] = 9
    with rt.use("cuda:0/tiled"):
        shunter.negative(rt.ones((2, 3)), out=tensor[2:])
    expected[2:] = -1
    theirs.stream.run_until(theirs.stream.end)
    assert_array_equal(theirs.values, expected)
    assert "device copy" in [row.get("route") for row in rt.profile()["transfers"]]


def test_a_result_reaches_the_owner_through_the_host_if_the_kernel_that_copies_is_wrong(machine, tmp_path):
    opened = shim.open_shim(machine)
    driver = opened.found["cuda"].devices[0].driver
    driver.see_steps = lambda steps: [step for step in steps if step.spec.source.name != "map-int32"]
    with shim.runtime_on(opened, backend="cuda:0/tiled", cache_dir=tmp_path) as rt:
        theirs = ByInterface(machine, whole(4, 3))
        shunter.negative(rt.ones((2, 3)), out=rt.from_dlpack(theirs)[2:])
        assert_array_equal(theirs.values, [*whole(4, 3)[:2], [-1] * 3, [-1] * 3])
        assert [entry["kernel"] for entry in rt.devices()["devices"][1]["set_aside"]] == ["map copy (int32)"]


def test_a_result_is_lent_when_it_is_ready_and_outlives_its_tensor(rt):
    with rt.use("cuda:1/tiled"):
        result = -rt.ones((2, 3))
        assert result.__dlpack_device__() == (2, 1)
        address, shape, strides, dtype, device, writable, owner = _native.take_capsule(
            result.__dlpack__(stream=1, max_version=(1, 0))
        )
        assert (shape, strides, dtype, device, writable) == ([2, 3], [3, 1], (2, 32), (2, 1), True)
        assert result.__cuda_array_interface__["data"] == (address, False)
        assert_array_equal(floats_at(address, 6), -1)
        floats_at(address, 6)[:] = 5
        assert_array_equal((-result).numpy(), np.full((2, 3), -5))
        del result
        gc.collect()
        (-rt.ones((2, 3))).numpy()
    assert_array_equal(floats_at(address, 6), 5)
    del owner


def test_an_unsigned_array_is_widened_unless_it_is_taken_as_it_is(machine, rt):
    lender = ByInterface(machine, np.uint16([65535, 1]))
    assert_array_equal(rt.tensor(lender).numpy(), np.int32([65535, 1]), strict=True)
    shared = rt.from_dlpack(lender)
    assert_array_equal(shared.numpy(), np.uint16([65535, 1]), strict=True)
    assert shared.__cuda_array_interface__["typestr"] == "<u2"


def test_which_copy_is_offered(rt):
    tensor = rt.ones(3)
    assert not hasattr(tensor, "__cuda_array_interface__")
    assert [tensor.to(device).__dlpack_device__() for device in ("cuda", "cpu", "cuda")] == [(2, 0), (1, 0), (2, 0)]
    assert_array_equal(np.from_dlpack(tensor, device="cpu"), 1)
    with pytest.raises(BufferError, match="takes a copy"):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)


def test_an_array_that_refuses_both_ways_is_refused_with_its_reason(machine, rt):
    class Guarded(OffTheCurrentCard):
        @property
        def __cuda_array_interface__(self):
            raise RuntimeError("needs its gradient")

    with pytest.raises(shunter.ArgumentError, match="Guarded cannot be shared: not the current device"):
        rt.from_dlpack(Guarded(machine, whole(3)))


def test_an_address_on_no_card_is_refused(rt):
    lender = type("Lender", (), {"__cuda_array_interface__": whole(3).__array_interface__})()
    with pytest.raises(shunter.ArgumentError, match="not in a CUDA card's memory"):
        rt.from_dlpack(lender)
