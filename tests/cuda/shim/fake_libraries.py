"""The C functions of the driver and of cuBLAS that the backend calls without CuPy, over a Machine."""

import ctypes
from ctypes import c_int, c_longlong, c_size_t, c_uint, c_uint64
from types import SimpleNamespace

import numpy as np

from tests.cuda.shim.fake_cublas import Gemms
from tests.cuda.shim.fake_cuda import Runtime, StatusError
from tests.cuda.shim.host_compiler import launcher
from tests.cuda.shim.machine import require

_POINTER = c_uint64
_GEMM = [_POINTER, *[c_int] * 5, _POINTER]
_MATRIX = [_POINTER, c_int, c_int]
# test_cupy_calls.py holds the driver's to NVIDIA's header.
SIGNATURES = {
    "cuCtxGetCurrent": [_POINTER],
    "cuCtxSetCurrent": [_POINTER],
    "cuThreadExchangeStreamCaptureMode": [_POINTER],
    "cuLaunchKernel": [_POINTER, *[c_uint] * 7, *[_POINTER] * 3],
    "cuMemcpyHtoDAsync_v2": [_POINTER, _POINTER, c_size_t, _POINTER],
    "cuEventCreate": [_POINTER, c_uint],
    "cuEventRecord": [_POINTER] * 2,
    "cuEventQuery": [_POINTER],
    "cuEventSynchronize": [_POINTER],
    "cuEventElapsedTime": [_POINTER] * 3,
    "cuStreamWaitEvent": [_POINTER, _POINTER, c_uint],
    "cublasGemmEx": [*_GEMM, *_MATRIX * 2, _POINTER, *_MATRIX, c_int, c_int],
    "cublasGemmStridedBatchedEx": [*_GEMM, *[*_MATRIX, c_longlong] * 2, _POINTER, *_MATRIX, c_longlong, *[c_int] * 3],
}
_UNKNOWN = 999


def library_of(machine):
    """In place of what ctypes.CDLL gives."""
    functions = _Functions(machine)

    def callback(name, types):
        def call(*arguments):
            try:
                with machine.lock:
                    if machine.calls is not None:
                        machine.calls[name] = None
                    return getattr(functions, name)(*arguments) or 0
            except StatusError as error:
                return error.status
            except BaseException as error:  # which cannot pass through C; the backend's next call of CuPy raises it
                machine.misuse = error
                return _UNKNOWN

        function = ctypes.CFUNCTYPE(c_int, *types)(call)
        if name == "cuThreadExchangeStreamCaptureMode":  # Python calls it too
            function.argtypes = [ctypes.c_void_p]
        return function

    return SimpleNamespace(**{name: callback(name, types) for name, types in SIGNATURES.items()})


class _Functions(Gemms):
    def __init__(self, machine):
        self._machine, self._runtime = machine, Runtime(machine)
        self.cuEventQuery, self.cuEventSynchronize = self._runtime.eventQuery, self._runtime.eventSynchronize
        self.cuStreamWaitEvent = self._runtime.streamWaitEvent

    def cuCtxGetCurrent(self, pctx):
        c_uint64.from_address(pctx).value = self._machine.thread.context

    def cuCtxSetCurrent(self, ctx):
        self._machine.thread.context = ctx

    def cuThreadExchangeStreamCaptureMode(self, mode):
        thread, given = self._machine.thread, c_int.from_address(mode)
        thread.capture_mode, given.value = given.value, thread.capture_mode

    def cuEventCreate(self, phEvent, Flags):
        c_uint64.from_address(phEvent).value = self._runtime.eventCreateWithFlags(Flags)

    def cuEventRecord(self, hEvent, hStream):
        self._machine.submissions += not self._machine.own(hEvent).timed  # Each ends with such an event.
        self._runtime.eventRecord(hEvent, hStream)

    def cuEventElapsedTime(self, pMilliseconds, hStart, hEnd):
        ctypes.c_float.from_address(pMilliseconds).value = self._runtime.eventElapsedTime(hStart, hEnd)

    def cuMemcpyHtoDAsync_v2(self, dstDevice, srcHost, ByteCount, hStream):
        require(0 < ByteCount <= 64 << 10, "a larger copy from pageable memory may wait for the stream")
        queue, data = self._machine.own(hStream), np.frombuffer(ctypes.string_at(srcHost, ByteCount), np.uint8)
        queue.waiting.append(lambda: np.copyto(self._machine.bytes_at(dstDevice, ByteCount, queue.card), data))

    def cuLaunchKernel(
        self, f, grid_dim_x, grid_dim_y, grid_dim_z, block_dim_x, block_dim_y, block_dim_z, shared_mem_bytes, stream,
        kernel_params, extra,
    ):  # fmt: skip
        machine, function, queue = self._machine, self._machine.own(f), self._machine.own(stream)
        require(0 < grid_dim_x < 2**31 and 0 < block_dim_x <= 1024, "a launch beyond the limits")
        require(
            (grid_dim_y, grid_dim_z, block_dim_y, block_dim_z, shared_mem_bytes, extra) == (1, 1, 1, 1, 0, 0), "1-D"
        )
        # As on a card, the arguments are copied now.
        given = (ctypes.c_void_p * 6).from_address(kernel_params)
        pointers = [ctypes.c_uint64(ctypes.c_uint64.from_address(given[n]).value) for n in range(4)]
        words = ctypes.create_string_buffer(ctypes.string_at(given[4], 128))
        is_fused = function.name.endswith("-fused")
        more = ctypes.create_string_buffer(ctypes.string_at(given[5], 416) if is_fused else bytes(416))
        addresses = [pointer.value for pointer in pointers] + list((ctypes.c_uint64 * 8).from_buffer(more)) * is_fused

        def run():
            parameters = (ctypes.c_void_p * 6)(*map(ctypes.addressof, [*pointers, words, more]))
            buffers = [machine.allocation_at(address, queue.card) for address in addresses]
            ranges = (ctypes.c_uint64 * 24)(*(number for x in buffers for number in (x.address, x.bytes.size)))
            machine.kernels_run.append(function.name)
            if fault := launcher()(function.entry, function.shared, grid_dim_x, block_dim_x, parameters, ranges):
                machine.fault = machine.fault or f"{function.name}: {fault.decode()}"

        queue.waiting.append(run)
