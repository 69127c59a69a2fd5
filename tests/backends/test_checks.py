"""On each GPU API: a kernel that is wrong is caught before its first answer, and one that is right is not."""

import contextlib
import ctypes
import math
import os
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter._backends.gpu import plan
from tests.backends.faulty import real_device, runtime_over, set_aside
from tests.conformance.test_groups import whole
from tests.cuda import shim
from tests.cuda.shim.fake_cublas import Gemms
from tests.cuda.shim.machine import Machine


@pytest.fixture(scope="module", params=["cuda", "vulkan", "opencl"])
def real(request):
    return real_device(request.param)


@pytest.fixture(scope="module")
def shim_device():
    return real_device("cuda")


def eager(function):
    return lambda rt, x: function(x)


def fused(function):
    return lambda rt, x: rt.compile(function)(x)


# By the kernel that is spoiled. Some are launched only by a later pass.
CALLS = {
    "map": eager(lambda x: x + x),
    "fold": eager(lambda x: x.sum(1)),
    "softmax": eager(shunter.softmax),
    "norm": eager(shunter.layer_norm),
    "take": eager(lambda x: shunter.take(x, [2, 0])),
    "scan": eager(lambda x: shunter.cumulative_sum(x, 1)),
    "scatter": eager(lambda x: shunter.scatter(x, np.array([[2, 0, 2]]), x[:, :3], combine="add")),
    "sort": eager(lambda x: shunter.topk(x, 3)[0]),
    "merge": eager(lambda x: shunter.topk(shunter.concat([x, x]).reshape(-1), 1100)[1]),
    "select": eager(lambda x: shunter.topk(x.reshape(-1), 3)[1]),
    "leaders": eager(lambda x: shunter.topk(shunter.concat([x] * 15).reshape(-1), 3)[1]),
    "pick": eager(lambda x: shunter.topk(x, 3)[1]),
    "arg_fold": eager(lambda x: x.argmax(1)),
    "attention": eager(lambda x: shunter.attention(x[:3], x, x)),
    "attention_finish": eager(lambda x: shunter.attention(x[:3], x, x)),
    "product": eager(lambda x: x @ x.T),
    "quantized_matvec": eager(lambda x: x[:2] @ shunter.quantize(whole((40, 20)), 16).T),
    "chain-fused": fused(lambda x: shunter.relu(x * 2 + 1)),
    "fold-fused": fused(lambda x: (x * x).sum(1)),
    "product-fused": fused(lambda x: shunter.relu(x[:2] @ x.T + 1)),
}


def name_of(spec):
    kernel = spec.source.kernel
    return ("product" if kernel in ("matmul", "matvec", "sgemm") else kernel) + "-fused" * spec.source.fused


def writes_nothing(dispatch):
    return None


def drops_its_last_group(dispatch):
    return dispatch._replace(groups=dispatch.groups - 1) if dispatch.groups > 1 else dispatch


def check_it_is_caught(real, kernel, fault, is_spoiled=lambda spec: True):
    rt, driver = runtime_over(real)
    with rt:
        x = rt.tensor(whole((30, 20)))
        with rt.use("cpu"):
            expected = CALLS[kernel](rt, x).numpy()
        driver.spoil = lambda spec, launch: fault(launch) if name_of(spec) == kernel and is_spoiled(spec) else launch
        for _ in range(2):
            np.testing.assert_allclose(CALLS[kernel](rt, x).numpy(), expected, atol=1e-5)
        assert set_aside(rt)
        assert all("wrong answer" in reason for reason in set_aside(rt).values())
        other = CALLS["fold" if kernel == "map" else "map"](rt, x)
        assert other.backend == f"{real.id}/tiled"


@pytest.mark.parametrize("kernel", ["map", "product", "chain-fused"])
def test_a_kernel_that_writes_nothing_is_caught_on_each_api(real, kernel):
    check_it_is_caught(real, kernel, writes_nothing)


@pytest.mark.parametrize("kernel", CALLS)
def test_each_kind_of_kernel_is_checked(shim_device, kernel):
    check_it_is_caught(shim_device, kernel, writes_nothing)


@pytest.mark.parametrize(
    "kernel",
    [
        *("map", "fold", "arg_fold", "scan", "scatter", "softmax", "norm", "sort", "select", "leaders"),
        *("attention", "product", "fold-fused"),
    ],
)
def test_a_kernel_that_is_right_in_its_first_group_is_caught(shim_device, kernel):
    check_it_is_caught(shim_device, kernel, drops_its_last_group)


@pytest.mark.parametrize("kernel", [name for name in CALLS if name not in ("fold-fused", "product-fused")])
def test_the_build_for_large_calls_is_the_one_that_is_checked(kernel):
    def is_for_large_calls(spec):
        return dict(spec.constants).get("ITEMS") == 4 if spec.source.fused else "KNOWN_DTYPES" in dict(spec.constants)

    with patch.object(plan, "_SPECIALIZED_FROM", 1):
        check_it_is_caught(real_device("vulkan"), kernel, writes_nothing, is_for_large_calls)


def test_a_truly_large_call_does_not_lean_on_a_small_one(shim_device):
    rt, driver = runtime_over(shim_device)
    driver.spoil = lambda spec, launch: None if "KNOWN_DTYPES" in dict(spec.constants) else launch
    small, large = rt.ones(9) + 1, rt.ones(2**20) + 1
    assert (small.backend, large.backend[:3], np.unique(large.numpy()).tolist()) == ("cuda:0/tiled", "cpu", [2])
    assert list(set_aside(rt)) == ["map add (float32, for large calls)"]


def test_zeros_or_the_right_answer_in_a_pooled_buffer_hide_nothing(real):
    rt, driver = runtime_over(real, backend=real.id)
    x = rt.zeros(1061)
    for _ in range(3):
        (x + x).numpy()
    driver.spoil = lambda spec, launch: None
    with pytest.raises(shunter.BackendUnavailableError, match=r"map multiply .* wrote nothing"):
        x * x


def test_a_later_process_launches_only_the_call(tmp_path):
    def launches():
        machine = Machine()
        with shim.runtime_on(shim.open_shim(machine), backend="cuda:0", cache_dir=tmp_path) as rt:
            (rt.ones(5) + 1).numpy()
        return len(machine.kernels_run)

    assert (launches() > 1, launches()) == (True, 1)
    for path in (tmp_path / "kernels-v1-verdicts").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    assert (launches() > 1, launches()) == (True, 1)


@pytest.mark.parametrize(
    ("function", "right", "wrong"),
    [
        (fused(shunter.exp), "return exp(a);", "return exp(a) * K(1.001);"),
        (fused(lambda x: shunter.exp(x * 0)), "return exact_product(a, b);", "return ZERO;"),
        (fused(lambda x: x * 2 == x), "truth(a == b)", "ZERO"),
        (eager(lambda x: x * 2), "? STRIDE(operand, 0)", "? STRIDE(operand, 2)"),
    ],
    ids=["slightly off", "right for the caller's number", "never equal", "wrong for a number"],
)
def test_a_fault_in_the_source_is_caught_although_the_old_source_was_right(function, right, wrong, tmp_path):
    def run(change):
        machine = Machine()
        opened, compiler = shim.open_shim(machine), machine.modules["compiler"]
        with (
            patch.object(compiler, "render", lambda *given, render=compiler.render: change(render(*given))),
            shim.runtime_on(opened, tuning="off", gpu_threshold=1, cache_dir=tmp_path) as rt,
        ):
            return function(rt, rt.tensor(whole(9))).backend[:3]

    assert (run(str), run(lambda text: text.replace(right, wrong))) == ("cud", "cpu")


FLOATS, LARGE = whole((12, 20)), np.arange(20).reshape(4, 5) * 2**35 + 1
LONG = whole(9000)
NEGATED_PRODUCT = "+= from_a * from_b[j];", "-= from_a * from_b[j];"
NO_BOOLS = "words_of(x.wide) : VECTOR2(x.narrow, 0)", "words_of(x.wide) : VECTOR2(0, 0)"
NARROW_STORE = "AT(b3, i64, i) = to_wide(DTYPE(3), x);", "AT(b3, i64, i) = (int)to_wide(DTYPE(3), x);"
SCALED_STORE = "AT(b3, f32, i) = CAST(f32, x);", "AT(b3, f32, i) = CAST(f32, x) * 1.0001f;"
SHORT_SUMS = "+= from_a * from_b[j];", "= (short)(sums[i * THREAD_N + j] + from_a * from_b[j]);"
SUBTLE = {
    "a clamp": (lambda x: shunter.minimum(shunter.maximum(x @ x.T + 1, 0), 6), FLOATS.astype(float), NEGATED_PRODUCT),
    "a threshold": (lambda x: shunter.sigmoid(x + x) > 0.5, FLOATS, NO_BOOLS),
    "topk's upper bits": (lambda x: shunter.topk(x, 2)[0], LARGE, NARROW_STORE),
    "take's upper bits": (lambda x: shunter.take(x, [1]), LARGE, NARROW_STORE),
    "a product's upper bits": (lambda x: shunter.matmul(x, x.T, dtype="int32"), np.ones((12, 20), "i1"), SHORT_SUMS),
    "take's last digits": (lambda x: shunter.take(x, [1]), FLOATS, SCALED_STORE),
    "softmax's last digits": (shunter.softmax, FLOATS, SCALED_STORE),
    "a norm's eps": (shunter.rms_norm, FLOATS, ("sqrt(average + eps)", "sqrt(average)")),
    "softmax's maximum": (shunter.softmax, FLOATS, ("JOIN_LANES(largest, larger)", "largest = ZERO;")),
    "the maxima of softmax's parts": (shunter.softmax, LONG, ("PAIR(n, 1) * exp(PAIR(n, 0) - shift)", "PAIR(n, 1)")),
    "a fold's later parts": (shunter.sum, LONG, ("part < PARTS ? part * CHUNK : 0", "0")),
    "argmax's ties": (shunter.argmax, LONG, ("if (rank < best) {", "if (rank <= best) {")),
    "the rest of topk's blocks": (lambda x: shunter.topk(x, 2)[0], LONG, ("+ BLOCKS - 1) / BLOCKS * KEPT", ") * 0")),
    "attention's last tile": (
        lambda x: shunter.attention(x[:4, :16], x[:, :16], x),
        whole((40, 128)),
        ("i / TILE == tile ?", "i / TILE == min(tile, VALUE_TILES - 2) ?"),
    ),
}


@pytest.mark.parametrize("name", SUBTLE)
def test_a_fault_that_tame_samples_would_hide_is_caught(name):
    function, x, (right, wrong) = SUBTLE[name]
    machine = Machine()
    opened, compiler = shim.open_shim(machine), machine.modules["compiler"]
    with (
        patch.object(compiler, "render", lambda *given, render=compiler.render: render(*given).replace(right, wrong)),
        shim.runtime_on(opened, backend="cuda:0/tiled", tuning="off", cache_dir=os.devnull) as rt,
        contextlib.suppress(shunter.BackendUnavailableError),
    ):
        rt.compile(function)(x)
    assert ["wrong answer" in reason for reason in set_aside(rt).values()][:1] == [True]


def test_a_vendors_library_is_checked_and_our_own_kernel_takes_over():
    opened = shim.open_shim(Machine())
    with (
        shim.runtime_on(opened, backend="cuda:0", cache_dir=os.devnull) as rt,
        patch.object(Gemms, "cublasGemmStridedBatchedEx", lambda *arguments: None),
    ):
        a = rt.ones((130, 130))
        assert rt.explain("matmul", a, a).backend == "cuda:0/cublas"
        product = a @ a
        assert (product.backend, np.unique(product.numpy()).tolist()) == ("cuda:0/tiled", [130])
        assert list(set_aside(rt)) == ["cublas (float32)"]
        with rt.use("cuda:0/cublas"), pytest.raises(shunter.BackendUnavailableError, match="wrote nothing"):
            a @ a


def test_kernels_in_a_foreign_opencl_context_are_checked():
    real = real_device("opencl")
    import pyopencl as cl

    from shunter._backends import opencl as backend
    from shunter.interop import opencl

    def only_a_marker(queue, kernel, axes, offset, size, group, count, waits, event):
        return marker(queue, count, waits, event) if event else 0

    word = ctypes.c_size_t
    marker = ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 4)(backend.address_of("clEnqueueMarkerWithWaitList"))
    callback = ctypes.CFUNCTYPE(ctypes.c_int, *[word] * 9)(only_a_marker)
    replaced, address_of = {"clEnqueueNDRangeKernel": ctypes.cast(callback, ctypes.c_void_p).value}, backend.address_of
    context = cl.Context([real.driver.device])
    buffer = cl.Buffer(context, cl.mem_flags.COPY_HOST_PTR, hostbuf=np.ones(5, np.float32))
    with (
        shunter.Runtime(backend=real.id, tuning="frozen", cache_dir=os.devnull) as rt,
        patch.object(real, "_set_aside", {}),
        patch.object(backend, "address_of", lambda name: replaced.get(name) or address_of(name)),
    ):
        x = opencl.wrap(rt, buffer, (5,), "float32")
        with pytest.raises(shunter.BackendUnavailableError, match="wrote nothing"):
            x + x
        assert [entry["kernel"] for entry in real.describe()["set_aside"]] == ["map add (float32)"]


def chaotic(x):
    for _ in range(9):
        x = shunter.tanh(x * x * 40 - 3) * 2
    return x > 0


TOUCHY = {
    "a round trip that is compared": lambda x: shunter.exp(shunter.log(x)) == x,
    "noise that is divided by": lambda x: 1 / (shunter.sigmoid(x) + shunter.sigmoid(-x) - 1),
    "a cast at a step": lambda x: (shunter.sqrt(x) * shunter.sqrt(x) * 4).astype("int8"),
    "an overflow": lambda x: shunter.exp(shunter.exp(x * x * x * x)).astype("int32"),
    "only NaN": lambda x: shunter.log(-1 - shunter.exp(x)).sum(1),
    "float16": lambda x: shunter.gelu(shunter.exp(x).astype("float16") * 3 - 4).max(1),
    "chaos": chaotic,
    "a remainder at its jump": lambda x: shunter.remainder(shunter.sqrt(x) * shunter.sqrt(x), 0.25),
    "a product of a program": lambda x: shunter.prod(shunter.sin(x * 9) + 0.5, 1),
    "powers of integers": lambda x: (x.astype("int64") + 1) ** shunter.abs(x).astype("int64"),
    "a product that is compared": lambda x: shunter.where(x[:2] @ x.T > 0, x[:2, :1], 0.5),
}


@pytest.mark.parametrize("program", TOUCHY)
def test_a_right_kernel_is_not_rejected_for_its_rounding(program):
    """On Vulkan, whose functions are not the CPU's."""
    real = real_device("vulkan")
    rt, _ = runtime_over(real, backend=real.id)
    rt.compile(TOUCHY[program])(whole((5, 7))).numpy()
    assert not set_aside(rt)


@pytest.mark.parametrize("op", ["erf", "tanh"])
def test_an_odd_function_of_a_scaled_value_is_right_on_vulkan(op):
    """lavapipe 22 miscompiles one way of giving the result its sign, in just such a program."""
    real, x = real_device("vulkan"), np.float32([0.3, -0.9, 1.5, -2.5])
    rt, _ = runtime_over(real, backend=real.id)
    result = rt.compile(lambda x: getattr(shunter, op)(x * 1.25))(x)
    np.testing.assert_allclose(result.numpy(), [getattr(math, op)(value * 1.25) for value in x], rtol=1e-5)
