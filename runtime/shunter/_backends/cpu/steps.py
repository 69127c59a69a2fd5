"""Writes a plan as the flat list of integers that native/steps/ reads. Fields go in the order of the C++ members."""

from collections.abc import Sequence
from enum import IntEnum, auto
from typing import Any

from shunter._backends.cpu.target import Target
from shunter._backends.planning import Operand, Slots
from shunter._dtypes import DTYPES
from shunter._layout import Layout


class StepKind(IntEnum):
    ELEMENTWISE = 0
    MATMUL = auto()
    SEARCH = auto()
    PACK = auto()
    SKETCH = auto()
    FOLD = auto()
    SOFTMAX = auto()
    SELECT = auto()
    TAKE = auto()
    NORM = auto()
    ATTENTION = auto()
    FINISH = auto()


class PlanWriter(Slots):
    def __init__(self, target: Target, threads: int, layouts: Sequence[Layout]) -> None:
        super().__init__(layouts)
        self.target = target
        self.threads = threads
        self._steps: list[int] = []

    def threads_for(self, elements: int) -> int:
        """For a lesser step of a plan, which should not wake the pool for a few elements."""
        return self.threads if elements >= 4096 else 1

    def add(self, kind: StepKind, threads: int, *fields: Any) -> None:
        self._write((kind, threads, *fields))

    def words(self) -> list[int]:
        return [len(self.operands), self.temporary_bytes, *self._steps]

    def _write(self, field: Any) -> None:
        """A tuple is its fields in a row; a list has its length in front."""
        if isinstance(field, int):
            self._steps.append(int(field))
        elif isinstance(field, Operand):
            self._write((field.slot, field.offset, field.dtype, list(field.strides)))
        elif isinstance(field, list | tuple):
            if isinstance(field, list):
                self._steps.append(len(field))
            for item in field:
                self._write(item)
        else:
            self._steps.append(DTYPES.index(field))
