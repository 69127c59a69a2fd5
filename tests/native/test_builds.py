import json
import sys
from contextlib import closing
from pathlib import Path

import pytest

from shunter import _native
from tests.native.builds import BUILDS, HOST, find_tool, run
from tests.native.replay import Replayer

pytestmark = pytest.mark.native

_OLDEST = next(build for build in BUILDS.values() if build.emulated_cpu and build.machine == HOST)
_LIST_SETS = """
import sys
sys.path.insert(0, sys.argv[1])
import _native
print(*(entry[0] for entry in _native.instruction_sets()))
"""
_REPORT = """
import json, shunter
with shunter.Runtime(tuning="off") as runtime:
    x = runtime.ones((70, 70), "float16")
    result = shunter.sum(shunter.softmax(shunter.astype(x @ x, "float32")))
    print(json.dumps(runtime.devices()["devices"][0] | {"used": result.backend, "sum": result.item()}))
"""


@pytest.mark.parametrize("name", BUILDS)
def test_the_native_tests_pass(name):
    build = BUILDS[name]
    build.compile()
    output = run(find_tool("ctest"), "--test-dir", build.folder, "--output-on-failure", "--timeout", 120)
    assert "100% tests passed" in output


def test_the_neon_build_has_its_dot_product():
    with closing(Replayer(BUILDS["neon-dot"])) as replayer:
        assert [isa.byte_terms for isa in replayer.sets] == [4]


@pytest.fixture(autouse=True)
def _blas_detects_the_processor(monkeypatch):
    """The variable would hold NumPy to kernels that an emulated processor may lack."""
    monkeypatch.delenv("OPENBLAS_CORETYPE", raising=False)


def test_the_installed_module_loads_on_an_old_processor():
    """Every instruction set is linked in, so none may run its own code while loading."""
    output = run(*_OLDEST.emulator, sys.executable, "-c", _LIST_SETS, Path(_native.__file__).parent)
    assert output.splitlines()[-1].split() == [entry[0] for entry in _native.instruction_sets()]


def test_the_installed_package_keeps_to_what_an_old_processor_has():
    cpu = json.loads(run(*_OLDEST.emulator, sys.executable, "-c", _REPORT).splitlines()[-1])
    assert not {"avx", "avx2", "f16c", "avx512f", "dotprod", "sve"} & set(cpu["features"])
    assert cpu["backends"] == ["cpu/scalar", f"cpu/{_OLDEST.name}", "cpu/blas"]
    assert (cpu["used"], cpu["simd_width"]) == (f"cpu/{_OLDEST.name}", 128)
    assert cpu["sum"] == pytest.approx(70, rel=1e-5)
