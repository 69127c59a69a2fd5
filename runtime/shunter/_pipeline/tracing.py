"""Records a function's ops as a graph."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import itemgetter
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shunter._dtypes import (
    FLOAT32,
    FLOAT64,
    MAX_RANK,
    DType,
    Shape,
    is_integer,
    is_widened,
    own_dtype,
    widened_dtype,
)
from shunter._errors import ArgumentError, DTypeError
from shunter._execution.apply import apply_on, is_scalar, keeps_array, role_of
from shunter._execution.indexing import get_item
from shunter._execution.indices import is_an_integer, is_basic
from shunter._execution.plans import Plans
from shunter._execution.python_data import (
    PYTHON_DATA,
    dtypes_named,
    escapes_widening,
    is_python_data,
    is_python_floats,
    tensor_dtypes,
    to_array,
    with_lists_read,
)
from shunter._execution.recording import recorder, recording
from shunter._execution.tensors import as_it_is
from shunter._graph import Argument, Graph, Literal, Ref, Step, with_nested
from shunter._graph.builder import GraphBuilder
from shunter._graph.renaming import renamed
from shunter._graph.types import TensorType
from shunter._layout import dense
from shunter._native import Handle
from shunter._ops.base import Op, broadcast_shape
from shunter._ops.elementwise import ASTYPE
from shunter._ops.movement import FULL
from shunter._ops.numbers import NUMBERS
from shunter._ops.views import INDEX, View
from shunter._pipeline import Linked
from shunter._pipeline.captures import Captures
from shunter._pipeline.inputs import as_tensor
from shunter._pipeline.kept import give_values
from shunter._pipeline.traced import Family, LeftOverError, Traced, given_as, standing_for_a_part_of
from shunter._pipeline.traced_sizes import TracedShape, TracedSize, seen, unwrapped
from shunter._pipeline.traced_writes import A_LIST, Writes
from shunter._sizes import Case, Size, equal

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


class Trace:
    """A chain's arrays may be written between its steps; those of a function may not."""

    def __init__(self, engine: Engine, of_a_function: bool = True) -> None:
        self.engine = engine
        self._captures = Captures(engine, guarded=of_a_function)
        self._refs: dict[int, Ref] = {}  # by the identity of the tensor
        self._tensors: dict[str, Handle] = {}
        self.builder = GraphBuilder(lambda name: type_of(self._tensors[name]))
        self._float64_inputs: dict[str, str] = {}
        self._selector: str | None = None
        self.writes = Writes(self)
        self._made: list[weakref.ref[Traced]] = []
        self.kept: list[Handle] = []  # the constants that outlive it, and the tensors that they were computed from
        self.read_once: list[Any] = []  # lists, and arrays such as full's value, which the graph holds as numbers
        self.lists_indexed: list[Any] = []  # the arguments whose items the function has read
        self.lists_narrowed: list[tuple[Any, DType]] = []  # those that it made a tensor of, and its dtype

    @contextmanager
    def recording(self) -> Iterator[None]:
        """At its end, the constants that somebody still holds get their values."""
        try:
            with recording(self):
                yield
        finally:
            if not recorder.get():  # nothing can be computed inside another trace
                self.kept = self._give_values({})

    def give_values_for(self, arguments: Sequence[Any]) -> bool:
        """Gives what somebody still holds its values for these tensors and lists. False if nothing lacked any."""
        if alive := self.alive():
            given = dict(zip(self.input_names, arguments, strict=True))
            given |= {wide: given[name] for name, wide in self._float64_inputs.items()}
            types = self.builder.inputs
            self._give_values({name: as_tensor(self.engine, x, types[name].dtype) for name, x in given.items()})
        return bool(alive)

    def _give_values(self, inputs: Mapping[str, Handle]) -> list[Handle]:
        so_far = Graph(self.builder.inputs, tuple(self._tensors), tuple(self.builder.steps), {})
        alive = [x for x in self.alive() if self.builder.is_tensor(x._name)]
        return give_values(self.engine, so_far, self._tensors, inputs, alive)

    def alive(self) -> list[Traced]:
        """Its tensors that somebody still holds, and that have no values."""
        return [x for made in self._made if isinstance(x := made(), Traced)]

    @contextmanager
    def pinning(self, selector: str) -> Iterator[None]:
        self._selector, outer = selector, self._selector
        try:
            yield
        finally:
            self._selector = outer

    def add_input(self, name: str, fields: object) -> Traced:
        self.builder.add_input(name, fields)
        return self._traced(name, Family(self.writes.block, is_the_callers=True))

    def add_size(self, name: str, default: object) -> TracedSize:
        return TracedSize(self.builder.add_size(name, default))

    def add_python_floats(self, name: str, shape: Shape) -> Traced:
        """An input that is float32, unless an op turns out to need all its digits."""
        x = self.add_input(name, {"dtype": FLOAT32, "shape": shape})
        x._float64 = self._float64_inputs[name] = self.unused_name(f"{name:.100}.float64")
        self.builder.add_input(x._float64, {"dtype": FLOAT64, "shape": shape})
        return x

    @property
    def input_names(self) -> list[str]:
        return [name for name in self.builder.inputs if name not in self._float64_inputs.values()]

    def unused_name(self, stem: str) -> str:
        return self.builder.unused_name(stem)

    def stands_in(self, x: Any) -> bool:
        return isinstance(x, Traced)

    def is_a_size(self, x: Any) -> bool:
        return isinstance(x, TracedSize)

    def tensor_from(self, x: Traced, dtype: DType | None, copy: bool) -> Any:
        """`rt.tensor(x)`. It refuses a list's numbers that do not fit the dtype, where `astype` wraps them."""
        if x._list and dtype is not None:
            whole, part = x._list
            to_array(part, dtype)
            if dtype not in (x.dtype, FLOAT64):
                self.lists_narrowed.append((whole, dtype))
        if copy or x._list:
            return x.astype(dtype or x.dtype)
        if dtype is not None and dtype != x.dtype:
            raise DTypeError(f"this array of {x.dtype} has to be converted, so copy=False cannot share it")
        return x

    def as_array(self, x: Any, dtype: DType | None) -> Any:
        """What `asarray` begins with: an argument that came as a list is copied, and one that was widened is not so."""
        if isinstance(x, Traced) and x._list:
            return self.tensor_from(x, dtype, copy=True)
        if isinstance(x, Traced) and x._given and is_widened(x._given[1]):
            return x.astype(own_dtype(x._given[1]))
        return x

    def call_numpy(self, function: Any, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        from shunter._pipeline.traced_numpy import call_numpy

        return call_numpy(self, function, args, keywords)

    def broadcast_shape(self, shapes: Sequence[Sequence[Any]]) -> tuple[Any, ...] | None:
        with Case().entered():
            common = broadcast_shape((), *map(unwrapped, shapes))
        return None if common is None else tuple(map(seen, common))

    def has_captured(self, x: Handle) -> bool:
        return self._captures.holds(x)

    def follow(self, source: Any, copy: Handle) -> None:
        self._captures.follow(source, copy)

    def apply(self, op: Op, arguments: tuple[Any, ...], options: tuple[Any, ...], out: Any = None) -> Any:
        builder = self.builder
        options = tuple(self.items_of(x) if isinstance(x, Traced) and x._list else x for x in options)
        if op.size_options:
            options = tuple(self._as_sizes(x) if op.size_options >> at & 1 else x for at, x in enumerate(options))
        stems = [op.name] if len(op.results) == 1 else op.results
        with builder.naming_the_next(op.name):
            operands = self._arguments(op, arguments, options, out)
            results = [builder.unused_name(f"{stem}.{builder.step_count}") for stem in stems]
            builder.add_step(op, op.keywords_of(operands, _named(options)), results, self._selector)
        self.read_once += (x for x in (*arguments, *options) if isinstance(x, list))
        self.read_once += (option for option in options if isinstance(option, np.ndarray))
        family = self.writes.family_of(arguments[0]) if isinstance(op, View) and not is_scalar(arguments[0]) else None
        traced = tuple(self._traced(name, family or Family(self.writes.block)) for name in results)
        for x in traced:
            x._role = "array" if x.ndim or family or keeps_array(op, arguments) else "result"
        if family and not is_python_data(arguments[0]):
            self.writes.note_view(traced[0], arguments[0], lambda base: apply_on(self.engine, op, (base,), options))
        return traced[0] if len(traced) == 1 else traced

    def _as_sizes(self, option: Any) -> Any:
        """With the values of integer tensors as sizes."""
        if isinstance(option, list | tuple):
            return tuple(map(self._as_sizes, option))
        if not isinstance(option, Handle) or not is_integer(option._layout.dtype):
            return option
        shape: Any = cast(Any, option).shape
        is_a_shape = len(shape) == 1 and type(shape[0]) is int and shape[0] <= MAX_RANK * 2
        return tuple(self.item(x) for x in cast(Any, option)) if is_a_shape else self.item(option)

    def item(self, x: Any) -> TracedSize:
        builder = self.builder
        with builder.naming_the_next("item"):
            return TracedSize(builder.add_item(self.argument_for(x), builder.unused_size(f"item.{builder.step_count}")))

    def view(self, x: Any, index: tuple[Any, ...]) -> Any:
        """For an index without arrays."""
        view = self.apply(INDEX, (x,), (tuple((x.start, x.stop, x.step) if type(x) is slice else x for x in index),))
        if view._view:
            view._view = view._view._replace(again=itemgetter(index if Ellipsis in index else (*index, ...)))
        view._role = "array"
        return view

    def index(self, x: Any, index: Any) -> Any:
        """An item of a list of numbers is the Python number itself, as it is eagerly, so the trace depends on it."""
        if not (isinstance(x, Traced) and x._list and isinstance(index, int | np.integer | slice)):
            return standing_for_a_part_of(x, self._index(x, index))
        whole, part = x._list
        picked = self._index(x, index)
        if not isinstance(part[index], list):
            self.lists_indexed.append(whole)
            return part[index]
        picked._list, picked._given = (whole, part[index]), x._given
        return picked

    def items_of(self, x: Any) -> list[Any]:
        """Those of a list argument, for a use that needs Python's numbers, as a shape does."""
        whole, part = x._list
        self.lists_indexed.append(whole)
        return list(part)

    def _index(self, x: Any, index: Any) -> Any:
        if isinstance(x, Traced) and x._float64:  # the parts of a list of floats keep their digits too
            picked = self._index(self.in_dtype(x, FLOAT64), index)
            item = self._traced(picked.astype(FLOAT32)._name, x._family)
            item._float64, item._role = picked._name, role_of(picked)
            return item
        result = get_item(self.engine, x, index)
        parts = index if isinstance(index, tuple) else (index,)
        others = [part for part in parts if not is_an_integer(part)]
        if len(others) < len(parts) and not is_scalar(result) and all(map(is_basic, others)):
            # The indices as they are now. No step reads these copies unless the view is taken again.
            now = tuple(self.copy_of(part) if is_an_integer(part) else part for part in parts)
            exact = lambda base: base[tuple(x.item() if is_an_integer(x) else x for x in now)]  # noqa: E731
            self.writes.note_view(result, x, itemgetter(now), exact)
        return result

    def in_dtype(self, x: Any, dtype: DType) -> Any:
        """A list of floats with all its digits, unless it is on its way to float32."""
        if not (isinstance(x, Traced) and (wide := x._float64)) or dtype == FLOAT32:
            return x
        return self.copy_of(wide.array) if isinstance(wide, Literal) else self._traced(str(wide), x._family)

    def copy_of(self, x: Any) -> Traced:
        """The present values of a tensor or an array, which a write to either does not carry to the other."""
        dtype = x._layout.dtype if isinstance(x, Handle) else widened_dtype(self.operand(x).dtype)
        copy: Traced = self.apply(ASTYPE, (x,), (dtype,))
        copy._role = "array"
        return copy

    def result_from(self, x: Any) -> Traced:
        """What a pipeline that is called from this one gives, which is never a view."""
        result = self.copy_of(x)
        result._role = "array" if result.ndim else "result"
        return result

    def as_input(self, x: Any) -> Any:
        """What a compiled function that is called from this one gets for an argument."""
        if isinstance(x, Traced):
            return x
        if not isinstance(x, list):
            tensor = self._captures.tensor_for(x)
            if not isinstance(x, Handle):
                self.writes.note_new(tensor)
            return tensor
        digits = to_array(x, floats=FLOAT64)
        given = self.apply(ASTYPE, (digits,), (FLOAT32,)) if is_python_floats(x) else self.copy_of(digits)
        given._float64 = Literal(digits) if is_python_floats(x) else None
        given._list, given._given = (x, x), given_as(x)
        given._family.why_unwritable = A_LIST
        self.read_once.append(x)
        return given

    def as_argument(self, x: Any) -> Any:
        """As `as_input`, for a function without declared inputs, to which NumPy's dtype matters."""
        if isinstance(x, Handle) or not (isinstance(x, np.ndarray | np.generic) and is_widened(x.dtype)):
            return self.as_input(x)
        tensor = self.copy_of(self.as_input(x))
        tensor._given, tensor._role = given_as(x), "result" if isinstance(x, np.generic) else "array"
        tensor._family.why_unwritable = "an array that has to be converted, since the caller would not see it"
        return tensor

    def argument_for(self, x: Any) -> Argument:
        return self._argument(self.operand(x))

    def standing_for(self, name: str) -> Traced:
        """A result of a branch or a loop."""
        x = self._traced(name, Family(self.writes.block))
        x._role = "array" if x.ndim else "result"
        return x

    def shape_of(self, x: Traced) -> tuple[Any, ...]:
        shape = x._type.shape
        return TracedShape(map(seen, shape)) if any(isinstance(size, Size) for size in shape) else shape

    def require(self, condition: int) -> bool:
        """False if it cannot hold. What depends on the call is checked at each run."""
        return self.builder.require(condition)

    def require_shape(self, x: Any, shape: Sequence[Any]) -> bool:
        return x.ndim == len(shape) and all(map(self.require, map(equal, unwrapped(x.shape), unwrapped(shape))))

    def finish(self, results: Sequence[Any], names: Sequence[str]) -> Linked:
        """The graph so far, with these names for its results."""
        own: list[str] = []
        keep_their_names = {*self.builder.inputs, *(name for x in self.builder.steps if x.blocks for name in x.out)}
        for x in results:
            name = self.operand(x)._name if isinstance(x, Traced) else None
            own.append(name if name and name not in keep_their_names and name not in own else self.copy_of(x)._name)
        graph = self._with_float64_inputs(self.builder.finish(own))
        taken = {*graph.inputs, *(name for step in with_nested(graph.steps) for name in step.out)} - {*own}
        if clashes := taken.intersection(names):
            raise ArgumentError(f"outputs: {clashes.pop()!r} is already the name of an input or a step's result")
        refs = [self._tensors[name] for name in graph.refs]
        plans = Plans(self.engine, renamed(graph, dict(zip(own, names, strict=True))))
        return Linked(plans, refs, self._captures.copies_among(refs))

    def _with_float64_inputs(self, graph: Graph) -> Graph:
        """Each list of floats is one input: float64 if a step needs that, with a float32 copy for the others."""
        used = {x for step in graph.steps for x in step.reads}
        inputs = {name: graph.inputs[name] for name in self.input_names}
        for name, wide in self._float64_inputs.items():
            if wide in used:
                inputs[name], narrow = graph.inputs[wide], self.unused_name(f"{name:.100}.float32")
                graph = renamed(graph, {name: narrow, wide: name})
                step = Step(ASTYPE, {"x": name, "dtype": "float32"}, (name,), ("float32",), (narrow,), None)
                graph = replace(graph, steps=(step, *graph.steps))
        return replace(graph, inputs=inputs)

    def _traced(self, name: str, family: Family) -> Traced:
        kind = self.builder.type_of(name)
        shape = tuple(1 if isinstance(size, Size) else size for size in kind.shape)
        x: Traced = self.engine.placeholder(Traced, dense(kind.dtype, shape))
        x._trace, x._name, x._type, x._float64, x._list, x._view = self, name, kind, None, None, None
        x._family, x._given = family, None
        self._made.append(weakref.ref(x))
        return x

    def _arguments(self, op: Op, given: tuple[Any, ...], options: tuple[Any, ...], out: Any) -> list[Argument]:
        named = dtypes_named(op, tensor_dtypes(given), options)
        operands = [self.operand(self._not_widened(x, named) if named else x) for x in given]
        sizes = {at: x for at, x in enumerate(operands) if isinstance(x, TracedSize)}
        for at, size in sizes.items():  # To lists beside it, a size is like any integer.
            operands[at] = 0 if size.numpy_dtype is None else np.zeros((), widened_dtype(size.numpy_dtype))
        wide: dict[int, Argument] = {}
        if floats := {at: x._float64 for at, x in enumerate(operands) if isinstance(x, Traced) and x._float64}:
            # They came as lists, so they are read as any list in their place would be.
            sample = with_lists_read(op, [[0.0] if at in floats else x for at, x in enumerate(operands)], options, out)
            wide = {at: argument for at, argument in floats.items() if sample[at].dtype == FLOAT64}
        for at in wide:
            operands[at] = np.broadcast_to(0.0, operands[at].shape)
        read = with_lists_read(op, operands, options, out)
        for at, size in sizes.items():
            has_dtype = isinstance(read[at], np.ndarray)
            wide[at] = self.apply(FULL, (), ((), size, read[at].dtype))._name if has_dtype else size.size
        return [wide[at] if at in wide else self._argument(x) for at, x in enumerate(read)]

    def _not_widened(self, x: Any, named: Sequence[DType]) -> Any:
        """Where it would keep its dtype eagerly, an array or an argument that came as one gets that back."""
        given = x._given if isinstance(x, Traced) else given_as(x)
        if not (given and escapes_widening(given[0], named) and is_widened(given[1])):
            return x
        if isinstance(x, np.generic):
            return as_it_is(self.engine, np.asarray(x))
        return self.apply(ASTYPE, (x,), (own_dtype(given[1]),))

    def operand(self, x: Any) -> Any:
        if isinstance(x, Traced):
            if x._trace is not self:
                raise LeftOverError(
                    "an operand was stored by an earlier trace, and has no values; "
                    "have that function return it, and pass it as an input"
                )
            if not self.builder.is_tensor(x._name):
                raise ArgumentError("a tensor that a branch or a loop made is used outside it; return it from there")
            if x._view and x._view.gathered_at not in (None, self.writes.moment):
                return x._view.again(x._view.base)
            return x
        if isinstance(x, list | tuple) and (sizes := [size for size in x if isinstance(size, TracedSize)]):
            raise ArgumentError(
                f"the size {sizes[0]} changes from call to call, so no list can hold it; concat full((1,), size)"
            )
        return x if isinstance(x, (TracedSize, *PYTHON_DATA, np.generic)) else self._captures.tensor_for(x)

    def _argument(self, x: Any) -> Argument:
        if isinstance(x, Traced):
            return x._name
        if type(x) in NUMBERS:
            number: float = x
            return number
        if not isinstance(x, Handle):
            return Literal(np.array(x, order="C"))
        if id(x) not in self._refs:
            self._tensors[name := f"weight.{len(self._tensors)}"] = x
            self._refs[id(x)] = Ref(name)
        return self._refs[id(x)]


def _named(option: Any) -> Any:
    """With names in place of the sizes that the function took from shapes."""
    if isinstance(option, list | tuple):
        return tuple(map(_named, option))
    if isinstance(option, Traced):
        raise ArgumentError("only a size can be a tensor, and only one of integers; pass int(x) or a tuple")
    return unwrapped(option)


def type_of(tensor: Handle) -> TensorType:
    return TensorType(tensor._layout.dtype, tensor._layout.shape)
