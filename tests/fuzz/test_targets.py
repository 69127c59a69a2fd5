"""The fuzzer's targets, on their seeds and on inputs that random changes are slow to reach."""

from contextlib import suppress

import pytest

from shunter import ShunterError
from tests.fuzz.targets import TARGETS
from tests.models.making import model_of


def npy_with(header):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header


def safetensors_with(header):
    return len(header).to_bytes(8, "little") + header


DIGITS, DEEP = b"9" * 5000, b"[" * 5000 + b"]" * 5000
HARD = {
    "json": [
        DEEP,
        DIGITS,
        b'{"shape": %s, "data": []}' % DEEP,
        b'{"shape": [%s], "data": []}' % DIGITS,
        b'{"\xff": 1}',
    ],
    "csv": [b"\0,%s\na,1\nb,2" % DIGITS, b"\0a,%s\nb,1\nc,2" % DIGITS, "\0a,²\nb,٣".encode(), b'\0"' + b"\xff" * 99],
    "npy": [
        npy_with(b"{'descr': %s, 'fortran_order': False, 'shape': %s}" % pair)
        for pair in [(b"'<f4'", b"(True,)"), (b"('<f4', 2)", b"(0,)"), (b"'<f16'", b"()"), (b"[]", b"()"), (b"1", DEEP)]
    ],
    "safetensors": [
        safetensors_with(b'{"__metadata__": %s}' % DEEP),
        safetensors_with(b'{"a": {"dtype": "BF16", "shape": [0, %d], "data_offsets": [false, 0]}}' % 2**59),
    ],
    "pipeline": [
        b'{"version": 1, "steps": [{"op": %s, "out": "y"}], "outputs": ["y"]}' % step
        for step in [
            b'"full", "shape": [], "value": 1%s' % (b"0" * 400),
            b'"arange", "stop": 1e300',
            b'"abs", "x": 1%s' % (b"0" * 400),
            b'"add", "a": [1], "b": 1%s' % (b"0" * 400),
            b'"rms_norm", "x": [1], "eps": 1%s' % (b"0" * 400),
            b'"astype", "x": 1, "dtype": {"names": ["a"], "formats": ["f4"], "itemsize": 1%s}' % (b"0" * 40),
            b'"astype", "x": 1, "dtype": "(%s,)f4"' % (b"9" * 40),
        ]
    ],
    "sizes": [
        text + b" " * spaces
        for text in (b"m + broadcast(n + 1, k - 2) >= 0", b"broadcast(n + 1, k - 9)")
        for spaces in range(4)
    ],
    "onnx": [model_of('() => (float[1] y) { y = RandomUniform<shape = [1], seed = "a">() }').SerializeToString()],
    "inference": [b'{"inputs": [], "id": %s}' % DIGITS, b'{"inputs": [], "id": "\\ud800"}', b"\n", DEEP],
}


@pytest.mark.parametrize("name", TARGETS)
def test_the_seeds_are_read(name):
    parse, seeds = TARGETS[name]
    for seed in seeds():
        parse(seed)


def test_the_pipelines_that_run_others_are_stored_and_answer():
    parse, seeds = TARGETS["composed"]
    assert {status for seed in seeds() for status in parse(seed)} == {200}


@pytest.mark.parametrize(("name", "number"), [(name, n) for name in HARD for n in range(len(HARD[name]))])
def test_a_hard_input_is_read_or_refused_with_our_own_error(name, number):
    with suppress(ShunterError):
        TARGETS[name][0](HARD[name][number])
