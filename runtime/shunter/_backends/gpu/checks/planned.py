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

from shunter._backends.gpu import along_axis, attention, elementwise, matmul, norm, selection, take
from shunter._backends.gpu.chain import Chain, map_chain
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, converted, folded
from shunter._backends.gpu.checks.samples import FIRST_COUNT, Sample
from shunter._backends.gpu.checks.verdicts import Build
from shunter._backends.gpu.device import GpuDevice, GpuInfo
from shunter._backends.gpu.launch import PlannedKernel
from shunter._backends.gpu.plan import COUNTED, Plan, Task, Use
from shunter._backends.interface import Kernel, KernelError, Variant
from shunter._backends.planning import MatmulOperands, Operand
from shunter._codegen import OPCODES
from shunter._dtypes import BOOL, FLOAT64, INT64, DType, Shape
from shunter._layout import Layout, dense
from shunter._ops.along_axis import TopKCall
from shunter._ops.base import CONVERT, Call, Instruction
from shunter._ops.elementwise import ELEMENTWISE, Comparison
from shunter._ops.fused import SearchCall
from shunter._ops.gathering import NO_INDEX, TakeCall
from shunter._ops.layers import NormCall

# Kernels that hand each other data in a form of their own, and so give an answer only together.
_TEAMS = (("sort", "merge", "pick"), ("attention", "attention_finish"))
# More than one group, on one axis; and all four axes.
_ELEMENTWISE_SHAPES = ((1061,), (2, 3, 5, 7))
_FORMULAS = {opcode: name for name, opcode in OPCODES.items()}
_COMPARISONS = {op.name for op in ELEMENTWISE if isinstance(op, Comparison)}
_FOLDS = {
    "SUM": "sum",
    "SUM_OF_SQUARES": "squares",
    "MAX": "max",
    "MIN": "min",
    "QUOTIENT": "mean",
    "NORM_OF_VALUES": "norm",
    "NORM_OF_PARTS": "norm of parts",
}

# A sample, and what plans its launches.
_Case = tuple[Sample, Callable[[Plan], None]]


@dataclass(frozen=True, slots=True)
class Origin:
    """The real call's kernel, and how it was planned."""

    device: GpuDevice
    call: Call
    variant: Variant
    plan: Plan
    multiplier: matmul.Multiplier | None
    driver: str  # with the version of a vendor's library
    cache_dir: Path | None


def builds_of(origin: Origin) -> list[Build]:
    teams = dict.fromkeys(_team_of(use, origin.plan) for use in origin.plan.uses)
    # Those that stand alone come first, since a team's samples may need them too.
    return [_PlannedBuild(origin, team) for team in sorted(teams, key=len)]


def _team_of(use: Use, plan: Plan) -> tuple[Use, ...]:
    """The use; and if its kernel is in a team, one build of each of the others."""
    team = next((team for team in _TEAMS if use.kernel in team), None)
    if not team:
        return (use,)

    def form(use: Use) -> tuple[Any, bool]:
        return plan.uses[use].constants, use.is_specialized

    forms = {other.kernel: form(other) for other in reversed(plan.uses) if other.kernel in team}
    forms[use.kernel] = form(use)
    return tuple(other for other in plan.uses if forms.get(other.kernel) == form(other))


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
        elif task.kernel == "fold":
            kernel += f" {_fold_name(task)}"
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
        if "sort" in self._tasks:
            return _selections(origin.call, origin.plan.group_size, merges="merge" in self._tasks)
        if "attention" in self._tasks:
            return _attentions(origin.call, origin.variant, self._tasks["attention"])
        if task.kernel == "map":
            return _maps(task)
        if task.kernel == "chain":
            return _chains(task)
        if task.kernel == "fold":
            return _folds(task, origin.plan.group_size)
        if task.kernel == "take":
            assert isinstance(origin.call, TakeCall)
            return _takes(origin.call)
        if task.kernel in ("softmax", "norm"):
            return _lines(origin.call, origin.plan.group_size)
        assert origin.multiplier, f"{task.kernel} has no samples"
        return _products(task, origin.multiplier)


def _dtype_of(task: Task, position: int) -> DType:
    operand = task.operands[position]
    assert operand
    return operand.dtype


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


def _fold_name(task: Task) -> str:
    fold: Any = task.opcode
    return _FOLDS[fold.name]


def _folds(task: Task, group_size: int) -> Iterator[_Case]:
    chain, name = _chain_like(task) if task.fusion else None, _fold_name(task)
    fold: Any = task.opcode

    def add_launches(shape: Shape, plan: Plan) -> None:
        *inputs, out = plan.operands
        x = _over(chain, inputs, shape) if chain else inputs[0]
        along_axis.fold_last_axis(plan, fold, x, task.computed_in, out, shape[-1] if name == "mean" else 1)

    program, kinds = (chain.program, samples.kinds_of(chain)) if chain else ((), [_dtype_of(task, 0)])
    # A whole group on each line; and a few threads on each of many lines that lie side by side.
    # Lines of two, since the largest of many truth values or clamped numbers is always the same.
    for shape, by_columns in (((3, 2 * group_size + 7), False), ((37, 19), True), ((67, 2), False)):
        arrays, terms = samples.through_program(program, kinds, shape)
        if name == "norm of parts":  # a part is a sum of squares, or a norm with a minus sign
            arrays = [np.where(values < 0, values, values**2) for values in arrays]
        result = folded(name.removesuffix(" of parts"), terms, task.computed_in, _dtype_of(task, 3))
        yield Sample(_in_order(arrays, by_columns), [result]), partial(add_launches, shape)


def _products(task: Task, multiplier: matmul.Multiplier) -> Iterator[_Case]:
    chain, constants = _chain_like(task) if task.fusion else None, task.constants or {}

    def add_launches(plan: Plan) -> None:
        a, b, *extras, c = plan.operands
        if constants:
            epilogue = _over(chain, [c, *extras], c.shape) if chain else None
            matmul.multiply_once(plan, task.kernel, constants, a, b, c, epilogue)
        else:  # a vendor's library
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


def _takes(call: TakeCall) -> Iterator[_Case]:
    table, fills = dense(call.inputs[0].dtype, (3, 7, 5)), call.fill is not None
    indices = np.arange(19, dtype=INT64) * 5 % 14 - 7
    if fills:
        indices[::4] = NO_INDEX
    small: Any = call.op.describe((table, dense(INT64, (19,))), (1, 1 if fills else None))
    yield samples.of_picking(small, indices), partial(take.plan_take, call=small)


def _selections(call: Call, group_size: int, merges: bool) -> Iterator[_Case]:
    call = call.topk if isinstance(call, SearchCall) else call
    chunk = 2 * group_size
    for shape in ((2, 3 * chunk + 37 if merges else chunk - 3), (37, 19)):
        inputs = tuple(dense(x.dtype, shape) for x in call.inputs)
        if isinstance(call, TopKCall):
            small: Any = call.op.describe(inputs, (min(7, shape[1]), 1, call.largest))
            yield samples.of_picking(small), partial(selection.plan_topk, call=small)
        else:
            small = call.op.describe(inputs, (1, False))
            yield samples.of_picking(small), partial(selection.plan_arg_reduction, call=small)


def _attentions(call: Call, variant: Variant, task: Task) -> Iterator[_Case]:
    constants = task.constants or {}
    m, n = constants["TILE_M"], constants["TILE_N"]
    value_width = constants["VALUE_TILES"] * n - 3
    for batch, queries, keys, causal in ((1, m + 3, n + 7, True), (2, 3, n + 7, False)):
        shapes = (queries, 19), (keys, 19), (keys, value_width), (queries, keys)
        inputs = tuple(dense(x.dtype, (batch, *shape)) for x, shape in zip(call.inputs, shapes, strict=False))
        small: Any = call.op.describe(inputs, (causal, 1 / 16))
        parts = 1 if causal else 2
        yield samples.of_call(small), partial(attention.plan_in_parts, call=small, method=variant.method, parts=parts)
