"""Transfers, in pieces through a few mapped buffers, so that the host copies one piece while the bus moves another."""

from collections import deque
from dataclasses import dataclass

from shunter._backends.interface import Completion
from shunter._backends.vulkan.memory import Buffer, Memory
from shunter._native import MOST_WRITTEN_BYTES, VulkanQueue

PIECE_BYTES = 4 << 20
_STAGES = 4


@dataclass(slots=True)
class _Stage:
    buffer: Buffer
    view: memoryview
    last_use: Completion | None = None


@dataclass(frozen=True, slots=True)
class _Pieces:
    copies: list[Completion]

    def done(self) -> bool:
        return all(copy.done() for copy in self.copies)

    def wait(self) -> int:
        return sum(copy.wait() for copy in self.copies)


class Staging:
    def __init__(self, memory: Memory, queue: VulkanQueue) -> None:
        self._queue = queue
        # Made now, since a full device is emptied through them.
        self._stages = deque(_Stage(*memory.allocate_mapped(PIECE_BYTES)) for _ in range(_STAGES))

    def write(self, buffer: Buffer, source: memoryview) -> Completion:
        if len(source) <= MOST_WRITTEN_BYTES and len(source) % 4 == 0:  # so it never waits for a stage
            return self._queue.write(buffer.bindable, bytes(source))
        copies: list[Completion] = []
        for start in range(0, len(source), PIECE_BYTES):
            piece, stage = source[start : start + PIECE_BYTES], self._free_stage()
            stage.view[: len(piece)] = piece
            stage.last_use = self._queue.copy(stage.buffer.bindable, 0, buffer.bindable, start, len(piece), False)
            copies.append(stage.last_use)
        return _Pieces(copies)

    def read(self, buffer: Buffer, target: memoryview) -> Completion:
        copies: list[Completion] = []
        arriving: deque[tuple[Completion, _Stage, memoryview]] = deque()
        for start in range(0, len(target), PIECE_BYTES):
            if len(arriving) == _STAGES:
                _unload(*arriving.popleft())
            piece, stage = target[start : start + PIECE_BYTES], self._free_stage()
            stage.last_use = self._queue.copy(buffer.bindable, start, stage.buffer.bindable, 0, len(piece), True)
            copies.append(stage.last_use)
            arriving.append((stage.last_use, stage, piece))
        for entry in arriving:
            _unload(*entry)
        return _Pieces(copies)

    def _free_stage(self) -> _Stage:
        self._stages.rotate()
        stage = self._stages[0]
        if stage.last_use:
            stage.last_use.wait()
        return stage


def _unload(copy: Completion, stage: _Stage, piece: memoryview) -> None:
    copy.wait()
    piece[:] = stage.view[: len(piece)]
