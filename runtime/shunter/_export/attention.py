"""Attention. A task takes a tile's rows of queries through the keys, a block at a time, with an online softmax."""

import math
from collections.abc import Sequence

from shunter._backends.planning import Operand, attention_operands, divide_up, round_up
from shunter._dtypes import BOOL
from shunter._export.elementwise import fill_with_zeros, in_dtype
from shunter._export.folds import Running
from shunter._export.panels import PANEL_BYTES, call_tile, packed, start_of
from shunter._export.writer import TYPES, Writer, at, constant, converted, read
from shunter._ops.folds import Fold, worst_value
from shunter._ops.fused import last_two_swapped
from shunter._ops.layers import AttentionCall

_MOST_BLOCK_KEYS = 128


def write_attention(w: Writer, call: AttentionCall, operands: Sequence[Operand]) -> None:
    if not call.sizes.keys:
        fill_with_zeros(w, operands[-1])
        return
    q, k, v, *masks, out = attention_operands(call, operands)
    (*batch, queries, width), (keys, value_width) = q.shape, v.shape[-2:]
    dtype, causal, tall = call.computed_in, call.hides_later_keys, w.unit.tile_rows
    kind, item, matrix = TYPES[dtype], dtype.itemsize, ("matrix", len(batch))
    panel = PANEL_BYTES // item
    block, room = round_up(divide_up(keys, divide_up(keys, _MOST_BLOCK_KEYS)), panel), round_up(value_width, panel)
    if width:
        q, k_panels = in_dtype(w, q, dtype), packed(w, k.permuted(last_two_swapped(range(len(k.shape)))), dtype)
    v_panels, sums = packed(w, v, dtype), w.temporary(dtype, (*batch, queries, room))
    tiles, scale = divide_up(queries, tall), constant(dtype.type(call.scale))

    shown, added = [f"key <= query + {call.diagonal}"] * causal, ""
    for mask in masks:
        entry = read(mask, BOOL if mask.dtype == BOOL else dtype, matrix, "query", "key")
        shown.append(f"{entry} != {0 if mask.dtype == BOOL else '-INFINITY'}")
        added = "" if mask.dtype == BOOL else f" + {entry}"
    is_shown = " and ".join(shown) or "0 == 0"

    with w.tasks("task", math.prod(batch) * tiles, call.flops):
        w.write(f"""
            matrix = task // {tiles}
            top = task % {tiles} * {tall}
            height = min({tall}, {queries} - top)
            end = {f"min({keys}, top + height + {call.diagonal})" if causal else keys}
            sums = {start_of(sums, matrix, "top")}
            scores = array({kind}, {tall * block})
            peaks = array({kind}, {tall})
            totals = array(f64, {tall})
            for row in range(height):
                peaks[row] = {constant(worst_value(dtype, True))}
                totals[row] = 0
            for i in range(height * {room}):
                sums[i] = 0""")
        with w.block(f"for first in range(0, end, {block})"):
            w.write(f"""
                count = min({block}, end - first)
                for i in range(height * {block}):
                    scores[i] = 0""")
            if width:
                with w.block(f"for left in range(first, first + count, {panel})"):
                    a = f"{start_of(q, matrix, 'top')}, {q.strides[-2] // item}, {q.strides[-1] // item}"
                    b = f"{start_of(k_panels, matrix)} + left * {width}, min({panel}, {keys} - left), 0"
                    call_tile(w, dtype, queries, 1, f"scores + (left - first), {block}, {a}, {b}, {width}")
            with w.block("for row in range(height)"):
                w.write(f"""
                    query = top + row
                    line = scores + row * {block}
                    for i in range(count):
                        key = first + i
                        score = line[i] * {scale}{added}
                        line[i] = score if {is_shown} else -INFINITY
                    for i in range(count, {block}):
                        line[i] = -INFINITY""")
                Running("peak", Fold.MAX, dtype).along(w, block, lambda: "line[i]")
                w.write(f"""
                    peak = larger(peak, peaks[row])
                    for i in range({block}):
                        line[i] = exp_nonpositive(line[i] - peak)""")
                Running("total", Fold.SUM, dtype).along(w, block, lambda: "line[i]")
                w.write(f"""
                    if first > 0:
                        shrink = exp_nonpositive(peaks[row] - peak)
                        totals[row] *= f64(shrink)
                        for i in range({room}):
                            sums[row * {room} + i] *= shrink
                    totals[row] += f64(total)
                    peaks[row] = peak""")
            with w.block(f"for left in range(0, {value_width}, {panel})"):
                w.write(f"step = min({panel}, {value_width} - left)")
                b = f"{start_of(v_panels, matrix)} + (left * {keys} + first * step), step, 0"
                call_tile(w, dtype, queries, 1, f"sums + left, {room}, scores, {block}, 1, {b}, count")

        # A weight of zero does not hide a value that is NaN, so such a row is summed again without its hidden keys.
        with w.block("for row in range(height)"):
            w.write(f"query = top + row\nline = sums + row * {room}")
            if shown:
                product = f"{read(q, dtype, matrix, 'query', 'i')} * {read(k, dtype, matrix, 'key', 'i')}"
                w.write(f"""
                    strays = i32(0)
                    for i in range({value_width}):
                        strays |= i32(not is_finite(line[i]))
                    if strays != 0:
                        for i in range({value_width}):
                            line[i] = 0
                        for key in range(end):
                            if {is_shown}:
                                dot = {kind}(0)
                                for i in range({width}):
                                    dot += {product}
                                weight = exp_nonpositive(min(0, dot * {scale}{added} - peaks[row]))
                                for i in range({value_width}):
                                    line[i] += weight * {read(v, dtype, matrix, "key", "i")}""")
            w.write(f"""
                share = {kind}(0 if totals[row] == 0 else 1 / totals[row])
                for i in range({value_width}):
                    {at(out, matrix, "query", "i")} = {converted("line[i] * share", dtype, out.dtype)}""")
