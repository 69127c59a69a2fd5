"""Compiled kernels are kept on disk, and whatever is wrong with a file is only a miss."""

import os
from unittest.mock import Mock, patch

import pytest

import shunter
from shunter._backends.gpu import kernel_cache
from shunter._backends.gpu.kernel_cache import FOLDER_NAME, KernelCache
from tests.cuda import shim
from tests.cuda.shim.machine import Machine

OWNER = ("api", "card", "driver 1")


def files_in(cache_dir):
    return sorted((cache_dir / FOLDER_NAME).iterdir())


def test_code_is_found_only_by_its_owner_and_recipe(tmp_path):
    KernelCache(tmp_path, OWNER).store(["text"], lambda: b"code")
    assert KernelCache(tmp_path, OWNER).load(["text"]) == b"code"
    assert KernelCache(tmp_path, OWNER).load(["other text"]) is None
    assert KernelCache(tmp_path, (*OWNER[:2], "driver 2")).load(["text"]) is None
    with patch.object(os, "geteuid", return_value=os.geteuid() + 1):
        assert KernelCache(tmp_path, OWNER).load(["text"]) is None


def test_any_damage_is_a_miss(tmp_path):
    cache = KernelCache(tmp_path, OWNER)
    cache.store(["text"], lambda: b"code")
    (path,) = files_in(tmp_path)
    cache.store(["other text"], lambda: b"other code")
    (other,), good = set(files_in(tmp_path)) - {path}, path.read_bytes()
    flipped = [good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :] for at in range(len(good))]
    for bad in [*flipped, *(good[:size] for size in range(len(good))), good + b"\0", other.read_bytes()]:
        path.write_bytes(bad)
        assert cache.load(["text"]) is None
    path.unlink()
    path.mkdir()
    cache.store(["text"], lambda: b"code")
    assert (cache.load(["text"]), files_in(tmp_path)) == (None, sorted([path, other]))


def test_a_folder_that_cannot_be_written_is_no_error_and_costs_nothing(tmp_path):
    (tmp_path / "file").touch()
    cache, get_code = KernelCache(tmp_path / "file", OWNER), Mock()
    cache.store(["text"], get_code)
    assert (cache.load(["text"]), get_code.called) == (None, False)


def test_the_longest_unused_go_when_it_is_full(tmp_path):
    cache = KernelCache(tmp_path, OWNER)
    with patch.object(kernel_cache, "MOST_BYTES", 3500):
        for age, name in enumerate("abc"):
            cache.store([name], lambda: bytes(1000))
            os.utime(cache._path_of([name]), (age, age))
        cache.load(["a"])
        cache.store(["d"], lambda: bytes(1000))
    assert [name for name in "abcd" if cache.load([name])] == ["a", "c", "d"]


def work(runtime):
    assert runtime.compile(lambda x: shunter.relu(x * 2))(runtime.tensor([-1.0, 3.0])).tolist() == [0, 6]


def test_cuda_compiles_a_kernel_once_unless_its_file_is_damaged(tmp_path):
    def compilations():
        machine = Machine()
        with shim.runtime_on(shim.open_shim(machine), backend="cuda:0", cache_dir=tmp_path) as runtime:
            compiler = machine.modules["compiler"]
            with patch.object(compiler, "compile_text", wraps=compiler.compile_text) as spy:
                work(runtime)
        return spy.call_count

    assert (compilations(), compilations()) == (1, 0)
    (path,) = files_in(tmp_path)
    path.write_bytes(path.read_bytes()[:-1])
    assert (compilations(), compilations()) == (1, 0)


@pytest.fixture
def work_afresh(device, tmp_path):
    """As a new process would: the device remembers no kernel."""

    def work_afresh():
        with shunter.Runtime(backend=device["id"], tuning="frozen", cache_dir=tmp_path) as runtime:
            (backend, *_) = runtime._engine.hardware.pinned(device["id"])
            with patch.object(backend.device, "_kernels", {}):
                work(runtime)

    return work_afresh


@pytest.mark.parametrize("device", ["opencl"], indirect=True)
def test_opencl_loads_a_binary_and_compiles_again_if_the_driver_refuses_it(work_afresh, tmp_path):
    from shunter._backends.opencl import OpenclDriver

    def compilations():
        with patch.object(OpenclDriver, "_compile", autospec=True, side_effect=OpenclDriver._compile) as spy:
            work_afresh()
        return spy.call_count

    assert (compilations(), compilations(), len(files_in(tmp_path))) == (1, 0, 1)
    with patch.object(KernelCache, "load", return_value=b"no program of this driver's"):
        assert compilations() == 1


@pytest.mark.parametrize("device", ["vulkan"], indirect=True)
def test_vulkan_is_handed_back_its_pipeline_cache(work_afresh, tmp_path):
    from shunter._backends.vulkan import pipelines

    def handed_bytes():
        with patch.object(pipelines, "create", wraps=pipelines.create) as spy:
            work_afresh()
        return [call.kwargs["initialDataSize"] for call in spy.call_args_list if call.args[0] == "PipelineCache"]

    assert handed_bytes() == [0]
    (path,) = files_in(tmp_path)
    assert handed_bytes() == [path.stat().st_size - 32]
    path.write_bytes(path.read_bytes()[:-1])
    assert handed_bytes() == [0]
