"""Java's stores of trusted certificates. JKS is written, since every version of Java reads it."""

import hashlib
import io
import struct
import warnings
from collections.abc import Collection
from contextlib import suppress

PASSWORD = b"changeit"
"""Java's own default. It guards nothing."""
_MAGIC = b"\xfe\xed\xfe\xed\0\0\0\2"
_KEY, _TRUSTED = 1, 2


def write(certificates: Collection[bytes]) -> bytes:
    """From certificates in DER."""
    entries = (
        struct.pack(">IH12sQH5sI", _TRUSTED, 12, b"chimera%05d" % n, 0, 5, b"X.509", len(each))
        + each
        for n, each in enumerate(certificates)
    )
    body = _MAGIC + struct.pack(">I", len(certificates)) + b"".join(entries)
    salt = PASSWORD.decode().encode("utf-16-be") + b"Mighty Aphrodite"
    return body + hashlib.sha1(salt + body, usedforsecurity=False).digest()


def read(store: bytes, password: bytes = PASSWORD) -> list[bytes]:
    """The trusted certificates in DER, and never a key. Empty for what cannot be read."""
    if store.startswith(_MAGIC):
        with suppress(ValueError):
            return _from_jks(io.BytesIO(store[len(_MAGIC) :]))
    elif store:
        from cryptography.hazmat.primitives.serialization import Encoding, pkcs12

        for each in (None, password):
            # Some old roots draw a warning, which is nothing that our user could act on.
            with suppress(ValueError), warnings.catch_warnings(action="ignore"):
                found = pkcs12.load_key_and_certificates(store, each)[2]
                return [certificate.public_bytes(Encoding.DER) for certificate in found]
    return []


def _from_jks(file: io.BytesIO) -> list[bytes]:
    def take(size: int) -> bytes:
        if len(data := file.read(size)) < size:
            raise ValueError("cut short")
        return data

    def number(width: int) -> int:
        return int.from_bytes(take(width))

    def certificate() -> bytes:
        take(number(2))
        return take(number(4))

    found = []
    for _ in range(number(4)):
        kind = number(4)
        take(number(2) + 8)  # its alias and date
        if kind == _KEY:
            take(number(4))
            for _ in range(number(4)):
                certificate()
        else:
            found.append(certificate())
    return found
