"""How one service is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Settings:
    data_dir: Path
    max_body: int
    max_queue: int
    timeout_seconds: float
    api_keys: tuple[str, ...]
    key_file: Path | None  # where it keeps a key of its own, if it needs one
    allowed_hosts: tuple[str, ...]  # beyond loopback's, when there is no key
    tls_cert: Path | None
    tls_key: Path | None
    tls_client_cas: tuple[Path, ...]
    require_gpu: bool
    cluster: str | None
    log_level: str
    models: Mapping[str, Path] = field(default_factory=dict)  # to store as pipelines at start
    read_keys: tuple[str, ...] = ()
    no_auth: bool = False  # asked for, so it answers to the names of private networks too
