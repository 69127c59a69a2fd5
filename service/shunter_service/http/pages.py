"""The dashboard and the API's docs. These files hold no data, so they need no key."""

import asyncio
import hashlib
from functools import cache
from importlib.resources import files
from pathlib import PurePosixPath

from starlette.requests import Request

from shunter_service.http.answers import Answer
from shunter_service.http.conditional import not_modified
from shunter_service.preconditions import read_preconditions

_OURS, _SWAGGER = "shunter_service", "fastapi_offline"
_MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; "
)
# Swagger UI draws icons from data: URLs, and writes markup itself. The dashboard may do neither.
_DOCS_POLICY = _POLICY + "img-src 'self' data:"
_STRICT_POLICY = _POLICY + "img-src 'self'; require-trusted-types-for 'script'; trusted-types 'none'"

# Each path's package, and its file in that package's static folder.
PAGES = {
    "/": (_OURS, "dashboard.html"),
    "/docs": (_OURS, "docs.html"),
    **{f"/static/{name}": (_SWAGGER, name) for name in ("swagger-ui-bundle.js", "swagger-ui.css")},
    **{
        f"/static/{file.name}": (_OURS, file.name)
        for file in (files(_OURS) / "static").iterdir()
        if file.name.endswith((".css", ".js", ".svg"))
    },
}


async def get_page(request: Request) -> Answer:
    path = request.scope["path"]
    content, tag = await asyncio.to_thread(_read, *PAGES[path])
    media_type = _MEDIA_TYPES[PurePosixPath(PAGES[path][1]).suffix]
    preconditions = read_preconditions(request.scope["headers"])
    answer = not_modified() if preconditions and preconditions.is_known([tag]) else Answer([content], media_type)
    answer.add_header("etag", tag)
    answer.add_header("cache-control", "no-cache")
    answer.add_header("content-security-policy", _DOCS_POLICY if path == "/docs" else _STRICT_POLICY)
    answer.add_header("x-content-type-options", "nosniff")
    return answer


@cache
def _read(package: str, name: str) -> tuple[bytes, str]:
    content = (files(package) / "static" / name).read_bytes()
    return content, f'"{hashlib.sha256(content).hexdigest()[:16]}"'
