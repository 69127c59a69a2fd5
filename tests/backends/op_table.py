"""One small call of each op in each dtype."""

from unittest.mock import patch

import numpy as np
import pytest

import shunter
from shunter import _runtime
from tests.conformance.operands import FLOATS, as_operand, values
from tests.conformance.reference import COMPOSITES, ELEMENTWISE, REFERENCES, VIEWS, RefusedError

# NumPy refuses these too.
UNDEFINED = {("subtract", "bool"), ("negative", "bool")} | {
    (op, dtype) for op in ELEMENTWISE if op.startswith("bitwise") for dtype in FLOATS
}


def arguments_for(op, dtype):
    x, y = (values((5, 5), dtype, "tied", seed) for seed in (0, 1))
    indices = values((5, 3), "int64", "tied")
    others = {
        "arange": (2, dtype),
        "astype": (x, "float16" if dtype == "float32" else "float32"),
        "attention": (x, y, x),
        "concat": ([x, y],),
        "cumulative_prod": (x, 0),
        "cumulative_sum": (x, 1),
        "first_nonzero": (x, 9),
        "full": ((5, 5), 1, dtype),
        "matmul": (x, y),
        "pad": (x, 1),
        "reshape": (x, (25,)),
        "scatter": (x, indices, y[:, :3], 1, "maximum"),
        "take": (x, np.array([4, 0])),
        "take_along_axis": (x, indices),
        "topk": (x, 2),
        "where": (values((5, 5), "bool"), x, y),
    }
    if op in COMPOSITES:
        return COMPOSITES[op].cases(x, y)[0]
    others |= {"broadcast_to": (x, (2, 5, 5)), "sliding_window": (x, 2)}
    return others.get(op) or (x, y)[: ELEMENTWISE[op].arity if op in ELEMENTWISE else 1]


def check_op(runtime, backend, op, dtype, has_float64=True):
    """It runs on that backend and is right. The one excuse is a device without float64, which has to say so."""
    arguments = arguments_for(op, dtype)

    def call():
        with patch.object(_runtime, "_default", runtime), runtime.use(backend):
            results = getattr(shunter, op)(*as_operand(runtime, list(arguments)))
        return results if isinstance(results, tuple) else (results,)

    if (op, dtype) in UNDEFINED:
        with pytest.raises(RefusedError):
            REFERENCES[op](*arguments)
        with pytest.raises(shunter.DTypeError):
            call()
        return
    with np.errstate(all="ignore"):
        expected = REFERENCES[op](*arguments)
    expected = expected if isinstance(expected, tuple) else (expected,)
    dtypes = [x.dtype.name for x in (*arguments, expected[0]) if hasattr(x, "dtype")]
    if not has_float64 and op not in VIEWS and "float64" in dtypes:
        with pytest.raises(shunter.BackendUnavailableError, match="no float64"):
            call()
        return
    for result, wanted in zip(call(), expected, strict=True):
        assert op in VIEWS or result.backend == backend, f"{op} of {dtype} ran on {result.backend}"
        assert not (fault := wanted.fault_in(result.numpy())), f"{op} of {dtype}: {fault}"
