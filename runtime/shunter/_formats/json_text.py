"""JSON, read value by value so that a tensor's numbers never become Python objects."""

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeAlias

import numpy as np

from shunter import _text
from shunter._dtypes import DTYPES, FLOAT32, MAX_RANK, Array, DType, Shape, parse_dtype
from shunter._errors import ContentError, FormatError, LimitError, suggest
from shunter._formats.arrays import PIECE_BYTES, Bytes, check_size, checked_shape, element_runs
from shunter._formats.json_runs import LongList, find_long_lists
from shunter._formats.text_tensor import TextTensor
from shunter._formats.threads import map_in_threads

JsonKind: TypeAlias = Literal["object", "array", "string", "boolean", "null", "number"]

# These two bound how long one call holds the GIL.
_MAX_MEMBERS = 1 << 14
_MAX_PYTHON_BYTES = 1 << 17

_MAX_EMPTY_LISTS = 1 << 24
_RUN_ELEMENTS = 1 << 15  # that one thread prints at a time
_SPACE = b" \t\r\n"
_PLAIN_NAME = re.compile(rb'"(\w*)"')
_TENSOR_FIELDS = ("shape", "dtype", "data")
_KINDS: dict[int, JsonKind] = {
    ord("{"): "object",
    ord("["): "array",
    ord('"'): "string",
    ord("t"): "boolean",
    ord("f"): "boolean",
    ord("n"): "null",
}
_PROBLEMS = {
    "ragged": "the lists are ragged: {place} is {found}",
    "element": "{place} is {found}, not a number",
    "mixed": "{place} is {found}, but a tensor cannot mix booleans and numbers",
    "rank": f"{{place}} has more than {MAX_RANK} axes",
}


def skip_space(text: memoryview) -> memoryview:
    while text and text[0] in _SPACE:
        piece = bytes(text[: PIECE_BYTES // 16])
        text = text[len(piece) - len(piece.lstrip(_SPACE)) :]
    return text


@dataclass(slots=True)
class JsonValue:
    """A value in a document whose syntax has been checked. `path` names it in messages: `inputs.q`."""

    _source: memoryview
    path: str = ""
    _offset: int = 0  # of the source in the document
    _long_lists: tuple[LongList, ...] = ()  # those in the source
    _known_members: list[list[int]] | None = None

    @classmethod
    def parse(cls, utf8: Bytes) -> "JsonValue":
        """The document's outermost value."""
        text = memoryview(utf8)
        long_lists = find_long_lists(text)
        source = skip_space(text)
        # Checking finds an object's members anyway, if their offsets need no shifting.
        keep_members = bytes(text[:1]) == b"{"
        try:
            checked = [(each.begin, each.end) for each in long_lists]
            members = _text.json_members(text, _MAX_MEMBERS + 1 if keep_members else 0, *checked)
        except _text.Fault as fault:
            expected, (line, column), rest = fault.args
            found = repr(rest[:20]) if rest else "the end of the text"
            raise FormatError(
                f"invalid JSON at line {line}, column {column}: expected {expected}, found {found}"
            ) from None
        return cls(source, "", len(text) - len(source), long_lists, members if keep_members else None)

    @property
    def text(self) -> memoryview:
        return self._source

    @property
    def kind(self) -> JsonKind:
        return _KINDS.get(self._source[0], "number")

    def fields(self) -> dict[str, "JsonValue"]:
        """An object's values by name."""
        fields = {}
        for name_begin, name_end, begin, end in self._members("object"):
            if name_end - name_begin < 80 and (plain := _PLAIN_NAME.fullmatch(self._source, name_begin, name_end)):
                name = plain[1].decode()
            else:
                name = JsonValue(self._source[name_begin:name_end], f"a name in {self._place()}").to_python()
            if name in fields:
                raise self._repeated(name)
            fields[name] = self._member(begin, end, f"{self.path}.{name:.80}" if self.path else name[:80])
        return fields

    def items(self) -> list["JsonValue"]:
        """An array's values. Not for the numbers of a tensor: there may be 16,384 at most."""
        members = enumerate(self._members("array"))
        return [self._member(begin, end, f"{self.path}[{index}]") for index, (_, _, begin, end) in members]

    def to_python(self, max_bytes: int = _MAX_PYTHON_BYTES) -> Any:
        """A small value, such as an option, as the json module gives it."""
        check_size(self._place(), len(self._source), max_bytes)
        try:
            text = str(self._source, "utf-8")
            if "\\" not in text and self.kind == "string":
                return text.rstrip()[1:-1]
            hook = self._without_duplicates if "{" in text else None
            value = json.loads(text, object_pairs_hook=hook)
            if "\\u" in text:
                json.dumps(value, ensure_ascii=False).encode()  # Half a surrogate pair fails here, not later.
        except FormatError:
            raise
        except ValueError as error:
            raise FormatError(f"{self._place()} cannot be read: {error}") from None
        return value

    def to_tensor(self) -> TextTensor:
        """Nested lists, a bare number, or {"shape", "dtype", "data"}, of which only "data" is required."""
        if self.kind != "object":
            return self.lists_to_tensor(None, None)
        fields = self.fields()
        for name in fields:
            if name not in _TENSOR_FIELDS:
                hint = suggest(name, _TENSOR_FIELDS)
                raise ContentError(f"{self._place()} is not a tensor: {name!r:.80} is an unknown field; {hint}")
        if "data" not in fields:
            raise ContentError(f'{self._place()} is not a tensor: it has no "data" field')
        dtype = parse_dtype(str(fields["dtype"].to_python())) if "dtype" in fields else None
        sizes = fields["shape"].to_python() if "shape" in fields else None
        if isinstance(sizes, list):  # Some languages write every number with a point.
            sizes = [int(size) if isinstance(size, float) and size.is_integer() else size for size in sizes]
        try:
            shape = None if sizes is None else checked_shape(self._place(), sizes)
        except FormatError as error:
            raise ContentError(str(error)) from None
        return fields["data"].lists_to_tensor(shape, dtype)

    def lists_to_tensor(self, shape: Shape | None, dtype: DType | None) -> TextTensor:
        """Flat or nested numbers, whose shape and dtype may be stated elsewhere."""
        if self._long_lists and (whole := self._long_lists[0]).begin == self._offset:
            sizes, kinds, fill = list(whole.shape), whole.kinds, whole.fill
        else:
            try:
                sizes, kinds = _text.json_measure(self._source, MAX_RANK)
            except _text.Fault as fault:
                problem, indices, found = fault.args
                raise ContentError(_PROBLEMS[problem].format(place=self._place(indices), found=found)) from None
            fill = partial(_text.json_fill, self._source)
        if shape is None:
            shape = tuple(sizes)
        elif math.prod(shape) != math.prod(sizes) or (len(sizes) > 1 and shape != tuple(sizes)):
            raise ContentError(f"{self._place()} has the shape {sizes}, which does not fill {list(shape)}")

        def name_place(place: list[int]) -> str:
            return self._place(map(int, np.unravel_index(place[0], sizes)))

        read_number = self.to_python if not sizes and self.kind == "number" else None
        return TextTensor(shape, dtype, FLOAT32, kinds, fill, name_place, read_number)

    def _place(self, indices: Iterable[int] = ()) -> str:
        return self.path + "".join(f"[{index}]" for index in indices) or "the JSON document"

    def _members(self, kind: JsonKind) -> list[list[int]]:
        if self.kind != kind:
            raise ContentError(f"{self._place()} must be an {kind}, not a JSON {self.kind}")
        members = self._known_members
        if members is None:
            offset = self._offset
            checked = [(each.begin - offset, each.end - offset) for each in self._long_lists if each.begin > offset]
            members = _text.json_members(self._source, _MAX_MEMBERS + 1, *checked)
        if len(members) > _MAX_MEMBERS:
            raise LimitError(f"{self._place()} has more than {_MAX_MEMBERS:,} members")
        return members

    def _member(self, begin: int, end: int, path: str) -> "JsonValue":
        offset, within = self._offset, self._long_lists
        if within:
            within = tuple(each for each in within if begin <= each.begin - offset and each.end - offset <= end)
        return JsonValue(self._source[begin:end], path, offset + begin, within)

    def _without_duplicates(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        fields = {}
        for name, value in pairs:
            if name in fields:
                raise self._repeated(name)
            fields[name] = value
        return fields

    def _repeated(self, name: str) -> FormatError:
        return FormatError(f"{self._place()} has the field {name!r:.80} twice")


def write_json(array: Array) -> Iterator[bytes]:
    if array.size:
        return _print_lists(array)
    outer_shape = array.shape[: array.shape.index(0)]
    if math.prod(outer_shape) > _MAX_EMPTY_LISTS:
        raise LimitError(f"a tensor of shape {array.shape} is too many empty lists for JSON; use npy")
    # The innermost lists are printed as if they were elements.
    return (piece.replace(b"true", b"[]") for piece in _print_lists(np.broadcast_to(True, outer_shape)))


def _print_lists(array: Array) -> Iterator[bytes]:
    dtype, shape = DTYPES.index(array.dtype), array.shape
    if array.size <= _RUN_ELEMENTS:
        return iter([_text.print_json(array.ravel(), dtype, 0, shape)])
    return map_in_threads(lambda run: _text.print_json(run[1], dtype, run[0], shape), _numbered_runs(array))


def _numbered_runs(array: Array) -> Iterator[tuple[int, Array]]:
    """Each with the index of its first element."""
    first = 0
    for run in element_runs(array, _RUN_ELEMENTS):
        yield first, run
        first += run.size
