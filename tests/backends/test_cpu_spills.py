"""The compiler keeps the sums of AVX-512's tiles in registers. This reads the code, so any x86 machine can check it."""

import platform
import re
import subprocess

import pytest

from shunter import _native

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are not x86's")
SUMS_IN_A_TILE = 24


@pytest.fixture(scope="module")
def loops():
    """The text of each loop that has no branch inside it."""
    command = ["objdump", "--disassemble", "--no-show-raw-insn", _native.__file__]
    listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found, lines, places = [], [], {}
    for address, instruction in re.findall(r"^ *([0-9a-f]+):\t(.*)", listing, re.MULTILINE):
        places[address] = len(lines)
        lines.append(instruction)
        if instruction.startswith("j"):
            if (target := instruction.split()[1]) in places:
                found.append("\n".join(lines[places[target] :]))
            lines, places = [], {}
    return found


@pytest.mark.parametrize("multiplication", ["vpdpbusd", "vfmadd231ps", "vfmadd231pd"])
def test_a_tile_stores_no_sums_on_the_stack(loops, multiplication):
    tiles = [
        loop
        for loop in loops
        if "prefetch" in loop and len(re.findall(rf"{multiplication} .*%zmm", loop)) == SUMS_IN_A_TILE
    ]
    assert tiles
    assert [spill for tile in tiles for spill in re.findall(r"vmov\w+ +%zmm\d+,.*\(%r[sb]p\)", tile)] == []
