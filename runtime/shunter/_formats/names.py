"""The formats, and the file names and media types that stand for them."""

from typing import Literal, TypeAlias

Format: TypeAlias = Literal["npy", "npz", "safetensors", "json", "csv", "tsv"]

MEDIA_TYPES: dict[Format, str] = {
    "npy": "application/x-npy",
    "npz": "application/x-npz",
    "safetensors": "application/x-safetensors",
    "json": "application/json",
    "csv": "text/csv",
    "tsv": "text/tab-separated-values",
}


def format_named(hint: str | None) -> Format | None:
    """The format that a file name or media type stands for, if any."""
    name = (hint or "").lower().removesuffix(".gz")
    for format, media_type in MEDIA_TYPES.items():
        if name.endswith(f".{format}") or name.partition(";")[0].strip() == media_type:
            return format
    return None
