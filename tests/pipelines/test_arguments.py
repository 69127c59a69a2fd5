"""A compiled function finds its arguments as an eager one does, although tensors stand in for them."""

from collections import OrderedDict, defaultdict

import numpy as np
import pytest

import shunter
from tests.pipelines.test_python_state import Plain, X, same


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize(
    ("make", "change"),
    [
        (list, lambda x, cache: cache.append(x * 2)),
        (lambda: {"k": X}, lambda x, cache: cache.update(k=cache["k"] + x)),
        (lambda: {"layers": [{"pos": 0}]}, lambda x, cache: cache["layers"][0].update(pos=1)),
        (lambda: {"flag": True}, lambda x, cache: cache.pop("flag")),
    ],
)
def test_a_change_to_a_container_is_refused_rather_than_lost(rt, make, change, is_inner):
    inner = rt.compile(lambda x, cache: (change(x, cache), x + 1)[1])
    compiled = rt.compile(lambda x: inner(x, make())) if is_inner else inner
    with pytest.raises(shunter.ArgumentError, match="return it and pass it in again"):
        compiled(X) if is_inner else compiled(X, make())


def test_a_changed_container_may_be_returned(rt):
    @rt.compile
    def step(x, cache):
        cache.append(x * 2)
        return shunter.concat(cache).sum(), cache

    cache = []
    for count in (1, 2, 3):
        total, cache = step(X, cache)
        assert total.item() == 14 * count


class Layers(list):
    training = True


class Attributes(dict):
    __getattr__ = dict.__getitem__


def test_a_subclass_keeps_its_attributes(rt):
    layers = Layers([rt.tensor(X)])
    compiled = rt.compile(lambda x, layers: x * layers[0] if layers.training else x + layers[0])
    same(compiled(X, layers), X * X)
    layers.training = False
    same(compiled(X, layers), X + X)
    same(rt.compile(lambda x, p: x * p.w)(X, Attributes(w=X)), X * X)
    same(rt.compile(lambda p: next(reversed(p.values())) * 1)(OrderedDict(a=X, b=X * 2)), X * 2)
    same(rt.compile(lambda x, p: x * p.default_factory())(X, defaultdict(lambda: 3)), X * 3)


def test_a_branch_on_an_arguments_dtype_or_class_is_the_eager_one(rt):
    def by_dtype(image):
        return shunter.divide(image, 255 if image.dtype == np.uint8 else 1)

    def by_class(image):
        return rt.tensor(image) / 2 if isinstance(image, np.ndarray) else image * 1

    def by_list(k):
        return sum(shunter.multiply(X, each) for each in k) if isinstance(k, list) else shunter.multiply(X, k)

    pixels = np.uint8([255, 0, 51])
    for function, arguments in [
        (by_dtype, [pixels, pixels.astype(np.int32), rt.tensor(pixels)]),
        (by_class, [X, rt.tensor(X)]),
        (by_list, [[1, 2, 3], np.array([1, 2, 3])]),
    ]:
        compiled = rt.compile(function)
        for argument in arguments * 2:
            same(compiled(argument), function(argument))


@pytest.mark.parametrize(
    "part", [lambda x: x[0], lambda x: x[:, ::-1], lambda x: x.T[1:], lambda x: x.reshape(4), lambda x: next(iter(x))]
)
def test_a_part_of_an_array_keeps_its_class_and_dtype(rt, part):
    def function(x):
        is_pixels = isinstance(part(x), np.ndarray) and part(x).dtype == np.uint8 and isinstance(x[0, 0], np.uint8)
        return rt.tensor(part(x), "float32") / (255 if is_pixels else 1)

    same(rt.compile(function)(pixels := np.uint8([[255, 0], [51, 102]])), function(pixels))


def test_a_part_of_a_list_is_a_list(rt):
    def function(ids):
        return rt.tensor(ids) * (1 + isinstance(ids[0], list) + 2 * isinstance(ids[1:], list))

    for ids in ([1, 2], [[1, 2], [3, 4]]):
        same(rt.compile(function)(ids), function(ids))


def test_a_list_may_be_the_shape_of_seeded_noise(rt):
    same(rt.compile(lambda shape: rt.randn(shape, seed=0))([2, 3]), rt.randn((2, 3), seed=0))


def test_a_numpy_integer_as_an_axis_names_the_way_out(rt):
    with pytest.raises(shunter.ArgumentError, match=r"pass int\("):
        rt.compile(lambda x, axis: x.sum(axis))(X, np.int64(0))


def test_a_result_may_give_its_items_as_attributes(rt):
    class Output(OrderedDict):
        def __setitem__(self, name, value):
            super().__setitem__(name, value)
            setattr(self, name, value)

    result = rt.compile(lambda x: Output(logits=x * 2))(X)
    same(result.logits, X * 2)
    same(result["logits"], X * 2)


def test_a_list_may_be_a_shape_or_be_searched(rt):
    def function(x, shape):
        return shunter.reshape(x, shape) * (2 if shape and shape[0] in shape and 6 in shape else 1)

    compiled, x = rt.compile(function), np.arange(6.0)
    for shape in ([2, 3], [3, 2], [1, 6]):
        same(compiled(x, shape), function(x, shape))


@pytest.mark.parametrize("is_inner", [False, True])
@pytest.mark.parametrize(
    ("dtype", "fits", "too_big"),
    [("int8", 7, 300), ("int32", 7, 2**40), ("int64", 7.5, float("nan")), ("float16", 7.5, 1e6)],
)
def test_a_tensor_made_of_a_list_refuses_numbers_that_do_not_fit(rt, dtype, fits, too_big, is_inner):
    def function(numbers):
        return rt.tensor(numbers[1:], dtype)

    inner = rt.compile(function)
    compiled = rt.compile(lambda numbers: inner(numbers)) if is_inner else inner
    for _ in range(2):  # at the first trace, and when there is one
        with pytest.raises(shunter.DTypeError, match=f"does not fit {dtype}"):
            compiled([fits, too_big])
        for numbers in ([fits, fits], [too_big, fits]):
            same(compiled(numbers), function(numbers))


def test_only_an_array_of_the_same_dtype_is_shared(rt):
    def function(numbers):
        return rt.tensor(numbers, copy=False).astype("float64")

    same(rt.compile(function)([0.1, 1.0]), function([0.1, 1.0]))
    with pytest.raises(shunter.DTypeError, match="copy=False"):
        rt.compile(lambda x: rt.tensor(x, "float64", copy=False))(np.arange(2))


def test_a_graph_is_not_saved_after_an_arguments_weight_is_replaced(rt):
    model, compiled = Plain(rt.ones(3)), rt.compile(lambda model, x: x * model.t)
    compiled(model, X)
    model.t = rt.tensor(X)
    with pytest.raises(shunter.ArgumentError, match=r"model\.t has changed"):
        compiled.to_json()
