"""Copies within one device's memory, in line with its other work."""

import math
from pathlib import Path

from shunter._backends.compiling import compile_for_use
from shunter._backends.interface import Completion, Region, SeparateDevice
from shunter._dtypes import INT8, INT32
from shunter._layout import dense
from shunter._native import Reuse
from shunter._ops import OPS


def copy_on_device(
    device: SeparateDevice, source: Region, target: Region, size: int, cache_dir: Path | None
) -> Completion:
    """Raises KernelError if the device's kernel for it is set aside."""
    # As integers, since a device may flush a float that it only copies.
    word = INT8 if math.gcd(size, source[1], target[1]) % INT32.itemsize else INT32
    call, backend = OPS["astype"].describe((dense(word, (size // word.itemsize,)),), (word,)), device.backends[0]
    kernel = compile_for_use(backend, call, backend.variants(call, Reuse.FRESH)[0], cache_dir)
    return kernel.launch([source, target], device.allocate(kernel.scratch_bytes))
