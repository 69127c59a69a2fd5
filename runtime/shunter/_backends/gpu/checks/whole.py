"""The check for a backend that does not list its builds: its kernel for a small call of the same kind."""

from collections.abc import Iterator, Sequence

import numpy as np

from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, best, converted, folded, layout_of
from shunter._backends.gpu.checks.samples import FIRST_COUNT, Sample
from shunter._backends.gpu.checks.verdicts import Build
from shunter._backends.interface import Backend, Kernel, Variant
from shunter._backends.planning import Slots
from shunter._dtypes import Array, DType, Shape
from shunter._layout import dense
from shunter._ops.along_axis import FoldCall
from shunter._ops.base import CONSTANT, COUNT, Call, Program
from shunter._ops.fused import MAP, MAP_FOLD, MATMUL_MAP, MATMUL_TOPK, Fused, SearchCall
from shunter._ops.matmul import MATMUL

_SHAPE, _DEPTH, _BEST = (19, 37), 23, 5
# By how many extents an op's workload has.
_EXTENTS = {1: (1061,), 2: _SHAPE, 3: (7, 37, 3), 4: (7, 37, 3, _BEST), 5: (2, 7, 37, 19, 11)}


class WholeKernel(Build):
    def __init__(self, backend: Backend, call: Call, variant: Variant) -> None:
        self._backend, self._call, self._variant = backend, call, variant
        self._dtypes = [x.dtype.name for x in call.inputs + call.outputs]
        program = [each[:3] for each in call.program]
        self.key = backend.name, backend.driver, variant.name, call.label, repr(self._dtypes), repr(program)

    @property
    def name(self) -> str:
        return f"{self._call.label} ({', '.join(dict.fromkeys(self._dtypes))}, {self._variant.name})"

    def recipe(self) -> Sequence[str]:
        return [repr(self.key)]

    def cases(self) -> Iterator[tuple[Sample, Kernel]]:
        call = self._call.core if self._call.op.writes else self._call
        if call.core.op is MATMUL:
            small, sample = _product(call)
        elif isinstance(call.op, Fused):
            small, sample = _program(call)
        else:
            specimen = call.op.specimen(call, _EXTENTS[len(call.op.workload(call).extents)])
            small = call.op.describe(specimen.inputs, specimen.options)
            # Not negative, since they may be an integer's powers.
            inputs = [np.abs(samples.made_up(x.dtype, x.shape, seed)) for seed, x in enumerate(small.inputs)]
            sample = samples.of_call(small, inputs)
        yield sample, self._backend.compile(small, self._variant)


def _run(
    call: Call, dtypes: Sequence[DType], shape: Shape, first: Bounds | None
) -> tuple[Program, list[Array], Bounds]:
    """The group's program for this shape, its stored operands, and its result."""
    counts = FIRST_COUNT, *samples.count_steps(shape)
    program = tuple(each._replace(given=counts) if each.kernel == COUNT else each for each in call.program)
    layouts = tuple(dense(dtype, shape) for dtype in dtypes)
    chain = Chain.of(MAP.describe(layouts, (call.label, shape, program)), Slots(layouts).operands)
    kinds = samples.kinds_of(chain)
    drawn = samples.with_made_up_numbers(chain.program, kinds)
    # The chain has the same numbers in the same order, but operands in place of counts.
    numbers = (each for each in drawn if each.kernel == CONSTANT)
    program = tuple(next(numbers) if each.kernel == CONSTANT else each for each in program)
    return program, *samples.through_program(drawn, kinds, shape, first)


def _program(call: Call) -> tuple[Call, Sample]:
    program, arrays, result = _run(call, [x.dtype for x in call.inputs], _SHAPE, None)
    inputs, options = tuple(map(layout_of, arrays)), (call.label, _SHAPE, program)
    if call.op is MAP:
        return MAP.describe(inputs, options), Sample(arrays, [result])
    core, dtype = call.core, call.outputs[0].dtype
    assert isinstance(core, FoldCall)
    result = folded(core.fold, result, call.computed_in, dtype, averages=core.averages, takes_root=core.fold.squares)
    return MAP_FOLD.describe(inputs, (*options, core.op.name, (1, True))), Sample(arrays, [result])


def _product(call: Call) -> tuple[Call, Sample]:
    dtypes, dtype = [x.dtype for x in call.inputs], call.core.outputs[0].dtype
    arrays, result = samples.product(dtypes[:2], call.computed_in, (*_SHAPE, _DEPTH), by_columns=False)
    options = False, False, dtype
    if call.op is MATMUL:
        return MATMUL.describe(tuple(map(layout_of, arrays)), options), Sample(arrays, [converted(result, dtype)])

    masked = isinstance(call, SearchCall) and len(call.topk.inputs) > 1
    program, extras, result = _run(call, [dtype, *dtypes[2 : len(dtypes) - masked]], _SHAPE, result)
    arrays += [*extras, np.ones(_SHAPE, bool)] if masked else extras
    inputs = tuple(map(layout_of, arrays))
    if not isinstance(call, SearchCall):
        return MATMUL_MAP.describe(inputs, (call.label, program, 2, options)), Sample(arrays, [result])
    largest = call.topk.largest
    small = MATMUL_TOPK.describe(inputs, (call.label, program, options, _BEST, largest, masked, False))
    return small, Sample(arrays, best(result, _BEST, largest))
