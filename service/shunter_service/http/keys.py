"""The key that a service makes for itself, when it needs one and was given none."""

import os
import secrets
import tempfile
from pathlib import Path

from shunter.serving import ShunterError, private_files


def kept_key(path: Path) -> str:
    """The key in this file, which is made if need be. The caller holds the data folder's lock."""
    try:
        if path.exists() and (key := path.read_text(errors="surrogateescape").strip()):
            private_files.make_private(path)  # A copy may have opened it to others.
            return key
        return _new_key(path)
    except OSError as error:
        raise ShunterError(f"cannot keep a key in {path}: {error.strerror}; give one with --api-key") from None


def _new_key(path: Path) -> str:
    key = secrets.token_urlsafe(24)
    # It gets its name only once it is whole, so that a crash leaves no short key.
    descriptor, unnamed = tempfile.mkstemp(prefix=path.name, dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(f"{key}\n")
            file.flush()
            os.fsync(descriptor)
        os.replace(unnamed, path)
    finally:
        Path(unnamed).unlink(missing_ok=True)
    return key
