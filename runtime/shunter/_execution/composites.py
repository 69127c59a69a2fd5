"""A composite op that is called eagerly. It is a graph of one step, in which every size has a name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from shunter._dtypes import bits_of
from shunter._errors import ShunterError
from shunter._execution.plan import DevicePlan, NativePlan
from shunter._execution.plans import Plans
from shunter._execution.recent import Recent
from shunter._execution.rules import MOST_OPERANDS, with_names
from shunter._execution.tensors import view_of
from shunter._graph import Graph, Step
from shunter._graph.builder import GraphBuilder
from shunter._graph.types import TensorType
from shunter._layout import Layout
from shunter._native import Handle
from shunter._ops import OPS
from shunter._ops.base import Op
from shunter._ops.composite import Composite, Cutting
from shunter._ops.composites.manipulation import concat, stack
from shunter._ops.movement import CONCAT
from shunter._ops.views import View
from shunter._sizes import named

if TYPE_CHECKING:
    from shunter._execution.engine import Engine
    from shunter._execution.sites import Operands

_plans: Recent[Plans] = Recent()


class Run(NamedTuple):
    plans: Plans
    tensors: list[Handle]
    sizes: tuple[int, ...]


def as_run(engine: Engine, op: Composite, operands: Sequence[Handle], options: tuple[Any, ...]) -> Run:
    general, sizes = op.settle(options), dict[str, int]()
    if not isinstance(op, Cutting):
        general = tuple(with_names(x, sizes) if op.size_options >> at & 1 else x for at, x in enumerate(general))
    key = engine, op, tuple([(x._layout.dtype, x._layout.rank) for x in operands]), general
    if (plans := _plans.get(key)) is None:
        inputs = {
            f"operand{at}": TensorType(dtype, tuple(named(f"operand{at}.{axis}") for axis in range(rank)))
            for at, (dtype, rank) in enumerate(key[2])
        }
        plans = _plans.put(key, Plans(engine, _graph_of(op, inputs, general, sizes), gives_rules=True))
    return Run(plans, list(operands), tuple(sizes.values()))


def _graph_of(op: Composite, inputs: dict[str, TensorType], options: tuple[Any, ...], sizes: dict[str, int]) -> Graph:
    if not isinstance(op, Cutting):
        outputs: dict[str, Any] = dict.fromkeys(op.results)  # nothing reads their types
        return Graph(inputs, (), (Step(op, {}, tuple(inputs), options, op.results, None),), outputs, sizes)
    builder = GraphBuilder(inputs.__getitem__)
    for name, x in inputs.items():
        builder.add_input(name, {"dtype": x.dtype, "shape": x.shape})
    builder.add_step(op, op.keywords_of(list(inputs), options), op.results)
    return builder.finish(op.results)


def simplified(op: Op, operands: Operands, options: tuple[Any, ...]) -> tuple[Op, Operands, Any]:
    """A plan over so many named sizes would take quadratic time to make, so a long list is a concat of views."""
    if op not in (stack, concat) or len(operands) <= MOST_OPERANDS:
        return op, operands, options
    check(op, operands, options)
    if op is concat:
        (axis,) = op.settle(options)
        return CONCAT, tuple(cast(Any, x).ravel() if axis is None else x for x in operands), (axis or 0,)
    expand_dims, (axis,) = cast(View, OPS["expand_dims"]), stack.settle(options)
    views = (view_of(x, *cast(tuple[Layout, int], expand_dims.view(x._layout, ((axis,),)))) for x in operands)
    return CONCAT, tuple(views), (axis,)


def check(op: Composite, operands: Sequence[Handle], options: tuple[Any, ...]) -> None:
    """Raises what a plan would, but with this call's sizes, and names no step."""
    if isinstance(op, Cutting):
        types = {f"operand{at}": TensorType(x._layout.dtype, x._layout.shape) for at, x in enumerate(operands)}
        _graph_of(op, types, op.settle(options), {})
    else:
        op.describe(tuple(x._layout for x in operands), op.settle(options))


def run_composite(
    engine: Engine, op: Composite, operands: Operands, arguments: tuple[Any, ...], options: tuple[Any, ...]
) -> Any:
    """`arguments` are the operands as the next such call will give them, which its plan then serves natively."""
    if (simpler := simplified(op, operands, options))[0] is not op:
        return engine.run(*simpler)
    try:
        plans, tensors, sizes = as_run(engine, op, operands, options)
        results = plans.run(tensors, sizes)
    except ShunterError as error:
        check(op, operands, options)
        raise op.as_its_own(error) from None
    if not plans.cut:
        _learn(engine, op, Run(plans, tensors, sizes), arguments, options)
    return tuple(results) if results[1:] else results[0]


def _learn(engine: Engine, op: Composite, run: Run, arguments: tuple[Any, ...], options: tuple[Any, ...]) -> None:
    plan = run.plans.find(run.tensors, run.sizes)
    # Native code finds the same sizes in the options only if settling has made no text or array into numbers.
    given = dict[str, int]()
    with_names([x for at, x in enumerate(options) if op.size_options >> at & 1], given)
    is_general = isinstance(plan, DevicePlan) or (isinstance(plan, NativePlan) and not plan.is_exact)
    if not is_general or tuple(given.values()) != run.sizes or any(x._layout.size != 1 for x in plan.constants):
        return
    dtypes, bits = (
        [x._layout.dtype for x in run.tensors],
        [bits_of(engine.memory.read(x).flat[0]) for x in plan.constants],
    )
    call = op, arguments, options, op.size_options
    if isinstance(plan, NativePlan):
        plan.serves_a_rule = True
        engine.add_rule(*call, plan.sequence, dtypes, bits, plan.review_at)
    elif isinstance(plan, DevicePlan):
        sequence = plan.sequence.native
        engine.learn_on_device(*call, sequence, plan.review_at, sequence, plan.has_rivals, dtypes, bits)
