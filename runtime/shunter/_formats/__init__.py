"""Bytes to NumPy arrays and back: npy, npz, safetensors, JSON, CSV and TSV."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shunter._formats.csv_options import CsvOptions
    from shunter._formats.files import FileError, Loaded, load_path, read_path, save_path
    from shunter._formats.json_text import JsonValue
    from shunter._formats.names import MEDIA_TYPES, Format, format_named
    from shunter._formats.npy import NpyHeader, parse_npy_header
    from shunter._formats.packing import gunzip, inflate
    from shunter._formats.reading import Document, is_binary, is_gzip, read
    from shunter._formats.text_tensor import TextTensor
    from shunter._formats.writing import write

__all__ = [
    "MEDIA_TYPES",
    "CsvOptions",
    "Document",
    "FileError",
    "Format",
    "JsonValue",
    "Loaded",
    "NpyHeader",
    "TextTensor",
    "format_named",
    "gunzip",
    "inflate",
    "is_binary",
    "is_gzip",
    "load_path",
    "parse_npy_header",
    "read",
    "read_path",
    "save_path",
    "write",
]
_MODULES = ("names", "csv_options", "text_tensor", "json_text", "npy", "packing", "reading", "writing", "files")


def __getattr__(name: str) -> Any:
    """They are imported when first asked for, since a program that reads no such file should not wait for them."""
    for module in (import_module(f"{__name__}.{each}") for each in _MODULES if name in __all__):
        if hasattr(module, name):
            return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
