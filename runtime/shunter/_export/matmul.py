"""Matmul, with the elementwise ops and the topk that may follow it."""

from collections.abc import Sequence
from dataclasses import replace

from shunter._backends.planning import MatmulOperands, Operand, divide_up, round_up
from shunter._export.elementwise import Expression, in_dtype
from shunter._export.folds import Running
from shunter._export.panels import PANEL_BYTES, call_tile, packed, start_of
from shunter._export.selection import write_topk
from shunter._export.writer import TYPES, Writer, read
from shunter._ops.base import Call
from shunter._ops.folds import Fold
from shunter._ops.fused import SearchCall, last_two_swapped

_DEPTH = 256  # a panel stays in L1, and a longer running sum could miss the accuracy bound
_BLOCK_BYTES = 256 << 10  # of a, which stays in L2
_FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 48, 144
_MOST_PANELS = 4
_FEWEST_COLUMNS = 4


def write_matmul(w: Writer, call: Call, operands: Sequence[Operand]) -> None:
    core, (_, b, *extras, out) = call.core, operands
    shape, dtype = core.outputs[0].shape, core.computed_in
    after = Expression.of(call.program, extras, shape, dtype)
    if len(b.shape) == 1:
        after = replace(after, operands=[x.seen_as((*shape, 1), (*x.strides, 0)) for x in after.operands])
    problem = MatmulOperands.of(core, out)
    _, m, n, k = problem.sizes
    reads_well = problem.b.strides[-2] == b.dtype.itemsize and b.slot not in w.constants
    write = _write_dots if n < _FEWEST_COLUMNS or not k or (m == 1 and reads_well) else _write_tiles
    write(w, core, problem, after)


def write_search(w: Writer, call: SearchCall, operands: Sequence[Operand]) -> None:
    (*inputs, values, indices), topk = operands, call.topk
    masks = [inputs.pop() for _ in topk.inputs[1:]]
    scores = w.temporary(call.computed_in, call.shape)
    write_matmul(w, call, [*inputs, scores])
    if call.transposed:
        values, indices = (x.permuted(last_two_swapped(range(len(x.shape)))) for x in (values, indices))
    write_topk(w, topk, [scores, *masks, values, indices])


def _finish(w: Writer, after: Expression, c: Operand, product: str) -> None:
    """For the element at `line`, which counts the rows of all matrices, and `column`."""
    rank = len(after.operands[0].shape) if after.operands else 1
    value = after.write(w, c.dtype, ("line", rank - 1), "column", given=f"({product})")
    w.write(f"p{c.slot}[line * {c.shape[-1]} + column] = {value}")


def _write_dots(w: Writer, core: Call, problem: MatmulOperands, after: Expression) -> None:
    (_, m, n, k), dtype = problem.sizes, core.computed_in
    total = Running.of("total", Fold.SUM, dtype)
    matrix = f"line // {m}", len(problem.c.shape) - 2
    a, b = read(problem.a, dtype, matrix, f"line % {m}", "i"), read(problem.b, dtype, matrix, "i", "column")
    with w.tasks("task", problem.c.size, core.flops):
        w.write(f"line = task // {n}\ncolumn = task % {n}")
        total.along(w, k, lambda: f"{TYPES[total.dtype]}({a} * {b})")
        _finish(w, after, problem.c, f"{TYPES[dtype]}(total)")


def _write_tiles(w: Writer, core: Call, problem: MatmulOperands, after: Expression) -> None:
    """A task is a block of rows by a strip of panels; past the last whole strip, by one panel."""
    (count, m, n, k), dtype, unit = problem.sizes, core.computed_in, w.unit
    a, b = in_dtype(w, problem.a, dtype), packed(w, problem.b, dtype)
    item, matrix = dtype.itemsize, ("matrix", len(a.shape) - 2)
    width = PANEL_BYTES // item
    # Few rows leave registers for more panels.
    panels = max(1, min(unit.tile_panels * unit.tile_rows // min(m, unit.tile_rows), _MOST_PANELS, n // width))
    strip, depth = panels * width, divide_up(k, divide_up(k, _DEPTH))
    wide = n // strip
    strips = wide + divide_up(n - wide * strip, width)
    blocks = divide_up(m, max(_FEWEST_BLOCK_ROWS, min(_MOST_BLOCK_ROWS, _BLOCK_BYTES // (k * item))))
    rows = min(m, round_up(divide_up(m, blocks), unit.tile_rows))
    blocks = divide_up(m, rows)
    arguments = (
        f"sums + row * {strip}, {strip}, {start_of(a, matrix, 'top + row', 'start')}, {a.strides[-2] // item}, "
        f"{a.strides[-1] // item}, {start_of(b, matrix)} + (left * {k} + start * step), step, {k * width}, "
        f"min({depth}, {k} - start)"
    )
    with w.tasks("task", count * blocks * strips, core.flops / 8):
        w.write(f"""
            matrix = task // {blocks * strips}
            top = task // {strips} % {blocks} * {rows}
            rows = min({rows}, {m} - top)
            strip = task % {strips}
            left = strip * {width} + min(strip, {wide}) * {strip - width}
            step = {width if n % width == 0 else f"min({width}, {n} - left)"}
            columns = {strip if n == wide * strip else f"{strip} if strip < {wide} else step"}
            sums = array({TYPES[dtype]}, {rows * strip})
            for i in range(rows * {strip}):
                sums[i] = 0""")
        with w.block(f"for start in range(0, {k}, {depth})"), w.block(f"for row in range(0, rows, {unit.tile_rows})"):
            w.write(f"height = min({unit.tile_rows}, rows - row)")
            if panels > 1 and strips > wide:
                with w.block(f"if strip >= {wide}"):
                    call_tile(w, dtype, m, 1, arguments)
                    w.write("continue")
            call_tile(w, dtype, m, panels, arguments)
        with w.block("for row in range(rows)"):
            w.write(f"line = matrix * {m} + top + row")
            with w.block("for i in range(columns)"):
                w.write("column = left + i")
                _finish(w, after, problem.c, f"sums[row * {strip} + i]")
