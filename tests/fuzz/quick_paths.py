"""The service's quicker ways to read an op's JSON, each against the ordinary way. An input is `OP?QUERY`, a line end
and the body."""

import json
from unittest.mock import patch

import numpy as np

from shunter._formats import json_runs, outlines
from shunter._ops import OPS
from shunter.serving.op_samples import sample_arguments
from tests.fuzz.served import answer


def _answer(data):
    target, _, body = data.partition(b"\n")
    return answer("POST", b"/tensor/" + target, body)


def _plain_answer(data):
    with patch.object(outlines, "_MAX_BYTES", 0):
        return _answer(data)


def parse_repeated(data):
    """What earlier inputs have taught the service stays, so this one may meet another's outline."""
    assert _answer(data) == _answer(data) == _plain_answer(data)


def parse_in_runs(data):
    expected = _plain_answer(data)
    with patch.multiple(json_runs, _RUN_BYTES=24, _SLACK_BYTES=16):
        assert _plain_answer(data) == expected


def requests(side):
    for op in OPS.values():
        for scale in (1, 0.5):
            arguments = sample_arguments(op, side, lambda scale=scale: np.tri(side, dtype=int) * scale)
            yield f"{op.name}\n{json.dumps(arguments, default=np.ndarray.tolist)}".encode()
    yield b'topk?k=1&largest=false\n{"x": [1, "NaN", -2e3], "mask": [true, true, false]}'
    yield b'sum\n{"x": %s, "axis": 1}' % json.dumps(np.ones((side, 2, side)).tolist(), indent=0).encode()
    yield b'abs?input_dtype=int8\n{"x": %s}' % json.dumps(list(range(side * side))).encode()
