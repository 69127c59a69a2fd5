"""A call as the integers that the native planner reads. native/planning/problem.h says what they mean."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shunter import _native
from shunter._dtypes import DTYPES, INT64, Shape, bits_of
from shunter._ops.along_axis import ArgReduction, AxesCall, FoldCall, Reduction, Scan, Softmax, Sort, TopK, TopKCall
from shunter._ops.base import CONSTANT, CONVERT, COUNT, Call, Instruction, Op
from shunter._ops.bisect import Bisect
from shunter._ops.elementwise import Elementwise
from shunter._ops.folds import Fold, worst_value
from shunter._ops.fused import ConvolveMap, Map, MapFold, MatmulMap, MatmulTopK, QuantizedMap, SearchCall
from shunter._ops.gathering import FirstNonzero, Gather, IndexedCall, Scatter, ScatterCall, Take
from shunter._ops.layers import Attention, AttentionCall, Norm, NormCall
from shunter._ops.matmul import Matmul, matmul_in
from shunter._ops.movement import Arange, Concat, ConcatCall, Full, Pad, PadCall
from shunter._ops.quantized import QuantizedCall, QuantizedMatmul
from shunter._ops.windows import Convolve, Pool, WindowsCall

Words = list[int]
_GENERATORS = {CONSTANT: -1, COUNT: -2}
_DTYPE_NUMBERS = {dtype: number for number, dtype in enumerate(DTYPES)}
_FOLD_NUMBERS = {fold: number for number, fold in enumerate(Fold)}
_MOST_WORK = 2**62


def problem_words(call: Call) -> Words:
    return next(_WRITERS[kind] for kind in type(call.op).__mro__ if kind in _WRITERS)(call)


def _words(
    call: Call,
    kind: str,
    shape: Shape,
    program: Sequence[Instruction] = (),
    axes: Shape = (),
    widths: Shape = (),
    /,
    **options: int,
) -> Words:
    words = [_native.PROBLEM_KINDS.index(kind), _DTYPE_NUMBERS[call.computed_in]]
    words += (min(work, _MOST_WORK) if type(work) is int else work for work in (call.flops, call.bytes))
    for layouts in (call.inputs, call.outputs):
        words.append(len(layouts))
        for x in layouts:
            words += (_DTYPE_NUMBERS[x.dtype], x.rank, *x.shape, x.rank, *x.strides)
    words += (len(shape), *shape, len(program))
    for kernel, inputs, dtype, given in program:
        number = _DTYPE_NUMBERS[dtype]
        opcode = number if kernel == CONVERT else _GENERATORS.get(kernel) or _native.opcode_of(kernel)
        words += (opcode, number, len(inputs), *inputs, len(given), *given)
    words += (len(axes), *axes, len(widths), *widths)
    for name, value in options.items():
        words += (_native.PROBLEM_OPTIONS.index(name), value)
    return words


def _generator(call: Call, instruction: Instruction) -> Words:
    return _words(call, "Map", call.outputs[0].shape, [instruction])


def _reduction(call: Call, program: Sequence[Instruction] = ()) -> Words:
    core = call.core
    assert isinstance(core, FoldCall)
    options = {"fold": _FOLD_NUMBERS[core.fold], "averages": core.averages}
    return _words(call, "Fold", core.inputs[0].shape, program, core.axes, **options)


def _along_axis(call: AxesCall, kind: str, **options: int) -> Words:
    return _words(call, kind, call.inputs[0].shape, (), call.axes, **options)


def _ranking(x: Call, k: int, largest: bool, nan_first: bool) -> dict[str, int]:
    worst = bits_of(worst_value(x.inputs[0].dtype, largest))
    return {"k": k, "largest": largest, "nan_first": nan_first, "has_mask": len(x.inputs) > 1, "number_bits": worst}


def _topk_options(topk: TopKCall) -> dict[str, int]:
    # As in a sort, NaN comes after every number.
    return _ranking(topk, topk.k, topk.largest, nan_first=topk.largest)


def _product(call: Call, kind: str, program: Sequence[Instruction] = (), **options: int) -> Words:
    options |= {"transpose_a": matmul_in(call).transpose_a, "transpose_b": matmul_in(call).transpose_b}
    return _words(call, kind, call.core.outputs[0].shape, program, (), **options)


def _quantized(call: Call) -> Words:
    core = call.core
    assert isinstance(core, QuantizedCall)
    options = {"bits": core.form.bits, "group": core.form.group, "has_zeros": core.form.has_zeros}
    return _words(call, "Quantized", call.outputs[0].shape, call.program, rounds=core.rounds, **options)


def _search(call: SearchCall) -> Words:
    options = _topk_options(call.topk)
    return _product(call, "Search", call.program, swaps_results=call.transposed, **options)


def _norm(call: NormCall) -> Words:
    x, eps = call.inputs[0], bits_of(np.float64(call.eps))
    options = {"centred": call.centred, "has_weight": "weight" in call.names}
    return _words(call, "Norm", x.shape, (), (x.rank - 1,), number_bits=eps, **options)


def _number(value: np.generic | None) -> dict[str, int]:
    return {} if value is None else {"has_number": True, "number_bits": bits_of(value)}


def _attention(call: AttentionCall) -> Words:
    scale = _number(None if call.given_scale is None else np.float64(call.given_scale))
    return _words(
        call, "Attention", call.outputs[0].shape, (), (), causal=bool(call.causal), diagonal=call.diagonal, **scale
    )


def _on_an_axis(call: IndexedCall | ConcatCall, kind: str, **options: int) -> Words:
    return _words(call, kind, call.outputs[0].shape, (), (call.axis,), **options)


def _scatter(call: ScatterCall) -> Words:
    options = {} if call.fold is None else {"combines": True, "fold": _FOLD_NUMBERS[call.fold]}
    return _words(call, "Scatter", call.shape, (), (call.axis,), **options)


def _pad(call: PadCall) -> Words:
    return _words(call, "Pad", call.outputs[0].shape, (), (), call.before, number_bits=bits_of(call.value))


def _over_windows(call: Call, kind: str, **options: int) -> Words:
    assert isinstance(call.core, WindowsCall)
    settings = (x for each in call.core.windows[:4] for x in each)
    return _words(call, kind, call.outputs[0].shape, call.program, (), tuple(settings), **options)


_WRITERS: dict[type[Op], Callable[[Any], Words]] = {
    Elementwise: lambda call: _words(call, "Map", call.outputs[0].shape, call.instructions),
    Map: lambda call: _words(call, "Map", call.shape, call.program),
    Full: lambda call: _generator(call, Instruction(CONSTANT, (), call.computed_in, (bits_of(call.value),))),
    Arange: lambda call: _generator(call, Instruction(COUNT, (), INT64, (0, 1))),
    Reduction: _reduction,
    MapFold: lambda call: _reduction(call, call.program),
    ArgReduction: lambda call: _along_axis(call, "Select", **_ranking(call, 1, call.largest, True)),
    TopK: lambda call: _along_axis(call, "Select", **_topk_options(call)),
    Softmax: lambda call: _along_axis(call, "Softmax", logarithm=call.logarithm),
    Norm: _norm,
    Take: lambda call: _on_an_axis(call, "Take", **_number(call.fill)),
    Gather: lambda call: _on_an_axis(call, "Gather"),
    Scatter: _scatter,
    FirstNonzero: lambda call: _words(call, "Nonzero", call.inputs[0].shape),
    Scan: lambda call: _along_axis(call, "Scan", fold=_FOLD_NUMBERS[call.fold]),
    Sort: lambda call: _along_axis(call, "Sort", largest=call.descending, gives_indices=call.gives_indices),
    Bisect: lambda call: _words(call, "Bisect", call.outputs[0].shape, after_equals=call.after_equals),
    Pad: _pad,
    Concat: lambda call: _on_an_axis(call, "Concat"),
    Matmul: lambda call: _product(call, "Matmul"),
    MatmulMap: lambda call: _product(call, "Matmul", call.program),
    MatmulTopK: _search,
    QuantizedMatmul: _quantized,
    QuantizedMap: _quantized,
    Attention: _attention,
    Convolve: lambda call: _over_windows(call, "Convolve", groups=call.groups),
    ConvolveMap: lambda call: _over_windows(call, "Convolve", groups=call.core.groups),
    Pool: lambda call: _over_windows(call, "Pool", fold=_FOLD_NUMBERS[call.fold]),
}
