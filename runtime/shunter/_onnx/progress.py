"""A long load says how far it is, and can be stopped."""

import logging
import time

from shunter._errors import StoppedError
from shunter._native import STOP_TOKEN

LOADING_LOG = logging.getLogger("shunter.loading")
_SECONDS_BETWEEN_LINES = 1.5


class Progress:
    def __init__(self) -> None:
        self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES

    def report(self, what: str, done: int, total: int) -> None:
        if (token := STOP_TOKEN.get(None)) and token.is_set:
            raise StoppedError
        if time.monotonic() >= self._next_line:
            LOADING_LOG.info("Loading the model's %s: %d%%", what, 100 * min(done, total) // max(1, total))
            self._next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
