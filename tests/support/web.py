"""Web servers in threads, and a CA for them.

    ca = Authority(directory)
    with Server(PUBLIC[0], 443, tls=ca.context("api.example.test")) as server:
        ...  # A client that trusts `ca.path` is sent its own request back, as JSON.
        server.requests[0].headers["authorization"]

`server.routes[PATH] = function` answers a path in another way. The function is given a `Handler`.
"""

import contextlib
import datetime
import hashlib
import http.server
import ipaddress
import json
import socket
import ssl
import struct
import threading
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM


class Authority:
    def __init__(self, directory, name="Test CA"):
        self._directory = Path(directory)
        self._key = ec.generate_private_key(ec.SECP256R1())
        self._name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
        usage = x509.KeyUsage(*[False] * 5, True, True, False, False)
        own = self._sign(self._name, self._key, 30, x509.BasicConstraints(True, None), usage)
        self.path = self._directory / f"{name.replace(' ', '-')}.pem"
        self.path.write_bytes(own)

    def _sign(self, subject, key, days, *extensions):
        now = datetime.datetime.now(datetime.UTC)
        start, end = now - datetime.timedelta(9), now + datetime.timedelta(days)
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(self._name, subject, key.public_key(), serial, start, end)
        for each in (
            *extensions,
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()),
        ):
            builder = builder.add_extension(each, isinstance(each, x509.BasicConstraints))
        return builder.sign(self._key, hashes.SHA256()).public_bytes(_PEM)

    def issue(self, *names, days=30):
        """The path of a key and its certificate. Negative `days` make an expired one."""
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name([x509.NameAttribute(x509.NameOID.ORGANIZATION_NAME, "Test")])
        others = x509.SubjectAlternativeName(map(_general_name, names))
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        path = self._directory / f"leaf-{x509.random_serial_number():x}.pem"
        path.write_bytes(key.private_bytes(_PEM, *plain) + self._sign(subject, key, days, others))
        return path

    def context(self, *names, days=30):
        """For a server with these names and addresses."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.issue(*names, days=days))
        return context


def _general_name(name):
    try:
        return x509.IPAddress(ipaddress.ip_address(name))
    except ValueError:
        return x509.DNSName(name)


@dataclass
class Seen:
    method: str
    path: str
    headers: dict
    """By names in lower case."""


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __getattr__(self, name):
        if name.startswith("do_"):
            return self._answer
        raise AttributeError(name)

    def _answer(self):
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.seen = Seen(self.command, self.requestline.split()[1], headers)
        self.server.requests.append(self.seen)
        self.server.routes.get(self.path.partition("?")[0], self.server.default)(self)

    def log_message(self, *_):
        pass

    def pieces(self):
        """The request's body, as it comes."""
        if "transfer-encoding" in self.headers:
            while size := int(self.rfile.readline(), 16):
                yield self.rfile.read(size)
                self.rfile.readline()
            while self.rfile.readline().strip():
                pass
            return
        left = int(self.headers.get("content-length", 0))
        while left and (piece := self.rfile.read1(min(left, 1 << 18))):
            left -= len(piece)
            yield piece

    def start(self, status=200, headers=()):
        self.send_response(status)
        for name, value in dict(headers).items():
            self.send_header(name, value)
        self.end_headers()

    def reply(self, body=b"", status=200, headers=()):
        body = body.encode() if isinstance(body, str) else body
        self.start(status, {**dict(headers), "Content-Length": len(body)})
        if self.command != "HEAD":
            self.wfile.write(body)

    def stream(self, pieces, headers=(), trailers=b""):
        """Sends each piece when it is produced."""
        self.start(200, {**dict(headers), "Transfer-Encoding": "chunked"})
        for piece in pieces:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n" + trailers + b"\r\n")

    def reset(self):
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.close_connection = True


def echo(handler):
    digest, size, start = hashlib.sha256(), 0, b""
    for piece in handler.pieces():
        digest.update(piece)
        size += len(piece)
        start += piece[: 4096 - len(start)]
    body = {"size": size, "sha256": digest.hexdigest(), "body": start.decode("latin-1")}
    kind = {"Content-Type": "application/json"}
    handler.reply(json.dumps(vars(handler.seen) | body) + "\n", headers=kind)


class Server:
    """HTTP/1.1. It listens from when it is made until it is closed."""

    def __init__(self, address="127.0.0.1", port=0, *, tls=None, default=echo):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, port), family=family, backlog=256)
        self.address, self.port = self._listener.getsockname()[:2]
        self.tls, self.default = tls, default
        self.routes, self.requests = {}, []
        self.connections = 0
        """How many there have been."""
        self._open = set()
        self._thread = threading.Thread(target=self._accept, daemon=True)
        self._thread.start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                peer, _ = self._listener.accept()
                self.connections += 1
                threading.Thread(target=self._serve, args=[peer], daemon=True).start()

    def _serve(self, peer):
        with contextlib.suppress(OSError, ValueError):
            if self.tls:
                peer = self.tls.wrap_socket(peer, server_side=True, do_handshake_on_connect=False)
            self._open.add(peer)
            if self.tls:
                peer.do_handshake()
            self.talk(peer)
        self._open.discard(peer)
        peer.close()

    def talk(self, peer):
        Handler(peer, ("", 0), self)

    def hang_up(self):
        """Ends the connections that are open."""
        for peer in list(self._open):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(peer, socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._listener.close()
        self.hang_up()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
