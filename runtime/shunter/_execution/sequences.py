"""Nodes as one native sequence, which serves every call that meets its guards. See native/python/sequence.h."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from shunter import _native
from shunter._backends.cpu.problems import problem_words
from shunter._dtypes import DType, Shape
from shunter._execution.families import Family
from shunter._layout import Layout, dense_strides, strided
from shunter._scheduling import Node, Value
from shunter._sizes import equal, maximum, named
from shunter._sizes.formulas import Formulas

STRIDE = "stride "  # how the names of strides begin


class Variables(NamedTuple):
    """What a call gives: the shape and strides of the sources at `positions`, and then further sizes."""

    positions: Sequence[int] = ()
    names: Sequence[str] = ()


def any_layout(position: int, dtype: DType, rank: int) -> Layout:
    """Its sizes and strides are names that no user's can be."""
    shape: Shape = tuple(named(f"size {axis} of operand {position}") for axis in range(rank))
    strides: Shape = tuple(named(f"{STRIDE}{axis} of operand {position}", may_be_negative=True) for axis in range(rank))
    return strided(dtype, shape, strides)


def guards_for_dense(x: Layout) -> list[int]:
    axes = zip(x.shape, x.strides, dense_strides(x.shape, x.dtype.itemsize), strict=True)
    return [maximum(equal(size, 1), equal(own, wanted), equal(x.size, 0)) for size, own, wanted in axes]


def write_sequence(
    nodes: Sequence[tuple[Node, Family]],
    sources: Sequence[int],
    results: Sequence[Value],
    variables: Variables,
    guards: Iterable[int] = (),
) -> _native.KernelSequence:
    """`sources` are the buffers that the caller gives, in order."""
    formulas = Formulas(variables.names)
    made = [x for node, _ in nodes for x in node.results]
    slots = {buffer: slot for slot, buffer in enumerate([*sources, *(x.buffer for x in made)])}

    def place(x: Value) -> tuple[int, int]:
        return slots[x.buffer], formulas.register(x.offset)

    numbers: dict[Hashable, int] = {}
    kernels: list[tuple[_native.Family, list[int], int, int]] = []
    stages = []
    for node, family in nodes:
        if (number := numbers.setdefault((node.signature, family.native), len(kernels))) == len(kernels):
            words = formulas.registers(problem_words(node.call))
            kernels.append((family.native, words, len(node.inputs), node.call.op.weights))
        stages.append((number, [place(x) for x in node.places]))
    views = [
        (place(x), x.layout.dtype, formulas.registers(x.layout.shape), formulas.registers(x.layout.strides))
        for x in results
    ]
    sizes, checked = formulas.registers(x.layout.nbytes for x in made), formulas.registers(guards)
    return _native.KernelSequence(
        formulas.instructions, checked, len(sources), variables.positions, sizes, kernels, stages, views
    )
