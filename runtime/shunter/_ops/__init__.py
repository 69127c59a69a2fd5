"""Each op once: its arguments, its shape and dtype rule, and what it costs."""

from shunter._errors import ArgumentError, suggest
from shunter._ops.along_axis import ALONG_AXIS
from shunter._ops.base import OPS, Op
from shunter._ops.composite import COMPOSITES
from shunter._ops.composites import FLAT_INDEX
from shunter._ops.elementwise import ELEMENTWISE
from shunter._ops.gathering import GATHERING
from shunter._ops.layers import LAYERS
from shunter._ops.matmul import MATMUL
from shunter._ops.movement import MOVEMENT
from shunter._ops.views import INDEX, VIEWS
from shunter._ops.writes import WRITES

__all__ = ["INDEXING_OPS", "OPS", "find_op"]
OPS.update(
    (op.name, op) for op in (MATMUL, *ELEMENTWISE, *ALONG_AXIS, *LAYERS, *GATHERING, *MOVEMENT, *VIEWS, *COMPOSITES)
)
# These have no function or route of their own, but may be steps of a graph.
INDEXING_OPS: dict[str, Op] = {op.name: op for op in (INDEX, FLAT_INDEX, *WRITES.values())}


def find_op(name: str) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    raise ArgumentError(f"there is no op {name!r:.80}; {suggest(str(name), OPS)}")
