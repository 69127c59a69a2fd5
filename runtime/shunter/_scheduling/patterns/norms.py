"""layer_norm and rms_norm: first the bare one, and then its weight and its bias as they follow."""

import math
from typing import Any

from shunter._ops.along_axis import FoldCall
from shunter._ops.composite import Ops, Placeholder
from shunter._ops.layers import NormCall
from shunter._scheduling import Value
from shunter._scheduling.fusion import Term, Unfused
from shunter._scheduling.patterns.matching import Nodes, both_orders, fills, number_in, scaled
from shunter._scheduling.terms import same_shape
from shunter._sizes import Size


def norm(nodes: Nodes, ops: Ops, node: Unfused) -> Any:
    for x, factor in both_orders(node):
        root = _under_the_root(nodes, factor, is_inverse=node.call.op.name == "multiply")
        if root is None or not isinstance(x, Value) or not fills(x, node):
            continue
        variance, eps = _without_eps(nodes, root)
        squares = _averaged(nodes, variance)
        if squares is None or not _is_square_of(nodes, squares, x) or not _is_for_each_row(factor, x):
            continue
        difference = nodes.exactly(x, "subtract")
        if difference and _is_mean_of(nodes, *difference.inputs):
            return ops.layer_norm(Placeholder(ops, difference.inputs[0]), eps=eps)
        return ops.rms_norm(Placeholder(ops, x), eps=eps)
    return None


def with_vector(nodes: Nodes, ops: Ops, node: Unfused) -> Any:
    name = "weight" if node.call.op.name == "multiply" else "bias"
    for x, vector in both_orders(node):
        bare = nodes.exactly(x, "layer_norm", "rms_norm")
        if not (bare and nodes.is_read_once(bare) and fills(x, node) and isinstance(call := bare.call, NormCall)):
            continue
        is_next = name in call.op.optional_operands and not {name, "bias"} & {*call.names}
        is_a_row = isinstance(vector, Value) and vector.layout.rank > 0 and {*vector.layout.shape[:-1]} <= {1}
        if is_next and is_a_row and vector.layout.dtype == x.layout.dtype:
            given = zip((*call.names, name), (*bare.inputs, vector), strict=True)
            return getattr(ops, call.op.name)(**{key: Placeholder(ops, each) for key, each in given}, eps=call.eps)
    return None


def _under_the_root(nodes: Nodes, x: Term, is_inverse: bool) -> Term | None:
    node = nodes.of(x, "sqrt", "pow", "divide")
    if not node:
        return None
    if node.call.op.name == "divide":
        return _under_the_root(nodes, node.inputs[1], not is_inverse) if number_in(node.inputs[0]) == 1 else None
    power = 0.5 if node.call.op.name == "sqrt" else number_in(node.inputs[1])
    return node.inputs[0] if power == (-0.5 if is_inverse else 0.5) else None


def _without_eps(nodes: Nodes, x: Term) -> tuple[Term, float]:
    for variance, other in both_orders(node) if (node := nodes.of(x, "add")) else ():
        if (eps := number_in(other)) is not None and 0 <= eps < math.inf:
            return variance, eps
    return x, 0.0


def _averaged(nodes: Nodes, x: Term) -> Term | None:
    """That of whose rows x is the mean."""
    factor = None
    if (scaling := nodes.of(x, "multiply", "divide")) and (parts := scaled(scaling)):
        x, factor = parts
    node = nodes.of(x, "mean" if factor is None else "sum")
    if not (node and isinstance(node.call, FoldCall) and node.call.axes == (node.inputs[0].layout.rank - 1,)):
        return None
    length = node.inputs[0].layout.shape[-1]
    if factor is not None and (isinstance(length, Size) or not math.isclose(factor * length, 1, rel_tol=1e-15)):
        return None
    return node.inputs[0]


def _is_for_each_row(statistic: Term, x: Term) -> bool:
    return x.layout.rank > 0 and same_shape(statistic.layout.shape, (*x.layout.shape[:-1], 1))


def _is_mean_of(nodes: Nodes, x: Term, mean: Term) -> bool:
    return _averaged(nodes, mean) == x and _is_for_each_row(mean, x)


def _is_square_of(nodes: Nodes, squares: Term, x: Term) -> bool:
    node = nodes.exactly(squares, "multiply", "pow")
    if not node or node.inputs[0] != x or not fills(x, node):
        return False
    return node.inputs[1] == x if node.call.op.name == "multiply" else number_in(node.inputs[1]) == 2
