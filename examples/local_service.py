"""How the examples reach a Shunter service. One that needs a key gets SHUNTER_API_KEY."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import httpx


@contextmanager
def connect(url: str | None) -> Iterator[httpx.Client]:
    """Without a URL, a service is started for as long as the client is used."""
    key = os.environ.get("SHUNTER_API_KEY")
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    with (
        nullcontext(url) if url else _own_service() as base_url,
        httpx.Client(base_url=base_url, headers=headers, timeout=300) as client,
    ):
        try:
            yield client
        except httpx.TransportError as error:
            sys.exit(f"{error.request.url} cannot be reached: {error}")


def send(client: httpx.Client, method: str, path: str, **request: Any) -> Any:
    answer = client.request(method, path, **request)
    if answer.is_error:
        sys.exit(f"{method} {path}: {answer.text}")
    return answer.json()


@contextmanager
def _own_service() -> Iterator[str]:
    command = [sys.executable, "-m", "shunter_service", "serve", "--port", "0", "--log-level", "warning"]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen([*command, "--data-dir", folder], stderr=subprocess.PIPE, text=True) as process,
    ):
        try:
            assert process.stderr
            for line in process.stderr:
                if url := re.search(r"Serving on (\S+)", line):
                    yield url[1]
                    return
                print(line, end="", file=sys.stderr)
            sys.exit("The service did not start.")
        finally:
            process.terminate()
