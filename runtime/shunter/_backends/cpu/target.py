"""The instruction set and processor that a plan is made for."""

from dataclasses import asdict, dataclass, replace

from shunter import _native
from shunter._detect.cpu import Caches, Cpu
from shunter._dtypes import DType


@dataclass(frozen=True, slots=True)
class InstructionSet:
    """What native/kernels/table.h says of one build of the kernels."""

    name: str
    vector_bytes: int
    tile_rows: int
    tile_vectors: int
    byte_terms: int  # of k, in one multiplication of int8
    quad_bias: int

    def on(self, cpu: Cpu) -> "InstructionSet":
        """With only the kernels that this processor can run."""
        return replace(self, byte_terms=2) if cpu.lacks_byte_dots(self.name) else self

    @property
    def bits(self) -> int:
        return 8 * self.vector_bytes

    def lanes(self, dtype: DType) -> int:
        return max(1, self.vector_bytes // dtype.itemsize)


@dataclass(frozen=True, slots=True)
class Target:
    isa: InstructionSet
    caches: Caches
    threads: int
    has_quick_l3: bool

    def planner(self) -> _native.Planner:
        return _native.Planner(
            **asdict(self.isa),
            l1_bytes=self.caches.l1 or 32 << 10,
            l2_bytes=self.caches.l2 or 512 << 10,
            last_cache_bytes=self.caches.l3 or 8 << 20,
            threads=self.threads,
            has_quick_l3=self.has_quick_l3,
        )
