"""A composite op that is called eagerly. It is a graph of one step, in which every size has a name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from shunter._dispatch.decision import Candidate, Decision
from shunter._dtypes import bits_of
from shunter._errors import ShunterError
from shunter._execution.plan import NativePlan
from shunter._execution.plan_report import describe_plan
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.rules import with_names
from shunter._graph import Graph, Step
from shunter._graph.types import TensorType
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._sizes import named

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_plans: Recent[Plans] = Recent()


class Run(NamedTuple):
    plans: Plans
    tensors: list[Handle]
    sizes: tuple[int, ...]


def as_run(engine: Engine, op: Op, operands: Sequence[Handle], options: tuple[Any, ...]) -> Run:
    settled, sizes = op.settle(options), dict[str, int]()
    general = tuple(with_names(x, sizes) if op.size_options >> at & 1 else x for at, x in enumerate(settled))
    key = engine, op, tuple((x._layout.dtype, x._layout.rank) for x in operands), general
    if (plans := _plans.get(key)) is None:
        inputs = {
            name: TensorType(x._layout.dtype, tuple(named(f"{name}.{axis}") for axis in range(x._layout.rank)))
            for name, x in zip(op.operand_names(len(operands), settled), operands, strict=True)
        }
        step = Step(op, {}, tuple(inputs), general, op.results, None)
        # Nothing reads the type of this output.
        outputs = dict.fromkeys(op.results, next(iter(inputs.values())))
        plans = _plans.put(key, Plans(engine, Graph(inputs, (), (step,), outputs, sizes)))
    return Run(plans, list(operands), tuple(sizes.values()))


def run_composite(
    engine: Engine, op: Op, operands: Sequence[Handle], arguments: tuple[Any, ...], options: tuple[Any, ...]
) -> Handle:
    """`arguments` are the operands as the next such call will give them, which its plan then serves natively."""
    plans, tensors, sizes = as_run(engine, op, operands, options)
    try:
        (result,) = plans.run(tensors, sizes)
    except ShunterError:
        op.describe(tuple(x._layout for x in operands), op.settle(options))  # which says the same, and names no step
        raise
    plan = plans.find(tensors, sizes)
    # Native code finds the same sizes in the options only if settling has made no text or array into numbers.
    given = dict[str, int]()
    with_names([x for at, x in enumerate(options) if op.size_options >> at & 1], given)
    if isinstance(plan, NativePlan) and not plan.is_exact and tuple(given.values()) == sizes:
        constants = [engine.memory.read(x) for x in plan.constants]
        if all(array.size == 1 for array in constants):
            dtypes, bits = [x._layout.dtype for x in operands], [bits_of(array.flat[0]) for array in constants]
            engine.add_rule(op, arguments, options, op.size_options, plan.sequence, dtypes, bits, plan.review_at)
    return result


def explain_composite(engine: Engine, op: Op, operands: Sequence[Handle], options: tuple[Any, ...]) -> Decision:
    op.describe(tuple(x._layout for x in operands), op.settle(options))
    plan = describe_plan(*as_run(engine, op, operands, options))
    kernels = [action for action in plan["actions"] if "group" in action]
    moving = sum(action["predicted_seconds"] for action in plan["actions"] if "group" not in action)
    backend = max(kernels, key=lambda kernel: kernel["predicted_seconds"])["backend"]
    is_measured = all(kernel["measured_seconds"] for kernel in kernels)
    seconds = sum(kernel["measured_seconds" if is_measured else "predicted_seconds"] for kernel in kernels)
    groups = ", ".join(kernel["group"] for kernel in kernels)
    reason = f"it is made of other ops; {plan['reason']}"
    return Decision(backend, reason, (Candidate(backend, seconds, moving, is_measured, groups),))
