"""Memory that is shared with PyTorch and NumPy."""

import ctypes
import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter
from tests.conformance.operands import BY_NAME, DTYPES
from tests.pipelines.plans import whole


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[2, 3], lambda x: x[:0]])
def test_memory_is_shared_both_ways(rt, torch, dtype, view):
    values = whole(4, 6, dtype=dtype)
    theirs = view(torch.tensor(values))
    ours = rt.from_dlpack(theirs)
    back = torch.from_dlpack(ours)
    assert_array_equal(ours.numpy(), view(values), strict=True)
    assert_array_equal(back.numpy(), view(values), strict=True)
    assert back.data_ptr() == theirs.data_ptr() or not ours.size
    ours[...] = 1
    assert (theirs == 1).all()

    own = view(rt.tensor(values, dtype))
    lent = torch.from_dlpack(own)
    assert lent.data_ptr() == np.from_dlpack(own).ctypes.data or not own.size
    lent.zero_()
    assert not own.numpy().any()


def test_either_owner_may_go_first(rt, torch):
    pool = rt._engine.hardware.host.pool
    lent = torch.from_dlpack(rt.full(1000, 3.0))
    rt.full(1000, 4.0)  # which would take the same block, if that were free
    assert (lent == 3).all()
    del lent
    assert pool.used_bytes == 0

    ours = rt.from_dlpack(torch.full((1000,), 5.0))
    gc.collect()
    torch.zeros(1000)
    assert_array_equal(ours.numpy(), 5)
    array = whole(3)
    ours, alive = rt.from_dlpack(array), weakref.ref(array)
    del array, ours
    assert alive() is None


@pytest.mark.parametrize("direction", ["import", "export"])
def test_an_outside_write_is_seen_by_the_next_op_on_every_backend(rt, torch, direction):
    if direction == "import":
        ours = rt.from_dlpack(theirs := torch.ones(80, 80))
    else:
        ours = rt.ones((80, 80))
        snapshot, _ = ours.numpy(), [rt.ones((20, 80)) @ ours for _ in range(3)]  # packed by now
        theirs = torch.from_dlpack(ours)
    x = rt.ones((20, 80))
    pipeline = rt.compile(lambda x: x @ ours)
    for backend in (name for name in rt.backends() if "wmma" not in name):
        with rt.use(backend):
            for value in (2, 3, 4):
                theirs.fill_(value)
                assert_array_equal((x @ ours).numpy(), 80 * value)
                assert_array_equal(pipeline(x).numpy(), 80 * value)
    if direction == "export":
        assert_array_equal(snapshot, 1)


def test_ops_take_pytorchs_tensors(rt, torch):
    a, b = whole(3, 4), whole(4, 2, seed=1)
    weights = torch.nn.Parameter(torch.tensor(b))
    for product in (
        shunter.matmul(torch.tensor(a), weights),
        rt.tensor(a) @ weights,
        torch.tensor(a) @ rt.tensor(b),
        rt.tensor(torch.tensor(a).bfloat16()) @ b,
        rt.compile(lambda x: x @ weights)(torch.tensor(a)),
        rt.compile(lambda x: x @ b, inputs={"x": {"shape": [-1, 4]}})(torch.tensor(a).half()),
    ):
        assert_array_equal(product.numpy(), a @ b, strict=True)
    assert shunter.add(torch.tensor([200], dtype=torch.uint8), 100).item() == 300
    out = torch.empty(3, 4)
    assert shunter.add(a, 1, out=out) is out
    assert_array_equal(out.numpy(), a + 1)
    (target := rt.zeros((4, 2)))[:] = weights
    assert_array_equal(target.numpy(), b)


@pytest.mark.parametrize("dtype", BY_NAME)
def test_a_torch_tensor_is_widened_unless_its_dtype_is_named(rt, torch, dtype):
    values = np.array([np.iinfo(dtype).max, 1], dtype)
    theirs, half = torch.tensor(values), torch.tensor(values // 2)
    wide = (values // 2).astype(np.int32 if values.itemsize < 4 else np.int64)
    for widened in (rt.tensor(half), rt.tensor(True) * half, rt.compile(lambda: rt.tensor(True) * half)()):
        assert_array_equal(widened.numpy(), wide, strict=True)
    with pytest.raises(shunter.DTypeError, match="cannot share"):
        rt.tensor(half, copy=False)
    for kept in (
        rt.tensor(theirs, dtype),
        rt.tensor(theirs, dtype, copy=False),
        rt.compile(lambda x: +x, {"x": {"dtype": dtype, "shape": [2]}})(theirs),
    ):
        assert_array_equal(np.from_dlpack(kept, copy=True), values, strict=True)


def test_capsules_with_and_without_a_version(rt, torch):
    ours = rt.ones(3)
    assert '"dltensor"' in repr(ours.__dlpack__())
    assert '"dltensor_versioned"' in repr(ours.__dlpack__(max_version=(1, 2)))
    assert torch.utils.dlpack.from_dlpack(ours.__dlpack__()).tolist() == [1, 1, 1]
    capsule = torch.utils.dlpack.to_dlpack(torch.arange(3))
    assert rt.from_dlpack(capsule).tolist() == [0, 1, 2]
    with pytest.raises(shunter.ArgumentError, match="not yet used"):
        rt.from_dlpack(capsule)
    old = type("Old", (), {"__dlpack__": lambda self, stream=None: np.arange(2).__dlpack__()})()
    assert rt.from_dlpack(old).tolist() == [0, 1]


def test_a_copy_is_apart_and_read_only_memory_stays_so(rt):
    ours = rt.ones(3)
    np.from_dlpack(ours, copy=True)[:] = 5
    assert (ours.tolist(), ours._storage.shared) == ([1, 1, 1], False)
    fixed = rt.from_dlpack(np.frombuffer(bytes(24), np.float32)[::-1])
    assert not np.from_dlpack(fixed).flags.writeable
    with pytest.raises(shunter.ArgumentError, match="read-only"):
        fixed[0] = 1
    with pytest.raises(BufferError, match="read-only"):
        fixed.__dlpack__()


def test_what_cannot_be_shared_is_refused(rt, torch):
    for lender, error, words in [
        (torch.ones(2, dtype=torch.bfloat16), shunter.DTypeError, "bfloat16"),
        (torch.ones(2, requires_grad=True), shunter.ArgumentError, "detach"),
        (np.zeros(9, np.int8)[1:].view(np.float32), shunter.ArgumentError, "aligned"),
        ([1.0], shunter.ArgumentError, "__dlpack__"),
    ]:
        with pytest.raises(error, match=words):
            rt.from_dlpack(lender)
    with pytest.raises(shunter.DTypeError, match="complex"):
        shunter.exp(torch.ones(2, dtype=torch.complex64))
    with pytest.raises(BufferError, match=r"\(7, 0\)"):
        rt.ones(1).__dlpack__(dl_device=(7, 0))


def test_ten_thousand_exports_and_imports_leak_nothing(rt, torch):
    array, pool = whole(64), rt._engine.hardware.host.pool

    def rounds(count):
        for _ in range(count):
            rt.ones(64).__dlpack__(max_version=(1, 0))  # never used
            torch.from_dlpack(rt.from_dlpack(array))
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(array)

    (blocks, references), (blocks_after, references_after) = rounds(100), rounds(10_000)
    assert (pool.used_bytes, references_after) == (0, references)
    assert blocks_after - blocks < 1000


@pytest.mark.parametrize("index", [[1], [2, 0], [[1]], [True, False, False], 1])
def test_a_torch_tensor_indexes_as_an_array_does(rt, torch, index):
    values, theirs = whole(3, 4), torch.tensor(index)
    assert_array_equal(rt.tensor(values)[theirs].numpy(), values[theirs.numpy()], strict=True)
    if theirs.dtype != torch.bool:
        assert_array_equal(rt.compile(lambda x: x[theirs])(values).numpy(), values[theirs.numpy()], strict=True)


def test_a_sign_that_torch_keeps_apart_is_not_lost(rt, torch):
    theirs = torch.tensor([1 + 2j]).conj().imag
    assert (rt.zeros(1) + theirs).tolist() == rt.tensor(theirs).tolist() == [-2]
    with pytest.raises(shunter.ArgumentError, match="resolve_neg"):
        rt.from_dlpack(theirs)


def test_a_tensor_of_ours_is_shared_when_asked(rt):
    first = rt.zeros(2)
    second = rt.tensor(first, copy=False)
    first[0] = 9
    assert second.tolist() == [9, 0]
    assert rt.compile(lambda x: rt.from_dlpack(x) + 1)(first).tolist() == [10, 1]


def flags_of(capsule):
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24).value


@pytest.mark.parametrize("copy", [True, False, None])
def test_a_capsule_says_whether_it_is_a_copy_as_numpys_does(rt, copy):
    ours, numpys = (x.__dlpack__(max_version=(1, 0), copy=copy) for x in (rt.ones(3), np.ones(3)))
    assert flags_of(ours) == flags_of(numpys) == (2 if copy else 0)


def test_copy_false_never_copies(rt):
    own = rt.ones(3)
    assert np.shares_memory(np.asarray(own, copy=False), own.numpy())
    with pytest.raises(ValueError, match="from_dlpack"):
        np.asarray(rt.tensor(np.ones(3), copy=False), copy=False)
