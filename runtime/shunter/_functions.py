"""The ops as functions. They run on the runtime of their first tensor, or else on the default one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, cast

import numpy as np

from shunter._execution.apply import apply_on, engine_of, with_role, write_out
from shunter._execution.python_data import refuse_a_shape_as_weight
from shunter._native import replay
from shunter._ops import OPS
from shunter._ops.base import REQUIRED, Op
from shunter._ops.layers import ATTENTION, LAYER_NORM, RMS_NORM
from shunter._ops.matmul import MATMUL
from shunter._runtime import default_runtime
from shunter._tensor import Tensor

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_Function = TypeVar("_Function", bound=Callable[..., Any])


class _Unary(Protocol):
    def __call__(self, x: Any, *, out: Any = None) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, a: Any, b: Any, *, out: Any = None) -> Tensor: ...


class _Reduction(Protocol):
    def __call__(self, x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor: ...


def _default_engine() -> Engine:
    return default_runtime()._engine


def _apply(op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...], out: Any = None) -> Tensor:
    result: Tensor | None = replay(op, arguments, options, op.size_options) if out is None else None
    if result is not None:
        return result
    result = apply_on(engine_of(arguments, _default_engine), op, arguments, options, out)
    return cast(Tensor, result if out is None else write_out(op, result, out))


def _documented(function: _Function, name: str | None = None) -> _Function:
    function.__name__ = function.__qualname__ = name or function.__name__
    function.__doc__ = OPS[function.__name__].summary
    return function


def _unary(name: str) -> _Unary:
    op = OPS[name]

    def function(x: Any, *, out: Any = None) -> Tensor:
        result: Tensor | None = replay(op, (x,), (), 0) if out is None else None
        return _apply(op, (x,), (), out) if result is None else result

    return _documented(function, name)


def _binary(name: str) -> _Binary:
    op = OPS[name]

    def function(a: Any, b: Any, *, out: Any = None) -> Tensor:
        result: Tensor | None = replay(op, (a, b), (), 0) if out is None else None
        return _apply(op, (a, b), (), out) if result is None else result

    return _documented(function, name)


def _reduction(name: str) -> _Reduction:
    op = OPS[name]

    def function(x: Any, axis: Any = None, keepdims: bool = False, *, out: Any = None) -> Tensor:
        return _apply(op, (x,), (axis, keepdims), out)

    return _documented(function, name)


add = _binary("add")
subtract = _binary("subtract")
multiply = _binary("multiply")
divide = _binary("divide")
pow = _binary("pow")
maximum = _binary("maximum")
minimum = _binary("minimum")
equal = _binary("equal")
not_equal = _binary("not_equal")
less = _binary("less")
less_equal = _binary("less_equal")
greater = _binary("greater")
greater_equal = _binary("greater_equal")
negative = _unary("negative")
abs = _unary("abs")
exp = _unary("exp")
log = _unary("log")
sqrt = _unary("sqrt")
tanh = _unary("tanh")
erf = _unary("erf")
relu = _unary("relu")
sigmoid = _unary("sigmoid")
silu = _unary("silu")
sum = _reduction("sum")
mean = _reduction("mean")
max = _reduction("max")
min = _reduction("min")
argmax = _reduction("argmax")
argmin = _reduction("argmin")
norm = _reduction("norm")


@_documented
def matmul(
    a: Any,
    b: Any,
    transpose_a: bool = False,
    transpose_b: bool = False,
    dtype: Any = None,
    *,
    out: Any = None,
) -> Tensor:
    return _apply(MATMUL, (a, b), (transpose_a, transpose_b, dtype), out)


@_documented
def gelu(x: Any, approximate: str = "none", *, out: Any = None) -> Tensor:
    return _apply(OPS["gelu"], (x,), (approximate,), out)


@_documented
def where(condition: Any, a: Any, b: Any, *, out: Any = None) -> Tensor:
    return _apply(OPS["where"], (condition, a, b), (), out)


@_documented
def astype(x: Any, dtype: Any, *, out: Any = None) -> Tensor:
    result = _apply(OPS["astype"], (x,), (dtype,), out)
    return with_role(OPS["astype"], (x,), result) if out is None else result


@_documented
def softmax(x: Any, axis: int = -1, *, out: Any = None) -> Tensor:
    return _apply(OPS["softmax"], (x,), (axis,), out)


@_documented
def log_softmax(x: Any, axis: int = -1, *, out: Any = None) -> Tensor:
    return _apply(OPS["log_softmax"], (x,), (axis,), out)


def _refuse_the_width_as_weight(x: Any, weight: int) -> None:
    if type(width := (np.shape(x) or [None])[-1]) is int:
        refuse_a_shape_as_weight((width,), (weight,))


@_documented
def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *, out: Any = None) -> Tensor:
    if type(weight) is int:
        _refuse_the_width_as_weight(x, weight)
    # As `bind` would give them, in a fraction of its time.
    if bias is None:
        operands, present = ((x,), ()) if weight is None else ((x, weight), ("weight",))
        return _apply(LAYER_NORM, operands, (eps, present), out)
    if weight is None:
        return _apply(LAYER_NORM, (x, bias), (eps, ("bias",)), out)
    return _apply(LAYER_NORM, (x, weight, bias), (eps, ("weight", "bias")), out)


@_documented
def rms_norm(x: Any, weight: Any = None, eps: float = 1e-5, *, out: Any = None) -> Tensor:
    if type(weight) is int:
        _refuse_the_width_as_weight(x, weight)
    return _apply(RMS_NORM, (x,) if weight is None else (x, weight), (eps,), out)


@_documented
def attention(
    q: Any, k: Any, v: Any, mask: Any = None, causal: bool = False, scale: float | None = None, *, out: Any = None
) -> Tensor:
    return _apply(ATTENTION, (q, k, v) if mask is None else (q, k, v, mask), (causal, scale), out)


@_documented
def topk(
    x: Any, k: int, axis: int = -1, largest: bool = True, mask: Any = None, *, out: Any = None
) -> tuple[Tensor, Tensor]:
    return cast(
        "tuple[Tensor, Tensor]",
        _apply(OPS["topk"], (x,) if mask is None else (x, mask), (k, axis, largest), out),
    )


@_documented
def take(x: Any, indices: Any, axis: int = 0, fill: float | None = None, *, out: Any = None) -> Tensor:
    return _apply(OPS["take"], (x, indices), (axis, fill), out)


@_documented
def concat(tensors: Sequence[Any], axis: int = 0, *, out: Any = None) -> Tensor:
    return _apply(OPS["concat"], OPS["concat"].spread(tensors), (axis,), out)


@_documented
def reshape(x: Any, shape: Any) -> Tensor:
    return _apply(OPS["reshape"], (x,), (shape,))


@_documented
def transpose(x: Any, axes: Any = None) -> Tensor:
    return _apply(OPS["transpose"], (x,), (axes,))


@_documented
def slice(x: Any, axis: int = 0, start: int | None = None, stop: int | None = None, step: int | None = None) -> Tensor:
    return _apply(OPS["slice"], (x,), (axis, start, stop, step))


@_documented
def broadcast_to(x: Any, shape: Any) -> Tensor:
    return _apply(OPS["broadcast_to"], (x,), (shape,))


@_documented
def sliding_window(x: Any, window: int, axis: int = -1) -> Tensor:
    return _apply(OPS["sliding_window"], (x,), (window, axis))


@_documented
def arange(stop: int, dtype: Any = None) -> Tensor:
    return _apply(OPS["arange"], (), (stop, dtype))


@_documented
def full(shape: Any, value: Any, dtype: Any = None) -> Tensor:
    return with_role(OPS["full"], (), _apply(OPS["full"], (), (shape, value, dtype)))


def _function_of(op: Op) -> Callable[..., Tensor]:
    """Written as source, as dataclasses are, so that it has a real signature and Python itself binds its arguments."""
    defaults = op.parameters()
    parameters = [name if value is REQUIRED else f"{name}=defaults[{name!r}]" for name, value in defaults.items()]
    operands, options = (
        "".join(f"{name}, " for name in names) for names in (op.operands, (x.name for x in op.options))
    )
    lines = [f"def function({', '.join(parameters)}, *, out=None):", f" operands, present = ({operands}), ()"]
    lines += (f" if {x} is not None: operands += ({x},); present += ({x!r},)" for x in op.optional_operands)
    lines.append(f" return apply(op, operands, ({options}{'present,' if op.optional_operands[1:] else ''}), out)")
    names: dict[str, Any] = {"__name__": __name__, "apply": _apply, "defaults": defaults, "op": op}
    exec("\n".join(lines), names)
    return _documented(cast("Callable[..., Tensor]", names["function"]), op.name)


# An op that has no function above gets one from its definition.
GENERATED = {name: _function_of(op) for name, op in OPS.items() if name not in globals()}
globals().update(GENERATED)  # where pickle looks for them
