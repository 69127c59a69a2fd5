"""Writes the manual's list of ops from their definitions."""

import inspect
from pathlib import Path

import shunter
from shunter._ops import FAMILIES
from shunter._ops.base import Op

TARGET = Path(__file__).parent.parent / "docs/reference/ops.md"
_HEAD = """\
<!-- `make functions` writes this page from the ops' definitions. -->

# List of ops

Each op is a function of `shunter`, a route (`POST /tensor/NAME`), a command (`shunter run NAME`) and a step of a JSON
pipeline, with the same argument names in each. Those marked `linalg.` have that prefix only in Python.
[The Python API](python.md#ops) has the rules that the ops share, and the details of attention, convolution and `topk`.
"""


def _entry(op: Op) -> str:
    name = op.name if hasattr(shunter, op.name) else f"linalg.{op.name}"
    function = getattr(shunter, op.name, None) or getattr(shunter.linalg, op.name)
    # What is not the op's own, such as `out` and `device`, is Python's alone.
    parameters = [
        str(parameter.replace(annotation=parameter.empty)).replace("'", '"')
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name in op.parameters()
    ]
    return f"- `{name}({', '.join(parameters)})`: {op.summary}\n"


def source() -> str:
    sections = (
        f"\n## {title}\n\n" + "".join(_entry(op) for op in sorted(ops, key=lambda op: op.name))
        for title, ops in FAMILIES.items()
    )
    return _HEAD + "".join(sections)


if __name__ == "__main__":
    TARGET.write_text(source())
