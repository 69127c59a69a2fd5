"""Sizes that change from call to call, as exact expressions.

An expression that is constant is a plain int, and every function here takes both. So one shape rule serves numbers and
names alike. To the type checker, a Size is an int too.

A condition is an expression that is 1 or 0. `==` only tells whether two expressions are written alike; `equal` gives
the condition.
"""

from shunter._sizes.cases import Case, assume, fixed, same
from shunter._sizes.evaluation import Values, atoms_in_order, filled_in, names_in, sizes_in
from shunter._sizes.expressions import (
    Atom,
    Size,
    broadcast,
    choose,
    equal,
    exact_quotient,
    is_certain,
    maximum,
    minimum,
    named,
)

__all__ = [
    "Atom",
    "Case",
    "Size",
    "Values",
    "assume",
    "atoms_in_order",
    "broadcast",
    "choose",
    "equal",
    "exact_quotient",
    "filled_in",
    "fixed",
    "is_certain",
    "maximum",
    "minimum",
    "named",
    "names_in",
    "same",
    "sizes_in",
]
