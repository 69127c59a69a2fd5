"""The builds that a plan launches, and for each a few small launches of that very build.

A small call would not do: large calls have builds of their own, and their later passes use further kernels.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from shunter._backends.gpu import along_axis, attention, elementwise, matmul, norm, quantized, scatter, selection, take
from shunter._backends.gpu.chain import Chain, map_chain
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, converted, folded, layout_of, scanned
from shunter._backends.gpu.checks.samples import FIRST_COUNT, Sample
from shunter._backends.gpu.checks.verdicts import Build
from shunter._backends.gpu.device import GpuDevice, GpuInfo
from shunter._backends.gpu.launch import PlannedKernel
from shunter._backends.gpu.plan import COUNTED, Plan, Task, Use
from shunter._backends.interface import Kernel, KernelError
from shunter._backends.planning import MatmulOperands, Operand
from shunter._codegen import FOLDS, OPCODES, Rescaled
from shunter._dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, DType, Shape
from shunter._layout import Layout, dense
from shunter._ops import OPS
from shunter._ops.along_axis import TopKCall
from shunter._ops.base import CONVERT, Call, Instruction
from shunter._ops.elementwise import ELEMENTWISE, Comparison
from shunter._ops.folds import Fold
from shunter._ops.gathering import NO_INDEX, SCATTER
from shunter._ops.layers import NormCall
from shunter._ops.quantized import PANEL, QUANTIZED_MATMUL, Format, QuantizedCall
from shunter._ops.quantizing import with_zeros, write_quantized

# Kernels that hand each other data in a form of their own, and so give an answer only together.
_TEAMS = _SELECTION, _ATTENTION = ("sort", "merge", "pick"), ("attention", "attention_finish")
# More than one group, on one axis; and all four axes.
_ELEMENTWISE_SHAPES = ((1061,), (2, 3, 5, 7))
_FORMULAS = {opcode: name for name, opcode in OPCODES.items()}
_COMPARISONS = {op.name for op in ELEMENTWISE if isinstance(op, Comparison)}

# A sample, and what plans its launches.
_Case = tuple[Sample, Callable[[Plan], None]]


@dataclass(frozen=True, slots=True)
class Origin:
    """The real call's plan, and what it is launched with."""

    device: GpuDevice
    plan: Plan
    multiplier: matmul.Multiplier | None
    driver: str  # with the version of a vendor's library
    cache_dir: Path | None


def builds_of(origin: Origin) -> list[Build]:
    teams = dict.fromkeys(_team_of(use, origin.plan) for use in origin.plan.uses)
    # Those that stand alone come first, since a team's samples may need them too.
    return [_PlannedBuild(origin, team) for team in sorted(teams, key=len)]


def _team_of(use: Use, plan: Plan) -> tuple[Use, ...]:
    """The use; and if its kernel is in a team, one build of each of the others that work on the same call."""
    team = next((team for team in _TEAMS if use.kernel in team), None)
    if not team:
        return (use,)

    def form(use: Use) -> tuple[Any, bool]:
        return plan.uses[use].constants, use.is_specialized

    mates = [x for x, task in plan.uses.items() if x.kernel in team and task.call is plan.uses[use].call]
    forms = {other.kernel: form(other) for other in [*reversed(mates), use]}
    return tuple(other for other in mates if forms[other.kernel] == form(other))


class _SamplePlan(Plan):
    def __init__(self, info: GpuInfo, layouts: Sequence[Layout], uses: Sequence[Use]) -> None:
        super().__init__(info, layouts)
        self._specialized = {use.kernel for use in uses if use.is_specialized}

    def specializes(self, kernel: str, size: int) -> bool:
        return kernel in self._specialized


class _PlannedBuild(Build):
    def __init__(self, origin: Origin, uses: tuple[Use, ...]) -> None:
        self._origin, self._uses, self.key = origin, uses, frozenset(uses)
        self._tasks = {use.kernel: origin.plan.uses[use] for use in uses}

    @property
    def name(self) -> str:
        task = next(iter(self._tasks.values()))
        kernel = "+".join(self._tasks)
        if task.kernel == "map":
            kernel += f" {_FORMULAS[task.opcode]}"
        elif fold := _fold_of(task):
            kernel += f" {fold.name.lower().replace('_', ' ')}"
        if task.fusion:
            kernel += f" with {'+'.join(each.kernel for each in task.fusion.program if each.inputs) or 'no op'}"
        notes = [f"{name.lower()}={value}" for name, value in (task.constants or {}).items() if "TILE" in name]
        if not task.fusion and any(use.is_specialized for use in self._uses):
            notes.append("for large calls")
        dtypes = dict.fromkeys(x.dtype.name for x in task.operands[:2] + task.operands[3:] if x)  # type: ignore[operator]
        return f"{kernel} ({', '.join([*dtypes, *notes])})"

    def recipe(self) -> Sequence[str]:
        recipes = []
        for use in self._uses:
            code = self._origin.device.recipe_of(use.spec) if use.spec else [self._origin.driver]
            recipes.append(repr((use.kernel, use.dtypes, use.opcode, *code)))
        return sorted(recipes)

    def load(self) -> None:
        for use in self._uses:
            if use.spec:
                self._origin.device.kernel(use.spec, self._origin.cache_dir)

    def cases(self) -> Iterator[tuple[Sample, Kernel]]:
        device, unchecked = self._origin.device, set(self._uses)
        for sample, add_launches in self._samples():
            plan = _SamplePlan(device.info, sample.layouts, self._uses)
            add_launches(plan)
            unchecked -= plan.uses.keys()
            yield sample, PlannedKernel(device, plan, self._origin.cache_dir)
        if unchecked:
            raise KernelError("no sample launches it, so it cannot be checked")

    def _samples(self) -> Iterator[_Case]:
        origin, (task, *_) = self._origin, self._tasks.values()
        if task.kernel in _SELECTION:
            return _selections(_call_of(task), origin.plan.group_size, merges="merge" in self._tasks)
        if task.kernel in _ATTENTION:
            return _attentions(self._tasks["attention"])
        if task.kernel == "map":
            return _maps(task)
        if task.kernel == "chain":
            return _chains(task)
        if task.kernel == "fold":
            return _folds(task, origin.plan.group_size)
        if task.kernel == "scan":
            return _scans(task, origin.plan.group_size)
        if task.kernel == "take":
            return _takes(task)
        if task.kernel == "scatter":
            return _scatters(task)
        if task.kernel == "quantized_matvec":
            return _quantized_products(task, origin.plan.group_size)
        if task.kernel in ("softmax", "norm"):
            return _lines(_call_of(task), origin.plan.group_size)
        assert task.constants or origin.multiplier, f"{task.kernel} has no samples"
        return _products(task, origin.multiplier)


def _dtype_of(task: Task, position: int) -> DType:
    operand = task.operands[position]
    assert operand
    return operand.dtype


def _call_of(task: Task) -> Call:
    assert task.call
    return task.call


def _fold_of(task: Task) -> Fold | Rescaled | None:
    if task.kernel == "fold":
        return FOLDS[task.opcode]
    return FOLDS[task.opcode // 2] if task.kernel == "scan" or (task.kernel == "scatter" and task.opcode) else None


def _in_order(arrays: Sequence[Any], by_columns: bool) -> list[Any]:
    return [np.asfortranarray(array) if by_columns else array for array in arrays]


def _maps(task: Task) -> Iterator[_Case]:
    formula, dtype, out_dtype = _FORMULAS[task.opcode], task.computed_in, _dtype_of(task, 3)
    dtypes = [_dtype_of(task, position) for position in range(task.arguments((0, 0, 0, 0))[0])]
    given = elementwise.computed_bits(dtype.type(3)) if formula == "constant" else 0

    def add_launches(plan: Plan) -> None:
        *inputs, out = plan.operands
        elementwise.map_onto(plan, formula, dtype, inputs, out, lambda starts: given or starts[-1])

    if not dtypes:
        (length,) = _ELEMENTWISE_SHAPES[0]
        values = np.full(length, 3, dtype) if given else np.arange(length, dtype=dtype)
        yield Sample([], [converted(Bounds.exactly(values), out_dtype)]), add_launches
        return
    # The kernel's own steps: it loads its inputs as its type, applies the formula, and converts as it stores.
    program = [Instruction(CONVERT, (position,), dtype) for position in range(len(dtypes))]
    if formula == "where":
        program[0] = Instruction(CONVERT, (0,), BOOL)
    if formula != "copy":
        loaded = tuple(range(len(dtypes), 2 * len(dtypes)))
        program.append(Instruction(formula, loaded, BOOL if formula in _COMPARISONS else dtype))
    program.append(Instruction(CONVERT, (len(dtypes) + len(program) - 1,), out_dtype))
    for shape in _ELEMENTWISE_SHAPES:
        arrays, result = samples.through_program(tuple(program), dtypes, shape)
        yield Sample(_in_order(arrays, True), [result]), add_launches


def _chain_like(task: Task) -> Chain:
    assert task.fusion
    chain = Chain(tuple(task.fusion.operands), task.fusion.program)
    return Chain(chain.operands, samples.with_made_up_numbers(chain.program, samples.kinds_of(chain)))


def _over(chain: Chain, stored: Sequence[Operand], shape: Shape) -> Chain:
    """The chain with a sample's operands."""
    steps = tuple(step * INT64.itemsize for step in samples.count_steps(shape))
    counts, unused = Operand(COUNTED, FIRST_COUNT * INT64.itemsize, INT64, shape, steps), iter(stored)
    return Chain(tuple(counts if x.slot == COUNTED else next(unused) for x in chain.operands), chain.program)


def _chains(task: Task) -> Iterator[_Case]:
    chain = _chain_like(task)

    def add_launches(plan: Plan) -> None:
        *inputs, out = plan.operands
        map_chain(plan, _over(chain, inputs, out.shape), out)

    for shape in _ELEMENTWISE_SHAPES:
        arrays, result = samples.through_program(chain.program, samples.kinds_of(chain), shape)
        yield Sample(_in_order(arrays, True), [converted(result, _dtype_of(task, 3))]), add_launches


def _folds(task: Task, group_size: int) -> Iterator[_Case]:
    chain, fold = _chain_like(task) if task.fusion else None, FOLDS[task.opcode]
    averages, takes_root = fold is Rescaled.QUOTIENT, fold in (Rescaled.NORM_OF_VALUES, Rescaled.NORM_OF_PARTS)
    plain = fold if isinstance(fold, Fold) else Fold.SUM if averages else Fold.SUM_OF_SQUARES

    def add_launches(shape: Shape, plan: Plan) -> None:
        *inputs, out = plan.operands
        x = _over(chain, inputs, shape) if chain else inputs[0]
        along_axis.fold_last_axis(plan, fold, x, task.computed_in, out, shape[-1] if averages else 1)

    # A whole group on each line; and a few threads on each of many lines that lie side by side.
    # Lines of two, since the largest of many truth values or clamped numbers is always the same.
    for shape, by_columns in (((3, 2 * group_size + 7), False), ((37, 19), True), ((67, 2), False)):
        if chain:
            arrays, terms = samples.through_program(chain.program, samples.kinds_of(chain), shape)
        else:
            arrays = [_terms(plain, _dtype_of(task, 0), shape)]
            terms = Bounds.exactly(arrays[0])
        if fold is Rescaled.NORM_OF_PARTS:  # a part is a sum of squares, or a norm with a minus sign
            arrays = [np.where(values < 0, values, values**2) for values in arrays]
        result = folded(plain, terms, task.computed_in, _dtype_of(task, 3), averages=averages, takes_root=takes_root)
        yield Sample(_in_order(arrays, by_columns), [result]), partial(add_launches, shape)


def _terms(fold: Fold | None, dtype: DType, shape: Shape) -> Array:
    (values,), _ = samples.through_program((), [dtype], shape)
    return samples.as_factors(values) if fold is Fold.PRODUCT else values


def _scans(task: Task, group_size: int) -> Iterator[_Case]:
    fold, dtype, has_carries = _fold_of(task), task.computed_in, bool(task.operands[1])
    assert isinstance(fold, Fold)

    def add_launches(lanes: tuple[int, bool], plan: Plan) -> None:
        x, carries, out = plan.operands
        along_axis.scan_lines(plan, fold, x, carries.broadcast_to(x.shape) if has_carries else None, dtype, out, lanes)

    for shape, lanes in (((3, 2 * group_size + 7), (group_size, True)), ((71, 19), (4, False))):
        x, carries = _terms(fold, _dtype_of(task, 0), shape), _terms(fold, dtype, (shape[0], 1))
        terms = np.hstack([carries if has_carries else np.full_like(carries, fold.neutral(dtype)), x.astype(dtype)])
        result = scanned(fold, Bounds.exactly(terms), dtype, _dtype_of(task, 3))
        expected = Bounds(result.low[:, 1:], result.high[:, 1:], result.known[:, 1:])
        yield Sample([*_in_order([x], not lanes[1]), carries], [expected]), partial(add_launches, lanes)


def _products(task: Task, multiplier: matmul.Multiplier | None) -> Iterator[_Case]:
    chain, constants = _chain_like(task) if task.fusion else None, task.constants or {}

    def add_launches(plan: Plan) -> None:
        a, b, *extras, c = plan.operands
        if constants:
            epilogue = _over(chain, [c, *extras], c.shape) if chain else None
            matmul.multiply_once(plan, task.kernel, constants, a, b, c, epilogue)
        elif multiplier:  # a vendor's library
            multiplier(plan, MatmulOperands(a, b, c), None)

    m, n = constants.get("TILE_M", 32), constants.get("TILE_N", 32)
    dtypes = _dtype_of(task, 0), _dtype_of(task, 1)
    # A batch, aligned for vector loads, with a whole tile; and odd sizes, with a k that is summed in two parts.
    for sizes, by_columns in (((2, m + 8, n, 24), False), ((5, n + 3, 261), True)):
        arrays, result = samples.product(dtypes, task.computed_in, sizes, by_columns)
        if chain:
            extras, result = samples.through_program(chain.program, samples.kinds_of(chain), sizes[:-1], result)
            arrays += extras
        yield Sample(arrays, [converted(result, _dtype_of(task, 3))]), add_launches


def _specimen(call: Call, extents: Shape) -> Any:
    specimen = call.op.specimen(call, extents)
    return call.op.describe(specimen.inputs, specimen.options)


def _lines(call: Call, group_size: int) -> Iterator[_Case]:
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


def _quantized_products(task: Task, group_size: int) -> Iterator[_Case]:
    call = _call_of(task)
    assert isinstance(call, QuantizedCall)
    form = Format(PANEL + 5, 0, call.form.bits, 16)
    # Each thread with several words, and a last one that is not full; and fewer words than threads.
    for rows, width in ((1, 2 * group_size + 3), (3, 19)):
        form = form._replace(width=width)
        values = np.empty(form.shapes[0], INT32)
        scales = write_quantized(samples.made_up(FLOAT32, form[:2], 1), form, values, threads=1)
        inputs = [samples.made_up(_dtype_of(task, 0), (rows, width), 0), values]
        if scales is not None:
            if call.form.has_zeros:
                scales = with_zeros(scales, samples.made_up(FLOAT32, scales.shape, 2))
            inputs.append(scales.astype(_dtype_of(task, 2)))
        small = QUANTIZED_MATMUL.describe(tuple(map(layout_of, inputs)), (*form[:-1], call.form.has_zeros, False))
        yield samples.of_call(small, inputs), partial(quantized.plan_quantized, call=small)


def _takes(task: Task) -> Iterator[_Case]:
    index_dtype, fills, length = _dtype_of(task, 1), bool(task.opcode & take.FILLS), 7
    indices = np.arange(19 * 15) * 5 % (2 * length) - length
    if index_dtype.kind == "u":
        indices %= length
    elif fills:
        indices[::4] = NO_INDEX

    def resolve(plan: Plan) -> None:
        take.resolve(plan, plan.operands[0], length, plan.operands[1], fills)

    if task.opcode & take.GIVES_INDICES:
        expected = Bounds.exactly(np.where(indices == NO_INDEX, 0, indices % length))
        yield Sample([indices.astype(index_dtype)], [expected]), resolve
        return
    inputs = dense(_dtype_of(task, 3), (3, length, 5)), dense(index_dtype, (19,))
    small: Any = OPS["take"].plain.describe(inputs, (1, 1 if fills else None))
    yield samples.of_picking(small, indices[:19].astype(index_dtype)), partial(take.plan_take, call=small)


def _scatters(task: Task) -> Iterator[_Case]:
    fold, dtype = _fold_of(task), _dtype_of(task, 3)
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


def _selections(call: Call, group_size: int, merges: bool) -> Iterator[_Case]:
    chunk = 2 * group_size
    for shape in ((2, 3 * chunk + 37 if merges else chunk - 3), (37, 19)):
        inputs = tuple(dense(x.dtype, shape) for x in call.inputs)
        if isinstance(call, TopKCall):
            small: Any = call.op.describe(inputs, (min(7, shape[1]), 1, call.largest))
            yield samples.of_picking(small), partial(selection.plan_topk, call=small)
        else:
            small = call.op.describe(inputs, (1, False))
            yield samples.of_picking(small), partial(selection.plan_arg_reduction, call=small)


def _attentions(task: Task) -> Iterator[_Case]:
    call, constants = _call_of(task), task.constants or {}
    m, n = constants["TILE_M"], constants["TILE_N"]
    value_width = constants["VALUE_TILES"] * n - 3
    for batch, queries, keys, causal in ((1, m + 3, n + 7, True), (2, 3, n + 7, False)):
        shapes = (queries, 19), (keys, 19), (keys, value_width), (queries, keys)
        inputs = tuple(dense(x.dtype, (batch, *shape)) for x, shape in zip(call.inputs, shapes, strict=False))
        small: Any = call.op.describe(inputs, (causal, 1 / 16))
        parts = 1 if causal else 2
        yield samples.of_call(small), partial(attention.plan_in_parts, call=small, method=f"{m}x{n}", parts=parts)
