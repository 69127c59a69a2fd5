"""Runs the app under uvicorn until it is told to stop."""

import asyncio
import gc
import math
import signal
import socket
import ssl
import time
from collections.abc import Callable, Sequence
from functools import partial
from types import FrameType
from typing import TypeAlias

import uvicorn

from shunter.serving import Runtime, StoredPipeline
from shunter_service.admission.control import Admission
from shunter_service.http.app import create_app
from shunter_service.http.connection import Connection, silence_limit
from shunter_service.http.exchange import Service
from shunter_service.http.keys import kept_key
from shunter_service.http.tls import tls_context
from shunter_service.monitoring.hardware import log_hardware_in_background
from shunter_service.monitoring.log import Log, capturing
from shunter_service.monitoring.requests import Observed
from shunter_service.settings import Settings

Announce: TypeAlias = Callable[[Sequence[str]], None]  # is given the keys

_CLOSING_SECONDS = 5  # for the last answers to leave their connections
# libuv accepts one connection for each listener in a turn of the loop, so a probe would wait long behind a burst.
_ACCEPTS_AT_ONCE = 8
_SHORT_LOAD_SECONDS = 1  # Waiting that long spares the first requests to a small store a 503.


class _DrainingServer(uvicorn.Server):
    """After a signal it goes on listening, to refuse new work and to say why, until the requests in flight are over."""

    def __init__(self, config: uvicorn.Config, admission: Admission, tls: ssl.SSLContext | None) -> None:
        super().__init__(config)
        self._admission, self._tls = admission, tls
        self._drain_until = math.inf

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """It listens by itself, because uvicorn cannot limit the time of a TLS handshake."""
        await super().startup(sockets=[])
        connect = partial(Connection, self._admission, config=self.config, server_state=self.server_state, app_state={})
        handshake_seconds = silence_limit(self._admission.timeout_seconds) if self._tls else None
        for listener in sockets or ():
            server = await asyncio.get_running_loop().create_server(
                connect,
                sock=listener,
                backlog=self.config.backlog,
                ssl=self._tls,
                ssl_handshake_timeout=handshake_seconds,
            )
            self.servers.append(server)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self._admission.draining:
            self.should_exit = self.force_exit = True
        self._admission.draining = True
        self._drain_until = time.monotonic() + self._admission.timeout_seconds

    async def on_tick(self, counter: int) -> bool:
        if self._admission.draining and (not self._admission.in_flight or time.monotonic() > self._drain_until):
            self.should_exit = True
        return await super().on_tick(counter)


def run_server(runtime: Runtime, listener: socket.socket, settings: Settings, announce: Announce) -> None:
    with capturing(Log(settings.log_level)) as log:
        log.hide([*settings.api_keys, *settings.read_keys])
        tls = tls_context(settings)
        service = Service(runtime, settings)
        try:
            _serve(service, listener, tls, announce, log)
        finally:
            service.warmer.close()
            if service.cluster:
                service.cluster.close()
            service.store.close()


def _store_models(service: Service) -> None:
    """All are read first, so that a start that fails for one has replaced nothing."""
    store, files = service.store, service.settings.models
    store.loaded.wait()
    models, snapshot = {}, store.snapshot
    for name, path in files.items():
        models[name] = StoredPipeline.from_path(service.runtime, path, snapshot.find, partial(snapshot.as_step, name))
        snapshot = snapshot.with_pipeline(name, models[name])
    for name, model in models.items():
        store.put_pipeline(name, model)


def _serve(service: Service, listener: socket.socket, tls: ssl.SSLContext | None, announce: Announce, log: Log) -> None:
    settings = service.settings
    keys = (kept_key(settings.key_file),) if settings.key_file else settings.api_keys
    log.hide(keys)
    if settings.models:
        _store_models(service)
    service.warmer.start()
    config = uvicorn.Config(
        Observed(create_app(service, keys), service.requests, log),
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=_CLOSING_SECONDS,
    )
    server = _DrainingServer(config, service.admission, tls)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    config.load()
    gc.freeze()  # A full collection of all that was imported would stall the event loop.
    service.warmer.done.wait(_SHORT_LOAD_SECONDS)
    announce(keys)
    log_hardware_in_background(service.runtime)
    server.run([listener, *(listener.dup() for _ in range(_ACCEPTS_AT_ONCE - 1))])
