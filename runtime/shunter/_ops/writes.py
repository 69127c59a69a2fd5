"""Ops that change their first operand in place. Indexing and `out=` make them, eagerly and in graphs."""

from collections.abc import Iterator
from dataclasses import fields
from functools import cached_property
from typing import Any

import numpy as np

from shunter._dtypes import DType, computed_in, shape_text
from shunter._errors import ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import Call, Cut, OperandType, broadcasts_to, call_type, default_dtype
from shunter._ops.elementwise import ASTYPE, Elementwise, ElementwiseCall
from shunter._ops.gathering import SCATTER, Scatter, ScatterCall


@call_type
class AssignCall(ElementwiseCall):
    """To a backend it is a conversion, whose input broadcasts and whose output has any strides."""

    @cached_property
    def core(self) -> Call:
        (value,), (x,) = self.inputs, self.outputs
        return ASTYPE.describe((dense(value.dtype, x.shape),), (x.dtype,))


class Assign(Elementwise):
    operands = ("x", "value")
    results = ()
    writes = True

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        x, value = default_dtype(types[0]), types[1]
        return x, value if isinstance(value, np.dtype) else x

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> AssignCall:
        x, value = inputs
        if not broadcasts_to(value.shape, x.shape):
            raise ShapeError(
                f"{self.name}: the value is {shape_text(value.shape)}, and does not broadcast to {shape_text(x.shape)}"
            )
        return AssignCall(self, (value,), (x,), computed_in(value.dtype), x.size, None, (value.dtype,), ())

    def cuts(self, call: Call) -> Iterator[Cut]:
        return iter(())


@call_type
class AssignAtCall(ScatterCall):
    on_a_copy: ScatterCall

    @property
    def core(self) -> Call:
        return self.on_a_copy

    @property
    def bytes(self) -> int:
        return 2 * sum(x.nbytes for x in self.inputs)

    @property
    def dtype(self) -> DType:
        return self.outputs[0].dtype


class AssignAt(Scatter):
    results = ()
    writes = True

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> AssignAtCall:
        core = SCATTER.describe(inputs, options)
        same: dict[str, Any] = {field.name: getattr(core, field.name) for field in fields(core)}
        same.update(op=self, inputs=inputs[1:], outputs=inputs[:1])
        return AssignAtCall(**same, on_a_copy=core)


ASSIGN = Assign("assign", "x[...] = value.", "a")
ASSIGN_AT = AssignAt("assign_at", "scatter, on x itself.")
