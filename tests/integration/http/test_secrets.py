"""The server gets the real value, and the guest never does."""

import base64
import gzip
import hashlib
import html
import json
import random
import re
import time
import zlib
from urllib.parse import quote, quote_plus

import pytest
import wsproto
from wsproto import events

from chimera.errors import UsageError
from chimera.network.http import limits
from chimera.network.http.secrets import Scrubber, Substitutions
from support.inspector import HOST, PLACEHOLDER, REAL

pytestmark = pytest.mark.isolated
RULE = f"KEY@{HOST}"
BEARER = {"Authorization": f"Bearer {PLACEHOLDER}"}


def test_only_headers_get_the_real_value(inspect, server):
    rig = inspect(server, secrets=[RULE, ("OTHER@other.example.test", "o" * 20, "r" * 20)])
    response = rig.ask(f"/{PLACEHOLDER}", "POST", PLACEHOLDER, {**BEARER, "X-Other": "o" * 20})
    seen, echoed = server.requests[0], json.loads(response.text)
    assert seen.headers["authorization"] == f"Bearer {REAL}"
    assert (seen.path, seen.headers["x-other"]) == (f"/{PLACEHOLDER}", "o" * 20)
    assert echoed["sha256"] == hashlib.sha256(PLACEHOLDER.encode()).hexdigest()
    assert echoed["headers"]["authorization"] == BEARER["Authorization"]
    assert response.headers["Content-Length"]
    assert rig.events[0]["secrets"] == ["KEY"] and rig.events[0]["url"].endswith("/[secret KEY]")


@pytest.mark.parametrize("real", [REAL, "tiny/+pw"])
@pytest.mark.parametrize("form", ["u:{}", "us:{}", "use:{}", "{}:"])
def test_basic_auth(inspect, server, real, form):
    def basic(value):
        return "Basic " + base64.b64encode(form.format(value).encode()).decode()

    rig = inspect(server, secrets=[(RULE, PLACEHOLDER, real)])
    echoed = json.loads(rig.ask(headers={"Authorization": basic(PLACEHOLDER)}).text)
    assert server.requests[0].headers["authorization"] == basic(real)
    assert echoed["headers"]["authorization"] == basic(PLACEHOLDER)
    server.default = lambda handler: handler.reply(basic(real))
    assert basic(real)[11:-3] not in rig.ask().text  # The server has kept it for a later request.


@pytest.mark.parametrize(
    ("url", "rule", "is_proxied", "sent"),
    [
        (f"http://{HOST}", RULE, False, PLACEHOLDER),
        (f"http://{HOST}:81", f"{RULE}:81", False, PLACEHOLDER),
        ("http://127.0.0.1:81", "KEY@localhost:81", False, REAL),
        ("http://127.0.0.1:81", "KEY@localhost:81", True, PLACEHOLDER),
        ("http://127.0.0.1:82", "KEY@localhost:81", False, PLACEHOLDER),
    ],
)
def test_without_tls_only_a_named_loopback_port_gets_it(
    inspect, plain, url, rule, is_proxied, sent
):
    rig = inspect(plain, url, secrets=[rule])
    rig.proxy_headers = {} if is_proxied else None
    rig.ask(headers=BEARER)
    assert plain.requests[0].headers["authorization"] == f"Bearer {sent}"


def test_echoes_in_every_part_of_a_response(inspect, server):
    def echo(handler):
        handler.wfile.write(f"HTTP/1.1 103 {REAL}\r\nLink: {REAL}\r\n\r\n".encode())
        pieces = [bytes([byte]) for byte in f"<{REAL}>{REAL[:9]}".encode()]
        handler.stream(pieces, {"X-Echo": REAL, REAL: "1"}, f"X-Late: {REAL}\r\n".encode())

    server.default = echo
    answer = inspect(server, secrets=[RULE]).curl("/", "-i", "--http1.1")
    assert REAL not in answer and answer.count(PLACEHOLDER) == 6
    assert f"<{PLACEHOLDER}>{REAL[:9]}X-Late" in answer


def test_a_pause_lets_out_no_more_than_three_bytes(inspect, server, monkeypatch):
    monkeypatch.setattr(limits, "RELEASE_SECONDS", 0.001)
    pieces = (time.sleep(0.01) or bytes([byte]) for byte in f"ssk {REAL}!".encode())
    server.default = lambda handler: handler.stream(pieces)
    found = inspect(server, secrets=[RULE]).ask().text
    assert found in [f"ssk {REAL[:n]}{PLACEHOLDER[n:]}!" for n in range(4)]


def test_the_hint_of_a_denial_names_no_secret(inspect, server):
    rig = inspect(server, secrets=[RULE], allow=[f"{HOST}/a"])
    assert rig.ask(f"/b/{REAL}/c").text.endswith(f"'GET {HOST}/b/*/c'\n")
    assert REAL not in str(rig.denials)


def test_escaped_echoes(inspect, server):
    real = 'dummy/+= "é<&\\0123456789'
    in_json = json.dumps(real)[1:-1]
    forms = [real, quote(real), quote(real, ""), quote_plus(real), html.escape(real), in_json]
    forms.append(in_json.replace("/", "\\/"))
    server.default = lambda handler: handler.reply("\n".join(forms))
    rig = inspect(server, secrets=[(RULE, PLACEHOLDER, real)])
    assert rig.ask().text.split("\n") == [PLACEHOLDER] * len(forms)


@pytest.mark.parametrize(
    ("coding", "pack"),
    [
        ("gzip", gzip.compress),
        ("gzip", lambda data: gzip.compress(data[:-9]) + gzip.compress(data[-9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
    ],
)
def test_compressed_echoes(inspect, server, coding, pack):
    body = pack(b"." * 1000000 + REAL.encode())
    server.default = lambda handler: handler.reply(body, headers={"Content-Encoding": coding})
    response = inspect(server, secrets=[RULE]).ask(headers={"Accept-Encoding": "br, gzip"})
    assert response.text == "." * 1000000 + PLACEHOLDER and not response.headers["Content-Encoding"]
    assert server.requests[0].headers["accept-encoding"] == "identity"


@pytest.mark.parametrize(
    "head", ["Content-Encoding: br", "Content-Encoding: gzip, gzip", "grpc-encoding: gzip", REAL]
)
def test_an_answer_that_cannot_be_searched_is_withheld(inspect, server, head):
    answer = f"HTTP/1.1 200 OK\r\n{head}\r\nContent-Length: {len(REAL)}\r\n\r\n{REAL}"
    server.default = lambda handler: handler.wfile.write(answer.encode())
    rig = inspect(server, secrets=[RULE])
    response = rig.ask(headers=BEARER)
    assert response.status == 502 and REAL not in response.text + str(rig.events)


def test_pieces_are_scrubbed_as_the_whole_is():
    chance = random.Random(1)
    for _ in range(2000):
        olds = {bytes(chance.choices(b"ab", k=chance.randint(1, 5))) for _ in range(2)}
        pairs = {old: b"<%d>" % n for n, old in enumerate(sorted(olds, key=len, reverse=True))}
        pieces = [bytes(chance.choices(b"aab.", k=chance.randint(0, 6))) for _ in range(6)]
        scrubber = Scrubber(Substitutions(pairs))
        found = b"".join(map(scrubber.feed, pieces)) + scrubber.feed(b".")
        swap = lambda match: pairs[match[0]]  # noqa: B023, E731
        assert found == re.sub(b"|".join(pairs), swap, b"".join(pieces) + b".")


@pytest.mark.parametrize("value", ["", "dummy\n", "dum\rmy", " dummy"])
def test_a_value_that_no_header_can_carry(inspect, plain, value):
    with pytest.raises(UsageError, match="no header can carry") as caught:
        inspect(plain, secrets=[(RULE, PLACEHOLDER, value)])
    assert "dum" not in str(caught.value)


def websocket_server(handler):
    """Greets with the X-Key header in fragments, a ping and bytes, and then echoes."""
    talk, key = wsproto.WSConnection(wsproto.ConnectionType.SERVER), handler.headers["X-Key"]
    talk.initiate_upgrade_connection(list(handler.headers.items()), handler.path)
    opening = [events.AcceptConnection(), events.TextMessage("é" + key[:9], message_finished=False)]
    opening += [events.Ping(key.encode()), events.TextMessage(key[9:])]
    handler.wfile.write(b"".join(map(talk.send, [*opening, events.BytesMessage(key.encode())])))
    while data := handler.rfile.read1():
        talk.receive_data(data)
        for event in talk.events():
            if isinstance(event, events.Message):
                handler.wfile.write(talk.send(event))
            elif isinstance(event, events.CloseConnection):
                handler.wfile.write(talk.send(events.CloseConnection(1000, key)))
    handler.close_connection = True


@pytest.mark.parametrize("options", [{"allow": [HOST]}, {"secrets": [RULE]}], ids=str)
def test_websockets(inspect, server, options):
    server.default, rig = websocket_server, inspect(server, **options)
    talk, peer, heard = wsproto.WSConnection(wsproto.ConnectionType.CLIENT), rig.connect(), []

    def say(event, last):
        peer.sendall(talk.send(event))
        heard.clear()
        while not (heard and last(heard[-1])):
            talk.receive_data(peer.recv(1 << 16) or None)
            heard.extend(talk.events())
        return "".join(each.data for each in heard if isinstance(each, events.TextMessage))

    request = events.Request(HOST, "/", extra_headers=[(b"X-Key", PLACEHOLDER.encode())])
    assert say(request, lambda last: isinstance(last, events.BytesMessage)) == "é" + PLACEHOLDER
    assert events.Ping(PLACEHOLDER.encode()) in heard and heard[-1].data == PLACEHOLDER.encode()
    long = "é" * 20000 + REAL[:5]
    assert say(events.TextMessage(long), lambda last: last.message_finished) == long
    say(events.CloseConnection(1000), bool)
    assert heard == [events.CloseConnection(1000, PLACEHOLDER)]
    assert server.requests[0].headers["x-key"] == (REAL if "secrets" in options else PLACEHOLDER)
    assert rig.events[0]["status"] == 101
