"""What the profile's text says before the runtime's kernels: the routes and pipelines, and a cluster's workers."""

from collections.abc import Iterator, Sequence
from typing import Any

from shunter.serving import counted, duration_text, shortened, text_table

_MOST_ROUTES = 10
_MOST_WORKERS = 3
_LONGEST_NAME = 60
_SECONDS = "_seconds"


def requests_text(requests: Sequence[dict[str, Any]], workers: Sequence[dict[str, Any]], all_rows: bool) -> str:
    """Without `all_rows`, it has at most 19 lines."""
    return "\n".join([*_routes(requests, all_rows), *_workers(workers, all_rows)])


def _total(route: dict[str, Any]) -> float:
    return float(sum(value for name, value in route.items() if name.endswith(_SECONDS)))


def _routes(requests: Sequence[dict[str, Any]], all_rows: bool) -> Iterator[str]:
    if not requests:
        yield "No request has ended since the profile began."
        return
    routes = sorted(requests, key=_total, reverse=True)
    shown = routes if all_rows else routes[:_MOST_ROUTES]
    phases = [name for name in routes[0] if name.endswith(_SECONDS)]
    rows = [
        (
            route["route"] if all_rows else shortened(route["route"], _LONGEST_NAME),
            f"{route['calls']:,}",
            f"{route['errors']:,}",
            duration_text(_total(route)),
            duration_text(_total(route) / route["calls"]),
            *(duration_text(route[phase]) if route[phase] else "" for phase in phases),
        )
        for route in shown
    ]
    header = ("route or pipeline", "calls", "errors", "time", "per call", *(x.removesuffix(_SECONDS) for x in phases))
    yield f"Requests: {sum(route['calls'] for route in routes):,} took {duration_text(sum(map(_total, routes)))}."
    yield text_table(header, rows, numeric=range(1, len(header)))
    if rest := routes[len(shown) :]:
        calls, errors = (sum(route[name] for route in rest) for name in ("calls", "errors"))
        yield (
            f"Left out: {counted(len(rest), 'route')}, with {counted(calls, 'call')} and {counted(errors, 'error')} "
            f"in {duration_text(sum(map(_total, rest)))}."
        )


def _workers(workers: Sequence[dict[str, Any]], all_rows: bool) -> Iterator[str]:
    def seconds(worker: dict[str, Any]) -> float:
        return float(sum(kernel["seconds"] for kernel in worker["kernels"]))

    busy = sorted((worker for worker in workers if worker["kernels"]), key=seconds, reverse=True)
    shown = busy if all_rows else busy[:_MOST_WORKERS]
    if shown:
        yield ""
    for worker in shown:
        first = worker["kernels"][0]
        yield (
            f"Worker {shortened(str(worker['id']), 30)}: its kernels took {duration_text(seconds(worker))}, "
            f"{first['share_of_time']:.0%} of it in {shortened(first['op'], 28)} on {first['backend']}."
        )
    if rest := busy[len(shown) :]:
        yield f"Left out: {counted(len(rest), 'worker')}, whose kernels took {duration_text(sum(map(seconds, rest)))}."
