"""shunter serve."""

import ipaddress
import os
import socket
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import typer

from shunter.serving import ArgumentError, Runtime, ShunterError, open_drivers_in_background, parse_bytes
from shunter_service.cli.flags import named_values, spelling, with_runtime_flags
from shunter_service.cli.output import note
from shunter_service.settings import Settings

_KEY_FILE = "shunter-api-key"


def _flag(name: str, help: str, **details: Any) -> Any:
    return typer.Option(spelling(name), envvar=f"SHUNTER_{name.upper()}", help=help, **details)


def _repeating(name: str, help: str, metavar: str) -> Any:
    """`_values` reads its variable, since typer would split a key or a path at each space."""
    return typer.Option(spelling(name), metavar=metavar, help=f"{help} Repeatable.  [env var: SHUNTER_{name.upper()}]")


@with_runtime_flags
def serve(
    *,
    model: Annotated[
        list[str] | None, _repeating("model", "An ONNX model or a pipeline's file, to store and serve.", "NAME=FILE")
    ] = None,
    host: Annotated[str, _flag("host", "The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, _flag("port", "The port; 0 takes a free one.", min=0, max=65535)] = 8000,
    api_key: Annotated[list[str] | None, _repeating("api_key", "A key that allows everything.", "KEY")] = None,
    read_key: Annotated[
        list[str] | None, _repeating("read_key", "A key that may read and compute, but change nothing.", "KEY")
    ] = None,
    no_auth: Annotated[bool, _flag("no_auth", "Need no key, even beyond loopback.")] = False,
    max_body: Annotated[str, _flag("max_body", "The largest request body.", metavar="SIZE")] = "2GiB",
    max_queue: Annotated[int, _flag("max_queue", "The most requests that wait; further ones get 503.", min=0)] = 256,
    timeout: Annotated[float, _flag("timeout", "The longest a request takes.", min=0.001, metavar="SECONDS")] = 300,
    data_dir: Annotated[
        Path | None,
        _flag("data_dir", "Where resident tensors and pipelines are kept.", show_default="the user's data folder"),
    ] = None,
    allow_host: Annotated[
        list[str] | None, _repeating("allow_host", "A host name to answer to without a key.", "NAME")
    ] = None,
    tls_cert: Annotated[Path | None, _flag("tls_cert", "Serve HTTPS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, _flag("tls_key", "Its private key, if that is a file of its own.")] = None,
    tls_client_ca: Annotated[
        list[str] | None, _repeating("tls_client_ca", "Need client certificates from this authority.", "PATH")
    ] = None,
    require_gpu: Annotated[
        bool, _flag("require_gpu", "Be ready only while a GPU works, and not alive once it is lost.")
    ] = False,
    cluster: Annotated[
        str | None, _flag("cluster", "Shard large matrices over a Dask cluster, or `local`.", metavar="ADDRESS")
    ] = None,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _flag("log_level", "What is logged.")] = "info",
    runtime_options: dict[str, Any],
) -> None:
    """Serve the ops over HTTP.

    A flag that is left out is read from SHUNTER_<NAME>, which for a repeatable one has a value on each line.
    """
    try:
        body_limit = parse_bytes(max_body)
    except ValueError as error:
        raise ArgumentError(f"--max-body {error}, not {max_body!r}") from None
    keys, read_keys = _keys("api_key", api_key), _keys("read_key", read_key)
    if no_auth and (keys or read_keys):
        raise ArgumentError("--no-auth cannot go with a key, from --api-key, --read-key or their variables")
    if set(keys) & set(read_keys):
        raise ArgumentError("one key is given for both --api-key and --read-key; a read key must be another")

    from shunter_service.http.hosts import host_pattern
    from shunter_service.http.server import run_server
    from shunter_service.store import checked_name

    files = named_values("--model", _values("model", model), "encoder=model.onnx")
    models = {checked_name(name, "a pipeline"): Path(file).expanduser() for name, file in files.items()}
    host_names = " ".join(_values("allow_host", allow_host)).replace(",", " ").split()
    allowed_hosts = (host.lower(), *map(host_pattern, host_names))
    with Runtime(**runtime_options) as runtime, _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        scheme = "https" if tls_cert else "http"
        url = f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
        open_drivers_in_background(runtime)  # the CPU serves meanwhile
        data_dir = data_dir or platformdirs.user_data_path("shunter")
        needs_key = read_keys or not (no_auth or ipaddress.ip_address(address).is_loopback)
        key_file = data_dir.absolute() / _KEY_FILE if needs_key and not keys else None
        settings = Settings(
            data_dir=data_dir,
            max_body=body_limit,
            max_queue=max_queue,
            timeout_seconds=timeout,
            api_keys=keys,
            read_keys=read_keys,
            key_file=key_file,
            allowed_hosts=allowed_hosts,
            models=models,
            no_auth=no_auth,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_cas=tuple(map(Path, _values("tls_client_ca", tls_client_ca))),
            require_gpu=require_gpu,
            cluster=cluster,
            log_level=log_level,
        )
        run_server(runtime, listener, settings, announce=partial(_announce, url, settings))


def _values(name: str, flags: list[str] | None) -> list[str]:
    lines = os.environ.get(f"SHUNTER_{name.upper()}", "").split("\n")
    return flags or [line.strip() for line in lines if line.strip()]


def _keys(name: str, flags: list[str] | None) -> tuple[str, ...]:
    keys = tuple(key.strip() for key in _values(name, flags))
    if "" in keys:
        raise ArgumentError(f"{spelling(name)} is empty; give a key, or leave the flag out")
    return keys


def _announce(url: str, settings: Settings, keys: Sequence[str]) -> None:
    if settings.key_file:
        who = "Other machines can reach this address, so requests"
        if settings.read_keys:
            who = "Only read keys were given, so writes"
        note(f"{who} need the key in {settings.key_file} (or set --api-key)")
        if sys.stderr.isatty():
            note(f"Authorization: Bearer {keys[0]}")
    note(f"Serving on {url} (/docs has the API, and /devices what it runs on)")


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise ShunterError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
