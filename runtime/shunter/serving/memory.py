"""The host's memory, whose pool is the one ledger for tensors and for whatever else counts toward the limit."""

import re

from shunter._native import HostBuffer, OverLimit
from shunter._runtime import Runtime

_SHORTAGE = re.compile(r"needs (\d+) bytes, but (\d+) of")


class HostMemory:
    def __init__(self, runtime: Runtime) -> None:
        self._host = runtime._engine.hardware.host
        self._pool, self._packer = self._host.pool, runtime._engine.packer
        self.limit: int = self._pool.limit

    @property
    def free_bytes(self) -> int:
        """What can be had, once packed weights and other copies have been evicted."""
        return self.limit - self._pool.used_bytes + self._pool.evictable_bytes

    def would_have_fitted(self, error: BaseException | None, without_bytes: int) -> bool:
        """Whether the error comes of a refusal by the pool that would have been spared without these bytes."""
        while error is not None and not isinstance(error, OverLimit):
            error = error.__context__
        if not (found := _SHORTAGE.match(str(error))):
            return False
        needed, used = int(found[1]), int(found[2])
        return needed <= self.limit - max(0, used - self._pool.evictable_bytes - without_bytes)

    def reserve(self, size: int) -> HostBuffer:
        """Counts bytes that are taken elsewhere, for as long as the result is held. Its block is never touched."""
        return self._host.allocate(size, recycle=False)

    def finish_packing(self) -> None:
        """Waits for the packed forms of weights that are being made in the background."""
        self._packer.finish()
