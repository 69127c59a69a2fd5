"""Measurements on disk. The cache is only a hint: whatever goes wrong with it is a miss."""

import logging
import math
import os
import sqlite3
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from dataclasses import astuple
from pathlib import Path
from typing import TypeVar

from shunter._dispatch.measurements import Entrant, Measurement, Results, TuningKey
from shunter._formats.private_files import create_cache_folder, open_private, protect_cache

_log = logging.getLogger("shunter")
_T = TypeVar("_T")

# The format's version is in the name, so that releases with different formats can share a folder.
FILE_NAME = "tuning-v1.sqlite"
_SCHEMA = """
CREATE TABLE IF NOT EXISTS measurements (
    driver TEXT, op TEXT, dtypes TEXT, layout TEXT, buckets TEXT, backend TEXT, variant TEXT,
    seconds REAL, estimate REAL, work REAL, rounds INTEGER, rejected INTEGER,
    PRIMARY KEY (driver, backend, op, dtypes, layout, buckets, variant)
) WITHOUT ROWID
"""
_LOCK_TIMEOUT_SECONDS = 0.05  # for another process's write; a user's call may be waiting on us


class TuningCache:
    def __init__(self, folder: Path | None) -> None:
        if folder is None:
            import platformdirs

            folder = platformdirs.user_cache_path("shunter")
        self.path = folder.absolute() / FILE_NAME
        self._drivers: dict[str, str] = {}
        self._unsaved: dict[tuple[TuningKey, Entrant], Measurement] = {}

    def load(self, drivers: Mapping[str, str]) -> dict[TuningKey, Results]:
        """`drivers` gives the backends to load, each with all that its timings depend on."""
        self._drivers |= drivers

        def select(database: sqlite3.Connection) -> dict[TuningKey, Results]:
            known: dict[TuningKey, dict[Entrant, Measurement]] = {}
            query = "SELECT * FROM measurements WHERE backend = ? AND driver = ?"
            for row in (row for pair in drivers.items() for row in database.execute(query, pair)):
                _, op, dtypes, layout, buckets, backend, variant, *numbers, rounds, rejected = row
                with suppress(TypeError, ValueError, AttributeError):
                    seconds, estimate, work = numbers
                    if all(0 < number < math.inf for number in numbers):
                        key = TuningKey(op, dtypes, layout, tuple(map(int, buckets.split("x"))))
                        measurement = Measurement(seconds, estimate, work, int(rounds), bool(rejected))
                        known.setdefault(key, {})[Entrant(backend, variant)] = measurement
            return dict(known)

        if os.path.exists(self.path):
            protect_cache(self.path.parent)
        return self._transact("ro", select) or {}

    def put(self, key: TuningKey, entrant: Entrant, measurement: Measurement) -> None:
        self._unsaved[key, entrant] = measurement

    def save(self, may_wait: bool) -> None:
        """What cannot be written now is kept for the next try. `may_wait` is for when no call waits on us."""

        def insert(database: sqlite3.Connection) -> None:
            rows = [
                (
                    self._drivers[entrant.backend],
                    *key[:3],
                    "x".join(map(str, key.buckets)),
                    *entrant,
                    *astuple(result),
                )
                for (key, entrant), result in self._unsaved.items()
            ]
            if may_wait:
                database.execute("PRAGMA busy_timeout = 2000")
            database.execute("PRAGMA synchronous = OFF")
            with database:
                database.execute(_SCHEMA)
                database.executemany(f"INSERT OR REPLACE INTO measurements VALUES ({', '.join('?' * 12)})", rows)
            self._unsaved.clear()

        if self._unsaved:
            self._create()
            self._transact("rw", insert)

    def _create(self) -> None:
        """SQLite would make the file readable by all. It gives the journal the file's mode."""
        with suppress(OSError):
            create_cache_folder(self.path.parent)
            open(self.path, "xb", opener=open_private).close()

    def _transact(self, mode: str, work: Callable[[sqlite3.Connection], _T], retry: bool = True) -> _T | None:
        try:
            with closing(
                sqlite3.connect(f"{self.path.as_uri()}?mode={mode}", _LOCK_TIMEOUT_SECONDS, uri=True)
            ) as database:
                return work(database)
        except sqlite3.Error as error:
            _log.debug("the tuning cache %s was not used: %s", self.path, error)
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if mode == "ro" or not retry or code not in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                return None
        with suppress(OSError):
            self.path.unlink()
        self._create()
        return self._transact(mode, work, retry=False)
