"""What `Runtime.explain` says of a composite op: its plan, as one candidate for each device."""

from typing import Any

from shunter._dispatch.decision import Decision
from shunter._execution.composites import as_run, check, simplified
from shunter._execution.engine import Engine
from shunter._execution.plan_report import report_plan
from shunter._execution.sites import Operands
from shunter._ops.composite import Composite


def explain_composite(engine: Engine, op: Composite, operands: Operands, options: tuple[Any, ...]) -> Decision:
    if (simpler := simplified(op, operands, options))[0] is not op:
        return engine.explain(*simpler)
    check(op, operands, options)
    plan, candidates = report_plan(*as_run(engine, op, operands, options))
    backend = candidates[0].backend if candidates else engine.hardware.host.reference.name
    return Decision(backend, f"it is made of other ops; {plan['reason']}", tuple(candidates))
