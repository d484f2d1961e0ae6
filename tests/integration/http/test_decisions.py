"""What reaches the server, what the guest is told, and what is logged."""

import json
import shlex
import ssl

import pytest

from support.inspector import HOST

pytestmark = pytest.mark.isolated
CLOSE = "Connection: close\r\n\r\n"


def test_a_host_with_allow_rules_is_closed_and_the_403_says_how_to_open_it(inspect, server):
    rig = inspect(server, allow=[f"GET {HOST}/v1/*"])
    denied = rig.ask("/v2/it's%2fa*?q=1", "POST", "data")
    option = "--allow-http 'POST api.example.test/v2/it'\\''s%2Fa%2A'"
    subject = f"POST https://{HOST}/v2/it's%2fa*"
    assert (denied.status, denied.headers["X-Chimera"]) == (403, "denied")
    assert subject in denied.text and denied.text.endswith(option + "\n")
    assert rig.denials == [("request", subject, "--allow-http", option, 42)]
    assert not rig.dials
    assert rig.ask("/v1/a?q=1").status == 200
    assert [event["status"] for event in rig.events] == [403, 200]
    assert rig.events[1] == {
        **{"kind": "request", "method": "GET", "url": f"https://{HOST}/v1/a?q=1", "status": 200},
        **{"rule": f"--allow-http 'GET {HOST}/v1/*'", "pid": 42},
    }
    opened = inspect(server, allow=shlex.split(option)[1:])
    assert opened.ask("/v2/it's%2fa*?q=1", "POST", "data").status == 200


def test_deny_wins_and_alone_leaves_the_rest_open(inspect, server):
    both = inspect(server, allow=[HOST], deny=[f"DELETE {HOST}/repos/*"])
    assert f"--deny-http 'DELETE {HOST}/repos/*'" in both.ask("/repos/a", "DELETE").text
    assert both.denials[0][3] is None
    alone = inspect(server, deny=[f"DELETE {HOST}/repos/*"], allow=["other.example.test"])
    client = alone.client()
    asked = [
        ("/repos/a", "DELETE"),
        ("/x", "DELETE"),
        ("/repos/a", "HEAD"),
        ("/x/../repos", "DELETE"),
    ]
    assert [alone.ask(*each, client=client).status for each in asked] == [403, 200, 200, 403]
    assert len(server.requests) == 2


def test_the_user_can_let_a_denied_request_go(inspect, server):
    rig = inspect(server, allow=[f"GET {HOST}"])
    rig.lets = True
    assert json.loads(rig.ask("/", "PUT", "kept").text)["body"] == "kept"
    assert rig.ask(headers={"Host": "other.example.test"}).status == 403


def test_the_server_sees_the_path_and_method_that_the_rules_saw(inspect, server):
    rig = inspect(server, allow=[f"GET,POST {HOST}/v1/*"])
    rig.ask("/admin/%2e%2e/v1/./a%2fb?x=/../y", headers={"X-Original-URL": "/admin"})
    assert server.requests[0].path == "/v1/a%2fb?x=/../y"
    assert "x-original-url" not in server.requests[0].headers
    assert rig.ask("/v1/a", "POST", headers={"X-HTTP-Method-Override": "DELETE"}).status == 403
    assert rig.ask("/v1/a?_method=delete", "POST").status == 403
    assert rig.ask("/v1/a?%5Fmethod=%44ELETE", "POST").status == 403
    assert rig.ask("/v1/%" + "25" * 500).status == 403
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (f"GET / HTTP/1.1\r\nHost: {HOST.upper()}.:443", 200),
        (f"GET https://{HOST}?q HTTP/1.1\r\nHost: {HOST}", 200),
        ("GET / HTTP/1.0", 200),
        (f"OPTIONS * HTTP/1.1\r\nHost: {HOST}", 200),
        (f"GET / HTTP/1.1\r\nHost: {HOST}\r\nUpgrade: h2c\r\nConnection: upgrade", 200),
        ("GET / HTTP/1.1\r\nHost: other.example.test", 403),
        (f"GET / HTTP/1.1\r\nHost: {HOST}:8443", 403),
        (f"GET / HTTP/1.1\r\nHost: {HOST}@other.example.test", 403),
        (f"GET https://other.example.test/ HTTP/1.1\r\nHost: {HOST}", 403),
        (f"CONNECT {HOST}:443 HTTP/1.1\r\nHost: {HOST}", 403),
        (f"GET / HTTP/1.1\r\nHost: {HOST}\r\nUpgrade: SPDY/3.1", 403),
        (f"GET / HTTP/1.1\r\nHost: {HOST}\r\nHost: other.example.test", 400),
        (f"GET /a#b HTTP/1.1\r\nHost: {HOST}", 400),
        (f"GET a HTTP/1.1\r\nHost: {HOST}", 400),
        (f"PUT / HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: 3\r\nTransfer-Encoding: chunked", 400),
        ("SSH-2.0-client", 400),
        pytest.param(f"GET / HTTP/1.1\r\nHost: {HOST}\r\nX: {'a' * 60000}", 200, id="long"),
        pytest.param(f"GET / HTTP/1.1\r\nHost: {HOST}\r\nX: {'a' * 66000}", 431, id="too long"),
        pytest.param(f"GET /{'a' * 2000000} HTTP/1.1", 431, id="far too long"),
    ],
)
def test_only_a_sound_request_for_the_connections_host_passes(inspect, server, head, status):
    rig = inspect(server, allow=[HOST])
    assert rig.raw(f"{head}\r\n{CLOSE}").startswith(f"HTTP/1.1 {status} ")
    assert len(server.requests) == server.connections == (status == 200)
    assert not any("upgrade" in each.headers for each in server.requests)
    assert [event["status"] for event in rig.events] == [status]


def test_a_body_cannot_pass_for_a_second_request(inspect, server):
    rig = inspect(server, allow=[f"POST {HOST}/ok"])
    inner = f"DELETE /x HTTP/1.1\r\nHost: {HOST}\r\n\r\n"
    assert json.loads(rig.ask("/ok", "POST", inner, {"Connection": "content-length"}).text)["body"]
    answers = rig.raw(f"POST /ok HTTP/1.1\r\nHost: {HOST}\r\n\r\n{inner[:-2]}{CLOSE}")
    assert answers.startswith("HTTP/1.1 200") and "HTTP/1.1 403" in answers
    assert [each.method for each in server.requests] == ["POST", "POST"]


def test_the_name_in_the_handshake_must_agree(inspect, server):
    rig = inspect(server, allow=[HOST])
    with pytest.raises(ssl.SSLCertVerificationError):
        rig.connect("other.example.test")
    rig.context.check_hostname = False
    answer = rig.raw(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n{CLOSE}", "other.example.test")
    assert "403 Forbidden" in answer and "it names other.example.test" in answer
    assert "handshake with the guest failed" in rig.events[0]["error"]
    assert not server.connections


def test_the_spellings_of_loopback_agree(inspect, server):
    rig = inspect(server, "https://127.0.0.1:8443", allow=["localhost:8443"])
    assert rig.ask().status == 200
    assert rig.connect("localhost") and rig.connect("::1")


def test_plain_http_needs_no_rule_and_goes_through_a_proxy(inspect, plain):
    rig = inspect(plain, f"http://{HOST}")
    assert rig.inspector.trust() == ({}, {})
    rig.proxy_headers = {b"Proxy-Authorization": b"Basic ZHVtbXk="}
    rig.ask("/a?b", headers={"Proxy-Authorization": "the guest's"})
    assert plain.requests[0].path == f"http://{HOST}/a?b"
    assert plain.requests[0].headers["proxy-authorization"] == "Basic ZHVtbXk="
    assert rig.ask(headers={"Host": "other.example.test"}).status == 403
    assert len(plain.requests) == 1
