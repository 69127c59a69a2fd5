"""Tells a format from its bytes, and reads it."""

import re
from dataclasses import dataclass, field

from shunter._dtypes import Array
from shunter._errors import FormatError
from shunter._formats.arrays import Bytes
from shunter._formats.csv_options import CsvOptions
from shunter._formats.csv_text import read_csv
from shunter._formats.json_text import JsonValue, skip_space
from shunter._formats.names import Format, format_named
from shunter._formats.npy import NPY_MAGIC, PICKLE_REFUSAL, read_npy
from shunter._formats.npz import ZIP_MAGICS, read_npz
from shunter._formats.packing import UnpackBudget, to_utf8
from shunter._formats.safetensors import is_safetensors, read_safetensors
from shunter._formats.text_tensor import TextTensor

_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_WORD_VECTOR = re.compile(rb'[^\s"\d]+([ \t]-?\d[\d.e-]*){2}')  # Such as [PAD] 0.1 0.2, which is no JSON.
_PASTED_JSON = re.compile(rb"\s*+(?:(?://|/\*|```).*+\s*+)++[\[{]")
_CONTROL_CHARACTER = re.compile(rb"[\x00-\x08\x0e-\x19]")


@dataclass(frozen=True, slots=True)
class Document:
    """An array (npy), arrays by name (npz, safetensors), a TextTensor (CSV, TSV) or a JsonValue.

    Arrays have the file's dtype. They are widened, as any others are, when they become tensors.
    """

    format: Format
    value: Array | dict[str, Array] | TextTensor | JsonValue
    notes: tuple[str, ...] = ()
    metadata: dict[str, str] = field(default_factory=dict)


def is_binary(start: bytes) -> bool:
    """Whether a file's first 16 bytes are those of npy, npz or safetensors."""
    return start.startswith((NPY_MAGIC, *ZIP_MAGICS)) or is_safetensors(start)


def read(
    data: Bytes,
    *,
    max_bytes: int,
    hint: str | None = None,
    csv: CsvOptions | None = None,
    budget: UnpackBudget | None = None,
) -> Document:
    """Reads any format. The value may be a view of `data`, and an npz file's bytes are moved if they are writable.

    `hint` is a file name or media type; binary formats are known by their bytes whatever it says.
    `max_bytes` bounds the arrays and, apart from them, the unpacked bytes, unless those have a `budget`.
    """
    budget = budget or UnpackBudget(max_bytes)
    view = budget.without_gzip(memoryview(data))
    start = bytes(view[:16])
    if not view:
        raise FormatError("there are no bytes to read")
    if start.startswith(NPY_MAGIC):
        return Document("npy", read_npy(view, max_bytes=max_bytes))
    if start.startswith(ZIP_MAGICS):
        return Document("npz", read_npz(view, max_bytes=max_bytes, budget=budget))
    if is_safetensors(start):
        arrays, metadata = read_safetensors(view, max_bytes=max_bytes)
        return Document("safetensors", arrays, metadata=metadata)
    if _PICKLE.match(start):
        raise FormatError(PICKLE_REFUSAL)
    named = format_named(hint)
    if named in ("npy", "npz", "safetensors"):
        raise FormatError(f"the bytes are not {named}: they begin {start!r}")
    return _read_text(to_utf8(view, max_bytes=max_bytes), named, csv or CsvOptions())


def _read_text(text: memoryview, named: Format | None, options: CsvOptions) -> Document:
    is_bracketed = bytes(skip_space(text)[:1]) in (b"[", b"{") and not _WORD_VECTOR.match(text)
    if named == "json" or (named is None and is_bracketed):
        return Document("json", JsonValue.parse(text))
    if _CONTROL_CHARACTER.search(text[:4096]):
        raise FormatError("the bytes are not npy, npz, safetensors, JSON or CSV")
    try:
        return Document(named or "csv", *read_csv(text, options, tab_separated=named == "tsv"))
    except FormatError:
        if named is None and _PASTED_JSON.match(text[:4096]):
            raise FormatError("the JSON has a comment or a Markdown fence above it; delete that line") from None
        raise
