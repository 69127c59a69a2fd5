"""Reads an ONNX model as one of our graphs. The `onnx` package is imported only when one is met."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from shunter._dtypes import Array, DType, Shape
from shunter._errors import ArgumentError, FormatError
from shunter._formats.arrays import Bytes
from shunter._formats.safetensors import is_safetensors

if TYPE_CHECKING:
    from shunter._graph import Graph

Held = TypeVar("Held")
_IR_VERSION_TAG = b"\x08"  # the first field of every model
GIT_LFS_START = b"version https://"  # of what a clone has in place of a model, which is refused by name


def is_onnx(start: Bytes) -> bool:
    """By a file's first 16 bytes."""
    start = bytes(start[:16])
    return start.startswith((_IR_VERSION_TAG, GIT_LFS_START)) and not is_safetensors(start)


def is_onnx_file(path: str | os.PathLike[str]) -> bool:
    start = _start_of(path)
    return is_onnx(start) or (os.fspath(path).lower().endswith(".onnx") and not is_safetensors(start))


def refuse_replacing_model(path: object) -> None:
    """We write no ONNX, so the model could not be made again from what replaced it."""
    if isinstance(path, str | os.PathLike) and os.fspath(path).lower().endswith(".onnx") and is_onnx(_start_of(path)):
        raise ArgumentError(f"{os.fspath(path)} is an ONNX model, and this would replace it; name another file")


def _start_of(path: str | os.PathLike[str]) -> bytes:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # A pipe can be read only once.
        return b""
    with open(path, "rb") as file:
        return file.read(16)


def read_model(
    source: str | os.PathLike[str] | Bytes,
    new_weights: Callable[[DType, Shape], tuple[Held, Array]],
    *,
    max_bytes: int,
    beside: Mapping[str, Bytes] | None = None,
) -> tuple[Graph, dict[str, Held]]:
    """The graph, and a tensor for each of its refs. `new_weights` makes one, with an array through which to fill it.

    External data comes from a file's own folder, or for bytes from the files `beside` them.
    """
    try:
        from shunter._onnx.files import ModelFile
    except ImportError as error:
        raise FormatError(f"reading ONNX needs the onnx extra; pip install 'shunter[onnx]' ({error})") from None
    from shunter._onnx.folding import with_weights_folded
    from shunter._onnx.importer import import_graph
    from shunter._onnx.progress import Progress
    from shunter._onnx.weights import with_refs

    file, progress = ModelFile(source, beside or {}, max_bytes), Progress()
    # No name holds the earlier graphs, so that weights that were folded are freed as they are copied.
    graph, arrays = with_refs(with_weights_folded(import_graph(file, progress), file.release))
    return graph, arrays.copied(new_weights, file.release, progress)
