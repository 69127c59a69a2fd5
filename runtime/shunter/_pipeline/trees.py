"""A compiled function's arguments and results: tensors, in any nesting of tuples, lists and dicts."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shunter._errors import ArgumentError
from shunter._execution.python_data import is_lender
from shunter._native import Handle
from shunter._pipeline.traced_sizes import TracedSize

TENSORS = (Handle, np.ndarray, np.generic)


def is_tensor(x: Any) -> bool:
    """A list of numbers is one. A tuple of them is more likely a shape."""
    if type(x) is not list:
        return isinstance(x, TENSORS) or is_lender(x)
    while isinstance(x, list) and x:
        x = x[0]
    return isinstance(x, int | float | np.generic)


def mapped(tree: Any, leaf: Callable[[Any], Any], is_leaf: Callable[[Any], bool] = lambda x: False) -> Any:
    if isinstance(tree, dict):
        return {name: mapped(x, leaf, is_leaf) for name, x in tree.items()}
    if not isinstance(tree, list | tuple) or is_leaf(tree):
        return leaf(tree)
    items = [mapped(x, leaf, is_leaf) for x in tree]
    return getattr(type(tree), "_make", type(tree))(items)


def tensors_in(result: Any) -> Iterator[Any]:
    if isinstance(result, dict | list | tuple):
        for x in result.values() if isinstance(result, dict) else result:
            yield from tensors_in(x)
    elif isinstance(result, TENSORS):
        yield result
    elif isinstance(result, TracedSize):
        raise ArgumentError(f"compile: the size {result} changes from call to call, so the function cannot return it")
    elif not isinstance(result, int | float | str | np.dtype | None):
        raise ArgumentError(
            f"compile: the function may return tensors, and tuples, lists and dicts of them, not {result!r:.80}"
        )
