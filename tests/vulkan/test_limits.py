"""Work that passes a device's limits is cut to fit them: lavapipe's real ones, and tiny ones."""

import math
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.drivers import Drivers, Found
from shunter._backends.gpu.device import ALIGNMENT, GpuDevice
from shunter._backends.interface import Card
from shunter._backends.vulkan import backends_for
from tests.backends.faulty import Borrowed
from tests.backends.op_table import check_op
from tests.conformance.operands import LAYOUTS, values
from tests.conformance.reference import REFERENCES
from tests.conformance.subject import Setup, Subject
from tests.conformance.test_gathering import indices_for

LIMITS = {
    "binding range": {"max_binding_bytes": 16384},
    "group count": {"max_workgroup_count": 3},
    "workgroup size": {"max_workgroup": 64},
    "shared memory": {"local_memory_bytes": 5000},
}


class Limited(Borrowed):
    """A real device's driver that claims lower limits, and holds each launch to them."""

    def build(self, spec, cache):
        assert spec.group_size <= self.info.max_workgroup
        assert shared_bytes(spec) <= self.info.local_memory_bytes
        assert "float64" not in spec.source.name or "fp64" in self.info.features
        return self._device.kernel(spec)

    def see_steps(self, steps):
        for step in steps:
            assert step.groups <= self.info.max_workgroup_count
            # A window starts on the alignment before its operand, and ends on 16 bytes.
            assert max(x.high - x.low for x in step.places) + ALIGNMENT + 16 <= self.info.max_binding_bytes
        return steps


def shared_bytes(spec):
    """As the kernels declare it."""
    sizes = {"TILE_M": 0, "TILE_N": 0, "TILE_K": 0} | dict(spec.constants)
    item, tiles = spec.source.computed_in.itemsize, sizes["TILE_M"] + sizes["TILE_N"]
    return {
        "sort": 32 * spec.group_size,
        "select": 3 * (item + 4) * spec.group_size,
        "matvec": sizes.get("THREAD_N", 1) * spec.group_size * item,
        "quantized_matvec": 4 * spec.group_size * item,
        "matmul": sizes["TILE_K"] * (tiles + 2) * item,
        "sgemm": 2 * sizes["TILE_K"] * tiles * item,
    }.get(spec.source.kernel, spec.group_size * item)


def subject_on(device, limits):
    small, drivers = GpuDevice(device.id, Limited(device, **limits), Card(1 << 30)), Drivers()
    small.backends = backends_for(small)
    drivers.found = {"vulkan": Found((small,))}
    with shunter.Runtime(tuning="off") as runtime, patch.object(runtime._engine.hardware, "drivers", drivers):
        subject = Subject(f"{device.id}/tiled", [Setup("every variant", runtime, 1)])
        subject.traits = replace(subject.traits, most_padded_multiply_adds=math.inf)
        yield subject


@pytest.fixture(scope="module", params=LIMITS)
def limited(request, device):
    yield from subject_on(device, LIMITS[request.param])


@pytest.fixture(scope="module")
def whole(device):
    yield from subject_on(device, {})


@pytest.fixture(scope="module")
def without_float64(device):
    yield from subject_on(device, {"features": ()})


def test_elementwise(limited):
    limited.check("add", values((70, 130)), values((130, 70), seed=1).T)
    limited.check("where", values(9001, "bool"), values(9001), values(1))
    limited.check("pow", values(9001, "int32"), values(9001, "int32", "tied"))
    limited.check("astype", values(20_001)[::-1], dtype="float16")


@pytest.mark.parametrize("op", ["sum", "mean", "max", "argmin", "softmax", "log_softmax", "cumulative_sum"])
def test_along_an_axis(limited, op):
    for shape, axis in [((20_001,), 0), ((70, 130), 0), ((70, 130), 1)]:
        limited.check(op, values(shape), axis=axis)


def test_topk(limited):
    limited.check("topk", values((3, 5000), kind="tied"), k=7)
    limited.check("topk", values((2, 9001), "float64"), k=100)
    limited.check("topk", values((130, 70)), k=40, axis=0, largest=False, mask=values((130, 70), "bool"))


def test_movement(limited):
    limited.check("take", values((300, 33)), np.arange(-300, 300, 7))
    limited.check("take", values((300, 33)), np.array([5, 300]))
    limited.check("concat", [values((70, 130)), values((70, 3), seed=1)], axis=1)
    limited.check("arange", 9001)
    limited.check("full", (9001,), 1.5, "float32")


def test_gathers_and_scatters(limited):
    for shape, own, axis in (((9001,), (1500,), 0), ((300, 33), (70, 1), 0), ((70, 130), (70, 9), 1)):
        x, indices = values(shape), indices_for(own, shape[axis])
        limited.check("take_along_axis", x, indices, axis=axis)
        given = values(np.take_along_axis(x, indices, axis).shape, seed=1)
        for combine in ("set", "add"):
            limited.check("scatter", x, indices, given, axis=axis, combine=combine)


def test_matmul(limited):
    limited.check("matmul", values((70, 90)), values((90, 130), seed=1))
    limited.check("matmul", values((2, 600)), values((70, 600), seed=1), transpose_b=True)
    limited.check("matmul", values((5, 20, 60)), values((60, 20), seed=1))


@pytest.mark.parametrize("layout", ["dense", "fortran", "padded", "stepped", "reversed"])
def test_float32_tiles_with_aligned_and_unaligned_operands(whole, layout):
    a, b = values((132, 276)), values((276, 136), seed=1)
    whole.check("matmul", LAYOUTS[layout](a), LAYOUTS[layout](b))
    assert sum(name.startswith("sgemm") for name in whole.variants_run) >= 2


def test_ones_squared_over_several_of_the_largest_tiles(whole):
    whole.check_value(200, "matmul", np.ones((200, 200), np.float32), np.ones((200, 200), np.float32))


def test_the_longest_promised_sum_in_the_float32_tiles(whole):
    a, b = np.linspace(0.1, 1.9, 9, dtype=np.float32)[:, None], np.linspace(1, 1.7, 9, dtype=np.float32)
    whole.variants_run.clear()
    with patch.object(whole, "traits", replace(whole.traits, most_padded_multiply_adds=2**26)):
        whole.check("matmul", np.broadcast_to(a, (9, 16_384)), np.broadcast_to(b, (16_384, 9)))
    assert any(name.startswith("sgemm") for name in whole.variants_run)


def test_without_float64_the_rest_runs_and_no_kernel_needs_it(without_float64):
    for op in REFERENCES:
        for dtype in ("int32", "float32", "float64"):
            check_op(without_float64.runtime, without_float64.name, op, dtype, has_float64=False)


def test_an_operand_over_the_binding_limit(rt, device):
    rows = device.info.max_binding_bytes // 8192 + 3
    array = np.zeros((rows, 1024), np.int64)
    array[:, ::97] = np.arange(rows)[:, None]
    x, picked = rt.tensor(array, copy=False), np.array([0, rows // 2, rows - 1])
    np.testing.assert_array_equal(shunter.take(x, picked).numpy(), array[picked])
    np.testing.assert_array_equal((x[:, ::97] + 1).numpy(), array[:, ::97] + 1)
    np.testing.assert_array_equal(shunter.sum(x, axis=1).numpy(), array.sum(axis=1))


def test_a_reduction_past_the_loop_limit(rt):
    length = 256 * 65_536 + 5  # too many for one group's loops
    assert shunter.sum(rt.tensor(np.ones(length, np.int8))).item() == length


@pytest.fixture(scope="module")
def one_unit(device):
    """Few threads fill it, so that each takes a long chain."""
    yield from subject_on(device, {"compute_units": 1})


@pytest.mark.parametrize("op", ["sum", "mean"])
def test_terms_that_a_plain_running_sum_would_drop(one_unit, op):
    x = np.full((16_384, 128), 1.4e-8, np.float32)
    x[:32] = 0.25
    one_unit.check(op, x, axis=0)


def test_picking_past_the_loop_limit(rt):
    array = np.zeros(256 * 65_536 + 5, np.int8)
    array[[-2, 9_000_001, 77]] = 3, 2, 1
    x = rt.tensor(array)
    assert shunter.argmax(x).item() == array.size - 2
    assert shunter.topk(x, 5)[1].numpy().tolist() == [array.size - 2, 9_000_001, 77, 0, 1]


def test_more_values_for_one_place_than_the_loop_limit(whole):
    whole.check("scatter", values(2), np.ones(70_001, np.int8), values(70_001), combine="add")


@pytest.mark.parametrize("limited", ["workgroup size"], indirect=True)  # large tiles would take minutes
def test_a_k_past_the_loop_limit(limited):
    limited.check("matmul", values((1, 70_001)), values((70_001, 2), seed=1))
