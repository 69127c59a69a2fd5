"""Loads and saves files."""

import errno
import gzip
import io
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from shunter._dtypes import Array, DType
from shunter._errors import ArgumentError, FormatError, ShunterError
from shunter._formats.arrays import PIECE_BYTES, Bytes, allocate, check_size
from shunter._formats.csv_options import CsvOptions
from shunter._formats.json_text import JsonValue
from shunter._formats.names import MEDIA_TYPES, format_named
from shunter._formats.reading import read
from shunter._formats.safetensors import NewArray, is_safetensors, load_safetensors
from shunter._formats.text_tensor import TextTensor, parse_input_dtype
from shunter._formats.writing import write


class FileError(ShunterError, OSError):
    """A file that the system would not read or write. `errno` says why."""

    code = "file"

    def __str__(self) -> str:
        return str(self.strerror)


class MissingFileError(FileError, FileNotFoundError):
    """Also a FileNotFoundError, which is what NumPy's users catch."""


@dataclass(frozen=True, slots=True)
class Loaded:
    """A file's array or arrays by name, notes on what was skipped, and a safetensors file's metadata.

    `named` is the dtype that `input_dtype` or the text itself asked for. Arrays that have it are not to be widened.
    """

    value: Array | dict[str, Array]
    named: DType | None
    notes: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)


def load_path(
    path: str | os.PathLike[str],
    *,
    max_bytes: int,
    header: object = None,
    delimiter: object = None,
    decimal: object = None,
    index: object = None,
    input_dtype: object = None,
    new_array: NewArray = np.empty,
) -> Loaded:
    """Reads a file of any format into writable arrays. Those of a safetensors file come from `new_array`."""
    options = CsvOptions.parse(header=header, delimiter=delimiter, decimal=decimal, index=index)
    dtype = parse_input_dtype(input_dtype)
    try:
        with _checked_path(path).open("rb") as file:
            if os.fstat(file.fileno()).st_size and is_safetensors(file.peek(16)):
                arrays, metadata = load_safetensors(file.fileno(), new_array, max_bytes=max_bytes)
                return Loaded(arrays, dtype, metadata=metadata)
            document = read(_read_all(file, max_bytes), max_bytes=max_bytes, hint=os.fspath(path), csv=options)
        value = document.value.to_tensor() if isinstance(document.value, JsonValue) else document.value
        if isinstance(value, TextTensor):
            value = value.to_array(max_bytes=max_bytes, input_dtype=dtype)
            dtype = value.dtype
    except OSError as error:
        raise _file_error("read", path, error) from None
    except ShunterError as error:
        raise type(error)(f"{path}: {error}") from None
    return Loaded(value, dtype, document.notes, document.metadata)


def read_path(path: str | os.PathLike[str], *, max_bytes: int) -> memoryview:
    """A file's bytes, for callers that `read` them and choose the dtype of text themselves."""
    try:
        with _checked_path(path).open("rb") as file:
            return _read_all(file, max_bytes)
    except OSError as error:
        raise _file_error("read", path, error) from None


def _read_all(file: io.BufferedReader, max_bytes: int) -> memoryview:
    if size := os.fstat(file.fileno()).st_size:
        data = allocate("the file", size, max_bytes)
        return data[: file.readinto(data)]
    piped = bytearray()  # A pipe has no size.
    while piece := file.read(PIECE_BYTES):
        check_size("the file", len(piped) + len(piece), max_bytes)
        piped += piece
    return memoryview(piped)


def save_path(
    path: str | os.PathLike[str],
    value: Array | Mapping[str, Array],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes the format that the extension names, gzipped if `.gz` follows. A failure leaves the old file."""
    name = _checked_path(path).name.lower()
    format = format_named(name)
    if format is None:
        extensions = ", ".join(f".{each}" for each in MEDIA_TYPES)
        raise FormatError(f"cannot tell a format from the name {os.fspath(path)!r}; end it with one of {extensions}")
    save_pieces(path, write(value, format, metadata=metadata))


def save_pieces(path: str | os.PathLike[str], pieces: Iterable[Bytes]) -> None:
    packed = _checked_path(path).name.lower().endswith(".gz")
    try:
        _replace(Path(os.path.realpath(path)), pieces, packed=packed)
    except OSError as error:
        raise _file_error("write", path, error) from None


def _replace(target: Path, pieces: Iterable[Bytes], *, packed: bool) -> None:
    # Renaming would succeed even over a read-only file.
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.parent / f".shunter-{os.urandom(8).hex()}.tmp"
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            with gzip.GzipFile("", "wb", 6, file, mtime=0) if packed else nullcontext(file) as out:
                for piece in pieces:
                    out.write(piece)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _checked_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise ArgumentError(f"{path!r:.80} is not a file's path")
    return Path(path)


def _file_error(verb: str, path: str | os.PathLike[str], error: OSError) -> FileError:
    kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
    return kind(error.errno, f"cannot {verb} {path}: {error.strerror or error}")
