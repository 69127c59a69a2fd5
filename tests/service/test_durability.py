"""What a service leaves for the next one: after kill -9, a full disk, damage, or with less memory."""

import io
import itertools
import json
import os
import resource
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import numpy as np
import pytest
import safetensors.numpy

from tests.service import conftest
from tests.service.conftest import running_service

TABLE = np.random.default_rng(0).standard_normal((300, 128), np.float32)
SEARCH = {
    "version": 1,
    "inputs": {"q": {"shape": [-1, 128]}},
    "steps": [{"op": "matmul", "a": "q", "b": {"ref": "docs"}, "transpose_b": True, "out": "scores"}],
    "outputs": ["scores"],
}


def ready(client):
    while client.get("/ready").status_code != 200:
        time.sleep(0.02)
    return client


def fetch(client, name):
    answer = client.get(f"/tensors/{name}", headers={"accept": "application/x-npy"}).raise_for_status()
    return np.load(io.BytesIO(answer.content)), int(answer.headers["etag"].strip('"'))


def scaling(weight):
    steps = [{"op": "multiply", "a": "x", "b": {"ref": "w"}, "out": "y"}]
    graph = {"version": 1, "inputs": {"x": {"shape": [1]}}, "steps": steps, "outputs": ["y"]}
    return safetensors.numpy.save({"w": np.float32(weight)}, {"shunter.pipeline": json.dumps(graph)})


def run_scaling(client, name):
    return client.post(f"/pipelines/{name}/run", json={"inputs": {"x": [1]}}).raise_for_status().json()["outputs"]["y"]


class Writes:
    """Series of writes. Each `check` finds which of them a service holds, and that it holds that one whole."""

    def __init__(self, npy):
        self.npy = npy

    def put(self, client, step):
        return client.put("/tensors/whole", content=self.npy(np.full((1000 + step, 512), step, np.float32)))

    def check_put(self, client):
        values, step = fetch(client, "whole")
        np.testing.assert_array_equal(values, np.full((1000 + step, 512), step, np.float32), strict=True)
        return step

    def append(self, client, step):
        rows = self.npy(left=np.full((1, 64), step), right=np.array([-step]))
        if step > 1:
            return client.patch("/tensors", content=rows)
        client.put("/tensors/left", content=self.npy(np.full((1, 64), 1))).raise_for_status()
        return client.put("/tensors/right", content=self.npy(np.array([-1])))

    def check_append(self, client):
        (left, step), (right, right_step) = fetch(client, "left"), fetch(client, "right")
        assert step == right_step
        assert left.tolist() == [[value] * 64 for value in range(1, step + 1)]
        assert right.tolist() == [-value for value in range(1, step + 1)]
        return step

    @staticmethod
    def scattered_rows(step):
        return np.random.default_rng(step).choice(256, 60, replace=False)

    def scatter(self, client, step):
        if step == 1:
            return client.put("/tensors/scattered", content=self.npy(np.ones((256, 1024), np.int32)))
        rows, values = ",".join(map(str, self.scattered_rows(step))), np.full((60, 1024), step, np.int32)
        return client.patch("/tensors/scattered", params={"rows": rows}, content=self.npy(values))

    def check_scatter(self, client):
        (values, last), expected = fetch(client, "scattered"), np.ones((256, 1024), np.int32)
        for step in range(2, last + 1):
            expected[self.scattered_rows(step)] = step
        np.testing.assert_array_equal(values, expected)
        return last

    def pipeline(self, client, step):
        return client.put("/pipelines/scaling", content=scaling([step] * 1000))

    def check_pipeline(self, client):
        (step,) = set(run_scaling(client, "scaling"))
        return int(step)


@pytest.mark.parametrize("kills", [2, pytest.param(40, marks=pytest.mark.slow)])
def test_kill_9_loses_no_answered_write_and_tears_none(tmp_path, npy, kills):
    writes, random = Writes(npy), np.random.default_rng(kills)
    answered = dict.fromkeys(("put", "append", "scatter", "pipeline"), 1)

    def keep_writing(client, kind):
        with suppress(httpx.TransportError):
            for step in itertools.count(answered[kind] + 1):
                getattr(writes, kind)(client, step).raise_for_status()
                answered[kind] = step

    for life in range(kills + 1):
        with running_service(tmp_path / "log") as client, ThreadPoolExecutor(len(answered)) as pool:
            for kind in answered:
                if life == 0:
                    getattr(writes, kind)(ready(client), 1).raise_for_status()
                found = getattr(writes, f"check_{kind}")(ready(client))
                assert found - answered[kind] in (0, 1), kind  # The write in flight may have been stored.
                answered[kind] = found
            assert "does not list" not in client.log.read_text()
            if life < kills:
                goal = {kind: step + 2 for kind, step in answered.items()}
                writers = [pool.submit(keep_writing, client, kind) for kind in answered]
                while any(answered[kind] < goal[kind] for kind in goal) and not any(x.done() for x in writers):
                    time.sleep(0.01)
                time.sleep(random.uniform(0, 0.4))
                client.process.kill()
                for writer in writers:
                    writer.result()
    assert not list(tmp_path.rglob("*.pending"))


def test_a_restart_serves_all_that_is_sound_and_fits(tmp_path, npy, refused, shunter):
    folder = tmp_path / "log-data"

    def put_and_find_file(path, content):
        before = set(folder.rglob("*.safetensors"))
        client.put(path, content=content).raise_for_status()
        (file,) = set(folder.rglob("*.safetensors")) - before
        return file

    with running_service(tmp_path / "log") as client:
        assert "another server" in shunter("serve", "--port", "0", "--data-dir", folder, status=1).stderr
        damaged = {name: put_and_find_file(f"/tensors/{name}", npy(TABLE)) for name in ("flipped", "short", "gone")}
        broken = put_and_find_file("/pipelines/broken", scaling([1]))
        client.put("/tensors/large", content=npy(np.ones((10, 1 << 20), np.float32)))
        client.put("/tensors/docs", content=npy(TABLE))
        client.put("/pipelines/search", json=SEARCH)
        client.put("/pipelines/scaling", content=scaling([2, 3]))
        client.put("/tensors/copy", json={"ref": "docs"})
        client.patch("/tensors/copy?row=1", json={"ref": "copy"})
        client.post("/tensor/negative?x=docs&store=result")
        client.put("/tensors/docs", json=[1, 2, 3])  # which no longer fits the pipeline
    for path in (damaged["flipped"], broken):
        path.write_bytes(path.read_bytes()[:-1] + b"\1")
    os.truncate(damaged["short"], 1000)
    damaged["gone"].unlink()

    with running_service(tmp_path / "log", "--memory-limit", "32MiB") as client:
        listing = ready(client).get("/tensors").json()
        assert [x["name"] for x in listing["tensors"]] == ["copy", "docs", "result"]
        assert [x["name"] for x in listing["not_loaded"]] == ["flipped", "gone", "large", "short"]
        for name, path in damaged.items():
            refused(client.post(f"/tensor/abs?x={name}"), 409, "not_loaded", name, path.name)
        refused(client.get("/tensors/large"), 409, "not_loaded", "--memory-limit")
        refused(client.patch("/tensors/short", content=npy(TABLE)), 409, "not_loaded", "1,000 bytes")
        refused(client.get("/pipelines/broken"), 409, "not_loaded", broken.name)
        assert client.get("/pipelines").json()["not_loaded"][0]["name"] == "broken"

        np.testing.assert_array_equal(fetch(client, "result")[0], -TABLE)
        np.testing.assert_array_equal(fetch(client, "copy")[0], np.concatenate([TABLE[:1], TABLE]))
        assert run_scaling(client, "scaling") == [2, 3]
        assert client.get("/pipelines/search").json() == SEARCH
        refused(client.delete("/tensors/docs"), 409, "in_use", "search")
        client.put("/tensors/docs", content=npy(TABLE))
        scores = client.post("/pipelines/search/run", content=npy(TABLE[:1])).json()["outputs"]["scores"]
        np.testing.assert_allclose(scores, TABLE[:1].astype(np.float64) @ TABLE.T, atol=1e-3)

        assert client.put("/tensors/short", json=[1], headers={"if-match": "1"}).json()["version"] == 2
        client.delete("/tensors/gone").raise_for_status()
        client.delete("/pipelines/broken").raise_for_status()
    assert damaged["flipped"].name in client.log.read_text()
    assert [path.exists() for path in (damaged["flipped"], damaged["short"], broken)] == [True, False, False]

    with running_service(tmp_path / "log") as client:
        assert fetch(ready(client), "large")[0].all()
        assert [x["name"] for x in client.get("/tensors").json()["not_loaded"]] == ["flipped"]

    catalogue = folder / "shunter.sqlite"
    os.truncate(catalogue, 5000)
    assert f"{catalogue} is damaged" in shunter("serve", "--port", "0", "--data-dir", folder, status=1).stderr
    assert "cannot use" in shunter("serve", "--port", "0", "--data-dir", catalogue, status=1).stderr


def check_refused_writes(client, npy, refused):
    for answer in (
        client.put("/tensors/docs", content=npy(-TABLE)),
        client.patch("/tensors/docs?row=0", content=npy(-TABLE)),
        client.post("/tensor/negative?x=docs&store=docs"),
        client.put("/pipelines/scaling", content=scaling(TABLE)),
    ):
        refused(answer, 507, "disk_full", "nothing was changed")
    values, version = fetch(client, "docs")
    assert (values.tobytes(), version) == (TABLE.tobytes(), 1)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux")
def test_a_file_size_limit_gives_507_and_leaves_the_old_value(tmp_path, npy, refused):
    with running_service(tmp_path / "log", "--log-level", "error") as client:
        client.put("/tensors/docs", content=npy(TABLE))
        usual = resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, (10_000, usual[1]))
        check_refused_writes(client, npy, refused)
        refused(client.patch("/tensors/docs", content=npy(TABLE[:1])), 507, "disk", "shunter.sqlite")
        resource.prlimit(client.process.pid, resource.RLIMIT_FSIZE, usual)
        assert client.patch("/tensors/docs", content=npy(TABLE[:2])).json()["version"] == 2
    with running_service(tmp_path / "log") as client:
        np.testing.assert_array_equal(fetch(ready(client), "docs")[0], np.concatenate([TABLE, TABLE[:2]]))
    assert len(list((tmp_path / "log-data" / "shunter-files").iterdir())) == 2


def test_a_full_disk_gives_507_and_deleting_makes_room(tmp_path, npy, refused, monkeypatch):
    """The service has a small file system of its own, which goes when it does."""
    folder = tmp_path / "log-data"
    folder.mkdir()
    mounting = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=3m tmpfs "$0" && exec "$@"', folder]
    if not shutil.which("unshare") or subprocess.run([*mounting, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    monkeypatch.setattr(conftest, "SHUNTER", [*mounting, *conftest.SHUNTER])
    with running_service(tmp_path / "log") as client:
        client.put("/tensors/docs", content=npy(TABLE))
        numbers = itertools.count()
        for size in (100_000, 4000, 1, 0):  # until not even the catalogue can grow
            filler = npy(np.ones(size, np.float32))
            while (answer := client.put(f"/tensors/{next(numbers):x>120}", content=filler)).is_success:
                pass
            refused(answer, 507, "disk_full")
        check_refused_writes(client, npy, refused)
        client.delete(f"/tensors/{0:x>120}").raise_for_status()
        assert client.put("/tensors/docs", content=npy(-TABLE)).json()["version"] == 2
