"""HTTP/1.1 passes as it comes, and a server's failure is plain to see."""

import hashlib
import http.client
import json
import os
import socket
import threading

import pytest

from chimera.network.http import limits
from support import web
from support.inspector import HOST
from support.scratch import eventually

pytestmark = pytest.mark.isolated
KINDS = pytest.mark.parametrize(
    "options", [{"allow": [HOST]}, {"secrets": [f"KEY@{HOST}"]}], ids=str
)


@KINDS
def test_each_event_arrives_before_the_next_is_sent(inspect, server, options):
    seen = threading.Semaphore(0)

    def events():
        for n in range(3):
            assert seen.acquire(timeout=60)
            yield b"data: %d\n\n" % n

    server.default = lambda handler: handler.stream(events())
    response = inspect(server, **options).start()
    for n in range(3):
        seen.release()
        assert response.read(9) == b"data: %d\n\n" % n
    assert response.read() == b""


@KINDS
def test_a_slow_reader_holds_the_server_back(inspect, server, options):
    stalled = threading.Event()

    def flood(handler):
        handler.start(200, {"Content-Length": 256 << 20})
        handler.connection.settimeout(0.3)
        try:
            for _ in range(256):
                handler.wfile.write(bytes(1 << 20))
        except TimeoutError:
            stalled.set()
            raise

    server.default = flood
    assert inspect(server, **options).start().status == 200
    assert stalled.wait(30)


def test_bodies_arrive_whole_on_one_connection(inspect, server):
    rig, body = inspect(server, allow=[HOST]), os.urandom(3 << 20)
    rig.dials_first = True
    client = rig.client()
    for sent in (body, iter([body[:7], body[7:]])):
        seen = json.loads(rig.ask("/", "POST", sent, client=client).text)
        assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    server.routes["/empty"] = lambda handler: handler.start(204)
    assert rig.ask("/empty", client=client).status == 204
    assert int(rig.ask("/", "HEAD", client=client).headers["Content-Length"]) > 0
    assert server.connections == 1


def test_a_body_is_asked_for_only_if_the_request_is_allowed(inspect, server):
    rig = inspect(server, allow=[f"PUT {HOST}/yes"])
    head = f"HTTP/1.1\r\nHost: {HOST}\r\nExpect: 100-continue\r\nContent-Length: 2\r\n\r\n"
    assert rig.raw(f"PUT /no {head}").startswith("HTTP/1.1 403")
    peer = rig.connect()
    peer.sendall(f"PUT /yes {head}".encode())
    assert peer.recv(999).startswith(b"HTTP/1.1 100 ")
    peer.sendall(b"hi")
    assert peer.recv(999).startswith(b"HTTP/1.1 200 ")


def test_an_early_answer_reaches_a_client_that_is_still_sending(inspect, server):
    rig = inspect(server, allow=[f"{HOST}/full"])
    done = threading.Event()
    server.default = lambda handler: (handler.reply("no room", 413), done.wait(60))
    assert rig.ask("/other", "PUT", bytes(16 << 20)).status == 403
    assert rig.ask("/full", "PUT", bytes(16 << 20)).text == "no room"
    done.set()


def test_a_server_that_hung_up_while_idle_is_dialled_again(inspect, server):
    rig = inspect(server, allow=[HOST])
    client = rig.client()
    assert rig.ask(client=client).status == 200
    server.hang_up()
    assert rig.ask("/", "POST", "x", client=client).status == 200
    server.routes["/once"] = lambda handler: (server.routes.clear(), handler.reset())
    assert rig.ask("/once", client=client).status == 200
    server.routes["/once"] = web.Handler.reset
    assert rig.ask("/once", "POST", client=client).status == 502
    assert [each.method for each in server.requests] == ["GET", "POST", "GET", "GET", "POST"]


def test_a_body_that_ends_with_its_connection(inspect, server):
    server.default = lambda handler: (
        handler.start(200, {"Connection": "close"}),
        handler.wfile.write(b"all"),
    )
    assert inspect(server, allow=[HOST]).ask().text == "all"


def test_a_client_that_shuts_its_sending_side_is_answered(inspect, plain):
    peer = inspect(plain, f"http://{HOST}").connect()
    peer.sendall(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
    peer.shutdown(socket.SHUT_WR)
    assert peer.recv(999).startswith(b"HTTP/1.1 200 ")


def test_the_server_learns_that_the_guest_has_gone(inspect, server):
    gone = threading.Event()
    server.default = lambda handler: (handler.rfile.read(1), gone.set())
    rig = inspect(server, allow=[HOST])
    with rig.connect() as peer:
        peer.sendall(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        eventually(lambda: server.requests)
    assert gone.wait(60)
    eventually(lambda: not rig.serving)
    assert rig.events[0]["status"] is None


@pytest.mark.parametrize(
    ("route", "status", "words"),
    [
        (web.Handler.reset, 502, "closed the connection"),
        (lambda handler: handler.wfile.write(b"220 mail\r\n\r\n"), 502, "not valid HTTP/1.1"),
        (lambda handler: handler.reply(headers={"X": "a" * 300000}), 502, "over 256 KiB"),
        (lambda handler: handler.start(101, {"Upgrade": "websocket"}), 502, "not valid"),
        (lambda handler: handler.rfile.read(1), 504, "no answer in 0.2 s"),
    ],
)
def test_a_failing_server(inspect, server, monkeypatch, route, status, words):
    if status == 504:
        monkeypatch.setattr(limits, "ANSWER_SECONDS", 0.2)
    server.default, rig = route, inspect(server, allow=[HOST])
    response = rig.ask()
    assert response.status == rig.events[0]["status"] == status
    assert words in response.text and words in rig.events[0]["error"]


def test_a_body_that_is_cut_short_does_not_look_whole(inspect, server):
    def cut(handler):
        handler.start(200, {"Transfer-Encoding": "chunked", "Connection": "close"})
        handler.wfile.write(b"2\r\nhi\r\n")

    server.default = cut
    with pytest.raises((http.client.IncompleteRead, OSError)):
        inspect(server, allow=[HOST]).ask()


@pytest.mark.parametrize("fault", ["mismatch", "expired", "local issuer"])
def test_a_bad_certificate_gets_no_request(inspect, server, ca, tmp_path, fault):
    issuer = web.Authority(tmp_path, "Stranger") if fault == "local issuer" else ca
    name = "other.example.test" if fault == "mismatch" else HOST
    server.tls = issuer.context(name, days=-1 if fault == "expired" else 1)
    response = inspect(server, secrets=[f"KEY@{HOST}"]).ask()
    assert response.status == 502 and fault in response.text and "SSL_CERT_FILE" in response.text
    assert not server.requests


def test_a_server_that_is_silent_or_absent(inspect, plain, monkeypatch):
    monkeypatch.setattr(limits, "HANDSHAKE_SECONDS", 0.2)
    rig = inspect(plain, allow=[HOST])
    with socket.create_server(("127.0.0.1", 0)) as silent:
        rig.server_port = silent.getsockname()[1]
        assert rig.ask().status == 504
    assert "Connection refused" in rig.ask().text


def test_requests_past_the_limit_are_refused_at_once(inspect, server, monkeypatch):
    monkeypatch.setattr(limits, "REQUESTS", 2)
    server.default = lambda handler: (
        handler.start(200, {"Content-Length": 1}),
        handler.rfile.read(1),
    )
    rig = inspect(server, allow=[HOST])
    assert [rig.start().status for _ in range(3)] == [200, 200, 503]
