"""A Dask scheduler and workers that only the holder of the credentials can reach."""

import logging
from typing import Any

from distributed import Nanny, Scheduler, SpecCluster, Worker

from shunter_service.cluster.credentials import Credentials


class SchedulerWithoutHttp(Scheduler):
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """Dask has no setting that leaves this port closed, and its TLS does not cover it."""


class WorkerWithoutHttp(Worker):
    def start_http_server(self, *arguments: Any, **options: Any) -> None:
        """As for the scheduler. A nanny has no such port."""


async def start_nodes(count: int, credentials: Credentials) -> SpecCluster:
    common = {"host": "127.0.0.1", "protocol": "tls://", "security": credentials.security(), "dashboard": False}
    worker = {
        "worker_class": WorkerWithoutHttp,
        "nthreads": 1,
        "memory_limit": 0,  # Each runtime keeps its own.
        "silence_logs": logging.CRITICAL,
    }
    cluster: SpecCluster = await SpecCluster(  # type: ignore[no-untyped-call]
        scheduler={"cls": SchedulerWithoutHttp, "options": common | {"port": 0}},
        workers={number: {"cls": Nanny, "options": common | worker} for number in range(count)},
        security=common["security"],
        silence_logs=logging.CRITICAL,
        asynchronous=True,
    )
    return cluster
