"""A service in this process, whose requests need no socket."""

import asyncio
import json
import tempfile
from functools import cache
from pathlib import Path

import shunter
from shunter_service.http.app import create_app
from shunter_service.http.exchange import Service
from shunter_service.settings import Settings


@cache
def small_runtime():
    return shunter.Runtime(backend="cpu", threads=1, tuning="off", profiling=False, memory_limit="16MiB")


@cache
def _served():
    folder = tempfile.TemporaryDirectory()
    unset = dict.fromkeys(("key_file", "tls_cert", "tls_key", "cluster"))
    unset |= dict.fromkeys(("api_keys", "tls_client_cas"), ())
    settings = Settings(Path(folder.name), 1 << 20, 8, 60, allowed_hosts=(), require_gpu=False, log_level="", **unset)
    service = Service(small_runtime(), settings)
    service.store.loaded.wait()
    return create_app(service, ()), asyncio.Runner(), folder


def answer(method, target, body=b""):
    """Its status, which is not 500, and its fields but for the timings."""
    (app, runner, _), sent = _served(), []
    path, _, query = target.partition(b"?")
    messages = [{"type": "http.request", "body": body}]

    async def receive():
        return messages.pop() if messages else await asyncio.Future()

    async def send(message):
        sent.append(message)

    scope = {"type": "http", "method": method, "path": path.decode("latin-1"), "query_string": query}
    runner.run(app(scope | {"headers": []}, receive, send))
    assert sent[0]["status"] != 500
    fields = json.loads(b"".join(message["body"] for message in sent[1:]), parse_float=str)
    return sent[0]["status"], {k: v for k, v in fields.items() if k not in ("cycles", "seconds")}
