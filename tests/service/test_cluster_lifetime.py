"""How a cluster starts and ends, and how its workers come and go."""

import os
import re
import socket
import subprocess
import sys
import time
from contextlib import ExitStack

import numpy as np
import pytest

from tests.service.conftest import running_service
from tests.service.test_cluster import (
    DOCS,
    FLAGS,
    LARGE,
    QUERIES,
    WIDTH,
    check_held,
    check_search,
    eventually,
    is_gone,
    listed,
    npz,
    ok,
    psutil,
    put_search,
    whole_numbers,
    workers,
)


@pytest.fixture
def dask_cluster(tmp_path):
    """A scheduler's address, and a function that starts a worker with so much memory."""
    with ExitStack() as stack:

        def start(program, *words, env=None):
            loopback = ("--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0")
            log = stack.enter_context((tmp_path / f"{program}.log").open("a"))
            command = [sys.executable, "-m", f"distributed.cli.dask_{program}", *words, *loopback]
            process = stack.enter_context(subprocess.Popen(command, stderr=log, env=env, cwd=tmp_path))
            stack.callback(process.kill)
            return process

        def start_worker(memory):
            env = os.environ | {"SHUNTER_MEMORY_LIMIT": memory}
            return start("worker", address, "--no-nanny", "--nthreads", "1", "--local-directory", tmp_path, env=env)

        start("scheduler", "--port", "0")
        address = eventually(lambda: re.search(r"tcp://127.0.0.1:\d+", (tmp_path / "scheduler.log").read_text()))[0]
        yield address, start_worker


@pytest.mark.slow
def test_workers_of_a_scheduler_come_and_go(dask_cluster, tmp_path, npy, refused):
    address, start_worker = dask_cluster
    matrix = whole_numbers((LARGE, WIDTH))
    with running_service(tmp_path / "log", "--cluster", address, *FLAGS) as front:
        assert front.get("/ready").status_code == 503
        refused(front.put("/tensors/docs", content=npy(DOCS)), 503, "busy", "no worker")
        start_worker("12MiB")
        roomy = start_worker("72MiB")
        eventually(lambda: len(workers(front)) == 2)
        ok(front.put("/tensors/docs", content=npy(matrix)))
        put_search(front, "docs")
        check_search(front, "docs", matrix)
        assert all(0 < worker["held_bytes"] <= worker["capacity_bytes"] for worker in workers(front))
        refused(front.patch("/tensors/docs", content=npy(matrix[:9000])), 413, "limit", "add workers")
        ok(front.put("/tensors/docs", content=npy(matrix := -matrix)))  # There is no room for both.
        check_search(front, "docs", matrix)

        with running_service(tmp_path / "second", "--cluster", address) as second:
            assert {worker["reason"] for worker in second.get("/devices").json()["workers"]} == {
                "it serves another front"
            }

        roomy.kill()
        refused(front.post("/pipelines/docs/run", content=npz(q=QUERIES)), 503, "busy", "on no worker")
        assert front.get("/ready").status_code == 503
        matrix[7] = 3
        ok(front.patch("/tensors/docs?row=7", content=npy(matrix[7])))
        replacement = start_worker("100MiB")
        eventually(lambda: front.get("/ready").status_code == 200)
        check_search(front, "docs", matrix)

        # One that goes silent is lost too, and what it holds when it wakes is out of date.
        start_worker("100MiB")
        eventually(lambda: len(workers(front)) == 3)
        psutil.Process(replacement.pid).suspend()
        ok(front.patch("/tensors/docs?rows=" + ",".join(map(str, range(0, LARGE, 500))), content=npy(DOCS[:100])))
        matrix[::500] = DOCS[:100]
        check_held(front, "docs", matrix)
        psutil.Process(replacement.pid).resume()
        eventually(lambda: len(listed(front, "docs")["location"]) == 3)
        check_held(front, "docs", matrix)
        front.process.kill()

    with running_service(tmp_path / "log", "--cluster", address, *FLAGS) as front:
        eventually(lambda: front.get("/ready").status_code == 200)
        check_search(front, "docs", matrix)


@pytest.mark.slow
def test_a_schedulers_idle_timeout_counts_only_once_the_front_has_gone(tmp_path, npy):
    """The scheduler is in this process, so that its timeout can begin once all are there."""
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(**options, local_directory=tmp_path) as cluster:
        scheduler = cluster.scheduler
        with running_service(tmp_path / "log", "--cluster", cluster.scheduler_address, *FLAGS) as front:
            eventually(lambda: front.get("/ready").status_code == 200)
            ok(front.put("/tensors/docs", content=npy(DOCS)))
            scheduler.idle_timeout, until = 2, time.monotonic() + 5
            while time.monotonic() < until:
                check_held(front, "docs", DOCS)
                time.sleep(0.2)
            assert scheduler.status == distributed.Status.running
        assert "Traceback" not in (tmp_path / "log").read_text()
        eventually(lambda: scheduler.status == distributed.Status.closed)


@pytest.mark.slow
def test_local_workers_end_with_a_front_that_stops_and_come_back_with_it(tmp_path, npy):
    for start in range(2):
        with running_service(tmp_path / "log", "--cluster", "local:1", *FLAGS) as front:
            eventually(lambda: front.get("/ready").status_code == 200)
            ok((front.patch if start else front.put)("/tensors/docs", content=npy(DOCS)))
            check_held(front, "docs", np.tile(DOCS, (start + 1, 1)))
            family = psutil.Process(front.process.pid).children(recursive=True)
        assert front.process.returncode == 0
        eventually(lambda family=family: all(map(is_gone, family)))


def test_a_cluster_that_cannot_be_had_is_a_clear_error(shunter, tmp_path):
    serve = ("serve", "--port", "0", "--data-dir", "data", "--cluster")
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{unheard.getsockname()[1]}"
        assert f"cannot reach a Dask scheduler at {address}" in shunter(*serve, address, status=1).stderr
    assert "must be at least 1" in shunter(*serve, "local:0", status=2).stderr
    without = "import sys; sys.modules['distributed'] = None; from shunter_service.cli import main; main()"
    done = subprocess.run([sys.executable, "-c", without, *serve, "local"], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1
    assert b"shunter[cluster]" in done.stderr


def test_a_service_without_a_cluster_does_not_import_dask(start_service):
    service = start_service(env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    ok(service.put("/tensors/x", json=[[1]]))
    assert "workers" not in ok(service.get("/devices")).json()
    imported = set(re.findall(r"\| +(\w+)", service.log.read_text()))
    assert "uvicorn" in imported
    assert not imported & {"dask", "distributed"}
