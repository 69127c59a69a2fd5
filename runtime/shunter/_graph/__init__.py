"""Graphs of ops as data. A GraphBuilder makes them, and checks each step as it comes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from shunter._dtypes import Array
from shunter._graph.sizes import TensorType
from shunter._ops.base import Op

MOST_STEPS = 10_000


@dataclass(frozen=True, slots=True)
class Ref:
    """A tensor that is held elsewhere, and read afresh at every run."""

    name: str


@dataclass(frozen=True, slots=True, eq=False)
class Literal:
    """A constant, which nobody writes."""

    array: Array


# A string names an input or an earlier result. A number has no dtype of its own.
Argument: TypeAlias = str | Ref | Literal | bool | int | float


@dataclass(frozen=True, slots=True)
class Step:
    """`keywords` are as the op's function takes them; `arguments` and `options` are the same, bound."""

    op: Op
    keywords: Mapping[str, Any]
    arguments: tuple[Argument, ...]
    options: tuple[Any, ...]
    out: tuple[str, ...]
    backend: str | None  # a selector for this step alone


@dataclass(frozen=True, slots=True)
class Graph:
    inputs: Mapping[str, TensorType]
    refs: tuple[str, ...]
    steps: tuple[Step, ...]
    outputs: Mapping[str, TensorType]


def step_text(number: int, op: str, out: object = ()) -> str:
    """How errors name a step: by its place in the list, from 0."""
    return f"step {number} ({op:.40}" + (f" to {out[0]!s:.80})" if isinstance(out, tuple | list) and out else ")")
