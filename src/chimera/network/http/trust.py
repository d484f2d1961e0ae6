"""The CAs that the host trusts: for verifying servers, and for guests beside the sandbox's own.

Certificates are handled as text, since parsing a system's bundle takes longer than a start.
"""

import binascii
import os
import re
import ssl
import stat
from collections.abc import Iterable, Mapping
from contextlib import suppress

from chimera.linux import dirfd, host
from chimera.network.http import javastore

DIRECTORY = b"/dev/chimera/"
BUNDLE, EXTRA, JAVA = b"ca-bundle.pem", b"ca-extra.pem", b"cacerts"

_SYSTEM_BUNDLES = (
    b"/etc/ssl/certs/ca-certificates.crt",
    b"/etc/pki/tls/certs/ca-bundle.crt",
    b"/etc/ssl/ca-bundle.pem",
    b"/etc/ssl/cert.pem",
)
_JAVA_STORES = (b"/etc/ssl/certs/java/cacerts", b"/etc/pki/java/cacerts")
_ALWAYS_SET = (
    b"SSL_CERT_FILE REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT CARGO_HTTP_CAINFO "
    b"AWS_CA_BUNDLE DENO_CERT GRPC_DEFAULT_SSL_ROOTS_FILE_PATH NIX_SSL_CERT_FILE "
    b"HTTPLIB2_CA_CERTS CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE"
).split()
_REPLACED_IF_SET = (
    b"npm_config_cafile NPM_CONFIG_CAFILE BUNDLE_SSL_CA_CERT CODEX_CA_CERTIFICATE"
).split()
_NODE = b"NODE_EXTRA_CA_CERTS"
_JAVA_OPTIONS = (b"JAVA_TOOL_OPTIONS", b"JDK_JAVA_OPTIONS", b"_JAVA_OPTIONS")
_STORE_OPTION = b"-Djavax.net.ssl.trustStore"
_BEGIN, _END = b"-----BEGIN CERTIFICATE-----", b"-----END CERTIFICATE-----"
_MAX_FILE = 16 << 20


class HostTrust:
    """The host's trusted certificates, read once before a guest runs."""

    def __init__(self, environ: Mapping[bytes, bytes]) -> None:
        """It trusts nothing until `read`."""
        self._environ = environ
        self._system: dict[bytes, None] = {}
        self._all: dict[bytes, None] = {}
        self._context: ssl.SSLContext | None = None

    def read(self) -> None:
        """Call it before a guest runs, which might be able to change one of the files."""
        environ = self._environ
        system = next(filter(os.path.exists, _SYSTEM_BUNDLES), b"")
        self._system = _certificates(_read(system))
        named = [environ.get(name, b"") for name in (*_ALWAYS_SET, *_REPLACED_IF_SET, _NODE)]
        for directory in [*environ.get(b"SSL_CERT_DIR", b"").split(b":"), *named]:
            if directory.rstrip(b"/") != os.path.dirname(system):
                named += _hashed_files(directory)
        self._all = dict(self._system)
        for path in dict.fromkeys(named):
            if path != system:
                self._all |= _certificates(_read(path))
        self._all |= dict.fromkeys(self._users_java_store())

    def _users_java_store(self) -> list[bytes]:
        options = b" ".join(self._environ.get(name, b"") for name in _JAVA_OPTIONS)
        pattern = re.escape(_STORE_OPTION) + rb"""(\w*)=("[^"]*"|'[^']*'|[^\s"']*)"""
        given = {key: value.strip(b"\"'") for key, value in re.findall(pattern, options)}
        password = given.get(b"Password", javastore.PASSWORD)
        return javastore.read(_read(given.get(b"", b"")), password)

    def context(self) -> ssl.SSLContext:
        if self._context is None:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
            context.options |= ssl.OP_NO_RENEGOTIATION
            fd = host.memory_file("chimera-roots")
            try:
                dirfd.write_all(fd, _pem(self._all))
                context.load_verify_locations(f"/proc/self/fd/{fd}")
            except ssl.SSLError:
                for each in self._all:  # One that is damaged must not cost the rest.
                    with suppress(ssl.SSLError):
                        context.load_verify_locations(cadata=each)
            finally:
                os.close(fd)
            self._context = context
        return self._context

    def for_guest(self, own: bytes) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        """Files for DIRECTORY, and variables, that add the certificate `own`."""
        environ, ours = self._environ, _certificates(own)
        everything = ours | self._all
        # Node has roots of its own, and would parse the system's again at every start.
        extra = {each: None for each in everything if each not in self._system}
        extra |= _certificates(_read(environ.get(_NODE, b"")))
        in_java = dict(everything)
        home = environ.get(b"JAVA_HOME")
        stores = [home + b"/lib/security/cacerts"] if home else []
        for path in dict.fromkeys(map(os.path.realpath, (*stores, *_JAVA_STORES))):
            in_java |= dict.fromkeys(javastore.read(_read(path)))
        files = {BUNDLE: _pem(everything), EXTRA: _pem(extra), JAVA: javastore.write(in_java)}

        names = [*_ALWAYS_SET, *filter(environ.get, _REPLACED_IF_SET)]
        variables = dict.fromkeys(names, DIRECTORY + BUNDLE) | {_NODE: DIRECTORY + EXTRA}
        for name in _JAVA_OPTIONS:
            options, added = environ.get(name, b""), _STORE_OPTION + b"=" + DIRECTORY + JAVA
            if _STORE_OPTION in options:  # The last of each counts.
                added += b" %bType=JKS %bPassword=" % (_STORE_OPTION, _STORE_OPTION)
                variables[name] = options + b" " + added + javastore.PASSWORD
            elif name == _JAVA_OPTIONS[0]:
                variables[name] = (options + b" " + added).lstrip()
        return files, variables


def _read(path: bytes) -> bytes:
    """Empty for what is no readable file, as it is to most clients."""
    with suppress(OSError):
        if stat.S_ISREG(os.stat(path).st_mode):
            with open(path, "rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, _MAX_FILE))
    return b""


def _hashed_files(directory: bytes) -> list[bytes]:
    """Those that OpenSSL would look at."""
    try:
        names = sorted(os.listdir(directory))
    except OSError:
        return []
    return [directory + b"/" + name for name in names if re.fullmatch(rb"[0-9a-f]{8}\.\d+", name)]


def _certificates(pem: bytes) -> dict[bytes, None]:
    """In DER, and in order. Whatever else the file holds, such as a key, is left out."""
    found: dict[bytes, None] = {}
    for block in pem.split(_BEGIN)[1:]:
        with suppress(binascii.Error):
            der = binascii.a2b_base64(block.partition(b"-")[0])
            if der[:2] == b"\x30\x82" and int.from_bytes(der[2:4]) == len(der) - 4:
                found[der] = None
            elif der[:2] == b"\x30\x81" and der[2:3] == bytes([(len(der) - 3) & 0xFF]):
                found[der] = None
    return found


def _pem(certificates: Iterable[bytes]) -> bytes:
    lines = []
    for der in certificates:
        encoded = binascii.b2a_base64(der, newline=False)
        lines += [_BEGIN, *(encoded[n : n + 64] for n in range(0, len(encoded), 64)), _END]
    return b"\n".join([*lines, b""])
