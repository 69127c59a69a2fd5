"""The part that lives in a Dask worker. It serves one front at a time, for as long as that front keeps calling."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from distributed.protocol.serialize import Serialize

from shunter.serving import Runtime, ShunterError
from shunter_service.cluster.shards import ShardGoneError, Shards

HANDLER = "shunter"
_BEAT_SECONDS = 1.0
_LEASE_SECONDS = 30.0
_THREADS = 4
_SHARE_OF_DASK_LIMIT = 0.7  # Dask's nanny ends a worker that comes near its limit.


class LeaseEndedError(Exception):
    """The worker has dropped what it held for this front."""


@dataclass(frozen=True, slots=True)
class Parcel:
    """Dask pickles this whole, where it would turn a list into a tuple and take a dict apart."""

    content: Any

    def sealed(self) -> Serialize:
        return Serialize(self)  # type: ignore[no-untyped-call]


def install(dask_worker: Any, front: str, token: str, release: str, deterministic: bool) -> str | None:
    """Gives the reason if the worker cannot serve this front."""
    if release != version("shunter"):
        return f"it has Shunter {version('shunter')}, and the front has {release}"
    if earlier := getattr(dask_worker.handlers.get(HANDLER), "__self__", None):
        if earlier.is_open and earlier.front != front:
            return "it serves another front"
        earlier.end()
    options: dict[str, Any] = {"deterministic": deterministic or None}
    if not os.environ.get("SHUNTER_THREADS"):
        options["threads"] = dask_worker.state.nthreads
    if not os.environ.get("SHUNTER_MEMORY_LIMIT") and (limit := dask_worker.memory_manager.memory_limit):
        options["memory_limit"] = int(limit * _SHARE_OF_DASK_LIMIT)
    try:
        dask_worker.handlers[HANDLER] = Lease(front, token, Runtime(**options)).handle
    except ShunterError as error:
        return str(error)
    return None


class Lease:
    def __init__(self, front: str, token: str, runtime: Runtime) -> None:
        self.front, self._token = front, token
        self._shards: Shards | None = Shards(runtime)
        self._threads = ThreadPoolExecutor(_THREADS, "shunter-shards")
        self._heard_at = time.monotonic()
        self._end_if_silent()

    @property
    def is_open(self) -> bool:
        return self._shards is not None

    async def handle(self, token: str, method: str, arguments: Parcel) -> Serialize:
        """Errors that the front expects go back as results, since Dask would log them as failures."""
        try:
            result = await self._call(token, method, arguments.content)
        except (ShunterError, ShardGoneError, LeaseEndedError) as error:
            result = type(error)(*error.args)  # without the frames, which hold tensors
        return Parcel(result).sealed()

    async def _call(self, token: str, method: str, arguments: tuple[Any, ...]) -> Any:
        if token != self._token or self._shards is None:
            raise LeaseEndedError("its lease has ended")
        self._heard_at = time.monotonic()
        if method == "beat":
            # The front always has one of these open, and so learns at once when this process dies.
            return await asyncio.sleep(_BEAT_SECONDS)
        if method == "end":
            return self.end()
        return await asyncio.wrap_future(self._threads.submit(getattr(self._shards, method), *arguments))

    def end(self) -> None:
        if self._shards is not None:
            self._threads.submit(self._shards.runtime.close)
            self._threads.shutdown(wait=False)
            self._shards = None

    def _end_if_silent(self) -> None:
        if time.monotonic() - self._heard_at > _LEASE_SECONDS:
            self.end()
        elif self.is_open:
            asyncio.get_running_loop().call_later(_BEAT_SECONDS, self._end_if_silent)
