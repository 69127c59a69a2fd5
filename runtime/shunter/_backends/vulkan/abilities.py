"""Subgroup shuffles and float16 conversion. One module serves devices with and without them."""

from collections.abc import Iterator
from typing import NamedTuple

from shunter._codegen import GLSL, Source, constant_ids

_HEADER_WORDS = 5
_OP_CAPABILITY, _OP_SPEC_CONSTANT, _OP_DECORATE, _OP_COPY_OBJECT, _OP_SHUFFLE_XOR = 17, 50, 71, 83, 346
_SPEC_ID = 1
_SUBGROUP_CAPABILITIES = (61, 65)  # GroupNonUniform, GroupNonUniformShuffle


class Abilities(NamedTuple):
    """The constants of shaders/glsl/hardware.h."""

    subgroup: int
    converts_halves: bool


def with_abilities(words: list[int], source: Source, abilities: Abilities) -> list[int]:
    ids = constant_ids(GLSL, source)
    by_spec_id = {ids[name.upper()]: int(value) for name, value in abilities._asdict().items()}
    values: dict[int, int] = {}  # by the constant's id in the module, whose decorations come before it
    result = words[:_HEADER_WORDS]
    for opcode, operands in _instructions(words):
        if opcode == _OP_DECORATE and operands[1] == _SPEC_ID and operands[2] in by_spec_id:
            values[operands[0]] = by_spec_id[operands[2]]
        elif opcode == _OP_SPEC_CONSTANT and operands[1] in values:
            operands[2] = values[operands[1]]
        elif abilities.subgroup == 1 and opcode == _OP_CAPABILITY and operands[0] in _SUBGROUP_CAPABILITIES:
            continue
        elif abilities.subgroup == 1 and opcode == _OP_SHUFFLE_XOR:
            # It is never reached, but may not even be named.
            kind, name, _, value, _ = operands
            result += [4 << 16 | _OP_COPY_OBJECT, kind, name, value]
            continue
        result += [(1 + len(operands)) << 16 | opcode, *operands]
    return result


def _instructions(words: list[int]) -> Iterator[tuple[int, list[int]]]:
    at = _HEADER_WORDS
    while at < len(words):
        length, opcode = divmod(words[at], 1 << 16)
        yield opcode, words[at + 1 : at + length]
        at += length
