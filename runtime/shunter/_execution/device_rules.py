"""An eager op's rules on GPUs. Each is a native sequence for the sizes of one bucket. See native/python/rules.h."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from shunter._execution.binding import REVIEW_SECONDS, REVIEW_SECONDS_WHILE_TUNING, Binding, Site
from shunter._execution.device_sequences import DeviceSequence, Example
from shunter._execution.rules import GeneralCall, node_of
from shunter._memory.copies import copy_on
from shunter._native import Handle
from shunter._ops.base import Op
from shunter._sizes import Case

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_MOST_REMEMBERED = 4096
_choices: dict[Hashable, object] = {}  # that have been made before. Native code knows one by identity.


def add_device_rule(
    engine: Engine, op: Op, operands: tuple[Any, ...], options: tuple[Any, ...], site: Site, binding: Binding
) -> None:
    """After a call that the binding has run. Its operands are tensors and Python numbers."""
    device, has_rivals = binding.field.device, len(site.bindings) > 1
    storages = [x._storage for x in operands if isinstance(x, Handle)]
    if any(x.shared and x.copies for x in storages):  # Python puts such calls in order with the owner's work.
        return
    if has_rivals and not any(copy_on(x, device) for x in storages):
        return
    # Writing a sequence takes a millisecond, so it waits for the second call of a kind.
    if (kind := (op, binding.field.key, binding.choice.winner.entrant)) not in _choices:
        if len(_choices) >= _MOST_REMEMBERED:
            _choices.clear()
        _choices[kind] = object()
        return
    is_tuning = any(site.bindings[each].choice.untried for each in engine.sites.devices_to_measure(site))
    review_at = engine.clock.now() + engine.clock.ticks(REVIEW_SECONDS_WHILE_TUNING if is_tuning else REVIEW_SECONDS)
    lesson = op, operands, options, op.size_options, _choices.get(kind), review_at
    if engine.learn_on_device(*lesson):
        return
    general = GeneralCall.of(op, operands, options)
    with Case(general.values).entered() as case:
        node = node_of(op, general.inputs, op.settle(general.options))
    example = Example(general.variables, general.values, list(case.guards), engine.plans_exactly(has_rivals))
    sources, scalars = range(len(operands)), {at for at, x in enumerate(general.inputs) if not x.rank}
    sequence = DeviceSequence(engine, [(node, binding)], sources, scalars, node.results, example, site.demand)
    if sequence.load():
        engine.learn_on_device(*lesson, sequence.native, has_rivals, general.dtypes)
