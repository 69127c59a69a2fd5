"""einsum and tensordot, as matmuls. Each axis has a label, and axes with one label go together."""

import math
import re
from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from shunter._dtypes import MAX_RANK, Shape, shape_text
from shunter._errors import ArgumentError, LimitError, ShapeError
from shunter._ops.base import Option, broadcast_shape, parse_integers, parse_nested, without_half
from shunter._ops.composite import Ops, Placeholder, composite
from shunter._options import parse_integer
from shunter._sizes import assume, equal, fixed, same

_MOST_OPERANDS = 16
_TERM = r"[A-Za-z]*(\.\.\.[A-Za-z]*)?"


class _Term(NamedTuple):
    x: Placeholder
    labels: Sequence[Hashable]

    def size_of(self, labels: Sequence[Hashable]) -> Shape:
        return tuple(self.x.shape[self.labels.index(label)] for label in labels)

    def in_order(self, labels: Sequence[Hashable]) -> Any:
        return self.x.ops.transpose(self.x, [self.labels.index(label) for label in labels])

    def summed_to(self, kept: Collection[Hashable]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        if not axes:
            return self
        total = self.x.ops.sum(self.x, axes, dtype=without_half(self.x.dtype))
        return _Term(total, [x for x in self.labels if x in kept])


def _product(ops: Ops, a: _Term, b: _Term, kept: Collection[Hashable]) -> _Term:
    """Summed over the labels that are not kept. The axes are those of both, then a's own, then b's own.

    float16 gives float32, so that a whole contraction rounds once.
    """
    dtype = without_half(np.result_type(a.x.dtype, b.x.dtype))
    a, b = a.summed_to({*kept, *b.labels}), b.summed_to({*kept, *a.labels})
    batch, inner = ([x for x in a.labels if x in b.labels and (x in kept) == stays] for stays in (True, False))
    rows, columns = ([x for x in own.labels if x not in other.labels] for own, other in ((a, b), (b, a)))
    labels, lead = [*batch, *rows, *columns], a.size_of(batch)
    m, k, n = (math.prod(sizes) for sizes in (a.size_of(rows), a.size_of(inner), b.size_of(columns)))
    left, right = a.in_order([*batch, *rows, *inner]), b.in_order([*batch, *inner, *columns])
    if not inner:
        right = right[(*[slice(None)] * len(batch), *[None] * len(rows))]
        return _Term(left[(..., *[None] * len(columns))].astype(dtype) * right, labels)
    if batch and not rows and not columns:  # Many dot products, which are quicker as one fused sum.
        return _Term(dots(ops, left.astype(dtype), right, range(len(batch), left.ndim)), labels)
    product = ops.matmul(ops.reshape(left, (*lead, m, k)), ops.reshape(right, (*lead, k, n)), dtype=dtype)
    return _Term(ops.reshape(product, (*lead, *a.size_of(rows), *b.size_of(columns))), labels)


def dots(ops: Ops, a: Placeholder, b: Placeholder, axes: Sequence[int]) -> Any:
    dtype = np.result_type(a.dtype, b.dtype)
    return ops.sum(a.astype(without_half(dtype)) * b, axes).astype(dtype)


def _parse_subscripts(value: object) -> str:
    if isinstance(value, str) and re.fullmatch(
        f"{_TERM}(,{_TERM})*(->{_TERM})?", text := value[:4096].replace(" ", "")
    ):
        return text
    raise ValueError('must be letters for the axes of each tensor, such as "ij,jk->ik" or "...i,...i->..."')


def _labels(text: str, hidden: int) -> list[Hashable]:
    """The axes behind `...` are numbered from the end, as broadcasting counts them."""
    before, _, after = text.partition("...")
    return [*before, *range(-hidden, 0), *after]


def _without_repeats(ops: Ops, x: Placeholder, labels: list[Hashable]) -> _Term:
    """A label that one tensor has twice means its diagonal."""
    while repeated := [label for label, count in Counter(labels).items() if count > 1]:
        first, second = [axis for axis, label in enumerate(labels) if label == repeated[0]][:2]
        if not assume(equal(x.shape[first], x.shape[second])):
            raise ShapeError(f"{repeated[0]} names axes of sizes {x.shape[first]} and {x.shape[second]} in one tensor")
        x = ops.diagonal(x, 0, first, second)
        labels = [*(label for axis, label in enumerate(labels) if axis not in (first, second)), repeated[0]]
    return _Term(x, labels)


def _read(ops: Ops, subscripts: str, tensors: list[Placeholder]) -> tuple[list[_Term], list[Hashable]]:
    """The terms, and the result's labels."""
    inputs, arrow, output = subscripts.partition("->")
    if len(texts := inputs.split(",")) != len(tensors):
        raise ArgumentError(f"{subscripts!r:.80} is for {len(texts)} tensors, but there are {len(tensors)}")
    if len(tensors) > _MOST_OPERANDS:
        raise LimitError(f"einsum: takes at most {_MOST_OPERANDS} tensors; contract some of them first")
    terms, most_hidden = [], 0
    for position, (text, x) in enumerate(zip(texts, tensors, strict=True)):
        hidden = x.ndim - len(text.replace("...", ""))
        if hidden < 0 or (hidden and "..." not in text):
            raise ShapeError(f"tensor {position} is {shape_text(x.shape)}, but {text!r:.80} names its axes")
        terms.append(_without_repeats(ops, x, _labels(text, hidden)))
        most_hidden = max(most_hidden, hidden)
    if not arrow:
        output = "..." + "".join(sorted(letter for letter in inputs if letter.isalpha() and inputs.count(letter) == 1))
    if most_hidden and "..." not in output:
        raise ArgumentError(f"the result of {subscripts!r:.80} needs ... too, for the axes that it stands for")
    for letter in output.replace("...", ""):
        if output.count(letter) > 1 or letter not in inputs:
            raise ArgumentError(f"the result's {letter} must occur once there, and in some tensor")
    return terms, _labels(output, most_hidden)


@composite(Option("subscripts", "word", _parse_subscripts))
def einsum(ops: Ops, tensors: list[Placeholder], subscripts: str) -> Any:
    """Sums of products by NumPy's subscripts, such as "ij,jk->ik", as matmuls."""
    dtype = np.result_type(*(x.dtype for x in tensors))
    terms, output = _read(ops, subscripts, [x.astype(dtype) for x in tensors])
    sizes: dict[Hashable, int] = {}
    for label, size in (pair for term in terms for pair in zip(term.labels, term.x.shape, strict=True)):
        if not (common := broadcast_shape((sizes.get(label, size),), (size,))):
            raise ShapeError(f"{'...' if isinstance(label, int) else label} has the sizes {sizes[label]} and {size}")
        sizes[label] = common[0]
    for at, (x, labels) in enumerate(terms):
        if not all(map(same, x.shape, shape := tuple(sizes[label] for label in labels))):
            terms[at] = _Term(ops.broadcast_to(x, shape), labels)

    def needed_beside(pair: Sequence[int]) -> set[Hashable]:
        return {*output, *(label for at, term in enumerate(terms) if at not in pair for label in term.labels)}

    def work(pair: Sequence[int]) -> int:
        return math.prod(sizes[label] for label in {*terms[pair[0]].labels, *terms[pair[1]].labels})

    while terms[1:]:
        # The cheapest product comes first, but an outer one, which only makes a larger tensor, comes last.
        pairs = list(combinations(range(len(terms)), 2))
        best, *others = [(i, j) for i, j in pairs if {*terms[i].labels} & {*terms[j].labels}] or pairs
        for pair in others:
            best = best if fixed(work(best) <= work(pair)) else pair
        product = _product(ops, terms[best[0]], terms[best[1]], needed_beside(best))
        terms = [product, *(term for at, term in enumerate(terms) if at not in best)]
    result = terms[0].summed_to(output).in_order(output)
    return ops.reshape(result, tuple(sizes[label] for label in output)).astype(dtype)


def _parse_axes(value: Any) -> int | tuple[Shape, ...]:
    value = parse_nested(value)
    if not isinstance(value, list | tuple):
        return parse_integer(value, 0, MAX_RANK)
    if len(value) != 2:
        raise ValueError("must be a count, or a pair with the axes of each tensor")
    return tuple(map(parse_integers, value))


@composite(Option("axes", "integers", _parse_axes, 2))
def tensordot(ops: Ops, a: Placeholder, b: Placeholder, axes: int | tuple[Shape, ...]) -> Any:
    """Sums of products over a's last axes and as many first ones of b, or over a pair of lists of axes."""
    shapes = f"a is {shape_text(a.shape)} and b is {shape_text(b.shape)}"
    lists = (range(-axes, 0), range(axes)) if isinstance(axes, int) else axes
    if not all(
        len(own) <= x.ndim and all(-x.ndim <= at < x.ndim for at in own) for x, own in zip((a, b), lists, strict=True)
    ):
        raise ShapeError(f"{shapes}, which lack the axes {axes}")
    of_a, of_b = ([at % x.ndim for at in own] for x, own in zip((a, b), lists, strict=True))
    if not len(of_a) == len({*of_a}) == len(of_b) == len({*of_b}):
        raise ShapeError(f"axes {axes} must name as many axes of a as of b, and each once")
    if not all(assume(equal(a.shape[i], b.shape[j])) for i, j in zip(of_a, of_b, strict=True)):
        raise ShapeError(f"{shapes}; their sizes along the axes {axes} differ")
    labels = [of_a[of_b.index(axis)] if axis in of_b else a.ndim + axis for axis in range(b.ndim)]
    product = _product(ops, _Term(a, range(a.ndim)), _Term(b, labels), {*range(a.ndim + b.ndim)} - {*of_a})
    return product.x.astype(np.result_type(a.dtype, b.dtype))
