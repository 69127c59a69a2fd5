"""Who may use the service: whoever has a key; or, where there is none, anything but another site's web page."""

import hashlib
import hmac
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from shunter_service.http.answers import ForbiddenError, UnauthorizedError
from shunter_service.http.exchange import Exchange
from shunter_service.http.hosts import Hosts
from shunter_service.http.pages import PAGES
from shunter_service.settings import Settings

_HEALTH_PATH = re.compile(r"/health|/ready|/v2/health/(live|ready)|/v2/models/[^/]+(/versions/[^/]+)?/ready")
_OWN_SITE = (b"same-origin", b"none")
_REMEMBERED_HOSTS = 64


class Access:
    def __init__(self, settings: Settings, keys: Sequence[str]) -> None:
        # Digests are compared, so that the time taken does not tell the key's length either.
        self._full_digests, self._read_digests = _digests(keys), _digests(settings.read_keys)
        self.check = self._check_key if keys or settings.read_keys else self._check_origin
        hosts = Hosts(settings.allowed_hosts, private_networks=settings.no_auth)
        self._allows_host = lru_cache(_REMEMBERED_HOSTS)(lambda host: hosts.allows(host.decode("latin-1")))

    def _check_key(self, exchange: Exchange) -> None:
        scheme, _, key = exchange.headers.get(b"authorization", b"").partition(b" ")
        digest = hashlib.sha256(key.strip()).digest() if scheme.lower() == b"bearer" else b""
        if _is_among(digest, self._read_digests):
            _limit_to_reading(exchange)
        elif not (_is_among(digest, self._full_digests) or _is_probe(exchange) or _is_page(exchange)):
            raise UnauthorizedError("the key is missing or wrong; send it as Authorization: Bearer KEY")

    def _check_origin(self, exchange: Exchange) -> None:
        """Browsers set these three headers themselves, and a page cannot change them."""
        headers = exchange.headers
        host, origin = headers.get(b"host"), headers.get(b"origin")
        if host and not self._allows_host(host) and not _is_probe(exchange):
            raise _forbidden(f"answer to the name {_shown(host)}; start it with --allow-host NAME or --api-key")
        # The scheme is not compared, because a proxy may have taken TLS off.
        own_origin = origin is None or origin.partition(b"://")[2].lower() == (host or b"?").lower()
        own_site = headers.get(b"sec-fetch-site", b"none") in _OWN_SITE
        if not ((own_origin and own_site) or _is_probe(exchange) or _is_page(exchange)):
            raise _forbidden(f"serve web pages from {_shown(origin) if origin else 'other origins'}")


def _limit_to_reading(exchange: Exchange) -> None:
    """A POST only computes, unless it has `store`. One in its body is refused once that has been decoded."""
    exchange.has_read_key = True
    method = exchange.scope["method"]
    if method not in ("GET", "HEAD", "POST"):
        exchange.refuse_read_key(f"{method} anything")
    if method == "POST" and any(name == "store" for name, _ in exchange.query()):
        exchange.refuse_read_key("store a result")


def _digests(keys: Iterable[str]) -> list[bytes]:
    return [hashlib.sha256(key.encode(errors="surrogateescape")).digest() for key in keys]


def _is_among(digest: bytes, known: list[bytes]) -> bool:
    matches = False
    for each in known:  # all of them, whichever matches
        matches |= hmac.compare_digest(digest, each)
    return matches


def _is_probe(exchange: Exchange) -> bool:
    return exchange.scope["method"] in ("GET", "HEAD") and _HEALTH_PATH.fullmatch(exchange.scope["path"]) is not None


def _is_page(exchange: Exchange) -> bool:
    """These hold no data, and ask for the key themselves."""
    return exchange.scope["method"] in ("GET", "HEAD") and exchange.scope["path"] in PAGES


def _forbidden(what: str) -> ForbiddenError:
    return ForbiddenError(f"without a key, the service does not {what}")


def _shown(header: bytes) -> str:
    return repr(header[:100].decode("latin-1"))
