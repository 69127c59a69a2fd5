"""Branches and loops as steps of a trace. Each function is traced as a block of steps."""

from collections.abc import Callable, Sequence
from typing import Any

from shunter._errors import ArgumentError, ShapeError
from shunter._graph.control import COND, WHILE_LOOP, size_name
from shunter._pipeline.python_state import first_change
from shunter._pipeline.tracing import Trace

Tensors = Sequence[Any]
_EVEN_UNTAKEN = "; if it would never run on these shapes, guard it with Python's if, or give compile named sizes"


def as_a_block(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A user's branch or body. It is traced however often it will run, so Python's state must not show that it has."""

    def traced(*state: Any) -> Any:
        change = first_change(function)
        try:
            result = function(*state)
        except ShapeError as error:
            raise type(error)(f"{name}: {str(error).removesuffix(_EVEN_UNTAKEN)}{_EVEN_UNTAKEN}") from None
        if changed := change():
            raise ArgumentError(
                f"{name} changes {changed} outside it, but is traced once, however often it runs; "
                "return the new value, or write to a tensor in place"
            )
        return result

    return traced


def record_cond(
    trace: Trace, condition: Any, if_true: Callable[[], Tensors], if_false: Callable[[], Tensors]
) -> Tensors:
    builder, argument = trace.builder, trace.argument_for(condition)
    blocks = [builder.block(lambda branch=branch: _outputs_of(trace, branch)) for branch in (if_true, if_false)]  # type: ignore[misc]
    out = _new_names(trace, COND.name, len(blocks[0].outputs))
    with builder.naming_the_next(COND.name):
        builder.add_cond(argument, blocks[0], blocks[1], out)
    return list(map(trace.standing_for, out))


def record_while_loop(
    trace: Trace, condition: Callable[[Tensors], Any], body: Callable[[Tensors], Tensors], state: Tensors
) -> Tensors:
    """The functions are traced again for as long as a turn is found to change more of the state's sizes."""
    builder, arguments = trace.builder, list(map(trace.argument_for, state))
    changing: set[tuple[int, int]] = set()  # places in the state, and axes
    while True:
        out = _new_names(trace, WHILE_LOOP.name, len(state))
        axes = {size_name(out[at], axis): (at, axis) for at, x in enumerate(state) for axis in range(x.ndim)}

        def given(out: Sequence[str] = out) -> Tensors:
            return list(map(trace.standing_for, out))

        others = builder.add_while_loop(
            arguments,
            out,
            [name for name, place in axes.items() if place in changing],
            lambda: _outputs_of(trace, lambda: [condition(given())]),
            lambda: _outputs_of(trace, lambda: body(given())),
        )
        if not others:
            return given()
        changing.update(axes[name] for name in others)


def _outputs_of(trace: Trace, function: Callable[[], Tensors]) -> list[str]:
    names: list[str] = []
    with trace.writes.in_a_block():
        for x in function():
            name = trace.argument_for(x)
            names.append(name if isinstance(name, str) and name not in names else trace.copy_of(x)._name)
    return names


def _new_names(trace: Trace, stem: str, count: int) -> list[str]:
    return [trace.unused_name(f"{stem}.{trace.builder.step_count}.{at}") for at in range(count)]
