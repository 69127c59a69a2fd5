"""Tensors whose rows are overwritten and appended in place, as a store's are."""

from collections.abc import Iterable, Mapping, Sequence
from typing import cast

from shunter._dtypes import Array, DType, Shape
from shunter._execution import rows
from shunter._execution.tensors import copy_in
from shunter._layout import dense
from shunter._runtime import Runtime
from shunter._tensor import Tensor


class Tables:
    def __init__(self, runtime: Runtime) -> None:
        self._engine = runtime._engine

    def new(self, dtype: DType, shape: Shape, with_room: bool) -> tuple[Tensor, Array]:
        """And its values, to be filled. The room is for a few more rows."""
        layout = dense(dtype, shape)
        return cast(
            tuple[Tensor, Array], rows.new_with_room(self._engine, layout, None if with_room else layout.nbytes)
        )

    def unshared(self, tensors: Mapping[str, Tensor], others: Iterable[Tensor]) -> dict[str, Tensor]:
        """Each, or a copy if its memory is another's too, so that writing to one changes no other."""
        taken, own = {x._storage for x in others}, {}
        for name, x in tensors.items():
            own[name] = cast(Tensor, copy_in(self._engine, x.numpy())) if x._storage in taken else x
            taken.add(x._storage)
        return own

    def has_room(self, x: Tensor, length: int) -> bool:
        return rows.has_room(x, length)

    def copy_with_room(self, x: Tensor, length: int) -> Tensor:
        return cast(Tensor, rows.copy_with_room(self._engine, x, length))

    def overwrite(self, x: Tensor, place: int | Sequence[int], values: Array) -> Tensor:
        """Gives `x` with its new length. Nothing may read it meanwhile."""
        return cast(Tensor, rows.overwrite_rows(self._engine, x, place, values))

    @staticmethod
    def is_held(x: Tensor) -> bool:
        """Whether an array or a running op has its memory."""
        return rows.is_held(x)
