"""The cost of network rules. It is measured in a network namespace with nothing but loopback."""

import multiprocessing
import os
import socket
import ssl
import statistics
import subprocess
import sys
import tempfile
import threading
from dataclasses import asdict
from pathlib import Path

from bench import subprocesses, tools
from bench.report import Cell, Row
from bench.timing import NoFigureError

PLAIN, SECURE = 7000, 7443
BULK = 1 << 30
_ROUNDS, _TIMES = 5, 500
_CHUNK = bytes(1 << 20)

_CLIENT = f"""
import http.client, socket, statistics, sys, time

def median(work):
    seconds = []
    for _ in range({_TIMES}):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds)

def connection():
    def work():
        with socket.create_connection(("127.0.0.1", {PLAIN})) as line:
            line.send(b"1")
            assert line.recv(1) == b"1"
    return median(work)

def request():
    line = http.client.HTTPSConnection("localhost", {SECURE})
    def work():
        line.request("GET", "/small")
        assert line.getresponse().read() == b"1"
    return median(work)

def drain(read_into):
    began, room, left = time.perf_counter(), bytearray(1 << 20), {BULK}
    while left and (size := read_into(room)):
        left -= size
    assert not left
    return time.perf_counter() - began

def bulk():
    line = socket.create_connection(("127.0.0.1", {PLAIN}))
    line.send(b"b")
    return drain(line.recv_into)

def download():
    line = http.client.HTTPSConnection("localhost", {SECURE})
    line.request("GET", "/bulk")
    return drain(line.getresponse().readinto)

print(globals()[sys.argv[1]]())
"""
_RULES = ("--allow-host", f"localhost:{PLAIN}", "--allow-http", f"GET localhost:{SECURE}/*")


def _send_bulk(peer: socket.socket) -> None:
    for _ in range(BULK // len(_CHUNK)):
        peer.sendall(_CHUNK)


def _serve_plain(door: socket.socket) -> None:
    while True:
        with door.accept()[0] as peer:
            if peer.recv(1) == b"b":
                _send_bulk(peer)
            else:
                peer.send(b"1")


def _serve_secure(door: socket.socket, key: Path) -> None:
    def talk(plain: socket.socket) -> None:
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with context.wrap_socket(plain, server_side=True) as peer:
            while request := peer.recv(1 << 16):
                head = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n"
                if request.startswith(b"GET /bulk"):
                    peer.sendall(head % BULK)
                    _send_bulk(peer)
                else:
                    peer.sendall(head % 1 + b"1")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(key.with_suffix(".crt"), key)
    while True:
        threading.Thread(target=talk, args=[door.accept()[0]], daemon=True).start()


def _client(job: str, *before: str) -> float:
    argv = [*before, sys.executable, "-S", "-c", _CLIENT, job]
    done = subprocess.run(argv, capture_output=True, timeout=300)
    return float(tools.output_of(done.returncode, done.stdout, done.stderr))


def _peak(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def _cells(engine: str) -> list[Cell]:
    chimera = [sys.executable, "-m", "chimera"]
    argv = [*chimera, "serve", "--rm", "--engine", engine, *_RULES]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            inside = (*chimera, "exec", server.stdout.readline().strip())

            def both(job: str, rounds: int = _ROUNDS) -> list[float]:
                pairs = [(_client(job), _client(job, *inside)) for _ in range(rounds)]
                return [statistics.median(each) for each in zip(*pairs, strict=True)]

            def added(job: str, target: float) -> Cell:
                direct, relayed = both(job)
                extra = (relayed - direct) * 1000
                return Cell(f"+{extra:.2f} ms, to {direct * 1000:.2f}", extra, target)

            def slower(job: str, rounds: int, target: float | None) -> Cell:
                direct, relayed = both(job, rounds)
                spelled = f"{relayed / direct:.2f}x, {BULK / relayed / 1e9:.2f} GB/s"
                return Cell(spelled, relayed / direct, target)

            cells = [added("connection", 1), added("request", 2)]
            before = _peak(server.pid)
            cells += [slower("bulk", _ROUNDS, 2), slower("download", 1, None)]
            growth = _peak(server.pid) - before
            return [*cells, Cell(f"{growth:+.1f} MB, to {before:.0f}", growth, 10)]
        finally:
            server.terminate()


def _measure() -> dict[str, list[dict[str, object]]]:
    with tempfile.TemporaryDirectory() as directory:
        key = Path(directory, "server.key")
        making = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
        naming = "-subj /CN=localhost -addext subjectAltName=DNS:localhost"
        files = ["-keyout", str(key), "-out", str(key.with_suffix(".crt"))]
        subprocess.run([*making.split(), *naming.split(), *files], check=True, capture_output=True)
        os.environ["SSL_CERT_FILE"] = files[-1]
        os.chdir(directory)
        forking = multiprocessing.get_context("fork")
        for serve, port, more in ((_serve_plain, PLAIN, ()), (_serve_secure, SECURE, (key,))):
            door = socket.create_server(("127.0.0.1", port))
            forking.Process(target=serve, args=(door, *more), daemon=True).start()
        return {each: list(map(asdict, _cells(each))) for each in tools.ENGINES}


def rows() -> list[Row]:
    labels = (
        "a relayed connection, with one round trip",
        "an inspected request, on an open connection",
        "1 GiB relayed, to direct loopback",
        "1 GiB inspected, to direct HTTPS",
        "the supervisor's peak memory, over those downloads",
    )
    try:
        found = subprocesses.in_closed_network(_measure)
    except RuntimeError as error:
        missing = Cell.missing(NoFigureError(str(error)))
        return [Row("network rules", dict.fromkeys(tools.ENGINES, missing))]
    return [
        Row(label, {engine: Cell(**cells[index]) for engine, cells in found.items()})
        for index, label in enumerate(labels)
    ]
