"""Each parser as a function of bytes, which may raise nothing but a ShunterError; and good inputs to start from."""

import io
import json
import tempfile
from contextlib import suppress
from functools import cache
from itertools import count, product
from unittest.mock import patch

import numpy as np
from python_multipart import MultipartParser

import shunter
from shunter._dtypes import DTYPES
from shunter._formats import CsvOptions, JsonValue, StreamedMatrix, npz, read, write
from shunter._ops import OPS
from shunter.serving.op_samples import sample_arguments
from shunter_service.http import forms
from shunter_service.http.v2.request import read_request
from tests.fuzz.models import models, parse_model
from tests.fuzz.quick_paths import parse_in_runs, parse_repeated, requests
from tests.fuzz.served import small_runtime
from tests.fuzz.sizes import EXPRESSIONS, parse_expression, parse_requests, requests_to_pipelines

LIMIT = 1 << 20
_MATRIX = np.arange(6.0).reshape(2, 3)
_CSV_OPTIONS = [
    CsvOptions(*each) for each in product((None, True, False), (None, ",", " "), (None, ".", ","), (None, 0, 1, 2))
]


def parse_json(data):
    value = JsonValue.parse(data)
    for member in [value, *(value.fields().values() if value.kind == "object" else ())]:
        for dtype in DTYPES:
            with suppress(shunter.ShunterError):
                array = member.to_tensor().to_array(dtype, max_bytes=LIMIT)
                if member.kind == "array" and dtype == np.float64:
                    expected = np.array(json.loads(bytes(member.text), parse_int=float), object).astype(float)
                    assert np.array_equal(array, expected, equal_nan=True)
    value.to_python()


def parse_csv(data):
    """The first byte picks the reading options."""
    value = read(data[1:], max_bytes=LIMIT, hint="text/csv", csv=_CSV_OPTIONS[sum(data[:1]) % len(_CSV_OPTIONS)]).value
    for dtype in DTYPES if hasattr(value, "to_array") else ():
        with suppress(shunter.ShunterError):
            assert value.to_array(dtype, max_bytes=LIMIT).ndim == 2


def parse_binary(data):
    value = read(bytearray(data), max_bytes=LIMIT).value
    for array in value.values() if isinstance(value, dict) else [value] if isinstance(value, np.ndarray) else ():
        assert array.dtype in DTYPES
        assert array.flags.aligned
        assert np.load(io.BytesIO(b"".join(write(array, "npy")))).tobytes() == array.tobytes()


def parse_npz(data):
    """Arrays that are moved within the file must be those that are read from a file that is left alone."""
    parse_binary(data)
    with patch.object(npz, "_MOVED_FROM_BYTES", 0):
        moved = read(bytearray(data), max_bytes=LIMIT).value
    for name, array in moved.items() if data.startswith(b"PK") else ():
        assert array.tobytes() == read(data, max_bytes=LIMIT).value[name].tobytes()


def parse_streamed(data):
    """A matrix that is read in blocks must be the one that is read whole."""
    if (matrix := StreamedMatrix.announced_by(data, None)) and np.prod(matrix.shape) < 10_000:
        blocks = list(matrix.blocks(io.BytesIO(data).read, 1, tempfile.TemporaryFile, LIMIT))
        whole = read(data, max_bytes=LIMIT).value
        (whole,) = whole.values() if isinstance(whole, dict) else [whole]
        assert np.concatenate(blocks).tobytes() == whole.astype(matrix.dtype).tobytes()


def parse_form(data):
    """The parts, which are moved within the body, must be those that the parser finds in a body that is left alone."""
    with patch.object(forms, "_PIECE_BYTES", 1 + len(data) % 50):
        fields, uploads = forms.split_body("multipart/form-data; boundary=B", memoryview(bytearray(data)))
    parts = []
    callbacks = {"on_part_begin": lambda: parts.append(bytearray())}
    callbacks["on_part_data"] = lambda piece, start, end: parts[-1].extend(piece[start:end])
    MultipartParser(b"B", callbacks).write(data)
    for upload in uploads:
        parts.remove(upload.data)
    assert sorted(value for _, value in fields) == sorted(part.decode(errors="replace") for part in parts)


def parse_pipeline(data):
    """What loads must also be written, load again, and run or be refused."""
    tensors = {"w": np.ones((2, 2), np.float32)}
    pipeline = small_runtime().load_pipeline(data, tensors)
    if any(step.backend for step in pipeline._latest().plans.graph.steps):
        return  # which would open drivers
    inputs = {}
    for name, declared in pipeline._latest().plans.graph.inputs.items():
        inputs[name] = np.ones([min(n, 3) if isinstance(n, int) else 2 for n in declared.shape[:6]], declared.dtype)
    pipeline(**inputs)
    small_runtime().load_pipeline(pipeline.to_json(), tensors)


@cache
def _model():
    inputs = {"x": {"dtype": "float64", "shape": [-1, 2]}, "n": {"dtype": "int64", "shape": [-1]}}
    return small_runtime().compile(lambda x, n: (x + 1, n + 1), inputs, ["y", "m"])._latest().plans.graph


def parse_inference(data):
    """A line end stands for Inference-Header-Content-Length."""
    head, newline, tail = data.partition(b"\n")
    request = read_request(memoryview(bytearray(head + tail)), str(len(head)) if newline else None, _model(), int)
    assert all(array.dtype in DTYPES and array.flags.aligned for array in request.inputs.values())


def _files(format):
    arrays = [_MATRIX, _MATRIX > 2, _MATRIX.T.astype(">u2"), np.float16(1), np.zeros((0, 2), np.int8)]
    if format == "safetensors":
        return [b"".join(write({"a": x, "b": x}, format, metadata={"k": "v"})) for x in arrays]
    files = []
    for save in [np.save] if format == "npy" else [np.savez, np.savez_compressed]:
        for array in arrays:
            save(file := io.BytesIO(), array)
            files.append(file.getvalue())
    return files


def _pipelines():
    for op in OPS.values():
        starts = count(1)
        arguments = sample_arguments(op, 2, lambda starts=starts: np.eye(2) + next(starts))
        matrices = [name for name in op.operands[:1] if np.array_equal(arguments[name], np.eye(2) + 1)]
        first = {name: "x" for name in matrices if arguments[name].dtype == np.float64}
        steps = [{"op": "matmul", "a": "q", "b": {"ref": "w"}, "out": "x"}]
        defaults = {name: value for name, value in op.parameters().items() if name not in arguments}
        steps += [{"op": op.name, **defaults, **arguments, **first, "out": op.results}]
        graph = {
            "version": 2,
            "inputs": {"q": {"dtype": "float32", "shape": ["n", 2]}},
            "sizes": {"k": 2},
            "steps": steps,
        }
        yield json.dumps(graph | {"outputs": op.results}, default=np.ndarray.tolist).encode()


def _inferences():
    n = {"name": "n", "shape": [2], "datatype": "UINT8", "data": [1, 2]}
    rest = {"id": "a", "parameters": {"binary_data_output": True}, "outputs": [{"name": "y", "parameters": {}}]}
    for datatype, size in (("FP64", 16), ("BF16", 4), ("BOOL", 2), ("UINT64", 16)):
        x = {"name": "x", "shape": [1, 2], "datatype": datatype, "parameters": {"binary_data_size": size}}
        yield json.dumps({"inputs": [x, n], **rest}).encode() + b"\n" + bytes(size)
    yield json.dumps({"inputs": [n]}).encode()


_JSON = [
    b'[[1, -2.5e3], ["NaN", Infinity]]',
    b'{"a": {"shape": [2], "dtype": "int8", "data": [1, 2]}, "\\u00e9": true}',
]
_CSV = ["1,2\n3,4\n", 'sep=;\r\nTitle\r\n;a;b\r\n0;"1000,5";2\r\n1;3;-inf\r\n', "# c\n 1e3  2\n 3 4", "a,x\nb,1\nc,2"]
_CSV += ['3 2\n"we 1 2 \n. . . 3 4 \n# 5 6 \n']

_FORM = (
    b'--B\r\nContent-Disposition: form-data; name="a"; filename="a.csv"\r\nContent-Type: text/csv\r\n\r\n1,2\r\n--\r\n'
    b"--B\r\nContent-Disposition: form-data; name*=utf-8''k\r\n\r\n5\r\n--B--\r\n"
)

TARGETS = {
    "json": (parse_json, lambda: _JSON),
    "csv": (parse_csv, lambda: [b"\0" + text.encode(coding) for text in _CSV for coding in ("utf-8", "utf-16")]),
    "npy": (parse_binary, lambda: _files("npy")),
    "npz": (parse_npz, lambda: _files("npz")),
    "safetensors": (parse_binary, lambda: _files("safetensors")),
    "streamed": (
        parse_streamed,
        lambda: [*_files("npy"), *_files("npz"), b"".join(write({"a": _MATRIX}, "safetensors"))],
    ),
    "multipart": (parse_form, lambda: [_FORM]),
    "pipeline": (parse_pipeline, _pipelines),
    "onnx": (parse_model, models),
    "sizes": (parse_expression, lambda: map(str.encode, EXPRESSIONS)),
    "composed": (parse_requests, requests_to_pipelines),
    "inference": (parse_inference, _inferences),
    "repeats": (parse_repeated, lambda: requests(2)),
    "large_json": (parse_in_runs, lambda: requests(5)),
}
