"""What every op says about itself."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

import numpy as np

from shunter._dtypes import BOOL, FLOAT16, FLOAT32, INT64, Array, DType, Shape, is_integer, parse_dtype, shape_text
from shunter._errors import ArgumentError, DTypeError, OutOfRangeError, ShunterError, suggest
from shunter._layout import Layout
from shunter._options import parse_flag, parse_integer
from shunter._sizes import Size, assume, broadcast, equal, fixed, maximum, same

REQUIRED: Any = object()
Kind = Literal["flag", "integer", "integers", "number", "dtype", "word"]
# An operand's dtype, or the type of a Python number, which has none of its own.
OperandType = DType | type


class Option(NamedTuple):
    """An argument that is not a tensor. `parse` also takes text, as a query or a flag gives it.

    If it `takes_sizes`, the op's rule is exact for a Size in it, and one plan serves all its values.
    """

    name: str
    kind: Kind
    parse: Callable[[Any], Any]
    default: Any = REQUIRED
    takes_sizes: bool = False
    words: tuple[str, ...] = ()  # what a flag may be besides true and false

    def is_default(self, value: object) -> bool:
        return value is self.default or (type(value) is type(self.default) is not float and value == self.default)

    @classmethod
    def size(cls, name: str, default: Any = REQUIRED) -> "Option":
        return cls(name, "integer", parse_size, default, takes_sizes=True)

    @classmethod
    def sizes(cls, name: str, default: Any = REQUIRED) -> "Option":
        return cls(name, "integers", partial(parse_integers, parse=parse_size), default, takes_sizes=True)

    @classmethod
    def flag(cls, name: str, default: bool, *words: str) -> "Option":
        return cls(name, "flag", partial(_parse_flag_or_word, words) if words else parse_flag, default, words=words)

    @classmethod
    def integer(cls, name: str, default: Any = REQUIRED) -> "Option":
        return cls(name, "integer", parse_integer, default)

    @classmethod
    def integers(cls, name: str, default: Any = REQUIRED) -> "Option":
        return cls(name, "integers", parse_integers, default)

    @classmethod
    def dtype(cls, default: Any = None) -> "Option":
        return cls("dtype", "dtype", parse_dtype, default)


def _parse_flag_or_word(words: tuple[str, ...], value: Any) -> bool | str:
    try:
        return value if isinstance(value, str) and value in words else parse_flag(value)
    except ValueError:
        raise ValueError(f"must be true, false or {', '.join(words)}") from None


def parse_size(value: Any) -> int:
    return value if isinstance(value, Size) else parse_integer(value)


def parse_integers(value: Any, parse: Callable[[Any], int] = parse_integer) -> Shape:
    """One whole number or several: 2, (2, 3), "2,3" or "[2, 3]"."""
    if isinstance(value, str):
        value = value.strip("[]() ").replace(",", " ").split()
    several = isinstance(value, list | tuple | range) or getattr(value, "ndim", 0) == 1
    try:
        return tuple(parse(item) for item in (value if several else [value]))
    except ValueError:
        raise ValueError("must be a whole number or a list of them") from None


def parse_nested(value: Any) -> Any:
    """Lists of lists, as a query or an array may give them."""
    if isinstance(value, str) and "[" in value:
        import json

        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value.tolist() if hasattr(value, "tolist") else value


class Instruction(NamedTuple):
    """One of a fused group's program; see fused.py. `kernel` is an elementwise op's, or CONVERT, CONSTANT or COUNT.

    `given` is a constant's bits; or the first of an int64 count, and its step along each axis of the group.
    """

    kernel: str
    inputs: tuple[int, ...]
    dtype: DType  # of its result
    given: tuple[int, ...] = ()


Program = tuple[Instruction, ...]
CONVERT, CONSTANT, COUNT = "convert", "constant", "count"


_Class = TypeVar("_Class")


@dataclass_transform(eq_default=False, frozen_default=True, field_specifiers=(field,))
def call_type(cls: type[_Class]) -> type[_Class]:
    """A dataclass that only mypy keeps frozen. Generating more methods, or a docstring, would slow the import."""
    cls.__doc__ = cls.__doc__ or cls.__name__
    return dataclass(eq=False, repr=False)(cls)


@call_type
class Call:
    """An op applied to layouts, checked. Each kind of op adds its options, in the form that backends need."""

    op: "Op"
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    computed_in: DType
    flops: int
    program: Program = field(default=(), kw_only=True)  # of a fused group

    @property
    def bytes(self) -> int:
        return sum(layout.nbytes for layout in self.inputs + self.outputs)

    @property
    def operands(self) -> tuple[Layout, ...]:
        """As its op took them."""
        return self.outputs + self.inputs if self.op.writes else self.inputs

    @property
    def result_bytes(self) -> int:
        return 0 if self.op.writes else sum(layout.nbytes for layout in self.outputs)

    @property
    def core(self) -> "Call":
        """The call whose variants and measurements stand for this one's."""
        return self

    @property
    def label(self) -> str:
        """What reports and errors call it."""
        return self.op.name

    @property
    def dtype(self) -> DType:
        """The dtype that names the call in reports: the one that the op works on."""
        return self.inputs[0].dtype if self.inputs else self.outputs[0].dtype


class Workload(NamedTuple):
    """What a call's speed depends on besides its dtypes: a kind of layout, and a few sizes."""

    layout: str
    extents: Shape


class Specimen(NamedTuple):
    """A call to measure in place of a real one. The first `by_rows` inputs share the outputs' first axis."""

    inputs: tuple[Layout, ...]
    options: tuple[Any, ...]
    by_rows: int
    patterns: tuple[Array, ...] = ()  # what the first inputs repeat, if the usual values would not do


class Cut(NamedTuple):
    """An axis of the outputs whose parts can be computed apart, and each input's axis that goes with it, if any."""

    output_axis: int
    input_axes: tuple[int | None, ...]


class Op:
    """Its methods that take a call are given one that its own `describe` made."""

    operands: tuple[str, ...] = ("x",)
    optional_operands: tuple[str, ...] = ()
    optional_operands_last = True  # whether its function takes them after the options
    integer_operands: tuple[str, ...] = ()  # counts or places, whose dtype has nothing to do with the others'
    vector_operands: tuple[str, ...] = ()  # For these, a CSV file of one row or column is a vector.
    numbers_in: DType | None = None  # what Python's numbers and text become, if that does not follow from the others
    variadic = False  # its one operand is a list of tensors
    options: tuple[Option, ...] = ()
    results: tuple[str, ...] = ("result",)
    weights = -1  # the operand that may be packed when it is used again
    writes = False  # whether it changes its first operand, which is then its call's output and not one of the inputs
    may_overwrite = (
        False  # whether it can write its result over an operand: it goes element by element, and cannot fail
    )

    def __init__(self, name: str, summary: str) -> None:
        self.name = name
        self.summary = summary
        self.plain = self  # the op that a composite extends
        # A bit for each option whose integers are sizes.
        self.size_options = sum(1 << at for at, x in enumerate(self.options) if x.takes_sizes and x.kind != "number")

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        """The shape and dtype rule. `options` come from `settle`. Any size may be a Size; see shunter._sizes."""
        raise NotImplementedError

    def narrowed(self, options: tuple[Any, ...]) -> tuple["Op", tuple[Any, ...]]:
        """The plain op with its own options, if it can do what these ask; else this op and these."""
        return self, options

    def result_layouts(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> tuple[Layout, ...]:
        return self.describe(inputs, options).outputs

    def workload(self, call: Any) -> Workload:
        raise NotImplementedError

    def specimen(self, call: Any, extents: Shape) -> Specimen:
        """A call of the same workload as `call`, but with these extents."""
        raise NotImplementedError

    def cuts(self, call: Any) -> Iterable[Cut]:
        """The axes along which it is independent. Batches, shards and calls too large for a device all rely on them."""
        return ()

    def options_for_part(self, options: tuple[Any, ...], cut: Cut, size: int) -> tuple[Any, ...]:
        """The options of a part of the call that is `size` long."""
        return options

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        """What Python numbers among the operands become."""
        return tuple(default_dtype(kind) for kind in types)

    def parameters(self) -> dict[str, Any]:
        """Its function's parameters in order, with their defaults."""
        return dict(self._defaults)

    @cached_property
    def _defaults(self) -> dict[str, Any]:
        options = {option.name: option.default for option in self.options}
        optional = dict.fromkeys(self.optional_operands)
        rest = options | optional if self.optional_operands_last else optional | options
        return dict.fromkeys(self.operands, REQUIRED) | rest

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """Operands and options, in order, from arguments as the op's function takes them.

        Absent optional operands are left out. Where an op has several, so that their count does not tell which are
        there, a tuple of their names follows the op's own options.
        """
        defaults = self._defaults
        if len(args) > len(defaults):
            raise ArgumentError(f"{self.name}: takes {', '.join(defaults)}, but got {len(args)} arguments")
        given = dict(zip(defaults, args, strict=False))
        for name in keywords:
            if name not in defaults:
                raise ArgumentError(f"{self.name}: {name!r} is not one of its arguments; {suggest(name, defaults)}")
            if name in given:
                raise ArgumentError(f"{self.name}: {name} is given twice")
        values = defaults | given | dict(keywords)
        if missing := [name for name, value in values.items() if value is REQUIRED]:
            raise ArgumentError(f"{self.name}: {' and '.join(missing)} must be given")
        present = tuple(name for name in self.optional_operands if values[name] is not None)
        operands = tuple(values[name] for name in self.operands + present)
        options = tuple(values[option.name] for option in self.options)
        return (
            self.spread(operands[0]) if self.variadic else operands,
            (*options, present) if len(self.optional_operands) > 1 else options,
        )

    def keywords_of(self, operands: Sequence[Any], options: tuple[Any, ...]) -> dict[str, Any]:
        """What `bind` makes these from."""
        names = self.operand_names(len(operands), options)
        keywords = {names[0]: list(operands)} if self.variadic else dict(zip(names, operands, strict=True))
        return keywords | {option.name: value for option, value in zip(self.options, options, strict=False)}

    def operand_names(self, count: int, options: tuple[Any, ...]) -> tuple[str, ...]:
        """The name of each of the `count` operands that `bind` gave with these options, settled or not."""
        if self.variadic:
            return self.operands * count
        present: tuple[str, ...] = options[-1] if len(self.optional_operands) > 1 else self.optional_operands
        return (self.operands + present)[:count]

    def spread(self, tensors: object) -> tuple[Any, ...]:
        if not isinstance(tensors, list | tuple) or not tensors:
            raise ArgumentError(f"{self.name}: {self.operands[0]} must be a list of one or more tensors")
        return tuple(tensors)

    def settle(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        """The options, checked and hashable."""
        settled = []
        for option, value in zip(self.options, options[: len(self.options)], strict=True):
            if isinstance(value, Size) and option.kind == "number" and not option.takes_sizes:
                value = fixed(value)
            try:
                settled.append(value if value is option.default else option.parse(value))
            except ShunterError as error:
                raise type(error)(f"{self.name}: {error}") from None
            except ValueError as error:
                raise ArgumentError(f"{self.name}: {option.name} {error}, not {value!r:.80}") from None
        return (*settled, *options[len(self.options) :])

    def axis_of(self, x: Layout, axis: int) -> int:
        if not -x.rank <= axis < x.rank:
            raise OutOfRangeError(f"{self.name}: x is {shape_text(x.shape)}, which has no axis {axis}")
        return axis % x.rank

    def require_result_dtype(self, natural: DType, wanted: DType) -> None:
        if not np.can_cast(natural, wanted, "same_kind"):
            raise DTypeError(f"{self.name}: the result is {natural} and cannot go into {wanted}; use astype")


OPS: dict[str, Op] = {}  # by name; the package fills it
INNER_OPS: dict[str, Op] = {}  # These have no function or route of their own, but may be steps of a graph.


def default_dtype(kind: OperandType) -> DType:
    return kind if isinstance(kind, np.dtype) else {bool: BOOL, int: INT64, float: FLOAT32}[kind]


def scalar_array(op: str, value: object, dtype: DType, *, must_fit: bool = False) -> Array:
    """A number in `dtype`. An integer always has to fit; a float may otherwise become infinite, as in NumPy."""
    try:
        with np.errstate(over="raise" if must_fit else "ignore"):
            return np.array(value.item() if isinstance(value, np.generic) else value, dtype)
    except (OverflowError, FloatingPointError, ValueError):
        raise DTypeError(f"{op}: the number {value!r:.40} does not fit {dtype}; use a wider dtype") from None


def fitting(op: str, size: Size, dtype: DType) -> Size:
    """A size that is used as a number has to fit an integer dtype, as that number would. Kernels get it as int64."""
    if not (assume(size >= -(2**62)) and assume(size <= 2**62)):
        raise DTypeError(f"{op}: the size {size} is beyond 2**62; compute with tensors of floats")
    if is_integer(dtype) and dtype != INT64:
        limits = np.iinfo(dtype)
        if not (assume(size >= limits.min) and assume(size <= min(limits.max, 2**62))):
            raise DTypeError(f"{op}: the size {size} does not fit {dtype}; use a wider dtype")
    return size


def float_dtype(dtype: DType) -> DType:
    """The result of a function such as exp, as in NumPy."""
    return np.promote_types(dtype, FLOAT16)


def without_half(dtype: DType) -> DType:
    return FLOAT32 if dtype == FLOAT16 else dtype


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_axis(shape: Shape, from_end: int) -> int | None:
    """The axis that is this far from the end (-1 is the last), unless it is absent or broadcast."""
    return len(shape) + from_end if -from_end <= len(shape) and shape[from_end] > 1 else None


def broadcast_shape(*shapes: Shape) -> Shape | None:
    """None if they do not broadcast. Unlike NumPy's, it puts no bound on the result's size."""
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        simplest = min(sizes, key=lambda size: (size == 1, len(repr(size)) if isinstance(size, Size) else 0))
        common = broadcast(
            *(simplest if isinstance(simplest, Size) and same(size, simplest) else size for size in sizes)
        )
        if not all(broadcasts(size, common) for size in sizes):
            return None
        result.append(common)
    return tuple(result)


def broadcasts(size: int, target: int) -> bool:
    return size in (1, target) or assume(maximum(equal(size, 1), equal(size, target)))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(map(broadcasts, shape[::-1], target[::-1]))
