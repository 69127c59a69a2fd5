"""Where a tensor's number of axes depends on the call, as after PyTorch's `squeeze` of a batch that may be 1.

A graph's ranks are fixed. So all that follows is read once for each answer, as the two branches of a `cond`.
"""

from collections.abc import Callable, Sequence
from functools import partial

from shunter._dtypes import BOOL, INT64, Shape
from shunter._errors import ContentError, ShapeError
from shunter._graph import Block
from shunter._onnx.steps import Steps, UndecidedError, value_of
from shunter._ops.composite import Placeholder
from shunter._sizes import Size, equal, filled_in, names_in


def in_both_cases(
    ops: Steps, condition: Placeholder, rest: Callable[[], Sequence[Placeholder]], are_outputs: bool
) -> Sequence[Placeholder]:
    """What `rest` gives. A case in which it cannot be read is refused when a call meets it."""

    def given(holds: bool) -> Sequence[Placeholder]:
        outer, ops.decided = ops.decided, ops.decided | {value_of(condition): holds}
        try:
            return rest()
        finally:
            ops.decided = outer

    def only(holds: bool) -> Sequence[Placeholder]:
        (size,) = ops.integers(condition.astype(BOOL).astype(INT64))
        ops.builder.require(size if holds else equal(size, 0))
        return given(holds)

    if _holds_unless_empty(ops, condition):
        return only(True)
    blocks, errors, step_count = dict[bool, Block](), list[Exception](), ops.builder.step_count
    for holds in (True, False):
        try:
            blocks[holds] = ops.block(partial(given, holds))
        except (ContentError, ShapeError) as error:
            errors.append(error)
        ops.builder.step_count = step_count  # This reading is only a trial.
    if not blocks:
        raise errors[-1]
    if errors:
        return only(*blocks)
    shapes = [(a.shape, b.shape) for a, b in zip(*(x.outputs.values() for x in blocks.values()), strict=True)]
    if not are_outputs and any(len(a) != len(b) for a, b in shapes):
        raise UndecidedError(condition)  # What follows this function or subgraph differs too.

    def alike(holds: bool) -> list[Placeholder]:
        pairs = zip(given(holds), shapes, strict=True)
        return [ops.reshape(x, _with_axes_of(x.shape, max(both, key=len))) for x, both in pairs]

    return ops.cond(condition, partial(alike, True), partial(alike, False))


def is_in_scope(ops: Steps, condition: Placeholder) -> bool:
    """It is not, once the branch or the loop that computed it has ended."""
    if (known := ops.known(condition)) is not None:
        return names_in(known.item()) <= ops.builder.size_names
    return ops.builder.is_tensor(str(ops.argument(condition)))


def _holds_unless_empty(ops: Steps, condition: Placeholder) -> bool:
    """As `min(1, n) == 1` does, for `x[:1].squeeze(0)`."""
    known = ops.known(condition)
    if known is None or not isinstance(size := known.item(), Size):
        return False
    return all(filled_in(size, dict.fromkeys(names_in(size), value)) for value in (1, 2, 1000))


def _with_axes_of(shape: Shape, longer: Shape) -> Shape:
    """With a 1 for each axis that it lacks."""
    left, result = list(shape), list[int]()
    for at, size in enumerate(longer):
        is_kept = left and (left[0] == size or len(left) == len(longer) - at)
        result.append(left.pop(0) if is_kept else 1)
    return tuple(result)
