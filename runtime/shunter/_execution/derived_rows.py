"""Changing a resident tensor's rows, and with them the same rows of what is kept of it, such as their norms."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from shunter._dtypes import Array
from shunter._errors import ShunterError
from shunter._execution.derived import KeptValue, Source, evaluate, keep, kept_from
from shunter._execution.rows import copy_with_room, has_room, overwrite_rows
from shunter._execution.tensors import copy_in
from shunter._native import Handle
from shunter._scheduling.derived import for_rows

if TYPE_CHECKING:
    from shunter._execution.engine import Engine


def patch_rows(engine: Engine, x: Handle, place: int | Sequence[int], rows: Array) -> Handle:
    """As `overwrite_rows`. A kept value whose rows each come of one row of `x` follows, and the others are stale."""
    # Fewer rows may be summed in another order.
    values = kept_from(x) if rows.size and not engine.options.deterministic else []
    grown = overwrite_rows(engine, x, place, rows)
    for value in values:
        with suppress(ShunterError):  # It was evicted, or there is no room. The next run computes it.
            _follow(engine, value, x, grown, place, rows)
    return grown


def _follow(
    engine: Engine, value: KeptValue, x: Handle, grown: Handle, place: int | Sequence[int], rows: Array
) -> None:
    length, tensor = grown._layout.shape[0], value.tensor
    part, whole = (for_rows(value.recipe, x._layout, count) for count in (len(rows), length))
    if not (part and whole):
        return
    changed = engine.memory.read(evaluate(engine, part, value.constants, [copy_in(engine, rows)], value.selector))
    if not has_room(tensor, length):
        tensor = copy_with_room(engine, tensor, length)
    tensor = overwrite_rows(engine, tensor, place, changed)
    keep(value._replace(recipe=whole, tensor=tensor, sources=[Source.of(grown)]), grown)
