"""The store's files and catalogue, without a service."""

import errno
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from shunter import ShapeError, ShunterError
from shunter._dtypes import DTYPES
from shunter_service.errors import DamagedError, DiskError, DiskFullError
from shunter_service.storage import compaction, pieces
from shunter_service.storage.disk import Disk
from shunter_service.storage.folder import Folder

TABLE = np.arange(600, dtype=np.float32).reshape(100, 6)


def opened(folder):
    disk = Disk(folder)
    disk._catalogue._database.execute("PRAGMA synchronous = OFF")
    return closing(disk)


def put(disk, **arrays):
    with disk.change() as change:
        for name, array in arrays.items():
            change.put(name, array)
        return change.commit()


def patch(disk, place, **arrays):
    with disk.change() as change:
        for name, rows in arrays.items():
            change.patch(name, rows, place)
        return change.commit()


def delete(disk, name):
    with disk.change() as change:
        change.delete(name)
        change.commit()


def read(disk, name):
    with disk.open(name) as reader:
        return reader.read_rows(0, reader.stored.length).reshape(reader.stored.shape)


def everything(disk):
    return {name: (stored.version, read(disk, name).tolist()) for name, stored in disk.tensors.items()}


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def files(folder):
    return sorted((folder / "shunter-files").iterdir())


@pytest.fixture(autouse=True)
def no_waiting_for_the_drive(monkeypatch):
    """No power fails here, and there are thousands of writes."""
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def small_pieces(monkeypatch):
    for module in (pieces, compaction):
        monkeypatch.setattr(module, "MOST_PIECE_BYTES", 1 << 16)
    monkeypatch.setattr(compaction, "_ALLOWED_WASTE_BYTES", 1 << 16)


def test_every_dtype_and_shape_comes_back_and_is_plain_safetensors(tmp_path):
    arrays = {dtype.name: TABLE.astype(dtype) for dtype in DTYPES}
    arrays |= {"scalar": np.array(2.5), "none": TABLE[:0], "hollow": TABLE[:, :0], "columns": TABLE.T, "A": TABLE[:1]}
    arrays |= {"a": TABLE[1:2], "a..b": TABLE[2:3], "__metadata__": TABLE.reshape(10, 10, 2, 3)}
    with opened(tmp_path) as disk:
        put(disk, **arrays)
    with opened(tmp_path) as disk:
        for name, array in arrays.items():
            np.testing.assert_array_equal(read(disk, name), array, strict=True)
        patch(disk, [7, 2], float32=TABLE[:2])
        whole, scattered = (
            safetensors.numpy.load_file(disk.folder.path_of(x.file.id)) for x in disk.tensors["float32"].pieces
        )
    np.testing.assert_array_equal(whole["rows"], TABLE)
    assert (scattered["indices"].tolist(), scattered["rows"].tolist()) == ([2, 7], TABLE[[1, 0]].tolist())


@pytest.mark.parametrize(
    ("seed", "row_shape", "dtype"), [(0, (256,), np.float32), (1, (), np.int8), (2, (3, 40), np.int64)]
)
def test_random_writes_read_back_through_compaction_and_restarts(tmp_path, small_pieces, seed, row_shape, dtype):
    random = np.random.default_rng(seed)

    def rows(count):
        return random.integers(100, size=(count, *row_shape)).astype(dtype)

    model = rows(300)
    with opened(tmp_path) as disk:
        put(disk, x=model)
    for _ in range(3):
        with opened(tmp_path) as disk:
            np.testing.assert_array_equal(read(disk, "x"), model)
            for _ in range(50):
                new, kind = rows(random.choice([0, 1, 1, 1, 3, 20, 150])), random.random()
                if kind < 0.02:
                    put(disk, x=(model := rows(200)))
                elif kind < 0.5:
                    place = random.choice(len(model), len(new), replace=False).tolist()
                    patch(disk, place, x=new)
                    model[place] = new
                else:
                    place = len(model) if kind < 0.7 else int(random.integers(len(model)))
                    patch(disk, place, x=new)
                    model = np.concatenate([model[:place], new, model[place + len(new) :]])
                start, stop = sorted(random.integers(len(model) + 1, size=2).tolist())
                with disk.open("x") as reader:
                    np.testing.assert_array_equal(reader.read_rows(start, stop), model[start:stop])
    with opened(tmp_path) as disk:
        disk.compactor.wait()
        assert everything(disk) == {"x": (151, model.tolist())}
        assert len(files(tmp_path)) == disk.usage()[0]


def test_small_patches_cost_their_rows_and_leave_few_files(tmp_path, monkeypatch):
    table, written, write = np.zeros((4000, 1024), np.float32), [], Folder.write
    with opened(tmp_path) as disk:
        put(disk, x=table)
        monkeypatch.setattr(Folder, "write", lambda *given: written.append(write(*given)) or written[-1])
        for step in range(200):
            patch(disk, step * 7 if step % 2 else disk.tensors["x"].length, x=table[:1])
            disk.compactor.wait()
            assert len(files(tmp_path)) <= 24
    assert sum(file.size for file in written) < 6 * 200 * table[0].nbytes


def test_overwritten_rows_give_their_space_back(tmp_path, small_pieces):
    table = np.zeros((400, 256), np.float32)
    with opened(tmp_path) as disk:
        put(disk, x=table)
        for step in range(20):
            patch(disk, 0, x=table[:300] + step)
        disk.compactor.wait()
        assert sum(path.stat().st_size for path in files(tmp_path)) < 2.2 * table.nbytes
        assert read(disk, "x")[:, 0].tolist() == [19] * 300 + [0] * 100


def test_a_reader_keeps_its_version(tmp_path):
    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
        with disk.open("x") as reader:
            patch(disk, 0, x=-TABLE)
            delete(disk, "x")
            np.testing.assert_array_equal(reader.read_rows(5, 50), TABLE[5:50])
        disk.compactor.wait()
        assert not files(tmp_path)


def test_a_tensor_is_written_piece_by_piece_and_must_be_whole(tmp_path):
    with opened(tmp_path) as disk:
        with disk.change() as change:
            draft = change.new_tensor("x", TABLE.dtype, TABLE.shape)
            draft.append(TABLE[:30])
            with pytest.raises(ShapeError, match="100 rows, but 30"):
                change.commit()
            draft.append(TABLE[30:])
            change.commit()
        np.testing.assert_array_equal(read(disk, "x"), TABLE)


def test_a_name_never_repeats_a_version(tmp_path):
    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
        delete(disk, "x")
    with opened(tmp_path) as disk:
        assert [stored.version for stored in put(disk, x=TABLE, y=TABLE).values()] == [2, 1]


def test_a_crash_at_any_step_leaves_one_whole_state_and_no_waste(tmp_path, monkeypatch):
    folder, images = tmp_path / "data", []

    def copying_first(function):
        def step(*given, **options):
            images.append((len(states), shutil.copytree(folder, tmp_path / str(len(images)))))
            return function(*given, **options)

        return step

    with opened(folder) as disk, monkeypatch.context() as patched:
        states = [everything(disk)]
        patched.setattr(disk.compactor, "note_patch", lambda *_: None)
        for owner, name in ((os, "fsync"), (Path, "rename"), (Path, "unlink")):
            patched.setattr(owner, name, copying_first(getattr(owner, name)))
        for write in (
            lambda: put(disk, x=TABLE, y=TABLE),
            lambda: patch(disk, 99, x=TABLE[:2], y=TABLE[:2]),
            lambda: disk.replace_pieces(disk.tensors["x"], disk.tensors["x"].pieces, [(read(disk, "x"), 0)]),
            lambda: put(disk, x=-TABLE),
            lambda: delete(disk, "y"),
        ):
            write()
            states.append(everything(disk))
    assert len(images) > 20
    for step, image in images:
        with opened(image) as disk:
            assert everything(disk) in states[step - 1 : step + 1]
            assert [path.suffix for path in files(image)] == [".safetensors"] * disk.usage()[0]


@pytest.mark.parametrize(("number", "kind"), [(errno.ENOSPC, DiskFullError), (errno.EIO, DiskError)])
@pytest.mark.parametrize("successes", range(3))
def test_a_failed_fsync_changes_nothing(tmp_path, monkeypatch, number, kind, successes):
    calls = iter(range(successes))

    def fsync(_):
        if next(calls, None) is None:
            raise OSError(number, os.strerror(number))

    with opened(tmp_path) as disk:
        put(disk, x=TABLE, y=TABLE)
        before = contents(tmp_path)
        monkeypatch.setattr(os, "fsync", fsync)
        with pytest.raises(kind, match="nothing was changed"):
            patch(disk, 0, x=-TABLE, y=-TABLE)
        assert contents(tmp_path) == before
        assert everything(disk) == dict.fromkeys("xy", (1, TABLE.tolist()))


@pytest.mark.parametrize("happens", [True, False])
def test_a_commit_in_doubt_keeps_its_files_and_ends_writing(tmp_path, happens):
    class Failing:
        def __getattr__(self, name):
            return getattr(database, name)

        def execute(self, statement, *values):
            if statement != "COMMIT":
                return database.execute(statement, *values)
            database.execute("COMMIT" if happens else "ROLLBACK")
            error = sqlite3.OperationalError("disk I/O error")
            error.sqlite_errorcode = sqlite3.SQLITE_IOERR_FSYNC
            raise error

    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
        database, disk._catalogue._database = disk._catalogue._database, Failing()
        with pytest.raises(DiskError, match="may then prove to have been stored"):
            put(disk, x=-TABLE)
        with pytest.raises(DiskError, match="until the service restarts"):
            put(disk, y=TABLE)
    with opened(tmp_path) as disk:
        assert everything(disk) == {"x": (2, (-TABLE).tolist()) if happens else (1, TABLE.tolist())}
        assert len(files(tmp_path)) == 1


def test_compaction_never_passes_damage_on_or_removes_it(tmp_path, caplog):
    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
        (path,) = files(tmp_path)
        path.write_bytes(damaged := path.read_bytes()[:-1] + b"\1")
        for _ in range(16):
            patch(disk, 0, x=TABLE[:1])
        disk.compactor.wait()
        with pytest.raises(DamagedError, match=path.name):
            read(disk, "x")
    assert path.read_bytes() == damaged
    assert path.name in caplog.text


def test_a_damaged_catalogue_is_named_and_never_believed(tmp_path):
    with opened(tmp_path) as disk:
        put(disk, x=TABLE, y=TABLE)
        patch(disk, [3, 9], x=TABLE[:2])
        expected = everything(disk)
    path, random = tmp_path / "shunter.sqlite", np.random.default_rng(0)
    good = path.read_bytes()
    versions = [b"", good[:5000], good[:-4096], b"not a database" * 500]
    for at in random.choice(np.flatnonzero(np.frombuffer(good, np.uint8)), 150):
        versions.append(good[:at] + bytes([good[at] ^ 1 << random.integers(8)]) + good[at + 1 :])
    refusals = []
    for version in versions:
        path.write_bytes(version)
        before = contents(tmp_path)
        try:
            with opened(tmp_path) as disk:
                assert everything(disk) == expected
        except ShunterError as error:
            refusals.append(str(error))
        assert contents(tmp_path) == before
    assert len(refusals) > 75
    assert all(str(path) in refusal for refusal in refusals)
    path.unlink()
    with pytest.raises(DamagedError, match="missing"):
        Disk(tmp_path)
    assert len(files(tmp_path)) == 3


def test_files_that_an_older_catalogue_lacks_are_left_alone(tmp_path, caplog):
    with opened(tmp_path) as disk:
        older = disk.folder.catalogue_path.read_bytes()
        put(disk, x=TABLE)
    disk.folder.catalogue_path.write_bytes(older)
    with opened(tmp_path):
        (path,) = files(tmp_path)
    assert path.name in caplog.text


def test_others_files_are_left_alone(tmp_path):
    (tmp_path / "model.safetensors").write_text("mine")
    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
    for name in ("notes.pending", "mine.safetensors"):
        (tmp_path / "shunter-files" / name).write_text("mine")
    with opened(tmp_path) as disk:
        delete(disk, "x")
    assert list(contents(tmp_path).values()).count(b"mine") == 3


@pytest.mark.parametrize(("marker", "words"), [("2\n", "format 2.*upgrade"), ("?", "damaged"), (None, "missing")])
def test_another_format_is_refused_untouched(tmp_path, marker, words):
    with opened(tmp_path) as disk:
        put(disk, x=TABLE)
    (tmp_path / "shunter-files" / f"{'0' * 32}.pending").touch()
    (tmp_path / "shunter-format").unlink()
    if marker:
        (tmp_path / "shunter-format").write_text(marker)
    before = contents(tmp_path)
    with pytest.raises(ShunterError, match=words):
        Disk(tmp_path)
    assert contents(tmp_path) == before
