"""Ops on each element, with broadcasting. One line of ELEMENTWISE defines one."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from shunter._dtypes import BOOL, FLOAT32, FLOAT64, INT32, INT64, UINT64, DType, Shape, computed_in, shape_text
from shunter._errors import DTypeError, ShapeError
from shunter._layout import Layout, dense
from shunter._ops.base import (
    CONSTANT,
    CONVERT,
    REQUIRED,
    Call,
    Cut,
    Instruction,
    Op,
    OperandType,
    Option,
    Program,
    Specimen,
    Workload,
    broadcast_axis,
    broadcast_shape,
    call_type,
    default_dtype,
)
from shunter._options import parse_choice


@call_type
class ElementwiseCall(Call):
    kernel: str | None  # what to compute; None for a plain conversion
    loop: tuple[DType, ...]  # what the inputs are converted to first
    options: tuple[Any, ...]

    @property
    def dtype(self) -> DType:
        return self.loop[-1]

    @cached_property
    def instructions(self) -> Program:
        """The op as a program over its inputs, with every conversion spelled out. Empty if it only copies."""
        dtypes, program = [x.dtype for x in self.inputs], list[Instruction]()

        def emit(kernel: str, inputs: tuple[int, ...], dtype: DType, given: tuple[int, ...] = ()) -> int:
            program.append(Instruction(kernel, inputs, dtype, given))
            dtypes.append(dtype)
            return len(dtypes) - 1

        def converted(register: int, dtype: DType) -> int:
            return register if dtypes[register] == dtype else emit(CONVERT, (register,), dtype)

        result, wanted = 0, self.outputs[0].dtype
        if self.kernel:
            inputs = tuple(converted(at, computed_in(dtype)) for at, dtype in enumerate(self.loop))
            if set(self.loop) == {INT64, UINT64}:
                # No dtype holds both. If either reads as a negative int64, the unsigned one is the larger.
                inputs = tuple(converted(x, INT64) for x in inputs)
                zero, one = (emit(CONSTANT, (), INT64, (number,)) for number in (0, 1))
                differ = emit("less", (emit("minimum", inputs, INT64), zero), BOOL)
                ranks = (one if dtype == UINT64 else zero for dtype in self.loop)
                inputs = tuple(emit("where", (differ, *pair), INT64) for pair in zip(ranks, inputs, strict=True))
            result = emit(self.kernel, inputs, BOOL if wanted == BOOL else self.computed_in)
        converted(result, wanted)
        return tuple(program)


class Elementwise(Op):
    """Its dtypes are those of NumPy's ufunc `like`. `cost` is rough arithmetic for each element.

    `formula` is what GPUs compute from the inputs a, b and c, in the language of shaders/common.
    """

    def __init__(self, name: str, summary: str, formula: str, like: np.ufunc = np.positive, cost: int = 1) -> None:
        super().__init__(name, summary)
        self.formulas = {name: formula}
        self.like = like
        self.needs_floats = like.resolve_dtypes((INT32,) * like.nin + (None,))[0].kind == "f"
        self.needs_integers = not any(loop.startswith(FLOAT32.char) for loop in like.types)
        self.cost = cost
        self.may_overwrite = not self.writes and name != "pow"  # which refuses an integer's negative power
        if like.nin == 2:
            self.operands = ("a", "b")

    def loop_dtypes(self, types: tuple[OperandType, ...], options: tuple[Any, ...]) -> tuple[DType, ...]:
        """The inputs' dtypes, and then the result's."""
        try:
            return self.like.resolve_dtypes((*(BOOL if kind is bool else kind for kind in types), None))
        except TypeError:
            names = " and ".join(dict.fromkeys(getattr(kind, "__name__", str(kind)) for kind in types))
            raise DTypeError(f"{self.name}: is not defined for {names}; convert with astype") from None

    def kernel(self, options: tuple[Any, ...]) -> str | None:
        return self.name

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        return self.loop_dtypes(_with_a_dtype(types), ())[:-1]

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ElementwiseCall:
        shape = broadcast_shape(*(layout.shape for layout in inputs))
        if shape is None:
            shapes = " and ".join(
                f"{name} is {shape_text(layout.shape)}" for name, layout in zip(self.operands, inputs, strict=True)
            )
            raise ShapeError(f"{self.name}: {shapes}; to broadcast, sizes from the right must be equal or 1")
        *loop, result = self.loop_dtypes(tuple(layout.dtype for layout in inputs), options)
        output = dense(result, shape)
        flops, kernel = output.size * self.cost, self.kernel(options)
        return ElementwiseCall(self, inputs, (output,), computed_in(loop[-1]), flops, kernel, tuple(loop), options)

    def cuts(self, call: Call) -> Iterator[Cut]:
        rank = call.outputs[0].rank
        return (Cut(axis, tuple(broadcast_axis(x.shape, axis - rank) for x in call.inputs)) for axis in range(rank))

    def workload(self, call: ElementwiseCall) -> Workload:
        size = call.outputs[0].size
        kinds = (
            "dense" if x.size == size and x.is_dense else "scalar" if x.size == 1 else "strided" for x in call.inputs
        )
        variety = "" if call.kernel in (self.name, None) else f"{call.kernel} "
        return Workload(variety + ",".join(kinds), (size,))

    def specimen(self, call: ElementwiseCall, extents: Shape) -> Specimen:
        inputs = tuple(dense(x.dtype, extents if x.size > 1 else (1,)) for x in call.inputs)
        return Specimen(inputs, call.options, by_rows=len(inputs))


def _with_a_dtype(types: tuple[OperandType, ...]) -> tuple[OperandType, ...]:
    """Where all are Python numbers, they take the default dtype of the highest kind among them."""
    if any(isinstance(kind, np.dtype) for kind in types):
        return types
    return (default_dtype(next(kind for kind in (float, int, bool) if kind in types)),) * len(types)


class Comparison(Elementwise):
    """Compares rightly with an integer that the other operand's dtype cannot hold."""

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        if all(isinstance(kind, type) for kind in types) and any(kind is float for kind in types):
            return FLOAT64, FLOAT64  # as Python compares them
        return super().operand_dtypes(types)


class Rounding(Elementwise):
    """Integers and bools stay as they are."""

    def loop_dtypes(self, types: tuple[OperandType, ...], options: tuple[Any, ...]) -> tuple[DType, ...]:
        return (default_dtype(types[0]),) * 2

    def describe(self, inputs: tuple[Layout, ...], options: tuple[Any, ...]) -> ElementwiseCall:
        call = super().describe(inputs, options)
        return call if call.dtype.kind == "f" else replace(call, kernel=None)


class Gelu(Elementwise):
    options = (Option("approximate", "word", parse_choice("none", "tanh"), "none"),)

    def __init__(self, name: str, summary: str) -> None:
        super().__init__(name, summary, "a * (K(0.5) * erfc(a * K(-0.7071067811865476)))", np.exp, cost=30)
        self.formulas["gelu_tanh"] = "a * sigmoid(a * K(1.5957691216057308) * (a * a * K(0.044715) + ONE))"

    def kernel(self, options: tuple[Any, ...]) -> str:
        return "gelu_tanh" if options == ("tanh",) else "gelu"


class Where(Elementwise):
    operands = ("condition", "a", "b")

    def loop_dtypes(self, types: tuple[OperandType, ...], options: tuple[Any, ...]) -> tuple[DType, ...]:
        common = np.result_type(*(kind if isinstance(kind, np.dtype) else kind() for kind in _with_a_dtype(types[1:])))
        return BOOL, common, common, common

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        return self.loop_dtypes(types, ())[:-1]


class Astype(Elementwise):
    options = (Option.dtype(REQUIRED),)

    def loop_dtypes(self, types: tuple[OperandType, ...], options: tuple[Any, ...]) -> tuple[DType, ...]:
        return default_dtype(types[0]), options[0]

    def operand_dtypes(self, types: tuple[OperandType, ...]) -> tuple[DType, ...]:
        return (np.dtype(types[0]),)  # a Python float keeps all its digits until it is converted

    def kernel(self, options: tuple[Any, ...]) -> None:
        return None


ASTYPE = Astype("astype", "A copy of x in another dtype.", "a")
ROUND = Rounding("round", "The nearest whole number; a half goes to the even one.", "rint(a)", np.exp)
ELEMENTWISE = (
    Elementwise("add", "a + b.", "a + b", np.add),
    Elementwise("subtract", "a - b.", "a - b", np.subtract),
    Elementwise("multiply", "a * b.", "a * b", np.multiply),
    Elementwise("divide", "a / b; integers give float64.", "a / b", np.divide),
    Elementwise("pow", "a to the power b.", "power(a, b)", np.power, cost=30),
    Elementwise("maximum", "The larger of a and b; a NaN stays.", "larger(a, b)", np.maximum),
    Elementwise("minimum", "The smaller of a and b; a NaN stays.", "smaller(a, b)", np.minimum),
    Elementwise(
        "floor_divide", "a // b, rounded down; an integer over 0 gives 0.", "floored(a, b)", np.floor_divide, 20
    ),
    Elementwise("remainder", "a % b, with the sign of b.", "modulo(a, b)", np.remainder, cost=20),
    Elementwise("copysign", "a with the sign of b.", "signed_like(a, b)", np.copysign),
    Elementwise("atan2", "The angle of the point (b, a), from -pi to pi.", "atan2(a, b)", np.arctan2, cost=30),
    Elementwise("hypot", "sqrt(a * a + b * b), without its overflow.", "hypotenuse(a, b)", np.hypot, cost=8),
    Elementwise("bitwise_and", "a & b.", "a & b", np.bitwise_and),
    Elementwise("bitwise_or", "a | b.", "a | b", np.bitwise_or),
    Elementwise("bitwise_xor", "a ^ b.", "a ^ b", np.bitwise_xor),
    Elementwise("bitwise_left_shift", "a << b; 0 once every bit is gone.", "shifted_left(a, b)", np.left_shift),
    Elementwise("bitwise_right_shift", "a >> b, which keeps the sign.", "shifted_right(a, b)", np.right_shift),
    Comparison("equal", "a == b.", "truth(a == b)", np.equal),
    Comparison("not_equal", "a != b.", "truth(!(a == b))", np.not_equal),
    Comparison("less", "a < b.", "truth(a < b)", np.less),
    Comparison("less_equal", "a <= b.", "truth(a <= b)", np.less_equal),
    Comparison("greater", "a > b.", "truth(a > b)", np.greater),
    Comparison("greater_equal", "a >= b.", "truth(a >= b)", np.greater_equal),
    Elementwise("negative", "-x.", "-a", np.negative),
    Elementwise("abs", "The absolute value.", "absolute(a)", np.absolute),
    Elementwise("relu", "max(x, 0); a NaN stays.", "larger(a, ZERO)", np.absolute),
    Elementwise("sqrt", "The square root.", "sqrt(a)", np.sqrt, cost=4),
    Elementwise("exp", "e to the power x.", "exp(a)", np.exp, cost=15),
    Elementwise("log", "The natural logarithm.", "log(a)", np.exp, cost=20),
    Elementwise("log2", "The logarithm to the base 2.", "binary_log(a)", np.exp, cost=20),
    Elementwise("expm1", "exp(x) - 1, accurate near 0.", "expm1(a)", np.exp, cost=20),
    Elementwise("log1p", "log(1 + x), accurate near 0.", "log1p(a)", np.exp, cost=20),
    Elementwise("sin", "The sine, of radians.", "sin(a)", np.exp, cost=20),
    Elementwise("cos", "The cosine, of radians.", "cos(a)", np.exp, cost=20),
    Rounding("floor", "The largest whole number that is not above x.", "floor(a)", np.exp),
    ROUND,
    Elementwise("tanh", "The hyperbolic tangent.", "tanh(a)", np.exp, cost=20),
    Elementwise("erf", "The error function.", "erf(a)", np.exp, cost=30),
    Elementwise("sigmoid", "1 / (1 + exp(-x)).", "sigmoid(a)", np.exp, cost=20),
    Elementwise("silu", "x * sigmoid(x).", "a * sigmoid(a)", np.exp, cost=20),
    Gelu("gelu", 'x times the normal distribution function; approximate="tanh" gives the tanh form.'),
    Where("where", "a where the condition holds, else b.", "a != ZERO ? b : c"),
    ASTYPE,
)
