"""A compiled function's arguments and results: tensors, in any nesting of tuples, lists and dicts."""

import copy
from collections.abc import Callable, Iterator
from operator import is_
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
    """A subclass of list or dict keeps its class and its attributes."""
    if isinstance(tree, dict):
        named = {name: mapped(x, leaf, is_leaf) for name, x in tree.items()}
        if type(tree) is dict or (twin := copy.copy(tree)) is tree:  # a frozen one is its own copy
            return named
        dict.update(twin, named)
        if type(twin).__dictoffset__:  # Some give each item as an attribute too.
            vars(twin).update((name, named[name]) for name, x in tree.items() if vars(tree).get(name, named) is x)
        return twin
    if not isinstance(tree, list | tuple) or is_leaf(tree):
        return leaf(tree)
    items = [mapped(x, leaf, is_leaf) for x in tree]
    if isinstance(tree, tuple) or type(tree) is list:
        return getattr(type(tree), "_make", type(tree))(items)
    list.__setitem__(sequence := copy.copy(tree), slice(None), items)
    return sequence


def call_on_copies(function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The lists and dicts among the arguments are copies, so a change to one is lost unless it is returned."""
    before = [(each, _content(each)) for each in _containers((args, keywords))]
    result = function(*args, **keywords)
    returned = set(map(id, _containers(result)))
    for container, old in before:
        new = _content(container)
        if id(container) not in returned and not (len(new) == len(old) and all(map(is_, new, old))):
            raise ArgumentError(
                f"compile: the function changed a {type(container).__name__} among its arguments, which the caller "
                "would not see; return it and pass it in again, or change a copy"
            )
    return result


def _containers(tree: Any) -> Iterator[Any]:
    if isinstance(tree, dict | list | tuple):
        yield tree
        for x in tree.values() if isinstance(tree, dict) else tree:
            yield from _containers(x)


def _content(container: Any) -> list[Any]:
    attributes = vars(container).values() if type(container).__dictoffset__ else ()
    return [*container, *(container.values() if isinstance(container, dict) else ()), *attributes]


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
