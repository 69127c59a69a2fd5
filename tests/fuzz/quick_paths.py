"""The service's quicker ways to read an op's JSON, each against the ordinary way. An input is `OP?QUERY`, a line end
and the body."""

import asyncio
import json
import tempfile
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np

import shunter
from shunter._formats import json_runs
from shunter._ops import OPS
from shunter.serving.repeats import Outline
from shunter_service.http.app import create_app
from shunter_service.http.exchange import Service
from shunter_service.samples import sample_arguments
from shunter_service.settings import Settings


@cache
def _served():
    folder = tempfile.TemporaryDirectory()
    runtime = shunter.Runtime(backend="cpu", threads=1, tuning="off", profiling=False, memory_limit="16MiB")
    unset = dict.fromkeys(("key_file", "tls_cert", "tls_key", "cluster"))
    unset |= dict.fromkeys(("api_keys", "tls_client_cas"), ())
    settings = Settings(Path(folder.name), 1 << 20, 8, 60, allowed_hosts=(), require_gpu=False, log_level="", **unset)
    service = Service(runtime, settings)
    service.store.loaded.wait()
    return create_app(service, ()), asyncio.Runner(), folder


def _answer(data):
    """Its status, and its fields but for the timings."""
    (app, runner, _), sent = _served(), []
    target, _, body = data.partition(b"\n")
    op, _, query = target.partition(b"?")
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": f"/tensor/{op.decode('latin-1')}", "query_string": query}
    runner.run(app(scope | {"headers": []}, receive, send))
    assert sent[0]["status"] != 500
    fields = json.loads(b"".join(message["body"] for message in sent[1:]), parse_float=str)
    return sent[0]["status"], {k: v for k, v in fields.items() if k not in ("cycles", "seconds")}


def _plain_answer(data):
    with patch.object(Outline, "of", lambda *_: None):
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
