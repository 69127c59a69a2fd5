"""Finds where positions along one axis, such as a search's hits, look up rows of a ref, such as their ids."""

from collections.abc import Iterator
from typing import NamedTuple

from shunter._graph import Argument, Ref
from shunter._graph.builder import GraphBuilder
from shunter._ops.elementwise import ASTYPE
from shunter._ops.gathering import Take
from shunter._ops.views import View
from shunter._sizes import Size

_GIVE_POSITIONS = ("topk", "argmax", "argmin", "argsort")
_GUARDS = ("maximum", "where")  # as replace a place that could not be filled


class Lookup(NamedTuple):
    ref: str
    axis: int
    positions: int  # the length of the axis that they come from


def lookups(builder: GraphBuilder) -> Iterator[Lookup]:
    """Shape rules cannot tell that such a ref is too short, since only some values of the indices would show it."""
    lengths: dict[Argument, int] = {}
    for step in builder.steps:
        if step.op.name in _GUARDS and (known := [lengths[x] for x in step.arguments if x in lengths]):
            lengths[step.out[0]] = known[0]
        x, indices = step.keywords.get("x"), step.keywords.get("indices")
        if not isinstance(x, str | Ref):
            continue
        options = {option.name: value for option, value in zip(step.op.options, step.options, strict=False)}
        shape, axis = builder.type_of(x).shape, options.get("axis")
        if step.op.name in _GIVE_POSITIONS and shape and (isinstance(axis, int) or len(shape) == 1):
            if not isinstance(length := shape[axis or 0], Size):
                lengths[step.out[-1]] = length
        elif (isinstance(step.op, View) or step.op is ASTYPE) and x in lengths:
            lengths[step.out[0]] = lengths[x]
        elif isinstance(step.op, Take) and isinstance(x, Ref) and indices in lengths and isinstance(axis, int):
            yield Lookup(x.name, axis, lengths[indices])
