"""Submissions: each is one command buffer, timed by the device, whose parts are reused once it is done."""

import threading
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import vulkan as vk

from shunter._backends.vulkan.api import NULL, VulkanError, check, create, ffi, lib, structure
from shunter._backends.vulkan.physical import PhysicalDevice
from shunter._profiling.clock import system_clock

_MOST_PENDING = 256
_WAIT_NANOSECONDS = 100_000_000  # between which Python can handle a signal
_STAGES = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_WRITES = vk.VK_ACCESS_SHADER_WRITE_BIT | vk.VK_ACCESS_TRANSFER_WRITE_BIT
_READS = vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_UNIFORM_READ_BIT | vk.VK_ACCESS_TRANSFER_READ_BIT
_FOR_DEVICE = structure("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=_READS | _WRITES)
_FOR_HOST = structure("VkMemoryBarrier", srcAccessMask=_WRITES, dstAccessMask=vk.VK_ACCESS_HOST_READ_BIT)
_ONCE = structure("VkCommandBufferBeginInfo", flags=vk.VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT)
_AS_UINT64 = vk.VK_QUERY_RESULT_64_BIT
# A timestamp at this stage waits for all earlier work, so time spent in line is not counted.
_LAST_STAGE = vk.VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT


def barrier(commands: Any) -> None:
    """What follows waits for all that came before, earlier submissions too, and sees what it wrote."""
    lib.vkCmdPipelineBarrier(commands, _STAGES, _STAGES, 0, 1, _FOR_DEVICE, 0, NULL, 0, NULL)


def barrier_for_host(commands: Any) -> None:
    lib.vkCmdPipelineBarrier(commands, _STAGES, vk.VK_PIPELINE_STAGE_HOST_BIT, 0, 1, _FOR_HOST, 0, NULL, 0, NULL)


@dataclass(frozen=True, slots=True)
class Batch:
    """What one submission has to itself until it is done."""

    commands: Any
    submit_info: Any
    fence: Any  # a pointer to it
    timestamps: Any  # a pool of two queries; None where the queue has no timer
    descriptor_sets: dict[object, list[Any]] = field(default_factory=dict)  # by their layout, each as a pointer


def _has_no_answer(result: int) -> bool:
    """Whether the driver is not ready to answer, or lacks the memory to. Neither harms the work."""
    try:
        return bool(check(result))
    except VulkanError as error:
        if not error.is_full:
            raise
        return True


class Submission:
    """Once it knows its ticks it leaves the batch alone, so any thread may ask while the batch is reused."""

    __slots__ = ("_lock", "_queue", "_started", "_ticks", "batch")

    def __init__(self, queue: "Queue", batch: Batch) -> None:
        self._queue, self.batch = queue, batch
        self._lock = threading.Lock()
        self._started = time.perf_counter()
        self._ticks = 0

    def done(self) -> bool:
        if not self._ticks and self._lock.acquire(blocking=False):
            try:
                self._collect(0)
            finally:
                self._lock.release()
        return bool(self._ticks)

    def wait(self) -> int:
        with self._lock:
            while not self._ticks:
                self._collect(_WAIT_NANOSECONDS)
        return self._ticks

    def _collect(self, nanoseconds: int) -> None:
        queue, batch = self._queue, self.batch
        if not self._ticks and not _has_no_answer(lib.vkWaitForFences(queue.device, 1, batch.fence, True, nanoseconds)):
            seconds = queue.timed_seconds(batch)
            self._ticks = max(1, queue.clock.ticks(time.perf_counter() - self._started if seconds is None else seconds))


class Queue:
    def __init__(self, physical: PhysicalDevice, device: Any) -> None:
        self.device, self.clock = device, system_clock()
        self._timestamp_range = 1 << physical.timestamp_bits
        self._timestamp_seconds: float = physical.limits.timestampPeriod / 1e9 if physical.timestamp_bits else 0.0
        handle = ffi.new("VkQueue *")
        lib.vkGetDeviceQueue(device, physical.queue_family, 0, handle)
        self._handle = handle[0]
        self._pool = create(
            "CommandPool",
            device,
            flags=vk.VK_COMMAND_POOL_CREATE_TRANSIENT_BIT | vk.VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
            queueFamilyIndex=physical.queue_family,
        )
        self._pending: deque[Submission] = deque()  # oldest first; those that are done wait here to be reused
        # There is always one, since a full device is emptied by submissions.
        self._unused = [self._new_batch()]

    def begin(self) -> Batch:
        """A batch to record into, whose work comes after all that was submitted."""
        batch = self._free_batch()
        try:
            check(lib.vkResetFences(self.device, 1, batch.fence))
            check(lib.vkBeginCommandBuffer(batch.commands, _ONCE))
        except VulkanError:
            self.abandon(batch)
            raise
        barrier(batch.commands)
        if batch.timestamps is not None:
            lib.vkCmdResetQueryPool(batch.commands, batch.timestamps, 0, 2)
            lib.vkCmdWriteTimestamp(batch.commands, _LAST_STAGE, batch.timestamps, 0)
        return batch

    def submit(self, batch: Batch) -> Submission:
        if batch.timestamps is not None:
            lib.vkCmdWriteTimestamp(batch.commands, _LAST_STAGE, batch.timestamps, 1)
        try:
            check(lib.vkEndCommandBuffer(batch.commands))
            submission = Submission(self, batch)
            check(lib.vkQueueSubmit(self._handle, 1, batch.submit_info, batch.fence[0]))
        except VulkanError:
            self.abandon(batch)
            raise
        self._pending.append(submission)
        if batch.timestamps is None:
            submission.wait()  # the wall clock tells the time only to one who sees the work end
        return submission

    def abandon(self, batch: Batch) -> None:
        """Takes back one that will not be submitted."""
        lib.vkResetCommandBuffer(batch.commands, 0)
        self._unused.append(batch)

    def synchronize(self) -> None:
        for submission in self._pending:
            submission.wait()

    def timed_seconds(self, batch: Batch) -> float | None:
        """Of a batch that is done; None if the device does not tell."""
        if batch.timestamps is None:
            return None
        stamps = ffi.new("uint64_t[2]")
        if _has_no_answer(lib.vkGetQueryPoolResults(self.device, batch.timestamps, 0, 2, 16, stamps, 8, _AS_UINT64)):
            return None
        return int(stamps[1] - stamps[0]) % self._timestamp_range * self._timestamp_seconds

    def _free_batch(self) -> Batch:
        pending = self._pending
        if self._unused:
            return self._unused.pop()
        if len(pending) < _MOST_PENDING and not (pending and pending[0].done()):
            try:
                return self._new_batch()
            except VulkanError as error:
                if not (error.is_full and pending):
                    raise
        pending[0].wait()
        return pending.popleft().batch

    def _new_batch(self) -> Batch:
        commands, timestamps = ffi.new("VkCommandBuffer *"), None
        info = structure("VkCommandBufferAllocateInfo", commandPool=self._pool, commandBufferCount=1)
        with ExitStack() as on_error:
            check(lib.vkAllocateCommandBuffers(self.device, info, commands))
            on_error.callback(lib.vkFreeCommandBuffers, self.device, self._pool, 1, commands)
            if self._timestamp_seconds:
                timestamps = create("QueryPool", self.device, queryType=vk.VK_QUERY_TYPE_TIMESTAMP, queryCount=2)
                on_error.callback(lib.vkDestroyQueryPool, self.device, timestamps, NULL)
            fence = create("Fence", self.device)
            on_error.pop_all()
        submit_info = structure("VkSubmitInfo", commandBufferCount=1, pCommandBuffers=commands)
        return Batch(commands[0], submit_info, ffi.new("VkFence *", fence), timestamps)
