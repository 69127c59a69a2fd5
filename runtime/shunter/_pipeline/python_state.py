"""The Python state that a trace depends on: its function's globals, closure cells and dotted attributes."""

from collections.abc import Iterable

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

    def change(self, call: Call) -> tuple[str, object] | None:
        """The name and the old value of something that is not as it was."""
        for read, seen, text in self._watched:
            value = read(call)
            if value is not seen and not is_same(value, seen):
                return text, seen
        return self._changed_by_the_function

    def end_trace(self, call: Call, read_once: Iterable[object]) -> None:
        """A function that changes what it reads has to run at every call, to change it again."""
        self._forget_logs(call)
        written = ((text, None) for text, array, digest in self._arrays if digest_of(array) != digest)
        self._changed_by_the_function = self.change(call) or next(written, None)
        self._arrays = []
        # The lists and arrays among its state that ops took as constants count by value.
        constants = set(map(id, read_once))
        for _, value, text in list(self._watched):
            if id(value) in constants:
                read = fixed(value, text).then(lambda x: digest_of(np.asarray(x)), "").reader()
                self._watched.append((read, read(call), text))

    def _forget_logs(self, call: Call) -> None:
        """What grows in a trace is a log or a count, unless the function now has more to read, as with new layers."""
        now = {at: (self._watched[at][0](call), self._watched[at][1]) for at in self._guesses}
        grown = {at for at, (new, old) in now.items() if type(new) is type(old) is int and new > old}
        if grown and len(places_read(call)) == len(self._watched):
            self._watched = [each for at, each in enumerate(self._watched) if at not in grown]
