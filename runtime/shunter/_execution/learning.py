"""An eager call through Python, after which native code can repeat those like it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shunter._ops.base import Op

if TYPE_CHECKING:
    from shunter._execution.binding import Binding, Site
    from shunter._execution.engine import Engine
    from shunter._execution.sites import Operands


def run_and_learn(
    engine: Engine, op: Op, operands: Operands, options: tuple[Any, ...], as_next_time: tuple[Any, ...]
) -> Any:
    """`as_next_time` are the operands as such calls will give them: tensors and Python numbers."""

    def learn(site: Site, binding: Binding | None) -> None:
        engine.learn(op, as_next_time, options)
        if binding and binding.kernel.plan:
            from shunter._execution.device_rules import add_device_rule  # A process without a GPU never loads it.

            add_device_rule(engine, op, as_next_time, options, site, binding)

    return engine.run(op, operands, options, then=learn)
