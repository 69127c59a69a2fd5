"""GET /snapshot."""

import asyncio
import logging
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

from fastapi import APIRouter, Response
from starlette.types import Receive, Scope, Send

from shunter.serving import ArgumentError, ShunterError
from shunter_service.http.answers import Answer
from shunter_service.http.conditional import conditional_answer
from shunter_service.http.routing import ANY_ADMITTED, TAKES_PRECONDITIONS, Admitted, responses
from shunter_service.storage.archive import Archive
from shunter_service.store import Store

_log = logging.getLogger("shunter")
router = APIRouter(tags=["Resident tensors"], dependencies=[TAKES_PRECONDITIONS], responses=ANY_ADMITTED)


@router.get("/snapshot", response_class=Response, responses=responses(304, 409, 412, also=["application/x-tar"]))
async def get_snapshot(exchange: Admitted) -> Answer:
    """The data folder as of one moment, as a tar stream. Unpacked, it is a --data-dir."""
    exchange.refuse_read_key("take a snapshot")
    if query := exchange.query():
        raise ArgumentError(f"{query[0][0]!r:.80} is an unknown field; a snapshot takes none, and has everything")
    store = exchange.service.store
    store.snapshot.check_loaded()
    return await exchange.ticket.in_worker(conditional_answer, exchange, "the snapshot", (), partial(_begin, store))


def _begin(store: Store) -> Answer:
    with ExitStack() as held:
        contents = held.enter_context(store.disk.hold_all())
        loaded = store.snapshot
        archive = Archive(store.disk.folder, contents, loaded)
        chunks = held.enter_context(closing(archive.chunks()))
        first = next(chunks)  # A failure up to here can still be told as an error.
        answer = _Download(archive.size, first, chunks, held.pop_all())
    if names := [*loaded.not_loaded, *loaded.pipelines_not_loaded]:
        answer.add_notes([f"{name} is not loaded, and its files are copied as they are" for name in names])
    return answer


class _Download(Answer):
    """Reads a chunk when the client has taken the one before, and closes `held` however it ends."""

    def __init__(self, size: int, first: bytes, rest: Iterator[bytes], held: ExitStack) -> None:
        super().__init__([], "application/x-tar")
        self._first, self._rest, self._held = first, rest, held
        self.headers["content-length"] = str(size)
        self.add_header("content-disposition", 'attachment; filename="shunter-snapshot.tar"')
        self.add_header("cache-control", "no-store")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # One thread, so that the files are let go after the last read.
        reader = ThreadPoolExecutor(1, "shunter-snapshot")
        hung_up = asyncio.create_task(_until_disconnect(receive))
        try:
            await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
            chunk = b"" if scope["method"] == "HEAD" else self._first
            while chunk and not hung_up.done():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                chunk = await asyncio.wrap_future(reader.submit(next, self._rest, b""))
            await send({"type": "http.response.body"})
        except ShunterError as error:  # The server closes the connection of an unfinished answer.
            _log.error("a snapshot was cut off: %s", error)
        finally:
            hung_up.cancel()
            reader.submit(self._held.close)
            reader.shutdown(wait=False)


async def _until_disconnect(receive: Receive) -> None:
    """Sending to a client that has gone raises nothing."""
    while (await receive())["type"] != "http.disconnect":
        pass
