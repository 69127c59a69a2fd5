"""On the shim: every op in every dtype, CUDA's own matmuls at their edges, and that faulty kernels are seen."""

import ctypes
import itertools
from unittest.mock import patch

import numpy as np
import pytest

import shunter
from tests.backends.op_table import PRIMITIVE, check_op
from tests.conformance.operands import DTYPES, LAYOUTS, values
from tests.conformance.subject import Setup, Subject
from tests.conformance.test_groups import best, whole
from tests.cuda import shim
from tests.cuda.shim.host_compiler import compile_for_host, launcher
from tests.cuda.shim.machine import Machine

OWN = [("cuda:0/tiled", "float32"), ("cuda:0/wmma", "float16")]


@pytest.fixture(scope="module")
def subject_of():
    with shim.runtime_on(shim.open_shim(Machine()), tuning="off") as rt:
        yield lambda name: Subject(name, [Setup("every variant", rt, threads=1)])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_op_runs(subject_of, dtype):
    for op in PRIMITIVE:
        check_op(subject_of("cuda:0/tiled").runtime, "cuda:0/tiled", op, dtype)


@pytest.mark.parametrize(("name", "dtype"), OWN)
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_vector_loads_and_edges_across_tiles(subject_of, name, dtype, orders):
    a, b = values((136, 40), dtype).copy(orders[0]), values((40, 131), dtype, seed=1).copy(orders[1])
    subject_of(name).check("matmul", a, b, dtype="float32")


@pytest.mark.parametrize(("name", "dtype"), OWN)
def test_more_rows_of_tiles_than_one_band(subject_of, name, dtype):
    subject_of(name).check("matmul", values((1160, 3), dtype), values((3, 129), dtype, seed=1))


@pytest.mark.parametrize(("name", "dtype"), OWN)
def test_a_k_that_is_split_and_summed_in_blocks(subject_of, name, dtype):
    subject = subject_of(name)
    subject.check("matmul", values((17, 600), dtype), values((600, 19), dtype, seed=1), dtype="float32")
    assert {variant[-1] for variant in subject.variants_run} == {"0", "1"}


@pytest.mark.parametrize("name", ["cuda:0/wmma", "cuda:0/cublas"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_float16_in_every_layout(subject_of, name, layout):
    a, b = (LAYOUTS[layout](values(shape, "float16")) for shape in ((2, 19, 40), (2, 40, 24)))
    subject_of(name).check("matmul", a, b, dtype="float32")


@pytest.mark.parametrize(("name", "dtype"), OWN)
def test_views_that_start_off_the_vector_alignment(subject_of, name, dtype):
    rt, x = subject_of(name).runtime, values((48, 48), dtype, kind="tied")
    on_card = rt.tensor(x).to("cuda:0")
    with rt.use(name):
        for i, j in itertools.product((0, 1), (0, 3)):
            result = on_card[:32, i : i + 32] @ on_card[:32, j : j + 32]
            np.testing.assert_array_equal(result.numpy(), x[:32, i : i + 32] @ x[:32, j : j + 32])


@pytest.mark.parametrize(("name", "product"), [("cuda:0/wmma", "wmma-float32"), ("cuda:0/cublas", "cublas")])
def test_a_group_keeps_the_fastest_matmul_and_adds_one_launch(name, product):
    machine = Machine()
    a, b, bias = whole((20, 40), "float16"), whole((40, 30), "float16", 1), whole(30, seed=2)
    scores = np.maximum(np.float32(a) @ b + bias, 0)

    def layer(a, b, bias):
        return shunter.relu(shunter.matmul(a, b, dtype="float32") + bias)

    with shim.runtime_on(shim.open_shim(machine), backend=name) as rt:
        np.testing.assert_array_equal(rt.compile(layer)(a, b, bias).numpy(), scores)
        machine.kernels_run.clear()  # of the checks
        rt.compile(layer)(a, b, bias).numpy()
        assert machine.kernels_run == [product, "chain-float32-fused"]
        found = rt.compile(lambda *operands: shunter.topk(layer(*operands), 3))(a, b, bias)
        np.testing.assert_array_equal([x.numpy() for x in found], best(scores, 3))


def test_large_calls_get_kernels_built_for_their_dtypes(subject_of):
    subject_of("cuda:0/tiled").check("add", values(2**20, "float16"), values(2**20, seed=1))


def test_a_shuffle_is_no_barrier():
    text = """extern "C" __global__ void run() {
      __shared__ int words[32];
      words[threadIdx.x] = 1;
      int other = WAIT;
      words[threadIdx.x ^ 1] += other + 1;
    }"""

    def fault_with(wait):
        library = ctypes.CDLL(compile_for_host(text.replace("WAIT", wait)))
        zeros = ctypes.create_string_buffer(1024)
        parameters = (ctypes.c_void_p * 6)(*[ctypes.addressof(zeros)] * 6)
        return launcher()(library.run, library.shim_shared_memory, 1, 32, parameters, zeros)

    assert fault_with("(__syncwarp(), 0)") is None
    assert b"a barrier is missing" in fault_with("__shfl_xor_sync(~0u, 0, 1)")


@pytest.mark.parametrize(
    ("name", "dtype", "right", "wrong", "fault"),
    [
        (*OWN[0], "b_tiles[side]);\n      BARRIER();", "b_tiles[side]);", "a barrier is missing"),
        (*OWN[0], "  int warp =", "  if (THREAD_ID >= M) return;\n  int warp =", "part ways at a barrier"),
        (*OWN[0], " && CAST(i64, at) % 16 == 0 && line", " && line", "a misaligned access"),
        (*OWN[0], "if (row < M && column < N)", "if (column < N)", "a write out of bounds"),
        (*OWN[0], "if (i < inside) packed", "packed", "a read out of bounds"),
        (*OWN[1], "mem_row_major);\n    __syncwarp();", "mem_row_major);", "a barrier is missing"),
    ],
    ids=["no barrier", "an early return", "misaligned", "write", "read", "no warp barrier"],
)
def test_the_shim_finds_a_planted_fault(name, dtype, right, wrong, fault):
    machine = Machine()
    opened = shim.open_shim(machine)
    compiler = machine.modules["compiler"]
    render = compiler.render

    def render_wrongly(*arguments):
        return render(*arguments).replace(right, wrong)

    with patch.object(compiler, "render", render_wrongly), shim.runtime_on(opened, backend=name) as rt:
        a = rt.ones((37, 37), dtype)
        with pytest.raises(shunter.BackendUnavailableError, match=fault):
            shunter.matmul(a, a, dtype="float32").numpy()
