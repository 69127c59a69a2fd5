"""The protocol's names for dtypes."""

import numpy as np

from shunter.serving import DTYPES, DType, parse_dtype

_KINDS = {"i": "INT", "u": "UINT", "f": "FP"}
NAMES = {dtype: "BOOL" if dtype.kind == "b" else f"{_KINDS[dtype.kind]}{8 * dtype.itemsize}" for dtype in DTYPES}
HELD: dict[str, DType] = {name: dtype for dtype, name in NAMES.items()} | {"BF16": parse_dtype("float32")}
SENT = {name: dtype.newbyteorder("<") for name, dtype in HELD.items()} | {"BF16": np.dtype("<u2")}
