"""What the store keeps in place of a sharded matrix's tensor."""

from dataclasses import dataclass
from typing import Any

from shunter import LimitError, Runtime, Tensor
from shunter._dtypes import DType, Shape, shape_text
from shunter._layout import Layout
from shunter.serving.calls import memory_limit
from shunter_service.cluster.placement import Placement


@dataclass(frozen=True, slots=True, eq=False)
class ShardedMatrix:
    """One version's shape. All versions share the placement, which has the latest."""

    name: str
    _layout: Layout
    placement: Placement
    runtime: Runtime

    @property
    def shape(self) -> Shape:
        return self._layout.shape

    @property
    def dtype(self) -> DType:
        return self._layout.dtype

    @property
    def location(self) -> set[str]:
        return {shard.worker.id for shard in self.placement.shards()}

    def describe(self) -> dict[str, Any]:
        shards = self.placement.shards()
        return {"shards": [{"worker": shard.worker.id, "row": shard.start, "count": shard.count} for shard in shards]}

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
