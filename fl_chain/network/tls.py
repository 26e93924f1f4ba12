"""An edge's TLS. Its own certificate follows from its key, and parties pin that by its hash."""

import hashlib
import ipaddress
import os
import ssl
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.x509.oid import NameOID

from fl_chain.errors import InputError
from fl_chain.protocol.identity import Identity
from fl_chain.sharing.prg import digest


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def fingerprint(identity: Identity) -> bytes:
    """The SHA-256 of an edge's own certificate, which parties pin."""
    return hashlib.sha256(_certificate(identity).public_bytes(serialization.Encoding.DER)).digest()


def own_context(identity: Identity) -> ssl.SSLContext:
    """A server's TLS context, with the certificate that follows from the edge's key."""
    password = os.urandom(32).hex().encode()  # ssl reads keys only from files
    key = _key(identity).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(password),
    )
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "edge.pem")
        path.write_bytes(key + _certificate(identity).public_bytes(serialization.Encoding.PEM))
        return context_from(path, None, password)


def context_from(certificate: Path, key: Path | None, password: bytes = b"") -> ssl.SSLContext:
    """A server's TLS 1.3 context, from PEM files. With no `key`, the certificate's file has it."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    try:
        context.load_cert_chain(certificate, key, password)
    except OSError as error:
        raise InputError(
            f"cannot load the certificate {certificate} and its key: {error}"
        ) from None
    return context


def _key(identity: Identity) -> Ed25519PrivateKey:
    return Ed25519PrivateKey.from_private_bytes(digest("tls key", identity.signing_secret))


def _certificate(identity: Identity) -> x509.Certificate:
    """An edge's self-signed certificate. Its bytes never change, as Ed25519 needs no randomness."""
    key = _key(identity)
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "0x" + identity.address.hex())])
    valid = (datetime(2020, 1, 1, tzinfo=UTC), datetime(9999, 12, 31, tzinfo=UTC))
    return x509.CertificateBuilder(name, name, key.public_key(), 1, *valid).sign(key, None)
