"""The front's view of the workers: who is there, and calls straight to them. The scheduler only lists them."""

import asyncio
import itertools
import logging
import pickle
import secrets
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from distributed import Client
from distributed.comm.addressing import get_address_host, normalize_address
from distributed.comm.core import Comm, connect
from distributed.core import ConnectionPool, send_recv
from distributed.security import Security

from shunter.serving import BackendUnavailableError, LimitError, ShunterError
from shunter_service.cluster.lease import HANDLER, LeaseEndedError, Parcel, install

_log = logging.getLogger("shunter")
_CONNECT_SECONDS = 3.0
_SILENT_SECONDS = 10.0  # after which a worker counts as lost
_ADOPTION_SECONDS = 120.0  # GPU drivers open meanwhile
_LISTING_SECONDS = 0.25
_RETRY_SECONDS = 5.0
_TASK_SECONDS = 0.5


class WorkerLostError(Exception):
    """The worker died or went silent, and its shards went with it."""


class Worker:
    """One lease on a Dask worker. A worker that comes back is a new one, and holds nothing."""

    def __init__(self, id: str, address: str, security: dict[str, Any]) -> None:
        self.id, self.address, self.token = id, address, secrets.token_hex(8)
        self.memory_limit, self.bytes_per_second = 0, 0.0
        self.held: dict[int, int] = {}  # each shard's bytes
        self.is_lost = False
        self._security, self._loop = security, asyncio.get_running_loop()
        # Not Dask's pool, which on closing waits for a silent peer to take what was sent.
        self._connections: set[Comm] = set()
        self._idle: list[Comm] = []
        self._calls: set[asyncio.Task[Any]] = set()

    @property
    def capacity_bytes(self) -> int:
        """The rest of its memory is for results, packed forms, and a shard that grows or moves."""
        return self.memory_limit * 2 // 3

    @property
    def held_bytes(self) -> int:
        return sum(list(self.held.values()))

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """From any thread but the loop's. The methods are those of `Shards`."""
        return asyncio.run_coroutine_threadsafe(self.ask(method, *arguments), self._loop)

    async def ask(self, method: str, *arguments: Any) -> Any:
        if self.is_lost:
            raise WorkerLostError(self.id)
        call = asyncio.create_task(
            self._send(op=HANDLER, token=self.token, method=method, arguments=Parcel(arguments).sealed())
        )
        self._calls.add(call)
        call.add_done_callback(self._calls.discard)
        try:
            result = (await call).content
            if isinstance(result, LimitError | BackendUnavailableError):
                raise type(result)(f"{self.id}: {result}")
            if isinstance(result, Exception):
                raise result
            return result
        except asyncio.CancelledError:
            if not self.is_lost:
                raise
        except (OSError, LeaseEndedError):
            self.lose()
        raise WorkerLostError(self.id)

    async def _send(self, **message: Any) -> Any:
        connection = self._idle.pop() if self._idle else await connect(self.address, _CONNECT_SECONDS, **self._security)  # type: ignore[no-untyped-call]
        self._connections.add(connection)
        try:
            answer = await send_recv(connection, **message)
        except BaseException:
            connection.abort()
            self._connections.discard(connection)
            raise
        self._idle.append(connection)
        return answer

    def lose(self) -> None:
        self.is_lost = True
        for connection in self._connections:
            connection.abort()  # type: ignore[no-untyped-call]
        for call in self._calls:
            call.cancel()


class Workers:
    """`front` is the same after a restart, so that the new process need not wait for the old one's leases to end.

    Without `security`, Dask's own settings apply.
    """

    def __init__(
        self, scheduler_address: Callable[[], str], security: Security | None, front: str, deterministic: bool
    ) -> None:
        self._scheduler_address, self._front, self._deterministic = scheduler_address, front, deterministic
        self.changed = threading.Event()
        self.unusable: dict[str, str] = {}  # the reason for each address
        self._ready: tuple[Worker, ...] = ()
        self._leases: dict[str, asyncio.Task[None]] = {}
        self._turns = defaultdict[str, asyncio.Lock](asyncio.Lock)
        self._numbers = itertools.count()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="shunter-cluster", daemon=True).start()
        try:
            self._wait_for(self._start(scheduler_address(), security))
        except BaseException:
            self._loop.call_soon_threadsafe(self._loop.stop)
            raise

    def ready(self) -> list[Worker]:
        return [worker for worker in self._ready if not worker.is_lost]

    def wait_for_those_listed(self, patiently: bool) -> None:
        deadline = time.monotonic() + (_ADOPTION_SECONDS if patiently else _SILENT_SECONDS)
        while len(self._ready) + len(self.unusable) < len(self._leases) and time.monotonic() < deadline:
            time.sleep(0.01)

    def close(self) -> None:
        self._wait_for(self._close())
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _wait_for(self, work: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(work, self._loop).result()

    async def _start(self, address: str, security: Security | None) -> None:
        # Its lines about closed connections would only repeat ours, with tracebacks.
        for name in ("distributed", "distributed.client"):
            logging.getLogger(name).setLevel(logging.CRITICAL)
        try:
            self._security = (security or Security()).get_connection_args("client")  # type: ignore[no-untyped-call]
            self._pool = await ConnectionPool(connection_args=self._security, timeout=_CONNECT_SECONDS)
            await self._list(address)
        except Exception as error:  # Whatever listens there may answer anything.
            reason = "it did not answer" if isinstance(error, TimeoutError) else str(error.__cause__ or error)
            raise ShunterError(
                f"cannot reach a Dask scheduler at {address}: {reason.rpartition('>: ')[2]:.200}; "
                "start one with `dask scheduler`, or use --cluster local"
            ) from None
        self._listing = asyncio.create_task(self._keep_listing())
        self._using = asyncio.create_task(self._keep_in_use(security))

    async def _list(self, address: str) -> None:
        listed = await asyncio.wait_for(self._pool(normalize_address(address)).ncores(), _CONNECT_SECONDS + 2)
        self._listed_at = address
        for worker_address in sorted(listed.keys() - self._leases.keys()):
            self._leases[worker_address] = asyncio.create_task(self._hold_lease(worker_address))

    async def _keep_listing(self) -> None:
        was_there = True
        while True:
            await asyncio.sleep(_LISTING_SECONDS)
            try:
                await self._list(await asyncio.to_thread(self._scheduler_address))
                was_there = True
            except Exception as error:
                if was_there:
                    _log.warning("the Dask scheduler does not answer, so no workers can join: %s", error)
                was_there = False

    async def _keep_in_use(self, security: Security | None) -> None:
        """The scheduler sees none of our calls, and without tasks its idle timeout would end the workers."""
        options = {"asynchronous": True, "set_as_default": False, "security": security, "timeout": _CONNECT_SECONDS}
        while True:
            with suppress(Exception):  # The listing tells of a scheduler that is gone.
                async with Client(self._listed_at, **options) as client:  # type: ignore[no-untyped-call]
                    while client.status == "running":
                        task = client.submit(int, pure=False)
                        await asyncio.sleep(_TASK_SECONDS)
                        task.release()
            await asyncio.sleep(_TASK_SECONDS)

    async def _hold_lease(self, address: str) -> None:
        worker = Worker(f"worker:{next(self._numbers)}", address, self._security)
        try:
            await asyncio.wait_for(self._adopt(worker), _ADOPTION_SECONDS)
        except Exception as error:  # Whatever unpickling or the runtime raises there comes back here.
            worker.lose()
            self.unusable[address] = f"{str(error) or 'it did not answer':.300}"
            await asyncio.sleep(_RETRY_SECONDS)
            del self.unusable[address]
        else:
            self._ready += (worker,)
            self.changed.set()
            with suppress(Exception):
                while True:
                    await asyncio.wait_for(worker.ask("beat"), _SILENT_SECONDS)
            worker.lose()
            self._ready = tuple(self.ready())
            _log.warning("%s at %s is lost; its shards come back from the store", worker.id, address)
            self.changed.set()
        del self._leases[address]

    async def _adopt(self, worker: Worker) -> None:
        keywords = {
            "front": self._front,
            "token": worker.token,
            "release": version("shunter"),
            "deterministic": self._deterministic,
        }
        # As Client.run does, but without the scheduler, which then need not have Shunter.
        answer = await self._pool(worker.address).run(
            function=pickle.dumps(install), args=pickle.dumps(()), kwargs=pickle.dumps(keywords)
        )
        if refusal := answer.get("result") or answer.get("exception_text"):
            raise ShunterError(refusal)
        measuring = asyncio.create_task(self._measure(worker))
        while not (await asyncio.wait([measuring], timeout=_SILENT_SECONDS))[0]:
            await worker.ask("beat")
        measuring.result()

    async def _measure(self, worker: Worker) -> None:
        await worker.ask("devices")  # which opens its drivers
        # Those on one machine take turns, or they would spoil each other's timings.
        async with self._turns[get_address_host(worker.address)]:
            worker.memory_limit, worker.bytes_per_second = await worker.ask("measure")

    async def _close(self) -> None:
        for task in (self._listing, self._using, *self._leases.values()):
            task.cancel()
        ending = asyncio.gather(self._using, *(worker.ask("end") for worker in self.ready()), return_exceptions=True)
        with suppress(TimeoutError):
            await asyncio.wait_for(ending, _CONNECT_SECONDS)
        for worker in self._ready:
            worker.lose()
        await self._pool.close()
