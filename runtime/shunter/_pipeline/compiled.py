"""A pipeline that is traced from a function."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._errors import ArgumentError
from shunter._execution.operands import is_lender
from shunter._execution.plans import Plans, Recent
from shunter._execution.recording import recorder
from shunter._graph.builder import is_name
from shunter._graph.sizes import Size
from shunter._native import Handle
from shunter._pipeline import Linked, Pipeline
from shunter._pipeline.inputs import as_tensor, declared_inputs, recorded_inputs
from shunter._pipeline.tracing import Trace

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_TENSORS = (Handle, np.ndarray, np.generic)


@dataclass(frozen=True, slots=True)
class _Version:
    """The function as it was traced once. `result` is what it returned, with a _Hole for each tensor."""

    linked: Linked
    result: Any


class _Hole:
    pass


class CompiledPipeline(Pipeline):
    """Takes and gives what its function does."""

    def __init__(self, engine: Engine, function: Callable[..., Any], inputs: Any, outputs: Any) -> None:
        if not callable(function):
            raise ArgumentError(f"compile: needs a function, not {function!r:.80}")
        if not isinstance(inputs, Mapping | None):
            raise ArgumentError(f'compile: inputs must be like {{"x": {{"shape": [-1, 4]}}}}, not {inputs!r:.80}')
        outputs = [outputs] if isinstance(outputs, str) else outputs
        if outputs is not None and not (
            isinstance(outputs, list | tuple) and all(map(is_name, outputs)) and len(set(outputs)) == len(outputs)
        ):
            raise ArgumentError(f"compile: outputs must be a list of different names, not {outputs!r:.80}")
        functools.update_wrapper(self, function, updated=())
        super().__init__(engine)
        self._function, self._output_names = function, outputs
        self._versions: Recent[_Version] = Recent()
        self._declared = None if inputs is None else self._trace_declared(inputs)
        self._last = self._declared

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> Any:
        if recorder.get():
            return self._record(inputs, named_inputs)
        version, tensors = self._version_for(inputs, named_inputs)
        results = version.linked.plans.run(tensors + version.linked.refs)
        if version.result is _Hole:
            return results[0]
        remaining = iter(results)
        return _mapped(version.result, lambda leaf: next(remaining) if leaf is _Hole else leaf)

    def _record(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> Any:
        """Called from a function that is being traced, its steps become that function's."""
        if version := self._declared:
            return self._call_declared(recorded_inputs(self._engine, version.linked.plans.graph.inputs, args, keywords))

        def leaf(x: Any) -> Any:
            return as_tensor(self._engine, x) if _is_tensor(x) and not isinstance(x, Handle) else x

        args, keywords = _mapped((args, keywords), leaf, _is_tensor)
        return self._function(*args, **keywords)

    def _prepare(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[Linked, list[Handle]]:
        version, tensors = self._version_for(args, keywords)
        return version.linked, tensors

    def _latest(self) -> Linked:
        if not self._last:
            raise ArgumentError("the function has not been traced yet; call it once, or give compile its inputs")
        return self._last.linked

    def _version_for(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> tuple[_Version, list[Handle]]:
        if version := self._declared:
            return version, declared_inputs(self._engine, version.linked.plans.graph.inputs, args, keywords)
        tensors: list[Handle] = []
        key = self._key((*args, *keywords.items()) if keywords else args, tensors), len(args)
        version = self._versions.get(key) or self._versions.put(key, self._trace_call(args, keywords, tensors))
        self._last = version
        return version, tensors

    def _key(self, values: Sequence[Any], tensors: list[Handle]) -> Hashable:
        """All that a trace depends on. It adds the tensors among the values to `tensors`."""
        key: list[Hashable] = []
        for x in values:
            if _is_tensor(x):
                tensors.append(tensor := as_tensor(self._engine, x))
                key.append((tensor._layout.dtype, tensor._layout.shape))
            elif isinstance(x, list | tuple | dict):
                key.append((type(x), self._key(list(x.items()) if isinstance(x, dict) else x, tensors)))
            elif isinstance(x, Hashable):
                key.append((type(x), repr(x) if isinstance(x, float) else x))
            else:
                raise ArgumentError(f"an argument is a {type(x).__name__}, which is neither a tensor nor hashable")
        return tuple(key)

    def _trace_call(self, args: tuple[Any, ...], keywords: Mapping[str, Any], tensors: list[Handle]) -> _Version:
        trace, layouts = Trace(self._engine), iter(x._layout for x in tensors)

        def traced(name: str, value: Any) -> Any:
            def leaf(x: Any) -> Any:
                if not _is_tensor(x):
                    return x
                layout, stem = next(layouts), name if is_name(name) else "x"
                numbered = stem if x is value else f"{stem:.100}.{len(trace.input_names)}"
                return trace.add_input(trace.unused_name(numbered), {"dtype": layout.dtype, "shape": layout.shape})

            return _mapped(value, leaf, _is_tensor)

        names = _positional_names(self._function)
        args = tuple(traced(names[at] if at < len(names) else f"x{at}", x) for at, x in enumerate(args))
        keywords = {name: traced(name, x) for name, x in keywords.items()}
        with trace.recording():
            return self._finish(trace, self._function(*args, **keywords))

    def _trace_declared(self, inputs: Mapping[str, Any]) -> _Version:
        trace = Trace(self._engine)
        traced = {name: trace.add_input(name, fields) for name, fields in inputs.items()}
        with trace.recording():
            return self._finish(trace, self._call_declared(traced))

    def _call_declared(self, inputs: Mapping[str, Any]) -> Any:
        """By name if the function's parameters have the inputs' names, and else in their order."""
        signature = _signature(self._function)
        if signature and _accepts(signature, **inputs):
            return self._function(**inputs)
        if signature and not _accepts(signature, *inputs.values()):
            raise ArgumentError(
                f"compile: the function takes {signature}, but inputs has {', '.join(inputs) or 'none'}"
            )
        return self._function(*inputs.values())

    def _finish(self, trace: Trace, result: Any) -> _Version:
        results = list(_tensors_in(result))
        if not results:
            raise ArgumentError(f"compile: the function must return tensors, not {result!r:.80}")
        names = self._output_names
        if names is None:
            keys = list(result) if isinstance(result, dict) and len(result) == len(results) else []
            numbered = [f"output{n}" for n in range(len(results))] if results[1:] else ["output"]
            names = [trace.unused_name(name) for name in (keys if keys and all(map(is_name, keys)) else numbered)]
        elif len(names) != len(results):
            raise ArgumentError(
                f"compile: outputs has {len(names)} names, but the function returns {len(results)} tensors"
            )
        graph = trace.finish(results, names)
        linked = Linked(Plans(self._engine, graph), [trace.tensors[name] for name in graph.refs])
        return _Version(linked, _mapped(result, lambda leaf: _Hole if isinstance(leaf, _TENSORS) else leaf))


def _is_tensor(x: Any) -> bool:
    """A list of numbers is one. A tuple of them is more likely a shape."""
    if type(x) is not list:
        return isinstance(x, _TENSORS) or is_lender(x)
    while isinstance(x, list) and x:
        x = x[0]
    return isinstance(x, int | float | np.generic)


def _mapped(tree: Any, leaf: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda x: False) -> Any:
    if isinstance(tree, dict):
        return {name: _mapped(x, leaf, is_leaf) for name, x in tree.items()}
    if not isinstance(tree, list | tuple) or is_leaf(tree):
        return leaf(tree)
    items = [_mapped(x, leaf, is_leaf) for x in tree]
    return getattr(type(tree), "_make", type(tree))(items)


def _tensors_in(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        for x in tree.values() if isinstance(tree, dict) else tree:
            yield from _tensors_in(x)
    elif isinstance(tree, _TENSORS):
        yield tree
    elif isinstance(tree, Size):
        raise ArgumentError(f"compile: the size {tree} changes from call to call, so the function cannot return it")
    elif not isinstance(tree, int | float | str | np.dtype | None):
        raise ArgumentError(
            f"compile: the function may return tensors, and tuples, lists and dicts of them, not {tree!r:.80}"
        )


def _signature(function: Callable[..., Any]) -> inspect.Signature | None:
    with suppress(TypeError, ValueError):
        return inspect.signature(function)
    return None


def _accepts(signature: inspect.Signature, /, *args: Any, **keywords: Any) -> bool:
    try:
        signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def _positional_names(function: Callable[..., Any]) -> list[str]:
    parameters = signature.parameters.values() if (signature := _signature(function)) else ()
    return [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
