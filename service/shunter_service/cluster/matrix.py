"""What the store keeps in place of a sharded matrix's tensor."""

from typing import Any

from shunter.serving import Sharded
from shunter_service.cluster.placement import ShardMap


class ShardedMatrix(Sharded):
    placement: ShardMap

    @property
    def bytes_per_second(self) -> float:
        return sum(worker.bytes_per_second for worker in {shard.worker for shard in self.placement.shards()})

    @property
    def location(self) -> set[str]:
        return {shard.worker.id for shard in self.placement.shards()}

    def describe(self) -> dict[str, Any]:
        shards = self.placement.shards()
        return {"shards": [{"worker": shard.worker.id, "row": shard.start, "count": shard.count} for shard in shards]}
