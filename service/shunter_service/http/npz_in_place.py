"""Reads an uncompressed npz file where it lies, so that a body's arrays are held once."""

import struct
import zipfile
from functools import partial
from typing import NamedTuple

import numpy as np
from zlib_ng.zlib_ng import crc32

from shunter import ShunterError
from shunter._dtypes import Array
from shunter._formats.npy import NpyHeader, parse_npy_header
from shunter._formats.packing import MemoryFile
from shunter_service.admission.workers import CODECS

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_ALIGNMENT = 64
_SHARED_OUT_BYTES = 1 << 21


class _Member(NamedTuple):
    header: NpyHeader
    start: int
    end: int
    checksum: int


def zip_members(data: memoryview) -> list[zipfile.ZipInfo]:
    """None of them if the archive is damaged, which the ordinary reader then puts into words."""
    try:
        with zipfile.ZipFile(MemoryFile(data)) as archive:
            return archive.infolist()
    except Exception:
        return []


def read_in_place(data: memoryview, members: list[zipfile.ZipInfo], max_bytes: int) -> dict[str, Array] | None:
    """Moves each array back over its own header until it is aligned. None, with `data` intact, for any unusual file."""
    found: dict[str, _Member] = {}
    end = 0
    for member in members:
        name = member.filename.removesuffix(".npy")
        is_plain = member.compress_type == zipfile.ZIP_STORED and not member.flag_bits & _ENCRYPTED
        if data.readonly or not is_plain or name == member.filename or name in found or "/" in name:
            return None
        if not end <= member.header_offset <= len(data) - _LOCAL_HEADER.size:
            return None
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack_from(data, member.header_offset)
        start = member.header_offset + _LOCAL_HEADER.size + name_bytes + extra_bytes
        end = start + member.file_size
        header = _whole_header(data[start:end], member)
        if magic != b"PK\x03\x04" or header is None or end - header.data_bytes - member.header_offset < _ALIGNMENT:
            return None
        found[name] = _Member(header, start, end, member.CRC)
    each = CODECS.map if len(data) > _SHARED_OUT_BYTES else map
    if not found or not all(list(each(lambda x: crc32(data[x.start : x.end]) == x.checksum, found.values()))):
        return None
    aligned = list(each(partial(_aligned_elements, data), found.values()))
    return {
        name: member.header.to_array(elements, max_bytes=max_bytes)
        for (name, member), elements in zip(found.items(), aligned, strict=True)
    }


def _whole_header(file: memoryview, member: zipfile.ZipInfo) -> NpyHeader | None:
    try:
        header = parse_npy_header(file)
    except ShunterError:
        return None
    is_whole = header is not None and header.data_offset + header.data_bytes == len(file) == member.compress_size
    return header if is_whole else None


def _aligned_elements(data: memoryview, member: _Member) -> memoryview:
    body, size = np.frombuffer(data, np.uint8), member.header.data_bytes
    start = member.end - size
    target = start - (body.ctypes.data + start) % _ALIGNMENT
    body[target : target + size] = body[start : member.end]  # NumPy moves an overlapping vector without a copy.
    return data[target : target + size]
