"""Small calls on JSON or npz that differ from an earlier one only in their tensors' numbers.

Checking a call and choosing its dtypes costs far more than a small op. So that is done once, the ordinary way, and what
came of it is kept. Anything unusual, and any number that does not fit, goes the ordinary way.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from shunter._dtypes import Array, own_dtype
from shunter._formats.json_text import write_json
from shunter._formats.outlines import Outline
from shunter._formats.text_tensor import TextTensor
from shunter._layout import Layout, dense
from shunter._ops.base import Op
from shunter._ops.views import View
from shunter._runtime import Runtime
from shunter._tensor import Tensor
from shunter.serving.calls import prepare, run_op

_MOST_RESULT_BYTES = 1 << 14
_MOST_SECONDS = 1e-4


@dataclass(frozen=True, slots=True)
class Repeat:
    """What the requests of one outline have in common."""

    _runtime: Runtime
    _op: Op
    _options: tuple[Any, ...]
    _operands: dict[str, Layout]
    _result_names: tuple[str, ...]
    _template: bytes

    @classmethod
    def learn(
        cls, runtime: Runtime, outline: Outline, op: Op, given: Mapping[str, Any], parsed: Mapping[str, Any]
    ) -> Self | None:
        """From a call that has no options but the op's own. None if it is not small, or not all of tensors."""
        tensors = {name for name, value in given.items() if isinstance(value, TextTensor | np.ndarray)}
        if isinstance(op, View) or tensors != outline.tensors.keys():
            return None
        call = prepare(runtime, op, parsed)
        names = call.op.operand_names(len(call.operands), call.options)
        layouts = [x._layout for x in call.operands]
        is_small = call.peak_bytes <= _MOST_RESULT_BYTES and call.seconds <= _MOST_SECONDS
        if not is_small or sorted(tensors) != sorted(names):
            return None
        if not all(x.size and x.rank for x in (*layouts, *call.outputs)):
            return None
        for name, layout in zip(names, layouts, strict=True):
            # Whether an array can be widened may depend on its values.
            if isinstance(array := given[name], np.ndarray) and layout != dense(own_dtype(array.dtype), array.shape):
                return None
        first = call.outputs[0]
        fields = [f'"{name}": %b' for name in op.results]
        fields += [f'"shape": {json.dumps(first.shape)}', f'"dtype": "{first.dtype.name}"']
        template = "{" + ", ".join([*fields, '"backend": "%b", "cycles": %d, "seconds": %a']) + "}\n"
        operands = dict(zip(names, layouts, strict=True))
        return cls(runtime, call.op, call.options, operands, op.results, template.encode())

    def decode(self, outline: Outline) -> tuple[Any, ...] | None:
        """The operands, or None if a number does not fit the dtype that was chosen before, or an array is damaged."""
        engine, operands = self._runtime._engine, []
        for name, layout in self._operands.items():
            if not outline.fill(name, array := np.empty(layout.shape, layout.dtype)):
                return None
            operands.append(engine.borrow(array, layout))
        return tuple(operands)

    def run(self, operands: tuple[Any, ...]) -> tuple[Tensor, ...]:
        return run_op(self._runtime, self._op, operands, self._options)

    def as_arrays(self, results: tuple[Tensor, ...]) -> dict[str, Array]:
        return dict(zip(self._result_names, map(self._runtime._engine.memory.read, results), strict=True))

    def as_json(self, results: tuple[Tensor, ...]) -> bytes:
        engine, backend, ticks = self._runtime._engine, str(results[0]._backend), results[0]._ticks
        printed = [b"".join(write_json(engine.memory.read(result))) for result in results]
        return self._template % (*printed, backend.encode(), ticks, engine.clock.seconds(ticks))
