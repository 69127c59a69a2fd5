"""Puts the routes, their errors and their docs together."""

from collections.abc import Sequence
from functools import cache

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.routing import iter_route_contexts
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter.serving import ShunterError, __version__, suggest
from shunter_service.admission.ticket import release_frames
from shunter_service.errors import TimeLimitError
from shunter_service.http import pipeline_routes, report_routes, run_routes, snapshot_routes, tensor_routes
from shunter_service.http.access import Access
from shunter_service.http.answers import Answer, error_answer, internal_error, refusal
from shunter_service.http.api_docs import completed
from shunter_service.http.direct import DirectRoutes
from shunter_service.http.exchange import Exchange, Service
from shunter_service.http.options import option_error
from shunter_service.http.pages import PAGES, get_page
from shunter_service.http.v2 import routes as v2
from shunter_service.monitoring.requests import SCOPE_KEY

# In the order of /docs.
ROUTERS = (
    tensor_routes.router,
    snapshot_routes.router,
    pipeline_routes.router,
    run_routes.router,
    v2.inference_router,
    v2.router,
    report_routes.probes,
    report_routes.router,
)
_DIRECT = DirectRoutes([run_routes.router, v2.inference_router, tensor_routes.router, report_routes.probes])


def create_app(service: Service, keys: Sequence[str]) -> ASGIApp:
    access, api = Access(service.settings, keys), _create_api(needs_key=bool(keys))

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        """Checks access. The request's route then admits it, decodes, runs and encodes."""
        exchange = Exchange(service, scope, receive)
        try:
            try:
                access.check(exchange)
                answer = _DIRECT.call(exchange)
                respond: ASGIApp = await answer if answer else api
            except Exception as error:
                respond = _failure(exchange, error)
            await respond(scope, receive, send)
        finally:
            exchange.close()  # It has held its place until the answer was sent.

    return serve


def _create_api(needs_key: bool) -> FastAPI:
    api = FastAPI(
        title="Shunter",
        version=__version__,
        summary="Tensor ops on the fastest backend.",
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        separate_input_output_schemas=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            **dict.fromkeys((ShunterError, MemoryError, RequestValidationError), _on_refusal),
            HTTPException: _on_no_route,
            Exception: _on_fault,
        },
    )
    for router in ROUTERS:
        api.include_router(router)
    for path in PAGES:
        api.add_route(path, get_page)
    generate = api.openapi
    api.openapi = cache(lambda: completed(generate(), needs_key))  # type: ignore[method-assign]
    return api


def _failure(exchange: Exchange, error: Exception) -> Answer:
    answer = error_answer(error)
    release_frames(error)
    exchange.status = answer.status_code
    if exchange.service.admission.draining or isinstance(error, TimeLimitError):
        answer.add_header("connection", "close")
    return answer


async def _on_refusal(request: Request, error: Exception) -> Answer:
    if isinstance(error, RequestValidationError):
        error = option_error([{**each, "loc": each["loc"][1:]} for each in error.errors()])  # without "query"
    return _failure(request.scope[SCOPE_KEY], error)


async def _on_fault(request: Request, error: Exception) -> Answer:
    """The error goes on to uvicorn, which logs it and closes the connection."""
    request.scope[SCOPE_KEY].status = 500
    answer = internal_error()
    answer.add_header("connection", "close")
    return answer


async def _on_no_route(request: Request, error: Exception) -> Answer:
    path, routes = request.scope["path"], list(iter_route_contexts(request.app.routes))
    # Starlette's own list has the methods of only the first route with this path.
    methods = {method for route in routes if route.path_regex.match(path) for method in route.methods or ()}
    if not methods:
        known = {route.path for route in routes if route.path and not route.path.startswith("/static/")}
        return refusal(404, "not_found", f"there is no route {path!r:.80}; {suggest(path, known)}")
    allowed = ", ".join(sorted(methods | {"HEAD"} if "GET" in methods else methods))
    answer = refusal(405, "method", f"{path!r:.80} does not take {request.method}; use {allowed}")
    answer.add_header("allow", allowed)
    return answer
