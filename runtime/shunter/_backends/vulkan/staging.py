"""Transfers, in pieces through a few mapped buffers, so that the host copies one piece while the bus moves another."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from shunter._backends.interface import Completion
from shunter._backends.vulkan.api import ffi, lib
from shunter._backends.vulkan.memory import Buffer, Memory
from shunter._backends.vulkan.queue import Queue, Submission, barrier_for_host

PIECE_BYTES = 4 << 20
_STAGES = 4
_MOST_INLINE_BYTES = 65536  # that a command buffer can carry itself


@dataclass(slots=True)
class _Stage:
    buffer: Buffer
    view: memoryview
    last_use: Submission | None = None


@dataclass(frozen=True, slots=True)
class _Pieces:
    submissions: list[Submission]

    def done(self) -> bool:
        return all(submission.done() for submission in self.submissions)

    def wait(self) -> int:
        return sum(submission.wait() for submission in self.submissions)


class Staging:
    def __init__(self, memory: Memory, queue: Queue) -> None:
        self._queue = queue
        # Made now, since a full device is emptied through them.
        self._stages = deque(_Stage(*memory.allocate_mapped(PIECE_BYTES)) for _ in range(_STAGES))

    def write(self, buffer: Buffer, source: memoryview) -> Completion:
        if len(source) <= _MOST_INLINE_BYTES and len(source) % 4 == 0:  # so it never waits for a stage
            batch = self._queue.begin()
            lib.vkCmdUpdateBuffer(batch.commands, buffer.handle, 0, len(source), bytes(source))
            return self._queue.submit(batch)
        submissions = []
        for start in range(0, len(source), PIECE_BYTES):
            piece, stage = source[start : start + PIECE_BYTES], self._free_stage()
            stage.view[: len(piece)] = piece
            batch = self._queue.begin()
            _copy(batch.commands, stage.buffer, 0, buffer, start, len(piece))
            stage.last_use = self._queue.submit(batch)
            submissions.append(stage.last_use)
        return _Pieces(submissions)

    def read(self, buffer: Buffer, target: memoryview) -> Completion:
        submissions = []
        arriving: deque[tuple[Submission, _Stage, memoryview]] = deque()
        for start in range(0, len(target), PIECE_BYTES):
            if len(arriving) == _STAGES:
                _unload(*arriving.popleft())
            piece, stage = target[start : start + PIECE_BYTES], self._free_stage()
            batch = self._queue.begin()
            _copy(batch.commands, buffer, start, stage.buffer, 0, len(piece))
            barrier_for_host(batch.commands)
            stage.last_use = self._queue.submit(batch)
            submissions.append(stage.last_use)
            arriving.append((stage.last_use, stage, piece))
        for entry in arriving:
            _unload(*entry)
        return _Pieces(submissions)

    def _free_stage(self) -> _Stage:
        self._stages.rotate()
        stage = self._stages[0]
        if stage.last_use:
            stage.last_use.wait()
        return stage


def _copy(commands: Any, source: Buffer, source_start: int, target: Buffer, target_start: int, size: int) -> None:
    region = ffi.new("VkBufferCopy *", (source_start, target_start, size))
    lib.vkCmdCopyBuffer(commands, source.handle, target.handle, 1, region)


def _unload(submission: Submission, stage: _Stage, piece: memoryview) -> None:
    submission.wait()
    piece[:] = stage.view[: len(piece)]
