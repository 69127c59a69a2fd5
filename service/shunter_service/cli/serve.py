"""shunter serve."""

import ipaddress
import os
import secrets
import socket
from pathlib import Path
from typing import Annotated, Any, Literal

import platformdirs
import typer

from shunter import ArgumentError, Runtime, ShunterError
from shunter._options import parse_bytes
from shunter_service.cli.flags import with_runtime_flags
from shunter_service.cli.output import note
from shunter_service.settings import Settings


@with_runtime_flags
def serve(
    *,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The port; 0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="SHUNTER_API_KEY", help="The key that clients must send.")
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
    tls_client_ca: Annotated[Path | None, typer.Option(help="Need client certificates from this authority.")] = None,
    require_gpu: Annotated[bool, typer.Option("--require-gpu", help="Be ready only while a GPU works.")] = False,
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
    key = (api_key or "").strip() or None
    if key and no_auth:
        raise ArgumentError("--no-auth cannot go with a key, from --api-key or SHUNTER_API_KEY")

    from shunter_service.http.hosts import host_pattern
    from shunter_service.http.server import run_server

    allowed_hosts = (host.lower(), *map(host_pattern, allow_host or ()))
    with Runtime(**runtime_options) as runtime, _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not (key or no_auth or ipaddress.ip_address(address).is_loopback):
            key = secrets.token_urlsafe(24)
            note(f"{address} is reachable from other machines, so requests need a key. Set your own with --api-key.")
            note(f"Authorization: Bearer {key}")
        scheme = "https" if tls_cert else "http"
        url = f"{scheme}://[{address}]:{port}" if ":" in address else f"{scheme}://{address}:{port}"
        runtime._engine.hardware.drivers.open_in_background()  # the CPU serves meanwhile
        banner = f"Serving on {url} (/docs has the API, and /devices what it runs on)"
        settings = Settings(
            data_dir=data_dir or platformdirs.user_data_path("shunter"),
            max_body=body_limit,
            max_queue=max_queue,
            timeout_seconds=timeout,
            api_key=key,
            allowed_hosts=allowed_hosts,
            no_auth=no_auth,
            tls_cert=tls_cert,
            tls_key=tls_key,
            tls_client_ca=tls_client_ca,
            require_gpu=require_gpu,
            cluster=cluster,
            log_level=log_level,
        )
        run_server(runtime, listener, settings, announce=lambda: note(banner))


def _listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else error
        raise ShunterError(f"cannot listen on {host}:{port}: {reason}; choose another --host or --port") from None
