"""Files and folders that only their owner can use, whatever the umask.

A mode that cannot be set, as on another user's mount or a file system without modes, stays as it is.
"""

import os
import re
import stat
from contextlib import suppress
from pathlib import Path

FILE_MODE, FOLDER_MODE = 0o600, 0o700
_CACHE_ENTRY = re.compile(r"(tuning|kernels)-v\d.*|export")


def open_private(path: str | Path, flags: int) -> int:
    """An `opener` for `open`."""
    descriptor = os.open(path, flags, FILE_MODE)
    with suppress(OSError):
        os.fchmod(descriptor, FILE_MODE)
    return descriptor


def make_private(path: str | Path) -> None:
    """Takes other users' rights away from a file or folder, if it is there and is this user's."""
    with suppress(OSError):
        facts = os.stat(path)
        if facts.st_uid == os.geteuid() and facts.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            os.chmod(path, facts.st_mode & stat.S_IRWXU)


def create_folder(path: Path) -> None:
    """It and its missing parents are made private. One that exists is left as it is."""
    if path.is_dir():
        return
    if not path.parent.exists():
        create_folder(path.parent)
    path.mkdir(FOLDER_MODE, exist_ok=True)
    with suppress(OSError):
        path.chmod(FOLDER_MODE)


def protect_folder(path: Path, our_entry: re.Pattern[str]) -> None:
    """For a folder that the user chose. Our entries become private, and so does the folder, unless it is shared."""
    with suppress(OSError):
        is_shared = bool(path.stat().st_mode & stat.S_ISVTX)  # as /tmp is
        for name in os.listdir(path):
            if our_entry.fullmatch(name):
                make_private(path / name)
            elif name != "lost+found":
                is_shared = True
        if not is_shared:
            make_private(path)


def create_cache_folder(cache_dir: Path, *below: str) -> None:
    """Makes the cache, or a folder below it, ready for private files."""
    create_folder(cache_dir.joinpath(*below))
    protect_cache(cache_dir)


def protect_cache(cache_dir: Path) -> None:
    protect_folder(cache_dir, _CACHE_ENTRY)
