"""Writes any format as a stream of buffers."""

from collections.abc import Iterator, Mapping

import numpy as np

from shunter._dtypes import Array, aligned
from shunter._errors import FormatError
from shunter._formats.arrays import Bytes
from shunter._formats.csv_text import write_csv
from shunter._formats.json_text import write_json
from shunter._formats.names import Format
from shunter._formats.npy import write_npy
from shunter._formats.npz import write_npz
from shunter._formats.safetensors import write_safetensors

_MAX_NAME_LENGTH = 4096


def write(
    value: Array | Mapping[str, Array], format: Format, *, metadata: Mapping[str, str] | None = None
) -> Iterator[Bytes]:
    """The file in pieces of a few megabytes at most, which may be views of `value`.

    npz and safetensors take arrays by name, and the others one array. Only safetensors keeps `metadata`.
    Errors are raised by this call, never in the middle of the stream.
    """
    if format in ("npz", "safetensors"):
        if not isinstance(value, Mapping):
            raise FormatError(f"{format} holds tensors by name; pass a dict, or use npy for one tensor")
        arrays = {_checked_name(name): aligned(np.asarray(array)) for name, array in value.items()}
        return write_npz(arrays) if format == "npz" else write_safetensors(arrays, metadata)
    if isinstance(value, Mapping):
        raise FormatError(f"{format} holds one tensor; use npz or safetensors for tensors by name")
    array = aligned(np.asarray(value))
    if format == "npy":
        return write_npy(array)
    return write_json(array) if format == "json" else write_csv(array, "\t" if format == "tsv" else ",")


def _checked_name(name: object) -> str:
    if not (isinstance(name, str) and name.isprintable() and len(name) <= _MAX_NAME_LENGTH):
        raise FormatError(f"a tensor's name must be a short printable string, not {name!r:.80}")
    return name
