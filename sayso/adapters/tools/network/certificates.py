"""The certificate authority with which the proxy reads a command's HTTPS requests.

Its key exists only in this process's memory, and only sandboxed commands are told to trust it.
"""

import functools
import os
import ssl
import threading
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from sayso.runtime.core.hosts import is_address

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = _name("Sayso's proxy")
        usage = x509.KeyUsage(True, False, False, False, False, True, True, False, False)
        self.certificate = self._sign(
            self._name,
            self._key,
            [(x509.BasicConstraints(ca=True, path_length=0), True), (usage, True)],
        )
        self.server_settings = functools.lru_cache(maxsize=256)(self._server_settings)

    def _server_settings(self, host: str) -> ssl.SSLContext:
        """Return the TLS settings with which the proxy answers as this host."""
        key = ec.generate_private_key(ec.SECP256R1())
        names: list[x509.GeneralName] = [x509.DNSName(host)]
        if is_address(host):  # Through a proxy, npm checks an IP address as if it were localhost.
            names = [x509.IPAddress(ip_address(host)), x509.DNSName("localhost")]
        extensions = [
            (x509.SubjectAlternativeName(names), False),
            (x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False),
        ]
        certificate = self._sign(_name("A host behind Sayso's proxy"), key, extensions)
        plain = serialization.NoEncryption()
        settings = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        settings.set_alpn_protocols(["http/1.1"])
        # The ssl module loads keys only from files. This one is never on a disk.
        with os.fdopen(os.memfd_create("certificate"), "wb", buffering=0) as file:
            file.write(
                certificate + key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, plain)
            )
            settings.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return settings

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: Sequence[tuple[x509.ExtensionType, bool]],
    ) -> bytes:
        """Make a certificate. Each extension comes with whether it is critical."""
        now = datetime.now(UTC)
        builder = x509.CertificateBuilder(
            issuer_name=self._name,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(days=1),
            not_valid_after=now + timedelta(days=3650),
        )
        for extension, is_critical in (
            *extensions,
            (x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False),
            (x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False),
        ):
            builder = builder.add_extension(extension, is_critical)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)


_lock, _only_authority = threading.Lock(), functools.cache(Authority)


def authority() -> Authority:
    with _lock:  # Two threads must not each make their own.
        return _only_authority()


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])
