"""HTTP/2 on either side. The server is Node's, and the clients are curl and bare h2."""

import collections
import contextlib
import hashlib
import json
import logging
import os
import socket
import threading

import h2.config
import h2.connection
import pytest
from h2 import events
from h2.settings import SettingCodes

from chimera.network.http import limits
from support.inspector import HOST, PLACEHOLDER, REAL
from support.scratch import eventually

pytestmark = pytest.mark.isolated


class Client:
    def __init__(self, rig):
        rig.context.set_alpn_protocols(["h2"])
        self.peer, self.events = rig.connect(), collections.defaultdict(collections.deque)
        config = h2.config.H2Configuration(header_encoding="utf-8", validate_outbound_headers=False)
        self.h2 = h2.connection.H2Connection(config)
        self.h2.initiate_connection()

    def start(self, path, method="GET", *, authority=HOST, end=True, **headers):
        number = self.h2.get_next_available_stream_id()
        head = {":method": method, ":scheme": "https", ":authority": authority, ":path": path}
        rest = [(name.replace("_", "-"), value) for name, value in headers.items()]
        self.h2.send_headers(number, [*head.items(), *rest], end_stream=end)
        return number

    def next(self, number, kind):
        while True:
            while self.events[number]:
                if isinstance(event := self.events[number].popleft(), kind):
                    return event
            self.peer.sendall(self.h2.data_to_send())
            data = self.peer.recv(1 << 16)
            assert data
            for event in self.h2.receive_data(data):
                self.events[getattr(event, "stream_id", 0)].append(event)

    def status(self, number):
        return int(dict(self.next(number, events.ResponseReceived).headers)[":status"])

    def text(self, number):
        return self.next(number, events.DataReceived).data.decode()


@pytest.mark.parametrize("flag", ["--http2", "--http1.1"])
def test_curl_sends_and_fetches_much(inspect, node, tmp_path, flag):
    rig, body = inspect(node, allow=[HOST]), os.urandom(10 << 20)
    (tmp_path / "body").write_bytes(body)
    seen = json.loads(rig.curl("/", flag, "--data-binary", f"@{tmp_path}/body"))
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    assert seen["version"].startswith(flag.removeprefix("--http"))
    assert rig.curl("/big", flag) == "x" * (8 << 20)


def test_a_guest_in_http2_and_a_server_in_http1(inspect, server):
    rig = inspect(server, allow=[f"{HOST}/ok"])
    assert rig.curl("/ok", "--http2", "-id", "hi").startswith("HTTP/2 200")
    assert rig.curl("/no", "--http2", "-id", "hi").startswith("HTTP/2 403")
    together = threading.Barrier(5, timeout=60)
    server.default = lambda handler: (together.wait(), handler.stream([b"x"], trailers=b"A: b\r\n"))
    client = Client(rig)
    for number in [client.start("/ok") for _ in range(5)]:
        assert client.next(number, events.TrailersReceived).headers == [("a", "b")]


def test_streams_are_decided_one_by_one_and_share_a_connection(inspect, node):
    client = Client(inspect(node, deny=[f"{HOST}/no"]))
    good = [client.start("/") for _ in range(20)]
    bad = [client.start("/no"), client.start("/", authority="other.example.test")]
    bad += [
        client.start("/a b"),
        client.start("/", "GET /no"),
        client.start("/", content_length="9"),
    ]
    assert list(map(client.status, bad)) == [403, 403, 400, 400, 400]
    assert len({json.loads(client.text(each))["session"] for each in good}) == 1


def test_a_call_like_grpcs_flows_both_ways_and_ends_in_trailers(inspect, node):
    client = Client(inspect(node, secrets=[f"KEY@{HOST}"]))
    number = client.start("/duplex", "POST", end=False, te="trailers", x_say=PLACEHOLDER)
    for word in ("one", "ends like the secret: sk", "two"):
        client.h2.send_data(number, word.encode())
        heard = ""
        while len(heard) < len(word):
            heard += client.text(number)
        assert heard == word
    client.h2.end_stream(number)
    trailers = dict(client.next(number, events.TrailersReceived).headers)
    assert trailers == {"grpc-status": "0", "grpc-message": PLACEHOLDER}
    only = client.next(client.start("/trailers-only"), events.ResponseReceived)
    assert only.stream_ended and ("grpc-status", "5") in only.headers


def test_a_grpc_client_is_told_why_in_its_own_way(inspect, node):
    client = Client(inspect(node, allow=[f"{HOST}/S/Get"]))
    number = client.start("/S/Put", "POST", te="trailers", content_type="application/grpc")
    head = dict(client.next(number, events.ResponseReceived).headers)
    assert (head[":status"], head["grpc-status"]) == ("403", "7")
    assert head["grpc-message"].endswith(f"--allow-http 'POST {HOST}/S/Put'")


def test_prior_knowledge(inspect, node):
    rig = inspect(node.bare, f"http://{HOST}", deny=[f"{HOST}/no"])
    assert json.loads(rig.curl("/", "--http2-prior-knowledge"))["version"] == "2.0"
    assert "blocked" in rig.curl("/no", "--http2-prior-knowledge")


def test_a_server_that_goes_away_or_resets_costs_no_other_stream(inspect, node):
    client = Client(inspect(node, allow=[HOST]))
    assert client.text(client.start("/goaway")) == "after goaway"
    assert client.status(client.start("/reset")) == 502
    assert client.status(client.start("/")) == 200


def test_a_reset_reaches_the_server(inspect, node):
    client = Client(inspect(node, allow=[HOST]))
    before = client.text(client.start("/cancelled"))
    number = client.start("/hang")
    assert client.text(number) == "hanging"
    client.h2.reset_stream(number)
    for _ in range(300):
        client.h2.reset_stream(client.start("/"))
    after = client.next(client.start("/"), events.ResponseReceived | events.StreamReset)
    assert isinstance(after, events.ResponseReceived)
    eventually(lambda: client.text(client.start("/cancelled")) != before)


def test_a_stream_that_is_not_read_holds_up_no_other(inspect, node):
    client = Client(inspect(node, allow=[HOST]))
    client.h2.increment_flow_control_window(1 << 20)
    assert client.status(client.start("/big")) == client.status(client.start("/big")) == 200
    assert json.loads(client.text(client.start("/")))


@pytest.mark.parametrize("limit", ["streams", "head"])
def test_a_guest_past_a_limit_is_sent_away(inspect, server, limit):
    client = Client(inspect(server, allow=["other.example.test"], deny=[HOST]))
    if limit == "streams":
        for _ in range(limits.STREAMS + 1):
            client.start("/", end=False)
    else:
        client.start("/", **{f"x{n}": "a" * 1000 for n in range(70)})
    assert client.next(0, events.ConnectionTerminated).error_code


def test_extra_connections_to_servers_are_limited(inspect, server, monkeypatch):
    monkeypatch.setattr(limits, "EXTRA_CONNECTIONS", 1)
    server.default = lambda handler: (
        handler.start(200, {"Content-Length": 1}),
        handler.rfile.read(1),
    )
    rig = inspect(server, allow=[HOST])
    for _ in range(2):
        client = Client(rig)
        assert [client.status(client.start("/")) for _ in range(3)] == [200, 200, 503]
        client.peer.close()
        eventually(lambda: not rig.serving)


def test_no_header_reaches_the_programs_own_log(inspect, node, caplog):
    caplog.set_level(logging.DEBUG)
    rig = inspect(node, secrets=[f"KEY@{HOST}"])
    assert PLACEHOLDER in rig.curl("/", "--http2", "-H", f"X-Key: {PLACEHOLDER}")
    assert rig.events[0]["secrets"] == ["KEY"]
    assert REAL not in caplog.text and "hpack" not in caplog.text


class Scripted:
    """A server that sends `head` unchecked, and ends each answer with an empty DATA frame."""

    def __init__(self, cleanup, head):
        self._head, listener = head, cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.port = listener.getsockname()[1]
        threading.Thread(target=self._serve, args=[listener], daemon=True).start()

    def _serve(self, listener):
        unchecked = {"validate_outbound_headers": False, "normalize_outbound_headers": False}
        line = h2.connection.H2Connection(h2.config.H2Configuration(False, **unchecked))
        line.initiate_connection()
        with listener.accept()[0] as peer, contextlib.suppress(OSError):
            while data := peer.recv(1 << 16):
                for event in line.receive_data(data):
                    if isinstance(event, events.RequestReceived):
                        line.send_headers(event.stream_id, self._head)
                        line.end_stream(event.stream_id)
                peer.sendall(line.data_to_send())


@pytest.mark.parametrize(
    ("head", "status", "line"),
    [
        ({":status": "200", "x-note": " padded\t"}, 200, "x-note: padded"),
        ({":status": "304", "content-length": "9", "etag": "1"}, 304, "etag: 1"),
        ({":status": "0100"}, 502, "x-chimera: failed"),
    ],
)
def test_heads_on_which_h2_differs_from_clients(inspect, cleanup, head, status, line):
    rig = inspect(Scripted(cleanup, list(head.items())), f"http://{HOST}", allow=[HOST])
    first, *rest = rig.curl("/", "--http2-prior-knowledge", "-i").splitlines()
    assert first.split() == ["HTTP/2", str(status)] and line in rest


def test_a_guest_cannot_make_the_table_of_sent_headers_grow(inspect, server):
    client = Client(inspect(server, allow=[f"{HOST}/ok"]))
    client.h2.update_settings({SettingCodes.HEADER_TABLE_SIZE: 1 << 30})
    assert client.status(client.start("/no")) == 403
    assert client.h2.decoder.header_table_size == 4096
