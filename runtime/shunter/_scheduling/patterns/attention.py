"""softmax(q @ k.T, scaled and masked) @ v, and softmax itself.

The kernel gives zeros for a row whose keys are all hidden. Spelled out, such a row is NaN unless the graph replaces
that, or an even mix if its scores were replaced by a finite number. The mask and q are changed so that it stays so.
"""

import math
from collections.abc import Sequence
from typing import Any

from shunter._dtypes import BOOL, Shape
from shunter._ops.along_axis import AxesCall
from shunter._ops.composite import Ops, Placeholder
from shunter._ops.elementwise import ASTYPE
from shunter._ops.matmul import MatmulCall
from shunter._scheduling import Value
from shunter._scheduling.fusion import Term, Unfused
from shunter._scheduling.patterns.matching import Nodes, both_orders, fills, number_in, scaled, seen_alike
from shunter._scheduling.terms import same_shape

_LONGEST_CHAIN = 6
# A score that is replaced by a number can be added to it instead: no weight is left after the first of these, and
# nothing of the score after the second.
_HIDING, _ABSORBING = -1e9, -1e30


def softmax(nodes: Nodes, ops: Ops, node: Unfused) -> Any:
    terms, total = node.inputs
    exp, adding = nodes.exactly(terms, "exp"), nodes.exactly(total, "sum")
    difference = exp and nodes.exactly(exp.inputs[0], "subtract")
    largest = difference and nodes.exactly(difference.inputs[1], "max")
    if not (adding and difference and largest and isinstance(adding.call, AxesCall) and adding.inputs == (terms,)):
        return None
    x, axes = difference.inputs[0], adding.call.axes
    alike = largest.inputs == (x,) and isinstance(largest.call, AxesCall) and largest.call.axes == axes
    if not (alike and len(axes) == 1 and total.layout.rank == difference.inputs[1].layout.rank == x.layout.rank):
        return None
    return ops.softmax(Placeholder(ops, x), axes[0])


def attention(nodes: Nodes, ops: Ops, node: Unfused) -> Any:
    weights, zeroes_nan = _without_nan_guard(nodes, node.inputs[0])
    normalizing = nodes.of(weights, "softmax")
    if not (normalizing and _multiplies_matrices(node) and isinstance(normalizing.call, AxesCall)):
        return None
    shape = normalizing.outputs[0].layout.shape
    is_unshared = nodes.readers[normalizing.outputs[0].buffer] == 1 + zeroes_nan
    if not is_unshared or normalizing.call.axes != (len(shape) - 1,) or node.options[0]:
        return None
    found = _scores(nodes, normalizing.inputs[0], _LONGEST_CHAIN)
    if not found or not shape[-1] > 0:
        return None
    product, changes = found
    stages = [product.outputs[0], *(change.outputs[0] for change, _ in changes), weights, node.inputs[0]]
    if not all(same_shape(x.layout.shape[-2:], shape[-2:]) for x in stages):
        return None
    # The scores may be reshaped on the way, as between [batch * heads, ...] and [batch, heads, ...].
    masked = [change.outputs[0].layout.shape[:-2] for change, _ in changes if change.call.op.name in ("add", "where")]
    batch, last_batch = (masked or [shape[:-2]])[0], node.inputs[0].layout.shape[:-2]
    if not all(same_shape(batch, each) for each in masked) or not same_shape(
        last_batch, node.outputs[0].layout.shape[:-2]
    ):
        return None
    (q, q_scale), (k, k_scale) = (_unscaled(nodes, x) for x in product.inputs)
    q = _in_batch(ops, q, product.options[0], product.outputs[0].layout.shape[:-2], batch)
    k = _in_batch(ops, k, not product.options[1], product.outputs[0].layout.shape[:-2], batch)
    v = _in_batch(ops, node.inputs[1], node.options[1], last_batch, batch)
    q, mask, scale = _masked(ops, q, changes)
    if mask is not None and not zeroes_nan:
        mask = ops.where(ops.equal(ops.max(mask[None], -1, keepdims=True)[0], -math.inf), math.nan, mask)
    return ops.attention(q, k, v, mask, scale=scale * q_scale * k_scale)


def _multiplies_matrices(node: Unfused) -> bool:
    dtype = node.outputs[0].layout.dtype
    return isinstance(node.call, MatmulCall) and all(x.layout.rank > 1 and x.layout.dtype == dtype for x in node.inputs)


def _without_nan_guard(nodes: Nodes, x: Term) -> tuple[Term, bool]:
    """Of where(isnan(weights), 0, weights)."""
    where = nodes.of(x, "where")
    test = where and nodes.behind(where.inputs[0], "not_equal")
    if not (where and test and nodes.is_read_once(where) and where.inputs[0] == test.outputs[0]):
        return x, False
    _, zero, weights = where.inputs
    is_guard = number_in(zero) == 0 and test.inputs == (weights, weights) and fills(weights, where)
    return (weights, True) if is_guard else (x, False)


def _scores(nodes: Nodes, x: Term, depth: int) -> tuple[Unfused, list[tuple[Unfused, Term]]] | None:
    """The product that x comes from, and each node after it with the operand that holds the scores."""
    node = nodes.of(x, "matmul", "multiply", "divide", "add", "where") if depth else None
    if not (node and nodes.is_read_once(node)):
        return None
    op, sources = node.call.op.name, list[Term]()
    if op == "matmul":
        return (node, []) if _multiplies_matrices(node) else None
    if op == "add":
        sources = [scores for scores, _ in both_orders(node)]
    elif op == "where" and node.inputs[0].layout.dtype == BOOL:
        _, a, b = node.inputs
        sources = [scores for scores, fill in ((a, b), (b, a)) if (number_in(fill) or 0) <= _HIDING]
    elif op != "where" and (parts := scaled(node)) and parts[1] > 0:
        sources = [parts[0]]
    for scores in sources:
        if fills(scores, node) and (found := _scores(nodes, scores, depth - 1)):
            changes = [*found[1], (node, scores)]
            masks = [each for each, _ in changes if each.call.op.name in ("add", "where")]
            return None if len(masks) > 1 and any(map(_leaves_scores, masks)) else (found[0], changes)
    return None


def _leaves_scores(node: Unfused) -> bool:
    """Whether it replaces scores by a number that would not absorb them."""
    return node.call.op.name == "where" and any(_ABSORBING < (number_in(x) or 0) <= _HIDING for x in node.inputs[1:])


def _masked(ops: Ops, q: Any, changes: Sequence[tuple[Unfused, Term]]) -> tuple[Any, Any, float]:
    """q, what is added to the scores, and their factor."""
    mask, scale = None, 1.0
    for node, scores in changes:
        if node.call.op.name == "add":
            term = Placeholder(ops, node.inputs[node.inputs[0] == scores])
            mask = term if mask is None else mask + term
        elif node.call.op.name == "where":
            kept = ops.zeros((), q.dtype) if mask is None else mask
            condition, *choices = (kept if x == scores else Placeholder(ops, x) for x in node.inputs)
            mask = ops.where(condition, *choices)
            if _leaves_scores(node):
                q = ops.where(ops.max(mask[None], -1, keepdims=True)[0] < 0, 0, q)
        elif parts := scaled(node):
            mask, scale = None if mask is None else mask * parts[1], scale * parts[1]
    return q, mask, scale


def _unscaled(nodes: Nodes, x: Term) -> tuple[Term, float]:
    """Before it was multiplied by numbers, or copied."""
    scale = 1.0
    while (
        isinstance(x, Value) and (node := nodes.behind(x, "multiply", "divide", "astype")) and nodes.is_read_once(node)
    ):
        source, factor = (node.inputs[0], 1.0) if node.call.op is ASTYPE else scaled(node) or (None, 1.0)
        if not (isinstance(source, Value) and fills(source, node) and 1e-12 < abs(scale * factor) < 1e12):
            break
        if not (earlier := seen_alike(x, node.outputs[0].layout, source)):
            break
        x, scale = earlier, scale * factor
    return x, scale


def _in_batch(ops: Ops, x: Term, transposed: bool, own: Shape, batch: Shape) -> Any:
    matrices = ops.matrix_transpose(Placeholder(ops, x)) if transposed else Placeholder(ops, x)
    if same_shape(own, batch):
        return matrices
    return ops.reshape(ops.broadcast_to(matrices, (*own, *matrices.shape[-2:])), (*batch, *matrices.shape[-2:]))
