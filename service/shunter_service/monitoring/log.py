"""The log: a JSON object a line. Callers only queue an entry, and one thread formats and writes it."""

import logging
import os
import select
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from json import dumps
from typing import Any, Protocol

REQUEST_ID = ContextVar("shunter_request_id", default="")

_MOST_WAITING = 8192
_MOST_CHARACTERS = 16384  # of any one text
_LINES_A_WRITE = 128
_GATHER_SECONDS = 0.05
_CLOSE_SECONDS = 2.0


class Entry(Protocol):
    def line(self, log: "Log") -> str: ...


class Log:
    def __init__(self, level: str, descriptor: int = 2) -> None:
        self.level = logging.getLevelNamesMapping()[level.upper()]
        self.dropped = 0
        self._secrets: list[str] = []
        self._descriptor = descriptor
        self._waiting: deque[Entry] = deque()
        self._told_dropped = 0
        self._asleep = True
        self._wake, self._closing = threading.Event(), threading.Event()
        # A daemon, since a write to a pipe that nobody reads never returns.
        self._writer = threading.Thread(target=self._write_until_closed, name="shunter-log", daemon=True)
        self._writer.start()

    def hide(self, secrets: Iterable[str]) -> None:
        # The longest first, since one may be a part of another.
        self._secrets = sorted({*self._secrets, *secrets}, key=len, reverse=True)

    def add(self, entry: Entry) -> None:
        if len(self._waiting) >= _MOST_WAITING:
            self.dropped += 1
            return
        self._waiting.append(entry)
        if self._asleep:
            self._asleep = False
            self._wake.set()

    def close(self) -> None:
        self._closing.set()
        self._wake.set()
        self._writer.join(_CLOSE_SECONDS)

    def clean(self, value: Any) -> Any:
        """`value` as plain data, with the keys struck out and long text cut."""
        if isinstance(value, dict):
            return {str(name): self.clean(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.clean(item) for item in value]
        if value is None or isinstance(value, int) or (isinstance(value, float) and value - value == 0):
            return value
        return self.without_secret(str(value))[-_MOST_CHARACTERS:]

    def without_secret(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _write_until_closed(self) -> None:
        while not self._closing.is_set():
            # It does not poll: the tuner measures only while the process is idle.
            self._wake.wait()
            self._wake.clear()
            self._closing.wait(_GATHER_SECONDS)
            self._asleep = True
            self._write_waiting()
        self._write_waiting()

    def _write_waiting(self) -> None:
        left = len(self._waiting)
        while left:
            count = min(left, _LINES_A_WRITE)
            left -= count
            if not self._write("".join([self._waiting.popleft().line(self) for _ in range(count)])):
                self.dropped += count
        if lost := self.dropped - self._told_dropped:
            message = "lines were dropped, because stderr was not read fast enough"
            if self._write(_Event(time.time(), "warning", {"message": message, "lines": lost}).line(self)):
                self._told_dropped += lost

    def _write(self, text: str) -> bool:
        # Not through sys.stderr, whose lock a stuck write would hold against everybody else.
        rest = memoryview(text.encode())
        while rest:
            try:
                rest = rest[os.write(self._descriptor, rest) :]
            except BlockingIOError:
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True


def timestamp(seconds: float) -> str:
    return f"{_to_the_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@lru_cache(maxsize=4)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class _Event:
    def __init__(self, when: float, level: str, fields: dict[str, Any]) -> None:
        self._when, self._level, self._fields = when, level, fields

    def line(self, log: Log) -> str:
        return dumps({"time": timestamp(self._when), "level": self._level} | self._fields) + "\n"


class _Handler(logging.Handler):
    """A record's own fields are given as `extra={"fields": {...}}`."""

    def __init__(self, log: Log) -> None:
        super().__init__(log.level)
        self.log = log

    def emit(self, record: logging.LogRecord) -> None:
        # Made into text now, because a queued record would keep its arguments and frames alive.
        try:
            message = record.getMessage()
        except (TypeError, ValueError):
            message = f"{record.msg} {record.args}"
        fields = {"message": message.strip(), "logger": record.name, **getattr(record, "fields", {})}
        if request_id := REQUEST_ID.get():
            fields["request_id"] = request_id
        if record.exc_info and record.exc_info[1]:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        self.log.add(_Event(record.created, record.levelname.lower(), self.log.clean(fields)))


def dropped_lines() -> int:
    return sum(handler.log.dropped for handler in logging.getLogger().handlers if isinstance(handler, _Handler))


@contextmanager
def capturing(log: Log) -> Iterator[Log]:
    """Sends all of the process's logging, warnings and stray errors to the log, and closes it at the end."""
    root, ours, handler = logging.getLogger(), logging.getLogger("shunter"), _Handler(log)
    hooks = threading.excepthook, sys.unraisablehook

    def stray(found: Any) -> None:
        ours.error("an error was not handled", exc_info=found.exc_value)

    root.addHandler(handler)  # Other libraries stay at the root's level, which is warning.
    ours.setLevel(log.level)
    logging.captureWarnings(True)
    threading.excepthook = sys.unraisablehook = stray
    try:
        yield log
    finally:
        threading.excepthook, sys.unraisablehook = hooks
        logging.captureWarnings(False)
        root.removeHandler(handler)
        log.close()
