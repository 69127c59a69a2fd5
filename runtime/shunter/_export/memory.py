"""Where an exported pipeline's values lie: in the caller's buffers, in the weights or in the arena."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from shunter._backends.planning import round_up
from shunter._dtypes import Array
from shunter._errors import LimitError

ALIGNMENT = 64
_MOST_BYTES = 2**31 - 2**26  # with the code, what a 32-bit displacement reaches


class Address(NamedTuple):
    base: str  # an expression of the loop language
    offset: int = 0

    def __str__(self) -> str:
        return f"{self.base} + {self.offset}" if self.offset else self.base

    def plus(self, offset: int) -> "Address":
        return Address(self.base, self.offset + offset)


def check_size(size: int) -> None:
    if size > _MOST_BYTES:
        raise LimitError(
            f"export: weights, arena, inputs and outputs would take at least {size:,} bytes, and may take "
            f"{_MOST_BYTES:,}; fix smaller shapes"
        )


class Weights:
    """One block of constants. Only what is asked for gets a place."""

    def __init__(self) -> None:
        self.size = 0
        self._places: dict[Hashable, tuple[int, Callable[[], Array]]] = {}

    def place(self, key: Hashable, size: int, make: Callable[[], Array]) -> Address:
        """`make` gives at most `size` bytes, and is called only once the whole is known to fit."""
        if key not in self._places:
            self._places[key] = round_up(self.size, ALIGNMENT), make
            self.size = round_up(self.size, ALIGNMENT) + size
        return Address("weights", self._places[key][0])

    def block(self) -> Array:
        block = np.zeros(self.size, np.uint8)
        for start, make in self._places.values():
            data = np.ascontiguousarray(make()).reshape(-1).view(np.uint8)
            block[start : start + data.size] = data
        return block
