"""The compiler and the linkers of the `ziglang` package."""

import importlib.util
import os
import subprocess
from contextlib import suppress
from pathlib import Path

from shunter._errors import BackendUnavailableError


def find_zig() -> Path:
    spec = importlib.util.find_spec("ziglang")
    if not spec or not spec.origin:
        raise BackendUnavailableError(
            "export: programs and libraries are built with the ziglang package; pip install 'shunter[export]'"
        )
    return Path(spec.origin).with_name("zig")


def zig(folder: Path, *arguments: str | Path) -> None:
    """Runs in a temporary folder, which also takes what zig would cache of this build alone."""
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    # Its own cache keeps the C++ library, which is slow to build. Work goes on without it.
    own = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "zig")
    with suppress(OSError):
        own.mkdir(parents=True, exist_ok=True)
    environment.setdefault("ZIG_GLOBAL_CACHE_DIR", str(own if os.access(own, os.W_OK) else folder / "cache"))
    done = subprocess.run(
        [find_zig(), *arguments], cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True
    )
    if done.returncode:
        complaint = done.stderr.decode(errors="replace").strip()
        raise BackendUnavailableError(f"export: zig {arguments[0]} failed with {done.returncode}: {complaint:.2000}")
