"""A product's right operand as panels of 64 bytes, and the register tile that multiplies by them.

The form is the same for every instruction set. The last panel is as narrow as its columns: the tile reads on into the
next row, and those lanes are ignored.
"""

import math

import numpy as np

from shunter._backends.planning import Operand, divide_up
from shunter._dtypes import Array, DType
from shunter._export.writer import TYPES, Index, Writer, place, read
from shunter._layout import dense

PANEL_BYTES = 64


def packed(w: Writer, b: Operand, dtype: DType) -> Operand:
    """Each matrix as a vector, over the same batch axes. Weights are packed now, and the rest at every run."""
    *batch, k, n = b.shape
    own = [size if stride else 1 for size, stride in zip(batch, b.strides, strict=False)]
    b, width, count = b.seen_as((*own, k, n), b.strides), PANEL_BYTES // dtype.itemsize, math.prod(own)
    size = count * k * n + width
    if b.slot in w.constants:
        buffer, start = w.constants[b.slot]
        values: Array = np.ndarray(b.shape, b.dtype, buffer, start + b.offset, b.strides)
        key = id(buffer), start + b.offset, b.shape, b.strides, dtype
        address = w.weights.place(key, size * dtype.itemsize, lambda: _as_panels(values, dtype, width))
        panels = w.parameter(dense(dtype, (size,)), lambda: address)
    else:
        panels, across = w.temporary(dtype, (size,)), divide_up(n, width)
        with w.tasks("task", count * across, size):
            w.write(f"""
                matrix = task // {across}
                first = task % {across} * {width}
                columns = min({width}, {n} - first)
                for i in range({k}):
                    for j in range(columns):
                        element = {read(b, dtype, ("matrix", len(own)), "i", "first + j")}
                        p{panels.slot}[matrix * {k * n} + first * {k} + i * columns + j] = element""")
        w.write(f"for i in range({size - width}, {size}):\n    p{panels.slot}[i] = 0")
    return panels.densely((*own, k * n)).broadcast_to((*batch, k * n))


def _as_panels(b: Array, dtype: DType, width: int) -> Array:
    *batch, k, n = b.shape
    whole = n - n % width
    panels = b[..., :whole].reshape(*batch, k, whole // width, width).swapaxes(-2, -3)
    parts = [panels.reshape(*batch, k * whole), b[..., whole:].reshape(*batch, k * (n - whole))]
    return np.concatenate(parts, -1, dtype=dtype, casting="unsafe")


def start_of(x: Operand, *indices: Index) -> str:
    return f"p{x.slot} + ({place(x, *indices)})"


def tile(w: Writer, dtype: DType, rows: int, panels: int) -> str:
    """The name of a function that adds a product to `sums`. Its steps are in elements."""
    kind, lanes, across = TYPES[dtype], w.unit.vector_bytes // dtype.itemsize, PANEL_BYTES // w.unit.vector_bytes
    name, vectors = f"tile_{kind}_{rows}x{panels}", range(panels * across)
    cells = [(row, v, f"sums + ({row} * sums_row + {v * lanes})") for row in range(rows) for v in vectors]
    lines = [f"s{row}_{v} = vector_splat({kind}(0))" for row, v, _ in cells]
    lines.append("for i in range(depth):")
    for v in vectors:
        lines.append(f"    b{v} = vector_load(b + (i * b_row + {v // across} * b_panel + {v % across * lanes}))")
    for row in range(rows):
        lines.append(f"    a{row} = vector_splat(a[{row} * a_row + i * a_column])")
        lines += [f"    s{row}_{v} = vector_fma(a{row}, b{v}, s{row}_{v})" for v in vectors]
    lines += [f"vector_store({cell}, vector_add(vector_load({cell}), s{row}_{v}))" for row, v, cell in cells]
    w.helpers[name] = (
        f"@apart\ndef {name}(sums: Pointer[{kind}], sums_row: index, a: Pointer[{kind}], a_row: index, "
        f"a_column: index, b: Pointer[{kind}], b_row: index, b_panel: index, depth: index):\n    "
        + "\n    ".join(lines)
    )
    return name


def call_tile(w: Writer, dtype: DType, total_rows: int, panels: int, arguments: str) -> None:
    """For the tile that has `height` rows, where `total_rows` are taken a tile at a time."""
    whole, rest = divmod(total_rows, w.unit.tile_rows)
    heights = [w.unit.tile_rows] * bool(whole) + [rest] * bool(rest)
    calls = [f"{tile(w, dtype, height, panels)}({arguments})" for height in heights]
    w.write(f"if height == {heights[0]}:\n    {calls[0]}\nelse:\n    {calls[1]}" if calls[1:] else calls[0])
