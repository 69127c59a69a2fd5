"""shunter --version."""

import subprocess
from contextlib import suppress
from pathlib import Path

from shunter.serving import __version__

_PACKAGE = Path(__file__).parents[1]


def version_text() -> str:
    return f"shunter {__version__} (commit {_commit() or 'unknown'})"


def _commit() -> str:
    """A wheel has it from CMakeLists.txt. An editable install runs whatever its checkout holds, so git is asked."""
    recorded, checkout = _PACKAGE / "commit.txt", _PACKAGE.parents[1]
    if recorded.exists():
        return recorded.read_text().strip()
    if (checkout / ".git").exists():
        command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        with suppress(OSError):
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True).stdout.strip()
    return ""
