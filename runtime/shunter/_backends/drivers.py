"""Opening the GPU APIs, once for the process. Each is first tried in a subprocess, where a crash or hang is harmless.

An API is a package beside this file, with `open_drivers()` and `backends_for(device)`, and a line in APIS.
"""

import atexit
import glob
import importlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from shunter._backends.in_flight import setting_aside
from shunter._backends.interface import Card, DeviceError, DeviceFullError, SeparateDevice, Unavailable

if TYPE_CHECKING:
    from shunter._backends.gpu.device import Driver

# Its Python package and the extra that brings it. A card that several APIs show is used through the first.
APIS = {"cuda": ("cupy", "cuda13"), "vulkan": ("vulkan", "vulkan"), "opencl": ("pyopencl", "opencl")}
PROBE_SECONDS = 30.0
_MEMORY_SHARE = 0.9
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/dri/renderD*", "/dev/kfd", "/dev/dxg")
_PROBE = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from shunter._backends.drivers import answer_probe
answer_probe()
"""
_BACKGROUND = "shunter-drivers"  # the name of the thread that opens them for `auto`
_ANSWER = "shunter probe: "


@dataclass(frozen=True, slots=True)
class Found:
    devices: tuple[SeparateDevice, ...] = ()
    unavailable: tuple[Unavailable, ...] = ()


class Drivers:
    def __init__(self) -> None:
        self.found: dict[str, Found] = {}  # replaced, never changed
        self._locks = {api: threading.Lock() for api in APIS}
        self._loading = threading.Lock()  # drivers share libraries such as LLVM, whose start is not thread-safe
        self._cards: dict[str, Card] = {}
        self._opening = self._exiting = False
        self._parents: set[str] = set()  # APIs that were loaded before a fork

    @cached_property
    def might_have_gpu(self) -> bool:
        """A look that costs nothing, so that `auto` starts no driver on a machine without a card."""
        return sys.platform != "linux" or any(glob.glob(pattern) for pattern in _DEVICE_FILES)

    def open(self, api: str) -> None:
        with self._locks[api]:
            if api not in self.found:
                found = self._open(api)
                self.found = {**self.found, api: found}

    def open_all(self) -> None:
        waiting = [api for api in APIS if api not in self.found]
        probes = [threading.Thread(target=self.open, args=(api,), daemon=True) for api in waiting[1:]]
        for thread in probes:
            thread.start()
        for api in waiting:
            self.open(api)

    def open_in_background(self) -> None:
        if not self._opening:
            self._opening = True
            with suppress(RuntimeError):  # at shutdown, or past the limit on threads
                threading.Thread(target=self.open_all, name=_BACKGROUND, daemon=True).start()

    def _open(self, api: str) -> Found:
        package, extra = APIS[api]
        if api in self._parents:
            return Found((), (Unavailable(api, _FORKED, _SPAWN),))
        if importlib.util.find_spec(package) is None:
            return Found(
                (), (Unavailable(api, f"the {package} package is not installed", f"install shunter[{extra}]"),)
            )
        if faults := probe(api):
            return Found((), faults)
        with self._loading:
            if self._exiting and threading.current_thread().daemon:
                return Found((), (Unavailable(api, "the process is exiting", "open the device earlier"),))
            return self._load(api)

    def _load(self, api: str) -> Found:
        from shunter._backends.gpu.device import GpuDevice

        devices: list[GpuDevice] = []
        opened = list(dict.fromkeys(open_here(api)))  # Several cards may lack the same thing.
        drivers = [entry for entry in opened if not isinstance(entry, Unavailable)]
        unavailable = [entry for entry in opened if isinstance(entry, Unavailable)]
        # Real cards first, so that `vulkan` does not mean a software device where there is one.
        for driver in sorted(
            drivers, key=lambda driver: ("discrete", "integrated", "software").index(driver.info.kind)
        ):
            name = f"{api}:{len(devices)}"
            card = self._cards.setdefault(_card_name(name, driver), Card(int(driver.info.memory_bytes * _MEMORY_SHARE)))
            device = GpuDevice(name, driver, card)
            device.backends = importlib.import_module(f"shunter._backends.{api}").backends_for(device)
            devices.append(device)
        # `auto` is about to use the first card, and no call waits for it yet. Any other starts when it is used.
        for device in devices[:1] if threading.current_thread().name == _BACKGROUND else ():
            if device.kind != "software" and device.card.devices[0] is device:
                with suppress(DeviceError, DeviceFullError), setting_aside(device):
                    device.start()
        return Found(tuple(devices), tuple(unavailable))

    def before_exit(self) -> None:
        """Python unloads libraries as it ends, which deadlocks with a thread that is still inside a loader."""
        self._exiting = True
        if self._loading.acquire(timeout=PROBE_SECONDS):
            self._loading.release()

    def after_fork(self) -> None:
        self._parents |= {api for api, (package, _) in APIS.items() if package in sys.modules}
        self._locks, self._opening = {api: threading.Lock() for api in APIS}, False
        self._loading = threading.Lock()
        for found in self.found.values():
            for device in found.devices:
                device.failure = FORK_FAILURE


_FORKED = "its driver was opened before this process was forked"
_SPAWN = "start worker processes with the spawn method"
FORK_FAILURE = f"{_FORKED}; {_SPAWN}"


def _card_name(device_id: str, driver: "Driver") -> str:
    return driver.info.uuid if driver.info.uuid.strip("0") and driver.info.kind != "software" else device_id


def open_here(api: str) -> "Iterator[Driver | Unavailable]":
    try:
        yield from importlib.import_module(f"shunter._backends.{api}").open_drivers()
    except Exception as error:  # whatever a broken installation raises
        lines = str(error).strip().splitlines() or [type(error).__name__]
        fix = f"install the system's {api} loader and the GPU's driver, and reinstall shunter[{APIS[api][1]}]"
        yield Unavailable(api, f"{APIS[api][0]} could not be loaded: {lines[0]:.300}", fix)


def probe(api: str) -> tuple[Unavailable, ...]:
    """Why the API cannot be used; nothing if it can."""
    fix = f"update or remove the {api} driver"
    command = [sys.executable, "-c", _PROBE, json.dumps([str(entry) for entry in sys.path]), api]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, timeout=PROBE_SECONDS, check=False
        )
    except subprocess.TimeoutExpired:
        return (Unavailable(api, f"its driver did not answer within {PROBE_SECONDS:g} s", fix),)
    except OSError as error:
        return (Unavailable(api, f"its driver could not be probed: {error}", "allow Python to start a subprocess"),)
    for line in done.stdout.decode(errors="replace").splitlines():
        if line.startswith(_ANSWER):
            return tuple(dict.fromkeys(Unavailable(**entry) for entry in json.loads(line.removeprefix(_ANSWER))))
    return (Unavailable(api, f"its driver crashed when it was probed (exit status {done.returncode})", fix),)


def answer_probe() -> None:
    """The subprocess's side. Drivers print too, so the answer is marked."""
    faults: list[dict[str, str]] = []
    for entry in open_here(sys.argv[2]):
        if not isinstance(entry, Unavailable):
            with suppress(DeviceError, DeviceFullError):  # which does no harm, and is told to whoever uses it
                if entry.is_started_by_the_probe:
                    entry.start()
            faults = []
            break
        faults.append(asdict(entry))
    print(f"\n{_ANSWER}{json.dumps(faults)}", flush=True)
    os._exit(0)  # a driver's teardown is not what is being tried


DRIVERS = Drivers()
atexit.register(DRIVERS.before_exit)
os.register_at_fork(after_in_child=DRIVERS.after_fork)
