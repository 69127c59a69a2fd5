"""Takes the large constants out of a graph, as refs to tensors of the pipeline's own."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar, cast

import numpy as np

from shunter._detect.limits import usable_threads
from shunter._dtypes import Array, DType, Shape
from shunter._graph import LARGEST_INLINE_BYTES, Argument, Graph, Literal, Ref, Step, with_nested
from shunter._onnx.progress import Progress
from shunter._ops import INNER_OPS, OPS
from shunter._ops.movement import CONCAT

Held = TypeVar("Held")
_PIECE_BYTES = 2 << 20
_MOST_THREADS = 4


class Arrays:
    """The refs' values, each in parts that are joined along the last axis."""

    def __init__(self) -> None:
        self._parts: dict[str, Sequence[Array]] = {}
        self._names: dict[Hashable, str] = {}

    def ref_to(self, *parts: Array) -> Ref:
        key = tuple((x.__array_interface__["data"][0], x.dtype, x.shape, x.strides) for x in parts)
        name = self._names.setdefault(key, f"weights.{len(self._names)}")
        self._parts[name] = parts
        return Ref(name)

    def copied(
        self, new: Callable[[DType, Shape], tuple[Held, Array]], release: Callable[[], None], progress: Progress
    ) -> dict[str, Held]:
        """A round at a time, so that the file's pages and the copy are never both in memory. Fresh memory is slow to
        touch, so threads share each round."""
        held, total = dict[str, Held](), sum(x.nbytes for parts in self._parts.values() for x in parts)
        pieces, done, size = list[tuple[Array, Array]](), 0, 0
        threads = min(usable_threads(), _MOST_THREADS)
        with ThreadPoolExecutor(threads) as pool:
            while self._parts:
                name, parts = self._parts.popitem()
                held[name], target = new(parts[0].dtype, (*parts[0].shape[:-1], sum(x.shape[-1] for x in parts)))
                for piece in _pieces(target, parts):
                    pieces.append(piece)
                    size += piece[0].nbytes
                    if size >= 2 * threads * _PIECE_BYTES or done + size == total:
                        list(pool.map(_copy, (pieces[at::threads] for at in range(threads))))
                        release()
                        pieces, done, size = [], done + size, 0
                        progress.report("weights", done, total)
        return held


def _pieces(target: Array, parts: Sequence[Array]) -> Iterator[tuple[Array, Array]]:
    start = 0
    for source in parts:
        place, start = target[..., start : start + source.shape[-1]], start + source.shape[-1]
        if source.flags.c_contiguous and place.flags.c_contiguous:
            source, place = source.reshape(-1), place.reshape(-1)
        step = max(1, _PIECE_BYTES * len(source) // source.nbytes)
        yield from ((place[at : at + step], source[at : at + step]) for at in range(0, len(source), step))


def _copy(pieces: Sequence[tuple[Array, Array]]) -> None:
    for target, source in pieces:
        np.copyto(target, source)


def new_step(op: str, out: str, **keywords: Any) -> Step:
    """For a pass that knows it to be right. The options are as JSON can hold them."""
    found = OPS.get(op) or INNER_OPS[op]
    arguments, options = found.bind((), keywords)
    narrowed, options = found.narrowed(options)
    return Step(narrowed, keywords, arguments, options, (out,), None)


def unused_names(graph: Graph, stem: str) -> Iterator[str]:
    taken = {*graph.inputs, *(name for step in with_nested(graph.steps) for name in step.out)}
    return (name for number in itertools.count() if (name := f"{stem}.{number}") not in taken)


def _is_large(x: Argument) -> bool:
    return isinstance(x, Literal) and x.array.nbytes > LARGEST_INLINE_BYTES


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
                known[x] = ref_for(x.array) if _is_large(x) else Literal(x.array.copy())
            return known[x]

        def ref_for(array: Array) -> Argument:
            """It is held as it lies in memory, so that its transposes share it."""
            order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
            if array.flags.c_contiguous:
                return arrays.ref_to(array)
            axes = tuple(map(order.index, range(array.ndim)))
            written.append(new_step("permute_dims", next(names), x=arrays.ref_to(array.transpose(order)), axes=axes))
            return written[-1].out[0]

        known: dict[Literal, Argument] = {}
        for step in steps:
            if step.op is CONCAT and step.options == (-1,) and all(map(_is_large, step.arguments)):
                step = new_step(
                    "index", step.out[0], x=arrays.ref_to(*(cast(Literal, x).array for x in step.arguments)), index=()
                )
            if step.number is not None or step.blocks or Literal in map(type, step.arguments):
                blocks = tuple(replace(x, steps=steps_of(x.steps)) for x in step.blocks)
                keywords = {name: held(value) for name, value in step.keywords.items()}
                step = Step(step.op, keywords, held(step.arguments), step.options, step.out, None, None, blocks)
            written.append(step)
        return tuple(written)

    steps = steps_of(graph.steps)
    refs = dict.fromkeys(x.name for step in with_nested(steps) for x in step.arguments if isinstance(x, Ref))
    return replace(graph, steps=steps, refs=tuple(refs)), arrays
