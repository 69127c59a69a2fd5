"""RNN, GRU and LSTM. The inputs of all times meet their weights in one matmul, before the loop."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from shunter._dtypes import INT64
from shunter._onnx.operators import elementwise
from shunter._onnx.operators.control import scanned
from shunter._onnx.operators.indexing import reverse_sequence
from shunter._onnx.operators.table import X, chosen, operator
from shunter._onnx.steps import Steps

Activation = Callable[[Any], Any]
# Each with the defaults of its alpha and beta, if it has them.
_ACTIVATIONS: dict[str, tuple[Callable[..., Any], tuple[float, ...]]] = {
    "relu": (lambda ops, x: ops.relu(x), ()),
    "tanh": (lambda ops, x: ops.tanh(x), ()),
    "sigmoid": (lambda ops, x: ops.sigmoid(x), ()),
    "softsign": (lambda ops, x: x / (1 + ops.abs(x)), ()),
    "softplus": (elementwise.softplus, ()),
    "affine": (lambda ops, x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda ops, x, alpha, beta: ops.tanh(x * beta) * alpha, (1.0, 1.0)),
    "thresholdedrelu": (lambda ops, x, alpha: ops.where(x > alpha, x, 0), (1.0,)),
    "leakyrelu": (elementwise.leaky_relu, (0.01,)),
    "hardsigmoid": (elementwise.hard_sigmoid, (0.2, 0.5)),
    "elu": (elementwise.elu, (1.0,)),
}


def _activations(
    ops: Steps, names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    given = {"alpha": iter(alphas), "beta": iter(betas)}
    for name in names:
        function, defaults = chosen("an activation", name.lower(), _ACTIVATIONS)
        yield partial(function, ops, **{key: next(given[key], x) for key, x in zip(given, defaults, strict=False)})


def _recurrent(
    ops: Steps,
    cell: Callable[..., list[Any]],
    usual: Sequence[str],
    x: X,
    weights: X,
    recurrence: X,
    bias: X | None,
    lengths: X | None,
    initial: Sequence[X | None],
    *,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> list[Any]:
    """`cell` takes the direction's number, its activations, the input's term, the recurrence's weights and bias, and
    the state, whose first part is the output."""
    backward = chosen("direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]})
    functions = list(_activations(ops, activations or [*usual] * 2, activation_alpha, activation_beta))
    x = ops.moveaxis(x, 1, 0) if layout else x
    (times, batch, _), (_, width, hidden) = x.shape, recurrence.shape
    bias = bias or ops.zeros((len(backward), 2 * width), x.dtype)

    def turned(y: X) -> Any:
        return reverse_sequence(ops, y, lengths.astype(INT64)) if lengths else ops.flip(y, (0,))

    def clipped(function: Activation) -> Activation:
        return function if clip is None else lambda y: function(ops.clip(y, -clip, clip))

    def one_way(side: int) -> list[Any]:
        terms = ops.matmul(turned(x) if backward[side] else x, ops.matrix_transpose(weights[side])) + bias[side, :width]
        own = functions[side * len(usual) :][: len(usual)]
        step = partial(
            cell, side, own, list(map(clipped, own)), ops.matrix_transpose(recurrence[side]), bias[side, width:]
        )

        def turn(time: X, *state: X) -> list[Any]:
            new = step(ops.take(terms, time), *state)
            if not lengths:
                return [*new, new[0]]
            is_inside = time < lengths[:, None]
            return [*map(partial(ops.where, is_inside), new, state), ops.where(is_inside, new[0], 0)]

        first = [(y[:, side] if layout else y[side]) if y else ops.zeros((batch, hidden), x.dtype) for y in initial]
        *last, outputs = scanned(ops, times, first, turn)
        outputs = ops.reshape(outputs, (times, batch, hidden))
        return [turned(outputs) if backward[side] else outputs, *(ops.reshape(y, (batch, hidden)) for y in last)]

    outputs, *states = zip(*map(one_way, range(len(backward))), strict=True)
    stacked = ops.stack(list(outputs), 1)
    return [ops.moveaxis(stacked, 2, 0) if layout else stacked, *(ops.stack(list(each), layout) for each in states)]


def _gates(x: X, count: int) -> list[X]:
    width = x.shape[-1] // count
    return [x[..., at * width : (at + 1) * width] for at in range(count)]


@operator("RNN")
def rnn(
    ops: Steps, x: X, w: X, r: X, b: X | None = None, lengths: X | None = None, h: X | None = None, **rest: Any
) -> Any:
    def cell(side: int, _: Any, functions: Sequence[Activation], weights: X, bias: X, term: X, h: X) -> list[Any]:
        return [functions[0](ops.matmul(h, weights) + bias + term)]

    return _recurrent(ops, cell, ["tanh"], x, w, r, b, lengths, [h], **rest)


@operator("GRU")
def gru(
    ops: Steps,
    x: X,
    w: X,
    r: X,
    b: X | None = None,
    lengths: X | None = None,
    h: X | None = None,
    *,
    linear_before_reset: int = 0,
    **rest: Any,
) -> Any:
    def cell(side: int, _: Any, functions: Sequence[Activation], weights: X, bias: X, term: X, h: X) -> list[Any]:
        (f, g), end = functions, 2 * h.shape[-1]
        update, reset = _gates(f(ops.matmul(h, weights[:, :end]) + bias[:end] + term[:, :end]), 2)
        recurring = ops.matmul(h if linear_before_reset else reset * h, weights[:, end:]) + bias[end:]
        new = g((reset * recurring if linear_before_reset else recurring) + term[:, end:])
        return [(1 - update) * new + update * h]

    return _recurrent(ops, cell, ["sigmoid", "tanh"], x, w, r, b, lengths, [h], **rest)


@operator("LSTM")
def lstm(
    ops: Steps,
    x: X,
    w: X,
    r: X,
    b: X | None = None,
    lengths: X | None = None,
    h: X | None = None,
    c: X | None = None,
    peepholes: X | None = None,
    *,
    input_forget: int = 0,
    **rest: Any,
) -> Any:
    def cell(
        side: int,
        unclipped: Sequence[Activation],
        functions: Sequence[Activation],
        weights: X,
        bias: X,
        term: X,
        h: X,
        c: X,
    ) -> list[Any]:
        def gate(sums: X, which: int, seen: X) -> Any:
            return functions[0](sums + _gates(peepholes[side], 3)[which] * seen if peepholes else sums)

        entering, leaving, forgetting, new = _gates(ops.matmul(h, weights) + bias + term, 4)
        admitted = gate(entering, 0, c)
        c = (1 - admitted if input_forget else gate(forgetting, 2, c)) * c + admitted * functions[1](new)
        return [gate(leaving, 1, c) * unclipped[2](c), c]

    return _recurrent(ops, cell, ["sigmoid", "tanh", "tanh"], x, w, r, b, lengths, [h, c], **rest)
