"""How the kernels that work along the last axis share its lines out among threads."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from shunter._backends.gpu.elementwise import dense_copy
from shunter._backends.gpu.plan import Plan
from shunter._backends.planning import Operand, divide_up, round_up
from shunter._dtypes import DType, Shape
from shunter._sizes.recording import least, most

# A chain is the elements of a line that one thread takes.
QUAD = 4  # of them are loaded together
_USUAL_CHAIN = 32  # a longer one is worth a second launch, if the device is not full
_SHORTEST_CHAIN_OF_A_PART = 16
_LONGEST_CHAIN = 8192
_LOOP_ITERATIONS_FOR_EACH_ELEMENT = 32  # at most, in all passes together and if nothing is unrolled
_WARP, _LANES_OF_A_CACHE_LINE = 32, 8
_THREADS_FOR_EACH_UNIT, _USUAL_UNITS = 1024, 32  # what it takes to keep the memory busy
_MOST_PARTS = 2**16  # of a line, in one launch
_SHORTEST_SEGMENT = 1024  # that is worth a launch; a line that cannot bind so much is copied


def power_of_two_from(size: int) -> int:
    return 1 << (size - 1).bit_length()


def wanted_threads(plan: Plan) -> int:
    return (plan.info.compute_units or _USUAL_UNITS) * _THREADS_FOR_EACH_UNIT


def longest_chain(plan: Plan, iterations: int = _LOOP_ITERATIONS_FOR_EACH_ELEMENT) -> int:
    """Within the device's limit on loops, if each element takes so many iterations."""
    return max(1, min(_LONGEST_CHAIN, plan.info.longest_loop // iterations) // QUAD) * QUAD


def in_chunks(x: Operand, chunk: int) -> Iterator[tuple[int, Operand]]:
    """x's last axis as chunks by places: the whole chunks and then the rest, each with its first chunk's number."""
    whole, rest = divmod(x.shape[-1], chunk)
    for first, count, length in ((0, whole, chunk), (whole, 1, rest)):
        if count and length:
            part = x.part(-1, first * chunk, count * length)
            yield (
                first,
                part.seen_as((*x.shape[:-1], count, length), (*x.strides[:-1], chunk * x.strides[-1], x.strides[-1])),
            )


def has_bindable_lines(plan: Plan, x: Operand, length: int = _SHORTEST_SEGMENT) -> bool:
    return plan.can_bind(x.part(-1, 0, least(length, x.shape[-1])), 1)


def with_bindable_lines(plan: Plan, x: Operand, length: int = _SHORTEST_SEGMENT) -> Operand:
    """x, or a dense copy if `length` places of its last axis lie too far apart for one window."""
    return x if has_bindable_lines(plan, x, length) else dense_copy(plan, x, x.dtype)


def lines_side_by_side(x: Operand) -> int:
    """How many lines have an element between two neighbours of one."""
    return math.prod(size for size, step in zip(x.shape, x.strides, strict=True) if 0 < abs(step) < abs(x.strides[-1]))


def enough_lanes(length: int, usual_chain: int) -> int:
    """Few, since each has to find its line and join the others; but those of a short line read a whole cache line."""
    return power_of_two_from(
        most(least(_LANES_OF_A_CACHE_LINE, divide_up(length, QUAD)), divide_up(length, usual_chain))
    )


@dataclass(frozen=True, slots=True)
class Lanes:
    """The threads that share a line, as in shaders/common/lanes.h."""

    count: int
    are_neighbours: bool

    @classmethod
    def of(cls, plan: Plan, x: Operand, usual_chain: int = _USUAL_CHAIN) -> "Lanes":
        beside = lines_side_by_side(x)
        widest = most(1, plan.group_size // least(_WARP, power_of_two_from(beside)))
        return cls(least(widest, enough_lanes(x.shape[-1], usual_chain)), beside == 1)

    @property
    def arguments(self) -> tuple[int, int]:
        return self.count, int(self.are_neighbours)

    def groups(self, plan: Plan, parts: int = 1) -> Callable[[Shape], int]:
        return lambda shape: divide_up(math.prod(shape[:3]) * parts * self.count, plan.group_size)


@dataclass(frozen=True, slots=True)
class Split:
    """A line in parts of `chunk` places, as in shaders/common/parts.h.

    One launch takes a segment of it, which is all of it unless that passes the device's limits.
    """

    lanes: Lanes
    length: int
    segment: int
    chunk: int

    @classmethod
    def of(cls, plan: Plan, operands: Sequence[Operand], most_chain: int) -> "Split":
        """Into as many parts as fill the device. The first operand's memory order counts."""
        lanes, (*outer, length) = Lanes.of(plan, operands[0], min(_USUAL_CHAIN, most_chain)), operands[0].shape
        most_parts, longest = min(_MOST_PARTS, plan.info.max_workgroup_count), lanes.count * most_chain
        segment = least(length, most_parts * longest)
        while not all(has_bindable_lines(plan, x, segment) for x in operands):
            segment = power_of_two_from(segment) // 2
        parts = divide_up(segment, longest)
        if segment > lanes.count * _USUAL_CHAIN:
            filling = wanted_threads(plan) // (math.prod(outer) * lanes.count)
            parts = most(parts, least(filling, segment // (lanes.count * _SHORTEST_CHAIN_OF_A_PART), most_parts))
        return cls.into(parts, lanes, length, segment)

    @classmethod
    def into(cls, parts: int, lanes: Lanes, length: int, segment: int) -> "Split":
        """Each segment in at most so many parts."""
        return cls(lanes, length, segment, round_up(divide_up(segment, parts), QUAD * lanes.count))

    @property
    def parts(self) -> int:
        whole, rest = divmod(self.length, self.segment)
        return whole * divide_up(self.segment, self.chunk) + divide_up(rest, self.chunk)

    @property
    def arguments(self) -> tuple[int, int, int]:
        return *self.lanes.arguments, self.chunk

    def segments(self) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
        """The start and size of each, among the places and among the parts."""
        start = first_part = 0
        while start < self.length:
            size = least(self.segment, self.length - start)
            parts = divide_up(size, self.chunk)
            yield (start, size), (first_part, parts)
            start, first_part = start + size, first_part + parts


def room_for_parts(plan: Plan, lanes: Lanes, dtype: DType, shape: Shape) -> Operand:
    """For the results of parts. Short lines of them lie side by side if the lines that they come from do."""
    *outer, count = shape
    room = plan.temporary(dtype, (count, *outer))
    across = room.with_axis_last(0)
    return across if not lanes.are_neighbours and count < _WARP and plan.can_bind(across, 1) else room.densely(shape)
