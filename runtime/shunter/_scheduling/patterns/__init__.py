"""Finds the layers that a graph spells out in smaller ops, so that each runs as one kernel.

It works on lowered nodes, where views are strides, composites are expanded and constants are folded. So one pattern
covers the many ways in which exporters and people write a layer. A pattern is tried at a layer's last node, and gives
the same result by other ops, or None.
"""

from collections.abc import Callable
from typing import Any

from shunter._ops.composite import Ops
from shunter._scheduling.fusion import Unfused
from shunter._scheduling.patterns import activations, attention, norms
from shunter._scheduling.patterns.matching import Nodes

Pattern = Callable[[Nodes, Ops, Unfused], Any]
# By the op of the last node.
PATTERNS: dict[str, tuple[Pattern, ...]] = {
    "add": (norms.with_vector, activations.activation),
    "multiply": (norms.with_vector, norms.norm, activations.activation),
    "divide": (norms.norm, attention.softmax, activations.activation),
    "matmul": (attention.attention,),
}
