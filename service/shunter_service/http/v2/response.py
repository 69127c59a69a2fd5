"""An inference response: a JSON object, and then the bytes of those outputs that were wanted in binary."""

import json
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from shunter.serving import MEDIA_TYPES, Array, Bytes, element_bytes, write
from shunter_service.http.answers import Answer
from shunter_service.http.v2.datatypes import NAMES
from shunter_service.http.v2.request import LENGTH_HEADER

BINARY_MEDIA_TYPE = "application/octet-stream"
_WINDOW_BITS = {"gzip": 31, "deflate": 15}  # how zlib is told the wrapping


def inference_answer(
    fields: Mapping[str, Any], arrays: Mapping[str, Array], wanted: Mapping[str, bool], encoding: str | None
) -> Answer:
    head = list(_json_pieces(fields, arrays, wanted))
    pieces = head + [piece for name, binary in wanted.items() if binary for piece in element_bytes(arrays[name])]
    has_binary = any(wanted.values())
    media_type = BINARY_MEDIA_TYPE if has_binary else MEDIA_TYPES["json"]
    answer = Answer(_packed(pieces, encoding) if encoding else pieces, media_type)
    if has_binary:
        answer.add_header(LENGTH_HEADER, str(sum(map(len, head))))
    if encoding:
        answer.add_header("content-encoding", encoding)
    return answer


def _json_pieces(fields: Mapping[str, Any], arrays: Mapping[str, Array], wanted: Mapping[str, bool]) -> Iterator[Bytes]:
    yield f'{json.dumps(fields)[:-1]}, "outputs": ['.encode()
    for position, (name, binary) in enumerate(wanted.items()):
        array = arrays[name]
        described = json.dumps({"name": name, "datatype": NAMES[array.dtype], "shape": array.shape})[:-1]
        yield f"{', ' if position else ''}{described}, ".encode()
        if binary:
            yield f'"parameters": {{"binary_data_size": {array.nbytes}}}}}'.encode()
        else:
            yield from (b'"data": ', *write(array.reshape(-1), "json"), b"}")
    yield b"]}"


def _packed(pieces: Iterable[Bytes], encoding: str) -> Iterator[Bytes]:
    # Higher levels take several times as long, and gain little on numbers.
    stream = zlib.compressobj(zlib.Z_BEST_SPEED, wbits=_WINDOW_BITS[encoding])
    yield from filter(None, map(stream.compress, pieces))
    yield stream.flush()
