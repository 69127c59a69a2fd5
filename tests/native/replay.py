"""Backends whose plans run in replay.cpp, in another process and perhaps on an emulated processor."""

import os
import struct
import subprocess
import threading
from dataclasses import replace

import numpy as np

from shunter._backends.cpu.simd import SimdBackend, raise_fault
from shunter._backends.cpu.target import InstructionSet
from shunter._backends.interface import Finished, Kernel
from shunter._layout import extent


class Replayer:
    def __init__(self, build):
        build.compile()
        self._name = build.name
        self._emulated_features = build.emulated_features if build.emulated_cpu else None
        self._command = [*build.emulator, build.folder / "tests/native/replay"]
        self._one_request = threading.Lock()  # weights are packed on another thread
        self._start()

    def _start(self):
        environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
        self._process = subprocess.Popen(self._command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.sets = []
        while words := self._process.stdout.readline().decode().split():
            self.sets.append(InstructionSet(words[0], *map(int, words[1:])))
        assert self.sets, f"the {self._name} build did not start"

    def add_backends(self, runtime):
        host = runtime._engine.hardware.host
        cpu = host.cpu if self._emulated_features is None else replace(host.cpu, features=self._emulated_features)
        targets = [replace(host.reference.target, isa=isa.on(cpu)) for isa in self.sets]
        host.backends += tuple(_ReplayBackend(host, target, self._name, self) for target in targets)

    def run(self, isa, words, inputs, outputs, writes):
        """Each operand is its bytes and the offset of its first element in them. A write reads its output too."""
        with self._one_request:
            return self._run(isa, words, inputs, outputs, len(inputs) + writes * len(outputs))

    def _run(self, isa, words, inputs, outputs, sent):
        request = self._process.stdin
        request.write(_pack([each.name for each in self.sets].index(isa.name), len(words), *words, len(inputs), sent))
        for position, (data, offset) in enumerate(inputs + outputs):
            request.write(_pack(data.size, offset))
            if position < sent:
                request.write(data)
        request.flush()
        header = np.empty(2, np.int64)
        for data in (header, *(data for data, _ in outputs)):
            if self._process.stdout.readinto(data) != data.nbytes:
                status = self._stop()
                self._start()
                raise AssertionError(f"the {self._name} build ended with {status}; its report is on stderr")
        return header.tolist()

    def _stop(self):
        self._process.communicate()
        return self._process.returncode

    def close(self):
        with self._one_request:
            assert self._stop() == 0, f"the {self._name} build failed as it ended; its report is on stderr"


class _ReplayBackend(SimdBackend):
    runs_in_process = False

    def __init__(self, device, target, build_name, replayer):
        super().__init__(device, target, build_name)
        self.name = f"{device.id}/{build_name}-{target.isa.name}"
        self._replayer = replayer

    def load(self, call, plan, seconds, threads):
        return _ReplayKernel(self._replayer, self.target.isa, call, plan)

    def compile(self, call, variant):
        kernel = super().compile(call, variant)
        if packing := kernel.packing:
            packing.kernel.inputs, packing.kernel.outputs = [kernel.inputs[call.op.weights]], [(0, packing.size)]
            place = packing.place(call.op.weights, len(call.inputs))
            kernel.inputs[place : place + 1] = [(0, packing.size)]
        return kernel


class _ReplayKernel(Kernel):
    def __init__(self, replayer, isa, call, plan):
        self._replayer, self._isa, self._call, self._plan = replayer, isa, call, plan
        # Only the bytes that an operand covers are sent, so ASan guards both ends of a view.
        if call:  # or else it packs, and its backend says
            self.inputs, self.outputs = list(map(extent, call.inputs)), list(map(extent, call.outputs))

    def launch(self, regions, scratch, is_trial=False):
        operands = [
            (np.frombuffer(buffer, np.uint8)[offset + start : offset + end], -start)
            for (buffer, offset), (start, end) in zip(regions, self.inputs + self.outputs, strict=True)
        ]
        inputs, outputs = operands[: len(self.inputs)], operands[len(self.inputs) :]
        writes = bool(self._call and self._call.op.writes)
        raise_fault(self._call, *self._replayer.run(self._isa, self._plan, inputs, outputs, writes))
        return Finished(1)


def _pack(*words):
    return struct.pack(f"<{len(words)}q", *words)
