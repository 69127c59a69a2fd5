"""One run reads one version of each tensor, whatever other threads write meanwhile.

A native call takes all of its buffers at once, under the GIL. Python takes them one by one: the host copy, a packed
form, a device's copy, and each again for a later action. So it checks afterwards that nothing was written in between.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, TypeVar

from shunter._dtypes import bits_of
from shunter._errors import ShunterError
from shunter._native import Handle, HostBuffer

if TYPE_CHECKING:
    from shunter._backends.interface import Device, Kernel, Packing, Region
    from shunter._memory import Memory

_Result = TypeVar("_Result")


def from_one_version(memory: Memory, tensors: Sequence[Handle], read: Callable[[Sequence[Handle]], _Result]) -> _Result:
    """`read(tensors)`. If one of them was written meanwhile, it is done again on snapshots, which no write reaches."""
    versions = _versions(tensors)
    try:
        result = read(tensors)
    except ShunterError:  # such as an index of one version that is out of range in another
        if _versions(tensors) == versions:
            raise
    else:
        if _versions(tensors) == versions:
            return result
        del result  # whose memory the second try needs
    return read(memory.snapshots(tensors))


def _versions(tensors: Sequence[Handle]) -> list[int]:
    return [x._storage.version for x in tensors]


def input_regions(
    memory: Memory,
    packed: Callable[[Handle, Packing], HostBuffer],
    operands: Sequence[Handle],
    device: Device,
    held_since: int,
    kernel: Kernel,
    weights: int,
) -> list[Region]:
    """A kernel's inputs on its device. With a packing, that form of the operand at `weights` is among them."""

    def region_of(position: int, x: Handle) -> Region:
        if position in kernel.takes_numbers and not x._layout.rank and x._storage.host:
            return None, bits_of(memory.read(x).flat[0])
        return memory.current(x._storage, device, held_since), x._offset

    def gather(tensors: Sequence[Handle]) -> list[Region]:
        regions = [region_of(position, x) for position, x in enumerate(tensors)]
        if packing := kernel.packing:
            place = packing.place(weights, len(regions))
            regions[place : place + 1] = [(packed(tensors[weights], packing), 0)]
        return regions

    return from_one_version(memory, operands, gather)
