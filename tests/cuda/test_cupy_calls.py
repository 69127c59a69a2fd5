"""The backend meets the shim's CuPy in every other test. Here that is held to the real one."""

import ast
import ctypes
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import shunter
from tests.cuda import shim
from tests.cuda.shim.fake_cublas import Gemms
from tests.cuda.shim.fake_libraries import SIGNATURES
from tests.cuda.shim.machine import Machine, card

SOURCE = Path(shunter.__file__).parent / "_backends" / "cuda"
MODULES = ("runtime", "driver", "nvrtc", "cublas")


def faults(constants=None, errors=(), calls=()):
    request = {"constants": constants or {}, "errors": errors, "calls": calls}
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("real_calls.py")],
        input=json.dumps(request, default=lambda image: {"bytes": image.decode()}),
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def names_in_the_backend():
    nodes = [node for file in SOURCE.glob("*.py") for node in ast.walk(ast.parse(file.read_text()))]
    uses = [(x.value.id, x.attr) for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.value, ast.Name)]
    of_our_classes = {f"driver.{name}" for name in ("has_wmma", "cublas", "gemm", "submitter")}
    of_our_classes |= {"cublas.version", "cublas.new_handle"}
    return {f"{module}.{name}" for module, name in uses if module in MODULES} - of_our_classes


@pytest.fixture(scope="module")
def machine():
    """After work that reaches every call of the backend."""
    machine = Machine(cards=[card(), card(major=99, uuid=b"newer than NVRTC"), card(major=3)], calls={})
    opened = shim.open_shim(machine)
    with shim.runtime_on(opened) as rt:
        for backend, a in (("cuda:1/tiled", (9, 9)), ("cuda:0/cublas", (9, 9)), ("cuda:0/cublas", (2, 9, 9))):
            with rt.use(backend):
                np.testing.assert_array_equal((rt.ones(a) @ rt.ones(a)).numpy(), 9)
        for _ in range(3):
            with rt.use("cuda:0"):
                np.testing.assert_array_equal((rt.ones(3) + np.ones(3, np.float32)).numpy(), 2)
        lender = rt.ones(1).to("cuda")
        assert rt.from_dlpack(SimpleNamespace(__cuda_array_interface__=lender.__cuda_array_interface__)).item() == 1
    assert opened.found["cuda"].devices[0].driver._compute.span().done()
    with pytest.raises(Exception, match="could not compile"):
        machine.modules["compiler"].compile_text("?", "broken", "sm_90")
    return machine


def members(machine):
    return {f"{module}.{name}": x for module in MODULES for name, x in vars(getattr(machine.cupy_cuda, module)).items()}


def test_the_shim_has_what_the_backend_names_and_all_of_it_is_called(machine):
    assert members(machine).keys() == names_in_the_backend()
    functions = {name for name, x in members(machine).items() if not isinstance(x, int | type)}
    assert functions | SIGNATURES.keys() == machine.calls.keys()


def test_cupy_takes_every_call_and_has_every_constant(real_cupy, machine):
    constants = {name: x for name, x in members(machine).items() if isinstance(x, int)}
    constants |= {f"cublas.{name}": x for name, x in vars(Gemms).items() if name.startswith("CUBLAS_")}
    errors = [name for name, x in members(machine).items() if isinstance(x, type)]
    # NVRTC needs no card, so it would follow the shim's handles. test_nvrtc.py makes its calls in earnest.
    calls = [
        (name, arguments) for name, arguments in machine.calls.items() if "." in name and not name.startswith("nvrtc.")
    ]
    calls += [("Stream", {"null": False, "non_blocking": True}), ("get_current_stream", {"device_id": 0})]
    assert faults(constants, errors, calls) == []


def test_a_wrong_call_or_constant_is_found(real_cupy, machine):
    calls = [
        ("runtime.eventRecord", {"stream": 1, "event": 2}),
        ("runtime.malloc", {"size": -1}),
        ("driver.moduleLoadData", {"image": "text"}),
        ("driver.noSuchCall", {}),
        ("cublas.setMathMode", {"handle": 1, "mode": 2**31}),
        ("cublas.setStream", {"handle": 1}),
    ]
    found = faults({"cublas.CUBLAS_COMPUTE_32F": 77}, ["runtime.malloc"], calls)
    expected = ["cublas.CUBLAS_COMPUTE_32F", "runtime.malloc", *(name for name, _ in calls)]
    assert [re.split("[: ]", fault)[0] for fault in found] == expected


def test_the_drivers_functions_and_numbers_are_those_of_its_header(real_cupy):
    from cuda import pathfinder

    header = Path(pathfinder.find_nvidia_header_directory("cudart"), "cuda.h").read_text()
    for name, types in SIGNATURES.items():
        if not name.startswith("cublas"):
            parameters = re.search(rf"CUDAAPI {name.removesuffix('_v2')}\((.*?)\);", header, re.DOTALL)[1].split(",")
            assert [4 if "unsigned int" in x else 8 for x in parameters] == list(map(ctypes.sizeof, types)), name
    numbers = {"CU_STREAM_CAPTURE_MODE_RELAXED": 2, "CU_EVENT_DISABLE_TIMING": 2, "CUDA_ERROR_NOT_READY": 600}
    assert {name: int(re.search(rf"{name} += (\w+)", header)[1], 0) for name in numbers} == numbers


def test_a_pointers_attributes_have_the_names_that_the_backend_reads(real_cupy):
    assert {"type", "device"} <= set(dir(real_cupy.cuda.runtime.PointerAttributes))


def test_status_codes_mean_what_the_backend_takes_them_for(real_cupy):
    from shunter._backends.cuda import context, detect, streams

    codes = {
        context.OUT_OF_MEMORY: "cudaErrorMemoryAllocation",
        detect.INSUFFICIENT_DRIVER: "cudaErrorInsufficientDriver",
        detect.NO_DEVICE: "cudaErrorNoDevice",
        streams.NOT_READY: "cudaErrorNotReady",
    }
    for code, name in codes.items():
        error = real_cupy.cuda.runtime.CUDARuntimeError(code)
        assert (error.status, str(error).partition(":")[0]) == (code, name)
