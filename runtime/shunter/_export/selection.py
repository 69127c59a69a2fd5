"""topk."""

import math
from collections.abc import Sequence

from shunter._backends.planning import Operand
from shunter._export.writer import Writer, at, constant, read
from shunter._ops.along_axis import TopKCall
from shunter._ops.folds import worst_value
from shunter._ops.gathering import NO_INDEX


def write_topk(w: Writer, call: TopKCall, operands: Sequence[Operand]) -> None:
    """The indices are a heap, with the worst at its top, until they are sorted."""
    x, *masks, values, indices = operands
    lines = [x, *(mask.broadcast_to(x.shape) for mask in masks), values, indices]
    x, *masks, values, indices = (each.with_axis_last(call.axes[0]) for each in lines)
    k, largest, row = call.k, call.largest, ("row", len(x.shape) - 1)

    def heap(position: str) -> str:
        return at(indices, row, position)

    def value(index: str) -> str:
        return read(x, call.computed_in, row, f"index({index})")

    def beats(a: str, b: str) -> str:
        return f"above({a}, {b})" if largest else f"above({b}, {a})"

    def worse(a: str, b: str) -> str:
        return f"({beats(value(b), value(a))} or ({a} > {b} and not {beats(value(a), value(b))}))"

    def sink(size: str) -> None:
        """Puts `moved` in the place of the top."""
        w.write(f"""
            hole = 0
            while 2 * hole + 1 < {size}:
                child = 2 * hole + 1
                if child + 1 < {size} and {worse(heap("child + 1"), heap("child"))}:
                    child += 1
                if not {worse(heap("child"), "moved")}:
                    break
                {heap("hole")} = {heap("child")}
                hole = child
            {heap("hole")} = moved""")

    with w.tasks("row", math.prod(x.shape[:-1]), x.size):
        w.write("count = 0")
        with w.block(f"for i in range({x.shape[-1]})"):
            for mask in masks:
                w.write(f"if {at(mask, row, 'i')} == 0:\n    continue")
            w.write(f"""
                moved = i64(i)
                if count < {k}:
                    hole = count
                    count += 1
                    while hole > 0 and {worse("moved", heap("(hole - 1) // 2"))}:
                        {heap("hole")} = {heap("(hole - 1) // 2")}
                        hole = (hole - 1) // 2
                    {heap("hole")} = moved""")
            with w.block(f"elif {beats(value('i'), value(heap('0')))}"):
                sink("count")
        with w.block("for taken in range(1, count)"):
            w.write(f"moved = {heap('count - taken')}\n{heap('count - taken')} = {heap('0')}")
            sink("count - taken")
        w.write(f"""
            for i in range(count):
                {at(values, row, "i")} = {read(x, x.dtype, row, f"index({heap('i')})")}
            for i in range(count, {k}):
                {at(values, row, "i")} = {constant(worst_value(x.dtype, largest))}
                {heap("i")} = {NO_INDEX}""")
