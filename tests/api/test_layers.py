"""The arguments of attention and the norms. tests/conformance checks their values."""

import numpy as np
import pytest

import shunter
from shunter import ArgumentError, DTypeError, ShapeError
from shunter._native import replay
from shunter._ops import OPS

X = np.ones((2, 3), "float32")


@pytest.mark.parametrize(
    ("op", "names"),
    [
        ("layer_norm", ("x",)),
        ("layer_norm", ("x", "weight")),
        ("layer_norm", ("x", "bias")),
        ("layer_norm", ("x", "weight", "bias")),
        ("rms_norm", ("x", "weight")),
        ("attention", ("q", "k", "v")),
        ("attention", ("q", "k", "v", "mask")),
    ],
)
def test_bound_operands_keep_their_names_and_a_repeated_call_is_native(op, names):
    definition = OPS[op]
    with shunter.Runtime(tuning="off", backend="cpu") as rt:
        keywords = {name: rt.randn((1, 1), seed=seed) for seed, name in reversed(list(enumerate(names)))}
        operands, options = definition.bind((), keywords)
        assert [id(operand) for operand in operands] == [id(keywords[name]) for name in names]
        for form in (options, definition.settle(options)):
            assert definition.operand_names(len(operands), form) == names
        first = getattr(shunter, op)(**keywords)
        assert replay(definition, operands, options, definition.size_options).item() == first.item()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: shunter.attention(X[0], X, X), ShapeError, "q is a vector of 3.*reshape"),
        (lambda: shunter.attention(X, X.T, X.T), ShapeError, "k is 3x2.*same width"),
        (lambda: shunter.attention(X, X, X.T), ShapeError, "row for each key, but have 2 and 3"),
        (lambda: shunter.attention([X] * 2, [X] * 3, X), ShapeError, "batch sizes do not broadcast"),
        (lambda: shunter.attention(X, X, X, X > 0), ShapeError, "mask is 2x3.*scores, 2x2"),
        (lambda: shunter.attention(X, X, X, [1, 0]), DTypeError, "int64, which is ambiguous; give booleans"),
        (lambda: shunter.attention(X, X, X, scale=np.inf), ArgumentError, "scale must be a finite number"),
        (lambda: shunter.layer_norm(1.0), ShapeError, "no last axis"),
        (lambda: shunter.layer_norm(X, bias=X[:, 0]), ShapeError, "x is 2x3 and bias is a vector of 2"),
        (lambda: shunter.rms_norm(X, X), ShapeError, "weight must be a vector or a single row of 3"),
        (lambda: shunter.rms_norm(X, eps=-1), ArgumentError, "eps must be at least 0"),
        (lambda: shunter.layer_norm(X, eps=None), ArgumentError, "eps must be a finite number"),
    ],
)
def test_bad_arguments_are_refused_with_the_way_out(call, error, message):
    with pytest.raises(error, match=f"^(attention|layer_norm|rms_norm): .*{message}"):
        call()
