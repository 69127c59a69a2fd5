"""Puts the routes, their errors and their docs together."""

from collections.abc import Awaitable, Sequence
from functools import cache, partial
from typing import cast

from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException
from starlette.routing import Route as RouterEntry
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from shunter._errors import suggest
from shunter_service.admission.ticket import release_frames
from shunter_service.errors import TimeLimitError
from shunter_service.http.access import HEALTH_PATH, Guard
from shunter_service.http.answers import Answer, error_answer, refusal
from shunter_service.http.exchange import Exchange, Service
from shunter_service.http.openapi import openapi_document
from shunter_service.http.pages import PAGES, get_page
from shunter_service.http.routes import OP_PATH, ROUTES, RUN_PATH, Route


def create_app(service: Service, keys: Sequence[str]) -> ASGIApp:
    app = FastAPI(title="Shunter", docs_url=None, redoc_url=None, redirect_slashes=False)
    app.openapi = cache(partial(openapi_document, bool(keys)))  # type: ignore[method-assign]
    # Plain routes, because FastAPI's own would parse the body on the event loop.
    for path, methods in ROUTES.items():
        app.router.routes.append(RouterEntry(path, _Endpoint(service, path, methods), methods=list(methods)))
    for path in PAGES:
        app.add_route(path, get_page)
    app.add_exception_handler(HTTPException, _no_route)
    return Guard(_Shortcut(service, app), service.settings, keys)


class _Shortcut:
    """Takes ops and runs past FastAPI's middleware and router, which would add a tenth to a small request."""

    def __init__(self, service: Service, app: ASGIApp) -> None:
        self._app = app
        self._routes = [
            (compile_path(path)[0].fullmatch, _Endpoint(service, path, ROUTES[path])) for path in (OP_PATH, RUN_PATH)
        ]

    def __call__(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        if scope["method"] == "POST":
            for matches, endpoint in self._routes:
                if found := matches(scope["path"]):
                    scope["path_params"] = found.groupdict()
                    return endpoint(scope, receive, send)
        return self._app(scope, receive, send)


class _Endpoint:
    """Admits a request to one path, and holds its place until the answer is sent."""

    def __init__(self, service: Service, path: str, methods: dict[str, Route]) -> None:
        self._service = service
        self._routes = {method: (route.handler, f"{method} {path}") for method, route in methods.items()}
        self._is_probe = bool(HEALTH_PATH.fullmatch(path)) or path == "/metrics"
        self._is_counted = not self._is_probe and path != "/profile"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, (handler, route) = self._service, self._routes.get(scope["method"]) or self._routes["GET"]  # for HEAD
        exchange = Exchange(service, scope, receive, route)
        try:
            try:
                if not self._is_probe:
                    service.admission.enter(exchange.sender)
                answer = await handler(exchange)
            except Exception as error:
                answer = error_answer(error)
                release_frames(error)
                if service.admission.draining or isinstance(error, TimeLimitError):
                    answer.add_header("connection", "close")
            if self._is_counted:
                if answer.status_code >= 400:
                    service.admission.count_failure(answer.status_code)
                if service.runtime.profiling:
                    service.totals.add(exchange.route, exchange.stopwatch.seconds, failed=answer.status_code >= 400)
            await answer(scope, receive, send)
        finally:
            exchange.close()


async def _no_route(request: Request, error: Exception) -> Answer:
    path, refused = request.scope["path"], cast(HTTPException, error)
    if refused.status_code != 405:
        hint = suggest(path, [*ROUTES, "/docs", "/openapi.json"])
        return refusal(404, "not_found", f"there is no route {path!r:.80}; {hint}")
    allowed = (refused.headers or {})["Allow"]
    answer = refusal(405, "method", f"{path!r:.80} does not take {request.method}; use {allowed}")
    answer.add_header("allow", allowed)
    return answer
