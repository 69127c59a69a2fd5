"""A schedule as one program of the loop language: a function for each group, and `run`, which calls them in order."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from shunter._backends.planning import Operand
from shunter._codegen.loops import Renderer, Syntax, VectorUnit
from shunter._dtypes import Array
from shunter._export import attention, elementwise, folds, gathering, matmul, quantized, selection
from shunter._export.memory import Address, Weights
from shunter._export.rewriting import rewritten
from shunter._export.writer import Writer
from shunter._layout import Layout
from shunter._native import Arena
from shunter._ops.along_axis import Reduction, Scan, Softmax, SoftmaxCall, TopK
from shunter._ops.base import Call, Op
from shunter._ops.elementwise import Elementwise
from shunter._ops.fused import Map, MapFold, MatmulMap, MatmulTopK, QuantizedMap
from shunter._ops.gathering import Gather, IndexedCall, Scatter, Take
from shunter._ops.layers import Attention, Norm
from shunter._ops.matmul import Matmul
from shunter._ops.movement import Concat
from shunter._ops.quantized import QuantizedCall, QuantizedMatmul
from shunter._scheduling import Node, Schedule, Value

_Write = Callable[[Writer, Any, Sequence[Operand]], None]
_WRITERS: dict[type[Op], _Write] = {
    Elementwise: elementwise.write_elementwise,
    Map: elementwise.write_map,
    Concat: elementwise.write_concat,
    Take: gathering.write_take,
    Gather: gathering.write_gather,
    Scatter: gathering.write_scatter,
    Reduction: folds.write_reduction,
    MapFold: folds.write_reduction,
    Scan: folds.write_scan,
    Softmax: folds.write_softmax,
    Norm: folds.write_norm,
    TopK: selection.write_topk,
    Matmul: matmul.write_matmul,
    MatmulMap: matmul.write_matmul,
    MatmulTopK: matmul.write_search,
    QuantizedMatmul: quantized.write_quantized,
    QuantizedMap: quantized.write_quantized,
    Attention: attention.write_attention,
}
_RUN = "def run(inputs: Pointer[Pointer[u8]], outputs: Pointer[Pointer[u8]], arena: Pointer[u8], weights: Pointer[u8])"


class Writers:
    """Write calls as generated code. A call that they do not claim runs as its definition."""

    def claims(self, call: Call) -> bool:
        if not _has_work(call):
            return True
        if isinstance(call.core, QuantizedCall):
            return quantized.has_few_rows(call.core)
        return folds.claims_softmax(call) if isinstance(call, SoftmaxCall) else isinstance(call.op, tuple(_WRITERS))

    def write(self, w: Writer, call: Call, operands: Sequence[Operand]) -> None:
        if _has_work(call):
            next(_WRITERS[kind] for kind in type(call.op).__mro__ if kind in _WRITERS)(w, call, operands)


def _has_work(call: Call) -> bool:
    """An index can be out of range even if the result is empty."""
    return any(x.size for x in call.outputs) or isinstance(call, IndexedCall)


@dataclass(frozen=True, slots=True)
class Frozen:
    """A pipeline for one set of shapes. `constants` has its refs too, as dense arrays."""

    schedule: Schedule
    inputs: Mapping[str, Layout]
    outputs: Mapping[str, Layout]
    constants: Mapping[int, Array]


class Program:
    """For one vector unit. Groups that come out alike share a function."""

    def __init__(self, frozen: Frozen, unit: VectorUnit, weights: Weights, writers: Writers) -> None:
        self.unit, self.arena = unit, Arena()
        self.faults: set[int] = set()
        self._constants, self._weights, self._writers = frozen.constants, weights, writers
        self._addresses = {number: Address(f"inputs[{number}]") for number in range(len(frozen.inputs))}
        self._helpers: dict[str, str] = {}
        self._groups: dict[str, str] = {}  # names by definition
        self._calls: list[str] = []

        schedule = rewritten(frozen.schedule, writers.claims)
        self._addresses |= {x.buffer: Address(f"outputs[{number}]") for number, x in enumerate(schedule.outputs)}
        last_uses = {x.buffer: node for node in schedule.nodes for x in node.places}
        held: dict[int, tuple[int, int]] = {}
        for node in schedule.nodes:
            for x in node.results:
                if x.buffer not in self._addresses:
                    held[x.buffer] = self.arena.take(x.layout.nbytes), x.layout.nbytes
                    self._addresses[x.buffer] = Address("arena", held[x.buffer][0])
            self._add(node)
            for x in node.places:
                if last_uses[x.buffer] is node and x.buffer in held:
                    self.arena.give_back(*held.pop(x.buffer))

    def render(self, syntax: Syntax) -> str:
        """It ends in run_UNIT."""
        source = [Path(__file__).with_name("arithmetic.loops").read_text(), *self._helpers.values()]
        source += [f"@apart\ndef {name}{definition}" for definition, name in self._groups.items()]
        source += [f"@apart\n{_RUN} -> i32:", *(f"    {line}" for line in (*self._calls, "return 0"))]
        renderer = Renderer(syntax, self.unit, "\n".join(source))
        renderer.function("run", "")
        return "\n\n".join(renderer.texts.values())

    def _address(self, x: Value) -> Address:
        if (array := self._constants.get(x.buffer)) is None:
            return self._addresses[x.buffer].plus(x.offset)
        return self._weights.place(id(array), array.nbytes, lambda: array).plus(x.offset)

    def _add(self, node: Node) -> None:
        w, values = Writer(self.unit, self.arena, self._weights), node.places
        operands = [w.parameter(x.layout, partial(self._address, x)) for x in values]
        for slot, x in enumerate(values):
            if x.buffer in self._constants:
                w.constants[slot] = self._constants[x.buffer], x.offset
        self._writers.write(w, node.call, operands)
        definition, arguments = w.finish(node.call.label)
        for start, size in w.temporaries:
            self.arena.give_back(start, size)
        if not definition:
            return
        self._helpers |= w.helpers
        self.faults |= w.faults
        name = self._groups.setdefault(definition, f"group{len(self._groups)}")
        call = f"{name}({', '.join(arguments)})"
        self._calls += [f"fault = {call}", "if fault != 0:", "    return fault"] if w.faults else [call]
