"""Makes a graph step by step, and refuses a wrong step at once."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from shunter._dtypes import UINT64, DType, is_integer
from shunter._errors import ArgumentError, DTypeError, LimitError, ShapeError, ShunterError, suggest
from shunter._graph import MOST_STEPS, Argument, Block, Graph, Literal, Ref, Step, step_text
from shunter._graph.control import COND, FRESH_SEED, ITEM, REQUIRE, WHILE_LOOP, size_name
from shunter._graph.inlining import inline
from shunter._graph.types import TensorType, parse_declared_size, parse_type
from shunter._layout import dense
from shunter._ops.base import Op, Option
from shunter._ops.composite import Cutting
from shunter._ops.numbers import is_number, operand_layouts
from shunter._ops.views import View
from shunter._sizes import Case, Size, named, names_in, sizes_in
from shunter._sizes.text import parse_size, size_text

_LONGEST_NAME = 256
_DEEPEST = 16
NON_FINITE = {"NaN": float("nan"), "Infinity": float("inf"), "-Infinity": float("-inf")}


def is_name(name: object) -> bool:
    return isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable() and name not in NON_FINITE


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
        self._results: dict[Hashable, list[TensorType]] = {}  # A model repeats its layers.
        self._sizes: dict[str, Size] = {}
        self.defaults: dict[str, int] = {}
        self._requires: dict[Size, None] = {}
        self.steps: list[Step] = []  # of the block that is being made
        self.step_count = self.depth = 0  # with those of all blocks; and how many of those are open
        self._names: set[str] = set()  # of all tensors, also those of blocks that have ended
        self._read_only: set[str] = set()  # views of constants, and those that may show an element twice
        self._late_sizes: set[str] = set()  # known only once some steps have run
        self._inlined_number: int | None = None  # of the step that is being written as several

    def add_input(self, name: str, fields: object) -> TensorType:
        self._check_new(name)
        given = parse_type(name, fields)
        shape = tuple(self._sizes.setdefault(str(x), x) if isinstance(x, Size) else x for x in given.shape)
        self._names.add(name)
        declared = self._types[name] = self.inputs[name] = TensorType(given.dtype, shape)
        return declared

    def add_size(self, name: str, default: object) -> Size:
        """One that no input gives. A call sets it by keyword, so it cannot share an input's name."""
        value = parse_declared_size(name, default)
        if name in self._sizes or name in self.inputs:
            raise ArgumentError(f"sizes: {name!r} already names an input, or a size of one")
        self._sizes[name], self.defaults[name] = named(name), value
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
        if len(out) != len(op.results):
            gives = " and ".join(op.results) or "nothing"
            raise ArgumentError(f"{op.name} gives {gives}, so out must have {len(op.results)} names")
        self.check_all_new(out)
        if isinstance(op, Cutting):
            self._add_cutting(op, keywords, out, backend)
            return
        # What the step assumes of the sizes is not kept: planning meets it again, with the refs' shapes of that day.
        with Case().entered():
            keywords = self._plain(op, keywords)
            arguments, options = op.bind((), keywords)
            op, options = op.narrowed(options)
            types = self._result_types(op, arguments, op.settle(options))
        is_read_only = bool(arguments) and (not isinstance(arguments[0], str | Ref) or arguments[0] in self._read_only)
        if op.writes and is_read_only:
            raise ArgumentError(
                "a constant, or a view that may show an element twice, cannot be written; write to a copy"
            )
        if isinstance(op, View) and (op.repeats or is_read_only):
            self._read_only.update(out)
        self._append(Step(op, keywords, arguments, options, tuple(out), backend), () if op.writes else types)

    def _add_cutting(self, op: Cutting, keywords: Mapping[str, Any], out: Sequence[str], backend: str | None) -> None:
        with self.as_one_step(), Case().entered():
            arguments, options = op.bind((), self._plain(op, keywords))
            inline(self, op, arguments, op.settle(options), out, f"{op.name}.{self.step_count}", backend)

    @contextmanager
    def as_one_step(self) -> Iterator[None]:
        """The steps that are added meanwhile share one number, since the user wrote them as one."""
        self._inlined_number = self.next_number
        try:
            yield
        finally:
            self._inlined_number = None

    @property
    def next_number(self) -> int:
        """The place of the next step in the list that the user writes, where an op that is inlined counts once."""
        last = self.steps[-1].number if self.steps else None
        return len(self.steps) if last is None else last + 1

    def add_item(self, x: Argument, name: str) -> Size:
        """The tensor's one integer becomes a size."""
        self._check_one_value("item", "x", x, is_integer)
        parse_declared_size(name, 0)
        size = self._late_size(name, may_be_negative=True)
        self._append(Step(ITEM, {"x": x}, (x,), (), (name,), None), ())
        return size

    def add_fresh_seed(self, out: Sequence[str]) -> None:
        if len(out) != 1:
            raise ArgumentError("out must be one name")
        self.check_all_new(out)
        self._append(Step(FRESH_SEED, {}, (), (), tuple(out), None), [TensorType(UINT64, ())])

    def block(self, fill: Callable[[], Sequence[str]]) -> Block:
        """`fill` adds its steps, and gives the names of its outputs."""
        if self.depth == _DEEPEST:
            raise LimitError(f"branches and loops nest at most {_DEEPEST} deep")
        outer = self.steps, self._types, self._sizes
        self.steps, self._types, self._sizes = [], dict(self._types), dict(self._sizes)
        self.depth += 1
        try:
            outputs = fill()
            if len(set(outputs)) < len(outputs):
                raise ArgumentError(f"outputs must name each result once, not {list(outputs)!r:.200}")
            return Block(tuple(self.steps), {name: self.type_of(name) for name in outputs})
        finally:
            self.steps, self._types, self._sizes = outer
            self.depth -= 1

    def add_cond(self, condition: Argument, if_true: Block, if_false: Block, out: Sequence[str]) -> None:
        """Where the two blocks' outputs differ in a size, the result has a new one."""
        self._check_one_value("cond", "condition", condition)
        self.check_all_new(out)
        types = list(if_true.outputs.values())
        differing = _differing_sizes(out, types, list(if_false.outputs.values()), "if_true and if_false")
        step = Step(COND, {"condition": condition}, (condition,), (), tuple(out), None, blocks=(if_true, if_false))
        self._append(step, self._with_late_sizes(out, types, differing))

    def add_while_loop(
        self,
        state: Sequence[Argument],
        out: Sequence[str],
        changing: Collection[str],
        condition: Callable[[], Sequence[str]],
        body: Callable[[], Sequence[str]],
    ) -> list[str]:
        """`out` names the state, in the blocks too, and `changing` those of its sizes that a turn may change.

        If others change as well, it gives their names, and adds nothing.
        """
        self.check_all_new(out)
        if len(state) != len(out) or any(map(is_number, state)):
            raise ArgumentError(f"state must be {len(out)} tensors, one for each name in out")
        types = self._with_late_sizes(out, [self.type_of(x) for x in state], changing)  # type: ignore[arg-type]
        self._types |= zip(out, types, strict=True)
        self._names.update(out)
        try:
            blocks = self.block(condition), self.block(body)
        finally:
            for name in out:
                del self._types[name]
        if len(blocks[0].outputs) != 1:
            raise ArgumentError("the condition must have one output")
        _check_one_value("while_loop", "the condition", *blocks[0].outputs.values())
        differing = _differing_sizes(out, types, list(blocks[1].outputs.values()), "the state and the body's outputs")
        if unlisted := [name for name in differing if name not in changing]:
            return unlisted
        keywords = {"state": tuple(state)} | ({"changing": tuple(changing)} if changing else {})
        self._append(Step(WHILE_LOOP, keywords, tuple(state), (), tuple(out), None, blocks=blocks), types)
        return []

    def _append(self, step: Step, types: Sequence[TensorType]) -> None:
        if self.step_count >= MOST_STEPS:
            raise LimitError(f"a pipeline has at most {MOST_STEPS:,} steps")
        self.step_count += 1
        number = self.next_number if self._inlined_number is None else self._inlined_number
        is_in_place = number == len(self.steps) and self._inlined_number is None
        self.steps.append(step if is_in_place else replace(step, number=number))
        self._types |= zip(step.out, types, strict=False)
        self._names.update(step.out)

    def _late_size(self, name: str, may_be_negative: bool = False) -> Size:
        if name in self._sizes or name in self._late_sizes:
            raise ArgumentError(f"the name {name!r} is given to two sizes")
        self._late_sizes.add(name)
        size = self._sizes[name] = named(name, may_be_negative=may_be_negative)
        return size

    def _with_late_sizes(
        self, out: Sequence[str], types: Sequence[TensorType], late: Container[str]
    ) -> list[TensorType]:
        """Every size of these results gets a name. Those in `late` are nothing but that name."""

        def size_for(name: str, size: Any) -> int:
            return self._late_size(name) if name in late else self._sizes.setdefault(name, size)

        return [
            TensorType(x.dtype, tuple(size_for(size_name(name, axis), size) for axis, size in enumerate(x.shape)))
            for name, x in zip(out, types, strict=True)
        ]

    def _check_one_value(self, op: str, name: str, x: Any, fits: Callable[[DType], bool] | None = None) -> None:
        if is_number(x):
            raise ArgumentError(f"{op}: {name} must be a tensor, not {x!r}; a step of the op full makes one")
        _check_one_value(op, name, self.type_of(x))
        if fits and not fits(self.type_of(x).dtype):
            raise DTypeError(f"{op}: {name} is {self.type_of(x)}, and only an integer can be a size")

    def require(self, condition: int) -> bool:
        """False if it cannot hold. If it depends on the call, each call is checked."""
        if isinstance(condition, Size):
            size_text(condition)
            if self.depth or not self._late_sizes.isdisjoint(names_in(condition)):
                self._append(Step(REQUIRE, {"holds": condition}, (), (condition,), (), None), ())
            else:
                self._requires[condition] = None
        return isinstance(condition, Size) or bool(condition)

    @property
    def size_names(self) -> set[str]:
        """Those that the next step may use."""
        return set(self._sizes)

    def size_from(self, text: str) -> int:
        return parse_size(text, self._sizes)

    def is_tensor(self, name: str) -> bool:
        return name in self._types

    def naming_the_next(self, op: str, out: object = ()) -> Any:
        return naming(step_text(self.next_number, op, out))

    def unused_name(self, stem: str) -> str:
        name = stem
        while name in self._names:
            name += "_"
        return name

    def unused_size(self, stem: str) -> str:
        name = stem
        while name in self._sizes or name in self._late_sizes or name in self._names:
            name += "_"
        return name

    def finish(self, outputs: Sequence[str]) -> Graph:
        writes = any(step.targets for step in self.steps)
        if not (outputs or writes) or len(set(outputs)) < len(outputs):
            raise ArgumentError(f"outputs must name one or more results, each once, not {list(outputs)!r:.200}")
        with naming("outputs"):
            types = {name: self.type_of(name) for name in outputs}
        return Graph(
            dict(self.inputs), tuple(self._refs), tuple(self.steps), types, dict(self.defaults), tuple(self._requires)
        )

    def check_all_new(self, names: Sequence[str]) -> None:
        counts = Counter(names)
        for name in names:
            self._check_new(name, twice=counts[name] > 1)

    def _check_new(self, name: object, twice: bool = False) -> None:
        if not is_name(name):
            raise ArgumentError(
                f"{name!r:.80} cannot be a name; use 1 to {_LONGEST_NAME} printable characters, but not NaN or Infinity"
            )
        if twice or name in self._names:
            raise ArgumentError(f"the name {name!r} is given to two tensors")

    def _result_types(self, op: Op, arguments: Sequence[Argument], settled: tuple[Any, ...]) -> list[TensorType]:
        known: list[Any] = [x if is_number(x) else self.type_of(x) for x in arguments]  # type: ignore[arg-type]
        inputs = operand_layouts(op, [x if is_number(x) else dense(x.dtype, x.shape) for x in known])
        if (key := (op, inputs, settled)) not in self._results:
            self._results[key] = [TensorType(x.dtype, x.shape) for x in op.result_layouts(inputs, settled)]
        return self._results[key]

    def _plain(self, op: Op, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with options as JSON can hold them, and without those that are the default."""
        options = {option.name: option for option in op.options}
        given = {name: self._with_sizes(op, options.get(name), value) for name, value in keywords.items()}
        for size in sizes_in(list(given.values())):
            size_text(size)
        op, bound = op.narrowed(op.bind((), given)[1])
        settled = op.settle(bound)
        plain = {name: value for name, value in given.items() if name not in options and value is not None}
        for option, value, parsed in zip(op.options, bound, settled, strict=False):
            name = option.name
            if isinstance(value, Size) and option.kind == "number":
                plain[name] = value
            elif isinstance(parsed, bytes):  # full's value
                plain[name] = np.frombuffer(parsed, settled[-1])[0].item()
            elif not option.is_default(parsed):
                plain[name] = parsed.name if option.kind == "dtype" else parsed
        return plain

    def _with_sizes(self, op: Op, option: Option | None, value: Any) -> Any:
        """Text that names a size is one. Other text, such as "2,3", is left to the option."""
        if isinstance(value, list | tuple) and option:
            return tuple(self._with_sizes(op, option, item) for item in value)
        is_numeric = option and option.kind in ("integer", "integers", "number")
        has_letters = isinstance(value, str) and re.search("[A-Za-z_]", value)
        if option and is_numeric and has_letters and (value in self._sizes or not _is_a_value(option, value)):
            with naming(op.name):
                value = self.size_from(value)
        if isinstance(value, Size) and option and not option.takes_sizes and option.kind != "number":
            raise ArgumentError(f"{op.name}: {option.name} cannot be {value}, which changes from call to call")
        return value


def _check_one_value(op: str, name: str, x: TensorType) -> None:
    if any(size != 1 and not isinstance(size, Size) for size in x.shape):
        raise ShapeError(f"{op}: {name} is {x}, and must have a single element")


def _differing_sizes(out: Sequence[str], first: list[TensorType], second: list[TensorType], what: str) -> list[str]:
    kinds = [[(x.dtype, len(x.shape)) for x in types] for types in (first, second)]
    if kinds[0] != kinds[1] or len(first) != len(out):
        ours, theirs = (", ".join(map(str, types)) or "nothing" for types in (first, second))
        raise ShapeError(
            f"{what} must be {len(out)} tensors that agree in their dtypes and numbers of axes, "
            f"not {ours:.200} and {theirs:.200}"
        )
    return [
        size_name(name, axis)
        for name, a, b in zip(out, first, second, strict=True)
        for axis in range(len(a.shape))
        if a.shape[axis] != b.shape[axis]
    ]


def _is_a_value(option: Option, text: str) -> bool:
    try:
        option.parse(text)
    except ValueError:
        return False
    return True
