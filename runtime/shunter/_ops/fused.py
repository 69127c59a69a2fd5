"""Groups of ops that run as one. Only the planner makes them.

Their elementwise part is a straight-line program. Its first registers hold its operands, which broadcast to the
group's shape, and each instruction fills one more. Every conversion is spelled out, so that a group rounds and wraps
as its ops would one by one, and a kernel is given only the dtypes that others are computed in.
"""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from shunter._dtypes import FLOAT32, DType, Shape
from shunter._layout import Layout, dense
from shunter._ops.along_axis import FOLDS, TOPK, TopKCall
from shunter._ops.base import COUNT, Call, Cut, Op, Program, Specimen, broadcast_axis, call_type, without_half
from shunter._ops.elementwise import ASTYPE, ELEMENTWISE
from shunter._ops.matmul import MATMUL
from shunter._ops.quantized import QUANTIZED_MATMUL
from shunter._ops.windows import CONVOLVE

Run = Callable[[Op, tuple[Any, ...], tuple[Any, ...]], Any]  # from an op, its operands and its options to its results
_OPS = {op.name: op for op in (*ELEMENTWISE, *FOLDS)}
_COSTS = {kernel: op.cost for op in ELEMENTWISE for kernel in op.formulas}
_CHEAP = 4
_PATTERN_LENGTHS = 4099, 65521  # primes, so that rows do not repeat


def cost_of(program: Program) -> int:
    return sum(_COSTS.get(instruction.kernel, 1) for instruction in program if instruction.inputs)


def _result_dtype(program: Program, operands: Sequence[Layout]) -> DType:
    return program[-1].dtype if program else operands[0].dtype


@call_type
class GroupCall(Call):
    """A group is never tried itself, since rounding can make two right kernels differ widely after a long program."""

    names: str  # of its ops
    shape: Shape  # of the program's values
    main: Call

    @property
    def core(self) -> Call:
        return self.main

    @property
    def label(self) -> str:
        return self.names

    @property
    def dtype(self) -> DType:
        return self.outputs[0].dtype


@call_type
class SearchCall(GroupCall):
    topk: TopKCall  # on the scores
    transposed: bool  # whether the results' last two axes are swapped


class Fused(Op):
    """Options: the names of its ops, and then the subclass's."""

    def settle(self, options: tuple[Any, ...]) -> tuple[Any, ...]:
        return options

    def _call(self, inputs: tuple[Layout, ...], core: Call, names: str, shape: Shape, program: Program) -> GroupCall:
        flops = core.flops + math.prod(shape) * cost_of(program)
        return GroupCall(self, inputs, core.outputs, core.computed_in, flops, names, shape, core, program=program)


class Map(Fused):
    """Elementwise ops. Options: `shape` and `program`. An empty program copies its one operand."""

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> GroupCall:
        label, shape, program = options
        output = dense(_result_dtype(program, inputs), shape)
        like = dense(without_half(output.dtype) if output.dtype.kind == "f" else FLOAT32, (output.size,))
        core = (
            _OPS["add"].describe((like, like), ()) if cost_of(program) < _CHEAP else _OPS["exp"].describe((like,), ())
        )
        flops = output.size * cost_of(program)
        return GroupCall(self, inputs, (output,), core.computed_in, flops, label, shape, core, program=program)

    def cuts(self, call: GroupCall) -> Iterable[Cut]:
        return (Cut(axis, axes) for axis, axes in enumerate(_broadcast_axes(call, call.inputs)))

    def options_for_part(self, options: tuple[Any, ...], cut: Cut, size: int) -> tuple[Any, ...]:
        label, shape, program = options
        return label, (*shape[: cut.output_axis], size, *shape[cut.output_axis + 1 :]), program


class Separable(Fused):
    """A group that runs as two ops where it is too large for its device. Those can then be halved."""

    @abstractmethod
    def run_apart(self, run: Run, operands: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]: ...


class MapFold(Separable):
    """Elementwise ops and then the core, a reduction. Options: `shape`, `program`, its name and its options."""

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> GroupCall:
        label, shape, program, name, reduction = options
        core = _OPS[name].describe((dense(_result_dtype(program, inputs), shape),), reduction)
        return self._call(inputs, core, label, shape, program)

    def cuts(self, call: GroupCall) -> Iterator[Cut]:
        """Only along the first axis, which is the same one in the program's shape and in the result."""
        if Cut(0, (0,)) in call.core.op.cuts(call.core):
            yield from (Cut(0, axes) for axes in _broadcast_axes(call, call.inputs)[:1])

    def options_for_part(self, options: tuple[Any, ...], cut: Cut, size: int) -> tuple[Any, ...]:
        label, shape, *rest = options
        return label, (size, *shape[1:]), *rest

    def run_apart(self, run: Run, operands: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
        label, shape, program, name, reduction = options
        return (run(_OPS[name], (run(MAP, operands, (label, shape, program)),), reduction),)


class ProductMap(Fused):
    """The core, a product of the first operands, and then elementwise ops that keep its shape and dtype.

    Options: `program`, how many factors there are, and the product's. Register 0 is the product, and the other operands
    follow. The product's dtype is the one that it is computed in.
    """

    product: Op

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> GroupCall:
        label, program, factors, own = options
        core = self.product.describe(inputs[:factors], own)
        return self._call(inputs, core, label, core.outputs[0].shape, program)

    def cuts(self, call: GroupCall) -> Iterator[Cut]:
        if extras := _broadcast_axes(call, call.inputs[len(call.core.inputs) :]):
            for cut in self.product.cuts(call.core):
                yield Cut(cut.output_axis, cut.input_axes + extras[cut.output_axis])


class MatmulMap(ProductMap):
    product, weights = MATMUL, MATMUL.weights


class ConvolveMap(ProductMap):
    product, weights = CONVOLVE, CONVOLVE.weights


class QuantizedMap(ProductMap):
    product = QUANTIZED_MATMUL


class MatmulTopK(Separable):
    """As MatmulMap, whose program may be empty, and then topk along the last axis. A mask is the last operand.

    Options: `program`, the matmul's, k, largest, whether there is a mask, and `transposed`, which swaps the results'
    last two axes.
    """

    weights = MATMUL.weights
    results = ("values", "indices")

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> SearchCall:
        label, program, matmul, k, largest, masked, transposed = options
        core = MATMUL.describe(inputs[:2], matmul)
        (scores,) = core.outputs
        topk = TOPK.describe((scores, *inputs[-1:] * masked), (k, -1, largest))
        outputs = tuple(dense(x.dtype, last_two_swapped(x.shape)) if transposed else x for x in topk.outputs)
        flops = core.flops + topk.flops + scores.size * cost_of(program)
        group = label, scores.shape, core
        return SearchCall(self, inputs, outputs, core.computed_in, flops, *group, topk, transposed, program=program)

    def run_apart(self, run: Run, operands: tuple[Any, ...], options: tuple[Any, ...]) -> tuple[Any, ...]:
        label, program, matmul, k, largest, masked, transposed = options
        inputs, masks = (operands[:-1], operands[-1:]) if masked else (operands, ())
        scores = run(MATMUL_MAP, inputs, (label, program, 2, matmul)) if program else run(MATMUL, inputs, matmul)
        best = run(TOPK, (scores, *masks), (k, -1, largest))
        return tuple(run(ASTYPE, (x.mT,), (x.dtype,)) if transposed else x for x in best)


def search_specimen(call: SearchCall, product: Specimen) -> Specimen:
    """A bare search over the specimen of its matmul, for the same share of the table's rows.

    The values are whole and of both signs. So every variant finds the same rows, and a sketch rules out most.
    """
    k = max(1, call.topk.k * product.inputs[1].shape[-1] // call.shape[-1])
    random = np.random.default_rng(0)
    patterns = tuple(random.integers(-31, 32, length, np.int8) for length in _PATTERN_LENGTHS)
    options = call.label, (), product.options, k, call.topk.largest, False, False
    return Specimen(product.inputs, options, product.by_rows, patterns)


def last_two_swapped(items: Sequence[int]) -> Shape:
    return (*items[:-2], *items[:-3:-1])


def _broadcast_axes(call: GroupCall, operands: Sequence[Layout]) -> list[tuple[int | None, ...]]:
    """For each axis of the group, the operands' own. Nothing if the program counts, since a part would count anew."""
    rank = len(call.shape)
    if any(instruction.kernel == COUNT for instruction in call.program):
        return []
    return [tuple(broadcast_axis(x.shape, axis - rank) for x in operands) for axis in range(rank)]


MAP = Map("map", "Elementwise ops.")
MAP_FOLD = MapFold("map_fold", "Elementwise ops and a reduction.")
MATMUL_MAP = MatmulMap("matmul_map", "A matmul and elementwise ops.")
CONVOLVE_MAP = ConvolveMap("convolve_map", "A convolution and elementwise ops.")
QUANTIZED_MAP = QuantizedMap("quantized_map", "A product with a quantized matrix, and elementwise ops.")
PRODUCT_MAPS: dict[Op, ProductMap] = {each.product: each for each in (MATMUL_MAP, CONVOLVE_MAP, QUANTIZED_MAP)}
MATMUL_TOPK = MatmulTopK("matmul_topk", "A matmul, elementwise ops and topk.")
