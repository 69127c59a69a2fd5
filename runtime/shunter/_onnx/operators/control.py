"""Branches and loops."""

from collections.abc import Callable, Sequence
from typing import Any

from shunter._dtypes import BOOL, INT64, Shape
from shunter._errors import ContentError
from shunter._onnx.operators.table import Ints, Subgraph, X, operator
from shunter._onnx.steps import Steps
from shunter._sizes import names_in


@operator("If")
def if_then_else(ops: Steps, condition: X, *, then_branch: Subgraph, else_branch: Subgraph) -> Any:
    return list(ops.cond(condition, then_branch, else_branch))


def looped(ops: Steps, state: Sequence[X], goes_on: Callable[..., X], body: Callable[..., Sequence[X]]) -> list[Any]:
    """Both functions take the turn's number and the state. The body gives the next state, and then further values.

    The result is the last state, and each of those values stacked over the turns.
    """
    count, outer_sizes = len(state), ops.builder.size_names
    state = [ops.constant(0, INT64), *state]
    # Only a first reading of the body tells what it gives. Its values are kept in a row, beside their shape.
    kinds = list(ops.block(lambda: body(*state)[count:]).outputs.values())
    empty = [x for kind in kinds for x in (ops.zeros((0,), kind.dtype), ops.zeros((len(kind.shape),), INT64))]
    shapes: list[Shape] = []

    def turn(number: X, *rest: X) -> list[Any]:
        results, kept = body(number, *rest[:count]), []
        shapes[:] = [x.shape for x in results[count:]]
        for row, x in zip(rest[count::2], results[count:], strict=True):
            kept += [ops.concat([row, x.flattened()]), ops.vector(x.shape)]
        return [number + 1, *results[:count], *kept]

    number, *last = ops.while_loop([*state, *empty], lambda *now: goes_on(*now[: 1 + count]), turn)
    stacked = []
    for row, own, shape in zip(last[count::2], last[count + 1 :: 2], shapes, strict=True):
        sizes = shape if names_in(shape) <= outer_sizes else ops.sizes(own)
        stacked.append(ops.reshape(row, (*ops.sizes(number), *sizes)))
    return [*last[:count], *stacked]


def scanned(ops: Steps, length: int, state: Sequence[X], body: Callable[..., Sequence[X]]) -> list[Any]:
    """As `looped`, for so many turns."""
    results = looped(ops, state, lambda number, *_: ops.less(number, length), body)
    return [*results[: len(state)], *(ops.narrow(x, 0, 0, length) for x in results[len(state) :])]


@operator("Loop")
def loop(ops: Steps, most: X | None = None, condition: X | None = None, *state: X, body: Subgraph) -> Any:
    first = ops.scalar(condition) if condition else ops.constant(True, BOOL)

    def goes_on(number: X, holds: X, *_: X) -> Any:
        holds = holds if condition else first
        return holds & (number < ops.scalar(most)) if most else holds

    def turn(*now: X) -> list[X]:
        holds, *results = body(*now)
        return [ops.scalar(holds), *results]

    return looped(ops, [first, *state], goes_on, turn)[1:]


@operator("Scan")
def scan(
    ops: Steps,
    *inputs: X | None,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Ints = (),
    scan_input_directions: Ints = (),
    scan_output_axes: Ints = (),
    scan_output_directions: Ints = (),
) -> Any:
    if ops.opset < 9:
        raise ContentError("Scan is read from opset 9 on; export the model again")
    given = list(filter(None, inputs))
    state, sequences = given[:-num_scan_inputs], given[-num_scan_inputs:]
    for at, axis in enumerate(scan_input_axes):
        sequences[at] = ops.moveaxis(sequences[at], axis, 0)
    for at, backward in enumerate(scan_input_directions):
        sequences[at] = ops.flip(sequences[at], (0,)) if backward else sequences[at]
    results = scanned(
        ops, sequences[0].shape[0], state, lambda at, *now: body(*now, *(ops.take(x, at) for x in sequences))
    )
    for at, backward in enumerate(scan_output_directions, len(state)):
        results[at] = ops.flip(results[at], (0,)) if backward else results[at]
    for at, axis in enumerate(scan_output_axes, len(state)):
        results[at] = ops.moveaxis(results[at], 0, axis)
    return results
