"""One small call of each op in each dtype."""

from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter import _runtime
from shunter._ops import OPS
from tests.conformance.composite_table import COMPOSITES, SCALAR_COMPOSITES, function_of
from tests.conformance.operands import FLOATS, as_operand, values
from tests.conformance.reference import ELEMENTWISE, REFERENCES, VIEWS, RefusedError

_SCALAR = ELEMENTWISE | SCALAR_COMPOSITES
# NumPy refuses these too.
UNDEFINED = {(op, "bool") for op in ("subtract", "negative", "sign")} | {
    (op, dtype) for op in _SCALAR if op.startswith("bitwise") for dtype in FLOATS
}
# On a GPU each of these needs fused kernels of its own, which the software drivers are slow to build.
MADE_OF_OTHERS = [*(op for op in COMPOSITES if op not in (*VIEWS, "full", "arange", "pad")), *SCALAR_COMPOSITES]
PRIMITIVE = [op for op in OPS if op not in MADE_OF_OTHERS]


def arguments_for(op, dtype):
    x, y = (values((5, 5), dtype, "tied", seed) for seed in (0, 1))
    indices = values((5, 3), "int64", "tied")
    others = {
        "astype": (x, "float16" if dtype == "float32" else "float32"),
        "attention": (x, y, x),
        "concat": ([x, y],),
        "cumulative_prod": (x, 0),
        "cumulative_sum": (x, 1),
        "first_nonzero": (x, 9),
        "matmul": (x, y),
        "reshape": (x, (25,)),
        "scatter": (x, indices, y[:, :3], 1, "maximum"),
        "take": (x, np.array([4, 0])),
        "take_along_axis": (x, indices),
        "topk": (x, 2),
        "where": (values((5, 5), "bool"), x, y),
    }
    if op in COMPOSITES:
        return COMPOSITES[op].calls(x, y)[0]
    others |= {"broadcast_to": (x, (2, 5, 5)), "sliding_window": (x, 2)}
    return others.get(op) or (x, y)[: _SCALAR[op].arity if op in _SCALAR else 1], {}


def check_op(runtime, backend, op, dtype, has_float64=True):
    """It runs on that backend and is right. The one excuse is a device without float64, which has to say so."""
    arguments, keywords = arguments_for(op, dtype)

    def call():
        with patch.object(_runtime, "_default", runtime), runtime.use(backend):
            results = function_of(op)(*as_operand(runtime, list(arguments)), **keywords)
        return results if isinstance(results, tuple) else (results,)

    if (op, dtype) in UNDEFINED:
        with pytest.raises(RefusedError):
            REFERENCES[op](*arguments)
        with pytest.raises(shunter.DTypeError):
            call()
        return
    with np.errstate(all="ignore"):
        expected = REFERENCES[op](*arguments, **keywords)
    expected = expected if isinstance(expected, tuple) else (expected,)
    dtypes = [x.dtype.name for x in (*arguments, expected[0]) if hasattr(x, "dtype")]
    if not has_float64 and op not in VIEWS and ("float64" in dtypes or op == "linspace"):
        with pytest.raises(shunter.BackendUnavailableError, match="no float64"):
            call()
        return
    for result, wanted in zip(call(), expected, strict=True):
        assert op in VIEWS or result.backend == backend, f"{op} of {dtype} ran on {result.backend}"
        assert not (fault := wanted.fault_in(result.numpy())), f"{op} of {dtype}: {fault}"
