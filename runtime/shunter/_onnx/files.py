"""A model's file: its structure as the onnx package parses it, and its tensors as views of the bytes."""

import math
import mmap
import os
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

import numpy as np
from google.protobuf.message import DecodeError
from onnx import ModelProto, TensorProto, helper, numpy_helper

from shunter._dtypes import MAX_RANK, Array, Shape
from shunter._errors import ContentError, FormatError, LimitError
from shunter._formats.arrays import Bytes
from shunter._onnx import GIT_LFS_START
from shunter._onnx.dtypes import FOUR_BITS, dtype_of

MOST_NODES = 50_000
_MOST_FIELDS = 8 * MOST_NODES
# Field numbers: of a model, of a graph, and of a tensor.
_GRAPH, _NODE, _INITIALIZER, _RAW_DATA = 7, 1, 5, 9
_SMALLEST_LEFT_IN_PLACE = 1024
_DAMAGED = "it is not a whole ONNX model: the file is cut short, damaged, or of another kind"


class ModelFile:
    """Protobuf would copy every weight, twice. So large initializers are parsed without their data."""

    def __init__(self, source: str | os.PathLike[str] | Bytes, beside: Mapping[str, Bytes], max_bytes: int) -> None:
        self._path = Path(source) if isinstance(source, str | os.PathLike) else None
        self._maps: list[mmap.mmap] = []
        self._external = {name: memoryview(data) for name, data in beside.items()}
        self._left_in_place: dict[int, memoryview] = {}
        self.max_bytes, self.claimed_bytes = max_bytes, 0
        data = self._mapped(self._path) if self._path else memoryview(source).cast("B")  # type: ignore[arg-type]
        if bytes(data[:16]) == GIT_LFS_START:
            raise FormatError("it is a Git LFS pointer, and not the model; fetch that with git lfs pull")
        try:
            self.model = self._parsed(data)
        except (DecodeError, IndexError):
            raise FormatError(_DAMAGED) from None
        if not self.model.HasField("graph") or not self.model.opset_import:
            raise FormatError(_DAMAGED)

    def release(self) -> None:
        """Gives back the pages that have been read. They are read again if need be."""
        for each in self._maps:
            each.madvise(mmap.MADV_DONTNEED)

    def initializer(self, position: int) -> Array:
        """Of the main graph."""
        tensor, data = self.model.graph.initializer[position], self._left_in_place.get(position)
        if tensor.data_type not in FOUR_BITS:
            return self.array(tensor, data)
        shape, pairs = self._shape_of(tensor), TensorProto()
        pairs.CopyFrom(tensor)
        pairs.data_type, pairs.dims[:] = TensorProto.UINT8, [min((math.prod(shape) + 1) // 2, 2**62)]
        packed = self.array(pairs, data)
        self._claim(packed.size)
        # Each goes to the top of a byte, from where a shift brings its sign down too.
        terms = np.stack([packed << 4, packed], -1).view(FOUR_BITS[tensor.data_type]) >> 4
        return terms.reshape(-1)[: math.prod(shape)].reshape(shape)

    def _shape_of(self, tensor: TensorProto) -> Shape:
        if len(shape := tuple(tensor.dims)) > MAX_RANK or min(shape, default=0) < 0:
            raise ContentError(f"the tensor {tensor.name!r:.80} has the shape {list(shape)!s:.80}")
        return shape

    def _claim(self, size: int) -> None:
        self.claimed_bytes += size
        if self.claimed_bytes > self.max_bytes:
            raise LimitError(f"the model's weights need more than the {self.max_bytes} bytes that memory_limit allows")

    def array(self, tensor: TensorProto, data: Bytes | None = None) -> Array:
        dtype, shape = dtype_of(tensor.data_type), self._shape_of(tensor)
        stored, count = helper.tensor_dtype_to_np_dtype(tensor.data_type), math.prod(shape)
        if tensor.data_location == TensorProto.EXTERNAL:
            data = self._external_data(tensor, count * stored.itemsize)
        elif data is None and tensor.HasField("raw_data"):
            data = tensor.raw_data
        listed = getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)) if data is None else ()
        if (held := len(listed) if data is None else len(data) / stored.itemsize) != count:
            raise ContentError(
                f"the tensor {tensor.name!r:.80} claims {count:,} elements, but has the data of {held:,g}"
            )
        self._claim(count * dtype.itemsize)
        try:
            array = numpy_helper.to_array(tensor) if data is None else np.frombuffer(data, stored).reshape(shape)
        except (ValueError, OverflowError) as error:
            raise ContentError(f"the tensor {tensor.name!r:.80} cannot be read: {error}") from None
        return array.astype(dtype, copy=False)

    def _parsed(self, data: memoryview) -> ModelProto:
        model, structure, nodes = ModelProto(), list[memoryview](), 0
        for number, whole, graph in _fields(data):
            if number != _GRAPH:
                model.MergeFromString(whole)
                continue
            for number, whole, content in _fields(graph):
                nodes += number == _NODE
                if nodes > MOST_NODES:
                    raise too_many_nodes()
                if number == _INITIALIZER:
                    self._add_initializer(model, content)
                else:
                    structure.append(whole)
            model.graph.MergeFromString(b"".join(structure))
            structure.clear()
        return model

    def _add_initializer(self, model: ModelProto, data: memoryview) -> None:
        tensor = model.graph.initializer.add()
        if len(data) < _SMALLEST_LEFT_IN_PLACE:
            tensor.MergeFromString(data)
            return
        for number, whole, content in _fields(data):
            if number == _RAW_DATA:
                self._left_in_place[len(model.graph.initializer) - 1] = content
            else:
                tensor.MergeFromString(whole)

    def _mapped(self, path: Path) -> memoryview:
        try:
            if path.exists() and not path.is_file():
                raise FormatError(f"{path.name!r} is not a regular file")
            with path.open("rb") as file:
                if not os.fstat(file.fileno()).st_size:
                    return memoryview(b"")
                self._maps.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
        except OSError as error:
            raise FormatError(f"cannot read {path.name!r}: {error.strerror}") from None
        return memoryview(self._maps[-1])

    def _external_data(self, tensor: TensorProto, size: int) -> memoryview:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, what = entries.get("location", ""), f"the tensor {tensor.name!r:.80}"
        if location not in self._external:
            self._external[location] = self._external_file(location, f"{what} has its data in {location!r:.200}")
        numbers = entries.get("offset", "0"), entries.get("length", str(size))
        if not all(each.isascii() and each.isdigit() and len(each) < 20 for each in numbers):
            raise ContentError(f"{what} has the offset and length {numbers!r:.80}, which must be whole numbers")
        start, length = map(int, numbers)
        return self._external[location][start : start + length]

    def _external_file(self, location: str, where: str) -> memoryview:
        relative = PurePosixPath(location.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or not relative.name or not location.isprintable():
            raise ContentError(f"{where}, which is outside the model's folder")
        if not self._path:
            if sent := self._external.get(str(relative)) or self._external.get(relative.name):
                return sent
            raise ContentError(
                f"{where}, which did not come with the model; send both files, or give load_pipeline its path"
            )
        # Hugging Face's cache links each of a model's files into one other folder.
        folders = {self._path.absolute().parent.resolve(), self._path.resolve().parent}
        path = Path(os.path.realpath(self._path.parent / relative))
        if not any(map(path.is_relative_to, folders)):
            raise ContentError(f"{where}, which is a link to outside the model's folder")
        if not os.path.lexists(path):
            raise ContentError(f"{where}, which is missing from the model's folder")
        return self._mapped(path)


def too_many_nodes() -> LimitError:
    return LimitError(f"a model has at most {MOST_NODES:,} nodes, with its functions written out")


def _fields(data: memoryview) -> Iterator[tuple[int, memoryview, memoryview]]:
    """A protobuf message's fields: the number of each, all its bytes, and its content."""
    end = 0
    for _ in range(_MOST_FIELDS):
        if (start := end) == len(data):
            return
        tag, first = _varint(data, start)
        if tag & 7 == 2:
            length, first = _varint(data, first)
        elif tag & 7 in (0, 1, 5):
            length = _varint(data, first)[1] - first if tag & 7 == 0 else 8 if tag & 7 == 1 else 4
        else:
            raise DecodeError
        if (end := first + length) > len(data):
            raise DecodeError
        yield tag >> 3, data[start:end], data[first:end]
    raise LimitError(f"a model's graph, or one of its tensors, has at most {_MOST_FIELDS:,} fields")


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = shift = 0
    while (byte := data[at]) > 127:
        value, shift, at = value | (byte & 127) << shift, shift + 7, at + 1
        if shift > 63:
            raise DecodeError
    return value | byte << shift, at + 1
