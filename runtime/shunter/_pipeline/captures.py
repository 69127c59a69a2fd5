"""The tensors and arrays that a pipeline holds. Each run reads them as they are then."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from shunter._dtypes import Array, supported_dtype
from shunter._errors import ArgumentError
from shunter._execution.operands import from_lender
from shunter._execution.python_data import PYTHON_DATA, is_lender, is_masked_array, to_array
from shunter._execution.tensors import adopted, copy_in
from shunter._native import Handle

if TYPE_CHECKING:
    from shunter._execution.engine import Engine

_BLOCK = 1 << 16


def digest_of(array: Array) -> int:
    """Tells whether an array has been written. A file that is mapped read-only may be huge, and is not read."""
    import xxhash

    if array.dtype.hasobject or _is_read_only_file(array):
        return 0
    digest = xxhash.xxh3_64()
    for block in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=_BLOCK):
        digest.update(np.ascontiguousarray(block).view(np.uint8).data)
    return digest.intdigest()


class Copy:
    """A tensor that had to be copied from an array, as uint8 has. It is made again when the array changes."""

    def __init__(self, source: Any, tensor: Handle) -> None:
        self.tensor = tensor
        self._digest = digest_of(to_array(source))
        # An array that nobody else holds cannot change. A view's memory may be held through its base.
        owns_its_memory = isinstance(source, np.ndarray) and source.base is None
        self.source = weakref.ref(source) if owns_its_memory else lambda: source

    def is_current(self) -> bool:
        source = self.source()
        return source is None or digest_of(to_array(source)) == self._digest

    def current(self) -> Handle:
        if (source := self.source()) is not None:
            array = to_array(source)
            if (digest := digest_of(array)) != self._digest:
                self.tensor = copy_in(cast("Engine", self.tensor._engine), array, self.tensor._layout.dtype)
                self._digest = digest
        return self.tensor


class Captures:
    """With `guarded`, an array that is written between its first use and the end of the trace is refused."""

    def __init__(self, engine: Engine, guarded: bool) -> None:
        self._engine, self._guarded = engine, guarded
        # These are by identity, which holding the objects keeps.
        self._tensors: dict[int, tuple[object, Handle]] = {}
        self._shared: dict[int, tuple[Handle, int]] = {}
        self._copies: dict[int, Copy] = {}

    def tensor_for(self, x: Any) -> Handle:
        """For a tensor, or any library's array."""
        if id(x) in self._tensors:
            tensor = self._tensors[id(x)][1]
            self._check(tensor)
            if id(tensor) not in self._copies or tensor is x or self._copies[id(tensor)].is_current():
                return tensor
        tensor = self._by_reference(x)
        self._tensors[id(x)] = x, tensor
        if tensor._storage.shared and self._guarded and not _is_read_only_file(x):
            self._shared[id(tensor)] = tensor, digest_of(self._engine.memory.read(tensor))
        elif not tensor._storage.shared and not isinstance(x, (Handle, np.generic, *PYTHON_DATA)):
            self.follow(x, tensor)
        return tensor

    def holds(self, x: Any) -> bool:
        return id(x) in self._tensors

    def follow(self, source: Any, copy: Handle) -> None:
        self._copies[id(copy)] = Copy(source, copy)

    def copies_among(self, tensors: Sequence[Handle]) -> dict[int, Copy]:
        """By position. If a traced function wrote an array after copying it, the copy is meant to differ."""
        for tensor, _ in self._shared.values():
            self._check(tensor)
        copies = {at: self._copies[id(x)] for at, x in enumerate(tensors) if id(x) in self._copies}
        return {at: copy for at, copy in copies.items() if not self._guarded or copy.is_current()}

    def _by_reference(self, x: Any) -> Handle:
        if isinstance(x, Handle):
            return adopted(self._engine, x)
        if is_lender(x):
            return from_lender(self._engine, x)
        array = to_array(x)
        # A mask may be set later, which only a copy's check would notice.
        tensor = self._engine.share(array) if isinstance(x, np.ndarray) and not is_masked_array(x) else None
        return copy_in(self._engine, array, supported_dtype(array)) if tensor is None else tensor

    def _check(self, tensor: Handle) -> None:
        if id(tensor) in self._shared and digest_of(self._engine.memory.read(tensor)) != self._shared[id(tensor)][1]:
            raise ArgumentError(
                "an array was written after the traced function had used it, but a pipeline reads it only when it "
                "runs, and would see its last values everywhere; give the op a copy, as in m.copy()"
            )


def _is_read_only_file(x: Any) -> bool:
    return isinstance(x, np.memmap) and x.mode == "r"
