"""The service's TLS files, read at start so that a bad one is named before anything is served."""

import ssl
from pathlib import Path
from typing import NoReturn

from shunter.serving import ArgumentError, ShunterError
from shunter_service.settings import Settings


def tls_context(settings: Settings) -> ssl.SSLContext | None:
    """None for plain HTTP."""
    chain, key, client_cas = settings.tls_cert, settings.tls_key, settings.tls_client_cas
    if chain is None:
        if key or client_cas:
            raise ArgumentError(f"{'--tls-key' if key else '--tls-client-ca'} needs --tls-cert")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    # OpenSSL's own error would not say which of the two files is at fault.
    _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), "--tls-cert", chain)
    _load_key(context, chain, key)
    for client_ca in client_cas:
        _trust(context, "--tls-client-ca", client_ca)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


def _trust(context: ssl.SSLContext, flag: str, path: Path) -> None:
    try:
        context.load_verify_locations(path)
    except OSError as error:
        reason = "it holds no certificate in PEM form" if isinstance(error, ssl.SSLError) else error.strerror
        raise _unusable(flag, path, reason) from None


def _load_key(context: ssl.SSLContext, chain: Path, key: Path | None) -> None:
    flag, path = ("--tls-key", key) if key else ("--tls-cert", chain)

    def refuse_to_prompt() -> NoReturn:
        raise _unusable(flag, path, "its key is encrypted; `openssl pkey` writes it without the passphrase")

    try:
        context.load_cert_chain(chain, key, refuse_to_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "KEY_TYPE_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise _unusable(flag, path, f"the key is not that of the first certificate in {chain}") from None
        if error.reason and error.reason != "PEM_LIB":
            raise _unusable("--tls-cert", chain, error.reason.lower().replace("_", " ")) from None
        raise _unusable(flag, path, f"it holds no private key in PEM form{'' if key else '; add --tls-key'}") from None
    except OSError as error:
        raise _unusable(flag, path, error.strerror) from None


def _unusable(flag: str, path: Path, reason: str | None) -> ShunterError:
    return ShunterError(f"cannot use {flag} {path}: {reason}")
