"""Compiled kernels and their verdicts on disk. The cache is only a hint: whatever goes wrong with it is a miss."""

import hashlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from shunter._formats.private_files import create_cache_folder, open_private

# The format's version is in the name, so that releases with different formats can share a folder.
FOLDER_NAME = "kernels-v1"
VERDICTS_FOLDER_NAME = "kernels-v1-verdicts"
MOST_BYTES = 128 << 20
_MOST_FILES = 4096
_CHECKSUM_BYTES = 32


class KernelCache:
    """`owner` names the device and its driver, and a recipe all else that a kernel's code depends on.

    A file is a checksum of both and of the code, and then the code. Drivers trust what they are given.
    """

    def __init__(self, cache_dir: Path | None, owner: Sequence[str], folder_name: str = FOLDER_NAME) -> None:
        if cache_dir is None:
            import platformdirs

            cache_dir = platformdirs.user_cache_path("shunter")
        self._folder, self._owner = cache_dir / folder_name, owner

    def load(self, recipe: Sequence[str]) -> bytes | None:
        path = self._path_of(recipe)
        with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            facts = os.fstat(file.fileno())
            # It is code that will run, so another user's is not taken.
            if facts.st_uid == os.geteuid() and _CHECKSUM_BYTES < facts.st_size <= MOST_BYTES:
                checksum, code = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == _checksum(path, code):
                    with suppress(OSError):
                        os.utime(file.fileno())  # the longest unused go first
                    return code
        return None

    def store(self, recipe: Sequence[str], get_code: Callable[[], bytes]) -> None:
        """A driver can take long to give the code, so it is asked only once there is a file to write."""
        path = self._path_of(recipe)
        with suppress(OSError):
            create_cache_folder(self._folder.parent, self._folder.name)
            partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
            try:
                with open(partial, "xb", opener=open_private) as file:
                    code = get_code()
                    file.write(_checksum(path, code) + code)
                os.replace(partial, path)
            finally:
                partial.unlink(missing_ok=True)
            self._trim()

    def _path_of(self, recipe: Sequence[str]) -> Path:
        return self._folder / hashlib.sha256(repr((*self._owner, *recipe)).encode()).hexdigest()

    def _trim(self) -> None:
        files = []
        for entry in os.scandir(self._folder):
            with suppress(OSError):  # other processes trim too
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
        total = 0
        for number, (_, size, path) in enumerate(sorted(files, reverse=True)):
            total += size
            if total > MOST_BYTES or number >= _MOST_FILES:
                with suppress(OSError):
                    os.unlink(path)


def _checksum(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()
