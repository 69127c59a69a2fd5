"""The names of the Array API standard, and the functions that are more than an op."""

import inspect
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import shunter as xp
from shunter._execution.plans import Plans
from shunter._ops import OPS
from shunter._ops.base import REQUIRED
from tests.conformance.composite_table import function_of
from tests.drivers import missing
from tests.pipelines.plans import whole

# The standard's functions and constants that are no ops.
OTHERS = """
    asarray broadcast_arrays broadcast_shapes can_cast empty empty_like finfo from_dlpack iinfo isdtype meshgrid
    result_type unstack e inf nan newaxis pi linalg bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16
    float32 float64
""".split()  # noqa: SIM905
ONLY_IN_LINALG = {"diagonal", "matrix_norm", "matrix_power", "trace", "vector_norm"}


def same(tensor, array):
    assert isinstance(tensor, xp.Tensor)
    assert_array_equal(tensor.numpy(), array, strict=True)


def test_the_public_names():
    errors = {"Argument", "BackendUnavailable", "DType", "Format", "Limit", "Shape", "Shunter"}
    classes = {"Client", "Pipeline", "QuantizedMatrix", "Runtime", "Tensor", *(f"{name}Error" for name in errors)}
    own = {"NO_INDEX", "cond", "default_runtime", "interop", "quantize", "save", "while_loop"}
    expected = {*OPS.keys() - ONLY_IN_LINALG, *classes, *own, *OTHERS}
    assert set(xp.__all__) == expected == {name for name in dir(xp) if not name.startswith("_")}
    assert all(hasattr(xp, name) for name in expected)
    with pytest.raises(AttributeError, match=r"use shunter\.concat"):
        _ = xp.concatenate


def test_the_generated_functions_are_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "scripts/write_functions.py"))
    assert script["source"]() == script["TARGET"].read_text(), "run `make functions`"


@pytest.mark.parametrize("name", OPS.keys() - {"einsum", "full", "full_like"})
def test_a_function_takes_what_its_op_does(name):
    parameters = inspect.signature(function_of(name)).parameters
    taken = [(key, REQUIRED if p.default is p.empty else p.default) for key, p in parameters.items()]
    assert [pair for pair in taken if pair[0] not in ("out", "device", "copy")] == list(OPS[name].parameters().items())


def test_every_function_is_typed_and_documented():
    for module in (xp, xp.linalg):
        for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
            assert function.__doc__
            assert function.__annotations__.keys() == {*inspect.signature(function).parameters, "return"}


def test_inspection():
    info, x = xp.__array_namespace_info__(), xp.ones(2)
    assert x.__array_namespace__() is x.__array_namespace__(api_version="2023.12") is xp
    assert xp.__array_api_version__ == "2025.12"
    assert info.devices()[:2] == (info.default_device(), "cpu") == (x.device, "cpu")
    assert list(info.dtypes(kind=("bool", "real floating"), device="cpu")) == ["bool", "float32", "float64"]
    assert info.default_dtypes()["real floating"] == xp.asarray(1.0).dtype == x.dtype
    assert (xp.finfo(x).eps, xp.iinfo(xp.uint8).max) == (2.0**-23, 255)
    assert xp.result_type(x, 1, xp.float16) == xp.float32
    assert xp.result_type(xp.uint8, xp.int8) == xp.int16
    assert [xp.isdtype(xp.uint8, kind) for kind in ("integral", "signed integer", xp.uint8)] == [True, False, True]
    assert (xp.can_cast(xp.int8, xp.int32), xp.can_cast(xp.int8, xp.uint8)) == (True, False)


def test_asarray_shares_what_it_can_and_keeps_the_dtype():
    array = np.arange(4, dtype=np.uint8)
    shared, copied, x = xp.asarray(array), xp.asarray(array, copy=True), xp.ones(2)
    array[0] = 9
    same(shared, array)
    same(copied, np.arange(4, dtype=np.uint8))
    assert xp.asarray(x) is xp.asarray(x, xp.float32, copy=False) is xp.astype(x, xp.float32, copy=False) is x
    same(xp.asarray([0.1], xp.float64), np.array([0.1]))
    same(xp.asarray([1e39, 0.1]), np.array([1e39, 0.1]))
    same(xp.asarray([2**63, 1]), np.array([2**63, 1], np.uint64))
    same(xp.asarray([[x[0], 2], x * 3]), np.array([[1, 2], [3, 3]], np.float32))
    same(xp.asarray(memoryview(array)), array)
    same(xp.asarray(array.astype(">i2")), array.astype(np.int16))
    same(xp.from_dlpack(array, copy=True), array)


def test_functions_that_give_several_tensors():
    x, a, b = whole(2, 3), np.arange(2), np.arange(3.0)
    for name, args, keywords in [
        ("unstack", (x,), {"axis": 1}),
        ("broadcast_arrays", (x, b, a[:, None]), {}),
        ("meshgrid", (a, b, a), {}),
        ("meshgrid", (a, b), {"indexing": "ij"}),
        ("nonzero", (x,), {}),
    ]:
        for ours, theirs in zip(
            getattr(xp, name)(*args, **keywords), getattr(np, name)(*args, **keywords), strict=True
        ):
            same(ours, theirs)
    assert xp.broadcast_shapes((2, 1), (3,), ()) == (2, 3)
    assert xp.unique_counts([3, 1, 3]).counts.tolist() == [1, 2]


def test_the_standards_keywords_work_beside_the_released_ones():
    x = whole(2, 3)
    same(xp.full(2, fill_value=3), xp.full(shape=2, value=3).numpy())
    same(xp.concat([x, x.T], axis=None), np.concatenate([x, x.T], None))
    same(xp.take(x, [4], axis=None), np.take(x, [4]))
    same(xp.take(x, [1]), x[[1]])
    t = xp.asarray(x, copy=True)
    xp.reshape(t, -1, copy=True)[0] = 99
    xp.reshape(t, -1, copy=False)[1] = 99
    assert t[0, :2].tolist() == [x[0, 0], 99]


@pytest.mark.parametrize(
    "args", [(5,), (2, 9, 3), (9, 2, -3), (0.0, 1, 0.125), (3, 3), (2**63 - 3, 2**63 - 1), (-(2**63), 2**63 - 1, 2**62)]
)
def test_arange_of_the_module_and_of_a_runtime(rt, args):
    expected = np.array(range(*args), np.int64) if isinstance(args[0], int) else np.arange(*args).astype(np.float32)
    same(xp.arange(*args), expected)
    same(rt.arange(*args), expected)
    same(rt.compile(lambda: xp.arange(*args))(), expected)


def test_a_mask_with_an_empty_axis_and_a_diagonal_beyond_int64():
    same(xp.ones((2, 3))[xp.ones((0, 3), xp.bool)], np.ones(0, np.float32))
    assert [xp.eye(2, k=k).sum().item() for k in (0, 2**63 - 1, 2**70, -(2**70), 1)] == [2, 0, 0, 0, 1]


def test_arange_by_keyword(rt):
    for arange in (xp.arange, rt.arange):
        same(arange(stop=3, dtype="int8"), np.arange(3, dtype=np.int8))
        assert arange(2**64 - 1, 2**64 - 4, -2, dtype=xp.uint64).tolist() == [2**64 - 1, 2**64 - 3]
        for dtype in ("float32", np.float32, xp.float32):
            with pytest.raises(xp.ArgumentError, match=r"arange\(5, dtype="):
                arange(5, dtype)


METHODS = [
    *(f"x.{name}()" for name in "copy ravel flatten any all cumsum argsort diagonal trace conj squeeze".split()),  # noqa: SIM905
    *("x.mT", "x.real", "x.imag", "x.swapaxes(0, 1)", "x.var(0, ddof=1)", "x.std(keepdims=True)", "x.cumprod(1)"),
    *("x.clip(-1, 1)", "x.clip(max=1)", "(x / 8).round(1)", "x.take([5, 0])", "x.repeat(2, 1)", "x.nonzero()[1]"),
    *("x.dot(x.T)", "x.dot(x[0, 0])", "x.dot(x.T[None])", "divmod(x, 3)[1]", "x.argsort(None, kind='stable')"),
    *("(x.sort(), x)[1]", "(x.fill(2), x)[1]", "(x.sort(), x[0].searchsorted(x))[1]"),
]


@pytest.mark.parametrize("text", METHODS)
def test_a_method_is_numpys(rt, text):
    array = np.array([[3, -1, 0], [2, 7, -5]], np.float32)
    expected = np.asarray(eval(text, {"x": array.copy()}))
    for function in (plain := eval(f"lambda x: {text}"), rt.compile(plain)):
        np.testing.assert_allclose(function(rt.tensor(array)).numpy(), expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("text", [*METHODS, "xp.ones_like(x)", "xp.full_like(x, 2.0)", "x[x > 0].flatten()"])
def test_sizes_that_vary_reach_a_method_and_its_result(rt, text):
    text = text.replace("x.squeeze()", "x[None].squeeze(0)")  # Or else its rank would vary.
    function = eval(f"lambda x, xp=xp: (y := {text}) + y.size")
    compiled = rt.compile(function, {"x": {"shape": [-1, -1]}})
    for array in (whole(2, 3), whole(5, 4)):
        expected = np.asarray(function(array.copy(), np))
        for each in (function, function, compiled):  # The second call finds the rules that the first has left.
            np.testing.assert_allclose(each(rt.tensor(array)).numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "vulkan:0"])
def test_a_tensor_on_a_device_keeps_its_results_there(device):
    if device not in xp.__array_namespace_info__().devices():
        missing("vulkan", "a device")
    x, free = xp.arange(6, dtype=xp.float32, device=device.removesuffix(":0")), xp.ones(6)
    x[0] = 4
    x += free
    results = [x, x * free, free * x, x[1], x[[1, 2]], x.reshape(2, 3).T, x.var(), xp.zeros_like(x), *xp.unique_all(x)]
    results += [free.to_device(device), xp.asarray([1], device=device), xp.linalg.inv(x[:4].reshape(2, 2))]
    assert {each.device for each in results} == {device}
    assert (x * free).backend.startswith(device)
    assert (x.tolist(), free.device, x.to_device("auto").device) == ([5, 2, 3, 4, 5, 6], "auto", "auto")
    assert x.to_device(device) is x
    if device != "cpu":
        with pytest.raises(xp.ArgumentError, match=r"^add: .* cpu and vulkan:0.* to_device"):
            x + free.to_device("cpu")


@pytest.mark.parametrize(
    ("text", "error", "message"),
    [
        ("xp.asarray([1], copy=False)", xp.ArgumentError, "^asarray: .*copy=False"),
        ("xp.asarray([1j])", xp.DTypeError, "only numbers"),
        ("xp.zeros(2, device='tpu')", xp.ShunterError, "tpu"),
        ("xp.reshape(x.T, -1, copy=False)", xp.ArgumentError, "^reshape: .*copy=False"),
        ("xp.arange(0, 5, 0)", xp.ArgumentError, "^arange: step"),
        ("xp.arange(0, xp.inf)", xp.ArgumentError, "^arange: there is no finite"),
        ("xp.full(2)", xp.ArgumentError, "^full: value must be given"),
        ("xp.stack([x, x.T])", xp.ShapeError, "^stack: tensor 0 is 2x3 and tensor 1 is 3x2"),
        ("xp.squeeze(x, 0)", xp.ShapeError, "^squeeze: x is 2x3"),
        ("xp.expand_dims(x, 3)", IndexError, "^expand_dims: x is 2x3"),
        ("xp.repeat(x, [1, -2], 0)", xp.ArgumentError, "^repeat: repeats must not be negative, but has the value -2"),
        ("xp.repeat(x, -1)", xp.ArgumentError, "^repeat: cannot repeat"),
        ("xp.repeat(x, [1, 2], 1)", xp.ShapeError, "^repeat: .*vector of 2"),
        ("xp.repeat(x, 1.5)", xp.DTypeError, "^repeat: "),
        ("xp.repeat(x, 2, 5)", xp.ShapeError, "^repeat: x is 2x3, which has no axis 5"),
        ("xp.bincount([1, -1])", xp.ArgumentError, "^bincount: x must not be negative"),
        ("xp.bincount(x[0])", xp.DTypeError, "^bincount: x is float32, and must be integers"),
        ("xp.bincount([1, 2], [1.0])", xp.ShapeError, "^bincount: "),
        ("xp.bincount([2**50])", xp.LimitError, "^bincount: "),
        ("xp.searchsorted(x, 1)", xp.ShapeError, "^searchsorted: a is 2x3, and must be a vector"),
        ("xp.einsum('ij,jk', x, x)", xp.ShapeError, "^einsum: j has the sizes 3 and 2"),
        ("xp.einsum('i->i', x)", xp.ShapeError, "^einsum: tensor 0 is 2x3"),
        ("xp.einsum('ij->k', x)", xp.ArgumentError, "^einsum: the result's k"),
        ("xp.einsum('i j!', x)", xp.ArgumentError, "^einsum: subscripts must be letters"),
        ("xp.tensordot(x, x, 1)", xp.ShapeError, "^tensordot: a is 2x3 and b is 2x3"),
        ("xp.random_uniform(0, 3, 1, 1)", xp.ArgumentError, "^random_uniform: low must be below high"),
        ("xp.pad(x[:0], 1, 'edge')", xp.ShapeError, "^pad: axis 0 is empty"),
        ("xp.zeros_like([[1], [1, 2]])", xp.ShapeError, "ragged"),
        ("xp.tensordot(x, x, 2**63)", xp.ArgumentError, "^tensordot: axes must be at most"),
        ("x.flatten('F')", xp.ArgumentError, "transpose before"),
        ("xp.finfo(xp.int8)", xp.DTypeError, "use iinfo"),
        ("xp.isdtype(xp.int8, 'whole')", xp.ArgumentError, "the kinds are"),
        ("x.__array_namespace__(api_version='1999.12')", xp.ArgumentError, "2025.12"),
    ],
)
def test_an_error_is_ours_and_names_the_cause(text, error, message):
    with pytest.raises(error, match=message) as caught:
        eval(text, {"xp": xp, "x": xp.ones((2, 3))})
    assert isinstance(caught.value, xp.ShunterError)


def test_random_numbers_have_their_distributions():
    uniform = xp.random_uniform(1, 200_000, -1, 3).numpy()
    assert -1 <= uniform.min() < uniform.max() < 3
    assert np.abs(np.histogram(uniform, 8, (-1, 3))[0] / 25_000 - 1).max() < 0.03
    assert xp.random_uniform(1, 100_000, 1, 1.001, xp.float16).max() < np.float16(1.001)
    shares = np.array([0.5, 0, 0.3, 0.199, 0.001])
    with np.errstate(divide="ignore"):
        drawn = xp.random_categorical(2, np.log(shares) + 50, 200_000)
    assert (np.abs(np.bincount(drawn) / 200_000 - shares) <= 5 * np.sqrt(shares / 200_000)).all()
    assert xp.random_categorical(2, [[0, xp.inf], [0, xp.nan], [-xp.inf] * 2]).tolist() == [1, xp.NO_INDEX, xp.NO_INDEX]


def test_a_logits_rounding_moves_few_draws():
    logits = np.random.default_rng(0).standard_normal((8, 1000), np.float32)
    first, second = (xp.random_categorical(1, x, 200).numpy() for x in (logits, logits * np.float32(1 + 2e-7)))
    assert np.mean(first != second) < 0.005


def test_a_long_list_is_stacked_without_a_plan(monkeypatch):
    monkeypatch.setattr(Plans, "__init__", lambda *_: pytest.fail("it was planned"))
    arrays = list(whole(300, 2, 3))
    same(xp.stack(arrays, -1), np.stack(arrays, -1))
    same(xp.concat(arrays, None), np.concatenate(arrays, None))
    with pytest.raises(xp.ShapeError, match=r"^stack: tensor 0 is 2x3 and tensor 300 is 3x2"):
        xp.stack([*arrays, arrays[0].T])


def test_lists_keep_the_digits_that_count():
    assert xp.bincount([0, 1], [0.1, 0.2]).tolist() == [0.1, 0.2]
    assert xp.any([1e-60]).item()
    assert xp.logical_and([1e-60], 300).tolist() == [True]


@pytest.mark.parametrize("dtype", ["int8", "int64", "uint64"])
def test_integers_are_rounded_exactly(dtype):
    limits = np.iinfo(dtype)
    numbers = [n for n in (0, 5, 15, 25, 26, -5, -15, -26, 2**62 + 15, -(2**62) - 15) if limits.min <= n <= limits.max]
    for decimals in (-1, -2, -17, -30):
        same(xp.round(xp.asarray(numbers, dtype), decimals), np.array([round(n, decimals) for n in numbers], dtype))


def test_linspace_at_the_ends_of_the_range():
    assert (xp.linspace(0, 2e-323, 10, dtype="float64").numpy() / 5e-324).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert xp.linspace(-2e-323, 0, 10, dtype="int32").tolist() == [-1] * 9 + [0]
    top = 1.5 * 2.0**1023
    assert xp.linspace(-top, top, 5, dtype="float64").tolist() == [-top, -top / 2, 0, top / 2, top]
    assert xp.linspace(-top, top, 5, dtype="float32").tolist() == [-np.inf, -np.inf, 0, np.inf, np.inf]


def test_flatten_copies_at_every_call():
    for shape in [(2, 3), (4, 5), (4, 5), (1,), ()]:
        array = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        x = xp.asarray(array.copy())
        for view, expected in ((x, array), (x.T, array.T)):
            same(flat := view.flatten(), expected.flatten())
            flat[0] = -1
        same(x, array)
