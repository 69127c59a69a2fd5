"""A tensor runtime that measures which backend is fastest for each op and size, and runs the op there.

The names in `__all__` are the public API. Modules and members that begin with an underscore are private.
"""

import typing as _typing

from shunter import _functions, interop
from shunter._control import cond, nonzero, while_loop
from shunter._errors import (
    ArgumentError,
    BackendUnavailableError,
    DTypeError,
    FormatError,
    LimitError,
    ShapeError,
    ShunterError,
)
from shunter._functions import (
    abs,
    add,
    arange,
    argmax,
    argmin,
    astype,
    attention,
    broadcast_to,
    concat,
    divide,
    equal,
    erf,
    exp,
    full,
    gelu,
    greater,
    greater_equal,
    layer_norm,
    less,
    less_equal,
    log,
    log_softmax,
    matmul,
    max,
    maximum,
    mean,
    min,
    minimum,
    multiply,
    negative,
    norm,
    not_equal,
    pow,
    relu,
    reshape,
    rms_norm,
    sigmoid,
    silu,
    slice,
    sliding_window,
    softmax,
    sqrt,
    subtract,
    sum,
    take,
    tanh,
    topk,
    transpose,
    where,
)
from shunter._ops.gathering import NO_INDEX
from shunter._pipeline import Pipeline
from shunter._runtime import Runtime, default_runtime, save
from shunter._tensor import Tensor

if _typing.TYPE_CHECKING:
    from shunter._client import Client

    def __getattr__(name: str) -> _typing.Callable[..., Tensor]: ...  # an op whose function is generated

else:

    def __getattr__(name: str) -> object:
        # The client needs the file formats, which would add a fifth to the time of `import shunter`.
        if name != "Client":
            raise AttributeError(f"module 'shunter' has no attribute {name!r}")
        from shunter._client import Client

        return Client

    def __dir__() -> list[str]:
        return [*globals(), "Client"]


__version__ = "0.1.0"
__all__ = [
    "NO_INDEX",
    "ArgumentError",
    "BackendUnavailableError",
    "Client",
    "DTypeError",
    "FormatError",
    "LimitError",
    "Pipeline",
    "Runtime",
    "ShapeError",
    "ShunterError",
    "Tensor",
    "abs",
    "add",
    "arange",
    "argmax",
    "argmin",
    "astype",
    "attention",
    "broadcast_to",
    "concat",
    "cond",
    "default_runtime",
    "divide",
    "equal",
    "erf",
    "exp",
    "full",
    "gelu",
    "greater",
    "greater_equal",
    "interop",
    "layer_norm",
    "less",
    "less_equal",
    "log",
    "log_softmax",
    "matmul",
    "max",
    "maximum",
    "mean",
    "min",
    "minimum",
    "multiply",
    "negative",
    "nonzero",
    "norm",
    "not_equal",
    "pow",
    "relu",
    "reshape",
    "rms_norm",
    "save",
    "sigmoid",
    "silu",
    "slice",
    "sliding_window",
    "softmax",
    "sqrt",
    "subtract",
    "sum",
    "take",
    "tanh",
    "topk",
    "transpose",
    "where",
    "while_loop",
]
globals().update(_functions.GENERATED)
__all__ += _functions.GENERATED
