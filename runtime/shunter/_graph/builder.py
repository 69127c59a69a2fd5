"""Makes a graph step by step, and refuses a wrong step at once."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shunter._errors import ArgumentError, LimitError, ShunterError, suggest
from shunter._graph import MOST_STEPS, Argument, Graph, Literal, Ref, Step, step_text
from shunter._graph.types import TensorType, parse_declared_size, parse_type
from shunter._layout import dense
from shunter._ops.base import Op, Option
from shunter._ops.numbers import is_number, operand_layouts
from shunter._sizes import Case, Size, named, sizes_in
from shunter._sizes.text import parse_size, size_text

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
NON_FINITE = {"NaN": float("nan"), "Infinity": float("inf"), "-Infinity": float("-inf")}


def is_name(name: object) -> bool:
    return isinstance(name, str) and bool(_NAME.fullmatch(name)) and name not in NON_FINITE


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Puts the place in front of our errors."""
    try:
        yield
    except ShunterError as error:
        raise type(error)(f"{place}: {error}") from None


class GraphBuilder:
    """`ref_type` gives a ref's present type, or raises."""

    def __init__(self, ref_type: Callable[[str], TensorType]) -> None:
        self._ref_type = ref_type
        self.inputs: dict[str, TensorType] = {}
        self._refs: dict[str, TensorType] = {}
        self._types: dict[str, TensorType] = {}
        self._sizes: dict[str, Size] = {}
        self._defaults: dict[str, int] = {}
        self._requires: dict[Size, None] = {}
        self.steps: list[Step] = []

    def add_input(self, name: str, fields: object) -> TensorType:
        self._check_new(name)
        given = parse_type(name, fields)
        shape = tuple(self._sizes.setdefault(str(x), x) if isinstance(x, Size) else x for x in given.shape)
        declared = self._types[name] = self.inputs[name] = TensorType(given.dtype, shape)
        return declared

    def add_size(self, name: str, default: object) -> Size:
        """One that no input gives. A call sets it by keyword, so it cannot share an input's name."""
        value = parse_declared_size(name, default)
        if name in self._sizes or name in self.inputs:
            raise ArgumentError(f"sizes: {name!r} already names an input, or a size of one")
        self._sizes[name], self._defaults[name] = named(name), value
        return self._sizes[name]

    def type_of(self, argument: str | Ref | Literal) -> TensorType:
        if isinstance(argument, Literal):
            return TensorType(argument.array.dtype, argument.array.shape)
        if isinstance(argument, Ref):
            if argument.name not in self._refs:
                self._refs[argument.name] = self._ref_type(argument.name)
            return self._refs[argument.name]
        if argument not in self._types:
            hint = suggest(argument, list(self._types)[-200:]) if self._types else "there are none"
            raise ArgumentError(f"{argument!r:.80} is neither an input nor the result of an earlier step; {hint:.300}")
        return self._types[argument]

    def add_step(self, op: Op, keywords: Mapping[str, Any], out: Sequence[str], backend: str | None = None) -> None:
        """Tensor arguments among the keywords are Arguments."""
        if len(self.steps) >= MOST_STEPS:
            raise LimitError(f"a pipeline has at most {MOST_STEPS:,} steps")
        if len(out) != len(op.results):
            raise ArgumentError(f"{op.name} gives {' and '.join(op.results)}, so out must have {len(op.results)} names")
        for name in out:
            self._check_new(name, twice=out.count(name) > 1)
        # What the step assumes of the sizes is not kept: planning meets it again, with the refs' shapes of that day.
        with Case().entered():
            keywords = self._plain(op, keywords)
            arguments, options = op.bind((), keywords)
            types = self._result_types(op, arguments, op.settle(options))
        self._types |= zip(out, types, strict=True)
        self.steps.append(Step(op, keywords, arguments, options, tuple(out), backend))

    def require(self, condition: int) -> bool:
        """False if it cannot hold. If it depends on the call, each call is checked."""
        if isinstance(condition, Size):
            size_text(condition)
            self._requires[condition] = None
        return isinstance(condition, Size) or bool(condition)

    def size_from(self, text: str) -> int:
        return parse_size(text, self._sizes)

    def is_tensor(self, name: str) -> bool:
        return name in self._types

    def naming_the_next(self, op: str, out: object = ()) -> Any:
        return naming(step_text(len(self.steps), op, out))

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._types:
            name += "_"
        return name

    def finish(self, outputs: Sequence[str]) -> Graph:
        if not outputs or len(set(outputs)) < len(outputs):
            raise ArgumentError(f"outputs must name one or more results, each once, not {list(outputs)!r:.200}")
        with naming("outputs"):
            types = {name: self.type_of(name) for name in outputs}
        return Graph(
            dict(self.inputs), tuple(self._refs), tuple(self.steps), types, dict(self._defaults), tuple(self._requires)
        )

    def _check_new(self, name: object, twice: bool = False) -> None:
        if not is_name(name):
            raise ArgumentError(f"{name!r:.80} cannot be a name; use up to 128 letters, digits, _, . and -")
        if twice or name in self._types:
            raise ArgumentError(f"the name {name!r} is given to two tensors")

    def _result_types(self, op: Op, arguments: Sequence[Argument], settled: tuple[Any, ...]) -> list[TensorType]:
        known: list[Any] = [x if is_number(x) else self.type_of(x) for x in arguments]  # type: ignore[arg-type]
        inputs = operand_layouts(op, [x if is_number(x) else dense(x.dtype, x.shape) for x in known])
        return [TensorType(x.dtype, x.shape) for x in op.result_layouts(inputs, settled)]

    def _plain(self, op: Op, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with options as JSON can hold them, and without those that are the default."""
        options = {option.name: option for option in op.options}
        given = {name: self._with_sizes(op, options.get(name), value) for name, value in keywords.items()}
        for size in sizes_in(list(given.values())):
            size_text(size)
        bound = op.bind((), given)[1]
        settled = op.settle(bound)
        plain = {name: value for name, value in given.items() if name not in options and value is not None}
        for (name, option), value, parsed in zip(options.items(), bound, settled, strict=False):
            if isinstance(value, Size) and option.kind == "number":
                plain[name] = value
            elif isinstance(parsed, bytes):  # full's value
                plain[name] = np.frombuffer(parsed, settled[-1])[0].item()
            elif parsed is not option.default:
                plain[name] = parsed.name if option.kind == "dtype" else parsed
        return plain

    def _with_sizes(self, op: Op, option: Option | None, value: Any) -> Any:
        """Text that names a size is one. Other text, such as "2,3", is left to the option."""
        if isinstance(value, list | tuple) and option:
            return tuple(self._with_sizes(op, option, item) for item in value)
        if option and option.kind in ("integer", "integers", "number") and isinstance(value, str):
            is_a_number = option.kind == "number" and value not in self._sizes and _is_a_number(option, value)
            if re.search("[A-Za-z_]", value) and not is_a_number:
                with naming(op.name):
                    value = self.size_from(value)
        if isinstance(value, Size) and option and not option.takes_sizes and option.kind != "number":
            raise ArgumentError(f"{op.name}: {option.name} cannot be {value}, which changes from call to call")
        return value


def _is_a_number(option: Option, text: str) -> bool:
    try:
        option.parse(text)
    except ValueError:
        return False
    return True
