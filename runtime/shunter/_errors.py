"""The one tree of errors that Shunter raises."""

from collections.abc import Iterable
from typing import ClassVar


class ShunterError(Exception):
    """Base of every error that Shunter raises. `code` is what the service puts in its error answers."""

    code: ClassVar[str] = "error"


class ShapeError(ShunterError, ValueError):
    """Shapes or axes that do not fit the op."""

    code = "shape"


class OutOfRangeError(ShapeError, IndexError):
    """An index outside its axis, or an axis that is not there. NumPy's users catch it as an IndexError."""


class DTypeError(ShunterError, TypeError):
    """A dtype that Shunter or the op does not have, or a value that the dtype cannot hold."""

    code = "dtype"


class ArgumentError(ShunterError, ValueError):
    """An option that is unknown, missing or of the wrong kind."""

    code = "argument"


class FormatError(ShunterError, ValueError):
    """Bytes that cannot be read as a tensor, or a tensor that a format cannot hold."""

    code = "format"


class ContentError(FormatError):
    """A well-formed document whose content is no tensor: ragged lists, a word among numbers."""


class BackendUnavailableError(ShunterError, RuntimeError):
    """A pinned backend or device that is not here, or that cannot run the op."""

    code = "backend_unavailable"


class LimitError(ShunterError, MemoryError):
    """Work that would pass a size or memory limit."""

    code = "limit"


class StoppedError(ShunterError):
    """Work that was told to stop, as a request's is at its timeout."""

    code = "timeout"

    def __init__(self, message: str = "the work was stopped before it was done") -> None:
        super().__init__(message)


def suggest(name: str, known: Iterable[str], otherwise: str | None = None) -> str:
    """The end of a message about an unknown name: the nearest known one, or else all of them or `otherwise`."""
    import difflib

    choices = sorted(known)
    nearest = difflib.get_close_matches(name[:200], choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else otherwise or f"the choices are {', '.join(choices)}"
