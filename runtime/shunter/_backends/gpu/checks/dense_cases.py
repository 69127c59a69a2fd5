"""Small launches of the kernels for elementwise ops, products, take and attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from shunter._backends.gpu import attention, elementwise, matmul, quantized, take
from shunter._backends.gpu.chain import map_chain
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.bounds import Bounds, converted, evaluate, layout_of
from shunter._backends.gpu.checks.cases import (
    FORMULAS,
    Case,
    call_of,
    chain_like,
    chain_over,
    dtype_of,
    in_order,
)
from shunter._backends.gpu.checks.samples import Sample
from shunter._backends.gpu.plan import Plan, Task
from shunter._backends.planning import MatmulOperands
from shunter._dtypes import BOOL, FLOAT32, INT32, Shape
from shunter._layout import dense
from shunter._ops import OPS
from shunter._ops.base import CONVERT, Instruction
from shunter._ops.elementwise import ELEMENTWISE, Comparison
from shunter._ops.gathering import NO_INDEX
from shunter._ops.quantized import PANEL, QUANTIZED_MATMUL, Format, QuantizedCall
from shunter._ops.quantizing import with_zeros, write_quantized

_COMPARISONS = {op.name for op in ELEMENTWISE if isinstance(op, Comparison)}


def _elementwise_shapes(task: Task) -> tuple[Shape, ...]:
    """More than one group, on one axis; and all four axes. Inputs lie by columns, and the result by rows."""
    if (task.constants or {})["ITEMS"] == 1:
        return (1061,), (2, 3, 5, 7)
    # Runs and a ragged end; lines too short for runs; and a result in runs from inputs that have none.
    return (2085,), (2, 3, 7, 29), (3, 40)


def maps(task: Task) -> Iterator[Case]:
    formula, dtype, out_dtype = FORMULAS[task.opcode], task.computed_in, dtype_of(task, 3)
    dtypes = [dtype_of(task, position) for position in range(task.arguments((0, 0, 0, 0))[0])]
    given = elementwise.computed_bits(dtype.type(3)) if formula == "constant" else 0

    def add_launches(plan: Plan) -> None:
        *inputs, out = plan.operands
        elementwise.map_onto(plan, formula, dtype, inputs, out, lambda starts: given or starts[-1])

    if not dtypes:
        (length,) = _elementwise_shapes(task)[0]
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
    for shape in _elementwise_shapes(task):
        arrays, result = samples.through_program(tuple(program), dtypes, shape)
        yield Sample(in_order(arrays, True), [result]), add_launches
    # The last input as a number, which is an argument. Zero would look like one that was never passed.
    others, number = arrays[:-1], np.array(arrays[-1].flat[np.argmax(arrays[-1] != 0)])
    operands = [Bounds.exactly(np.broadcast_to(x, shape)) for x in (*others, number)]
    yield Sample([*others, number], [evaluate(tuple(program), operands, shape)]), add_launches


def chains(task: Task) -> Iterator[Case]:
    chain = chain_like(task)

    def add_launches(plan: Plan) -> None:
        *inputs, out = plan.operands
        map_chain(plan, chain_over(chain, inputs, out.shape), out)

    for shape in _elementwise_shapes(task):
        arrays, result = samples.through_program(chain.program, samples.kinds_of(chain), shape)
        yield Sample(in_order(arrays, True), [converted(result, dtype_of(task, 3))]), add_launches


def products(task: Task, multiplier: matmul.Multiplier | None) -> Iterator[Case]:
    chain, constants = chain_like(task) if task.fusion else None, task.constants or {}

    def add_launches(plan: Plan) -> None:
        a, b, *extras, c = plan.operands
        if constants:
            epilogue = chain_over(chain, [c, *extras], c.shape) if chain else None
            matmul.multiply_once(plan, task.kernel, constants, a, b, c, epilogue)
        elif multiplier:  # a vendor's library
            multiplier(plan, MatmulOperands(a, b, c), None)

    m, n = constants.get("TILE_M", 32), constants.get("TILE_N", 32)
    dtypes = dtype_of(task, 0), dtype_of(task, 1)
    # Sizes, and whether a and b lie by columns. A batch, aligned for vector loads, with a whole tile; and odd sizes,
    # with a k that is summed in two parts.
    forms: list[tuple[Shape, bool, bool]] = [((2, m + 8, n, 24), False, False), ((5, n + 3, 261), True, True)]
    if constants.get("RUN", 1) > 1:
        # b in matvec's runs, with an a that has them too; and with one that has none, and a k that ends within one.
        along_k = bool(constants["ALONG_K"])
        forms += [((m + 1, n + 8, 296), False, along_k), ((3, 1 if along_k else n, 261), True, along_k)]
    for sizes, *orders in forms:
        arrays, result = samples.product(dtypes, task.computed_in, sizes, by_columns=False)
        arrays = [x.mT.copy().mT if by_columns else x for x, by_columns in zip(arrays, orders, strict=True)]
        if chain:
            extras, result = samples.through_program(chain.program, samples.kinds_of(chain), sizes[:-1], result)
            arrays += extras
        yield Sample(arrays, [converted(result, dtype_of(task, 3))]), add_launches


def quantized_products(task: Task, group_size: int) -> Iterator[Case]:
    call = call_of(task)
    assert isinstance(call, QuantizedCall)
    form = Format(PANEL + 5, 0, call.form.bits, 16)
    # Each thread with several aligned steps, and a last one that is not full; and short rows that are not aligned.
    for rows, width in ((1, 4 * group_size + 3), (3, 19)):
        form = form._replace(width=width)
        values = np.empty(form.shapes[0], INT32)
        scales = write_quantized(samples.made_up(FLOAT32, form[:2], 1), form, values, threads=1)
        inputs = [samples.made_up(dtype_of(task, 0), (rows, width), 0), values]
        if scales is not None:
            if call.form.has_zeros:
                scales = with_zeros(scales, samples.made_up(FLOAT32, scales.shape, 2))
            inputs.append(scales.astype(dtype_of(task, 2)))
        small = QUANTIZED_MATMUL.describe(tuple(map(layout_of, inputs)), (*form[:-1], call.form.has_zeros, False))
        yield samples.of_call(small, inputs), partial(quantized.plan_quantized, call=small)


def takes(task: Task) -> Iterator[Case]:
    index_dtype, fills, length = dtype_of(task, 1), bool(task.opcode & take.FILLS), 7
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
    inputs = dense(dtype_of(task, 3), (3, length, 5)), dense(index_dtype, (19,))
    small: Any = OPS["take"].plain.describe(inputs, (1, 1 if fills else None))
    yield samples.of_picking(small, indices[:19].astype(index_dtype)), partial(take.plan_take, call=small)


def attentions(task: Task) -> Iterator[Case]:
    call, constants = call_of(task), task.constants or {}
    m, n = constants["TILE_M"], constants["TILE_N"]
    # Rows of odd lengths: every fourth is aligned for vector loads, and the others are read element by element.
    width, value_width = constants["TILE_K"] + 3, constants["VALUE_TILES"] * n - 3
    for batch, queries, keys, causal in ((1, m + 3, n + 7, True), (2, 3, n + 7, False)):
        shapes = (queries, width), (keys, width), (keys, value_width), (queries, keys)
        inputs = tuple(dense(x.dtype, (batch, *shape)) for x, shape in zip(call.inputs, shapes, strict=False))
        small: Any = call.op.describe(inputs, (causal, 1 / 16))
        parts = 1 if causal else 2
        yield samples.of_call(small), partial(attention.plan_in_parts, call=small, method=f"{m}x{n}", parts=parts)
