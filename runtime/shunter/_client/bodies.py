"""Tensors and options as a request's body and query."""

import json
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import quote
from typing import Any

import numpy as np

from shunter._dtypes import Array
from shunter._errors import ArgumentError
from shunter._execution.python_data import to_array, with_all_digits
from shunter._formats import MEDIA_TYPES, write
from shunter._formats.arrays import Bytes
from shunter._ops.numbers import NUMBERS

SERVICE_OPTIONS = ("backend", "explain", "store", "input_dtype", "header", "index", "delimiter", "decimal")
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")


@dataclass(frozen=True, slots=True)
class Payload:
    """The pieces may be views of the caller's arrays. They are a list, so that they can be sent again."""

    pieces: Sequence[Bytes] = ()
    media_type: str = "application/octet-stream"
    query: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class TypedText:
    """An array that is sent as JSON with its dtype, which the service then keeps."""

    array: Array


def checked_name(name: object) -> str:
    """A name that passes means nothing to a URL or a form. Escaping is not enough: servers take %2F for a slash."""
    if isinstance(name, str) and _NAME.fullmatch(name):
        return name
    raise ArgumentError(f"{name!r:.140} cannot be a name; names match {_NAME.pattern}")


def option_text(value: Any) -> str:
    if isinstance(value, np.dtype) or (isinstance(value, type) and issubclass(value, np.generic)):
        return str(np.dtype(value))
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return f"[{','.join(map(option_text, value))}]"
    return str(value).lower() if isinstance(value, bool) else str(value)


def payload_of_one(value: Any, query: Mapping[str, str] | None = None) -> Payload:
    return Payload(*_file(value), query or {})


def payload_by_name(tensors: Sequence[tuple[str, Any]], options: Mapping[str, Any]) -> Payload:
    """One safetensors file where that will do, since the service reads it in place; else a form."""
    query = {name: option_text(value) for name, value in options.items() if value is not None}
    names = [name for name, _ in tensors]
    for name in names:
        if not (isinstance(name, str) and name and name.isprintable()):
            raise ArgumentError(f"{name!r:.140} cannot be a name; an input's name is printable text")
    refs = {name: checked_name(x) for name, x in tensors if isinstance(x, str)}
    if (
        len(set(names)) < len(names)
        or "__metadata__" in names  # safetensors keeps it for itself
        or any(name in SERVICE_OPTIONS or name in query for name in refs)
        or any(isinstance(x, TypedText) or _is_untyped(x) for _, x in tensors)
    ):
        return _form(tensors, query)
    arrays = {name: to_array(x) for name, x in tensors if name not in refs}
    return Payload(list(write(arrays, "safetensors")) if arrays else [], MEDIA_TYPES["safetensors"], query | refs)


def _is_untyped(value: Any) -> bool:
    """Python's numbers, which are to take the dtype that they meet in the service."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return type(value) in (*NUMBERS, list, tuple, range)


def _file(value: Any) -> tuple[list[Bytes], str]:
    if isinstance(value, str):
        return [json.dumps({"ref": checked_name(value)}).encode()], MEDIA_TYPES["json"]
    if isinstance(value, TypedText):
        head = json.dumps({"shape": value.array.shape, "dtype": value.array.dtype.name})[:-1]
        return [f'{head}, "data": '.encode(), *write(value.array.reshape(-1), "json"), b"}"], MEDIA_TYPES["json"]
    if _is_untyped(value):
        return list(write(with_all_digits(value), "json")), MEDIA_TYPES["json"]
    return list(write(to_array(value), "npy")), MEDIA_TYPES["npy"]


def _form(tensors: Sequence[tuple[str, Any]], query: Mapping[str, str]) -> Payload:
    # httpx's own forms take no views, and would copy every array.
    boundary = os.urandom(16).hex()
    pieces: list[Bytes] = []
    for name, value in tensors:
        content, media_type = _file(value)
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{quote(name)}"; filename="tensor"\r\n'
        pieces += [f"{head}Content-Type: {media_type}\r\n\r\n".encode(), *content, b"\r\n"]
    return Payload([*pieces, f"--{boundary}--\r\n".encode()], f"multipart/form-data; boundary={boundary}", query)
