"""How a tensor that is on disk can be served by somebody other than this process's memory."""

from collections.abc import Sequence
from typing import Any, Protocol

from shunter.serving import Array, DType, Shape, Tensor
from shunter_service.storage.disk import Disk


class RemoteTensor(Protocol):
    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> DType: ...

    @property
    def location(self) -> set[str]: ...

    def describe(self) -> dict[str, Any]:
        """What listings say of it beyond what they say of any tensor."""

    def gather(self) -> Tensor:
        """All of it in this process, or LimitError."""


class Keeper(Protocol):
    """It is told of a write after the disk's commit, while the name has no other writer. If it fails, the tensor is
    not loaded until it is written again or the service restarts.
    """

    def open(self) -> None:
        """Called once the folder is this process's own."""

    def wants(self, dtype: DType, shape: Shape) -> bool: ...

    def check_room(self, name: str, dtype: DType, shape: Shape, replaced: object) -> None:
        """Refuses, before the commit, a tensor that it wants and could not hold."""

    def load(self, disk: Disk, name: str) -> RemoteTensor: ...

    def patch(self, kept: RemoteTensor, disk: Disk, name: str, rows: Array, place: int | Sequence[int]) -> RemoteTensor:
        """Gives the next version. Nobody reads `kept` meanwhile, or afterwards."""

    def drop(self, kept: RemoteTensor) -> None:
        """It was replaced or deleted, and its readers have left."""
