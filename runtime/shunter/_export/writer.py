"""Writes one function of the loop language: its parameters, its lines, and the addresses of strided elements."""

import math
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shunter._backends.planning import Operand
from shunter._codegen.loops import VectorUnit
from shunter._dtypes import BOOL, DTYPES, FLOAT16, FLOAT32, INT16, UINT8, Array, DType, Shape, bits_of, is_integer
from shunter._export.memory import Address, Weights
from shunter._layout import Layout, coalesce
from shunter._native import Arena
from shunter._ops.along_axis import compared_in

_HELD_IN = {dtype: dtype for dtype in DTYPES} | {BOOL: UINT8, FLOAT16: INT16}
TYPES = {dtype: f"{held.kind}{8 * held.itemsize}" for dtype, held in _HELD_IN.items()}
INDEX_OUT_OF_RANGE, NEGATIVE_POWER, OUT_OF_MEMORY, UNFILLED_INDEX = 1, 2, 3, 4
_WORTH_SHARING = 1 << 15  # operations
Index = str | tuple[str, int]  # see `place`


def converted(x: str, source: DType, target: DType) -> str:
    if source == target:
        return x
    if source == FLOAT16:
        return converted(f"from_half({x})", FLOAT32, target)
    if target == BOOL:
        return f"u8(({x}) != 0)"
    if target == FLOAT16:
        return f"to_half(f64({x}))"
    if source.kind == "f" and is_integer(target):
        x = f"to_{TYPES[compared_in(target)]}({x})"
    return f"{TYPES[target]}({x})"


def constant(value: np.generic) -> str:
    if is_integer(held := _HELD_IN[value.dtype]):
        return f"{TYPES[value.dtype]}({value.view(held).item()})"
    if np.isfinite(value) and (value or not bits_of(value)):
        return f"{TYPES[value.dtype]}({value.item()!r})"
    return f"from_bits(i{8 * value.itemsize}({int(value.view(f'i{value.itemsize}'))}))"


def place(x: Operand, *indices: Index) -> str:
    """An element's index in its slot. A name counts along one axis, and (name, n) through the next n axes as one."""
    item, first = x.dtype.itemsize, 0
    terms = [str(x.offset // item)] if x.offset else []
    for name, rank in ((index, 1) if isinstance(index, str) else index for index in indices):
        sizes, (strides,) = coalesce(x.shape[first : first + rank], [x.strides[first : first + rank]])
        first += rank
        for axis, (size, stride) in enumerate(zip(sizes, strides, strict=True)):
            inner = math.prod(sizes[axis + 1 :])
            term = f"({name})" + f" // {inner}" * (inner > 1) + f" % {size}" * (axis > 0 and size > 0)
            terms += [term + f" * {stride // item}" * (stride != item)] * bool(stride)
    return " + ".join(terms) or "0"


def at(x: Operand, *indices: Index) -> str:
    return f"p{x.slot}[{place(x, *indices)}]"


def loaded(element: str, source: DType, target: DType) -> str:
    """Any byte but 0 is true."""
    return converted(f"u8({element} != 0)" if source == BOOL else element, source, target)


def read(x: Operand, dtype: DType, *indices: Index) -> str:
    return loaded(at(x, *indices), x.dtype, dtype)


class Writer:
    """An operand in slot n is the parameter pn."""

    def __init__(self, unit: VectorUnit, arena: Arena, weights: Weights) -> None:
        self.unit, self.weights = unit, weights
        self.helpers: dict[str, str] = {}  # functions that it calls, which other groups may share
        self.constants: dict[int, tuple[Array, int]] = {}  # by slot: a buffer, and where in it the slot starts
        self.temporaries: list[tuple[int, int]] = []
        self.faults: set[int] = set()
        self._arena = arena
        self._slots: list[tuple[DType, Callable[[], Address]]] = []
        self._lines: list[str] = []
        self._indent = "    "

    def parameter(self, layout: Layout, address: Callable[[], Address]) -> Operand:
        """`address` is called only if the function uses it."""
        self._slots.append((layout.dtype, address))
        return Operand(len(self._slots) - 1, 0, layout.dtype, layout.shape, layout.strides)

    def temporary(self, dtype: DType, shape: Shape) -> Operand:
        size = math.prod(shape) * dtype.itemsize
        self.temporaries.append((start := self._arena.take(size), size))
        self._slots.append((dtype, lambda: Address("arena", start)))
        return Operand(len(self._slots) - 1, 0, dtype, (), ()).densely(shape)

    def address(self, x: Operand) -> Address:
        return self._slots[x.slot][1]()

    def write(self, text: str) -> None:
        self._lines += [self._indent + line for line in textwrap.dedent(text).splitlines() if line.strip()]

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.write(head + ":")
        outer, self._indent = self._indent, self._indent + "    "
        self.write("pass")
        yield
        self._indent = outer

    @contextmanager
    def tasks(self, name: str, count: int, operations: float) -> Iterator[None]:
        """A loop whose turns are independent."""
        with self.block(
            f"for {name} in {'parallel' if count > 1 and operations >= _WORTH_SHARING else 'range'}({count})"
        ):
            yield

    def finish(self, about: str) -> tuple[str, Sequence[str]]:
        """The definition from after its name on, and the arguments to call it with."""
        body = "\n".join(self._lines)
        used = sorted({int(slot) for slot in re.findall(r"\bp(\d+)\b", body)})
        if not used:
            return "", []
        kinds = [TYPES[self._slots[slot][0]] for slot in used]
        head = ", ".join(f"p{slot}: Pointer[{kind}]" for slot, kind in zip(used, kinds, strict=True))
        if self.faults:
            text = f"({head}) -> i32:\n    {about!r}\n    fault = i32(0)\n{body}\n    return fault"
        else:
            text = f"({head}):\n    {about!r}\n{body}"
        return text, [f"pointer({kind}, {self._slots[slot][1]()})" for slot, kind in zip(used, kinds, strict=True)]
