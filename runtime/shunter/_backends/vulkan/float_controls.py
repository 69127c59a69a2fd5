"""Asking for IEEE arithmetic. A module may ask only for what its device has, so that is added as it is loaded."""

import struct
from typing import Any, NamedTuple

_HEADER_WORDS = 5
_OP_EXTENSION, _OP_ENTRY_POINT, _OP_EXECUTION_MODE, _OP_CAPABILITY = 10, 15, 16, 17
_EXTENSION = struct.unpack("<6I", b"SPV_KHR_float_controls\0\0")
# By VkShaderFloatControlsIndependence: the widths that have to be set together.
_32_BIT_ONLY, _ALL, _NONE = range(3)
_TOGETHER = {_32_BIT_ONLY: ((32,), (16, 64)), _ALL: ((16,), (32,), (64,)), _NONE: ((16, 32, 64),)}


class Mode(NamedTuple):
    capability: int
    execution_mode: int
    width: int


def supported_modes(properties: Any) -> list[Mode]:
    """From a VkPhysicalDeviceFloatControlsProperties."""
    wanted = (
        ("SignedZeroInfNanPreserve", 4466, 4461, _ALL),
        ("DenormPreserve", 4464, 4459, properties.denormBehaviorIndependence),
        ("RoundingModeRTE", 4467, 4462, properties.roundingModeIndependence),
    )
    return [
        Mode(capability, execution_mode, width)
        for name, capability, execution_mode, independence in wanted
        for widths in _TOGETHER[independence]
        if all(getattr(properties, f"shader{name}Float{width}") for width in widths)
        for width in widths
    ]


def are_exact_for_halves(modes: list[Mode]) -> bool:
    """Whether a conversion to or from float16 then keeps special values and subnormals, and rounds to even."""
    return sum(mode.width == 16 for mode in modes) == 3


def with_modes(words: list[int], modes: list[Mode]) -> list[int]:
    """A module with one entry point. SPIR-V fixes the order of its sections, so each addition has its place."""
    if not modes:
        return words
    at = _HEADER_WORDS
    while words[at] & 0xFFFF == _OP_CAPABILITY:
        at += words[at] >> 16
    after_capabilities = at
    while words[at] & 0xFFFF != _OP_ENTRY_POINT:
        at += words[at] >> 16
    entry_point, after_entry_point = words[at + 2], at + (words[at] >> 16)
    added = words[:after_capabilities]
    for capability in sorted({mode.capability for mode in modes}):
        added += _instruction(_OP_CAPABILITY, capability)
    added += _instruction(_OP_EXTENSION, *_EXTENSION) + words[after_capabilities:after_entry_point]
    for mode in modes:
        added += _instruction(_OP_EXECUTION_MODE, entry_point, mode.execution_mode, mode.width)
    return added + words[after_entry_point:]


def _instruction(opcode: int, *operands: int) -> list[int]:
    return [(1 + len(operands)) << 16 | opcode, *operands]
