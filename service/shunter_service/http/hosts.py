"""The host names that a service without a key answers to.

Whoever controls a name in public DNS can point it at this service, and their pages then count as its own. So a name
passes only if no stranger can own it, or if the operator has listed it.
"""

import ipaddress
import re
from collections.abc import Iterable

from shunter.serving import ArgumentError

_AUTHORITY = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_PATTERN = re.compile(r"\*|(\*\.)?[\w-]+(\.[\w-]+)*", re.ASCII)
# What Docker, Podman, Kubernetes and private networks name their hosts. None is in public DNS.
_PRIVATE_ENDINGS = (".internal", ".local", ".svc", ".podman", ".home.arpa")


def host_pattern(text: str) -> str:
    """A value of --allow-host, checked."""
    if not (_PATTERN.fullmatch(pattern := text.lower().removesuffix(".")) or _is_address(text)):
        raise ArgumentError(f"--allow-host takes a name like gpu.example.com or *.example.com, not {text!r:.80}")
    return pattern


class Hosts:
    def __init__(self, patterns: Iterable[str], private_networks: bool) -> None:
        self._names = {"localhost", *patterns}
        self._endings = (".localhost", *(name[1:] for name in self._names if name.startswith("*")))
        self._private_networks = private_networks

    def allows(self, authority: str) -> bool:
        """`authority` is a Host header's value. Its port is free, since tunnels and containers map ports."""
        found = _AUTHORITY.fullmatch(authority.lower())
        if not found:
            return False
        name = found["name"]
        if name is None:
            return _is_address(found["address"])
        if name in self._names or name.endswith(self._endings) or _is_address(name):
            return True
        return self._private_networks and ("." not in name or name.endswith(_PRIVATE_ENDINGS))


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True
