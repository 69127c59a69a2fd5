"""What the small launches of all kernel families are made from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shunter._backends.gpu.chain import Chain
from shunter._backends.gpu.checks import samples
from shunter._backends.gpu.checks.samples import FIRST_COUNT, Sample
from shunter._backends.gpu.plan import COUNTED, Plan, Task
from shunter._backends.planning import Operand
from shunter._codegen import FOLDS, OPCODES, Rescaled
from shunter._dtypes import INT64, DType, Shape
from shunter._ops.base import Call
from shunter._ops.folds import Fold

FORMULAS = {opcode: name for name, opcode in OPCODES.items()}

# A sample, and what plans its launches.
Case = tuple[Sample, Callable[[Plan], None]]


def dtype_of(task: Task, position: int) -> DType:
    operand = task.operands[position]
    assert operand
    return operand.dtype


def call_of(task: Task) -> Call:
    assert task.call
    return task.call


def fold_of(task: Task) -> Fold | Rescaled | None:
    if task.kernel == "fold":
        return FOLDS[task.opcode]
    return FOLDS[task.opcode // 2] if task.kernel == "scan" or (task.kernel == "scatter" and task.opcode) else None


def in_order(arrays: Sequence[Any], by_columns: bool) -> list[Any]:
    return [np.asfortranarray(array) if by_columns else array for array in arrays]


def chain_like(task: Task) -> Chain:
    assert task.fusion
    chain = Chain(tuple(task.fusion.operands), task.fusion.program)
    return Chain(chain.operands, samples.with_made_up_numbers(chain.program, samples.kinds_of(chain)))


def chain_over(chain: Chain, stored: Sequence[Operand], shape: Shape) -> Chain:
    """The chain with a sample's operands."""
    steps = tuple(step * INT64.itemsize for step in samples.count_steps(shape))
    counts, unused = Operand(COUNTED, FIRST_COUNT * INT64.itemsize, INT64, shape, steps), iter(stored)
    return Chain(tuple(counts if x.slot == COUNTED else next(unused) for x in chain.operands), chain.program)
