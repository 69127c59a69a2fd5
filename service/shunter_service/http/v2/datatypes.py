"""The protocol's names for dtypes."""

import numpy as np

from shunter._dtypes import DTYPES, FLOAT32, DType, widened_dtype

_OWN: dict[str, DType] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
}
NAMES = {dtype: name for name, dtype in _OWN.items() if dtype in DTYPES}
# NumPy has no bfloat16. It is read as its bits, which are the upper half of a float32.
SENT = _OWN | {"BF16": _OWN["UINT16"]}
HELD = {name: widened_dtype(dtype) for name, dtype in _OWN.items()} | {"BF16": FLOAT32}
