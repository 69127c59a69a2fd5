"""The kernels, in each type that they compute in."""

from shunter._codegen import Source
from shunter._dtypes import FLOAT32, FLOAT64, INT32, INT64, UINT64

_SIGNED_TYPES = (INT32, INT64, FLOAT32, FLOAT64)  # for sums and products, which have the same bits when unsigned
_EVERY_TYPE = (*_SIGNED_TYPES, UINT64)
# All that the planner can ask for.
SOURCES = (
    *(Source(name, dtype) for name in ("map", "take", "scatter", "fold", "arg_fold") for dtype in _EVERY_TYPE),
    *(Source(name, dtype) for name in ("leaders", "select", "sort", "pick") for dtype in _EVERY_TYPE),
    *(Source(name, dtype) for name in ("matmul", "matvec") for dtype in _SIGNED_TYPES),
    *(Source("map", dtype, stores_float64=True) for dtype in (INT32, INT64, UINT64, FLOAT32)),
    *(Source("scan", dtype) for dtype in (INT64, FLOAT32, FLOAT64)),
    Source("softmax", FLOAT32),
    Source("softmax", FLOAT64),
    *(Source(name, dtype) for name in ("norm", "attention", "attention_finish") for dtype in (FLOAT32, FLOAT64)),
    Source("quantized_matvec", FLOAT32),
    Source("merge", INT64),
    Source("sgemm", FLOAT32),
    *(Source("chain", dtype, fused=True) for dtype in (FLOAT32, FLOAT64)),
    *(Source("fold", dtype, fused=True) for dtype in (INT64, UINT64, FLOAT32, FLOAT64)),
    *(Source(name, dtype, fused=True) for name in ("matmul", "matvec") for dtype in _SIGNED_TYPES),
    Source("sgemm", FLOAT32, fused=True),
)
