"""The committed SPIR-V is what its sources give, and is valid with whatever a device adds to it."""

import json
import shutil
import struct
import subprocess
from types import SimpleNamespace

import pytest

from shunter._backends.vulkan import float_controls, spirv
from shunter._backends.vulkan.abilities import Abilities, with_abilities
from tests.drivers import missing

_SHADER, _FLOAT64, _INT64, _STORAGE_16_BIT, _STORAGE_8_BIT = 1, 10, 11, 4433, 4448
_UNABLE = Abilities(subgroup=1, converts_halves=False)
_CONTROLS = ("SignedZeroInfNanPreserve", "DenormPreserve", "RoundingModeRTE")


def controls(independence, lacking=()):
    names = [f"{control}Float{width}" for control in _CONTROLS for width in (16, 32, 64)]
    return SimpleNamespace(
        denormBehaviorIndependence=independence,
        roundingModeIndependence=independence,
        **{f"shader{name}": name not in lacking for name in names},
    )


def test_every_module_was_made_from_the_present_source():
    digests = {source.name: spirv.digest_of(source) for source in spirv.SOURCES}
    assert json.loads(spirv.MANIFEST.read_text())["sources"] == digests, "run `make shaders`"
    assert set(spirv.FOLDER.iterdir()) == {spirv.MANIFEST, *map(spirv.path_of, spirv.SOURCES)}


@pytest.fixture(scope="module")
def same_compiler():
    version = json.loads(spirv.MANIFEST.read_text())["glslang"]
    if not shutil.which("glslangValidator") or spirv.compiler_version() != version:
        missing("vulkan", f"glslang {version}")


def packed(words):
    return struct.pack(f"<{len(words)}I", *words)


@pytest.mark.parametrize("source", spirv.SOURCES, ids=lambda source: source.name)
def test_a_module_is_what_its_source_compiles_to(same_compiler, source):
    assert packed(spirv.load(source)) == spirv.compile_source(source), "run `make shaders`"


@pytest.mark.parametrize("source", spirv.SOURCES, ids=lambda source: source.name)
def test_a_module_is_valid_with_and_without_what_a_device_adds(source):
    if not shutil.which("spirv-val"):
        missing("vulkan", "spirv-val")
    plain, able = (with_abilities(spirv.load(source), source, x) for x in (_UNABLE, Abilities(32, True)))
    for module in (plain, float_controls.with_modes(able, float_controls.supported_modes(controls(0)))):
        subprocess.run(["spirv-val", "--target-env", "vulkan1.1", "-"], input=packed(module), check=True)


@pytest.mark.parametrize("source", spirv.SOURCES, ids=lambda source: source.name)
def test_a_module_asks_only_for_the_baseline(source):
    words, at, capabilities = with_abilities(spirv.load(source), source, _UNABLE), 5, set()
    while words[at] == 2 << 16 | 17:
        capabilities.add(words[at + 1])
        at += 2
    assert _SHADER in capabilities
    assert capabilities <= {_SHADER, _FLOAT64, _INT64, _STORAGE_16_BIT, _STORAGE_8_BIT}
    assert (_FLOAT64 in capabilities) <= ("float64" in source.name)


@pytest.mark.parametrize(("independence", "widths"), [(0, [32]), (1, [32, 64]), (2, [])])
def test_widths_that_a_device_ties_together_are_set_together(independence, widths):
    modes = float_controls.supported_modes(controls(independence, lacking=["DenormPreserveFloat16"]))
    assert [mode.width for mode in modes if mode.execution_mode == 4459] == widths


@pytest.mark.parametrize("independence", [0, 1, 2])
@pytest.mark.parametrize("lacking", [None, *_CONTROLS])
def test_the_hardware_converts_halves_only_with_every_control(independence, lacking):
    modes = float_controls.supported_modes(controls(independence, lacking=[f"{lacking}Float16"]))
    assert float_controls.are_exact_for_halves(modes) == (lacking is None)
