"""Calls the handlers of the routes that carry tensors, and of the probes, without FastAPI in between.

Its middleware and dependencies would cost them more than a small op does. It still describes them in the API's docs.
"""

from collections import defaultdict
from collections.abc import Awaitable, Iterable
from inspect import signature
from typing import cast, get_args

from fastapi import APIRouter
from fastapi.routing import APIRoute

from shunter_service.http.answers import Answer
from shunter_service.http.exchange import Exchange
from shunter_service.http.options import by_name, validate
from shunter_service.http.routing import Admitted


class _Route:
    """Its handler takes the exchange; and may take `name` from the path, and `options` from the query."""

    def __init__(self, method: str, declared: APIRoute) -> None:
        self.match, self._label, self._handler = (
            declared.path_regex.match,
            f"{method} {declared.path}",
            declared.endpoint,
        )
        parameters = signature(declared.endpoint).parameters
        self._is_admitted = parameters["exchange"].annotation is Admitted
        self._takes_name = "name" in parameters
        self._options = get_args(parameters["options"].annotation)[0] if "options" in parameters else None

    def call(self, exchange: Exchange, place: dict[str, str]) -> Awaitable[Answer]:
        exchange.route, exchange.scope["path_params"] = self._label, place
        if self._is_admitted:
            exchange.admit()
        arguments: dict[str, object] = {"name": place["name"]} if self._takes_name else {}
        if self._options:
            arguments["options"] = validate(self._options, by_name(exchange.query()))
        answer: Awaitable[Answer] = self._handler(exchange, **arguments)
        return answer


class DirectRoutes:
    def __init__(self, routers: Iterable[APIRouter]) -> None:
        self._by_method = defaultdict[str, list[_Route]](list)
        for declared in (cast(APIRoute, route) for router in routers for route in router.routes):
            for method in declared.methods or ():
                self._by_method[method].append(_Route(method, declared))

    def call(self, exchange: Exchange) -> Awaitable[Answer] | None:
        """None if the request is for another route."""
        scope = exchange.scope
        for route in self._by_method.get(scope["method"], ()):
            if found := route.match(scope["path"]):
                return route.call(exchange, found.groupdict())
        return None
