"""Memory that is shared with other array libraries, by DLPack and by the CUDA array interface."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from shunter import _native
from shunter._backends.gpu.device import ALIGNMENT, GpuDevice
from shunter._backends.gpu.reports import settle
from shunter._backends.in_flight import refusing_if_it_fails
from shunter._backends.interface import HOST, KernelError, Route
from shunter._dtypes import DTYPES, DType
from shunter._errors import ArgumentError, BackendUnavailableError, DTypeError
from shunter._execution.device_copy import copy_on_device
from shunter._execution.python_data import is_negated, refuse_masked
from shunter._execution.tensors import adopted, copy_in
from shunter._layout import Layout, dense_strides, extent, strided
from shunter._memory.copies import copies_of
from shunter._memory.foreign import ForeignCopy, foreign_copy
from shunter._native import Handle, Storage

if TYPE_CHECKING:
    from shunter._dtypes import Array
    from shunter._execution.engine import Engine

_CPU, _CUDA, _CUDA_PINNED, _CUDA_MANAGED = 1, 2, 3, 13  # DLPack's kinds of device
_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_CODES = {"i": 0, "u": 1, "f": 2, "b": 6}
_VERSION = (1, 0)
_Place = tuple[int, int]


class _Lent(NamedTuple):
    """Strides are in bytes. `owner` keeps the memory alive."""

    address: int
    layout: Layout
    writable: bool
    owner: object
    stream: int | None = None  # on which its owner says that it works


class _CudaCopy(ForeignCopy):
    __slots__ = ("_cache_dir", "_owner", "_streams")
    device: Any

    def __init__(
        self, storage: Storage, device: GpuDevice, block: Any, lent: _Lent | None, cache_dir: Path | None
    ) -> None:
        super().__init__(storage, device, block)
        self._owner, self._streams, self._cache_dir = lent and lent.owner, [lent.stream if lent else None], cache_dir

    def settle(self) -> Route:
        self.device.driver.lenders.wait_for_theirs(self._streams)
        return super().settle()

    def hand_back(self) -> None:
        self.device.driver.lenders.hand_back(self.buffer.bindable, (self._owner, self.buffer), self._streams)

    def read(self, start: int, target: Array) -> Route:
        self.device.driver.wait_for_others(self._streams)
        self.device.download(self._from(start), target).wait()
        return "staged"

    def write(self, start: int, source: Array) -> Route:
        self.device.driver.wait_for_others(self._streams)
        self.device.upload(source, self._from(start)).wait()
        return "staged"

    def _from(self, start: int) -> Any:
        return self.device.driver.borrow(self.buffer.buffer.handle + start) if start else self.buffer

    def copy_to_block(self, block: Any) -> Route:
        self.settle()
        copy_on_device(self.device, (self.buffer, 0), (block, 0), self.size, self._cache_dir)
        self.hand_back()
        return "device copy"

    def copy_from_block(self, block: Any, offset: int, start: int, size: int) -> Route:
        self.settle()
        try:
            copy_on_device(self.device, (block, offset), (self.buffer, start), size, self._cache_dir)
            self.hand_back()
        except KernelError:  # the kernel that copies is set aside
            staged = np.empty(offset + size, np.int8)
            self.device.download(block, staged).wait()
            return self.write(start, staged[offset:])
        return "device copy"


def from_dlpack(engine: Engine, x: Any) -> Handle:
    engine.check_open()
    if isinstance(x, Handle):
        return x if x._engine is engine else adopted(engine, x)
    refuse_masked(x)
    if is_negated(x):
        raise ArgumentError("from_dlpack: the tensor's memory holds the negatives of its values; use resolve_neg()")
    if hasattr(x, "__dlpack__"):
        try:
            x = _capsule_of(engine, x)
        except BackendUnavailableError:
            raise
        except (BufferError, RuntimeError, ValueError) as error:
            return _without_capsule(engine, x, error)
    elif (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        return _from_cuda_interface(engine, x, interface)
    taken = _native.take_capsule(x) if type(x).__name__ == "PyCapsule" else None
    if taken is None:
        raise ArgumentError(f"from_dlpack: needs an array with __dlpack__, or a capsule not yet used, not {x!r:.80}")
    address, shape, strides, (code, bits), (kind, ordinal), writable, owner = taken
    dtype = _shareable(_KINDS.get(code, "unknown") + str(bits) * (code != _CODES["b"]))
    lent = _lent(address, dtype, shape, [stride * dtype.itemsize for stride in strides], writable, owner)
    if kind in (_CUDA, _CUDA_MANAGED):
        return _on_card(engine, _card(engine, ordinal), lent)
    if kind not in (_CPU, _CUDA_PINNED):
        raise BackendUnavailableError(f"from_dlpack: takes memory of the CPU or of CUDA, not of device type {kind}")
    if not lent.layout.size:
        return engine.borrow(np.empty(lent.layout.shape, dtype), lent.layout)
    holder = SimpleNamespace(__array_interface__=_interface(lent), owner=owner)
    return engine.borrow(np.asarray(holder), lent.layout)


def _capsule_of(engine: Engine, x: Any) -> object:
    kind, ordinal = x.__dlpack_device__() if hasattr(x, "__dlpack_device__") else (_CPU, 0)
    card: Any = _card(engine, ordinal) if kind in (_CUDA, _CUDA_MANAGED) else None
    stream = {"stream": card.driver.stream} if card else {}
    try:
        return x.__dlpack__(**stream, max_version=_VERSION)
    except TypeError:  # from before capsules had versions
        return x.__dlpack__(**stream)


def _without_capsule(engine: Engine, x: Any, refusal: Exception) -> Handle:
    """PyTorch makes no capsule for a card that is not the thread's current one, but it still gives the address."""
    try:
        interface = x.__cuda_array_interface__
    except (AttributeError, KeyError, RuntimeError, TypeError):
        raise ArgumentError(f"from_dlpack: the {type(x).__name__} cannot be shared: {refusal}") from None
    return _from_cuda_interface(engine, x, interface)


def _from_cuda_interface(engine: Engine, x: object, interface: dict[str, Any]) -> Handle:
    if interface.get("mask") is not None:
        raise ArgumentError("from_dlpack: a CUDA array with a mask cannot be shared; fill it in first")
    given = np.dtype(interface["typestr"])
    dtype, (address, read_only) = _shareable(given.name if given.isnative else given.str), interface["data"]
    strides = interface.get("strides") or dense_strides(interface["shape"], dtype.itemsize)
    lent = _lent(address, dtype, interface["shape"], strides, not read_only, x)._replace(stream=interface.get("stream"))
    card = _card(engine, None, starts=False)
    if lent.layout.size:
        try:
            card = _card(engine, cast(Any, card.driver).ordinal_at(address))
        except LookupError:
            raise ArgumentError(f"from_dlpack: the address {address:#x} is not in a CUDA card's memory") from None
    return _on_card(engine, card, lent)


def _shareable(name: str) -> DType:
    for dtype in DTYPES:
        if dtype.name == name:
            return dtype
    raise DTypeError(
        f"from_dlpack: memory of {name} cannot be shared; convert it to one of {', '.join(map(str, DTYPES))}"
    )


def _lent(
    address: int, dtype: DType, shape: Sequence[int], strides: Sequence[int], writable: bool, owner: object
) -> _Lent:
    layout = strided(dtype, tuple(shape), tuple(strides))
    if layout.size and (not address or any(number % dtype.itemsize for number in (address, *strides))):
        raise ArgumentError(f"from_dlpack: the memory at {address:#x} is not aligned for {dtype}; copy it first")
    return _Lent(address, layout, writable, owner)


def _card(engine: Engine, ordinal: int | None, starts: bool = True) -> GpuDevice:
    """With None, any."""
    engine.hardware.pinned("cuda")  # which says why, if there is none
    for device in _cards(engine):
        if ordinal in (None, _place_of(device)[1]):
            if starts:
                with refusing_if_it_fails(device):
                    device.start()
            return device
    raise BackendUnavailableError(f"CUDA device {ordinal} is not available; `shunter devices` says why")


def _cards(engine: Engine) -> list[GpuDevice]:
    return [each for each in engine.hardware.others if isinstance(each, GpuDevice) and each.id.startswith("cuda:")]


def _place_of(card: Any) -> _Place:
    return _CUDA, card.driver.ordinal


def _on_card(engine: Engine, card: Any, lent: _Lent) -> Handle:
    if not lent.layout.size:
        return engine.borrow(np.empty(lent.layout.shape, lent.layout.dtype), lent.layout)
    # Kernels count on an aligned start. CUDA's allocations have one, so this is still inside the lender's.
    low, high = extent(lent.layout)
    start = (lent.address + low) // ALIGNMENT * ALIGNMENT
    storage = Storage(lent.address + high - start)
    storage.writable = lent.writable
    _CudaCopy(storage, card, card.driver.borrow(start), lent, engine.options.cache_dir)
    return engine.wrap(storage, lent.layout, lent.address - start)


def _offered_card(x: Handle) -> Any:
    """Others are offered a CUDA copy if the host has none, or if `to` asked for that one."""
    offered = (copy.device for copy in copies_of(x._storage) if not x._storage.host or copy.is_asked_for)
    return next((device for device in offered if device.id.startswith("cuda:")), None)


def dlpack_device(x: Handle) -> _Place:
    return _place_of(card) if (card := _offered_card(x)) else (_CPU, 0)


def to_dlpack(
    engine: Engine, x: Handle, stream: Any, max_version: Any, dl_device: _Place | None, copy: bool | None
) -> object:
    """The tensor's queued work is waited for, so it is ready on whichever stream the consumer names."""
    own = dlpack_device(x)
    kind, ordinal = place = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
    if kind != _CUDA and place != (_CPU, 0):
        raise BufferError(f"a tensor can be exported to the CPU or to CUDA, not to the device {place}")
    if kind == _CPU and stream not in (None, -1):
        raise BufferError("memory of the CPU has no stream")
    card = _card(engine, ordinal) if kind == _CUDA else None
    foreign = foreign_copy(x._storage)
    cannot_move = x._storage.shared and (foreign.device if foreign else None) is not card
    if copy is False and (cannot_move or place != own):
        raise BufferError(f"the tensor is on {', '.join(engine.memory.location(x._storage))}, so this takes a copy")
    is_copy = bool(copy or cannot_move or place != own)
    if is_copy:
        x = copy_in(engine, engine.memory.read(x))
    if not x._storage.writable and (max_version is None or max_version[0] < 1):
        raise BufferError("the tensor is read-only, which a capsule without a version cannot say")
    address, layout, writable, owner, _ = _lend(engine, x, card)
    strides = [stride // layout.dtype.itemsize for stride in layout.strides]
    dtype = _CODES[layout.dtype.kind], 8 * layout.dtype.itemsize
    exporter = _native.exporter(address, layout.shape, strides, dtype, place, writable, owner)
    capsule = exporter.__dlpack__(max_version=None if max_version is None else tuple(max_version))
    if is_copy:
        _native.mark_copied(capsule)
    return capsule


def cuda_interface(engine: Engine, x: Handle) -> dict[str, Any]:
    card = _offered_card(x)
    if card is None:
        raise AttributeError(f"__cuda_array_interface__: the tensor is on {HOST}; call .to('cuda') first")
    return _interface(_lend(engine, x, card)) | {"stream": None}


def _lend(engine: Engine, x: Handle, card: GpuDevice | None) -> _Lent:
    """From now on others can write the storage, so it stays where it is."""
    storage, memory = x._storage, engine.memory
    if card is None:
        array = memory.share_on_host(x)
        return _Lent(array.ctypes.data, x._layout, storage.writable, array)
    with refusing_if_it_fails(card):
        if not storage.shared:
            block = memory.current(storage, card)
            settle(block)
            block.keep_out_of_the_pool()  # freeing it waits for the others' queued work, and reusing it would not
            with memory.replacing(storage):
                _CudaCopy(storage, card, block, None, engine.options.cache_dir)
        with card.turn() as driver:
            driver.synchronize()
    foreign = foreign_copy(storage)
    assert foreign
    address = foreign.buffer.buffer.handle + x._offset if x._layout.size else 0
    return _Lent(address, x._layout, storage.writable, foreign)


def _interface(lent: _Lent) -> dict[str, Any]:
    layout = lent.layout
    strides = None if layout.strides == dense_strides(layout.shape, layout.dtype.itemsize) else layout.strides
    data = lent.address, not lent.writable
    return {"version": 3, "shape": layout.shape, "strides": strides, "typestr": layout.dtype.str, "data": data}
