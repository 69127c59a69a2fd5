"""The ops that a backend may claim with a kernel of its own, each as one function over other ops.

A backend that has no kernel for such a call runs the function's steps, and for one that has, they are the reference.
A function takes `ops`, the checked call, and its inputs. Its sizes are numbers.
"""

import math
from collections.abc import Callable
from typing import Any

from shunter._dtypes import INT64
from shunter._ops.along_axis import Softmax, SoftmaxCall, Sort, SortCall
from shunter._ops.base import Call, Op
from shunter._ops.composite import Ops, Placeholder
from shunter._ops.gathering import NO_INDEX, FirstNonzero
from shunter._ops.movement import Pad, PadCall


def softmax(ops: Ops, call: SoftmaxCall, x: Placeholder) -> Any:
    x = x.astype(call.computed_in)
    largest = ops.max(x, call.axes, keepdims=True)
    if call.logarithm:
        return x - largest - ops.log(ops.sum(ops.exp(x - largest), call.axes, keepdims=True))
    terms = ops.exp(x - largest)
    return terms / ops.sum(terms, call.axes, keepdims=True)


def sort(ops: Ops, call: SortCall, x: Placeholder) -> Any:
    values, indices = ops.topk(x, x.shape[call.axes[0]], call.axes[0], largest=call.descending)
    return indices if call.gives_indices else values


def first_nonzero(ops: Ops, call: Call, x: Placeholder) -> Any:
    size, count = math.prod(x.shape), call.outputs[0].size
    found = ops.not_equal(ops.reshape(x, size), 0)
    # Every element goes to a place of its own: those that are not wanted, to one past the result.
    ranks, places = ops.cumulative_sum(found) - 1, ops.arange(size)
    targets = ops.where(ops.multiply(found, ranks < count), ranks, places + count)
    return ops.slice(ops.scatter(ops.full(count + size, NO_INDEX, INT64), targets, places), 0, None, count)


def pad(ops: Ops, call: PadCall, x: Placeholder) -> Any:
    result = ops.full(call.outputs[0].shape, call.value, x.dtype)
    inside = result
    for axis, (start, size) in enumerate(zip(call.before, x.shape, strict=True)):
        inside = ops.slice(inside, axis, start, start + size)
    ops.assign(inside, x)
    return result


DEFINITIONS: dict[type[Op], Callable[..., Placeholder]] = {
    Softmax: softmax,
    Sort: sort,
    FirstNonzero: first_nonzero,
    Pad: pad,
}
