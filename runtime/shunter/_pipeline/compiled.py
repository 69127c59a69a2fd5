"""A pipeline that is traced from a function."""

from __future__ import annotations

import functools
import threading
import warnings
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from shunter._dtypes import FLOAT64, DType
from shunter._errors import ArgumentError, DTypeError
from shunter._execution.apply import Role, is_scalar
from shunter._execution.python_data import is_python_data, to_array
from shunter._execution.recent import Recent
from shunter._execution.recording import recorder
from shunter._graph.builder import is_name
from shunter._native import Handle
from shunter._pipeline import Linked, Pipeline
from shunter._pipeline.inlining import inline
from shunter._pipeline.inputs import as_tensor, declared_inputs
from shunter._pipeline.kept import Kept
from shunter._pipeline.places import Call
from shunter._pipeline.python_state import PythonState
from shunter._pipeline.signatures import accepts, is_a_method, positional_names, signature_of
from shunter._pipeline.traced import LeftOverError, given_as
from shunter._pipeline.traced_writes import A_LIST
from shunter._pipeline.tracing import Trace
from shunter._pipeline.trees import TENSORS, call_on_copies, is_tensor, mapped, tensors_in

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_RETRACES_BEFORE_WARNING = 5


class _Hole:
    pass


@dataclass(frozen=True, slots=True)
class _Version:
    """The function as it was traced once. `result` is what it returned, with a _Hole for each tensor."""

    linked: Linked
    result: Any
    state: PythonState | None
    items: tuple[tuple[int, str, str], ...] = ()  # the place, name and text of each list whose items were read
    narrowed: tuple[tuple[int, str, DType], ...] = ()  # the place and name of each list that has to fit a dtype

    def texts_of(self, lists: Mapping[int, Any]) -> tuple[str, ...]:
        return tuple(repr(lists[at]) for at, _, _ in self.items)

    def change(self, call: Call, lists: Mapping[int, Any]) -> tuple[str, object] | None:
        """The name and the old value of something that the trace depends on, and that is not as it was."""
        for at, name, text in self.items:
            if repr(lists[at]) != text:
                return name, text
        for at, name, dtype in self.narrowed:
            try:
                to_array(lists[at], dtype)
            except DTypeError:  # Only a part of it may have to fit, which a new trace finds out.
                return name, None
        return self.state.change(call) if self.state else None

    def filled(self, results: Sequence[Any]) -> Any:
        if self.result is _Hole:
            return results[0]
        remaining = iter(results)
        return mapped(self.result, lambda leaf: next(remaining) if leaf is _Hole else leaf)


@dataclass(slots=True)
class _Traces:
    """A function's versions by their arguments; for a method, those of one instance."""

    versions: Recent[_Version] = field(default_factory=Recent)
    last: _Version | None = None
    retraces: int = 0
    instance: object = None  # or a weak reference to it


class _SameObject:
    """A key for an argument that cannot be hashed."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _SameObject) and self.value is other.value


class CompiledPipeline(Pipeline):
    """Takes and gives what its function does."""

    def __init__(self, engine: Engine, function: Callable[..., Any], inputs: Any, outputs: Any, sizes: Any) -> None:
        if not callable(function):
            raise ArgumentError(f"compile: needs a function, not {function!r:.80}")
        if not isinstance(inputs, Mapping | None):
            raise ArgumentError(f'compile: inputs must be like {{"x": {{"shape": [-1, 4]}}}}, not {inputs!r:.80}')
        if not isinstance(sizes, Mapping | None):
            raise ArgumentError(f'compile: sizes must be like {{"k": 10}}, not {sizes!r:.80}')
        if sizes is not None and inputs is None:
            raise ArgumentError("compile: sizes goes with inputs; give those too, or pass a plain number at each call")
        outputs = [outputs] if isinstance(outputs, str) else outputs
        if outputs is not None and not (
            isinstance(outputs, list | tuple) and all(map(is_name, outputs)) and len(set(outputs)) == len(outputs)
        ):
            raise ArgumentError(f"compile: outputs must be a list of different names, not {outputs!r:.80}")
        functools.update_wrapper(self, function, updated=())
        super().__init__(engine)
        self._function, self._output_names, self._sizes = function, outputs, sizes or {}
        self._declared = None if inputs is None else self._trace_declared(inputs)
        self._tracing = threading.RLock()  # or a thread could meet what another has made and not yet given values
        self._traces = _Traces(last=self._declared)
        self._is_a_method = inputs is None and is_a_method(function)
        self._traces_by_instance: dict[int, _Traces] = {}

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """As a method, it is a pipeline of its own for each instance."""
        if instance is None or not self._is_a_method:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = self.__dict__ | {"_is_a_method": False, "_traces": self._traces_of(instance)}
        bound._function = bound.__dict__["__wrapped__"] = MethodType(self._function, instance)
        return bound

    def _traces_of(self, instance: object) -> _Traces:
        known, key = self._traces_by_instance, id(instance)
        if key not in known:
            with suppress(TypeError):  # one with __slots__ has to be kept alive, or another would take its id
                instance = weakref.ref(instance, lambda _: known.pop(key, None))
            known[key] = _Traces(instance=instance)
        return known[key]

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        if trace := recorder.get():
            return self._record(cast(Trace, trace), inputs, named_inputs)
        version, tensors = self._version_for(inputs, named_inputs)
        return version.filled(version.linked.run(tensors))

    def _record(self, trace: Trace, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """Called from a function that is being traced, its steps become that function's."""
        if version := self._declared:
            return version.filled(inline(trace, version.linked.refreshed(), args, keywords))
        args, keywords = mapped((args, keywords), lambda x: trace.as_argument(x) if is_tensor(x) else x, is_tensor)
        result = call_on_copies(self._function, args, dict(keywords))
        return mapped(result, lambda x: trace.result_from(x) if isinstance(x, TENSORS) else x)

    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        version, tensors = self._version_for(args, keywords, is_a_call=False)
        return version.linked, tensors

    def _latest(self) -> Linked:
        if not self._traces.last:
            raise ArgumentError("the function has not been traced yet; call it once, or give compile its inputs")
        if items := self._traces.last.items:
            name = items[0][1]
            raise ArgumentError(
                f"the function read items of the list {name}, which are fixed in its graph; call it with a tensor first"
            )
        if (state := self._traces.last.state) and (changed := state.change_since_trace(self._function)):
            raise ArgumentError(
                f"{changed} has changed since the function was traced; call the function again first, or if each call "
                "changes it, return it and pass it in again"
            )
        return self._traces.last.linked.refreshed()

    def _version_for(
        self, args: tuple[Any, ...], keywords: Mapping[str, Any], is_a_call: bool = True
    ) -> tuple[_Version, list[Handle]]:
        if version := self._declared:
            linked, keywords = version.linked.refreshed().taking_sizes(keywords)
            tensors = declared_inputs(self._engine, linked, args, keywords)
            return version if linked is version.linked else _Version(linked, version.result, None), tensors
        traces, call = self._traces, (self._function, args, keywords)
        tensors = []
        lists: dict[int, Any] = {}
        key = self._key((*args, *keywords.items()) if keywords else args, tensors, lists), len(args)
        version = traces.versions.get(key)
        if version and version.items:
            version = traces.versions.get((key, version.texts_of(lists))) or version
        if version and (change := version.change(call, lists)):
            self._note_change(*change)
            version = None
        if not version:
            with self._tracing:
                version = self._trace_call(call, tensors, lists, is_a_call)
            traces.versions.put(key, version)
            if version.items:
                traces.versions.put((key, version.texts_of(lists)), version)
        elif version.linked.copies:
            version.linked.refreshed()
        traces.last = version
        for at, floats in lists.items():
            if not isinstance(tensors[at], Handle):
                dtype = list(version.linked.plans.graph.inputs.values())[at].dtype
                tensors[at] = as_tensor(self._engine, floats, dtype)
        if version.linked.plans.written:
            given: list[Any] = []
            mapped((args, dict(keywords)), lambda x: given.append(x) if is_tensor(x) else None, is_tensor)
            version.linked.check_written(given, tensors)
        return version, tensors

    def _note_change(self, name: str, old_value: object) -> None:
        traces = self._traces
        if is_tensor(old_value) or isinstance(old_value, tuple):  # which may be a list's items
            traces.versions = Recent()  # or those of other shapes would keep it alive
        traces.retraces += 1
        if traces.retraces == _RETRACES_BEFORE_WARNING:
            warnings.warn(
                f"{getattr(self, '__name__', 'the function')} has been traced again {traces.retraces} times, which is "
                f"slow, because {name} keeps changing; pass it as a tensor argument, or write to one tensor in place",
                RuntimeWarning,
                stacklevel=4,
            )

    def _key(self, values: Sequence[Any], tensors: list[Any], lists: dict[int, Any]) -> Hashable:
        """What a trace depends on among the arguments. It adds the tensors among them to `tensors`.

        Those that are lists also go to `lists`, by their place. The trace decides the dtype of a list of floats, so
        only its shape is added to `tensors`.
        """
        key: list[Hashable] = []
        for x in values:
            # The usual argument, in few steps. A short kernel takes less time than the general way.
            if isinstance(x, Handle) and x._engine is self._engine and (shape := (layout := x._layout).shape):
                tensors.append(x)
                key.append((layout.dtype, shape, None, "array"))
            elif is_tensor(x):
                if type(x) is list:
                    lists[len(tensors)] = x
                if type(x) is list and is_python_data(x) and (array := to_array(x, floats=FLOAT64)).dtype == FLOAT64:
                    tensors.append(array.shape)
                    key.append((float, array.shape, None))
                else:
                    tensors.append(tensor := as_tensor(self._engine, x))
                    key.append((tensor._layout.dtype, tensor._layout.shape, given_as(x), _role_as_input(x)))
            elif isinstance(x, list | tuple | dict):
                key.append((type(x), self._key(list(x.items()) if isinstance(x, dict) else x, tensors, lists)))
            else:
                key.append(_plain_key(x))
        return tuple(key)

    def _trace_call(self, call: Call, tensors: list[Any], lists: dict[int, Any], is_a_call: bool) -> _Version:
        _, args, keywords = call
        trace, state = Trace(self._engine), PythonState(call)

        def traced(name: str, value: Any) -> Any:
            def leaf(x: Any) -> Any:
                if not is_tensor(x):
                    return x
                at, stem = len(trace.input_names), name if is_name(name) else "x"
                own_name = trace.unused_name(stem if x is value else f"{stem:.100}.{at}")
                if isinstance(given := tensors[at], Handle):
                    own = trace.add_input(own_name, {"dtype": given._layout.dtype, "shape": given._layout.shape})
                else:
                    own = trace.add_python_floats(own_name, given)
                own._list = (x, x) if at in lists else None
                own._given, own._role = given_as(x), _role_as_input(x)
                own._family.why_unwritable = A_LIST if at in lists else None
                return own

            return mapped(value, leaf, is_tensor)

        names = positional_names(self._function)
        args = tuple(traced(names[at] if at < len(names) else f"x{at}", x) for at, x in enumerate(args))
        keywords = {name: traced(name, x) for name, x in keywords.items()}
        try:
            with trace.recording():
                version = self._finish(trace, call_on_copies(self._function, args, keywords), state)
            state.end_trace(call, trace)
        finally:
            del args, keywords  # so that only what the function kept is alive
            if not is_a_call:
                state.undo(call)
            state.carry_values_on(call, trace, [lists.get(at, x) for at, x in enumerate(tensors)])
        named = [(at, trace.input_names[at], x) for at, x in lists.items()]
        items = ((at, name, repr(x)) for at, name, x in named if any(x is each for each in trace.lists_indexed))
        narrowed = {(at, name, dtype) for at, name, x in named for each, dtype in trace.lists_narrowed if x is each}
        return replace(version, items=tuple(items), narrowed=tuple(narrowed))

    def _trace_declared(self, inputs: Mapping[str, Any]) -> _Version:
        call: Call = self._function, (), {}
        state = PythonState(call)
        try:
            version, trace = self._trace_once(inputs)
            changed = state.change(call)
            if not (trace.kept or (changed and trace.alive())):
                return version
            # A second trace captures the weights that the first one made, so that writes to them are seen. It also
            # shows whether a call depends on what the one before it left.
            between = PythonState(call)
            try:
                second, again = self._trace_once(inputs)
                carried = between.advanced_tensor(call, again)
            except LeftOverError:
                raise _carries(changed[0] if changed else "a tensor") from None
            if carried:
                raise _carries(carried)
            refs, made = second.linked.refs, {id(x) for x in trace.kept if isinstance(x, Kept)}
            if any(id(refs[at - len(inputs)]) in made for at in second.linked.plans.written if at >= len(inputs)):
                raise _carries("a tensor that its first call makes")
            return second if trace.kept else version
        except BaseException:
            state.undo(call)
            raise

    def _trace_once(self, inputs: Mapping[str, Any]) -> tuple[_Version, Trace]:
        trace = Trace(self._engine)
        traced = {name: trace.add_input(name, fields) for name, fields in inputs.items()}
        sizes = {name: trace.add_size(name, default) for name, default in self._sizes.items()}
        with trace.recording():
            return self._finish(trace, self._call_declared(traced, sizes), None), trace

    def _call_declared(self, inputs: Mapping[str, Any], sizes: Mapping[str, Any]) -> Any:
        """By name if the function's parameters have the inputs' names, and else in their order."""
        signature = signature_of(self._function)
        if signature and accepts(signature, **inputs, **sizes):
            return self._function(**inputs, **sizes)
        if signature and not accepts(signature, *inputs.values(), **sizes):
            given = ", ".join(inputs) or "none"
            if sizes:
                given += f", and sizes has {', '.join(sizes)}"
            raise ArgumentError(f"compile: the function takes {signature}, but inputs has {given}")
        return self._function(*inputs.values(), **sizes)

    def _finish(self, trace: Trace, result: Any, state: PythonState | None) -> _Version:
        results = list(tensors_in(result))
        if not results and not any(step.targets for step in trace.builder.steps):
            raise ArgumentError(f"compile: the function must return tensors, not {result!r:.80}")
        names = self._output_names
        if names is None:
            keys = list(result) if isinstance(result, dict) and len(result) == len(results) else []
            numbered = [f"output{n}" for n in range(len(results))] if len(results) != 1 else ["output"]
            names = [trace.unused_name(name) for name in (keys if keys and all(map(is_name, keys)) else numbered)]
        elif len(names) != len(results):
            raise ArgumentError(
                f"compile: outputs has {len(names)} names, but the function returns {len(results)} tensors"
            )
        holes = mapped(result, lambda leaf: _Hole if isinstance(leaf, TENSORS) else leaf)
        return _Version(trace.finish(results, names), holes, state)


def _carries(name: str) -> ArgumentError:
    return ArgumentError(
        f"compile: the function replaces {name} for its next call, but with inputs it is not run again; leave inputs "
        "out, return the new value and pass it in again, or make the tensor before compile and write to it in place"
    )


def _role_as_input(x: Any) -> Role:
    """`+=` gives a scalar's name a new value, and leaves the caller's as it was."""
    return (
        "result"
        if isinstance(x, np.generic) or (isinstance(x, Handle) and not x._layout.rank and is_scalar(x))
        else "array"
    )


def _plain_key(x: Any) -> Hashable:
    if isinstance(x, float):
        return float, repr(x)  # -0.0 equals 0.0, and NaN equals nothing
    with suppress(TypeError):
        hash(x)
        return cast(Hashable, (type(x), x))
    if isinstance(x, Collection):  # whose items could change unseen
        raise ArgumentError(f"an argument is a {type(x).__name__}, which is neither a tensor nor hashable")
    return _SameObject(x)
