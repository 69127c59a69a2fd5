"""Seeded arrays, the ways in which they may lie in memory, and Hypothesis strategies for both."""

import numpy as np
from hypothesis import strategies as st

FLOATS = ("float16", "float32", "float64")
# Arrays of these are widened, so an op gets them only as tensors.
BY_NAME = ("uint8", "int16", "uint16", "uint32", "uint64")
DTYPES = ("bool", "int8", "int32", "int64", *FLOATS, *BY_NAME)
NON_FINITE = (np.nan, np.inf, -np.inf)


def around(*sizes):
    return [size + offset for size in sizes for offset in (-1, 0, 1)]


def edge_values(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "i":
        limits = np.iinfo(dtype)
        return np.array([0, 1, -1, 2, -2, 3, 7, 63, 64, limits.min, limits.min + 1, limits.max - 1, limits.max], dtype)
    if dtype.kind == "u":
        top = np.iinfo(dtype).max
        return np.array([0, 1, 2, 3, 7, 63, 64, top // 2, top // 2 + 1, top // 2 + 2, top - 1, top], dtype)
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny / 2, limits.tiny, limits.eps, 0.5, 1, 2, 3, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def values(shape, dtype="float32", kind="usual", seed=0):
    """`kind` is usual (integers of any size, which wrap), tied, non-finite or edge."""
    generator, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(generator.random(shape) < 0.4)
    if kind == "tied":
        return np.asarray(generator.integers(0, 4, shape), dtype)
    if dtype.kind in "iu":
        array = np.asarray(generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    else:
        array = np.asarray(3 * generator.standard_normal(shape), dtype)
    if kind == "edge":
        return np.where(generator.random(shape) < 0.5, generator.choice(edge_values(dtype), shape), array)
    if kind == "non-finite" and dtype.kind == "f" and array.size:
        array.flat[generator.integers(array.size, size=3)] = generator.choice(NON_FINITE, 3)
    return array


def as_operand(runtime, x):
    """An array whose dtype would be widened becomes a tensor of that dtype, with the same strides if it can."""
    if isinstance(x, list):
        return [as_operand(runtime, item) for item in x]
    if not isinstance(x, np.ndarray) or x.dtype.name not in BY_NAME:
        return x
    return runtime.tensor(x, x.dtype.name, copy=not (x.dtype.isnative and x.flags.aligned))


def _placed(x, room):
    room[...] = x
    return room


def _each_axis(x, part):
    return (*(part,) * x.ndim, ...)


def _read_only(x):
    view = x.view()
    view.flags.writeable = False
    return view


def _broadcast(x, axis):
    return np.broadcast_to(x.take([0], axis), x.shape) if x.ndim and x.size else x


# All but the broadcasts keep the values.
LAYOUTS = {
    "dense": lambda x: x,
    "fortran": lambda x: x.copy("F"),
    "reversed": lambda x: _placed(x, np.empty_like(x)[_each_axis(x, slice(None, None, -1))]),
    "stepped": lambda x: _placed(x, np.ones([2 * n for n in x.shape], x.dtype)[_each_axis(x, slice(1, None, 2))]),
    "padded": lambda x: _placed(x, np.ones([n + 3 for n in x.shape], x.dtype)[_each_axis(x, slice(1, -2))]),
    "last two swapped": lambda x: x.mT.copy().mT if x.ndim > 1 else x,
    "first axis broadcast": lambda x: _broadcast(x, 0),
    "last axis broadcast": lambda x: _broadcast(x, -1),
    "unaligned": lambda x: _placed(x, np.ndarray(x.shape, x.dtype, bytearray(x.nbytes + 1), offset=1)),
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "read-only": _read_only,
}

dtypes = st.sampled_from(DTYPES)
_layouts = st.sampled_from(list(LAYOUTS))
_small_sizes = st.sampled_from([2, 3, 1, 5, 4, 2, 3, 1, 7, 0])
sizes = st.sampled_from([2, 1, 0, *around(4, 8, 16, 32, 64, 128, 256)])


@st.composite
def shapes(draw, min_rank=0):
    """At most two axes are long, so that the whole stays small."""
    rank = draw(st.integers(min_rank, 4))
    lengths = [draw(sizes), draw(sizes) % 34, draw(_small_sizes), draw(_small_sizes)]
    return tuple(draw(st.permutations(lengths[:rank])))


@st.composite
def broadcastable_to(draw, shape):
    kept = shape[draw(st.integers(0, len(shape))) :] if draw(st.booleans()) else shape
    return tuple(size if draw(st.integers(0, 3)) < 3 else 1 for size in kept)


@st.composite
def arrays(draw, shape, dtype=None, kinds=("usual", "tied", "non-finite"), make=values):
    array = make(shape, dtype or draw(dtypes), draw(st.sampled_from(kinds)), draw(st.integers(0, 255)))
    return LAYOUTS[draw(_layouts)](array)


def axes_of(shape):
    return st.integers(-len(shape), len(shape) - 1)
