"""Bytes to NumPy arrays and back: npy, npz, safetensors, JSON, CSV and TSV."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shunter._formats.arrays import PIECE_BYTES, Bytes, check_size, checked_shape, element_bytes
    from shunter._formats.csv_options import CsvOptions
    from shunter._formats.files import FileError, Loaded, load_path, read_path, save_path
    from shunter._formats.headers import ArrayHeader
    from shunter._formats.json_text import JsonValue
    from shunter._formats.names import MEDIA_TYPES, Format, format_named
    from shunter._formats.outlines import outline_of
    from shunter._formats.packing import UnpackBudget
    from shunter._formats.reading import Document, read
    from shunter._formats.streaming import StreamedMatrix
    from shunter._formats.text_tensor import TextTensor, parse_input_dtype
    from shunter._formats.writing import write

__all__ = [
    "MEDIA_TYPES",
    "PIECE_BYTES",
    "ArrayHeader",
    "Bytes",
    "CsvOptions",
    "Document",
    "FileError",
    "Format",
    "JsonValue",
    "Loaded",
    "StreamedMatrix",
    "TextTensor",
    "UnpackBudget",
    "check_size",
    "checked_shape",
    "element_bytes",
    "format_named",
    "load_path",
    "outline_of",
    "parse_input_dtype",
    "read",
    "read_path",
    "save_path",
    "write",
]
_MODULES = (
    "names",
    "arrays",
    "headers",
    "csv_options",
    "text_tensor",
    "json_text",
    "packing",
    "reading",
    "writing",
    "files",
    "streaming",
    "outlines",
)


def __getattr__(name: str) -> Any:
    """They are imported when first asked for, since a program that reads no such file should not wait for them."""
    for module in (import_module(f"{__name__}.{each}") for each in _MODULES if name in __all__):
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
