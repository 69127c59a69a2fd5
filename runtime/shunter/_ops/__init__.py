"""Each op once: its arguments, its shape and dtype rule, and what it costs."""

from types import ModuleType

from shunter._errors import ArgumentError, suggest
from shunter._ops.along_axis import FOLDS, SOFTMAXES, SORTS
from shunter._ops.axis_views import AXIS_VIEWS
from shunter._ops.base import INNER_OPS, OPS, Op
from shunter._ops.bisect import BISECT
from shunter._ops.composite import Composite
from shunter._ops.composites import (
    contraction,
    convolution,
    creation,
    linalg,
    manipulation,
    random,
    scalar,
    searching,
    statistics,
)
from shunter._ops.elementwise import ELEMENTWISE
from shunter._ops.gathering import GATHERING
from shunter._ops.layers import LAYERS
from shunter._ops.matmul import MATMUL
from shunter._ops.quantized import QUANTIZED_MATMUL, quantized_take
from shunter._ops.views import INDEX, NARROW, VIEWS
from shunter._ops.windows import CONVOLVE, POOL
from shunter._ops.writes import ASSIGN, ASSIGN_AT

__all__ = ["FAMILIES", "INNER_OPS", "OPS", "find_op"]
_INNER = (
    INDEX,
    NARROW,
    ASSIGN,
    ASSIGN_AT,
    BISECT,
    CONVOLVE,
    POOL,
    QUANTIZED_MATMUL,
    quantized_take,
    creation.ramp,
    manipulation.flat_index,
    manipulation.repeat_each,
)
INNER_OPS.update(
    (op.name, op)
    for op in (*_INNER, searching.at_least_one, searching.bin_totals, searching.extreme, searching.not_negative)
)


def _family(*members: Op | ModuleType) -> tuple[Op, ...]:
    """A module stands for its composites. One that extends another op takes that one's place."""
    ops: dict[str, Op] = {}
    for member in members:
        own = [member] if isinstance(member, Op) else [x for x in vars(member).values() if isinstance(x, Composite)]
        ops |= {op.name: op for op in own if op.name not in INNER_OPS}
    return tuple(ops.values())


# As lists of ops show them to users.
FAMILIES = {
    "Matmul, softmax and layers": _family(MATMUL, *SOFTMAXES, *LAYERS),
    "Convolution and pooling": _family(convolution),
    "Sorting and searching": _family(*SORTS, searching),
    "Linear algebra": _family(contraction, linalg),
    "Elementwise": _family(*ELEMENTWISE, scalar),
    "Reductions and scans": _family(*FOLDS, statistics),
    "Gathering and joining": _family(*GATHERING, manipulation),
    "Views": _family(*VIEWS, *AXIS_VIEWS),
    "New tensors": _family(creation, random),
}
OPS.update((op.name, op) for family in FAMILIES.values() for op in family)


def find_op(name: str) -> Op:
    if isinstance(name, str) and name in OPS:
        return OPS[name]
    if isinstance(name, str) and name.removeprefix("linalg.") in linalg.FACTORIZATIONS:
        raise linalg.only_eagerly(name)
    raise ArgumentError(
        f"there is no op {name!r:.80}; {suggest(str(name), OPS, otherwise='shunter run --help lists them')}"
    )
