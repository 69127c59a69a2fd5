"""A few rows against a quantized matrix. The loops over a panel's rows are for the compiler to vectorize."""

from collections.abc import Sequence

from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import FLOAT32
from shunter._export.elementwise import Expression
from shunter._export.writer import Writer, at, read
from shunter._ops.base import Call
from shunter._ops.quantized import PANEL, Format, QuantizedCall

_MOST_ROWS = 8  # Each reads the matrix again. More take the op's definition.
_LONGEST_SUM = 256  # as in matmul, for the same accuracy


def has_few_rows(call: QuantizedCall) -> bool:
    return call.rows <= _MOST_ROWS and call.form.width > 0


def write_quantized(w: Writer, call: Call, operands: Sequence[Operand]) -> None:
    core = call.core
    assert isinstance(core, QuantizedCall)
    (x, values, *scales), (*extras, out) = operands[: len(core.inputs)], operands[len(core.inputs) :]
    form, line = core.form, ("line", len(x.shape) - 1)
    terms, group = 32 // form.bits, form.group if scales else form.padded_width
    products = " + ".join(f"x{term} * {_weight(form, term)}" for term in range(terms))
    names = ["scale", "zero"][: len(scales) + form.has_zeros]
    rows = f"start // {group} * {len(names)}"
    after = Expression.of(call.program, extras, out.shape, FLOAT32)
    with w.tasks("task", core.rows * divide_up(form.rows, PANEL), core.flops):
        w.write(f"""
            panel = task // {core.rows}
            line = task % {core.rows}
            totals = array(f32, {PANEL})
            sums = array(f32, {PANEL})
            for lane in range({PANEL}):
                totals[lane] = 0""")
        step = max(each for each in (8, 16, 32, 64, 128, _LONGEST_SUM) if group % each == 0)
        with w.block(f"for first in range(0, {form.width}, {_LONGEST_SUM})"):
            w.write(f"for lane in range({PANEL}):\n    sums[lane] = 0")
            with w.block(f"for start in range(first, min(first + {_LONGEST_SUM}, {form.width}), {step})"):
                for row, name in enumerate(names):
                    w.write(f"""
                        {name} = array(f32, {PANEL})
                        for lane in range({PANEL}):
                            {name}[lane] = {read(scales[0], FLOAT32, "panel", f"{rows} + {row}", "lane")}""")
                with w.block(f"for k in range(start, min(start + {step}, {form.width}), {terms})"):
                    for term in range(terms):
                        is_there = f" if k + {term} < {form.width} else 0" if form.width % terms else ""
                        w.write(f"x{term} = {read(x, FLOAT32, line, f'k + {term}')}{is_there}")
                    w.write(f"""
                        for lane in range({PANEL}):
                            word = {at(values, "panel", f"k // {terms}", "lane")}
                            sums[lane] += {products}""")
            w.write(f"for lane in range({PANEL}):\n    totals[lane] += sums[lane]")
        with w.block(f"for lane in range(min({PANEL}, {form.rows} - panel * {PANEL}))"):
            w.write(f"column = panel * {PANEL} + lane")
            w.write(f"{at(out, line, 'column')} = {after.write(w, FLOAT32, line, 'column', given='totals[lane]')}")


def _weight(form: Format, term: int) -> str:
    if (bits := form.bits) == 16:
        return "from_bits(word & -65536)" if term else "from_bits(word << 16)"
    whole = f"f32((word >> {bits * term} & {2**bits - 1}) - {2 ** (bits - 1)})"
    return f"(({whole} - zero[lane]) * scale[lane])" if form.has_zeros else f"({whole} * scale[lane])"
