"""CUDA without a card: the backend's own host code and kernel sources, over a fake CuPy and a host compiler."""

import importlib.machinery
import importlib.util
import inspect
import sys
from contextlib import contextmanager
from functools import wraps
from types import ModuleType, SimpleNamespace
from unittest.mock import patch

import shunter
from shunter import _backends
from shunter._backends import drivers
from shunter._backends.cpu.device import CpuDevice
from shunter._backends.hardware import Hardware
from shunter._execution import engine
from tests.cuda.shim.fake_cublas import Cublas
from tests.cuda.shim.fake_cuda import Driver, Nvrtc, Runtime, stream_class
from tests.cuda.shim.fake_libraries import library_of
from tests.cuda.shim.machine import require

BACKENDS = ["cuda:0/tiled", "cuda:0/wmma", "cuda:0/cublas"]
PACKAGE = "shunter._backends.cuda"


def _as_module(module, fake, machine):
    def guarded(method):
        @wraps(method)
        def call(*args):
            require(not any(isinstance(x, float) or x is None for x in args), f"{method.__name__} takes no float")
            if machine.calls is not None:
                machine.calls[f"{module}.{method.__name__}"] = inspect.signature(method).bind(*args).arguments
            if machine.misuse:
                raise machine.misuse
            with machine.lock:
                return method(*args)

        return call

    members = {name: getattr(fake, name) for name in dir(fake) if not name.startswith("_")}
    return SimpleNamespace(**{name: guarded(x) if hasattr(x, "__self__") else x for name, x in members.items()})


def fake_cupy_cuda(machine):
    module = ModuleType("cupy.cuda")
    fakes = {"runtime": Runtime, "driver": Driver, "nvrtc": Nvrtc} | ({"cublas": Cublas} if machine.has_cublas else {})
    for name, kind in fakes.items():
        setattr(module, name, _as_module(name, kind(machine), machine))
    module.Stream = stream_class(machine)
    default = module.Stream(null=True)
    module.get_current_stream = lambda device_id=-1: machine.thread.stream or default
    return module


@contextmanager
def imports_of(machine):
    """Meanwhile the backend is imported afresh, over the fake. The real CuPy may be in use beside it."""

    def take_out():
        roots = ("cupy", "cuda", PACKAGE)
        names = [name for name in sys.modules if any(f"{name}.".startswith(f"{root}.") for root in roots)]
        return {name: sys.modules.pop(name) for name in names}

    real = take_out()
    cupy, cuda = (importlib.util.module_from_spec(importlib.machinery.ModuleSpec(x, None)) for x in ("cupy", "cuda"))
    cupy.cuda = fake_cupy_cuda(machine)
    cuda.pathfinder = SimpleNamespace(find_nvidia_header_directory=lambda libname: machine.headers)
    sys.modules.update({"cupy": cupy, "cupy.cuda": cupy.cuda, "cuda": cuda})
    try:
        with patch.object(_backends, "cuda", None, create=True):
            yield cupy.cuda
    finally:
        take_out()
        sys.modules.update(real)


def open_shim(machine):
    """Drivers whose CUDA is the machine's, and whose other APIs have nothing."""
    opened = drivers.Drivers()
    opened.found = {api: drivers.Found() for api in drivers.APIS if api != "cuda"}
    opened.might_have_gpu = True
    with imports_of(machine) as machine.cupy_cuda, patch.object(drivers, "probe", lambda api: ()):
        opened.open("cuda")
        machine.modules = {name.rpartition(".")[2]: x for name, x in sys.modules.items() if name.startswith(PACKAGE)}
    machine.library = library_of(machine)
    machine.modules["libraries"].CDLL = lambda name: machine.library
    return opened


def runtime_on(opened, **options):
    with patch.object(engine, "find_hardware", lambda resolved: Hardware(CpuDevice(resolved), opened)):
        return shunter.Runtime(**{"tuning": "frozen"} | options)
