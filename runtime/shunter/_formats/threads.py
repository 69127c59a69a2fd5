"""Shares out the pieces of a large file among the cores. The work on them does not hold the GIL."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

from shunter._detect.limits import usable_threads

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_THREADS = 16
_MAX_PENDING = 4 * _MAX_THREADS


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(_MAX_THREADS, usable_threads()), "shunter-formats")


os.register_at_fork(after_in_child=_pool.cache_clear)  # A child has none of the threads.


def map_in_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """As `map`. It works only a little ahead of its caller, so a long stream is never held whole."""
    pending: deque[Future[Result]] = deque()
    for item in items:
        try:
            pending.append(_pool().submit(function, item))
        except RuntimeError:  # Python is exiting, and a program may still save its results.
            pending.append(Future())
            pending[-1].set_result(function(item))
        if len(pending) == _MAX_PENDING:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()
