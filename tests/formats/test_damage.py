"""Whatever the bytes, reading gives arrays that kernels can use or a ShunterError."""

import gzip
import io
import random

import numpy as np
import pytest

from shunter._dtypes import DTYPES
from shunter._errors import ShunterError
from shunter._formats import CsvOptions, JsonValue, TextTensor, read, write

LIMIT = 1 << 20
MATRIX = np.arange(6, dtype=np.float32).reshape(2, 3)
PUNCTUATION = b'[]{}(),:;"\\ \t\r\n#.-e019'


def compressed_npz():
    file = io.BytesIO()
    np.savez_compressed(file, x=MATRIX)
    return file.getvalue()


SAMPLES = {
    "npy": b"".join(write(MATRIX, "npy")),
    "npz": b"".join(write({"x": MATRIX, "y": MATRIX}, "npz")),
    "compressed npz": compressed_npz(),
    "safetensors": b"".join(write({"x": MATRIX, "y": MATRIX}, "safetensors", metadata={"a": "b"})),
    "gzip": gzip.compress(b"1,2\n3,4\n", mtime=0),
    "lists": b'[[1, 2.5e3], ["NaN", -4]]',
    "object": b'{"shape": [2, 1], "dtype": "int8", "data": [1, 2]}',
    "csv": b'Title\n"",a,b\n"1",1.5,2\n"2",3,4\n',
    "semicolons": b"sep=;\n;0;1\n0;1,5;2\n1;3;4\n",
    "utf-16": "a\tb\n1\t2\n".encode("utf-16"),
}


def damaged(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at = chance.randrange(len(data) + 1)
        byte = chance.choice(PUNCTUATION) if chance.random() < 0.7 else chance.randrange(256)
        data[at : at + chance.choice([0, 1, 1, 1, 1, 5, 500])] = [byte]
    return data


def arrays_in(data, options):
    value = read(data, max_bytes=LIMIT, csv=options).value
    if isinstance(value, JsonValue):
        value = value.to_tensor()
    if isinstance(value, TextTensor):
        value = value.to_array(max_bytes=LIMIT)
    return value.values() if isinstance(value, dict) else [value]


@pytest.mark.filterwarnings("ignore")  # NumPy warns of some odd npy headers.
@pytest.mark.parametrize("sample", SAMPLES)
def test_damaged_files_are_read_or_refused(sample):
    chance = random.Random(0)
    refused = 0
    for _ in range(1000):
        options = CsvOptions(chance.choice([None, None, True, False]), None, chance.choice([None, None, ","]))
        try:
            arrays = arrays_in(damaged(SAMPLES[sample], chance), options)
        except ShunterError:
            refused += 1
        else:
            assert all(array.dtype in DTYPES and array.flags.aligned for array in arrays)
    assert refused
