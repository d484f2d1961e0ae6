"""An Inspector on a port of its own, with no sandbox. Whoever connects is its guest."""

import asyncio
import contextlib
import http.client
import socket
import ssl
import subprocess
import threading
from urllib.parse import urlsplit

from chimera.network.http.inspector import Inspector
from chimera.network.sockets import Outbound, UnreachableError
from chimera.policy.hosts import Target, canonical
from chimera.policy.requests import request_rule, secret_rule
from support.scratch import need

HOST = "api.example.test"
REAL = "sk-dummy-Zq83hT0vLm52XwRb7NcY"
PLACEHOLDER = "chimera-" + "p" * (len(REAL) - 8)


class Inspected:
    """It is the Inspector's Outside too: every target leads to `port` on loopback."""

    def __init__(self, ca, port, url=f"https://{HOST}", *, allow=(), deny=(), secrets=(), **more):
        self.events, self.denials, self.dials, self.faults = [], [], [], []
        self.server_port, self.url = port, url
        self.proxy_headers, self.lets, self.dials_first = None, False, False
        parts = urlsplit(url)
        self.tls, self.host, self.authority = parts.scheme == "https", parts.hostname, parts.netloc
        self.target = Target(canonical(self.host), parts.port or (443 if self.tls else 80))
        secrets = [(each, PLACEHOLDER, REAL) if isinstance(each, str) else each for each in secrets]
        environ = {b"SSL_CERT_FILE": bytes(ca.path), **more.pop("environ", {})}
        self.inspector = Inspector(
            allow=[request_rule("allow_http", each) for each in allow],
            deny=[request_rule("deny_http", each) for each in deny],
            secrets=[(secret_rule(rule), a.encode(), b.encode()) for rule, a, b in secrets],
            **{"judge": None, "record": None, "environ": environ, "backend": self, **more},
        )
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        self.context.verify_flags |= ssl.VERIFY_X509_STRICT
        if self.tls:
            pem = self.inspector.trust()[0][b"ca-extra.pem"]
            self.own_ca = pem[: pem.index(b"-----BEGIN", 1)]
            self.context.load_verify_locations(cadata=self.own_ca.decode())
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=256)
        self._listener.setblocking(False)
        self.port = self._listener.getsockname()[1]
        self._cleanup, self.serving = contextlib.ExitStack(), set()
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._loop.set_exception_handler(lambda _, context: self.faults.append(context))
        self._thread = threading.Thread(target=lambda: self._loop.run_until_complete(self._run()))
        self._thread.start()

    async def _run(self):
        def accept():
            task = asyncio.create_task(self._serve(self._listener.accept()[0]))
            self.serving.add(task)
            task.add_done_callback(self.serving.discard)

        self._loop.add_reader(self._listener, accept)
        await self._stop.wait()
        self._loop.remove_reader(self._listener)
        await asyncio.sleep(0)
        for task in self.serving:
            task.cancel()
        await asyncio.gather(*self.serving, return_exceptions=True)
        await self.inspector.close()
        self.faults += asyncio.all_tasks() - {asyncio.current_task()}

    async def _serve(self, guest):
        try:
            outbound = await self.dial(self.target) if self.dials_first else None
            await self.inspector.serve(guest, self.target, 42, tls=self.tls, outbound=outbound)
        except Exception as error:
            self.faults.append(error)

    def close(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()
            self._loop.close()
            self._listener.close()
            self._cleanup.close()
        assert not self.faults

    async def dial(self, target, *, plain_http=False):
        self.dials.append(target)
        outbound = await self.dial_own("localhost", self.server_port)
        return Outbound(outbound.socket, self.proxy_headers if plain_http else None)

    async def dial_own(self, host, port, *, plain_http=False):
        try:
            peer = socket.create_connection(
                ("127.0.0.1", self.server_port if port == 443 else port)
            )
        except OSError as error:
            raise UnreachableError(f"cannot reach {host}: {error.strerror}") from None
        peer.setblocking(False)
        return Outbound(peer)

    async def deny(self, kind, subject, rule, allow, pid):
        self.denials.append((kind, subject, rule, allow, pid))
        return self.lets

    def log(self, kind, /, **details):
        self.events.append({"kind": kind, **details})

    def connect(self, name=None):
        peer = socket.create_connection(("127.0.0.1", self.port), timeout=60)
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self.tls:
            peer = self.context.wrap_socket(peer, server_hostname=name or self.host)
        return self._cleanup.enter_context(peer)

    def client(self):
        client = http.client.HTTPConnection("unused")
        client.sock, client.auto_open = self.connect(), False
        self._cleanup.callback(client.close)
        return client

    def start(self, path="/", method="GET", body=None, headers=(), client=None):
        client = client or self.client()
        client.request(method, path, body, {"Host": self.authority, **dict(headers)})
        return self._cleanup.enter_context(client.getresponse())

    def ask(self, *arguments, **options):
        """The response, with its body as `text`."""
        response = self.start(*arguments, **options)
        response.text = response.read().decode("latin-1")
        return response

    def raw(self, data, name=None):
        """All that comes back before the connection is closed."""
        peer = self.connect(name)
        peer.sendall(data.encode("latin-1"))
        with peer.makefile("rb") as file:
            return file.read().decode("latin-1")

    def curl(self, path, *flags, status=0):
        route = ["--connect-to", f"::127.0.0.1:{self.port}", "--cacert", "/dev/stdin"]
        words = [need("curl"), "-qsS", *route, *map(str, flags), self.url + path]
        trusted = self.own_ca.decode() if self.tls else ""
        done = subprocess.run(words, input=trusted, capture_output=True, text=True, timeout=60)
        assert done.returncode == status, done.stderr
        return done.stdout
