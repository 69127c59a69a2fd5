"""Takes the large constants out of a graph, as refs to tensors of the pipeline's own."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shunter._dtypes import Array, DType, Shape
from shunter._graph import LARGEST_INLINE_BYTES, Argument, Graph, Literal, Ref, Step, with_nested
from shunter._onnx.progress import Progress
from shunter._ops import OPS

Held = TypeVar("Held")
_BYTES_AT_ONCE = 8 << 20


class Arrays:
    """The refs' values. Each is as it lies in memory, so that its transposes share it."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._names: dict[Hashable, str] = {}

    def ref_to(self, array: Array) -> Ref:
        key = array.__array_interface__["data"][0], array.dtype, array.shape, array.strides
        name = self._names.setdefault(key, f"weights.{len(self._names)}")
        self._arrays[name] = array
        return Ref(name)

    def copied(
        self, new: Callable[[DType, Shape], tuple[Held, Array]], release: Callable[[], None], progress: Progress
    ) -> dict[str, Held]:
        """A piece at a time, so that the file's pages and the copy are never both in memory."""
        held, done, released = {}, 0, 0
        total = sum(x.nbytes for x in self._arrays.values())
        for name in list(self._arrays):
            source = self._arrays.pop(name)
            held[name], target = new(source.dtype, source.shape)
            if source.flags.c_contiguous:
                source, target = source.reshape(-1), target.reshape(-1)
            step = max(1, _BYTES_AT_ONCE * len(source) // source.nbytes)
            for start in range(0, len(source), step):
                np.copyto(target[start : start + step], source[start : start + step])
                done += source[start : start + step].nbytes
                if done - released >= _BYTES_AT_ONCE // 2:
                    release()
                    released = done
                    progress.report("weights", done, total)
        return held


def new_step(op: str, out: str, **keywords: Any) -> Step:
    """For a pass that knows it to be right. The options are as JSON can hold them."""
    arguments, options = OPS[op].bind((), keywords)
    narrowed, options = OPS[op].narrowed(options)
    return Step(narrowed, keywords, arguments, options, (out,), None)


def unused_names(graph: Graph, stem: str) -> Iterator[str]:
    taken = {*graph.inputs, *(name for step in with_nested(graph.steps) for name in step.out)}
    return (name for number in itertools.count() if (name := f"{stem}.{number}") not in taken)


def with_refs(graph: Graph) -> tuple[Graph, Arrays]:
    arrays, names = Arrays(), unused_names(graph, "turned")

    def steps_of(steps: Sequence[Step]) -> tuple[Step, ...]:
        written: list[Step] = []

        def held(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return type(x)(map(held, x))
            if not isinstance(x, Literal):
                return x
            if x not in known:
                known[x] = ref_for(x.array) if x.array.nbytes > LARGEST_INLINE_BYTES else Literal(x.array.copy())
            return known[x]

        def ref_for(array: Array) -> Argument:
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            if array.flags.c_contiguous:
                return arrays.ref_to(array)
            axes = tuple(map(order.index, range(array.ndim)))
            written.append(new_step("permute_dims", next(names), x=arrays.ref_to(array.transpose(order)), axes=axes))
            return written[-1].out[0]

        known: dict[Literal, Argument] = {}
        for step in steps:
            if step.number is not None or step.blocks or Literal in map(type, step.arguments):
                blocks = tuple(replace(x, steps=steps_of(x.steps)) for x in step.blocks)
                keywords = {name: held(value) for name, value in step.keywords.items()}
                step = Step(step.op, keywords, held(step.arguments), step.options, step.out, None, None, blocks)
            written.append(step)
        return tuple(written)

    steps = steps_of(graph.steps)
    refs = dict.fromkeys(x.name for step in with_nested(steps) for x in step.arguments if isinstance(x, Ref))
    return replace(graph, steps=steps, refs=tuple(refs)), arrays
