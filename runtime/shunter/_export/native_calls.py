"""Groups that run on Shunter's own kernels, in the runtime and hybrid modes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from shunter._backends.cpu.device import CpuDevice
from shunter._backends.cpu.simd import SimdBackend
from shunter._backends.cpu.target import Target
from shunter._backends.planning import Operand
from shunter._codegen.loops import VectorUnit
from shunter._dtypes import INT64, UINT64
from shunter._export.native_build import kernel_builds
from shunter._export.program import Writers
from shunter._export.writer import INDEX_OUT_OF_RANGE, NEGATIVE_POWER, OUT_OF_MEMORY, UNFILLED_INDEX, Writer
from shunter._layout import dense
from shunter._native import Reuse
from shunter._ops.base import Call
from shunter._ops.fused import PRODUCT_MAPS
from shunter._ops.gathering import IndexedCall
from shunter._ops.layers import ATTENTION

DECLARATION = "i32 shunter_native(i64 *words, u8 **slots);\n"
_EXTERNAL = "@external\ndef shunter_native(words: Pointer[i64], slots: Pointer[Pointer[u8]]) -> i32: ..."


class NativeCalls(Writers):
    """Plans for the threads and the caches of this machine, by the planner's estimates."""

    def __init__(self, host: CpuDevice, units: Sequence[VectorUnit], hybrid: bool) -> None:
        self._hybrid, self._units = hybrid, list(units)
        assert isinstance(host.reference, SimdBackend)
        self._backends = []
        for build in (kernel_builds()[unit.name] for unit in units):
            tile = {"tile_rows": build.tile_rows, "tile_vectors": build.tile_vectors}
            isa = replace(host.reference.target.isa, name=build.name, vector_bytes=build.vector_bytes, **tile)
            target = Target(isa, host.cpu.caches, host.threads, host.cpu.has_quick_l3)
            self._backends.append(SimdBackend(host, target, "export"))

    def _is_native(self, call: Call) -> bool:
        return not self._hybrid or call.core.op in (*PRODUCT_MAPS, ATTENTION)

    def claims(self, call: Call) -> bool:
        return self._is_native(call) or super().claims(call)

    def write(self, w: Writer, call: Call, operands: Sequence[Operand]) -> None:
        if not self._is_native(call):
            super().write(w, call, operands)
            return
        table = self._units.index(w.unit)
        backend, reuse = self._backends[table], Reuse(call.op.weights in w.constants)
        variant = min(backend.variants(call, reuse), key=lambda each: backend.estimate(call, each))
        plan, packed_bytes, packed_slot = backend.plan(call, variant), 0, call.op.weights
        packer: Sequence[int] = ()
        slots = [x.slot for x in operands]
        if variant.packs:
            form = backend.packed_form(call, variant)
            packer, packed_bytes = backend.planner.plan_packing(form), form.size
            if form.is_sketch:
                slots.insert(packed_slot := len(call.inputs), slots[0])
        words = np.array([table, packed_bytes, packed_slot, len(plan), len(packer), *plan, *packer], INT64)
        # The packed weights go with the words' address, so those are not shared between calls.
        address = w.weights.place(object(), words.nbytes, lambda: words)
        given = w.parameter(dense(INT64, words.shape), lambda: address)
        w.helpers["shunter_native"] = _EXTERNAL
        w.faults |= {INDEX_OUT_OF_RANGE, NEGATIVE_POWER, OUT_OF_MEMORY, UNFILLED_INDEX}
        w.write(f"slots = array(Pointer[u8], {len(slots) + 1})")
        for position, slot in enumerate(slots):
            w.write(f"slots[{position}] = pointer(u8, p{slot})")
        w.write(f"slots[{len(slots)}] = slots[0]\nfault = shunter_native(p{given.slot}, slots)")
        if isinstance(call, IndexedCall) and call.core.inputs[1].dtype == UINT64:
            # Kernels report a bad index as an int64, and so a huge one may look like NO_INDEX.
            w.write(f"if fault == {UNFILLED_INDEX}:\n    fault = {INDEX_OUT_OF_RANGE}")
