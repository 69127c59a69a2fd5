"""The log: a JSON object a line. Callers only queue an entry, and one thread formats and writes it."""

import logging
import os
import select
import sys
import threading
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from json import dumps
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue
from typing import Any

from shunter_service.admission.ticket import REQUEST_IDS

_MOST_WAITING = 8192
_MOST_CHARACTERS = 16384  # of any one text
_LINES_A_WRITE = 128
_GATHER_SECONDS = 0.05
_CLOSE_SECONDS = 2.0


class Log(QueueHandler):
    """Queues entries that have a `line(log)`. A record's own fields are given as `extra={"fields": {...}}`."""

    queue: SimpleQueue[Any]

    def __init__(self, level: str, descriptor: int = 2) -> None:
        super().__init__(SimpleQueue())
        self.setLevel(level.upper())
        self.descriptor, self.dropped = descriptor, 0
        self._secrets: list[str] = []

    def hide(self, secrets: Iterable[str]) -> None:
        # The longest first, since one may be a part of another.
        self._secrets = sorted({*self._secrets, *secrets}, key=len, reverse=True)

    def prepare(self, record: logging.LogRecord) -> "_Event":
        """Makes it text now, because a queued record would keep its arguments and frames alive."""
        try:
            message = record.getMessage()
        except (TypeError, ValueError):  # `handleError` would write to stderr, which may be blocked.
            message = f"{record.msg} {record.args}"
        fields = {"message": message.strip(), "logger": record.name, **getattr(record, "fields", {})}
        fields |= id_fields(*REQUEST_IDS.get())
        if record.exc_info and record.exc_info[1]:
            fields["traceback"] = "".join(traceback.format_exception(record.exc_info[1]))
        return _Event(record.created, record.levelname.lower(), self._clean(fields))

    def enqueue(self, record: object) -> None:
        if self.queue.qsize() < _MOST_WAITING:
            self.queue.put(record)
        else:
            self.dropped += 1

    def without_secret(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "[key]")
        return text

    def _clean(self, value: Any) -> Any:
        """`value` as plain data, with the keys struck out and long text cut."""
        if isinstance(value, dict):
            return {str(name): self._clean(item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._clean(item) for item in value]
        if value is None or isinstance(value, int) or (isinstance(value, float) and value - value == 0):
            return value
        return self.without_secret(str(value))[-_MOST_CHARACTERS:]


class _Writer(QueueListener):
    """Writes many lines at once, since to wake for each would take the GIL from the requests."""

    def __init__(self, log: Log) -> None:
        super().__init__(log.queue)
        self._log, self._told_dropped = log, 0
        self._lines: list[str] = []

    def dequeue(self, block: bool) -> Any:
        queue = self._log.queue
        is_idle = queue.empty()
        if is_idle or len(self._lines) >= _LINES_A_WRITE:
            self._flush()
        entry = queue.get()
        if entry is None:  # from `stop`
            self._flush()
        elif is_idle:
            time.sleep(_GATHER_SECONDS)
        return entry

    def handle(self, record: Any) -> None:
        self._lines.append(record.line(self._log))

    def _flush(self) -> None:
        log, lines, self._lines = self._log, self._lines, []
        if not self._write("".join(lines)):
            log.dropped += len(lines)
        if lost := log.dropped - self._told_dropped:
            message = "lines were dropped, because stderr was not read fast enough"
            if self._write(_Event(time.time(), "warning", {"message": message, "lines": lost}).line(log)):
                self._told_dropped += lost

    def _write(self, text: str) -> bool:
        # Not through sys.stderr or a StreamHandler, whose locks a stuck write would hold against the exit.
        rest, descriptor = memoryview(text.encode()), self._log.descriptor
        while rest:
            try:
                rest = rest[os.write(descriptor, rest) :]
            except BlockingIOError:
                select.select([], [descriptor], [])
            except OSError:
                return False
        return True


@dataclass(frozen=True, slots=True)
class _Event:
    when: float
    level: str
    fields: dict[str, Any]

    def line(self, log: Log) -> str:
        return dumps({"time": timestamp(self.when), "level": self.level} | self.fields) + "\n"


def id_fields(request_id: bytes, traceparent: bytes) -> dict[str, str]:
    fields = {"request_id": request_id, "traceparent": traceparent, "trace_id": traceparent[3:35]}
    return {name: value.decode() for name, value in fields.items() if value}


def timestamp(seconds: float) -> str:
    return f"{_to_the_second(int(seconds))}.{int(seconds % 1 * 1000):03}Z"


@lru_cache(maxsize=4)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def dropped_lines() -> int:
    return sum(handler.dropped for handler in logging.getLogger().handlers if isinstance(handler, Log))


@contextmanager
def capturing(log: Log) -> Iterator[Log]:
    """Sends all of the process's logging, warnings and stray errors to the log, and writes the rest at the end."""
    root, ours, writer = logging.getLogger(), logging.getLogger("shunter"), _Writer(log)
    hooks = threading.excepthook, sys.unraisablehook

    def stray(found: Any) -> None:
        ours.error("an error was not handled", exc_info=found.exc_value)

    writer.start()
    root.addHandler(log)  # Other libraries stay at the root's level, which is warning.
    ours.setLevel(log.level)
    logging.captureWarnings(True)
    threading.excepthook = sys.unraisablehook = stray
    try:
        yield log
    finally:
        threading.excepthook, sys.unraisablehook = hooks
        logging.captureWarnings(False)
        root.removeHandler(log)
        # `stop` waits for the last write, which never returns from a pipe that nobody reads.
        stopping = threading.Thread(target=writer.stop, daemon=True)
        stopping.start()
        stopping.join(_CLOSE_SECONDS)
