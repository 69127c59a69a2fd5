"""Damage to a file costs a tensor only if it costs a row that no later write replaced."""

import os
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from shunter_service.errors import DamagedError
from tests.service.conftest import running_service
from tests.service.test_disk import TABLE, files, opened, patch, put, read

DAMAGES = {
    "short": lambda path: os.truncate(path, 20),
    "missing": lambda path: path.unlink(),
    "corrupt": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\x55"),
}


@pytest.fixture(autouse=True)
def no_waiting_for_the_drive(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


def write_all(disk, places):
    """Gives the values, the write that each row is from, and each write's file. Write 0 is the PUT."""
    values, writers = TABLE.copy(), np.zeros(len(TABLE), int)
    put(disk, x=TABLE)
    for number, place in enumerate(places, 1):
        rows = list(place)
        values[rows], writers[rows] = -number, number
        patch(disk, place.start if isinstance(place, range) else rows, x=values[rows])
    return values, writers, [disk.folder.path_of(piece.file.id) for piece in disk.tensors["x"].pieces]


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_service_loads_a_row_that_was_patched_twice(tmp_path, refused, damage):
    with running_service(tmp_path / "log") as service:
        for name, second_row in (("twice", 1), ("once", 2)):
            service.put(f"/tensors/{name}", json=[1, 2, 3])
            before = set(files(tmp_path / "log-data"))
            service.patch(f"/tensors/{name}?row=1", json=[7])
            (first,) = set(files(tmp_path / "log-data")) - before
            service.patch(f"/tensors/{name}?row={second_row}", json=[8])
            DAMAGES[damage](first)
    with running_service(tmp_path / "log") as service:
        assert service.get("/tensors/twice").json().get("data") == [1, 8, 3]
        refused(service.get("/tensors/once"), 409, "not_loaded", first.name)
    assert "later writes to twice" in service.log.read_text()


@pytest.mark.parametrize("seed", range(40))
def test_a_read_fails_exactly_when_it_needs_a_damaged_file(tmp_path, seed):
    random, places = np.random.default_rng(seed), []
    for _ in range(6):  # too few to be compacted
        start, kind = int(random.integers(8)), random.random()
        scattered = random.choice(range(0, 10, 2), random.integers(2, 5), replace=False).tolist()
        places.append(scattered if kind < 0.6 else range(start, start + 3) if kind < 0.95 else range(100))
    with opened(tmp_path) as disk:
        values, writers, paths = write_all(disk, places)
    superseded = sorted(set(range(7)) - set(writers))
    damaged = {*superseded, *random.choice(7, seed % 2)}
    for number in damaged:
        DAMAGES[random.choice(list(DAMAGES))](paths[number])
    with opened(tmp_path) as disk, disk.open("x") as reader:
        for start, stop in [(0, 100), *((row, row + 2) for row in range(12))]:
            if damaged.isdisjoint(writers[start:stop]):
                np.testing.assert_array_equal(reader.read_rows(start, stop), values[start:stop])
            else:
                with pytest.raises(DamagedError):
                    reader.read_rows(start, stop)


@pytest.mark.parametrize(
    ("places", "damaged", "loads"),
    [
        ([range(50), range(50, 100)], 0, True),
        ([range(50), range(51, 100)], 0, False),
        ([[3, 17], [3, 9, 12], [17, 20, 40]], 1, True),
        ([[3, 9, 17], range(3, 18)], 1, True),
        ([[3, 9, 17], [3, 10, 17]], 1, False),
    ],
)
def test_a_catalogue_without_the_table_of_indices(tmp_path, places, damaged, loads):
    with opened(tmp_path) as disk:
        values, _, paths = write_all(disk, places)
    with closing(sqlite3.connect(tmp_path / "shunter.sqlite")) as database:
        database.execute("DROP TABLE IF EXISTS indices")
    paths[damaged].unlink()
    with opened(tmp_path) as disk:
        if loads:
            np.testing.assert_array_equal(read(disk, "x"), values)
        else:
            with pytest.raises(DamagedError, match=paths[damaged].name):
                read(disk, "x")


def test_compaction_clears_superseded_damage_away(tmp_path, caplog):
    with opened(tmp_path) as disk:
        values, _, paths = write_all(disk, [range(100), [3, 9, 17], [3, 9, 17, 20]])
        for number in (0, 2):
            DAMAGES["corrupt"](paths[number])
        for row in range(50, 54):
            values[row] = row
            patch(disk, row, x=values[row : row + 1])
        disk.compactor.wait()
    assert len(files(tmp_path)) == 1
    assert "cannot compact" not in caplog.text
    with opened(tmp_path) as disk:
        np.testing.assert_array_equal(read(disk, "x"), values)
    with closing(sqlite3.connect(tmp_path / "shunter.sqlite")) as database:
        assert database.execute("SELECT count(*) FROM indices").fetchone() == (0,)
