"""Who may use the service: whoever has a key; or, where there is none, anything but another site's web page."""

import hashlib
import hmac
import re
from collections.abc import Sequence
from functools import lru_cache

from starlette.types import ASGIApp, Receive, Scope, Send

from shunter_service.http.answers import Answer, refusal
from shunter_service.http.hosts import Hosts
from shunter_service.http.pages import PAGES
from shunter_service.settings import Settings

HEALTH_PATH = re.compile(r"/health|/ready|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")
_PAGE_PATH = re.compile("|".join(map(re.escape, PAGES)))  # These hold no data, and ask for the key themselves.
_OWN_SITE = (b"same-origin", b"none")
_REMEMBERED_HOSTS = 64


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings, keys: Sequence[str]) -> None:
        self._app = app
        # Digests are compared, so that the time taken does not tell the key's length either.
        self._digests = [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]
        self._check = self._check_key if keys else self._check_sender
        hosts = Hosts(settings.allowed_hosts, private_networks=settings.no_auth)
        self._allows_host = lru_cache(_REMEMBERED_HOSTS)(lambda host: hosts.allows(host.decode("latin-1")))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refused = self._check(scope)
        await (self._app if refused is None or _reads(scope, HEALTH_PATH) else refused)(scope, receive, send)

    def _check_key(self, scope: Scope) -> Answer | None:
        scheme, _, key = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        digest, matches = hashlib.sha256(key.strip()).digest(), False
        for known in self._digests:  # all of them, whichever matches
            matches |= hmac.compare_digest(digest, known)
        if (matches and scheme.lower() == b"bearer") or _reads(scope, _PAGE_PATH):
            return None
        answer = refusal(401, "unauthorized", "the key is missing or wrong; send it as Authorization: Bearer KEY")
        answer.add_header("www-authenticate", "Bearer")
        return answer

    def _check_sender(self, scope: Scope) -> Answer | None:
        """Browsers set these three headers themselves, and a page cannot change them."""
        headers: dict[bytes, bytes] = dict(scope["headers"])
        host, origin = headers.get(b"host"), headers.get(b"origin")
        if host and not self._allows_host(host):
            return _forbidden(f"answer to the name {_shown(host)}; start it with --allow-host NAME or --api-key")
        # The scheme is not compared, because a proxy may have taken TLS off.
        own_origin = origin is None or origin.partition(b"://")[2].lower() == (host or b"?").lower()
        if (own_origin and headers.get(b"sec-fetch-site", b"none") in _OWN_SITE) or _reads(scope, _PAGE_PATH):
            return None
        return _forbidden(f"serve web pages from {_shown(origin) if origin else 'other origins'}")


def _reads(scope: Scope, paths: re.Pattern[str]) -> bool:
    return scope["method"] in ("GET", "HEAD") and paths.fullmatch(scope["path"]) is not None


def _forbidden(what: str) -> Answer:
    return refusal(403, "forbidden", f"without a key, the service does not {what}")


def _shown(header: bytes) -> str:
    return repr(header[:100].decode("latin-1"))
