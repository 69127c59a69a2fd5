"""A scheduler and workers on this machine, in a process of their own that ends when the front does."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import asdict

import dask

from shunter.serving import Runtime, ShunterError, options_for_holders
from shunter_service.cluster.credentials import Credentials
from shunter_service.cluster.nodes import start_nodes

_CLOSING_SECONDS = 5
_KEYS = ("SHUNTER_API_KEY", "SHUNTER_READ_KEY")  # which the workers have no use for


class LocalWorkers:
    """They share the front's threads and its options, but not its memory limit."""

    def __init__(self, runtime: Runtime, count: int) -> None:
        options = options_for_holders(runtime, count)
        own = {f"SHUNTER_{name.upper()}": str(value) for name, value in options.items() if value is not None}
        self._environment = {name: value for name, value in os.environ.items() if name not in _KEYS} | own
        self._count = count
        self.credentials = Credentials.generate()
        self._process: subprocess.Popen[str] | None = None
        self._address = ""

    def scheduler_address(self) -> str:
        """Starts them unless they are running."""
        if self._process is None or self._process.poll() is not None:
            self.close()
            # In a session of its own, so that Ctrl-C leaves the workers to finish what the front is draining.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(self._count)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=self._environment,
                text=True,
                start_new_session=True,
            )
            assert self._process.stdin
            assert self._process.stdout
            with suppress(BrokenPipeError):  # It has failed already, and gives no address.
                os.write(self._process.stdin.fileno(), f"{json.dumps(asdict(self.credentials))}\n".encode())
            self._address = self._process.stdout.readline().strip()
        if not self._address:
            raise ShunterError("the local workers did not start; their own message is above")
        return self._address

    def close(self) -> None:
        if self._process is not None:
            with self._process:  # closes its input, and waits
                self._process = None


async def _serve(count: int, to_front: int) -> None:
    credentials = Credentials(**json.loads(sys.stdin.readline()))
    dask.config.set({"distributed.worker.profile.enabled": False})
    with tempfile.TemporaryDirectory(prefix="shunter-workers-") as scratch:
        dask.config.set({"temporary-directory": scratch})
        cluster = await start_nodes(count, credentials)
        with suppress(BrokenPipeError):
            os.write(to_front, f"{cluster.scheduler_address}\n".encode())
        await asyncio.to_thread(sys.stdin.read)  # ends with the front, however that ends
        with suppress(TimeoutError):
            await asyncio.wait_for(cluster.close(), _CLOSING_SECONDS)  # type: ignore[arg-type]


if __name__ == "__main__":
    os.umask(0o077)  # for all that Dask and the drivers write
    to_front = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # The front reads only one line, and drivers may print more.
    asyncio.run(_serve(int(sys.argv[1]), to_front))
    if os.getsid(0) == os.getpid():
        os.killpg(os.getpid(), signal.SIGKILL)  # A worker that hangs must not outlive the front either.
