"""Version 1 of a pipeline, as a graph that does the same today.

There, a place that a masked topk could not fill had the index -1, which take read as the last row. So every use of
such indices is given -1 in place of NO_INDEX, and a take is given NO_INDEX again wherever an unfilled place reaches it.
To know where that is, a bool tensor of *marks* goes through the same steps as the indices.

A pipeline that guards itself gives what it gave: `where` and `maximum` can replace such a place, and `index + 1` moves
it to a first row of padding.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from shunter._graph import Argument, Graph, Step
from shunter._ops import OPS
from shunter._ops.along_axis import ArgReduction, Reduction, TopK
from shunter._ops.elementwise import Comparison, Elementwise, Where
from shunter._ops.folds import Fold
from shunter._ops.gathering import NO_INDEX, Take
from shunter._ops.movement import Concat
from shunter._ops.numbers import NUMBERS
from shunter._ops.views import View


def from_version_1(graph: Graph) -> Graph:
    if not any(map(_is_masked_topk, graph.steps)):
        return graph
    migration = _Migration(graph)
    for number, step in enumerate(graph.steps):
        migration.add(replace(step, number=number))
    return replace(graph, steps=tuple(migration.finish()))


def _is_masked_topk(step: Step) -> bool:
    return isinstance(step.op, TopK) and "mask" in step.keywords


class _Migration:
    def __init__(self, graph: Graph) -> None:
        self._outputs = graph.outputs
        self._own_names = {*graph.inputs, *(name for step in graph.steps for name in step.out)}
        self._steps: list[tuple[Step, bool]] = []  # each with whether it is one of the user's
        self._marks: dict[Argument, str] = {}
        self._as_found: dict[Argument, str] = {}  # a topk's indices, with NO_INDEX

    def add(self, step: Step) -> None:
        if _is_masked_topk(step):
            self._add_topk(step)
            return
        if isinstance(step.op, Take) and step.keywords["indices"] in self._marks:
            step = _with(step, indices=self._with_no_index(step, step.keywords["indices"]))
        self._steps.append((step, True))
        if any(x in self._marks for x in step.arguments) and (marks := self._marks_after(step)):
            if step.op.name in ("maximum", "max"):
                negative = self._emit(step, "less", {"a": step.out[0], "b": 0})
                marks = self._emit(step, "minimum", {"a": marks, "b": negative})
            self._marks[step.out[0]] = marks

    def finish(self) -> Iterator[Step]:
        """Without the added steps that nothing reads, such as marks that reach no take."""
        needed, kept = set[Argument](self._outputs), []
        for step, is_users in reversed(self._steps):
            if is_users or step.out[0] in needed:
                needed.update(step.arguments)
                kept.append(step)
        return reversed(kept)

    def _add_topk(self, step: Step) -> None:
        values, indices = step.out
        found = self._as_found[indices] = self._new_name("found")
        self._steps.append((replace(step, out=(values, found)), True))
        self._emit(step, "maximum", {"a": found, "b": -1}, out=indices)
        self._marks[indices] = self._emit(step, "less", {"a": found, "b": 0})

    def _with_no_index(self, step: Step, indices: str) -> str:
        if indices in self._as_found:
            return self._as_found[indices]
        wide = self._emit(step, "astype", {"x": indices, "dtype": "int64"})
        not_first = self._emit(step, "not_equal", {"a": wide, "b": 0})
        unfilled = self._emit(step, "minimum", {"a": self._marks[indices], "b": not_first})
        return self._emit(step, "where", {"condition": unfilled, "a": NO_INDEX, "b": wide})

    def _marks_after(self, step: Step) -> str | None:
        """The marks of its result, in that shape. None if no index goes into the result as a value."""
        op, keywords = step.op, step.keywords
        if isinstance(op, View | Take):
            return self._emit(step, op.name, {**keywords, "x": self._marks[keywords["x"]], **_unmarked_fill(step)})
        if isinstance(op, Concat):
            return self._emit(step, "concat", {**keywords, "tensors": self._all_marks(step, step.arguments)})
        if isinstance(op, Where):
            if not any(x in self._marks for x in step.arguments[1:]):
                return None
            a, b = self._all_marks(step, step.arguments[1:])
            return self._emit(step, "where", {**keywords, "a": a, "b": b})
        if isinstance(op, Elementwise) and not isinstance(op, Comparison):
            marks, *others = self._all_marks(step, step.arguments)
            return self._emit(step, "maximum", {"a": marks, "b": others[0]}) if others else str(marks)
        if (
            isinstance(op, Reduction) and not isinstance(op, ArgReduction) and op.fold in (Fold.MAX, Fold.MIN)
        ):  # max and min
            return self._emit(step, "max", {**keywords, "x": self._marks[keywords["x"]]})
        return None

    def _all_marks(self, step: Step, operands: Sequence[Argument]) -> list[Argument]:
        """An operand that has none gets False, in its own shape."""
        marks: list[Argument] = []
        for x in operands:
            if isinstance(x, NUMBERS):
                marks.append(False)
            else:
                marks.append(self._marks.get(x) or self._emit(step, "less", {"a": x, "b": x}))
        return marks

    def _emit(self, origin: Step, name: str, keywords: dict[str, Any], out: str | None = None) -> str:
        op, out = OPS[name].plain, out or self._new_name(name)
        self._steps.append((Step(op, keywords, *op.bind((), keywords), (out,), origin.backend, origin.number), False))
        return out

    def _new_name(self, stem: str) -> str:
        name = f"{stem}.{len(self._steps)}"
        while name in self._own_names:
            name += "_"
        return name


def _with(step: Step, **changes: Any) -> Step:
    keywords = {**step.keywords, **changes}
    return replace(step, keywords=keywords, arguments=step.op.bind((), keywords)[0])


def _unmarked_fill(step: Step) -> dict[str, bool]:
    return {"fill": False} if "fill" in step.keywords else {}
