"""What the service and the runtime keep on disk is for their own user alone."""

import os
import shutil
import stat
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.dispatch.test_cache import first_choice, two_backends
from tests.dispatch.test_tuning import tuned
from tests.service.conftest import running_service
from tests.service.test_disk import TABLE, opened, put, read


@contextmanager
def umask(mask):
    usual = os.umask(mask)
    try:
        yield
    finally:
        os.umask(usual)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def not_private(folder):
    paths = [folder, *folder.rglob("*")]
    return {path.name: oct(mode(path)) for path in paths if mode(path) != (0o700 if path.is_dir() else 0o600)}


def open_to_all(folder):
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)


def test_a_service_in_a_folder_that_exists(tmp_path):
    folder = tmp_path / "log-data"
    (folder / "lost+found").mkdir(0o700, parents=True)
    folder.chmod(0o755)
    with umask(0), running_service(tmp_path / "log") as service:
        service.put("/tensors/x", json=[1]).raise_for_status()
        service.patch("/tensors/x", json=[2]).raise_for_status()
        assert {"shunter.sqlite-journal", "shunter-reserve"} < set(os.listdir(folder))
        assert not_private(folder) == {}


@pytest.mark.parametrize("mask", [0, 0o022, 0o277])
def test_new_folders_whatever_the_umask(tmp_path, mask):
    with umask(mask):
        with opened(tmp_path / "new" / "data") as disk, disk.change() as change:
            put(disk, x=TABLE)
            change.put("pending", TABLE)
            assert not_private(tmp_path / "new") == {}
        with two_backends(cache_dir=tmp_path / "new" / "cache") as rt:
            tuned(rt)
    assert os.listdir(tmp_path / "new" / "cache") == ["tuning-v1.sqlite"]
    assert not_private(tmp_path / "new") == {}


def test_a_data_folder_that_was_open_to_all_is_closed(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("store-format-1.zip"), tmp_path)
    (tmp_path / "shunter.sqlite-journal").write_bytes(bytes(512))
    open_to_all(tmp_path)
    with opened(tmp_path) as disk:
        assert read(disk, "scalar") == 7
        assert not_private(tmp_path) == {}


def test_a_cache_that_was_open_to_all_is_closed(tmp_path):
    with two_backends(cache_dir=tmp_path) as rt:
        tuned(rt)
    open_to_all(tmp_path)
    assert first_choice(cache_dir=tmp_path) == ("cpu/fast", 0)
    assert not_private(tmp_path) == {}


def test_a_folder_with_others_files_stays_open_to_them(tmp_path):
    for name in ("shunter-notes.txt", "exports.csv"):
        (tmp_path / name).write_text("mine")
    open_to_all(tmp_path)
    with opened(tmp_path) as disk, two_backends(cache_dir=tmp_path) as rt:
        put(disk, x=TABLE)
        tuned(rt)
    assert not_private(tmp_path) == {tmp_path.name: "0o755", "shunter-notes.txt": "0o644", "exports.csv": "0o644"}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a folder away")
def test_another_users_mount_keeps_its_mode(tmp_path):
    folder = tmp_path / "mount"
    folder.mkdir()
    os.chown(folder, 12345, 12345)
    folder.chmod(0o777)
    with opened(folder) as disk:
        put(disk, x=TABLE)
    assert not_private(folder) == {"mount": "0o777"}


def test_a_file_system_that_refuses_modes_still_stores(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError

    tmp_path.chmod(0o755)
    for name in ("chmod", "fchmod"):
        monkeypatch.setattr(os, name, refuse)
    with umask(0), opened(tmp_path) as disk:
        put(disk, x=TABLE)
        assert read(disk, "x").tolist() == TABLE.tolist()
    assert not_private(tmp_path) == {tmp_path.name: "0o755"}
