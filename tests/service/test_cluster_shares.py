"""How a worker is timed, and how many rows that gives it."""

import numpy as np
import pytest

from shunter import Runtime
from shunter_service.cluster.shards import Shards
from shunter_service.cluster.shares import shares


def test_shares_follow_speed_until_memory_is_short():
    assert shares(600, [1, 2, 3], [1000] * 3) == [100, 200, 300]
    assert shares(600, [1, 2, 3], [1000, 1000, 150]) == [150, 300, 150]
    random = np.random.default_rng(0)
    for _ in range(500):
        count, rows = random.integers(0, 6), int(random.integers(0, 300))
        rooms = random.integers(0, 100, count).tolist()
        given = shares(rows, random.uniform(0.1, 10, count).tolist(), rooms)
        assert sum(given) == min(rows, sum(rooms))
        assert all(0 <= share <= room for share, room in zip(given, rooms, strict=True))


def test_a_workers_speed_is_that_of_reading_every_row(monkeypatch):
    """A probe with a topk would be screened on an idle worker, but not on a busy one."""
    with Runtime(threads=1) as runtime:
        monkeypatch.setattr(runtime, "reset_profile", lambda: None)
        Shards(runtime).measure()
        assert {row["op"] for row in runtime.profile()["ops"]} == {"matmul"}


def test_local_workers_are_given_no_key(monkeypatch):
    local = pytest.importorskip("shunter_service.cluster.local")
    for name in ("SHUNTER_API_KEY", "SHUNTER_READ_KEY"):
        monkeypatch.setenv(name, "sesame")
    with Runtime() as runtime:
        assert "sesame" not in local.LocalWorkers(runtime, 2)._environment.values()
