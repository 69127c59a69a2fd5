"""Runs the cases on one device, compares their answers with the CPU's, and times them."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from shunter import BackendUnavailableError, LimitError, Runtime, Tensor
from shunter._dtypes import Array
from shunter.serving.device_check.cases import KernelCase, cases

Verdict = Literal["right", "wrong", "unavailable", "skipped"]
_WRONG_ANSWER = "wrong answer"  # in the reason for which the runtime sets a kernel aside
_ROUND_SECONDS, _ROUNDS, _MOST_CALLS = 0.03, 3, 200
_BLOCK = 1 << 16  # elements that are compared at a time, so that the temporaries stay in the cache


@dataclass(frozen=True)
class Row:
    kernel: str
    backend: str
    verdict: Verdict
    reason: str | None = None
    shapes: tuple[tuple[int, ...], ...] = ()
    seconds: float | None = None
    bytes_per_second: float | None = None
    flops_per_second: float | None = None
    share: float | None = None
    share_of: Literal["bandwidth", "cuBLAS"] | None = None


class DeviceCheck:
    """`vendor_rates` has cuBLAS's FLOP/s for each dtype. All the APIs of one card share it."""

    def __init__(self, runtime: Runtime, device: dict[str, Any], vendor_rates: dict[str, float]) -> None:
        self._runtime, self._device, self._vendor_rates = runtime, device, vendor_rates
        self.bandwidth: float | None = None  # bytes read and written in a second, by a copy

    def rows(self, elements: int, deadline: float) -> Iterator[Row]:
        """No case starts after the deadline."""
        backends: list[str] = self._device["backends"]
        vendor_first = sorted(backends, key=lambda name: not _is_vendor(name))
        for case in cases(self._runtime, elements):
            chosen = vendor_first if case.on_every_backend else backends[:1]
            if time.monotonic() > deadline:
                yield from (Row(case.name, backend, "skipped", "out of time") for backend in chosen)
            else:
                yield from self._rows_of(case, chosen)

    def _rows_of(self, case: KernelCase, backends: list[str]) -> Iterator[Row]:
        try:
            with self._runtime.use("cpu"):
                operands = case.make_operands()
                expected = [x.numpy() for x in _tensors(case.function(*operands))]
        except LimitError as error:
            yield from (Row(case.name, backend, "unavailable", str(error)) for backend in backends)
            return
        for backend in backends:
            before = self._wrong_kernels()
            row = self._row(case, backend, operands, expected)
            # Another variant may have given the right answer in the place of a wrong kernel.
            if found := [reason for reason in self._wrong_kernels() if reason not in before]:
                row = Row(case.name, backend, "wrong", "; ".join(found))
            yield self._with_share(case, replace(row, shapes=tuple(x.shape for x in operands)))

    def _row(self, case: KernelCase, backend: str, operands: list[Any], expected: list[Array]) -> Row:
        def call() -> Any:
            return case.function(*operands)

        try:
            with self._runtime.use(backend):
                if fault := _fault_in(call(), expected, case):
                    return Row(case.name, backend, "wrong", fault)
                seconds = self._seconds_of(call)
                # A call that has been repeated reaches its kernels by another way than the first.
                if fault := _fault_in(call(), expected, case):
                    return Row(case.name, backend, "wrong", f"when it was repeated, {fault}")
        except (BackendUnavailableError, LimitError) as error:
            return Row(case.name, backend, "wrong" if _WRONG_ANSWER in str(error) else "unavailable", str(error))
        moved = sum(x.nbytes for x in (*operands, *expected))
        rates = moved / seconds, case.flops / seconds or None
        return Row(case.name, backend, "right", None, (), seconds, *rates)

    def _seconds_of(self, call: Callable[[], Any]) -> float:
        """Calls are queued back to back, as a program's are, so that the wait for the last is shared out."""

        def timed(count: int) -> float:
            start = time.perf_counter()
            for _ in range(count):
                call()
            self._runtime.synchronize()
            return (time.perf_counter() - start) / count

        first = timed(1)
        if first > _ROUND_SECONDS * _ROUNDS:
            return first
        count = min(_MOST_CALLS, math.ceil(_ROUND_SECONDS / first))
        return min(timed(count) for _ in range(_ROUNDS))

    def _with_share(self, case: KernelCase, row: Row) -> Row:
        if row.bytes_per_second is None:
            return row
        if case.name == "copy":
            self.bandwidth = row.bytes_per_second
        if row.flops_per_second and _is_vendor(row.backend):
            self._vendor_rates[case.dtype] = row.flops_per_second
        if row.flops_per_second and case.dtype in self._vendor_rates:
            return replace(row, share=row.flops_per_second / self._vendor_rates[case.dtype], share_of="cuBLAS")
        if self.bandwidth:
            return replace(row, share=row.bytes_per_second / self.bandwidth, share_of="bandwidth")
        return row

    def _wrong_kernels(self) -> list[str]:
        device = next(x for x in self._runtime.devices()["devices"] if x["id"] == self._device["id"])
        return [
            f"{entry['kernel']} is set aside, because {entry['reason']}"
            for entry in device["set_aside"]
            if _WRONG_ANSWER in entry["reason"]
        ]


def _is_vendor(backend: str) -> bool:
    return backend.endswith("/cublas")


def _tensors(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)


def _fault_in(result: Any, expected: list[Array], case: KernelCase) -> str | None:
    for tensor, wanted in zip(_tensors(result), expected, strict=True):
        ours, theirs = tensor.numpy().reshape(-1), wanted.reshape(-1)
        for start in range(0, theirs.size, _BLOCK):
            is_close = _is_close(ours[start : start + _BLOCK], theirs[start : start + _BLOCK], case)
            if not is_close.all():
                at = start + int(is_close.argmin())
                return f"element {at} of {theirs.size} is {ours[at]}, and the CPU gives {theirs[at]}"
    return None


def _is_close(ours: Array, theirs: Array, case: KernelCase) -> Any:
    """A NaN is close to nothing."""
    if not (case.rtol or case.atol):
        return np.equal(ours, theirs)
    theirs = theirs.astype(np.float32, copy=False)
    return np.less_equal(np.abs(ours - theirs), case.atol + case.rtol * np.abs(theirs))
