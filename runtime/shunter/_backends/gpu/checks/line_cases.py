"""Small launches of the kernels that work along lines: folds, scans, softmax, norms, selection and scatter."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shunter._backends.gpu import along_axis, elementwise, norm, scatter, selection
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, folded, scanned
from shunter._backends.gpu.checks.cases import (
    Case,
    chain_like,
    chain_over,
    dtype_of,
    fold_of,
    in_order,
)
from shunter._backends.gpu.checks.samples import Sample
from shunter._backends.gpu.plan import Plan, Task
from shunter._codegen import FOLDS, Rescaled
from shunter._dtypes import FLOAT64, INT64, Array, DType, Shape
from shunter._layout import dense
from shunter._ops.along_axis import TopKCall
from shunter._ops.base import Call
from shunter._ops.folds import Fold
from shunter._ops.gathering import SCATTER
from shunter._ops.layers import NormCall


def folds(task: Task, group_size: int) -> Iterator[Case]:
    chain, fold = chain_like(task) if task.fusion else None, FOLDS[task.opcode]
    averages, takes_root = fold is Rescaled.QUOTIENT, fold in (Rescaled.NORM_OF_VALUES, Rescaled.NORM_OF_PARTS)
    plain = fold if isinstance(fold, Fold) else Fold.SUM if averages else Fold.SUM_OF_SQUARES

    def add_launches(shape: Shape, plan: Plan) -> None:
        *inputs, out = plan.operands
        x = chain_over(chain, inputs, shape) if chain else inputs[0]
        along_axis.fold_last_axis(plan, fold, x, task.computed_in, out, shape[-1] if averages else 1)

    # A whole group on each line; and a few threads on each of many lines that lie side by side.
    # Lines of two, since the largest of many truth values or clamped numbers is always the same.
    for shape, by_columns in (((3, 2 * group_size + 7), False), ((37, 19), True), ((67, 2), False)):
        if chain:
            arrays, terms = samples.through_program(chain.program, samples.kinds_of(chain), shape)
        else:
            arrays = [_terms(plain, dtype_of(task, 0), shape)]
            terms = Bounds.exactly(arrays[0])
        if fold is Rescaled.NORM_OF_PARTS:  # a part is a sum of squares, or a norm with a minus sign
            arrays = [np.where(values < 0, values, values**2) for values in arrays]
        result = folded(plain, terms, task.computed_in, dtype_of(task, 3), averages=averages, takes_root=takes_root)
        yield Sample(in_order(arrays, by_columns), [result]), partial(add_launches, shape)


def _terms(fold: Fold | None, dtype: DType, shape: Shape) -> Array:
    (values,), _ = samples.through_program((), [dtype], shape)
    return samples.as_factors(values) if fold is Fold.PRODUCT else values


def scans(task: Task, group_size: int) -> Iterator[Case]:
    fold, dtype, has_carries = fold_of(task), task.computed_in, bool(task.operands[1])
    assert isinstance(fold, Fold)

    def add_launches(lanes: tuple[int, bool], plan: Plan) -> None:
        x, carries, out = plan.operands
        along_axis.scan_lines(plan, fold, x, carries.broadcast_to(x.shape) if has_carries else None, dtype, out, lanes)

    for shape, lanes in (((3, 2 * group_size + 7), (group_size, True)), ((71, 19), (4, False))):
        x, carries = _terms(fold, dtype_of(task, 0), shape), _terms(fold, dtype, (shape[0], 1))
        terms = np.hstack([carries if has_carries else np.full_like(carries, fold.neutral(dtype)), x.astype(dtype)])
        result = scanned(fold, Bounds.exactly(terms), dtype, dtype_of(task, 3))
        expected = Bounds(result.low[:, 1:], result.high[:, 1:], result.known[:, 1:])
        yield Sample([*in_order([x], not lanes[1]), carries], [expected]), partial(add_launches, lanes)


def _specimen(call: Call, extents: Shape) -> Any:
    specimen = call.op.specimen(call, extents)
    return call.op.describe(specimen.inputs, specimen.options)


def lines(call: Call, group_size: int) -> Iterator[Case]:
    for lines, length in ((3, 4 * group_size + 7), (37, 19)):
        if isinstance(call, NormCall):
            # One that shows in the result, unless it is tiny: that has an opcode of its own.
            eps = 0.5 if norm.scaled_tiny_eps(call) is None else call.eps
            small = replace(_specimen(call, (lines, length)), eps=eps)
            yield samples.of_call(small), partial(norm.plan_norm, call=small)
        else:
            small = _specimen(call, (lines, length, 1) if lines < length else (1, length, lines))
            x = samples.made_up(small.inputs[0].dtype, small.inputs[0].shape, 0)
            if x.dtype.kind == "f":  # one line whose exp would overflow, but for subtracting its maximum
                x[0, :, 0] += 800 if x.dtype == FLOAT64 else 100
            yield samples.of_call(small, [x]), partial(along_axis.plan_softmax, call=small)


def scatters(task: Task) -> Iterator[Case]:
    fold, dtype = fold_of(task), dtype_of(task, 3)
    assert not isinstance(fold, Rescaled)

    def add_launches(axis: int, plan: Plan) -> None:
        x, values, pairs, out = plan.operands
        elementwise.copy(plan, x, out)
        scatter.scatter_sorted(plan, fold, values.with_axis_last(axis), pairs, out.with_axis_last(axis))

    # Lines along memory, and side by side. Some places get no value, and some several.
    for axis, shape, places in ((1, (3, 97), (3, 131)), (0, (7, 37), (11, 37))):
        x, values = _terms(fold, dtype, shape), _terms(fold, dtype, places)
        indices = np.random.default_rng(axis).integers(0, shape[axis], places)
        lines = np.moveaxis(indices, axis, -1)
        pairs = np.ascontiguousarray(np.stack([np.sort(lines), np.argsort(lines, kind="stable")], axis=-1))
        layouts = dense(dtype, shape), dense(INT64, places), dense(dtype, places)
        small = SCATTER.describe(layouts, (axis, fold.combine if fold else "set"))
        expected = samples.of_call(small, [x, indices, values]).expected
        yield Sample([x, values, pairs], expected), partial(add_launches, axis)


def selections(call: Call, group_size: int, merges: bool) -> Iterator[Case]:
    chunk = 2 * group_size
    for shape in ((2, 3 * chunk + 37 if merges else chunk - 3), (37, 19)):
        inputs = tuple(dense(x.dtype, shape) for x in call.inputs)
        if isinstance(call, TopKCall):
            small: Any = call.op.describe(inputs, (min(7, shape[1]), 1, call.largest))
            yield samples.of_picking(small), partial(selection.plan_topk, call=small)
        else:
            small = call.op.describe(inputs, (1, False))
            yield samples.of_picking(small), partial(selection.plan_arg_reduction, call=small)
