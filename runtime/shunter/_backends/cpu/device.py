"""The host: its pool of memory, and the backends that its processor can run."""

import threading
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from shunter import _native
from shunter._backends.cpu.blas import BlasBackend
from shunter._backends.cpu.simd import SimdBackend
from shunter._backends.cpu.target import InstructionSet, Target
from shunter._backends.interface import HOST, Backend, Budget, Device
from shunter._detect.cpu import count_cores, detect_cpu
from shunter._detect.limits import usable_memory_bytes, usable_threads
from shunter._errors import LimitError
from shunter._options import MAX_THREADS, Options

_ALL_SETS = ("scalar", "sse2", "avx2", "avx512", "neon")
_LONGEST_WAIT_SECONDS = 2  # The packer may itself be waiting, for a lock that the caller holds.


class CpuDevice(Device):
    id = HOST
    kind = "cpu"

    def __init__(self, options: Options) -> None:
        self.cpu = detect_cpu()
        self.threads = options.threads or min(usable_threads(), MAX_THREADS)
        self._memory_bytes = usable_memory_bytes()
        self.pool = _native.HostPool(options.memory_limit or self._memory_bytes * 3 // 4)
        self.budget = Budget(options.device_memory_limit, self.pool)
        self.trim_gpus: Callable[[], None] = lambda: None  # those whose memory is the host's
        self.packing_thread: threading.Thread | None = None

        self._missing = {f"{HOST}/{name}": "its kernels are for another architecture" for name in _ALL_SETS}
        machine = f"{self.cpu} threads {self.threads}"
        backends: list[Backend] = []
        capped = False
        for isa in (InstructionSet(*entry).on(self.cpu) for entry in _native.instruction_sets()):
            if lacking := self.cpu.lacks(isa.name):
                self._missing[f"{HOST}/{isa.name}"] = f"this processor or its OS lacks {', '.join(lacking)}"
            elif options.simd_width is not None and isa.bits > options.simd_width:
                self._missing[f"{HOST}/{isa.name}"] = f"simd_width is {options.simd_width}"
                capped = True
            else:
                self._widest = Target(isa, self.cpu.caches, self.threads, self.cpu.has_quick_l3)
                backends.append(SimdBackend(self, self._widest, machine))
        self.reference = backends[0]  # plain scalar code, which the others' answers are checked against
        if capped:
            self._missing[f"{HOST}/blas"] = f"simd_width is {options.simd_width}, and BLAS cannot be held to it"
        else:
            backends.append(BlasBackend(self, self._widest, machine))
        self.backends = tuple(backends)

    def describe(self) -> dict[str, Any]:
        return {
            "name": self.cpu.name,
            "vendor": self.cpu.vendor,
            "driver": f"kernels {_native.KERNEL_VERSION[:12]}",
            "state": "ready",
            "memory_bytes": self._memory_bytes,
            "memory_used_bytes": self.pool.used_bytes,
            "features": list(self.cpu.features),
            "simd_width": self._widest.isa.bits,
            "cores": count_cores(),
            "threads": self.threads,
            "caches": asdict(self.cpu.caches),
        }

    def allocate(self, size: int, recycle: bool = True) -> _native.HostBuffer:
        try:
            return self.pool.allocate(size, recycle)
        except _native.OverLimit:
            self.make_room()
        try:
            return self.pool.allocate(size, recycle)
        except _native.OverLimit as error:
            raise LimitError(str(error)) from None

    def make_room(self) -> None:
        """Packing is waited for: until it ends, its form cannot be evicted, and it keeps deleted weights alive."""
        self.trim_gpus()
        thread = self.packing_thread
        if thread and thread.is_alive() and thread is not threading.current_thread():
            thread.join(_LONGEST_WAIT_SECONDS)

    def has_room(self, size: int) -> bool:
        """Whether `size` more bytes fit with nothing evicted. The pool rounds up by at most a sixteenth."""
        return self.pool.used_bytes + size + size // 16 + 64 <= self.pool.limit

    def close(self) -> None:
        self.pool.close()

    def why_not(self, backend: str) -> str | None:
        return self._missing.get(backend)
