"""GET /snapshot, unpacked by tar and served again."""

import http.client
import io
import os
import resource
import socket
import subprocess
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from shunter_service.errors import DamagedError
from shunter_service.storage.disk import Disk
from tests.service.conftest import running_service
from tests.service.connections import wait_until
from tests.service.test_disk import files, opened, put, read
from tests.service.test_durability import ready, run_scaling, scaling
from tests.service.test_superseded import DAMAGES

psutil = pytest.importorskip("psutil")

LARGE = np.arange(6 << 20, dtype=np.float32).reshape(-1, 256)  # more than a connection's buffers hold
LOOKUP = {
    "version": 1,
    "inputs": {"q": {"shape": [1, 2]}},
    "steps": [
        {"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"},
        {"op": "topk", "x": "scores", "k": 1, "out": ["best", "index"]},
        {"op": "take", "x": {"ref": "ids"}, "indices": "index", "out": "id"},
    ],
    "outputs": ["id"],
}


def untar(data, folder, check=True):
    folder.mkdir()
    return subprocess.run(["tar", "-x", "-C", folder], input=data, check=check, capture_output=True).returncode


class Download:
    """A snapshot that has begun, and goes on only as it is read."""

    def __init__(self, service):
        self.connection = http.client.HTTPConnection("127.0.0.1", service.port, timeout=30)
        self.connection.connect()
        self.connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.connection.request("GET", "/snapshot")
        self.response = self.connection.getresponse()
        assert self.response.status == 200
        self.read = self.response.read

    def close(self):
        self.response.close()
        self.connection.close()


def open_data_files(service):
    return [x.path for x in psutil.Process(service.process.pid).open_files() if "shunter-files" in x.path]


def test_during_writes_it_restores_to_one_moment_and_its_pipelines_follow_later_writes(tmp_path):
    """Write v appends row v to two tensors, and overwrites scattered rows of a third."""
    answered, stop, taken = [1], threading.Event(), []

    def write():
        while not stop.is_set():
            v = answered[0] + 1
            service.patch("/tensors", json={"docs": [[v, 0]], "ids": [100 + v]}).raise_for_status()
            service.patch("/tensors/marks?rows=0,2,4", json=[v] * 3).raise_for_status()
            answered[0] = v

    with running_service(tmp_path / "log") as service, ThreadPoolExecutor(1) as pool:
        for name, value in {"docs": [[1, 0]], "ids": [101], "marks": [1] * 5, "deleted": [0]}.items():
            service.put(f"/tensors/{name}", json=value)
        service.delete("/tensors/deleted")
        tag = service.put("/pipelines/lookup", json=LOOKUP).headers["etag"]
        service.put("/pipelines/scaling", content=scaling([2, 3]))
        writer = pool.submit(write)
        try:
            while (len(taken) < 15 or answered[0] < 30) and not writer.done():
                taken.append((answered[0], service.get("/snapshot").raise_for_status().content, answered[0] + 1))
        finally:
            stop.set()
        writer.result()

    for number, (earliest, data, latest) in enumerate(taken[:: len(taken) // 15]):
        untar(data, restored := tmp_path / str(number))
        with opened(restored) as disk:
            v, mark = disk.tensors["docs"].version, disk.tensors["marks"].version
            assert earliest <= v == disk.tensors["ids"].version <= latest
            assert read(disk, "docs")[:, 0].tolist() == (read(disk, "ids") - 100).tolist() == list(range(1, v + 1))
            assert mark in (v - 1, v)
            assert read(disk, "marks").tolist() == [mark, 1, mark, 1, mark]

    with running_service(tmp_path / "second", "--data-dir", restored) as service:

        def best():
            return ready(service).post("/pipelines/lookup/run", json={"inputs": {"q": [[1, 0]]}}).json()["outputs"]

        assert best() == {"id": [[100 + v]]}
        service.patch("/tensors", json={"docs": [[9999, 0]], "ids": [7]}).raise_for_status()
        assert best() == {"id": [[7]]}
        assert run_scaling(service, "scaling") == [2, 3]
        assert service.get("/pipelines/lookup").headers["etag"] == tag
        assert service.put("/tensors/deleted", json=[0]).json()["version"] == 2
    assert "does not list" not in service.log.read_text()


def test_it_needs_the_key_and_holds_only_the_stores_own_files_in_private_modes(tmp_path, refused):
    folder = tmp_path / "log-data"
    with running_service(tmp_path / "log", "--api-key", "secret") as service:
        refused(service.get("/snapshot"), 401, "unauthorized")
        service.headers["authorization"] = "Bearer secret"
        untar(service.get("/snapshot").content, tmp_path / "empty")
        service.put("/tensors/x", json=[1])
        (own,) = files(folder)
        for name in ("shunter-api-key", "notes.txt", "shunter-files/mine", f"shunter-files/{'0' * 32}.safetensors"):
            (folder / name).write_text("not for the snapshot")
        answer, head = service.get("/snapshot"), service.head("/snapshot")
        refused(service.get("/snapshot?name=x"), 422, "argument", "'name'")
        described = service.get("/openapi.json").json()["paths"]["/snapshot"]["get"]
    assert list(described["responses"]["200"]["content"]) == [answer.headers["content-type"]] == ["application/x-tar"]
    assert (head.content, int(head.headers["content-length"])) == (b"", len(answer.content))
    with tarfile.open(fileobj=io.BytesIO(answer.content)) as archive:
        assert {member.name: member.mode for member in archive} == {
            "shunter-files": 0o700,
            **dict.fromkeys((f"shunter-files/{own.name}", "shunter.sqlite", "shunter-format"), 0o600),
        }
    with opened(tmp_path / "empty") as disk:
        assert not disk.tensors


def test_a_slow_download_stops_no_write_and_outlives_its_files_and_the_timeout(tmp_path, npy):
    folder = tmp_path / "log-data"
    with opened(folder) as disk:
        put(disk, large=LARGE, replaced=LARGE[:9], deleted=LARGE[:5], patched=LARGE[:7])
    with running_service(tmp_path / "log", "--timeout", "1") as service, closing(Download(ready(service))) as download:
        held, data = set(files(folder)), b""
        service.put("/tensors/replaced", json=[1]).raise_for_status()
        for name in ("deleted", "large"):
            service.delete(f"/tensors/{name}").raise_for_status()
        for _ in range(24):  # which are compacted
            service.patch("/tensors/patched?row=0", content=npy(-LARGE[:7])).raise_for_status()
            data += download.read(1 << 15)
            time.sleep(0.1)
        assert len(open_data_files(service)) <= 2  # the download's and the compactor's
        untar(data + download.read(), tmp_path / "restored")
        wait_until(lambda: held.isdisjoint(files(folder)))
    with opened(tmp_path / "restored") as disk:
        for name, length in {"large": len(LARGE), "replaced": 9, "deleted": 5, "patched": 7}.items():
            np.testing.assert_array_equal(read(disk, name), LARGE[:length])


@pytest.mark.parametrize("hangs_up", [True, False])
def test_a_client_that_hangs_up_or_stalls_holds_nothing(tmp_path, hangs_up):
    folder = tmp_path / "log-data"
    with opened(folder) as disk:
        put(disk, large=LARGE)
    flags = () if hangs_up else ("--timeout", "1")
    with running_service(tmp_path / "log", *flags) as service, closing(Download(ready(service))) as download:
        service.delete("/tensors/large").raise_for_status()
        assert files(folder)
        if hangs_up:
            download.close()
        wait_until(lambda: not files(folder) and not open_data_files(service))
        if not hangs_up:
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                download.read()


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_it_takes_little_memory_and_few_descriptors_and_has_what_is_too_large_to_load(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)
    with opened(tmp_path / "log-data") as disk:
        put(disk, large=np.tile(LARGE, (3, 1)), **{f"small{n}": LARGE[n] for n in range(200)})
    with running_service(tmp_path / "log", "--memory-limit", "16MiB") as service:
        process = psutil.Process(ready(service).process.pid)
        process.rlimit(resource.RLIMIT_NOFILE, (process.num_fds() + 20,) * 2)
        before, most, data = process.memory_info().rss, 0, bytearray()
        with closing(Download(service)) as download:
            assert "large is not loaded" in download.response.headers["shunter-notes"]
            while block := download.read(1 << 20):
                data += block
                most = max(most, process.memory_info().rss)
    assert most - before < 16 << 20
    untar(data, tmp_path / "restored")
    with opened(tmp_path / "restored") as disk:
        np.testing.assert_array_equal(read(disk, "large"), np.tile(LARGE, (3, 1)))
        np.testing.assert_array_equal([read(disk, f"small{n}") for n in range(200)], LARGE[:200])


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_that_costs_a_loaded_tensor_nothing_is_copied_as_it_is(tmp_path, refused, damage):
    folder = tmp_path / "log-data"
    with opened(folder) as disk:
        put(disk, lost=LARGE[:3])
        DAMAGES[damage](*files(folder))
    with running_service(tmp_path / "log") as service:
        before = set(files(folder))
        ready(service).put("/tensors/x", json=[1, 2])
        (superseded,) = set(files(folder)) - before
        service.patch("/tensors/x?row=0", json=[3, 4])
        DAMAGES[damage](superseded)
        untar(service.get("/snapshot").raise_for_status().content, tmp_path / "restored")
        current = set(files(folder)) - before - {superseded}
        DAMAGES[damage](*current)
        refused(service.get("/snapshot"), 409, "not_loaded", "'x'", current.pop().name)
        service.put("/tensors/x", json={"ref": "x"}).raise_for_status()
        service.get("/snapshot").raise_for_status()
    with opened(tmp_path / "restored") as disk:
        assert read(disk, "x").tolist() == [3, 4]
        with pytest.raises(DamagedError):
            read(disk, "lost")


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_failure_midway_is_seen_by_the_client_by_tar_and_by_a_server(tmp_path, damage):
    folder = tmp_path / "log-data"
    with opened(folder) as disk:
        written = put(disk, a=LARGE, b=LARGE[:3])
        last = disk.folder.path_of(written["b"].pieces[0].file.id)
    with running_service(tmp_path / "log") as service, closing(Download(ready(service))) as download:
        DAMAGES[damage](last)
        with pytest.raises(http.client.IncompleteRead) as cut:
            download.read()
        service.delete("/tensors/a").raise_for_status()
        wait_until(lambda: set(files(folder)) <= {last})
    assert last.name in service.log.read_text()
    assert untar(cut.value.partial, tmp_path / "restored", check=False) != 0
    with pytest.raises(DamagedError, match="shunter-format is missing"):
        Disk(tmp_path / "restored")
