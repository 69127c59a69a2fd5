"""Reads and writes through any index give what NumPy's do: eagerly, compiled, and over named sizes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shunter
from tests.conformance.operands import LAYOUTS, values

KINDS = ("integer", "slice", "slice", "array", "array", "list", "mask", "new axis", "ellipsis", "truth")


def random_index(random, shape):
    parts, axis, generator = [], 0, np.random.default_rng(random.getrandbits(32))
    picked = random.choice([(3,), (2, 2), (1,), (0,), (3,)])
    for _ in range(random.randint(0, len(shape) + 1)):
        kind = random.choice(KINDS)
        if kind == "ellipsis" and not any(part is ... for part in parts):
            parts.append(...)
            axis = random.randint(axis, len(shape))
            break
        if kind in ("new axis", "truth"):
            parts.append(None if kind == "new axis" else random.random() < 0.8)
        elif axis < len(shape) and kind != "ellipsis":
            parts.append(part := _part(random, generator, kind, shape[axis:], picked))
            axis += part.ndim if kind == "mask" else 1
    if parts and parts[-1] is ...:
        parts += [
            _part(random, generator, random.choice(KINDS[:5]), shape[at:], picked) for at in range(axis, len(shape))
        ]
    return tuple(parts) if len(parts) != 1 or random.random() < 0.5 else parts[0]


def _part(random, generator, kind, sizes, picked):
    size = max(1, sizes[0]) + (random.random() < 0.03)
    if kind == "integer":
        return random.randrange(-size, size)
    if kind == "slice":
        return slice(*(random.choice([None, random.randint(-6, 6)]) for _ in "ab"), random.choice([None, 2, -1]))
    if kind == "mask":
        return generator.random(sizes[: random.randint(1, 2)]) < 0.5
    array = generator.integers(-size, size, picked[random.random() < 0.3 :] or (1,))
    return array.tolist() if kind == "list" else array.astype(random.choice(["int64", "int32"]))


def in_three_ways(runtime, function, x, index, *rest):
    """The arrays in the index are inputs too."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = [part for part in parts if isinstance(part, np.ndarray)]

    def with_inputs(x, *given):
        remaining = iter(given)
        own = tuple(next(remaining) if isinstance(part, np.ndarray) else part for part in parts)
        return function(x, own if isinstance(index, tuple) else own[0], *remaining)

    given = [x, *arrays, *rest]
    inputs = {f"x{at}": {"dtype": each.dtype, "shape": [-1] * each.ndim} for at, each in enumerate(given)}
    for name in inputs if rest else ():  # a value's extra axes have to be known to be 1
        inputs[name]["shape"] = rest[0].shape if name == f"x{len(given) - 1}" else inputs[name]["shape"]
    yield lambda x: function(x, index, *rest)
    yield lambda x: runtime.compile(with_inputs)(x, *given[1:])
    yield lambda x: runtime.load_pipeline(runtime.compile(with_inputs, inputs, "y").to_json())(x, *given[1:])["y"]


def cases(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    return settings(max_examples=settings().max_examples * 4 if backend.name.startswith("cpu") else 12)


def draw(random):
    shape = tuple(random.choice([4, 5, 3, 2, 1]) for _ in range(random.randint(1, 4)))
    x = values(shape, random.choice(["float32", "int8", "float64"]), seed=random.getrandbits(8))
    return x, random_index(random, shape), random.choice(["dense", "dense", "fortran", "reversed", "stepped"])


def test_reading(backend):
    @cases(backend)
    @given(st.randoms(use_true_random=True))
    def check(random):
        x, index, layout = draw(random)
        with backend.using(runtime := backend.runtime):
            tensor = runtime.tensor(LAYOUTS[layout](x), copy=False)
            for read in in_three_ways(runtime, lambda x, index: x[index], x, index):
                try:
                    expected = x[index]
                except IndexError:
                    with pytest.raises((IndexError, shunter.ShapeError)):
                        read(tensor)
                    continue
                if expected.size or is_in_range(x, index):
                    np.testing.assert_array_equal(read(tensor).numpy(), expected, repr(index), strict=True)

    check()


def is_in_range(x, index):
    """NumPy overlooks an index that is out of range where others leave nothing to pick."""
    parts = [np.asarray(part) for part in (index if isinstance(index, tuple) else (index,))]
    return all(np.abs(part + 0.5).max(initial=0) < min(x.shape) for part in parts if part.dtype.kind == "i")


def test_writing(backend):
    def put(x, index, value):
        x[index] = value
        return x + 0

    @cases(backend)
    @given(st.randoms(use_true_random=True))
    def check(random):
        x, index, layout = draw(random)
        try:
            shape = x[index].shape
        except IndexError:
            return
        if 0 in shape and not is_in_range(x, index):
            return
        kept = shape[random.choice([0, 0, 1, len(shape)]) :]
        value = values([size if random.random() < 0.8 else 1 for size in kept], random.choice([x.dtype, "int8"]))
        expected = put(x.copy(), index, value)
        with backend.using(runtime := backend.runtime):
            for write in in_three_ways(runtime, put, x, index, value):
                is_shared = layout != "dense"
                tensor = runtime.tensor(LAYOUTS[layout](x.copy()), copy=not is_shared)
                for result in (write(tensor), tensor):
                    np.testing.assert_array_equal(result.numpy(), expected, repr(index), strict=True)

    check()


def test_a_tensor_is_read_and_written_where_it_is(backend):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    x, rows, device = values((40, 30)), np.array([3, -1, 3]), {backend.name.partition("/")[0]}
    with backend.using(backend.runtime):
        t = backend.runtime.tensor(x) + 0
        for each in (x, t):
            each[rows, 1:4] = each[[0, 1, 2], :3]
            each[each > 4] = 0
            each[::-2, 5] += 1
            each[7, 7] = each[0, 0]
        assert t.location == t[rows, [0, 1, 2]].location == device
        with pytest.raises(IndexError, match="index 40 is out of range for axis 0 of size 40"):
            t[[0, 40]] = 9
    np.testing.assert_array_equal(t.numpy(), x)
