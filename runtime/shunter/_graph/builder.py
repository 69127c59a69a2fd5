"""Makes a graph step by step, and refuses a wrong step at once."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from shunter._errors import ArgumentError, LimitError, ShapeError, ShunterError, suggest
from shunter._graph import MOST_STEPS, Assumption, Graph, Literal, Ref, Step, step_text
from shunter._graph.inference import operand_types, result_types
from shunter._graph.sizes import Derived, Size, TensorType, filled_in, parse_type, sizes_in
from shunter._ops.base import Op, Option
from shunter._ops.movement import Full
from shunter._ops.views import Reshape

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
        self._guessed: set[str] = set()  # the tensors whose sizes some calls may not bear out
        self._assumptions: dict[Assumption, None] = {}
        self.steps: list[Step] = []

    def add_input(self, name: str, fields: object) -> TensorType:
        self._check_new(name)
        declared = self._types[name] = self.inputs[name] = parse_type(name, fields)
        self._sizes |= {size: size for size in sizes_in(declared.shape)}
        return declared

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
        keywords = self._plain(op, keywords)
        arguments, options = op.bind((), keywords)
        types, is_a_guess = result_types(op, operand_types(op, arguments, self.type_of), options)
        if is_a_guess or any(isinstance(x, str) and x in self._guessed for x in arguments):
            self._guessed.update(out)
        self._types |= zip(out, types, strict=True)
        self.steps.append(Step(op, keywords, arguments, options, tuple(out), backend))

    def size_named(self, name: str) -> Size:
        return self._sizes.get(name) or Derived(name)

    def rely_on(self, tensor: str, axis: int) -> Any:
        """The size of this axis. Unless it is certain, each run checks it."""
        size = self._types[tensor].shape[axis]
        self.assume(tensor, axis, size)
        return size

    def assume(self, tensor: str, axis: int, size: int | Size) -> None:
        shape = self.type_of(tensor).shape
        if not 0 <= axis < len(shape):
            raise ShapeError(f"{tensor!r} has no axis {axis}")
        if tensor in self._guessed or isinstance(size, Derived) or size != shape[axis]:
            self._assumptions[Assumption(tensor, axis, size)] = None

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
        return Graph(dict(self.inputs), tuple(self._refs), tuple(self.steps), types, tuple(self._assumptions))

    def _check_new(self, name: object, twice: bool = False) -> None:
        if not is_name(name):
            raise ArgumentError(f"{name!r:.80} cannot be a name; use up to 128 letters, digits, _, . and -")
        if twice or name in self._types:
            raise ArgumentError(f"the name {name!r} is given to two tensors")

    def _plain(self, op: Op, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """The keywords with options as JSON can hold them, and without those that are the default."""
        options = {option.name: option for option in op.options}
        given = {name: self._with_sizes(op, options.get(name), value) for name, value in keywords.items()}
        bound = op.bind((), given)[1]
        settled = op.settle(filled_in(bound, dict.fromkeys(sizes_in(bound), 1)))
        plain = {name: value for name, value in given.items() if name not in options and value is not None}
        for (name, option), value, parsed in zip(options.items(), bound, settled, strict=False):
            if isinstance(value, Size):
                plain[name] = (value,) if option.kind == "integers" else value
            elif any(sizes_in(value)):
                plain[name] = tuple(x if isinstance(x, Size) else n for x, n in zip(value, parsed, strict=True))
            elif parsed is not option.default:
                plain[name] = parsed.name if option.kind == "dtype" else parsed
        if isinstance(op, Full):
            plain["value"] = np.frombuffer(settled[1], settled[2])[0].item()
        return plain

    def _with_sizes(self, op: Op, option: Option | None, value: Any) -> Any:
        def one(item: Any) -> Any:
            if isinstance(item, Derived):
                raise ArgumentError(f"{op.name}: {option and option.name} is a size that is none of the inputs' own")
            if isinstance(item, str) and item not in self._sizes and not re.search(r"^[\s\d\[(+-]", item):
                hint = suggest(item, map(str, self._sizes)) if self._sizes else "the inputs name none"
                raise ArgumentError(f"{op.name}: {item!r:.80} is not a size of the inputs; {hint}")
            return self._sizes.get(item, item) if isinstance(item, str) else item

        if option is None or option.kind not in ("integer", "integers"):
            return value
        if not isinstance(value, list | tuple):
            return -1 if isinstance(op, Reshape) and isinstance(value, Derived) else one(value)
        unknown = [item for item in value if isinstance(item, Derived) or (type(item) is int and item == -1)]
        inferred = isinstance(op, Reshape) and len(unknown) == 1
        return tuple(-1 if inferred and isinstance(item, Derived) else one(item) for item in value)
