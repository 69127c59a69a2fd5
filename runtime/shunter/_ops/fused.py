"""Groups of ops that run as one. Only the planner makes them.

Their elementwise part is a straight-line program. Its first registers hold its operands, which broadcast to the
group's shape, and each instruction fills one more. Every conversion is spelled out, so that a group rounds and wraps
as its ops would one by one.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from shunter._dtypes import FLOAT32, DType, Shape
from shunter._layout import Layout, dense
from shunter._ops.along_axis import ALONG_AXIS
from shunter._ops.base import Call, Cut, Op, broadcast_axis, without_half
from shunter._ops.elementwise import ELEMENTWISE
from shunter._ops.matmul import MATMUL

_OPS = {op.name: op for op in (*ELEMENTWISE, *ALONG_AXIS)}
_COSTS = {kernel: op.cost for op in ELEMENTWISE for kernel in op.formulas}
_CHEAP = 8
CONVERT, CONSTANT, COUNT = "convert", "constant", "count"


class Instruction(NamedTuple):
    """`kernel` is an elementwise op's, which is never given float16, or one of CONVERT, CONSTANT and COUNT.

    `given` is a constant's bits; or the first of an int64 count, and its step along each axis of the group.
    """

    kernel: str
    inputs: tuple[int, ...]
    dtype: DType  # of its result
    given: tuple[int, ...] = ()


Program = tuple[Instruction, ...]


def cost_of(program: Program) -> int:
    return sum(_COSTS.get(instruction.kernel, 1) for instruction in program if instruction.inputs)


def _result_dtype(program: Program, operands: Sequence[Layout]) -> DType:
    return program[-1].dtype if program else operands[0].dtype


class Fused(Op):
    """Options: `label` and then the subclass's. Details: `label`, `program`, `shape`, and `core`.

    The core is the one op's call whose variants and measurements stand for the group's. A group is never tried
    itself: rounding can make the answers of two right kernels differ widely after a long program.
    """

    def settle(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return options

    def core(self, call: Call) -> Call:
        core: Call = call.details["core"]
        return core

    def label(self, call: Call) -> str:
        return str(call.details["label"])

    def working_dtype(self, call: Call) -> DType:
        return call.outputs[0].dtype

    def _call(
        self, inputs: tuple[Layout, ...], outputs: tuple[Layout, ...], core: Call, flops: int, **details: Any
    ) -> Call:
        flops += math.prod(details["shape"]) * cost_of(details["program"])
        return Call(self, inputs, outputs, core.computed_in, flops, details | {"core": core})


class Map(Fused):
    """Elementwise ops. Options: `shape` and `program`. An empty program copies its one operand."""

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        label, shape, program = options
        output = dense(_result_dtype(program, inputs), shape)
        like = dense(without_half(output.dtype) if output.dtype.kind == "f" else FLOAT32, (output.size,))
        core = (
            _OPS["add"].describe((like, like), ()) if cost_of(program) < _CHEAP else _OPS["exp"].describe((like,), ())
        )
        return self._call(inputs, (output,), core, 0, label=label, shape=shape, program=program)

    def cuts(self, call: Call) -> Iterable[Cut]:
        return (Cut(axis, axes) for axis, axes in enumerate(_broadcast_axes(call, call.inputs)))

    def options_for_part(self, options: tuple[Any, ...], cut: Cut, size: int) -> tuple[Any, ...]:
        label, shape, program = options
        return label, (*shape[: cut.output_axis], size, *shape[cut.output_axis + 1 :]), program


class MapFold(Fused):
    """Elementwise ops and then the core, a reduction. Options: `shape`, `program`, its name and its options."""

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        label, shape, program, name, reduction = options
        core = _OPS[name].describe((dense(_result_dtype(program, inputs), shape),), reduction)
        return self._call(inputs, core.outputs, core, core.flops, label=label, shape=shape, program=program)


class MatmulMap(Fused):
    """The core, a matmul of the first two operands, and then elementwise ops that keep its shape and dtype.

    Options: `program` and the matmul's. Register 0 is the product, and the other operands follow. The product's dtype
    is the one that it is computed in.
    """

    weights = MATMUL.weights

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        label, program, matmul = options
        core = MATMUL.describe(inputs[:2], matmul)
        shape = core.outputs[0].shape
        return self._call(inputs, core.outputs, core, core.flops, label=label, shape=shape, program=program)

    def cuts(self, call: Call) -> Iterator[Cut]:
        if extras := _broadcast_axes(call, call.inputs[2:]):
            for cut in MATMUL.cuts(self.core(call)):
                yield Cut(cut.output_axis, cut.input_axes + extras[cut.output_axis])


class MatmulTopK(Fused):
    """As MatmulMap, whose program may be empty, and then topk along the last axis. A mask is the last operand.

    More options: k, largest, whether there is a mask, and `transposed`, which swaps the results' last two axes.
    More details: `topk`, its call on the scores, and `transposed`.
    """

    weights = MATMUL.weights
    results = ("values", "indices")

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> Call:
        label, program, matmul, k, largest, masked, transposed = options
        core = MATMUL.describe(inputs[:2], matmul)
        (scores,) = core.outputs
        topk = _OPS["topk"].describe((scores, *inputs[-1:] * masked), (k, -1, largest))
        outputs = tuple(dense(x.dtype, last_two_swapped(x.shape)) if transposed else x for x in topk.outputs)
        details = {"label": label, "shape": scores.shape, "program": program, "topk": topk, "transposed": transposed}
        return self._call(inputs, outputs, core, core.flops + topk.flops, **details)


def last_two_swapped(items: Sequence[int]) -> Shape:
    return (*items[:-2], *items[:-3:-1])


def _broadcast_axes(call: Call, operands: Sequence[Layout]) -> list[tuple[int | None, ...]]:
    """For each axis of the group, the operands' own. Nothing if the program counts, since a part would count anew."""
    rank = len(call.details["shape"])
    if any(instruction.kernel == COUNT for instruction in call.details["program"]):
        return []
    return [tuple(broadcast_axis(x.shape, axis - rank) for x in operands) for axis in range(rank)]


MAP = Map("map", "Elementwise ops.")
MAP_FOLD = MapFold("map_fold", "Elementwise ops and a reduction.")
MATMUL_MAP = MatmulMap("matmul_map", "A matmul and elementwise ops.")
MATMUL_TOPK = MatmulTopK("matmul_topk", "A matmul, elementwise ops and topk.")
