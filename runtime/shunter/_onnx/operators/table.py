"""The table of operators. One is a function of `ops`, its inputs in order, and its attributes by name."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

from shunter._errors import ContentError
from shunter._ops.composite import Placeholder

X: TypeAlias = Placeholder
Ints: TypeAlias = Sequence[int]
Subgraph: TypeAlias = Callable[..., list[Placeholder]]
_Operator = TypeVar("_Operator", bound=Callable[..., Any])
_Choice = TypeVar("_Choice")
OPERATORS: dict[str, Callable[..., Any]] = {}


def operator(*names: str) -> Callable[[_Operator], _Operator]:
    def register(function: _Operator) -> _Operator:
        OPERATORS.update(dict.fromkeys(names, function))
        return function

    return register


def chosen(attribute: str, value: object, choices: dict[Any, _Choice]) -> _Choice:
    if value not in choices:
        raise ContentError(f"{attribute} is {value!r:.80}, and must be one of {', '.join(map(str, choices))}")
    return choices[value]
