"""Checks each device in its share of the time, and tells what was found as text and as JSON."""

import platform
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from typing import Any

from shunter import Runtime
from shunter._table import duration_text, size_text
from shunter.serving.device_check.running import DeviceCheck, Row

# After these no further case starts. The rest of a card's minute is for opening its drivers, and for the last case.
CARD_SECONDS, SOFTWARE_SECONDS = 45.0, 60.0
# A card's operands are to be far larger than its cache, and their kernels far longer than a launch.
ELEMENTS = {"discrete": 1 << 26, "integrated": 1 << 23, "software": 1 << 14}
_BYTES_PER_ELEMENT = 48  # of memory, for a case's operands, results and scratch
_PACKAGES = ("numpy", "cupy-cuda12x", "cupy-cuda13x", "vulkan", "pyopencl")
_COLUMNS = "  {:<15} {:<9} {:<11} {:>8} {:>14}  {}"


def check_devices(runtime: Runtime, version: str, only: str | None, show: Callable[[str], None]) -> dict[str, Any]:
    """Each line is shown as soon as it is known, since a faulty driver may end the process. `only` names a device."""
    versions = {"shunter": version, "python": platform.python_version(), "system": platform.platform(), **_packages()}
    show(version)
    show(", ".join(f"{name} {text}" for name, text in versions.items() if name != "shunter"))
    found = runtime.devices()
    cpu, *others = found["devices"]
    show(f"cpu: {cpu['name']}, {cpu['threads']} threads; its answers are taken to be right")
    checked = [x for x in others if only is None or x["id"] in (only, f"{only}:0")]
    deadlines: dict[str, float] = {}
    vendor_rates: dict[str, dict[str, float]] = {}
    reports = []
    for device in checked:
        is_software = device["kind"] == "software"
        card = device["uuid"] if device["uuid"].strip("0") and not is_software else device["id"]
        deadline = deadlines.setdefault(card, time.monotonic() + (SOFTWARE_SECONDS if is_software else CARD_SECONDS))
        check = DeviceCheck(runtime, device, vendor_rates.setdefault(card, {}))
        reports.append(_check_device(check, device, _elements_for(device, cpu), deadline, show))
    show("")
    for entry in found["unavailable"]:
        show(f"{entry['api']}: {entry['reason']} ({entry['fix']})")
    if only and not checked:
        show(f"There is no GPU or software device {only}.")
    has_gpu = any(x["kind"] != "software" for x in others)
    counts = Counter(row["verdict"] for report in reports for row in report["kernels"])
    show(_conclusion(has_gpu, counts))
    return {
        "versions": versions,
        "cpu": cpu["name"],
        "has_gpu": has_gpu,
        "devices": reports,
        "unavailable": found["unavailable"],
        "wrong": counts["wrong"],
    }


def _packages() -> dict[str, str]:
    versions = {}
    for name in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _elements_for(device: dict[str, Any], cpu: dict[str, Any]) -> int:
    fitting: int = min(device["memory_bytes"], cpu["memory_limit_bytes"]) // _BYTES_PER_ELEMENT
    return max(1024, min(ELEMENTS[device["kind"]], 1 << max(0, fitting.bit_length() - 1)))


def _check_device(
    check: DeviceCheck, device: dict[str, Any], elements: int, deadline: float, show: Callable[[str], None]
) -> dict[str, Any]:
    driver = device["driver"] + (f", cuBLAS {device['cublas_version']}" if "cublas_version" in device else "")
    show(f"\n{device['id']}: {device['name']} ({device['kind']}, {size_text(device['memory_bytes'])}); {driver}")
    show(_COLUMNS.format("kernel", "backend", "answer", "time", "rate", "share"))
    start, rows = time.monotonic(), []
    for row in check.rows(elements, deadline):
        rows.append(row)
        if row.verdict != "skipped":
            for line in _lines_of(row):
                show(line)
    if skipped := dict.fromkeys(row.kernel for row in rows if row.verdict == "skipped"):
        show(f"  Out of time before {', '.join(skipped)}; run it again with --backend {device['id']}")
    if check.bandwidth:
        show(f"  The bandwidth is what our copy of {size_text(4 * elements)} read and wrote, in the first row.")
    return {name: device[name] for name in ("id", "name", "kind", "memory_bytes")} | {
        "driver": driver,
        "copy_bytes_per_second": check.bandwidth,
        "seconds": time.monotonic() - start,
        "kernels": [asdict(row) for row in rows],
    }


def _lines_of(row: Row) -> Iterator[str]:
    took = rate = share = ""
    if row.seconds and row.bytes_per_second:
        took = duration_text(row.seconds)
        rate = _rate(row.flops_per_second, "GFLOP/s") if row.flops_per_second else _rate(row.bytes_per_second, "GB/s")
    if row.share is not None:
        share = f"{row.share:4.0%} of {row.share_of}"
    verdict = "WRONG" if row.verdict == "wrong" else row.verdict
    yield _COLUMNS.format(row.kernel, row.backend.partition("/")[2], verdict, took, rate, share).rstrip()
    if row.reason:
        yield f"      {row.reason}"


def _rate(per_second: float, unit: str) -> str:
    billions = per_second / 1e9
    return f"{billions:.0f} {unit}" if billions >= 100 else f"{billions:.3g} {unit}"


def _conclusion(has_gpu: bool, counts: Counter[str]) -> str:
    sentences = [] if has_gpu else ["No GPU was found."]
    if counts:
        others = [f"{counts[verdict]} {verdict}" for verdict in ("unavailable", "skipped") if counts[verdict]]
        sentences.append(", ".join([f"{counts['right']} right", f"{counts['wrong']} wrong", *others]) + ".")
    return " ".join(sentences) or "Nothing was checked."
