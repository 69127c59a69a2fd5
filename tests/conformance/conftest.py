"""Runs each test that takes `backend` once for every backend."""

import zlib
from fnmatch import fnmatch
from functools import cache

import pytest
from threadpoolctl import threadpool_limits

import shunter
from tests.conformance.backends import on_the_cuda_shim
from tests.conformance.subject import Subject, open_setups
from tests.cuda import shim
from tests.cuda.shim.machine import Machine
from tests.native.builds import BUILDS
from tests.native.replay import Replayer


@cache
def _installed_backends():
    with shunter.Runtime() as runtime:
        return runtime.backends()


def _chosen_builds(config):
    names = config.getoption("builds")
    return list(BUILDS.values()) if names == "all" else [BUILDS[name] for name in names.split(",") if name]


def _chosen_backends(config):
    stand_ins = [f"cpu/{build.name}-{isa}" for build in _chosen_builds(config) for isa in build.sets]
    stand_ins += shim.BACKENDS * config.getoption("cuda_shim")
    present, patterns = stand_ins or _installed_backends(), config.getoption("backends").split(",")
    if chosen := [name for name in present if any(fnmatch(name, pattern) for pattern in patterns)]:
        return chosen
    raise pytest.UsageError(f"--backends matches none of {', '.join(present)}")


def pytest_generate_tests(metafunc):
    if "backend" in metafunc.fixturenames:
        metafunc.parametrize("backend", _chosen_backends(metafunc.config), indirect=True, scope="package")


def pytest_collection_modifyitems(config, items):
    """The sample is always the same, but differs from backend to backend. The widest SIMD and BLAS run all."""
    kept, left_out = [], []
    widest = [name for name in _installed_backends() if name.startswith("cpu/") and name != "cpu/blas"][-1]
    for item in items:
        sampled = {"backend", "setups"} <= set(item.fixturenames) and item.callspec.params["backend"] not in (
            widest,
            "cpu/blas",
        )
        (left_out if sampled and zlib.crc32(item.name.encode()) % config.getoption("sample") else kept).append(item)
    items[:] = kept
    config.hook.pytest_deselected(items=left_out)


@pytest.fixture(scope="package")
def setups(request):
    replayers = [Replayer(build) for build in _chosen_builds(request.config)]
    opened = open_setups()
    shimmed = shim.open_shim(Machine()) if request.config.getoption("cuda_shim") else None
    for setup in opened:
        if shimmed:
            setup.runtime._engine.hardware.drivers = shimmed
        for replayer in replayers:
            replayer.add_backends(setup.runtime)
    with threadpool_limits(1):  # the threads of the reference's BLAS would spin beside ours
        yield opened
    for setup in opened:
        setup.runtime.close()
    for replayer in replayers:
        replayer.close()


@pytest.fixture(scope="package")
def backend(request, setups):
    subject = Subject(request.param, setups)
    if request.config.getoption("cuda_shim") and request.param in shim.BACKENDS:
        subject.traits = on_the_cuda_shim(subject.traits)
    yield subject
    # A pinned call may go on with another variant, so a right kernel that its check rejects could pass unseen.
    assert not [entry for device in subject.runtime._engine.hardware.others for entry in device.describe()["set_aside"]]
