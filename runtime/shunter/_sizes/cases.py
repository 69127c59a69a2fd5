"""What a rule or a plan takes for granted about sizes.

Code that works on sizes runs inside a Case. With an example, which is the call that is being planned, a question such
as `if k > 0` gets that call's answer, which is noted as a guard. The plan serves all calls that meet its guards.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Self

from shunter._errors import ArgumentError
from shunter._sizes.evaluation import Values
from shunter._sizes.expressions import Size, decider, equal

_current: ContextVar["Case"] = ContextVar("shunter_case")


class Case:
    def __init__(self, example: Mapping[str, int] | None = None) -> None:
        self.example = None if example is None else Values(example)
        self.guards: dict[Size, None] = {}  # none of them may be 0

    @contextmanager
    def entered(self) -> Iterator[Self]:
        tokens = _current.set(self), decider.set(self._decide)
        try:
            yield self
        finally:
            _current.reset(tokens[0])
            decider.reset(tokens[1])

    def _decide(self, size: Size) -> bool:
        if self.example is None:
            raise ArgumentError(f"whether {size} holds changes from call to call")
        holds = self.example.fill(size) != 0
        assume(size if holds else equal(size, 0))
        return bool(holds)


def assume(condition: int) -> bool:
    """False if it cannot hold, or does not in the example. Otherwise it holds from here on, and calls are checked."""
    if not isinstance(condition, Size):
        return bool(condition)
    case = _current.get()
    if case.example and not case.example.fill(condition):
        return False
    case.guards[condition] = None
    return True


def same(a: int, b: int) -> bool:
    """Whether a plan may take them as equal. A size is not tied to 1, which it would be only by chance."""
    if a == b or 1 in (a, b):
        return a == b
    condition = equal(a, b)
    return isinstance(condition, Size) and _current.get().example is not None and assume(condition)


def fixed(size: int) -> int:
    """Its value in the example, which the plan then insists on. Without an example, 1 stands in."""
    if not isinstance(size, Size):
        return size
    example = _current.get().example
    value: int = example.fill(size) if example else 1
    assume(equal(size, value))
    return value
