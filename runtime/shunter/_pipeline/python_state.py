"""The Python state that a trace depends on: its function's globals and closure cells, and what they hold."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from shunter._native import Handle
from shunter._pipeline.captures import digest_of
from shunter._pipeline.places import MISSING, Call, fixed, is_same
from shunter._pipeline.state_search import search_state
from shunter._pipeline.traced import Traced
from shunter._pipeline.tracing import Trace, type_of
from shunter._pipeline.trees import is_tensor, mapped


class PythonState:
    """Made just before a function is traced."""

    def __init__(self, call: Call) -> None:
        found, owners, self._written = search_state(call)
        self._found = owners + found
        self._watched = [(place.reader(), value, place.text) for place, value in found]
        self._guesses = {at for at, (place, _) in enumerate(found) if place.is_a_guess}
        self._arrays = [(text, x, digest_of(x)) for _, x, text in self._watched if isinstance(x, np.ndarray)]
        self._changed_by_the_function: tuple[str, object] | None = None
        self._after_trace: dict[int, Any] = {}  # by position in _watched
        self._carried: str | None = None  # the name under which it left values of that call
        # The cache of traces keeps plain arguments alive anyway, but not tensors.
        self._args, self._keywords = mapped(call[1:], lambda x: None if is_tensor(x) else x, is_tensor)

    def change(self, call: Call) -> tuple[str, object] | None:
        """The name and the old value of something that is not as it was."""
        for read, seen, text in self._watched:
            value = read(call)
            if value is not seen and not is_same(value, seen):
                return text, seen
        return self._changed_by_the_function

    def change_since_trace(self, function: Callable[..., Any]) -> str | None:
        """The name of something that was replaced from outside, or by a value of that call."""
        for at, seen in self._after_trace.items():
            read, _, text = self._watched[at]
            if (value := read((function, self._args, self._keywords))) is not MISSING and not is_same(value, seen):
                return text
        return self._carried

    def end_trace(self, call: Call, trace: Trace) -> None:
        """A function that changes what it reads has to run at every call, to change it again."""
        self._forget_counts(call)
        outputs = self._accept_outputs(call, trace)
        written = ((text, None) for text, array, digest in self._arrays if digest_of(array) != digest)
        self._changed_by_the_function = self.change(call) or next(written, None)
        self._arrays = []
        # The lists and arrays among its state that ops took as constants count by value.
        constants = set(map(id, trace.read_once))
        by_value = [
            fixed(value, text).then(lambda x: digest_of(np.asarray(x)), "")
            for _, value, text in self._watched
            if id(value) in constants
        ]
        # The graph computes what was kept afresh, which gives the same only until either side is written.
        by_value += (fixed(x, "a tensor that it kept, or the source of one,").then(_version, "") for x in trace.kept)
        self._watched += ((place.reader(), place.reader()(call), place.text) for place in by_value)
        after = enumerate(read((call[0], self._args, self._keywords)) for read, _, _ in self._watched)
        self._after_trace = {at: x for at, x in after if at not in outputs and not isinstance(x, Traced)}

    def carry_values_on(self, call: Call, trace: Trace, arguments: list[Any]) -> None:
        """Gives this call's values to what the next may read, such as a running mean or a longer cache.

        Such a trace is never used again, so they cannot go stale. A tensor that it replaces unread, as `self.h = x @ w`
        does, gets none, or every call would be traced.
        """
        self._found = []  # which would keep replaced tensors alive
        for text, old, _ in self._replaced(call):
            if not (isinstance(old, Traced) or (isinstance(old, Handle) and not trace.has_captured(old))):
                self._carried = text if trace.give_values_for(arguments) else None
                return

    def undo(self, call: Call) -> None:
        """Puts back what the function replaced, after a trace that was no call. Another thread's change stays."""
        for place, old in self._found:
            new = place.reader()(call)
            is_traced = any(isinstance(x, Traced) for x in (new if isinstance(new, tuple) else (new,)))
            if not is_same(new, old) and (is_traced or place.depends_on(self._written)):
                place.put_back(call, old)

    def advanced_tensor(self, call: Call, trace: Trace) -> str | None:
        """The name of a tensor that the function used and replaced by other values, as `self.t = self.t / 2` does."""
        for text, old, new in self._replaced(call):
            is_used = isinstance(old, Handle) and isinstance(new, Handle) and trace.has_captured(old)
            if is_used and (isinstance(new, Traced) or not np.array_equal(old, new, equal_nan=True)):
                return text
        return None

    def _replaced(self, call: Call) -> Iterator[tuple[str, Any, Any]]:
        """The name, old value and new value of each thing that changed. A container's items come one by one."""
        for read, old, text in self._watched:
            new = read(call)
            by_item = isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new)
            pairs = zip(old, new, strict=True) if by_item else [(old, new)]
            yield from ((text, before, after) for before, after in pairs if not is_same(after, before))

    def _forget_counts(self, call: Call) -> None:
        """A number that grows in a trace, and that no code reads by name, counts calls."""
        now = {at: (self._watched[at][0](call), self._watched[at][1]) for at in self._guesses}
        grown = {at for at, (new, old) in now.items() if type(new) is type(old) is int and new > old}
        self._watched = [each for at, each in enumerate(self._watched) if at not in grown]

    def _accept_outputs(self, call: Call, trace: Trace) -> set[int]:
        """`self.w = v / v.norm()` replaces a tensor that the function has not used, so that is no change."""
        outputs, kept = set(), set(map(id, trace.kept))
        for at, (read, old, text) in enumerate(self._watched):
            is_unused = kept and isinstance(old, Handle) and not trace.has_captured(old)
            if is_unused and id(new := read(call)) in kept and type_of(new) == type_of(old):
                self._watched[at] = read, new, text
                outputs.add(at)
        return outputs


def first_change(function: Callable[..., Any]) -> Callable[[], str | None]:
    """Looks at what the function could change outside itself. Later, the result names the first thing that differs."""
    call: Call = function, (), {}
    watched = [(place, _with_digest(x)) for place, x in search_state(call, with_writes=True).read]
    changed = (place.text for place, old in watched if not _is_untouched(_with_digest(place.reader()(call)), old))
    return lambda: next(changed, None)


def _with_digest(x: Any) -> Any:
    return (x, digest_of(x)) if type(x) is np.ndarray else x


def _is_untouched(a: Any, b: Any) -> bool:
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(_is_untouched, a, b))
    return a is b if isinstance(a, Traced) else is_same(a, b)


def _version(x: Any) -> int:
    return digest_of(x._engine.memory.read(x)) if x._storage.shared else int(x._storage.version)
