"""A CA for one sandbox. Its keys exist only in this process's memory."""

import datetime
import os
import ssl

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from chimera.linux import dirfd
from chimera.linux.host import memory_file
from chimera.policy import hosts

_PEM = serialization.Encoding.PEM
_MAX_CACHED = 512
_MAX_COMMON_NAME = 64
_DAY = datetime.timedelta(days=1)


class CertificateAuthority:
    """Signs a certificate for each host that the sandbox stands in for."""

    def __init__(self) -> None:
        self._key, self._leaf_key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
        self._name = _name(f"Chimera sandbox {os.urandom(6).hex()}")
        self._cache: dict[str, tuple[ssl.SSLContext, datetime.date]] = {}
        # OpenSSL takes a key only from a file. Even in a memfd it is not in the clear.
        self._password = os.urandom(24).hex().encode()
        self._locked_key = self._leaf_key.private_bytes(
            _PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.BestAvailableEncryption(self._password),
        )
        self.certificate = self._sign(self._name, self._key, 3650, is_ca=True)

    def _sign(
        self,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        days: int,
        *more: x509.ExtensionType,
        is_ca: bool = False,
    ) -> bytes:
        now, public = datetime.datetime.now(datetime.UTC), key.public_key()
        serial, start, end = x509.random_serial_number(), now - 2 * _DAY, now + days * _DAY
        builder = x509.CertificateBuilder(self._name, subject, public, serial, start, end)
        usage = x509.KeyUsage(not is_ca, False, False, False, False, is_ca, is_ca, False, False)
        for each in (x509.BasicConstraints(is_ca, 0 if is_ca else None), usage):
            builder = builder.add_extension(each, critical=True)
        for other in (
            x509.SubjectKeyIdentifier.from_public_key(public),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
            *more,
        ):
            builder = builder.add_extension(other, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def context(self, host: str) -> ssl.SSLContext:
        """For standing in for `host` alone, so that no client sends another's requests to it."""
        today = datetime.date.today()
        context, made = self._cache.pop(host, (None, today))
        if context is None or made != today:
            context = self._make(host)
        self._cache[host] = context, today
        if len(self._cache) > _MAX_CACHED:
            del self._cache[next(iter(self._cache))]
        return context

    def _make(self, host: str) -> ssl.SSLContext:
        names = [
            x509.IPAddress(address) if (address := hosts.address_of(each)) else x509.DNSName(each)
            for each in ((host, "127.0.0.1", "::1") if host == hosts.LOCALHOST else (host,))
        ]
        leaf = self._sign(
            _name(host if len(host) <= _MAX_COMMON_NAME else "Chimera"),
            self._leaf_key,
            30,
            x509.SubjectAlternativeName(names),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["h2", "http/1.1"])
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        fd = memory_file("chimera-leaf")
        try:
            dirfd.write_all(fd, self._locked_key + leaf + self.certificate)
            context.load_cert_chain(f"/proc/self/fd/{fd}", password=self._password)
        finally:
            os.close(fd)
        return context


def _name(common: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common)])
