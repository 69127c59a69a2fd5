"""All that a file is made from: a program for each instruction set, the weights, and the interface."""

import json
from collections.abc import Mapping, Sequence

import numpy as np

from shunter._backends.planning import round_up
from shunter._codegen.loops import VectorUnit
from shunter._dtypes import Array
from shunter._export.memory import ALIGNMENT, Weights, check_size
from shunter._export.program import Frozen, Program, Writers
from shunter._export.writer import INDEX_OUT_OF_RANGE, NEGATIVE_POWER, OUT_OF_MEMORY, UNFILLED_INDEX
from shunter._layout import Layout

SIGNATURE = "A pipeline, exported by Shunter."
CUT_SHORT, READ_FAILED, WRITE_FAILED = "input ends inside a record", "cannot read input", "cannot write output"
_FAULTS = {
    INDEX_OUT_OF_RANGE: "an index is out of range",
    NEGATIVE_POWER: "pow: integers have no negative powers",
    OUT_OF_MEMORY: "out of memory",
    UNFILLED_INDEX: "an index is NO_INDEX, a place that topk could not fill; use take with fill",
}


class Bundle:
    def __init__(self, frozen: Frozen, units: Sequence[VectorUnit], writers: Writers) -> None:
        self.inputs, self.outputs, self.weights = frozen.inputs, frozen.outputs, Weights()
        self.programs = [Program(frozen, unit, self.weights, writers) for unit in units]
        self.arena_bytes = max(ALIGNMENT, *(program.arena.size for program in self.programs))
        self.faults = {fault: _FAULTS[fault] for fault in sorted(self.programs[0].faults)}
        # A program's inputs and outputs, as their starts and sizes in one block.
        self.buffers: list[tuple[int, int]] = []
        self.buffer_bytes = 0
        for layout in (*self.inputs.values(), *self.outputs.values()):
            self.buffers.append((self.buffer_bytes, layout.nbytes))
            self.buffer_bytes += round_up(layout.nbytes or 1, ALIGNMENT)
        check_size(self.weights.size + self.arena_bytes + self.buffer_bytes)

    @property
    def reads_input(self) -> bool:
        return any(layout.nbytes for layout in self.inputs.values())

    def summary(self) -> str:
        """As a comment, which is the only place for users' names."""

        def lines(word: str, layouts: Mapping[str, Layout]) -> list[str]:
            return [
                f"  {word}[{number}] is {json.dumps(name)}: {x.dtype}{list(x.shape)}, {x.nbytes} bytes"
                for number, (name, x) in enumerate(layouts.items())
            ]

        text = [
            f"{SIGNATURE} Tensors are dense and row-major; no output may overlap another tensor.",
            *lines("inputs", self.inputs),
            *lines("outputs", self.outputs),
            "shunter_run works in a static arena, so its calls must not overlap. shunter_run_in works in the caller's,",
            f"of {self.arena_bytes} bytes and aligned to {ALIGNMENT}. Both return 0, or else:",
            *(f"  {fault}  {message}" for fault, message in _FAULTS.items()),
        ]
        return "".join(f"// {line}\n" for line in text)


def escaped(block: Array, pattern: str, line_end: bytes) -> list[bytes]:
    """The inside of a string literal, in pieces. Compilers read that far faster than a list of numbers."""
    plain = set(range(33, 127)) - set(b'"\\?')
    spellings = np.array([chr(byte) if byte in plain else pattern.format(byte) for byte in range(256)], "S4")
    step = 4096
    return [
        spellings[block[start : start + step]].tobytes().replace(b"\0", b"") + line_end
        for start in range(0, block.size, step)
    ]
