"""A trial: one contender on a bounded specimen of a call. Users' data is never part of one."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from shunter._backends.compiling import compile_for_use
from shunter._backends.cpu.device import CpuDevice
from shunter._backends.interface import Device, Kernel, Region, SeparateDevice
from shunter._dispatch.dispatcher import LARGEST_SPECIMEN_BYTES, Contender, Field
from shunter._dispatch.measurements import Measurement
from shunter._dtypes import Array
from shunter._errors import LimitError, StoppedError
from shunter._layout import strided
from shunter._memory import as_array, as_bytes
from shunter._native import HostBuffer, Reuse, activity
from shunter._ops.base import Call, Specimen
from shunter._ops.fused import SearchCall, search_specimen
from shunter._ops.gathering import LARGEST_SPECIMEN_INTEGER
from shunter._profiling.clock import system_clock

_LONGEST_SPECIMEN_SECONDS = 0.005
_LARGEST_GPU_SPECIMEN_BYTES = 192 << 20  # a small one would leave most of a card idle
_FEWEST_SAMPLES = 3
_SHORTEST_SAMPLING_SECONDS = 0.0005
_CHECKED_ROWS = 4
_LEAST_CPU_SHARE = 0.8  # with less, the trial's thread was pushed off its core
_SETUP_BYTES_PER_SECOND = 1e9
_SETUP_SECONDS = 0.002
# By item size. Both sides round, so these are wider than the accuracy that is promised.
_TOLERANCES = {2: 4e-3, 4: 5e-5, 8: 1e-12}


@dataclass(frozen=True, slots=True)
class _Bench:
    call: Call
    inputs: list[HostBuffer]
    outputs: list[HostBuffer]
    rows: slice
    expected: list[Array]


class Trials:
    """The experiment for one tuning key."""

    def __init__(self, field: Field, untried: Callable[[], Sequence[Contender]], host: CpuDevice) -> None:
        self._field = field
        self.untried = untried
        self._host = host
        self._specimens: dict[bool, tuple[Specimen, Call]] = {}
        self._bench: _Bench | None = None

    def _specimen(self, contender: Contender) -> tuple[Specimen, Call]:
        """Of the call's main op. A screened variant exists only for a whole search, and so is tried on one."""
        is_screened = contender.variant.is_screened
        if is_screened not in self._specimens:
            guess = next(each for each in self._field.contenders if each.variant.is_screened == is_screened)
            self._specimens[is_screened] = self._cut_down(guess)
        return self._specimens[is_screened]

    def _cut_down(self, guess: Contender) -> tuple[Specimen, Call]:
        """The real call's extents, with the largest halved until a sample is quick and small."""
        group, real = self._field.call, self._field.call.core
        extents = list(real.op.workload(real).extents)
        device = self._field.device
        most_bytes = LARGEST_SPECIMEN_BYTES
        if isinstance(device, SeparateDevice) and device.kind != "software":
            most_bytes = max(4096, min(_LARGEST_GPU_SPECIMEN_BYTES, self._host.budget.limit_on(device) // 8))
        while True:
            specimen, op = real.op.specimen(real, tuple(extents)), real.op
            if isinstance(group, SearchCall) and guess.variant.is_screened:
                specimen, op = search_specimen(group, specimen), group.op
            call = op.describe(specimen.inputs, specimen.options)
            small = _footprint(call) <= most_bytes
            if small and (max(extents) < 4 or guess.backend.estimate(call, guess.variant) <= _LONGEST_SPECIMEN_SECONDS):
                return specimen, call
            largest = max(range(len(extents)), key=lambda axis: (extents[axis], axis))
            extents[largest] = (extents[largest] + 1) // 2

    def cost_seconds(self, contender: Contender) -> float:
        call = self._specimen(contender)[1]
        samples = (1 + _FEWEST_SAMPLES) * contender.backend.estimate(call, contender.variant)
        return _SETUP_SECONDS + _footprint(call) / _SETUP_BYTES_PER_SECOND + samples

    def release(self) -> None:
        self._bench = None

    def measure(self, contender: Contender) -> Measurement | None:
        backend, (specimen, call) = contender.backend, self._specimen(contender)
        activity.begin_trial()
        calls = activity.started
        try:
            if self._bench and self._bench.call is not call:
                self.release()
            bench = self._bench = self._bench or self._prepare(specimen, call)
            for buffer in bench.outputs:
                as_bytes(buffer).fill(-1)  # or the last contender's answer would pass
            kernel = compile_for_use(backend, call, contender.variant, self._field.cache_dir)
            kernel.prepare()
            regions = self._place(backend.device, kernel, bench)
            scratch = self._allocate(backend.device, kernel.scratch_bytes)
            kernel.launch(regions, scratch, is_trial=True).wait()  # the first sample is cold
            samples: list[int] = []
            wall, cpu = time.perf_counter(), time.thread_time()
            while len(samples) < _FEWEST_SAMPLES or time.perf_counter() < wall + _SHORTEST_SAMPLING_SECONDS:
                if activity.started != calls:
                    return None
                samples.append(kernel.launch(regions, scratch, is_trial=True).wait())
        except StoppedError:  # it gave way to a user's call
            return None
        share = (time.thread_time() - cpu) / (time.perf_counter() - wall)
        if activity.started != calls or (backend.device is self._host and share < _LEAST_CPU_SHARE):
            return None
        seconds = system_clock().seconds(sorted(samples)[len(samples) // 4]) + backend.overhead_seconds
        right = self._is_right(backend.device, regions[-len(call.outputs) :], bench)
        return Measurement(
            seconds, backend.estimate(call, contender.variant), call.flops or call.bytes, rejected=not right
        )

    def _allocate(self, device: Device, size: int) -> Any:
        # Twice the room, so that a trial neither evicts packed weights nor takes what a user's call will need.
        if device is self._host and not self._host.has_room(2 * size + 2 * self._field.call.outputs[0].nbytes):
            raise LimitError("there is no room for a trial")
        if isinstance(device, SeparateDevice):
            return device.allocate(size, False, self._host.budget)
        return device.allocate(size, recycle=False)

    def _prepare(self, specimen: Specimen, call: Call) -> _Bench:
        inputs, outputs = ([self._allocate(self._host, x.nbytes) for x in side] for side in (call.inputs, call.outputs))
        for seed, (buffer, layout) in enumerate(zip(inputs, call.inputs, strict=True)):
            flat = as_bytes(buffer).view(layout.dtype)
            if seed < len(specimen.patterns):
                _repeat(flat, specimen.patterns[seed][: flat.size])
            else:
                _fill(flat, seed)

        length = call.outputs[0].shape[0]
        step = max(1, (length - 1) // (_CHECKED_ROWS - 1)) if specimen.by_rows else 1
        rows = slice((length - 1) % step, None, step)
        layouts, regions = list(call.inputs), [(buffer, 0) for buffer in inputs]
        for position, x in enumerate(call.inputs[: specimen.by_rows]):
            if x.shape[0] == length:
                shape, strides = (
                    (len(range(length)[rows]), *x.shape[1:]),
                    (step * x.strides[0], *x.strides[1:]),
                )
                layouts[position] = strided(x.dtype, shape, strides)
                regions[position] = inputs[position], rows.start * x.strides[0]
        return _Bench(
            call,
            inputs,
            outputs,
            rows,
            self._reference(call.op.describe(tuple(layouts), specimen.options), regions),
        )

    def _reference(self, call: Call, inputs: Sequence[Region]) -> list[Array]:
        backend = self._host.reference
        kernel = backend.compile(call, backend.variants(call, Reuse.FRESH)[0])
        outputs = [self._allocate(self._host, layout.nbytes) for layout in call.outputs]
        scratch = self._allocate(self._host, kernel.scratch_bytes)
        kernel.launch([*inputs, *((buffer, 0) for buffer in outputs)], scratch, is_trial=True).wait()
        return [as_array(buffer, layout) for buffer, layout in zip(outputs, call.outputs, strict=True)]

    def _place(self, device: Device, kernel: Kernel, bench: _Bench) -> list[Region]:
        call = bench.call
        buffers: list[Any] = bench.inputs + bench.outputs
        if isinstance(device, SeparateDevice):
            for position, layout in enumerate(call.inputs + call.outputs):
                source, buffers[position] = buffers[position], self._allocate(device, layout.nbytes)
                device.upload(source, buffers[position]).wait()
        if packing := kernel.packing:
            form = self._allocate(device, packing.size)
            scratch = self._allocate(device, packing.kernel.scratch_bytes)
            packing.kernel.launch([(buffers[call.op.weights], 0), (form, 0)], scratch, is_trial=True).wait()
            place = packing.place(call.op.weights, len(call.inputs))
            buffers[place : place + (not packing.beside)] = [form]
        return [(buffer, 0) for buffer in buffers]

    def _is_right(self, device: Device, regions: Sequence[Region], bench: _Bench) -> bool:
        layouts = bench.call.outputs
        for (source, _), buffer, layout, expected in zip(regions, bench.outputs, layouts, bench.expected, strict=True):
            if isinstance(device, SeparateDevice):
                device.download(source, buffer).wait()
            # A few columns of each row are enough, and keep the comparison's temporaries small.
            sampled = as_array(buffer, layout)[bench.rows].reshape(-1), expected.reshape(-1)
            got, wanted = (values[:: 1 + expected.size // 8191] for values in sampled)
            if not _agree(got, wanted):
                return False
        return True


def _agree(got: Array, wanted: Array) -> bool:
    if got.dtype.kind != "f":  # allclose would compare them as floats, without the last bits of 64
        return np.array_equal(got, wanted)
    tolerance = _TOLERANCES[got.itemsize]
    with np.errstate(all="ignore"):
        return np.allclose(got, wanted, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


def _footprint(call: Call) -> int:
    return sum(layout.nbytes for layout in call.inputs + call.outputs)


def _fill(flat: Array, seed: int) -> None:
    """Scattered values that are safe in any op: positive floats, and small integers. A pattern repeats."""
    fractions = np.arange(min(flat.size, 1021)) ** 2 * (0.6180339887 + seed) * (seed + 1) % 1
    if flat.dtype.kind == "f":
        pattern = 0.25 + 0.75 * fractions
    else:
        pattern = np.floor(fractions * (2 if flat.dtype.kind == "b" else LARGEST_SPECIMEN_INTEGER + 1))
    _repeat(flat, pattern)


def _repeat(flat: Array, pattern: Array) -> None:
    whole = flat.size // pattern.size * pattern.size
    flat[:whole].reshape(-1, pattern.size)[:] = pattern.astype(flat.dtype)
    flat[whole:] = pattern[: flat.size - whole]
