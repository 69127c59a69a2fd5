"""Writes the steps of a composite into a graph, as one whose result's size depends on values needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from shunter._graph import Argument
from shunter._graph.types import TensorType
from shunter._layout import Layout, dense
from shunter._ops.base import Op
from shunter._ops.composite import Composite, Ops, Placeholder
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import FULL
from shunter._ops.numbers import is_number, operand_layouts


class _Builder(Protocol):
    def type_of(self, argument: Any) -> TensorType: ...
    def unused_name(self, stem: str) -> str: ...
    def unused_size(self, stem: str) -> str: ...
    def add_step(self, op: Op, keywords: dict[str, Any], out: Sequence[str], backend: str | None = None) -> None: ...
    def add_item(self, x: Argument, name: str) -> int: ...


class _Value(NamedTuple):
    argument: Argument
    layout: Layout
    number: Any = None  # that it was made from


class _Steps(Ops):
    def __init__(self, builder: _Builder, stem: str, backend: str | None) -> None:
        super().__init__(self._add)
        self._builder, self._stem, self._backend, self._count = builder, stem, backend, 0

    def _prepared(self, op: Op, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return options  # The builder settles them itself.

    def _add(self, op: Op, operands: Sequence[Any], options: tuple[Any, ...]) -> list[_Value]:
        out = [self._builder.unused_name(self._next_name()) for _ in op.results]
        arguments = [x.argument if isinstance(x, _Value) else x for x in operands]
        self._builder.add_step(op, op.keywords_of(arguments, options), out, self._backend)
        return list(map(self.value, out))

    def _next_name(self) -> str:
        self._count += 1
        return f"{self._stem}.{self._count}"

    def value(self, argument: Argument) -> _Value:
        kind = self._builder.type_of(argument)
        return _Value(argument, dense(kind.dtype, kind.shape))

    def from_number(self, number: Any, layout: Layout) -> _Value:
        return self._add(FULL, (), ((), number, layout.dtype))[0]._replace(number=number)

    def item(self, x: Placeholder) -> int:
        """A number needs no cut."""
        assert isinstance(x.value, _Value)
        if x.value.number is not None and not isinstance(x.value.number, float):
            return x.value.number  # type: ignore[no-any-return]
        return self._builder.add_item(x.value.argument, self._builder.unused_size(self._next_name()))


def inline(
    builder: _Builder,
    op: Composite,
    arguments: Sequence[Argument],
    settled: tuple[Any, ...],
    out: Sequence[str],
    stem: str,
    backend: str | None,
) -> None:
    """The names of the steps between begin with `stem`."""
    steps = _Steps(builder, stem, backend)
    layouts = operand_layouts(op, [x if is_number(x) else steps.value(x).layout for x in arguments])
    pairs = zip(arguments, layouts, strict=True)
    operands = [steps.from_number(x, layout) if is_number(x) else steps.value(x) for x, layout in pairs]
    for name, result in zip(out, op.expand(steps, operands, settled), strict=True):
        assert isinstance(result, _Value)
        builder.add_step(ASTYPE, {"x": result.argument, "dtype": result.layout.dtype}, [name], backend)
