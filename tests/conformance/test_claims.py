"""A backend that claims an op with a kernel of its own must answer as the op's definition does."""

from copy import copy

import numpy as np
import pytest

import shunter
from shunter._layout import dense
from shunter._ops import OPS
from shunter._ops.composite import Composite
from shunter._ops.definitions import DEFINITIONS
from shunter._ops.elementwise import ELEMENTWISE
from shunter._ops.views import View
from tests.conformance.operands import NON_FINITE, as_operand, values
from tests.conformance.reference import REFERENCES
from tests.conformance.test_layers import mask_of, qkv, unit
from tests.conformance.test_range import SCALES, rows_of_every_scale

DEFINED = [name for name, op in OPS.items() if type(op.plain) in DEFINITIONS]
# Beside the scalar functions, these are all that a new backend has to have.
PRIMITIVES = {
    *("matmul", "topk", "full", "arange"),
    *("sum", "prod", "mean", "norm", "max", "min", "cumulative_sum", "cumulative_prod"),
    *("take", "take_along_axis", "scatter"),
}
_DTYPES = ("float32", "float64", "float16", "int8", "uint64", "bool")


def _tensors(kind):
    shapes = [(5, 37), (3, 1), (2, 9, 21)]
    return [values(shapes[number % 3], dtype, kind, number) for number, dtype in enumerate(_DTYPES)]


def softmax_cases():
    hidden = np.where(mask_of((4, 9)) & [[True], [True], [True], [False]], 1000 * unit((4, 9)), -np.inf)
    return [(x, number % 2) for number, x in enumerate([*_tensors("non-finite"), hidden])]


def norm_cases():
    yield from ((unit(x.shape, x.dtype), unit((1, x.shape[-1]), "float16", 1)) for x in _tensors("usual"))
    for dtype in SCALES:
        x, largest = rows_of_every_scale(37, dtype), np.finfo(dtype).max
        extreme = [np.full(37, largest), np.resize([largest, largest, -largest], 37)]
        shifted = unit((1, 37), dtype) + 0.1 / np.finfo(dtype).eps
        stray = [np.append(unit(36), last) for last in NON_FINITE]
        for eps in (1e-5, 1e-300):
            yield np.vstack([x, *extreme, shifted, *stray], dtype=dtype), {"eps": eps}
        yield x[:-1], {"eps": 0}


def layer_norm_cases():
    x, vector = unit((5, 37)), unit(37, seed=1)
    return [*norm_cases(), (x, None, vector), (x, vector, unit((), seed=2))]


def attention_cases():
    yield from ((*qkv((2,), 9, 21, 5, 3, dtype), {"causal": dtype != "float32"}) for dtype in _DTYPES[:4])
    q, k, v = qkv((), 9, 21, 5)
    yield q, k[:0], v[:0]
    yield unit((4, 9, 5)), *qkv((2,), 9, 21, 5)[1:], mask_of((4, 1, 21)), {"causal": "lower_right"}
    yield q[:, :0], k[:, :0], np.stack([v, -v]), mask_of((2, 1, 21))
    shown, bad_k, bad_v = mask_of((9, 21)), k.copy(), v.copy()
    shown[4], shown[:, :3], bad_k[:3, 0], bad_v[:3, 1], bad_v[5, 2] = False, False, NON_FINITE, NON_FINITE, np.inf
    yield q, bad_k, bad_v, shown
    yield q, bad_k, bad_v, np.where(shown, 0.5, -np.inf), {"causal": True, "scale": -0.1}


def arg_cases():
    return [(x, (1, None, 0)[number // 2 % 3], number < 3) for number, x in enumerate(_tensors("edge"))]


def sort_cases():
    return [(x, -(number % 2), number < 3) for number, x in enumerate(_tensors("edge"))]


# The arguments of some calls; a dict at the end has those that are given by name.
CASES = {
    "softmax": softmax_cases,
    "log_softmax": softmax_cases,
    "layer_norm": layer_norm_cases,
    "rms_norm": norm_cases,
    "attention": attention_cases,
    "argmax": arg_cases,
    "argmin": arg_cases,
    "sort": sort_cases,
    "argsort": sort_cases,
    "first_nonzero": lambda: [(x, count) for x in _tensors("tied")[::2] for count in (2, x.size + 1)],
    "pad": lambda: [(x, ((1, 2), *[(0, 3)] * (x.ndim - 1)), {"constant_values": 1}) for x in _tensors("edge")],
    "concat": lambda: [([x, x[:, :0], values(x.shape, "int8")], 1) for x in _tensors("edge")],
}


class EagerOps:
    """Gives a definition the ordinary functions, so that its steps run one by one."""

    def __getattr__(self, name):
        return getattr(shunter, name)

    def assign(self, x, value):
        x[...] = value


def by_definition(runtime, op, args, keywords):
    """Before it is rounded to the result's dtype."""
    operands, options = op.bind(args, keywords)
    call = op.describe(tuple(dense(x.dtype, x.shape) for x in operands), op.settle(options))
    return DEFINITIONS[type(op)](EagerOps(), call, *(runtime.tensor(x, x.dtype) for x in operands)).numpy()


def calls_of(op):
    return [(case[:-1], case[-1]) if isinstance(case[-1], dict) else (case, {}) for case in CASES[op]()]


@pytest.fixture(scope="module", params=DEFINED)
def defined(request):
    """An op, and for each of its calls what the reference expects and what the definition gives."""
    op = request.param
    with shunter.Runtime(backend="cpu", threads=1, tuning="off") as runtime, np.errstate(all="ignore"):
        calls = [(args, keywords, REFERENCES[op](*args, **keywords)) for args, keywords in calls_of(op)]
        return op, [(*call, by_definition(runtime, OPS[op].plain, *call[:2])) for call in calls]


def test_every_op_is_a_primitive_or_is_made_of_them():
    rest = {
        name for name, op in OPS.items() if not isinstance(op.plain, View | Composite) and op.plain not in ELEMENTWISE
    }
    assert rest - set(DEFINED) == PRIMITIVES


def test_a_definition_gives_the_reference(defined):
    _, calls = defined
    for number, (_, _, expected, steps) in enumerate(calls):
        assert not expected.fault_in(steps.astype(expected.dtype)), f"case {number}"


def test_a_backend_agrees_with_the_definition(backend, defined):
    if not backend.has_every_op:
        pytest.skip("it has only matmul")
    op, calls = defined
    for number, (args, keywords, expected, steps) in enumerate(calls):
        with backend.using(backend.runtime):
            result = getattr(shunter, op)(*as_operand(backend.runtime, list(args)), **keywords)
        assert result.backend == backend.name
        # The reference's bound, around the definition's values.
        around = copy(expected)
        around.values, around._rounded, around._accepted = steps, steps.astype(expected.dtype), None
        assert not around.fault_in(result.numpy()), f"case {number}"
