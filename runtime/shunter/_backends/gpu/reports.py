"""What kernels say about bad data, such as an index out of range.

Waiting for that would stall the queue. So a result keeps its report, and hands it on to all that is computed from it.
Whoever first needs the values looks at the report, and gets the error.
"""

import struct
from collections.abc import Callable

from shunter._backends.gpu.pool import Block
from shunter._backends.interface import SeparateDevice

STATUS = struct.Struct("=qq")  # of one stage: a fault or 0, and the value at fault


class Report:
    """`raise_error` is given the first stage that has a fault, the fault and the value."""

    def __init__(
        self, device: SeparateDevice, status: Block, stages: int, raise_error: Callable[[int, int, int], None]
    ) -> None:
        self._device, self._stages, self._raise_error = device, stages, raise_error
        self._status: Block | None = status
        self._fault: tuple[int, int, int] | None = None

    @property
    def is_clear(self) -> bool:
        """Whether it has been looked at, and says nothing."""
        return not (self._status or self._fault)

    def settle(self) -> None:
        """Waits for it, and raises its error if it has one."""
        if status := self._status:
            self._device.download(status, data := bytearray(STATUS.size * self._stages)).wait()
            faults = ((stage, fault, value) for stage, (fault, value) in enumerate(STATUS.iter_unpack(data)) if fault)
            self._fault = next(faults, None)
            self._status = None
        if self._fault:
            self._raise_error(*self._fault)


def settle(block: Block) -> None:
    """Before its values are used by anything that does not hand its reports on."""
    for report in block.reports:
        report.settle()
    block.reports = ()
