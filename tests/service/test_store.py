"""The store in this process, where a test can decide who is reading or writing at each moment."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shunter
from shunter._formats import read
from shunter.serving.pipelines import StoredPipeline
from shunter.serving.tables import Tables
from shunter_service import store as store_module
from shunter_service.errors import BusyError, DiskFullError, NotLoadedError
from shunter_service.storage.folder import Folder
from shunter_service.store import Store

TABLE = np.random.default_rng(0).standard_normal((512, 64), np.float32)
ROW = np.ones((1, 64), np.float32)


@pytest.fixture
def runtime():
    with shunter.Runtime(memory_limit="16MiB") as runtime:
        yield runtime


@pytest.fixture
def open_store(runtime, tmp_path):
    """Each call closes the store before it."""
    with ExitStack() as stack:

        def reopen(keeper=None):
            stack.close()
            store = stack.enter_context(closing(Store(runtime, tmp_path / "data", keeper)))
            assert store.loaded.wait(30)
            return store

        yield reopen


def patch(store, place, **rows):
    return store.patch(rows, place, None, None)


def address(store, name):
    return store.snapshot.tensor(name).numpy().ctypes.data


def test_patches_and_appends_are_in_place_after_a_restart(runtime, open_store):
    open_store().put({"x": runtime.tensor(TABLE)})
    store = open_store()
    before = address(store, "x")
    for place in (3, [500], None):
        for _ in range(3):  # so that it is packed
            shunter.matmul(TABLE[:8], store.snapshot.tensor("x"), transpose_b=True)
        patch(store, place, x=ROW)
    expected = np.concatenate([TABLE, ROW], dtype=np.float64)
    expected[[3, 500]] = 1
    scores = shunter.matmul(TABLE[:8], store.snapshot.tensor("x"), transpose_b=True)
    np.testing.assert_allclose(scores.numpy(), TABLE[:8] @ expected.T, atol=1e-4)
    assert address(store, "x") == before


def test_a_long_request_or_a_download_keeps_its_values_and_stalls_no_write(runtime, open_store):
    store = open_store()
    large = np.zeros((20_000, 64), np.float32)
    store.put({"x": runtime.tensor(TABLE), "y": runtime.tensor(TABLE), "large": runtime.tensor(large)})
    download, _ = store.read_rows("large")
    with store.reading(["x"]) as snapshot:
        patch(store, 0, x=ROW, y=ROW, large=ROW)
        np.testing.assert_array_equal(snapshot.tensor("x").numpy(), TABLE)
    assert not download.any()
    for name in ("x", "y", "large"):
        np.testing.assert_array_equal(store.read_rows(name, 0, 1)[0], ROW)


def test_a_pipeline_holds_its_refs(runtime, open_store):
    store = open_store()
    store.put({"x": runtime.tensor(TABLE)})
    text = json.dumps({"version": 1, "steps": [{"op": "abs", "x": {"ref": "x"}, "out": "y"}], "outputs": ["y"]})
    store.put_pipeline("p", StoredPipeline.read(runtime, read(text.encode(), max_bytes=1000), store.snapshot.find))
    with store.reading(pipeline="p") as snapshot:
        patch(store, 0, x=ROW)
        np.testing.assert_array_equal(snapshot.tensor("x").numpy(), TABLE)


def test_without_memory_for_a_copy_a_patch_is_in_place_or_refused(runtime, open_store):
    store = open_store()
    store.put({"x": runtime.zeros((40_000, 64))})
    with store.reading(["x"]), pytest.raises(BusyError, match="no memory"):
        patch(store, 0, x=ROW)
    with pytest.raises(shunter.LimitError):
        patch(store, None, x=ROW)
    assert store.disk.tensors["x"].version == store.snapshot.find("x").version == 1
    patch(store, 0, x=ROW)
    assert store.read_rows("x")[0].sum() == 64


def test_a_refused_commit_leaves_memory_as_it_was(runtime, open_store, monkeypatch):
    def sync(_):
        raise DiskFullError("full")

    store = open_store()
    store.put({"x": runtime.tensor(TABLE)})
    monkeypatch.setattr(Folder, "sync", sync)
    with pytest.raises(DiskFullError):
        patch(store, 0, x=ROW)
    np.testing.assert_array_equal(store.read_rows("x")[0], TABLE)


def test_memory_that_cannot_follow_the_disk_is_not_served(runtime, open_store, monkeypatch):
    def overwrite_rows(*_):
        raise shunter.LimitError("no memory")

    store = open_store()
    store.put({"x": runtime.tensor(TABLE)})
    monkeypatch.setattr(Tables, "overwrite", overwrite_rows)
    with pytest.raises(NotLoadedError, match="the write is on disk"):
        patch(store, 0, x=ROW)
    with pytest.raises(NotLoadedError):
        store.read_rows("x")
    np.testing.assert_array_equal(open_store().read_rows("x", 0, 1)[0], ROW)


def test_two_names_share_no_memory(runtime, open_store):
    store, tensor = open_store(), runtime.tensor(TABLE)
    store.put({"x": tensor, "twin": tensor})
    store.put({"later": tensor[:10]})
    patch(store, 0, x=ROW)
    for name in ("twin", "later"):
        np.testing.assert_array_equal(store.read_rows(name, 0, 10)[0], TABLE[:10])


def test_nothing_waits_for_the_files_of_a_put(runtime, open_store, monkeypatch):
    store, write = open_store(), Folder.write
    store.put({"x": runtime.tensor(TABLE)})
    writing, go_on = threading.Event(), threading.Event()

    def stalled_write(*given):
        if not writing.is_set():
            writing.set()
            assert go_on.wait(30)
        return write(*given)

    monkeypatch.setattr(Folder, "write", stalled_write)
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(store.put, {"slow": runtime.tensor(TABLE)})
        assert writing.wait(30)
        patch(store, 0, x=ROW)
        store.delete("x", None)
        go_on.set()
        assert slow.result()[0].version == 1


def test_nothing_is_missing_or_written_while_it_loads(runtime, tmp_path, monkeypatch):
    go_on, load_all = threading.Event(), store_module.load_all
    monkeypatch.setattr(store_module, "load_all", lambda *given: go_on.wait(30) and load_all(*given))
    with closing(Store(runtime, tmp_path / "data")) as store:
        for use in (lambda: store.read_rows("x"), lambda: store.put({"x": runtime.tensor(ROW)})):
            with pytest.raises(BusyError, match="being loaded"):
                use()
        go_on.set()


def test_rows_without_elements_cost_nothing(runtime, open_store):
    store = open_store()
    store.put({"x": runtime.zeros((1, 0))})
    patch(store, None, x=np.empty((10**12, 0), np.float32))
    assert store.snapshot.find("x").shape == open_store().snapshot.find("x").shape == (10**12 + 1, 0)


def test_a_keeper_serves_a_tensor_that_memory_cannot_hold(open_store):
    dropped = []

    class Keeper:
        open = check_room = lambda *_: None

        def wants(self, dtype, shape):
            return True

        def load(self, disk, name):
            stored = disk.tensors[name]
            return SimpleNamespace(shape=stored.shape, dtype=stored.dtype, location={"far"}, describe=dict)

        def patch(self, kept, disk, name, rows, place):
            return self.load(disk, name)

        drop = dropped.append

    store = open_store(Keeper())
    with store.disk.change() as change:
        draft = change.new_tensor("x", ROW.dtype, (80_000, 64))
        for value in range(2):
            draft.append(np.full((40_000, 64), value, np.float32))
        store.put_written(change, "x")
    store = open_store(Keeper())
    ((resident, row),) = patch(store, None, x=ROW * 2)
    assert (row, resident.shape, resident.describe()["location"]) == (80_000, (80_001, 64), ["far"])
    assert store.read_rows("x", 79_999)[0][:, 0].tolist() == [1, 2]
    with pytest.raises(shunter.LimitError, match="row and count"):
        store.read_rows("x")
    store.delete("x", None)
    assert dropped == [resident.values]


def test_the_first_format_still_opens(runtime, open_store, tmp_path):
    """The archive is never made again: it stands for the folders that users have."""
    shutil.unpack_archive(Path(__file__).with_name("store-format-1.zip"), tmp_path / "data")
    store = open_store()
    assert {name: (x.version, x.dtype.name, x.tensor.tolist()) for name, x in store.snapshot.residents.items()} == {
        "docs": (3, "float32", [[9, 9], [2, 3], [8, 8], [6, 7]]),
        "Docs": (1, "bool", [True, False]),
        "scalar": (1, "int64", 7),
    }
    search, scaled = (store.snapshot.linked(name) for name in ("search", "scaled"))
    query = runtime.tensor([[1.0, 0.0]])
    assert search.plans.run([query, *search.refs])[0].tolist() == [[9, 2, 8, 6]]
    assert scaled.plans.run([query, *scaled.refs])[0].tolist() == [[2, 0]]
    assert store.put({"deleted": query})[0].version == 2
