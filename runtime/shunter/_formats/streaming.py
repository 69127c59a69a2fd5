"""The one matrix in an npy, npz or safetensors file, read a block of rows at a time as the file arrives."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import IO, ClassVar, Self, TypeAlias

import numpy as np

from shunter._dtypes import FLOAT32, Array, DType, Shape, to_supported, widened_dtype
from shunter._errors import FormatError, LimitError, ShunterError
from shunter._formats.arrays import PIECE_BYTES, Bytes
from shunter._formats.headers import ArrayHeader
from shunter._formats.npy import NPY_MAGIC, parse_npy_header
from shunter._formats.npz import ZIP_MAGICS, first_member_start, open_only_member
from shunter._formats.safetensors import is_safetensors, parse_safetensors_header

Read: TypeAlias = Callable[[int], Bytes]  # gives that many bytes of a file, or fewer at its end
Scratch: TypeAlias = Callable[[], AbstractContextManager[IO[bytes]]]  # opens a temporary file


@dataclass(frozen=True, slots=True)
class StreamedMatrix:
    """It is widened unless its dtype is the one `named`."""

    START_BYTES: ClassVar[int] = 1 << 16

    _header: ArrayHeader
    _named: DType | None
    _is_zipped: bool

    @classmethod
    def announced_by(cls, start: bytes, named: DType | None) -> Self | None:
        """From a file's first `START_BYTES`. None for any other file, whose faults `read` will name."""
        header, is_zipped = None, start.startswith(ZIP_MAGICS)
        with suppress(ShunterError):
            if is_zipped or start.startswith(NPY_MAGIC):
                header = parse_npy_header(first_member_start(start) if is_zipped else start)
            elif is_safetensors(start) and len(headers := parse_safetensors_header(memoryview(start))[0]) == 1:
                (header,) = headers.values()
        return cls(header, named, is_zipped) if header and len(header.shape) == 2 and header.data_bytes else None

    @property
    def shape(self) -> Shape:
        return self._header.shape

    @property
    def dtype(self) -> DType:
        return FLOAT32 if self._header.is_bfloat16 else widened_dtype(self._header.stored_dtype, self._named)

    def blocks(self, read: Read, rows: int, scratch: Scratch, max_bytes: int) -> Iterator[Array]:
        """From the file's start. A zip file is whole only at its end, so it is set aside, if it fits `max_bytes`."""
        if not self._is_zipped:
            yield from self._blocks(read, rows, scratch)
            return
        with scratch() as archive:
            if _copy(read, archive, max_bytes) > max_bytes:
                raise LimitError(f"the file has more than {max_bytes:,} bytes, which is all the room that there is")
            with open_only_member(archive) as member:
                if parse_npy_header(member.read(self.START_BYTES)) != self._header:
                    raise FormatError("the npz file is damaged: its directory does not list its first array")
                member.seek(0)
                yield from self._blocks(member.read, rows, scratch)

    def _blocks(self, read: Read, rows: int, scratch: Scratch) -> Iterator[Array]:
        read(self._header.data_offset)
        pieces = self._from_columns(read, rows, scratch) if self._header.fortran_order else self._from_rows(read, rows)
        for piece in pieces:
            yield to_supported(self._header.to_vector(piece), self._named).reshape(-1, self.shape[1])

    def _from_rows(self, read: Read, rows: int) -> Iterator[Bytes]:
        size = self._header.data_bytes
        step = size // self.shape[0] * rows
        for start in range(0, size, step):
            wanted = min(step, size - start)
            if len(piece := read(wanted)) < wanted:
                raise self._wrong_size(start + len(piece))
            yield piece
        if read(1):
            raise self._wrong_size(size + 1)

    def _from_columns(self, read: Read, rows: int, scratch: Scratch) -> Iterator[Bytes]:
        with scratch() as copy:
            if (size := _copy(read, copy, self._header.data_bytes)) != self._header.data_bytes:
                raise self._wrong_size(size)
            for start in range(0, self.shape[0], rows):
                # Mapped anew each time, so that the pages that were read do not add up.
                whole = np.memmap(copy, self._header.stored_dtype, "r", shape=self.shape, order="F")
                yield whole[start : start + rows].tobytes()

    def _wrong_size(self, size: int) -> FormatError:
        announced = self._header.data_bytes
        found = "more" if size > announced else f"{size:,}"
        return FormatError(f"the file's header announces {announced:,} bytes of data, but {found} follow it")


def _copy(read: Read, target: IO[bytes], max_bytes: int) -> int:
    """The bytes that were copied. It stops once they are more than `max_bytes`."""
    while target.tell() <= max_bytes and (piece := read(PIECE_BYTES)):
        target.write(piece)
    target.flush()
    return target.tell()
