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

from shunter import ArgumentError, Runtime, ShunterError
from shunter._options import parse_bytes
from shunter_service.cli.flags import named_values, with_runtime_flags
from shunter_service.cli.output import note
from shunter_service.settings import Settings

_KEY_FILE = "shunter-api-key"


@with_runtime_flags
def serve(
    *,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=FILE", help="An ONNX model or a pipeline's file, to store and serve; repeatable."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY", help="A key that clients may send; repeatable.", show_default="SHUNTER_API_KEY"),
    ] = None,
    no_auth: Annotated[bool, typer.Option("--no-auth", help="Need no key, even beyond loopback.")] = False,
    max_body: Annotated[str, typer.Option(metavar="SIZE", help="The largest request body.")] = "2GiB",
    max_queue: Annotated[int, typer.Option(min=0, help="The most requests that wait; further ones get 503.")] = 256,
    timeout: Annotated[float, typer.Option(min=0.001, metavar="SECONDS", help="The longest a request takes.")] = 300,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            envvar="SHUNTER_DATA_DIR",
            help="Where resident tensors and pipelines are kept.",
            show_default="the user's data folder",
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A host name to answer to without a key; repeatable.")
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="Serve HTTPS with this PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, if that is a file of its own.")] = None,
    tls_client_ca: Annotated[
        list[Path] | None, typer.Option(help="Need client certificates from this authority; repeatable.")
    ] = None,
    require_gpu: Annotated[
        bool, typer.Option("--require-gpu", help="Be ready only while a GPU works, and not alive once it is lost.")
    ] = False,
    cluster: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Shard large matrices over a Dask cluster, or `local`.")
    ] = None,
    log_level: Annotated[Literal["debug", "info", "warning", "error"], typer.Option(help="What is logged.")] = "info",
    runtime_options: dict[str, Any],
) -> None:
    """Serve the ops over HTTP."""
    try:
        body_limit = parse_bytes(max_body)
    except ValueError as error:
        raise ArgumentError(f"--max-body {error}, not {max_body!r}") from None
    keys = _given_keys(api_key)
    if keys and no_auth:
        raise ArgumentError("--no-auth cannot go with a key, from --api-key or SHUNTER_API_KEY")

    from shunter_service.http.hosts import host_pattern
    from shunter_service.http.server import run_server
    from shunter_service.store import checked_name

    files = named_values("--model", model, "encoder=model.onnx")
    models = {checked_name(name, "a pipeline"): Path(file).expanduser() for name, file in files.items()}
    allowed_hosts = (host.lower(), *map(host_pattern, allow_host or ()))
    with Runtime(**runtime_options) as runtime, _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        scheme = "https" if tls_cert else "http"
        url = f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
        runtime._engine.hardware.drivers.open_in_background()  # the CPU serves meanwhile
        data_dir = data_dir or platformdirs.user_data_path("shunter")
        is_guarded = keys or no_auth or ipaddress.ip_address(address).is_loopback
        key_file = None if is_guarded else data_dir.absolute() / _KEY_FILE
        settings = Settings(
            data_dir=data_dir,
            max_body=body_limit,
            max_queue=max_queue,
            timeout_seconds=timeout,
            api_keys=keys,
            key_file=key_file,
            allowed_hosts=allowed_hosts,
            models=models,
            no_auth=no_auth,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_cas=tuple(tls_client_ca or ()),
            require_gpu=require_gpu,
            cluster=cluster,
            log_level=log_level,
        )
        run_server(runtime, listener, settings, announce=partial(_announce, url, key_file))


def _given_keys(flags: list[str] | None) -> tuple[str, ...]:
    """The variable is read here, since typer would split a key that has spaces into several short ones."""
    if not flags:
        key = os.environ.get("SHUNTER_API_KEY", "").strip()
        return (key,) if key else ()
    keys = tuple(flag.strip() for flag in flags)
    if "" in keys:
        raise ArgumentError("--api-key is empty; give a key, or leave the flag out")
    return keys


def _announce(url: str, key_file: Path | None, keys: Sequence[str]) -> None:
    if key_file:
        note(f"Other machines can reach this address, so requests need the key in {key_file} (or set --api-key)")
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
