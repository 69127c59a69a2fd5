"""The options of a runtime, from keywords and from SHUNTER_<NAME>."""

from __future__ import annotations

import math
import operator
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any

import numpy as np

from shunter._errors import ArgumentError, suggest

if TYPE_CHECKING:
    from pathlib import Path

TUNING_MODES = ("online", "frozen", "off")
MAX_THREADS = 1024

_FLAG_WORDS = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)
_SIZE = re.compile(r"\s*(\d{1,30}(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def parse_flag(value: object) -> bool:
    if isinstance(value, bool | int | np.bool_ | str) and (word := str(value).strip().lower()) in _FLAG_WORDS:
        return _FLAG_WORDS[word]
    raise ValueError("must be true or false")


def parse_integer(value: Any, lowest: float = -math.inf, highest: float = math.inf) -> int:
    try:
        if isinstance(value, bool):
            raise TypeError
        number = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        raise ValueError("must be a whole number") from None
    if not lowest <= number <= highest:
        raise ValueError(f"must be at least {lowest}" if number < lowest else f"must be at most {highest}")
    return number


def parse_real(value: Any, lowest: float = -math.inf) -> float:
    try:
        number = math.nan if isinstance(value, bool | np.bool_ | complex) or np.ndim(value) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not math.isfinite(number):
        raise ValueError("must be a finite number")
    if number < lowest:
        raise ValueError(f"must be at least {lowest}")
    return number


def parse_bytes(value: object) -> int:
    """A positive size: a number of bytes, or text such as 2GiB (powers of 1024) or 500MB (powers of 1000)."""
    size = 0
    if match := _SIZE.fullmatch(str(value)):
        number, prefix, binary = match.groups()
        power = " kmgt".index((prefix or " ").lower())
        size = int(float(number) * (1024 if binary else 1000) ** power)
    if size < 1:
        raise ValueError("must be a positive size, such as 1048576, 500MB or 2GiB")
    return min(size, 2**60)


def parse_choice(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if isinstance(value, str) and value in choices:
            return value
        raise ValueError(f"must be one of {', '.join(choices)}")

    return parse


def _parse_text(value: object) -> str:
    if isinstance(value, str):
        return value
    raise ValueError("must be a string")


def _parse_path(value: object) -> Path:
    from pathlib import Path  # which would slow `import shunter`

    if isinstance(value, str | os.PathLike):
        return Path(os.path.expanduser(value))
    raise ValueError("must be a path")


def _about(parse: Callable[[Any], object], meaning: str) -> dict[str, object]:
    return {"parse": parse, "help": meaning}


@dataclass(frozen=True, slots=True)
class Options:
    """None stands for what the machine gives."""

    backend: str = field(default="auto", metadata=_about(_parse_text, "auto, gpu, a device or a backend."))
    threads: int | None = field(
        default=None,
        metadata=_about(lambda value: parse_integer(value, 1, MAX_THREADS), "CPU threads; by default all usable."),
    )
    simd_width: int | None = field(
        default=None,
        metadata=_about(lambda value: parse_integer(value, 0), "Cap, in bits, on the CPU kernels."),
    )
    tuning: str = field(
        default="online",
        metadata=_about(
            parse_choice(*TUNING_MODES),
            "online measures; frozen uses the cache and estimates; off uses a rule.",
        ),
    )
    prefer_gpu: bool = field(default=True, metadata=_about(parse_flag, "Let auto choose a GPU."))
    gpu_threshold: int = field(
        default=2**20,
        metadata=_about(lambda value: parse_integer(value, 0), "Elements from which the rule takes a GPU."),
    )
    deterministic: bool = field(
        default=False, metadata=_about(parse_flag, "The same call gives the same bits, run after run.")
    )
    profiling: bool = field(default=True, metadata=_about(parse_flag, "Record each op in the profile."))
    cache_dir: Path | None = field(default=None, metadata=_about(_parse_path, "Folder for tuning results and kernels."))
    memory_limit: int | None = field(
        default=None,
        metadata=_about(parse_bytes, "Host memory to use at most, such as 2GiB; by default 75%."),
    )
    device_memory_limit: int | None = field(
        default=None,
        metadata=_about(parse_bytes, "Memory to use at most on each GPU, such as 8GiB; by default 90%."),
    )

    @classmethod
    def resolve(cls, **keywords: object) -> Options:
        """A keyword that is absent or None comes from the environment, or else has its default."""
        known = {option.name: option.metadata["parse"] for option in fields(cls)}
        for name in keywords.keys() - known.keys():
            raise ArgumentError(f"{name!r} is not a runtime option; {suggest(name, known)}")
        values = {}
        for name, parse in known.items():
            source, value = name, keywords.get(name)
            if value is None:
                source = f"SHUNTER_{name.upper()}"
                value = os.environ.get(source) or None
            try:
                if value is not None:
                    values[name] = parse(value)
            except ValueError as error:
                raise ArgumentError(f"{source} {error}, not {value!r}") from None
        return cls(**values)
