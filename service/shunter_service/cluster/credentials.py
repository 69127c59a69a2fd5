"""The TLS credentials of a local cluster. The front makes them at each start, and shares them only through pipes."""

import datetime
from dataclasses import dataclass, field

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from distributed.security import Security

# Dask's own temporary certificate lasts a year from now, so a long run or a corrected clock would lock the front out.
_VALID_FROM = datetime.datetime(2000, 1, 1)
_VALID_UNTIL = datetime.datetime(9999, 12, 31)


@dataclass(frozen=True, slots=True)
class Credentials:
    """In PEM. Each side shows this certificate, and trusts no other."""

    certificate: str
    key: str = field(repr=False)

    @classmethod
    def generate(cls) -> "Credentials":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "shunter-local-cluster")])
        certificate = x509.CertificateBuilder(
            issuer_name=name,
            subject_name=name,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=_VALID_FROM,
            not_valid_after=_VALID_UNTIL,
        ).sign(key, hashes.SHA256())
        key_pem = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        return cls(certificate.public_bytes(Encoding.PEM).decode(), key_pem.decode())

    def security(self) -> Security:
        settings = {"tls_ca_file": self.certificate}
        for role in ("client", "scheduler", "worker"):
            settings |= {f"tls_{role}_cert": self.certificate, f"tls_{role}_key": self.key}
        return Security(require_encryption=True, **settings)  # type: ignore[no-untyped-call]
