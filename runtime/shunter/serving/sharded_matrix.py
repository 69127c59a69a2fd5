"""A matrix whose rows other processes hold. Whoever makes one sees to reaching them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, Self

from shunter._dtypes import Array, DType, Shape, shape_text
from shunter._errors import LimitError
from shunter._layout import Layout, dense
from shunter._runtime import Runtime
from shunter._tensor import Tensor
from shunter.serving.calls import memory_limit


class RowRange(Protocol):
    @property
    def start(self) -> int: ...
    @property
    def stop(self) -> int: ...


class ShardHolders(Protocol):
    def shards(self) -> Sequence[RowRange]: ...

    def read_into(self, values: Array, /) -> None: ...

    def on_shards(self, method: str, job_of: Callable[[RowRange], Any], /) -> Sequence[tuple[RowRange, Any]]:
        """Has the holder of each shard whose job is not None call this method of `HeldShard`. Gives them in order."""


@dataclass(frozen=True, slots=True, eq=False)
class Sharded:
    """One version's shape. All versions share the placement, which has the latest."""

    name: str
    _layout: Layout
    placement: ShardHolders
    runtime: Runtime

    @classmethod
    def of(cls, name: str, dtype: DType, shape: Shape, placement: ShardHolders, runtime: Runtime) -> Self:
        return cls(name, dense(dtype, shape), placement, runtime)

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def bytes_per_second(self) -> float:
        """That its holders read together, if that is known."""
        return 0.0

    def gather(self) -> Tensor:
        try:
            tensor, values = self.runtime._new(self._layout)
        except LimitError:
            raise self.too_large(None, self._layout.nbytes) from None
        self.placement.read_into(values)
        return tensor

    def too_large(self, result: Layout | None, size: int) -> LimitError:
        what = f"a {shape_text(result.shape)} result and its parts" if result else "all of it"
        return LimitError(
            f"{self.name} is sharded over the workers, and this needs {what} in the front: {size:,} bytes, "
            f"which do not fit --memory-limit ({memory_limit(self.runtime):,}); matmul, topk and take run where the "
            "rows are"
        )
