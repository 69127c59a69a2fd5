"""GELU and SiLU, however their sums and products are ordered.

Each is a polynomial in x and in one function of a polynomial in x. Two spellings are the same if those are.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from shunter._ops.composite import Ops, Placeholder
from shunter._scheduling import Value
from shunter._scheduling.fusion import Term, Unfused
from shunter._scheduling.patterns.matching import Nodes, fills, number_in

# The coefficient of each power of x and of the function.
Polynomial = dict[tuple[int, int], float]
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "pow")
_DEEPEST_AFTER, _DEEPEST_BEFORE = 4, 6  # nodes, from the function
_HALF_OF_BOTH: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_ROOT = math.sqrt(2 / math.pi)
# By the function: what it is given, what is made of it, and the op that this is, with its options.
_FORMS: dict[str, tuple[Polynomial, Polynomial, str, tuple[str, ...]]] = {
    "erf": ({(1, 0): math.sqrt(0.5)}, _HALF_OF_BOTH, "gelu", ()),
    "tanh": ({(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}, _HALF_OF_BOTH, "gelu", ("tanh",)),
    "sigmoid": ({(1, 0): 1.0}, {(1, 1): 1.0}, "silu", ()),
}
_TOLERANCES = {2: 0.0, 4: 3e-7, 8: 1e-15}  # by item size: a few roundings of the constants


def activation(nodes: Nodes, ops: Ops, node: Unfused) -> Any:
    (result,) = node.outputs
    before = (each for x in node.inputs for each in _ancestors(nodes, x, _DEEPEST_AFTER - 1))
    function = next(filter(None, (nodes.exactly(x, *_FORMS) for x in before)), None)
    if not function:
        return None
    inner, outer, name, options = _FORMS[function.call.op.name]
    tolerance = _TOLERANCES[result.layout.dtype.itemsize]
    for x in dict.fromkeys(_ancestors(nodes, function.inputs[0], _DEEPEST_BEFORE)):
        known: dict[Term, Polynomial | None] = {x: {(1, 0): 1.0}, function.outputs[0]: {(0, 1): 1.0}}
        if (
            fills(x, node)
            and _agree(_polynomial(nodes, function.inputs[0], known, _DEEPEST_BEFORE), inner, tolerance)
            and _agree(_of_node(nodes, node, known, _DEEPEST_AFTER), outer, tolerance)
        ):
            return getattr(ops, name)(Placeholder(ops, x), *options)
    return None


def _ancestors(nodes: Nodes, x: Term, depth: int) -> Iterator[Value]:
    if isinstance(x, Value):
        yield x
        if depth and (node := nodes.behind(x, *_ARITHMETIC)):
            for operand in node.inputs:
                yield from _ancestors(nodes, operand, depth - 1)


def _polynomial(nodes: Nodes, x: Term, known: dict[Term, Polynomial | None], depth: int) -> Polynomial | None:
    if (number := number_in(x)) is not None:
        return {(0, 0): number}
    if x not in known:
        node = nodes.exactly(x, *_ARITHMETIC) if depth else None
        known[x] = _of_node(nodes, node, known, depth) if node else None
    return known[x]


def _of_node(nodes: Nodes, node: Unfused, known: dict[Term, Polynomial | None], depth: int) -> Polynomial | None:
    a, b = (_polynomial(nodes, x, known, depth - 1) for x in node.inputs)
    op, number = node.call.op.name, number_in(node.inputs[1])
    if a is None or b is None:
        return None
    if op in ("add", "subtract"):
        sign = 1 if op == "add" else -1
        return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in a.keys() | b.keys()}
    if op == "divide":
        return _product(a, {(0, 0): 1 / number}) if number else None
    if op == "pow":
        return _product(a, a) if number == 2 else _product(_product(a, a), a) if number == 3 else None
    return _product(a, b) if len(a) * len(b) <= 16 else None


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    terms = defaultdict[tuple[int, int], float](float)
    for (first, x), (second, y) in itertools.product(a.items(), b.items()):
        terms[first[0] + second[0], first[1] + second[1]] += x * y
    return terms


def _agree(found: Polynomial | None, wanted: Polynomial, tolerance: float) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], value, rel_tol=tolerance) for powers, value in wanted.items())
