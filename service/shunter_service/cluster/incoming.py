"""The one matrix in an npy, npz or safetensors file, read a block of rows at a time."""

import io
import math
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO

import numpy as np

from shunter import FormatError, ShunterError
from shunter._dtypes import FLOAT32, Array, DType, Shape, to_supported, widened_dtype
from shunter._formats import JsonValue, parse_npy_header
from shunter._formats.arrays import PIECE_BYTES, from_bfloat16, view_elements
from shunter._formats.npy import NPY_MAGIC
from shunter._formats.npz import _DAMAGE, _array_members
from shunter._formats.safetensors import _METADATA, _STORED, _parse_entry, is_safetensors
from shunter_service.storage.folder import Folder

MOST_HEADER_BYTES = 1 << 16


@dataclass(frozen=True, slots=True)
class Announced:
    """What a file's header says of its only tensor, which is widened unless its dtype is the one `named`."""

    shape: Shape
    stored_dtype: DType
    data_offset: int
    named: DType | None
    by_columns: bool = False
    is_bfloat16: bool = False

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self.is_bfloat16 else widened_dtype(self.stored_dtype, self.named)

    @property
    def data_bytes(self) -> int:
        return math.prod(self.shape) * self.stored_dtype.itemsize

    def blocks(self, file: IO[bytes], rows: int, scratch: Folder) -> Iterator[Array]:
        """`file` is at its start, and need not be able to seek."""
        file.read(self.data_offset)
        if self.by_columns:
            yield from self._blocks_from_columns(file, rows, scratch)
            return
        length, row_bytes = self.shape[0], self.data_bytes // self.shape[0]
        for start in range(0, length, rows):
            wanted = min(rows, length - start) * row_bytes
            if len(data := file.read(wanted)) < wanted:
                raise self._wrong_size(f"{start * row_bytes + len(data):,}")
            yield self._to_rows(data)
        if file.read(1):
            raise self._wrong_size("more")

    def _blocks_from_columns(self, file: IO[bytes], rows: int, scratch: Folder) -> Iterator[Array]:
        with scratch.explaining_failure(), tempfile.TemporaryFile(dir=scratch.path) as copy:
            while copy.tell() <= self.data_bytes and (piece := file.read(PIECE_BYTES)):
                copy.write(piece)
            if copy.tell() != self.data_bytes:
                raise self._wrong_size("more" if copy.tell() > self.data_bytes else f"{copy.tell():,}")
            copy.flush()
            for start in range(0, self.shape[0], rows):
                # Mapped anew each time, so that the pages that were read do not add up.
                whole = np.memmap(copy, self.stored_dtype, "r", shape=self.shape, order="F")
                yield self._to_rows(whole[start : start + rows].tobytes())

    def _to_rows(self, data: bytes) -> Array:
        flat = view_elements(data, self.stored_dtype)
        return (from_bfloat16(flat) if self.is_bfloat16 else to_supported(flat, self.named)).reshape(-1, self.shape[1])

    def _wrong_size(self, found: str) -> FormatError:
        return FormatError(f"the file's header announces {self.data_bytes:,} bytes of data, but {found} follow it")


def announced(start: bytes, named: DType | None) -> Announced | None:
    """From the first bytes of npy or safetensors. None for all else, whose faults the usual reader will name."""
    with suppress(ShunterError):
        if start.startswith(NPY_MAGIC) and (header := parse_npy_header(start)):
            return Announced(header.shape, header.stored_dtype, header.data_offset, named, header.fortran_order)
        if is_safetensors(start) and (offset := 8 + int.from_bytes(start[:8], "little")) <= len(start):
            fields = JsonValue.parse(start[8:offset]).fields()
            entries = [_parse_entry(name, field.to_python()) for name, field in fields.items() if name != _METADATA]
            if len(entries) == 1 and (entry := entries[0]).begin == 0:
                is_bfloat16 = entry.dtype_name == "BF16"
                return Announced(entry.shape, _STORED[entry.dtype_name], offset, named, is_bfloat16=is_bfloat16)
    return None


@contextmanager
def only_member(archive: IO[bytes]) -> Iterator[IO[bytes] | None]:
    """The npy file in an npz file, if there is just one."""
    try:
        size = archive.seek(0, io.SEEK_END)
        with zipfile.ZipFile(archive) as opened:
            members = _array_members(opened, size)
            if len(members) != 1:
                yield None
                return
            with opened.open(members[0]) as member:
                yield member
    except ShunterError:
        raise
    except _DAMAGE as error:
        raise FormatError(f"the npz file is damaged or cut short: {error!s:.200}") from None
