"""Changes a model's weights so that it has less to do: scales go into them, and matmuls of one input are joined."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from shunter._dtypes import FLOAT32, FLOAT64, Array
from shunter._graph import Argument, Graph, Literal, Step, with_nested
from shunter._onnx.weights import new_step, unused_names
from shunter._ops.views import View


def with_weights_folded(graph: Graph, release: Callable[[], None]) -> Graph:
    """Its dead steps go too. `release` is called whenever weights have been read."""
    graph = replace(graph, steps=tuple(step for _, step in graph.live_steps()))
    names = unused_names(graph, "folded")
    for rewrite in (_with_scales_folded, _with_matmuls_joined):
        changes: dict[int, Sequence[Step]] = {}
        for old, new in rewrite(_Readers(graph), names):
            changes |= {id(step): () for step in old} | {id(old[0]): new}
            release()
        graph = replace(graph, steps=tuple(each for step in graph.steps for each in changes.get(id(step), [step])))
    return graph


class _Readers:
    def __init__(self, graph: Graph) -> None:
        self.steps, self._outputs = graph.steps, graph.outputs
        self.of = defaultdict[Argument, list[Step]](list)
        for step in graph.steps:
            for name in step.reads:
                self.of[name].append(step)
        constants = (x for step in with_nested(graph.steps) for x in step.arguments if isinstance(x, Literal))
        self._uses = Counter(_address(x.array) for x in constants)

    def weights_of(self, step: Step) -> Array | None:
        """Those of a product that no other step reads, so that changing them takes no more memory."""
        weights = step.arguments[1] if step.op.name in ("conv", "matmul") else None
        if not isinstance(weights, Literal) or not isinstance(step.arguments[0], str) or "dtype" in step.keywords:
            return None
        fits = weights.array.dtype in (FLOAT32, FLOAT64) and self._uses[_address(weights.array)] == 1
        if step.op.name == "matmul":
            fits = fits and weights.array.ndim == 2 and step.keywords.keys() == {"a", "b"}
        return weights.array if fits and weights.array.size else None

    def only_step_after(self, step: Step) -> Step | None:
        readers = self.of[step.out[0]]
        return readers[0] if len(readers) == 1 and step.out[0] not in self._outputs else None


def _address(array: Array) -> int:
    address: int = array.__array_interface__["data"][0]
    return address


def _for_each_filter(product: Step, weights: Array, step: Step | None, x: str) -> Array | None:
    """The constant that a step applies to x, the product's result, if it has one finite value for each filter."""
    if not step or step.op.name not in ("add", "subtract", "multiply", "divide"):
        return None
    other = (
        step.arguments[1]
        if step.arguments[0] == x
        else step.arguments[0]
        if step.op.name in ("add", "multiply")
        else None
    )
    if not isinstance(other, Literal) or other.array.dtype != weights.dtype or not np.isfinite(other.array).all():
        return None
    # The filters' axis is the second of a convolution's result, and the last of a matmul's, whose rank is not known.
    shape = (1, len(weights), *(1,) * (weights.ndim - 2)) if product.op.name == "conv" else weights.shape[1:]
    if other.array.ndim > len(shape) or any(
        a not in (1, b) for a, b in zip(other.array.shape[::-1], shape[::-1], strict=False)
    ):
        return None
    return np.broadcast_to(other.array, shape).reshape(-1).astype(FLOAT64)


def _with_scales_folded(readers: _Readers, names: Iterator[str]) -> Iterator[tuple[list[Step], list[Step]]]:
    """A batch norm is such a scale and a shift."""
    for product in readers.steps:
        bias = product.keywords.get("bias")
        if (weights := readers.weights_of(product)) is None or not isinstance(bias, Literal | None):
            continue
        chain, scale, shift = [product], np.ones(()), bias.array.astype(FLOAT64) if bias else np.zeros(())
        while (step := readers.only_step_after(chain[-1])) and (
            values := _for_each_filter(product, weights, step, chain[-1].out[0])
        ) is not None:
            if step.op.name in ("add", "subtract"):
                shift = shift + (values if step.op.name == "add" else -values)
            elif np.all((abs(values) > 1e-12) & (abs(values) < 1e12) | (values == 0) & (step.op.name == "multiply")):
                scale, shift = (x * values if step.op.name == "multiply" else x / values for x in (scale, shift))
            else:  # The weights might overflow, or vanish.
                break
            chain.append(step)
        if not scale.ndim:
            continue
        out, scale = chain[-1].out[0], scale.astype(weights.dtype)
        shifts = Literal(np.broadcast_to(shift, scale.shape).astype(weights.dtype))
        if product.op.name == "conv":
            scaled = Literal(weights * scale.reshape(-1, *(1,) * (weights.ndim - 1)))
            yield chain, [new_step("conv", out, **{**product.keywords, "weight": scaled, "bias": shifts})]
        else:
            first = new_step("matmul", next(names), a=product.arguments[0], b=Literal(weights * scale))
            yield chain, [first, new_step("add", out, a=first.out[0], b=shifts)]


def _with_matmuls_joined(readers: _Readers, names: Iterator[str]) -> Iterator[tuple[list[Step], list[Step]]]:
    """Only where views follow, as for attention's q, k and v. Other steps could no longer fuse with their matmul."""
    for x, steps in readers.of.items():
        parts = []
        for product in steps:
            if product.op.name != "matmul" or (weights := readers.weights_of(product)) is None:
                continue
            after = readers.only_step_after(product)
            bias = (
                _for_each_filter(product, weights, after, product.out[0]) if after and after.op.name == "add" else None
            )
            chain = [product] if bias is None or not after else [product, after]
            if all(isinstance(each.op, View) for each in readers.of[chain[-1].out[0]]):
                parts.append((chain, weights, np.zeros(weights.shape[1]) if bias is None else bias))
        if len(parts) < 2 or len({(weights.dtype, len(weights)) for _, weights, _ in parts}) > 1:
            continue
        chains, matrices, biases = zip(*parts, strict=True)
        new = [new_step("concat", next(names), tensors=list(map(Literal, matrices)), axis=-1)]  # as they are copied
        new.append(new_step("matmul", next(names), a=x, b=new[0].out[0]))
        if any(chain[1:] for chain in chains):
            new.append(
                new_step(
                    "add", next(names), a=new[1].out[0], b=Literal(np.concatenate(biases, dtype=matrices[0].dtype))
                )
            )
        joined, start = new[-1].out[0], 0
        for chain, matrix in zip(chains, matrices, strict=True):
            new.append(
                new_step("slice", chain[-1].out[0], x=joined, axis=-1, start=start, stop=start + matrix.shape[1])
            )
            start += matrix.shape[1]
        yield [step for chain in chains for step in chain], new
