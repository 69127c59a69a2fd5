"""A backend's kernel, as users' calls get it. A GPU's is checked before its first launch."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shunter._backends.interface import Backend, Kernel, Variant
from shunter._ops.base import Call


def compile_for_use(backend: Backend, call: Call, variant: Variant, cache_dir: Path | None) -> Kernel:
    device, kernel = backend.device, backend.compile_cached(call, variant, cache_dir)
    if not device.checks_kernels:
        return kernel
    # A process that uses only the CPU never loads these.
    from shunter._backends.gpu.checks.verdicts import CheckedKernel
    from shunter._backends.gpu.checks.whole import WholeKernel
    from shunter._backends.gpu.device import GpuDevice

    def builds() -> Sequence[Any]:
        listed = backend.builds(call, variant, kernel)
        return [WholeKernel(backend, call.core if call.op.writes else call, variant)] if listed is None else listed

    assert isinstance(device, GpuDevice)
    return CheckedKernel(device, kernel, f"{call.label} ({call.dtype}, {variant.name})", builds, cache_dir)
