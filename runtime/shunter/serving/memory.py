"""The host's memory, whose pool is the one ledger for tensors and for whatever else counts toward the limit."""

from shunter._native import HostBuffer
from shunter._runtime import Runtime


class HostMemory:
    def __init__(self, runtime: Runtime) -> None:
        self._host = runtime._engine.hardware.host
        self._pool, self._packer = self._host.pool, runtime._engine.packer
        self.limit: int = self._pool.limit

    @property
    def free_bytes(self) -> int:
        """What can be had, once packed weights and other copies have been evicted."""
        return self.limit - self._pool.used_bytes + self._pool.evictable_bytes

    @property
    def evictable_bytes(self) -> int:
        return self._pool.evictable_bytes

    def reserve(self, size: int) -> HostBuffer:
        """Counts bytes that are taken elsewhere, for as long as the result is held. Its block is never touched."""
        return self._host.allocate(size, recycle=False)

    def finish_packing(self) -> None:
        """Waits for the packed forms of weights that are being made in the background."""
        self._packer.finish()
