"""Buffer reuse: places in one block of memory for values whose lifetimes are known."""

from bisect import bisect_left, insort

_ALIGNMENT = 64


class Arena:
    """Each value gets the smallest gap that holds it, and gaps that meet are joined."""

    def __init__(self) -> None:
        self.size = 0
        self._gaps: list[tuple[int, int]] = []  # by size, each with its start
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, size: int) -> int:
        size = _rounded(size)
        position = bisect_left(self._gaps, (size, 0))
        # If none is large enough, one at the end is lengthened.
        start = self._gaps[position][1] if position < len(self._gaps) else self._start_of.get(self.size, self.size)
        end = self._remove(start) if start in self._end_of else start
        if end > start + size:
            self._add(start + size, end)
        self.size = max(self.size, start + size)
        return start

    def give_back(self, start: int, size: int) -> None:
        end = start + _rounded(size)
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            self._remove(start := self._start_of[start])
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        insort(self._gaps, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._gaps[bisect_left(self._gaps, (end - start, start))]
        return end


def _rounded(size: int) -> int:
    return -(-max(1, size) // _ALIGNMENT) * _ALIGNMENT
