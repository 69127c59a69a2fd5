"""The Python state that a trace depends on: its function's globals and closure cells, and what they hold."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from shunter._pipeline.captures import digest_of
from shunter._pipeline.places import Call, fixed, is_same
from shunter._pipeline.state_search import places_read


class PythonState:
    """Made just before a function is traced."""

    def __init__(self, call: Call) -> None:
        found = places_read(call)
        self._watched = [(place.reader(), value, place.text) for place, value in found]
        self._guesses = {at for at, (place, _) in enumerate(found) if place.is_a_guess}
        self._arrays = [(text, x, digest_of(x)) for _, x, text in self._watched if isinstance(x, np.ndarray)]
        self._changed_by_the_function: tuple[str, object] | None = None
        self._after_trace: list[Any] = []

    def change(self, call: Call) -> tuple[str, object] | None:
        """The name and the old value of something that is not as it was."""
        for read, seen, text in self._watched:
            value = read(call)
            if value is not seen and not is_same(value, seen):
                return text, seen
        return self._changed_by_the_function

    def change_since_trace(self, function: Callable[..., Any]) -> str | None:
        """The name of something that was changed from outside. Arguments are not kept, so theirs are not looked at."""
        for (read, _, text), seen in zip(self._watched, self._after_trace, strict=True):
            if not is_same(read((function, (), {})), seen):
                return text
        return None

    def end_trace(self, call: Call, read_once: Iterable[object]) -> None:
        """A function that changes what it reads has to run at every call, to change it again."""
        self._forget_counts(call)
        written = ((text, None) for text, array, digest in self._arrays if digest_of(array) != digest)
        self._changed_by_the_function = self.change(call) or next(written, None)
        self._arrays = []
        # The lists and arrays among its state that ops took as constants count by value.
        constants = set(map(id, read_once))
        for _, value, text in list(self._watched):
            if id(value) in constants:
                read = fixed(value, text).then(lambda x: digest_of(np.asarray(x)), "").reader()
                self._watched.append((read, read(call), text))
        self._after_trace = [read((call[0], (), {})) for read, _, _ in self._watched]

    def _forget_counts(self, call: Call) -> None:
        """A number that grows in a trace, and that no code reads by name, counts calls."""
        now = {at: (self._watched[at][0](call), self._watched[at][1]) for at in self._guesses}
        grown = {at for at, (new, old) in now.items() if type(new) is type(old) is int and new > old}
        self._watched = [each for at, each in enumerate(self._watched) if at not in grown]
