"""shunter devices."""

import json
from typing import Annotated, Any

import typer

from shunter.serving import Runtime, check_devices
from shunter_service.cli.flags import with_runtime_flags
from shunter_service.cli.output import note, print_table

_CPUINFO_FIELDS = {
    "brand_raw": "brand",
    "arch_string_raw": "architecture",
    "family": "family",
    "model": "model",
    "stepping": "stepping",
    "hz_advertised_friendly": "advertised_clock",
    "flags": "flags",
}


@with_runtime_flags
def devices(
    *,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    check: Annotated[
        bool, typer.Option("--check", help="Run and time each kind of kernel on each GPU, against the CPU.")
    ] = False,
    runtime_options: dict[str, Any],
) -> None:
    """Show the devices that were found, and why others were not."""
    if check:
        _check(as_json, runtime_options)
        return
    with Runtime(**runtime_options) as runtime:
        report = runtime.devices()
    for device in report["devices"]:
        if device["kind"] == "cpu":
            device["details"] = _cpu_details()
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for device in report["devices"]:
        facts = device | device.get("details", {})
        shown = [
            (name.removesuffix("_bytes").replace("_", " "), _text(name, value))
            for name, value in facts.items()
            if name not in ("id", "name", "details", "flags", "set_aside")
        ]
        print_table(f"{device['id']}: {device['name']}", ("", ""), shown)
    if missing := report["unavailable"]:
        print_table("Unavailable", ("API", "why", "fix"), [(row["api"], row["reason"], row["fix"]) for row in missing])


def _check(as_json: bool, runtime_options: dict[str, Any]) -> None:
    from shunter_service.cli.version import version_text

    def show(line: str) -> None:
        if not as_json:
            print(line, flush=True)

    device = runtime_options.get("backend", "auto").partition("/")[0]
    # The tuner's trials would share the card with what is being timed. Each case is pinned by the check.
    options: dict[str, Any] = {"tuning": "frozen", **runtime_options, "backend": "auto"}
    with Runtime(**options) as runtime:
        report = check_devices(runtime, version_text(), None if device in ("auto", "gpu") else device, show)
    if as_json:
        print(json.dumps(report, indent=2))
    if report["wrong"]:
        raise typer.Exit(1)


def _cpu_details() -> dict[str, Any]:
    """py-cpuinfo takes a second and starts a process, so nothing but this command asks it."""
    try:
        from cpuinfo import get_cpu_info

        found = get_cpu_info()
    except Exception as error:  # It raises a bare Exception on processors that it does not know.
        note(f"py-cpuinfo added no details: {error}")
        return {}
    return {name: found[key] for key, name in _CPUINFO_FIELDS.items() if key in found}


def _text(name: str, value: Any) -> str:
    if name == "caches":
        return ", ".join(f"{level.upper()} {_size_text(size)}" for level, size in value.items())
    if name.endswith("_bytes") and isinstance(value, int):
        return _size_text(value)
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)


def _size_text(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
