"""From a request's fields and files to tensors and options."""

import math
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from shunter.serving import (
    AXIS_OR_NONE,
    MAX_RANK,
    ArgumentError,
    Array,
    ContentError,
    CsvOptions,
    Document,
    FormatError,
    Graph,
    JsonValue,
    Op,
    Operand,
    ResidentRef,
    ShunterError,
    TextTensor,
    UnpackBudget,
    named_arrays,
    named_inputs,
    operand_names,
    parse_input_dtype,
    read,
    widened_bytes,
)
from shunter_service.errors import NotFoundError
from shunter_service.http.body import Body
from shunter_service.http.exchange import Exchange
from shunter_service.http.forms import JOINED_LINES, Upload, split_body
from shunter_service.http.options import CallOptions, ReadingOptions, by_name, run_option_names, unknown_field, validate

# A string is the value of a query parameter or form field.
Value: TypeAlias = str | JsonValue | Array | TextTensor
Content: TypeAlias = JsonValue | Array | TextTensor | dict[str, Array]

_READING = tuple(ReadingOptions.model_fields)
_SIZE = "size."  # and the name of one that a pipeline declares
_NUMBER = re.compile(r"-?\d[\d.e-]{0,30}")
_CALL = tuple(CallOptions.model_fields)
NO_OPTIONS = CallOptions()


class Decoder:
    """Reads one request. Its files share one budget of unpacked bytes, and claim the memory that they take."""

    def __init__(self, exchange: Exchange, body: Body) -> None:
        service = exchange.service
        self._exchange, self._user_agent = exchange, exchange.header(b"user-agent")
        data = without_encoding(exchange, body.data, service.max_body)
        fields, self.uploads = split_body(exchange.header(b"content-type"), data)
        self.fields = exchange.query() + fields
        self.notes: list[str] = []
        self.snapshot = service.store.snapshot
        self._memory_limit = service.memory_limit
        self._budget = UnpackBudget(body.limit, exchange.memory.claim)

    def read(self, upload: Upload, csv: CsvOptions | None) -> Content:
        return self.read_document(upload, csv).value

    def read_document(self, upload: Upload, csv: CsvOptions | None) -> Document:
        label = "" if upload.name is None else f"{upload.name:.80}: "
        try:
            document = read(upload.data, max_bytes=self._memory_limit, hint=upload.hint, csv=csv, budget=self._budget)
        except ShunterError as error:
            hint = f"; {JOINED_LINES}" if upload.may_have_lost_lines(self._user_agent) else ""
            raise type(error)(f"{label}{error}{hint}") from None
        self.notes += [label + note for note in document.notes]
        if document.format == "csv" and upload.may_have_lost_lines(self._user_agent):
            self.notes.append(JOINED_LINES)
        return document

    def contents(self, tensor_names: Collection[str]) -> Iterator[tuple[str | None, Content]]:
        """Each file by its name, read with the reading options among the fields."""
        reading = by_name(pair for pair in self.fields if pair[0] in _READING and pair[0] not in tensor_names)
        csv = validate(ReadingOptions, reading).csv() if reading else None
        return ((upload.name, self.read(upload, csv)) for upload in self.uploads)

    def without_gzip(self, data: memoryview) -> memoryview:
        return self._budget.without_gzip(data)

    def to_argument(self, value: Value | Content) -> Operand | ResidentRef:
        argument = self._argument(value)
        if isinstance(argument, TextTensor):
            self._exchange.memory.claim(math.prod(argument.shape) * argument.default_dtype.itemsize)
        elif isinstance(argument, np.ndarray):
            self._exchange.memory.hold(widened_bytes(argument))
        return argument

    def _ref(self, name: object) -> ResidentRef:
        resident = self.snapshot.find(name)
        return ResidentRef(resident.name, resident.dtype)

    def _named_in_a_field(self, name: str) -> ResidentRef:
        try:
            return self._ref(name)
        except (NotFoundError, ArgumentError) as error:
            hint = f'; a number is written {{"data":{name}}}' if _NUMBER.fullmatch(name) else ""
            raise type(error)(f"{error}{hint}") from None

    def _argument(self, value: Value | Content) -> Operand | ResidentRef:
        if isinstance(value, dict):
            if len(value) != 1:
                raise ArgumentError(f"one tensor is wanted, but the file holds {len(value)}")
            return next(iter(value.values()))
        if isinstance(value, str):
            if not value.startswith(("[", "{")):
                return self._named_in_a_field(value)
            value = JsonValue.parse(value.encode())
        if not isinstance(value, JsonValue):
            return value
        if value.kind == "object" and (members := value.fields()).keys() == {"ref"}:
            return self._ref(members["ref"].to_python())
        try:
            return value.to_tensor()
        except ContentError as error:
            hint = '; a resident tensor is written {"ref": NAME}' if value.kind == "string" else ""
            raise ContentError(f"{error}{hint}") from None

    def to_arguments(self, value: Value | Content) -> list[Operand | ResidentRef]:
        """The members of a list of tensors that one field gives."""
        if isinstance(value, dict):
            return list(map(self.to_argument, value.values()))
        # A JSON file has no path, and is one tensor.
        if isinstance(value, JsonValue) and value.path and value.kind == "array":
            return [self.to_argument(item) for item in value.items()]
        if isinstance(value, str) and not value.startswith(("[", "{")):
            return [self.to_argument(name) for name in value.split(",")]
        return [self.to_argument(value)]


def without_encoding(exchange: Exchange, data: memoryview, max_bytes: int) -> memoryview:
    encoding = exchange.header(b"content-encoding").strip().lower()
    if not data or encoding in ("", "identity"):
        return data
    if encoding not in ("gzip", "x-gzip", "deflate"):
        raise FormatError(f"the Content-Encoding {encoding!r:.40} cannot be read; use gzip, deflate or none")
    return UnpackBudget(max_bytes, exchange.memory.claim).unpack(data, "deflate" if encoding == "deflate" else "gzip")


@dataclass(frozen=True, slots=True)
class DecodedCall:
    arguments: dict[str, Any]
    options: CallOptions
    sizes: dict[str, Any] = field(default_factory=dict)  # those of a pipeline that the request sets


def decode_call(decoder: Decoder, op: Op) -> DecodedCall:
    operands, own_options = operand_names(op), [option.name for option in op.options]
    arguments: dict[str, Any] = {}
    pairs = []
    for name, value in _named_values(decoder, op):
        if name in op.operands and op.variadic:
            arguments.setdefault(name, []).extend(decoder.to_arguments(value))
        elif name not in operands and name not in own_options and name not in _CALL:
            raise unknown_field(name, (*operands, *own_options, *_CALL))
        elif (
            name in op.operands
            or (name == "axis" and AXIS_OR_NONE in op.options)
            or not (isinstance(value, JsonValue) and value.kind == "null")
        ):
            pairs.append((name, decoder.to_argument(value) if name in operands else _to_option(name, value)))
    arguments |= by_name(pairs)
    return DecodedCall(arguments, _call_options({name: arguments.pop(name) for name in _CALL if name in arguments}))


def _call_options(values: dict[str, Any]) -> CallOptions:
    if not values:
        return NO_OPTIONS
    options = validate(CallOptions, values)
    parse_input_dtype(options.input_dtype)
    return options


def _named_values(decoder: Decoder, op: Op) -> Iterator[tuple[str, Value | Content]]:
    yield from decoder.fields
    for name, content in decoder.contents(() if op.variadic else operand_names(op)):
        if name is not None:
            yield name, content
        elif isinstance(content, dict):
            yield from named_arrays(op, content)
        elif isinstance(content, JsonValue) and content.kind == "object":
            yield from content.fields().items()
        elif op.operands:
            yield op.operands[0], content
        else:
            raise ArgumentError(f"{op.name}: takes no tensor; send its options as a JSON object")


def decode_run(decoder: Decoder, graph: Graph) -> DecodedCall:
    """An input may have an option's name. It is then given in `inputs` or as a file."""
    option_names = run_option_names(graph.inputs)
    inputs: list[tuple[str, Value | Content]] = []
    options: list[tuple[str, Value | Content]] = []
    sizes: list[tuple[str, Value | Content]] = []
    for name, value in decoder.fields:
        if name in option_names or name in graph.inputs:
            (options if name in option_names else inputs).append((name, value))
        elif name.startswith(_SIZE):
            sizes.append((name.removeprefix(_SIZE), value))
        else:
            raise unknown_field(name, (*graph.inputs, *option_names, *(_SIZE + size for size in graph.sizes)))
    for file_name, content in decoder.contents(graph.inputs.keys() - {"inputs", "ref", *option_names}):
        if file_name is not None:
            inputs.append((file_name, content))
        elif isinstance(content, dict):
            inputs += named_inputs(graph, content)
        elif isinstance(content, JsonValue) and content.kind == "object":
            members = content.fields()
            inputs += members.pop("inputs").fields().items() if "inputs" in members else ()
            if "sizes" in members and (graph.sizes or "sizes" not in graph.inputs):
                sizes += given.fields().items() if (given := members.pop("sizes")).kind != "null" else ()
            for name in (name for name in members if name not in option_names):
                if name in graph.inputs:
                    raise ArgumentError(f'{name!r} is an input, so it goes inside: {{"inputs": {{"{name}": ...}}}}')
                raise unknown_field(name, ("inputs", *option_names))
            options += [(name, value) for name, value in members.items() if value.kind != "null"]
        elif graph.inputs:
            inputs.append((next(iter(graph.inputs)), content))
        else:
            raise ArgumentError("the pipeline takes no inputs")
    return DecodedCall(
        {name: decoder.to_argument(value) for name, value in by_name(inputs).items()},
        _call_options(by_name((name, _to_option(name, value)) for name, value in options)),
        by_name((name, _to_option(name, value)) for name, value in sizes),
    )


def _to_option(name: str, value: Value | Content) -> Any:
    if isinstance(value, str):
        return value
    if isinstance(value, JsonValue):
        return value.to_python()
    if isinstance(value, np.ndarray) and value.ndim <= 1 and value.size <= MAX_RANK:
        return value.tolist()
    raise ArgumentError(f"{name} is an option, and cannot be a tensor")
