"""Ops whose operands are not all alike: what text becomes as indices, values, a seed, bounds or bits."""

import numpy as np
import pytest

import shunter as s
from shunter._ops import OPS
from shunter.serving.calls import prepare
from tests.service.test_dtypes import result, same, typed

X = [[3, 1, 2], [9, 7, 8]]
FLOATS, BYTES, HUGE = np.float32(X), np.uint8(X), np.array([2**64 - 1, 6], np.uint64)


def splitmix(seed, count):
    def mixed(z):
        z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
        return z ^ z >> 31

    step = 0x9E3779B97F4A7C15
    state = mixed((seed + step) % 2**64)
    return np.array([mixed((state + n * step) % 2**64) for n in range(1, count + 1)], np.uint64)


CALLS = [
    ("bitwise_xor", {"a": [5, 2**40], "b": [3, 1]}, np.int64([6, 2**40 + 1])),
    ("bitwise_left_shift", {"a": [1, 3], "b": 40}, np.int64([1, 3]) << 40),
    ("bitwise_invert", {"x": [0, 5]}, np.int64([-1, -6])),
    ("bitwise_or", {"a": [True, False], "b": [False, False]}, np.array([True, False])),
    ("bitwise_and", {"a": typed(BYTES), "b": [1, 1, 2]}, BYTES & [1, 1, 2]),
    ("bitwise_and", {"a": typed(HUGE), "b": [5, 3]}, np.uint64([5, 2])),
    ("take_along_axis", {"x": X, "indices": [[2], [0]], "input_dtype": "uint8"}, np.uint8([[2], [9]])),
    ("scatter", {"x": [0, 0], "indices": [1, 1], "values": [0.5, 2], "combine": "add"}, np.float32([0, 2.5])),
    ("scatter", {"x": typed(BYTES[0]), "indices": [1], "values": [255]}, np.uint8([3, 255, 2])),
    ("scatter", {"x": typed(HUGE), "indices": [1], "values": 2**63 + 1}, np.uint64([2**64 - 1, 2**63 + 1])),
    ("random_bits", {"seed": 2**53 + 1, "shape": 3, "input_dtype": "float32"}, splitmix(2**53 + 1, 3)),
    ("random_bits", {"seed": 2**64 - 1, "shape": [2]}, splitmix(2**64 - 1, 2)),
    ("clip", {"x": typed(BYTES), "max": 7}, BYTES.clip(max=7)),
    ("clip", {"x": X, "min": 2.5}, FLOATS.clip(2.5)),
    ("pad", {"x": X, "pad_width": [[1, 0], [0, 2]]}, np.pad(FLOATS, [[1, 0], [0, 2]])),
    ("argsort", {"x": X, "descending": True}, np.argsort(-FLOATS)),
    ("cumulative_prod", {"x": typed(BYTES), "axis": 1}, BYTES.cumprod(1)),
    ("first_nonzero", {"x": [0, 4, 0], "count": 2}, np.int64([1, s.NO_INDEX])),
]


@pytest.mark.parametrize(("op", "body", "expected"), CALLS, ids=[op for op, *_ in CALLS])
def test_text_takes_a_dtype_that_suits_its_operand(service, op, body, expected):
    for _ in range(2):  # The second may be answered from what the first left.
        same(result(service.post(f"/tensor/{op}", json=body)), expected)


@pytest.mark.parametrize(
    ("op", "body", "words"),
    [
        ("scatter", {"x": typed(np.int8([1])), "indices": [0], "values": [300]}, "values[0]: 300 does not fit int8"),
        ("scatter", {"x": typed(BYTES[0]), "indices": [0], "values": [0.5]}, "not a whole number"),
        ("random_bits", {"seed": 1.5, "shape": 1}, "must be one integer"),
        ("random_bits", {"seed": 2**64, "shape": 1}, "does not fit"),
        ("bitwise_and", {"a": [0.5], "b": [1]}, "is not defined for"),
    ],
)
def test_text_that_does_not_suit_is_refused(service, refused, op, body, words):
    refused(service.post(f"/tensor/{op}", json=body), 422, "dtype", words)


def test_a_number_in_a_query_is_a_name_and_the_error_says_so(service, refused):
    refused(service.post("/tensor/random_bits?shape=2&seed=77"), 404, "not_found", '{"data":77}')
    same(result(service.post('/tensor/random_bits?shape=2&seed={"data":77}')), splitmix(77, 2))


def test_the_client_sends_them(service):
    with s.Client(str(service.base_url)) as client:
        same(
            client.call("pad", FLOATS, ((1, 0), (0, 2)), "constant", 5),
            np.pad(FLOATS, ((1, 0), (0, 2)), constant_values=5),
        )
        same(client.call("random_bits", 7, (3,)), splitmix(7, 3))
        same(client.call("clip", FLOATS, max=2), FLOATS.clip(max=2))
        same(client.call("scatter", np.int8([0, 0]), [1], [4]), np.int8([0, 4]))


def test_the_command_line_takes_numbers_as_flags(shunter):
    expected = list(map(str, splitmix(7, 2)))
    assert shunter("run", "random_bits", "--seed", "7", "--shape", "2").stdout.split() == expected
    assert shunter("run", "random_bits", "-", "--shape", "2", input="7\n").stdout.split() == expected
    assert shunter("run", "clip", "-", "--max", "-1", input="[-3, 2]").stdout.split() == ["-3.0", "-1.0"]
    assert "--min must be a number" in shunter("run", "clip", "-", "--min", "low", input="[1]", status=2).stderr


@pytest.mark.parametrize(("op", "axis"), [("logsumexp", 0), ("var", 0), ("sort", 1), ("argsort", 1), ("prod", 0)])
def test_a_call_runs_within_the_memory_that_admission_expects(op, axis):
    x = np.random.default_rng(0).random((2, 1 << 20), np.float32)
    with s.Runtime(tuning="off", prefer_gpu=False) as rt:
        expected = prepare(rt, OPS[op], {"x": x, "axis": axis}).peak_bytes
    with s.Runtime(tuning="off", prefer_gpu=False, memory_limit=expected + (1 << 20)) as rt:
        assert prepare(rt, OPS[op], {"x": x, "axis": axis}).run().results["result"].shape[-1] == 1 << 20
