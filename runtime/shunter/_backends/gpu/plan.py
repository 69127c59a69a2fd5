"""A GPU plan: launches of the kernels in shaders/, cut into pieces that stay within the device's limits."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from shunter._backends.gpu.device import ALIGNMENT, BUFFERS, MORE_BUFFERS, MORE_WORDS, GpuInfo
from shunter._backends.planning import Operand, Slots, round_up
from shunter._codegen import KernelSpec, Source, as_word
from shunter._dtypes import DTYPES, FLOAT32, FLOAT64, INT64, UINT8, DType, Shape
from shunter._errors import LimitError
from shunter._layout import Layout, coalesce
from shunter._native import LONGEST_SUBMISSION_MICROSECONDS, DeviceKernel
from shunter._ops.base import Call, Program
from shunter._sizes.recording import most

_AXES = 4
# Kernels index with int32; the spare bit is for tiles that reach past the edge.
_MOST_ELEMENTS = 2**30
# From this much work on, a kernel is built for the very dtypes and op. Below, one build serves all.
_SPECIALIZED_FROM = 2**20
# The slot of a program's operand that is stored nowhere: each int64 is its own place.
COUNTED = -1
MOST_CONSTANTS = (MORE_WORDS - (3 + _AXES) * MORE_BUFFERS) // 2
# To keep launches short: float32 flops in a microsecond on a slow compute unit, and how many of those are usual.
# Software has no watchdog, and is cut as a card is.
_SLOW_RATES = {"discrete": (100_000, 32), "integrated": (10_000, 16), "software": (100_000, 32)}
_SLOWER_IN = {FLOAT32: 1, FLOAT64: 16}
# What one place of the four axes is worth. Most kernels wait for memory.
_FLOPS_OF_A_PLACE, _FLOPS_BY_KERNEL = 32, {"matmul": 2, "sgemm": 2, "wmma": 1, "sort": 500}


@dataclass(frozen=True, slots=True)
class Place:
    """Where a launch finds an operand: its lowest, first and one past its highest byte in a slot."""

    slot: int
    low: int
    first: int
    high: int
    itemsize: int

    def within(self, x: Operand) -> "Place":
        """Where it is if its slot begins at x's first element."""
        return Place(x.slot, x.offset + self.low, x.offset + self.first, x.offset + self.high, self.itemsize)


class Step(NamedTuple):
    spec: KernelSpec | Callable[[], DeviceKernel]  # or what gives a library's kernel
    groups: int
    places: tuple[Place, ...]
    words: tuple[int, ...]  # those after the operands' starts, which depend on the tensors' offsets
    more_words: tuple[int, ...] = ()  # likewise, of a fused kernel, whose program's operands end `places`
    microseconds: int = 0  # a guess, on the slow side


@dataclass(frozen=True, slots=True)
class Fusion:
    """A program as a fused kernel takes it. Its operands have the task's shape."""

    operands: Sequence[Operand]
    program: Program
    constants: Mapping[str, int]  # the kernel's, which hold the instructions
    numbers: Sequence[int]  # the bits of the program's constants


@dataclass(frozen=True, slots=True)
class Task:
    """One kernel over a whole problem.

    The operands are b0 to b3, or None where unused. They have the same axes, of which the last `own_axes` mean
    something to the kernel, and the last `uncut_axes` must stay whole, so that operands may differ along them.
    `groups` is given a piece's four sizes, and `arguments` where the piece starts along those axes.
    """

    kernel: str
    computed_in: DType
    operands: Sequence[Operand | None]
    groups: Callable[[Shape], int]
    arguments: Callable[[Shape], Sequence[int]] = lambda starts: ()
    opcode: int = 0
    own_axes: int = 0
    uncut_axes: int = 0
    longest_last_axis: int = _MOST_ELEMENTS
    constants: Mapping[str, int] | None = None
    leader: int = 0  # the operand whose memory order the other axes are put in
    row_lengths: Sequence[int] = (1, 1, 1, 1)  # how many elements in a row the kernel takes from each place
    fusion: Fusion | None = None  # its operands count on from b3
    call: Call | None = None  # that it is part of, for a kernel that is checked on small calls of the same kind


class Use(NamedTuple):
    """A build with the dtypes and the opcode that it is launched with. One build may serve many."""

    kernel: str
    spec: KernelSpec | None  # None for a vendor's library
    dtypes: int
    opcode: int
    is_specialized: bool  # whether it is the build for large calls

    @classmethod
    def of_library(cls, task: Task) -> "Use":
        return cls(task.kernel, None, _dtypes_word(task), 0, False)


class Plan(Slots):
    def __init__(self, info: GpuInfo, layouts: Sequence[Layout]) -> None:
        super().__init__(layouts)
        self.info = info
        # The sort's two int64s for each of two entries are the most shared memory that a thread needs.
        self.group_size = 1 << min(256, info.max_workgroup, info.local_memory_bytes // 32).bit_length() - 1
        self.steps: list[Step] = []
        self.uses: dict[Use, Task] = {}  # what has to be checked, each with the first task that needs it
        self.reports = False
        self._peak_bytes = 0

    @property
    def scratch_bytes(self) -> int:
        return most(self._peak_bytes, self.temporary_bytes)

    @property
    def takes_numbers(self) -> set[int]:
        """The operands that only the map kernel reads. It can be given a single value as an argument."""
        slots = set(range(len(self.operands)))
        for step in self.steps:
            is_a_map = isinstance(step.spec, KernelSpec) and step.spec.source.kernel == "map"
            slots -= {x.slot for x in (step.places[BUFFERS - 1 :] if is_a_map else step.places)}
        return slots & {x.slot for step in self.steps for x in step.places}

    @contextmanager
    def passing_temporaries(self) -> Iterator[None]:
        """The room of those made meanwhile is used again afterwards."""
        before = self.temporary_bytes
        yield
        self._peak_bytes, self.temporary_bytes = self.scratch_bytes, before

    def status(self, shape: Shape) -> Operand:
        """Where kernels report bad data, in the slot after the temporaries. A window's 16 bytes hold both int64s."""
        self.reports = True
        return Operand(len(self.operands) + 1, 0, INT64, shape, (0,) * len(shape))

    def can_bind(self, x: Operand, axes: int) -> bool:
        """Whether one window holds what x's last `axes` axes span."""
        low, high = _reach(x.seen_as(x.shape[-axes:], x.strides[-axes:]))
        return high - low <= min(self.info.max_binding_bytes - 2 * ALIGNMENT, _MOST_ELEMENTS * x.dtype.itemsize)

    def specializes(self, kernel: str, size: int) -> bool:
        return size >= _SPECIALIZED_FROM

    def add(self, task: Task) -> None:
        out, fusion = task.operands[-1], task.fusion
        assert out
        # Every binding has to be valid, so an unused one is the output's first element.
        unused = out.seen_as(out.shape, (0,) * len(out.shape))
        dtypes, opcode = _dtypes_word(task), int(task.opcode)
        constants = {"GROUP": self.group_size} | {name: int(x) for name, x in (task.constants or {}).items()}
        is_specialized = self.specializes(task.kernel, most((task.operands[0] or out).size, out.size))
        if fusion or is_specialized:
            constants |= {"KNOWN_DTYPES": dtypes, "KNOWN_OPCODE": opcode}
        stores_float64 = out.dtype == FLOAT64 and task.computed_in != FLOAT64
        source = Source(task.kernel, task.computed_in, stores_float64, fused=bool(fusion))
        spec = KernelSpec(source, (*constants.items(), *(fusion.constants.items() if fusion else ())))
        # A fused kernel has one build for all sizes, unless its constants differ.
        is_specialized = constants.get("ITEMS", 1) > 1 if fusion else is_specialized
        self.uses.setdefault(Use(task.kernel, spec, dtypes, opcode, is_specialized), task)
        everything = [*(x or unused for x in task.operands), *(fusion.operands if fusion else ())]
        for whole in _with_four_axes(everything, task):
            for starts, operands in self._pieces(task, (0,) * _AXES, whole):
                shape = operands[0].shape
                words = (*shape, *_strides(operands[:BUFFERS]), dtypes, opcode, *task.arguments(starts))
                # An operand that counts is bound to the output, like any that is unused.
                bound = [operands[BUFFERS - 1] if x.slot == COUNTED else x for x in operands]
                places = tuple(map(_place, _with_rows(bound, task)))
                more_words = _more_words(operands[BUFFERS:], fusion.numbers) if fusion else ()
                self.steps.append(
                    Step(spec, task.groups(shape), places, words, more_words, self._microseconds(task, shape))
                )

    def include(self, other: "Plan", operands: Sequence[Operand]) -> None:
        """Adds the steps of another plan, whose own operands are these."""
        with self.passing_temporaries():
            slots = [*operands, self.temporary(UINT8, (other.scratch_bytes,))]
        slots += [self.status(())] if other.reports else []
        for step in other.steps:
            self.steps.append(step._replace(places=tuple(x.within(slots[x.slot]) for x in step.places)))
        for use, task in other.uses.items():
            self.uses.setdefault(use, task)

    def _microseconds(self, task: Task, shape: Shape) -> int:
        if task.kernel in ("take", "scatter"):  # whose axes are those of places that they might touch
            flops = task.groups(shape) * self.group_size * _FLOPS_OF_A_PLACE
        elif task.kernel == "attention":
            flops = math.prod(shape) * 4 * (task.row_lengths[0] + task.row_lengths[1])
        else:
            flops = math.prod(shape) * _FLOPS_BY_KERNEL.get(task.kernel, _FLOPS_OF_A_PLACE)
        rate, usual_units = _SLOW_RATES[self.info.kind]
        units = self.info.compute_units if self.info.kind != "software" else 0
        return flops * _SLOWER_IN.get(task.computed_in, 4) // (rate * (units or usual_units))

    def _pieces(self, task: Task, starts: Shape, operands: list[Operand]) -> Iterator[tuple[Shape, list[Operand]]]:
        axis = self._axis_to_cut(task, operands)
        if axis is None:
            yield starts, operands
            return
        size = operands[0].shape[axis]
        half = round_up(size // 2, 256 if size > 512 else 1)  # so that pieces stay aligned
        for start, length in ((0, half), (half, size - half)):
            moved = (*starts[:axis], starts[axis] + start, *starts[axis + 1 :])
            yield from self._pieces(task, moved, [x.part(axis, start, length) for x in operands])

    def _axis_to_cut(self, task: Task, operands: list[Operand]) -> int | None:
        shape = operands[0].shape
        axes = [axis for axis in range(_AXES - task.uncut_axes) if shape[axis] > 1]
        if shape[-1] > task.longest_last_axis and not task.uncut_axes:
            return _AXES - 1
        groups = task.groups(shape)
        if too_wide := next((x for x in _with_rows(operands, task) if not self.can_bind(x, _AXES + 1)), None):
            axis = max(axes, key=lambda axis: shape[axis] * abs(too_wide.strides[axis]), default=None)
            if axis is not None and too_wide.strides[axis]:
                return axis
        elif groups <= min(self.info.max_workgroup_count, _MOST_ELEMENTS // 1024) and most(*shape) <= _MOST_ELEMENTS:
            if self._microseconds(task, shape) <= LONGEST_SUBMISSION_MICROSECONDS:
                return None
            shared = (axis for axis in axes if task.groups((*shape[:axis], 1, *shape[axis + 1 :])) < groups)
            return max(shared, key=shape.__getitem__, default=None)
        elif axes:

            def helps(axis: int) -> bool:
                return max(shape) > _MOST_ELEMENTS or task.groups((*shape[:axis], 1, *shape[axis + 1 :])) < groups

            return max(axes, key=lambda axis: (helps(axis), shape[axis]))
        raise LimitError(f"needs more at once than the {self.info.max_binding_bytes} bytes that the device can bind")


def two_words(value: int) -> tuple[int, int]:
    """An int64's low and high half, as int32s."""
    return as_word(value), as_word(value >> 32)


def _dtypes_word(task: Task) -> int:
    out = task.operands[-1]
    assert out
    return sum(DTYPES.index((x or out).dtype) << 4 * position for position, x in enumerate(task.operands))


def _padded(words: Sequence[int], length: int) -> tuple[int, ...]:
    return (*words, *[0] * (length - len(words)))


def _strides(operands: Sequence[Operand]) -> list[int]:
    return [
        stride // x.dtype.itemsize if size > 1 else int(stride == x.dtype.itemsize)
        for x in operands
        for size, stride in zip(x.shape, x.strides, strict=True)
    ]


def _more_words(operands: Sequence[Operand], numbers: Sequence[int]) -> tuple[int, ...]:
    firsts = _padded([x.offset // x.dtype.itemsize for x in operands], MORE_BUFFERS)
    halves = [word for number in (*firsts, *numbers) for word in two_words(number)]
    return _padded((*_padded(_strides(operands), _AXES * MORE_BUFFERS), *halves), MORE_WORDS - MORE_BUFFERS)


def _reach(x: Operand) -> tuple[int, int]:
    spans = [max(0, size - 1) * stride for size, stride in zip(x.shape, x.strides, strict=True)]
    return sum(min(0, span) for span in spans), sum(max(0, span) for span in spans) + x.dtype.itemsize


def _with_rows(operands: list[Operand], task: Task) -> Iterator[Operand]:
    for x, length in zip(operands, (*task.row_lengths, *[1] * MORE_BUFFERS), strict=False):
        yield x.seen_as((*x.shape, length), (*x.strides, x.dtype.itemsize))


def _place(x: Operand) -> Place:
    low, high = _reach(x)
    return Place(x.slot, x.offset + low, x.offset, x.offset + high, x.dtype.itemsize)


def _with_four_axes(operands: list[Operand], task: Task) -> Iterator[list[Operand]]:
    """Merges the axes that are not the kernel's own. Of those still too many, the shortest are walked here."""
    free, leader = len(operands[0].shape) - task.own_axes, operands[task.leader]
    order = sorted(range(free), key=lambda axis: -abs(leader.strides[axis]))
    shape, strides = coalesce(
        [leader.shape[axis] for axis in order], [[x.strides[axis] for axis in order] for x in operands]
    )
    padding = max(0, _AXES - task.own_axes - len(shape))
    operands = [
        x.seen_as((1,) * padding + shape + x.shape[free:], (0,) * padding + steps + x.strides[free:])
        for x, steps in zip(operands, strides, strict=True)
    ]
    rank = len(operands[0].shape)
    walked = sorted(range(len(shape)), key=shape.__getitem__)[: rank - _AXES] if rank > _AXES else []
    kept = [axis for axis in range(rank) if axis not in walked]
    for position in itertools.product(*(range(shape[axis]) for axis in walked)):
        parts = operands
        for axis, start in zip(walked, position, strict=True):
            parts = [x.part(axis, start, 1) for x in parts]
        yield [x.permuted(kept) for x in parts]
