import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.conformance.operands import (
    DTYPES,
    FLOATS,
    LAYOUTS,
    around,
    arrays,
    broadcastable_to,
    edge_values,
    shapes,
    values,
)
from tests.conformance.reference import ELEMENTWISE

UNARY = [op for op, row in ELEMENTWISE.items() if row.arity == 1]
BINARY = [op for op, row in ELEMENTWISE.items() if row.arity == 2]
KINDS = ("usual", "tied", "edge")


@pytest.mark.parametrize("op", ELEMENTWISE)
@given(data=st.data())
def test_any_shapes_strides_and_dtypes(backend, op, data):
    shape = data.draw(shapes())
    operand_shapes = [shape] if op in UNARY else [data.draw(broadcastable_to(shape)) for _ in range(2)]
    backend.check(op, *(data.draw(arrays(each, kinds=KINDS)) for each in operand_shapes))


@pytest.mark.parametrize("op", UNARY)
def test_one_operand_of_every_dtype_and_edge_value(backend, op):
    for dtype in DTYPES:
        backend.check(op, np.concatenate([edge_values(dtype), values(100, dtype), edge_values(dtype)]))


@pytest.mark.parametrize("op", BINARY)
def test_every_pair_of_dtypes_and_edge_values(backend, op):
    for first, second in itertools.product(DTYPES, DTYPES):
        backend.check(op, edge_values(first)[:, None], edge_values(second))


@pytest.mark.parametrize("op", BINARY)
def test_python_numbers_take_the_dtype_of_the_array(backend, op):
    for dtype in DTYPES:
        x = values(19, dtype, "edge")
        for number in (True, 2, 300, 0.1):
            backend.check(op, x, number)
        backend.check(op, -3, x)


@pytest.mark.parametrize("dtype", [name for name in DTYPES if "int" in name])
def test_integer_powers_wrap(backend, dtype):
    exponents = edge_values(dtype)
    backend.check("pow", edge_values(dtype)[:, None], exponents[exponents >= 0])


@pytest.mark.parametrize(("op", "options"), [*((op, {}) for op in UNARY), ("gelu", {"approximate": "tanh"})])
def test_accuracy_over_the_whole_range(backend, op, options):
    backend.check(op, np.arange(2**16, dtype=np.uint16).view(np.float16), **options)
    for dtype, bits in (("float32", "int32"), ("float64", "int64")):
        overflow = np.log(np.finfo(dtype).max)
        sweeps = [np.linspace(-reach, reach, 8001, dtype=dtype) for reach in (1, 12, 1.2 * overflow)]
        backend.check(op, np.concatenate([*sweeps, values(8000, bits).view(dtype), edge_values(dtype)]), **options)


@pytest.mark.parametrize("dtype", ["int8", "float16", "float32", "float64"])
def test_lengths_around_vectors_and_blocks(backend, dtype):
    for length in backend.affordable([*range(1, 19), *around(32, 64, 1024, 2048, 4096, 8192), 100_003]):
        backend.check("add", values(length, dtype), values(length, dtype, seed=1))
        backend.check("tanh", values(length, dtype))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_across_several_tiles(backend, layout):
    cases = [(33, 129), (65, 127), (130, 257), (3, 2049), (2500, 3), (5, 34, 131)]
    for shape, dtype in zip(backend.affordable(cases), itertools.cycle(["float32", "int8", "float64", "float16"])):
        x = LAYOUTS[layout](values(shape, dtype))
        backend.check("subtract", x, values(shape, dtype, seed=1))
        backend.check("astype", x, dtype=dtype)


@given(data=st.data())
def test_where_broadcasts_and_promotes(backend, data):
    shape = data.draw(shapes())
    backend.check("where", *(data.draw(arrays(data.draw(broadcastable_to(shape)), kinds=KINDS)) for _ in range(3)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_where_in_every_dtype(backend, dtype):
    condition, x = values(77, "bool"), values(77, dtype, "edge")
    for other in (values(77, dtype, seed=1), True, 2, -0.0):
        backend.check("where", condition, x, other)
    backend.check("where", x, values(77), 1.5)


@pytest.mark.parametrize("source", DTYPES)
def test_astype_to_every_dtype(backend, source):
    x = np.concatenate([edge_values(source), values(200, source)])
    for target in DTYPES:
        # What a float that does not fit an integer becomes is up to the processor.
        undefined = source in FLOATS and "int" in target
        backend.check(
            "astype", x[(np.abs(x) < 127) & ((x > -1) | (target[0] != "u"))] if undefined else x, dtype=target
        )


@pytest.mark.parametrize("source", ["float32", "float64"])
def test_float16_rounds_to_nearest_even(backend, source):
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    backend.check("astype", halves, dtype=source)
    ties = (halves.astype(source) + np.append(halves[1:].astype(source), 65536).astype(source)) / 2
    backend.check("astype", np.stack([ties, -ties, np.nextafter(ties, 0), np.nextafter(ties, 1e6)]), dtype="float16")


@pytest.mark.parametrize("source", FLOATS)
@pytest.mark.parametrize("target", ["uint8", "uint16", "uint32", "uint64"])
def test_every_float_that_fits_converts_to_an_unsigned_integer(backend, source, target):
    x = np.concatenate([values(200, target), edge_values(target)]).astype("float64")
    x = np.concatenate([x, x + 0.75, [-0.75]])
    x = x[x <= np.finfo(source).max].astype(source)
    backend.check("astype", x[x.astype("float64") < 2.0 ** np.iinfo(target).bits], dtype=target)


@pytest.mark.parametrize("op", ["floor_divide", "remainder", "atan2"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_quotients_of_every_size(backend, op, dtype):
    b = values(1500, dtype, seed=1)
    if dtype == "int32":
        return backend.check(op, values(1500, dtype), b >> np.arange(1500, dtype=dtype) % 31)
    for bits in (0, 5, *around(np.finfo(dtype).nmant - 1)):
        multiples = b * np.rint(np.linspace(-(2.0**bits), 2.0**bits, b.size, dtype=dtype))
        backend.check(op, np.stack([multiples, np.nextafter(multiples, 0), multiples + values(1500, dtype)]), b)


@pytest.mark.parametrize("op", ["sin", "cos"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sines_of_many_turns(backend, op, dtype):
    backend.check(op, np.geomspace(1, 1e8, 8000, dtype=dtype))
    backend.check(op, (np.arange(-2000, 2000) * 601 * (np.pi / 2)).astype(dtype))
