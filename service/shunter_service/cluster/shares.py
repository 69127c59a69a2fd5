"""How many rows each worker should hold."""

from collections.abc import Sequence


def shares(rows: int, speeds: Sequence[float], rooms: Sequence[int]) -> list[int]:
    """Rows in proportion to speed, so that all finish together, but for those that have no room for so many.

    They add up to less than `rows` only if the rooms do.
    """
    given = [0] * len(speeds)
    # Those that fill up first come first, and what they cannot take is divided among the rest.
    order = sorted(range(len(speeds)), key=lambda worker: rooms[worker] / speeds[worker])
    for position, worker in enumerate(order):
        rest = order[position + 1 :]
        fair = round(rows * speeds[worker] / (speeds[worker] + sum(speeds[other] for other in rest)))
        given[worker] = min(rooms[worker], max(fair, rows - sum(rooms[other] for other in rest)))
        rows -= given[worker]
    return given
