"""Accept and Accept-Encoding, as in section 12 of RFC 9110."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from shunter.serving import MEDIA_TYPES, ContentError, Format
from shunter_service.errors import NotAcceptableError

Offer = TypeVar("Offer")

_HOLD_SEVERAL = ("json", "npz", "safetensors")
_CODINGS = {"gzip": ("gzip", "x-gzip", "*"), "deflate": ("deflate", "*"), "identity": ("identity", "*")}

# Their separators may stand between quotes.
_MEMBER = re.compile(r'(?:"(?:\\.|[^"\\])*"?|[^,"])+')
_PARAMETER = re.compile(r'(?:"(?:\\.|[^"\\])*"?|[^;"])+')
_WEIGHT = re.compile(r"0?\.\d+|0\.?")  # Java's client leaves out the first 0. Anything else counts as 1.


class _Rank(NamedTuple):
    """The least is the client's favourite."""

    negated_weight: float
    is_wildcard: bool
    position: int


@lru_cache(maxsize=256)
def accepted_format(
    accept: str, results: tuple[str, ...] = ("result",), among: tuple[Format, ...] = tuple(MEDIA_TYPES)
) -> Format:
    """The client's favourite among the formats that can hold these results. A wildcard gives JSON if it may."""
    names = {
        format: (MEDIA_TYPES[format], MEDIA_TYPES[format].partition("/")[0] + "/*", "*/*")
        for format in sorted(among, key=lambda format: format != "json")
    }
    ranks = _ranks(accept.strip(" \t,") or "*/*", names)
    if not ranks:
        offered = ", ".join(MEDIA_TYPES[format] for format in among)
        raise NotAcceptableError(f"Accept names no format that is written here; use {offered}")
    for format in sorted(ranks, key=ranks.__getitem__):
        if len(results) == 1 or format in _HOLD_SEVERAL:
            return format
    raise ContentError(
        f"that format holds one tensor, not {' and '.join(results):.200}; accept JSON, npz or safetensors"
    )


@lru_cache(maxsize=64)
def accepted_encoding(header: str) -> str | None:
    """The client's favourite in Accept-Encoding, or None for the bytes as they are."""
    ranks = _ranks(header, _CODINGS)
    if ranks:
        best = min(ranks, key=lambda coding: (ranks[coding].negated_weight, ranks[coding].is_wildcard))
        # Packing takes time, so a wildcard that allows the plain bytes too gets those.
        return None if ranks[best] == ranks.get("identity") else best
    if any(name in _CODINGS["identity"] for name, *_ in _members(header)):
        raise NotAcceptableError("Accept-Encoding rules out every coding here; allow identity, gzip or deflate")
    return None


def _ranks(header: str, names: Mapping[Offer, Sequence[str]]) -> dict[Offer, _Rank]:
    """Of the acceptable offers. Each has the names that match it, of which the first in `names` counts."""
    members = {}
    # Of several members with one name, the one that fits best comes last, and stays.
    for position, (name, weight, _) in sorted(enumerate(_members(header)), key=lambda entry: entry[1][2]):
        members[name] = _Rank(-weight, "*" in name, position)
    ranks = {}
    for offer, matching in names.items():
        rank = next((members[name] for name in matching if name in members), None)
        if rank and rank.negated_weight < 0:
            ranks[offer] = rank
    return ranks


def _members(header: str) -> Iterator[tuple[str, float, int]]:
    """Each one's name and weight, and how well its parameters describe our answers."""
    for member in _MEMBER.findall(header.lower()):
        name, _, rest = member.partition(";")
        pairs = (parameter.partition("=") for parameter in _PARAMETER.findall(rest))
        parameters = {key.strip(): value.strip(' \t"') for key, _, value in pairs}
        weight = parameters.pop("q", "1")
        fit = 1 if parameters == {"charset": "utf-8"} else -len(parameters)
        yield name.strip(), float(weight) if _WEIGHT.fullmatch(weight) else 1.0, fit
