"""CuPy's `runtime`, `driver` and `nvrtc` modules and its streams, over a Machine.

Their public names, parameters and constants are CuPy's own; test_cupy_calls.py holds them to that.
"""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace

from tests.cuda.shim.host_compiler import CompileError, compile_for_host
from tests.cuda.shim.machine import Queue, require

_ILLEGAL_ADDRESS = 700


class StatusError(RuntimeError):
    def __init__(self, status, text=""):
        super().__init__(f"status {status} {text}")
        self.status = status


@dataclass
class _Event:
    card: int
    timed: bool
    queue: Queue | None = None
    count: int = 0
    stamp: list | None = None

    @property
    def done(self):
        return not self.queue or self.queue.finished >= self.count


class Runtime:
    CUDA_R_32F, CUDA_R_64F, CUDA_R_16F = 0, 1, 2
    memcpyHostToDevice, memcpyDeviceToHost = 1, 2
    eventDisableTiming = 2
    hostAllocDefault = 0
    memoryTypeDevice, memoryTypeManaged = 2, 3

    class CUDARuntimeError(StatusError):
        pass

    def __init__(self, machine):
        self._machine = machine

    def _report_fault(self):
        if self._machine.fault:
            raise self.CUDARuntimeError(_ILLEGAL_ADDRESS, self._machine.fault)

    def check_status(self, status):
        if status:
            raise self.CUDARuntimeError(status)

    def driverGetVersion(self):
        return self._machine.driver_version

    def getDeviceCount(self):
        self.check_status(35 if self._machine.driver_version < 13000 else 0 if self._machine.cards else 100)
        return len(self._machine.cards)

    def getDeviceProperties(self, device):
        return self._machine.cards[device]

    def setDevice(self, device):
        self._machine.thread.context = device + 1
        self._machine.contexts.add(device)

    def memGetInfo(self):
        self.check_status(46 if self._machine.is_held_by_another else 0)
        return self._machine.free_bytes, self._machine.cards[self._machine.current_card]["totalGlobalMem"]

    def malloc(self, size):
        self._machine.unsafe_call()
        self._report_fault()
        if size > self._machine.free_bytes:
            raise self.CUDARuntimeError(2)
        self._machine.free_bytes -= size
        return self._machine.allocate(size, self._machine.current_card)

    def free(self, ptr):
        self._machine.unsafe_call()
        self._machine.free_bytes += self._machine.release(ptr).bytes.size

    def hostAlloc(self, size, flags):
        return self._machine.allocate(size, None)

    def memcpyAsync(self, dst, src, size, kind, stream):
        machine, queue = self._machine, self._machine.own(stream)
        to, origin = (queue.card, None) if kind == self.memcpyHostToDevice else (None, queue.card)

        def copy():
            machine.bytes_at(dst, size, to)[:] = machine.bytes_at(src, size, origin)

        queue.waiting.append(copy)
        if machine.copies_hurry:
            queue.run_until(queue.end)

    def streamSynchronize(self, stream):
        queue = self._machine.own(stream)
        queue.run_until(queue.end)
        self._report_fault()

    def pointerGetAttributes(self, ptr):
        for found in self._machine.allocations.values():
            if found.card is not None and 0 <= ptr - found.address < found.bytes.size:
                return SimpleNamespace(type=self.memoryTypeDevice, device=found.card)
        return SimpleNamespace(type=0, device=-2)

    def streamWaitEvent(self, stream, event, flags=0):
        other, count = self._machine.own(event).queue, self._machine.own(event).count
        if other and stream not in self._machine.streams_that_never_wait:
            self._machine.stream(stream).waiting.append(lambda: other.run_until(count))

    def eventCreate(self):
        return self.eventCreateWithFlags(0)

    def eventCreateWithFlags(self, flags):
        return self._machine.keep(_Event(self._machine.current_card, timed=not flags & self.eventDisableTiming))

    def eventRecord(self, event, stream):
        machine, record, queue, stamp = self._machine, self._machine.own(event), self._machine.stream(stream), []

        def reach():
            machine.nanoseconds += 1000
            stamp.append(machine.nanoseconds)

        queue.waiting.append(reach)
        record.queue, record.count, record.stamp = queue, queue.end, stamp

    def eventQuery(self, event):
        return _ILLEGAL_ADDRESS if self._machine.fault else 0 if self._machine.own(event).done else 600

    def eventSynchronize(self, event):
        self._machine.unsafe_call()
        if (record := self._machine.own(event)).queue:
            record.queue.run_until(record.count)
        self._report_fault()

    def eventElapsedTime(self, start, end):
        first, last = self._machine.own(start), self._machine.own(end)
        require(first.timed and last.timed and first.stamp and last.stamp, "these events have no time yet")
        return (last.stamp[0] - first.stamp[0]) / 1e6


class Driver:
    class CUDADriverError(StatusError):
        pass

    def __init__(self, machine):
        self._machine = machine

    def get_build_version(self):
        return 13000

    def ctxGetCurrent(self):
        return self._machine.thread.context

    def ctxSetCurrent(self, ctx):
        self._machine.thread.context = ctx

    def moduleLoadData(self, image):
        name, path = image.decode().split("\n")
        return self._machine.keep(SimpleNamespace(card=self._machine.current_card, name=name, code=ctypes.CDLL(path)))

    def moduleGetFunction(self, module, funcname):
        found = self._machine.own(module)
        entry = ctypes.cast(found.code[funcname], ctypes.c_void_p)
        shared = ctypes.addressof(ctypes.c_void_p.in_dll(found.code, "shim_shared_memory"))
        return self._machine.keep(SimpleNamespace(card=found.card, name=found.name, entry=entry, shared=shared))


class Nvrtc:
    class NVRTCError(StatusError):
        pass

    def __init__(self, machine):
        self._machine = machine

    def getVersion(self):
        if not self._machine.has_nvrtc:
            raise RuntimeError('Failure finding "libnvrtc.so"')
        return 13, 0

    def getSupportedArchs(self):
        return 75, 80, 86, 89, 90

    def createProgram(self, src, name, headers, include_names):
        return self._machine.keep(SimpleNamespace(text=src, name=name.removesuffix(".cu"), log=""))

    def compileProgram(self, prog, options):
        program = self._machine.objects[prog]
        program.is_real = any(option.startswith("--gpu-architecture=sm_") for option in options)
        # Only the shim's own headers suit a host compiler.
        includes = [option for option in options if option == f"-I{self._machine.headers}"]
        try:
            program.image = f"{program.name}\n{compile_for_host(program.text, includes)}".encode()
        except CompileError as error:
            program.log = str(error)
            raise self.NVRTCError(6) from None

    def getCUBIN(self, prog):
        require(self._machine.objects[prog].is_real, "a virtual architecture has no cubin")
        return self._machine.objects[prog].image

    def getPTX(self, prog):
        return self._machine.objects[prog].image

    def getProgramLog(self, prog):
        return self._machine.objects[prog].log

    def destroyProgram(self, prog):
        del self._machine.objects[prog]


def stream_class(machine):
    class Stream:
        def __init__(self, null=False, non_blocking=False, ptds=False, priority=None):
            require(null or non_blocking, "a blocking stream would wait for the user's work")
            self.ptr = 0 if null else machine.keep(Queue(machine.current_card))

        def use(self):
            machine.thread.stream = self
            return self

    return Stream
