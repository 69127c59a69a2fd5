"""However an expression is simplified, written or renamed, it has the value that Python's integers give."""

import itertools
import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

import shunter
from shunter._sizes import Size, equal, exact_quotient, filled_in, maximum, minimum, named
from shunter._sizes.text import parse_size, renamer

NAMES = {name: named(name) for name in "ab"}
FUNCTIONS = [
    *((f, f) for f in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, operator.lt)),
    (minimum, min),
    (maximum, max),
    (equal, operator.eq),
]
TREES = st.recursive(
    st.sampled_from(["a", "b", "a", "b", -3, -1, 0, 1, 2, 4]),
    lambda parts: st.tuples(st.sampled_from(FUNCTIONS), parts, parts),
    max_leaves=10,
)
CALLS = [dict(zip("ab", values, strict=True)) for values in itertools.product((0, 1, 2, 5, 12), repeat=2)]


def value_of(tree, names, side):
    if isinstance(tree, tuple):
        return tree[0][side](value_of(tree[1], names, side), value_of(tree[2], names, side))
    return names.get(tree, tree)


def check_tree(tree):
    try:
        size = value_of(tree, NAMES, 0)
    except ZeroDivisionError:
        size = None
    for call in CALLS:
        try:
            expected = value_of(tree, call, 1)
        except ZeroDivisionError:
            continue
        assert filled_in(size, call) == expected
        if isinstance(size, Size):
            assert size.bounds[0] <= expected <= size.bounds[1]
            assert filled_in(parse_size(str(size), NAMES), call) == expected
            swapped = renamer({"a": NAMES["b"], "b": call["b"]}).fill(size)
            assert filled_in(swapped, {"b": call["a"]}) == expected


@given(st.lists(TREES, min_size=8, max_size=8))
def test_an_expression_has_pythons_value(trees):
    for tree in trees:
        check_tree(tree)


def test_a_product_is_divided_exactly_by_its_factor():
    a, b = NAMES.values()
    assert exact_quotient(6 * (a + 1) * (b + a), 2 * (a + b)) is 3 * a + 3
    assert exact_quotient(a * b + 1, b) is None
    assert exact_quotient(a + 2, a + 1) is None


def test_broadcast_with_a_number_is_refused(rt):
    step = {"op": "arange", "stop": "broadcast(n, 2)", "out": "y"}
    with pytest.raises(shunter.ShunterError, match="broadcast takes named sizes"):
        rt.load_pipeline({"version": 2, "inputs": {"x": {"shape": ["n"]}}, "steps": [step], "outputs": "y"})
