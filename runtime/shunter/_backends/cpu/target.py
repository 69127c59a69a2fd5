"""The instruction set and processor that a plan is made for, and a first guess at its speed."""

from dataclasses import dataclass, replace

from shunter._detect.cpu import Caches, Cpu
from shunter._dtypes import DType

# A typical server core. Only the order of the guesses matters: measurements replace them.
_VECTOR_OPS_PER_SECOND = 5e9
_CACHE_BYTES_PER_SECOND = 80e9
_MEMORY_BYTES_PER_SECOND = 20e9
_THREADS_THAT_SATURATE_MEMORY = 8
CALL_SECONDS = 5e-7
_FORK_JOIN_SECONDS = 3e-6
_WAKE_SECONDS = 2e-7


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """What native/kernels/table.h says of one build of the kernels."""

    name: str
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    byte_terms: int  # of k, in one multiplication of int8
    quad_bias: int
    elementwise: tuple[str, ...]

    def on(self, cpu: Cpu) -> "InstructionSet":
        """With only the kernels that this processor can run."""
        return replace(self, byte_terms=2) if cpu.lacks_byte_dots(self.name) else self

    @property
    def bits(self) -> int:
        return 8 * self.vector_bytes

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)

    def panel_width(self, dtype: DType) -> int:
        return self.tile_vectors * self.lanes(dtype)


@dataclass(frozen=True, slots=True)
class Target:
    isa: InstructionSet
    caches: Caches
    threads: int
    has_quick_l3: bool

    @property
    def l1_bytes(self) -> int:
        return self.caches.l1 or 32 << 10

    @property
    def l2_bytes(self) -> int:
        return self.caches.l2 or 512 << 10

    @property
    def last_cache_bytes(self) -> int:
        return self.caches.l3 or 8 << 20

    def thread_counts(self) -> list[int]:
        return sorted({min(1 << power, self.threads) for power in range(self.threads.bit_length() + 1)})

    def seconds(self, vector_ops: float, moved_bytes: float, threads: int) -> float:
        if moved_bytes <= self.l2_bytes * threads:
            memory = moved_bytes / (_CACHE_BYTES_PER_SECOND * threads)
        else:
            memory = moved_bytes / (_MEMORY_BYTES_PER_SECOND * min(threads, _THREADS_THAT_SATURATE_MEMORY))
        start = _FORK_JOIN_SECONDS + _WAKE_SECONDS * threads if threads > 1 else 0
        return CALL_SECONDS + start + vector_ops / (_VECTOR_OPS_PER_SECOND * threads) + memory
