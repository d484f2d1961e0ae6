"""SeaweedFS on loopback with dummy keys, behind a tap that counts and disturbs requests.

For the tests and the benchmark. It starts only in a network with no route out.
"""

import http.client
import json
import random
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import NamedTuple

BUCKET, KEY, SECRET = "bucket", "dummy-key", "dummy-secret"


class Request(NamedTuple):
    method: str
    path: str
    size: int
    """Of its body."""


Rule = Callable[[Request], int | None]
"""May wait. It returns a status to answer with, or None to let the server answer."""


class Tap(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, upstream: int) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = upstream
        self.seen: list[Request] = []
        self.before: Rule = lambda _: None
        self.after: Rule = lambda _: None
        """For a request that the server has carried out."""
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Tap

    def handle(self) -> None:
        with suppress(ConnectionError):  # The client was killed.
            super().handle()

    def _relay(self) -> None:
        size = int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            raise ConnectionResetError
        request = Request(self.command, self.path, size)
        self.server.seen.append(request)
        port = self.server.upstream
        if (status := self.server.before(request)) is None:
            with closing(http.client.HTTPConnection("127.0.0.1", port)) as upstream:
                upstream.request(self.command, self.path, body, dict(self.headers))
                answer = upstream.getresponse()
                content = answer.read()
            if (status := self.server.after(request)) is None:
                self._answer(answer.status, answer.getheaders(), content)
                return
        self._answer(status, [], b"")

    do_GET = do_PUT = do_POST = do_DELETE = _relay

    def _answer(self, status: int, headers: list[tuple[str, str]], content: bytes) -> None:
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)


def _check_closed() -> None:
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    six = Path("/proc/self/net/ipv6_route")
    routes += six.read_text().splitlines() if six.exists() else []
    if any("lo" not in route.split() for route in routes):
        raise RuntimeError("SeaweedFS runs only in a network namespace with no route out")


def _sockets(ports: range) -> list[Path]:
    """SeaweedFS also listens in /tmp, by port number, and all network namespaces share that."""
    numbers = [number for port in ports for number in (port, port + 10_000)]
    return [path for number in numbers for path in Path("/tmp").glob(f"seaweedfs-*-{number}.sock")]


def _ports() -> range:
    while True:
        first = random.SystemRandom().randrange(10_000, 20_000, 4)
        if not _sockets(ports := range(first, first + 4)):
            return ports


@contextmanager
def serving(weed: str, directory: Path) -> Iterator[Tap]:
    """The server holds most writes back until it has been up for 15 s."""
    _check_closed()
    login = {"accessKey": KEY, "secretKey": SECRET}
    user = {"name": "test", "credentials": [login], "actions": ["Admin", "Read", "Write", "List"]}
    (directory / "users.json").write_text(json.dumps({"identities": [user]}))
    ports = master, volume, filer, s3 = _ports()
    flags = f"""
        -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
        -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.preStopSeconds=0
        -master.port={master} -volume.port={volume} -filer.port={filer}
        -s3 -s3.port={s3} -s3.port.iceberg=0 -s3.config=users.json
    """
    env = {"HOME": str(directory), "AWS_EC2_METADATA_DISABLED": "true"}
    log = directory / "weed.log"
    with (
        log.open("wb") as out,
        subprocess.Popen(
            [weed, "server", *flags.split()], cwd=directory, env=env, stdout=out, stderr=out
        ) as server,
        Tap(s3) as tap,
    ):
        threading.Thread(target=tap.serve_forever, args=(0.05,), daemon=True).start()
        try:
            _wait_for(server, s3, log)
            subprocess.run(
                [weed, "shell", f"-master=127.0.0.1:{master}", f"-filer=127.0.0.1:{filer}"],
                input=f"s3.bucket.create -name {BUCKET}\n".encode(),
                cwd=directory,
                env=env,
                capture_output=True,
                check=True,
                timeout=120,
            )
            yield tap
        finally:
            tap.shutdown()
            server.kill()
            for path in _sockets(ports):
                path.unlink(missing_ok=True)


def _wait_for(server: subprocess.Popen[bytes], port: int, log: Path) -> None:
    deadline = time.monotonic() + 120
    while True:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        if server.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"SeaweedFS did not start:\n{log.read_text()[-2000:]}")
        time.sleep(0.05)
