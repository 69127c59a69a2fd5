"""Small launches of the kernels that work along lines: folds, scans, softmax, norms, selection and scatter."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from shunter._backends.gpu import arg_fold, elementwise, norm, scan, scatter, selection, softmax, sorting, threshold
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, folded, scanned
from shunter._backends.gpu.checks.cases import (
    Case,
    call_of,
    chain_like,
    chain_over,
    dtype_of,
    fold_of,
    in_order,
)
from shunter._backends.gpu.checks.samples import Sample
from shunter._backends.gpu.folds import fold_parts
from shunter._backends.gpu.lines import Lanes, Split
from shunter._backends.gpu.plan import Plan, Task
from shunter._codegen import FOLDS, Rescaled
from shunter._dtypes import FLOAT64, INT64, Array, DType, Shape
from shunter._layout import dense
from shunter._ops.along_axis import ArgCall, SoftmaxCall, TopKCall
from shunter._ops.base import Call
from shunter._ops.folds import Fold
from shunter._ops.gathering import SCATTER
from shunter._ops.layers import NormCall


def _splits(lanes: int, length: int, in_parts: bool) -> Iterator[tuple[Shape, Split]]:
    """So many lanes on lines of this length; a few on lines that lie side by side; and a few that go round again.

    The lengths are odd, so that some lines are aligned and some are not.
    """
    for shape, own in (((3, length), Lanes(lanes, True)), ((23, 77), Lanes(4, False)), ((5, 203), Lanes(2, True))):
        yield shape, Split.into(3 if in_parts else 1, own, shape[1], shape[1])


def folds(task: Task, group_size: int) -> Iterator[Case]:
    chain, fold = chain_like(task) if task.fusion else None, FOLDS[task.opcode]
    averages, takes_root = fold is Rescaled.QUOTIENT, fold in (Rescaled.NORM_OF_VALUES, Rescaled.NORM_OF_PARTS)
    plain = fold if isinstance(fold, Fold) else Fold.SUM if averages else Fold.SUM_OF_SQUARES

    def add_launches(shape: Shape, split: Split, plan: Plan) -> None:
        *inputs, out = plan.operands
        x = chain_over(chain, inputs, shape) if chain else inputs[0]
        fold_parts(plan, fold, x, task.computed_in, split, out, 2 * split.chunk, -1)

    # Each part is folded as if it were the end: a norm has its root, and a mean is of a whole chunk.
    def expected(terms: Bounds, split: Split) -> Bounds:
        padding = (0, 0), (0, split.parts * split.chunk - split.length)
        neutral = 1 if plain is Fold.PRODUCT else 0
        ends = (
            np.pad(x, padding, "edge") if plain in (Fold.MAX, Fold.MIN) else np.pad(x, padding, constant_values=neutral)
            for x in (terms.low, terms.high)
        )
        low, high, known = (x.reshape(-1, split.chunk) for x in (*ends, np.pad(terms.known, padding, "edge")))
        parts, dtype = Bounds(low, high, known), dtype_of(task, 3)
        result = folded(plain, parts, task.computed_in, dtype, averages=averages, takes_root=takes_root)
        return Bounds(*(x.reshape(-1, split.parts) for x in (result.low, result.high, result.known)))

    # Also lines of two, since the largest of many truth values or clamped numbers is always the same.
    splits = _splits(group_size, 2 * group_size + 7, in_parts=True)
    for shape, split in (*splits, ((67, 2), Split.into(1, Lanes(1, True), 2, 2))):
        if chain:
            arrays, terms = samples.through_program(chain.program, samples.kinds_of(chain), shape)
        else:
            arrays = [_terms(plain, dtype_of(task, 0), shape)]
            terms = Bounds.exactly(arrays[0])
        if fold is Rescaled.NORM_OF_PARTS:  # a part is a sum of squares, or a norm with a minus sign
            arrays = [np.where(values < 0, values, values**2) for values in arrays]
        sample = Sample(in_order(arrays, not split.lanes.are_neighbours), [expected(terms, split)])
        yield sample, partial(add_launches, shape, split)


def arg_folds(task: Task, group_size: int) -> Iterator[Case]:
    call = call_of(task)

    def add_launches(small: ArgCall, split: Split, plan: Plan) -> None:
        arg_fold.arg_fold_in_parts(plan, small, plan.operands[0], split, plan.operands[1])

    in_parts = bool(task.opcode & (arg_fold.WRITES_VALUES | arg_fold.READS_INDICES))
    for shape, split in _splits(group_size, 4 * group_size + 7, in_parts):
        small: Any = call.op.describe((dense(call.inputs[0].dtype, shape),), (1, True))
        sample = samples.of_picking(small)
        sample = Sample(in_order(sample.inputs, not split.lanes.are_neighbours), sample.expected)
        yield sample, partial(add_launches, small, split)


def _terms(fold: Fold | None, dtype: DType, shape: Shape) -> Array:
    (values,), _ = samples.through_program((), [dtype], shape)
    return samples.as_factors(values) if fold is Fold.PRODUCT else values


def scans(task: Task, group_size: int) -> Iterator[Case]:
    fold, dtype, has_carries = fold_of(task), task.computed_in, bool(task.operands[1])
    assert isinstance(fold, Fold)

    def add_launches(lanes: Lanes, plan: Plan) -> None:
        x, carries, out = plan.operands
        scan.scan_lines(plan, fold, x, carries.broadcast_to(x.shape) if has_carries else None, dtype, out, lanes)

    for shape, lanes in (((3, 2 * group_size + 7), Lanes(group_size, True)), ((71, 19), Lanes(4, False))):
        x, carries = _terms(fold, dtype_of(task, 0), shape), _terms(fold, dtype, (shape[0], 1))
        terms = np.hstack([carries if has_carries else np.full_like(carries, fold.neutral(dtype)), x.astype(dtype)])
        result = scanned(fold, Bounds.exactly(terms), dtype, dtype_of(task, 3))
        expected = Bounds(result.low[:, 1:], result.high[:, 1:], result.known[:, 1:])
        yield Sample([*in_order([x], not lanes.are_neighbours), carries], [expected]), partial(add_launches, lanes)


def _specimen(call: Call, extents: Shape) -> Any:
    specimen = call.op.specimen(call, extents)
    return call.op.describe(specimen.inputs, specimen.options)


def norms(call: Call, group_size: int) -> Iterator[Case]:
    assert isinstance(call, NormCall)
    for shape in ((3, 4 * group_size + 7), (9, 255), (37, 19)):
        # One that shows in the result, unless it is tiny: that has an opcode of its own.
        eps = 0.5 if norm.scaled_tiny_eps(call) is None else call.eps
        small = replace(_specimen(call, shape), eps=eps)
        yield samples.of_call(small), partial(norm.plan_norm, call=small)


def softmaxes(task: Task, group_size: int) -> Iterator[Case]:
    call = call_of(task)

    def add_launches(small: SoftmaxCall, split: Split, plan: Plan) -> None:
        x, out = (operand.with_axis_last(1) for operand in plan.operands)
        softmax.softmax_in_parts(plan, small, x, split, out)

    in_parts = bool(task.opcode & (softmax.WRITES_PAIRS | softmax.READS_PAIRS))
    for (lines, length), split in _splits(group_size, 4 * group_size + 7, in_parts):
        small = _specimen(call, (lines, length, 1) if split.lanes.are_neighbours else (1, length, lines))
        x = samples.made_up(small.inputs[0].dtype, small.inputs[0].shape, 0)
        if x.dtype.kind == "f":  # one line whose exp would overflow, but for subtracting its maximum
            x[0, :, 0] += 800 if x.dtype == FLOAT64 else 100
            x[-1, -1, -1] += 3  # and one whose parts have different maxima
        yield samples.of_call(small, [x]), partial(add_launches, small, split)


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


def selections(tasks: Mapping[str, Task], group_size: int) -> Iterator[Case]:
    """For those of topk's kernels that one call launches, by their names."""
    call = call_of(next(iter(tasks.values())))
    assert isinstance(call, TopKCall)

    def case(shape: Shape, k: int, method: threshold.Selection | None) -> Case:
        small: Any = call.op.describe(tuple(dense(x.dtype, shape) for x in call.inputs), (k, 1, call.largest))

        def add_launches(plan: Plan) -> None:
            x, *masks, values, indices = plan.operands
            mask = masks[0] if masks else None
            if method:
                entries = threshold.selected_entries(plan, small, method, x, mask, k)
            else:
                entries = sorting.sorted_entries(plan, small, x, mask, k)
            selection.write_best(plan, small, entries, values, indices)

        return samples.of_picking(small), add_launches

    if "select" in tasks:
        group, has_blocks = (tasks["select"].constants or {})["GROUP"], "leaders" in tasks
        yield case((2, 5 * group + 37), group // 2 + 3, threshold.Selection(group, (group + 6) * has_blocks))
        yield case((3, 731), 7, threshold.Selection(group, 10 * has_blocks))
    if tasks.keys() & {"sort", "merge"}:
        chunk = 2 * group_size
        yield case((2, 3 * chunk + 37 if "merge" in tasks else chunk - 3), 7, None)
        yield case((37, 19), 7, None)
