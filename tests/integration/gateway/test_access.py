"""Who may call the gateway, with what, and where it listens."""

import os
import socket
import stat
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from support.gateway import TOKEN, Gateway
from support.isolated import PUBLIC
from support.scratch import python

pytestmark = pytest.mark.isolated


def port_of(gateway):
    return int(gateway.address.rpartition(":")[2])


def test_every_route_wants_the_token(gateway, box):
    described = gateway.call("GET", "/openapi.json")["paths"]
    routes = [(method, path) for path in described for method in described[path]]
    assert len(routes) == 18
    assert all(described[path][method]["security"] for method, path in routes)
    routes += [("get", "/openapi.json"), ("post", "/page/session"), ("get", "/page/{id}/changes")]
    routes += [("get", "/static/../api/sandboxes"), ("post", "/"), ("get", "/nothing")]
    for token in (None, TOKEN[:-1], TOKEN + "x"):
        with gateway.client(token) as stranger:
            for method, path in routes:
                assert stranger.request(method, path.format(id=box.id)).status_code == 401
    with gateway.client(None) as stranger:
        assert stranger.get(f"/api/sandboxes?token={TOKEN}").status_code == 401
        assert "frame-ancestors 'none'" in stranger.get("/").headers["content-security-policy"]
    assert gateway.running() == [box.id]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9"}, 200),
        ({"Host": "[::1]:9", "Origin": "http://[::1]:9"}, 200),
        ({"Host": "rebound.example.test"}, 403),
        ({"Host": "localhost.example.test", "Origin": "http://localhost.example.test"}, 403),
        ({"Origin": "http://127.0.0.1:9"}, 403),
        ({"Origin": "null"}, 403),
    ],
)
def test_host_and_origin(gateway, headers, status):
    for path in ("/api/sandboxes", "/"):
        gateway.call("GET", path, headers=headers, status=status)


def test_it_listens_on_both_loopbacks_and_nowhere_else(gateway):
    for address in ("127.0.0.1", "::1"):
        socket.create_connection((address, port_of(gateway))).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((PUBLIC[0], port_of(gateway)))


def test_a_guest_that_reaches_the_port_has_no_token(scratch):
    gateway = Gateway(scratch, "--net", "host")
    box = gateway.create()
    code = f"""
        import http.client, os
        gateway = http.client.HTTPConnection("127.0.0.1", {port_of(gateway)})
        bearer = "Bearer " + os.environ.get("CHIMERA_TOKEN", "")
        gateway.request("GET", "/api/sandboxes", headers={{"Authorization": bearer}})
        print(gateway.getresponse().status)"""
    assert box.run(python(code)) == "401\n"
    assert TOKEN.encode() not in Path(f"/proc/{gateway.process.pid}/environ").read_bytes()
    assert TOKEN not in gateway.log.read_text() + str(gateway.call("POST", "/page/session"))


def test_idle_strangers_cannot_crowd_clients_out(gateway, box):
    with box.stream("mkfifo go; echo up; read x < go") as lines, ExitStack() as stack:
        next(lines)
        address = ("127.0.0.1", port_of(gateway))
        strangers = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(300)]
        assert strangers[0].recv(1) == b""
        box.run("echo > go")
        assert next(lines)["status"] == 0


def test_bodies_are_bounded(gateway, box):
    with socket.create_connection(("127.0.0.1", port_of(gateway)), 60) as client:
        head = f"PUT {box.path}/files?path=a HTTP/1.1\r\nHost: localhost\r\n"
        client.sendall(f"{head}Authorization: Bearer {TOKEN}\r\n".encode())
        client.sendall(b"Content-Length: %d\r\n\r\n" % (65 << 20))
        assert client.recv(12) == b"HTTP/1.1 413"
    chunks = (b" " * (1 << 20) for _ in range(17))
    assert "16 MiB" in box.call("POST", "/exec", content=chunks, status=413)["error"]
    assert box.diff() == []


@pytest.mark.parametrize(
    ("body", "told"),
    [
        (b"", "missing"),
        (b"{", "not JSON"),
        (b"\xff\xff", "not JSON"),
        (b"[" * 100_000, "nested"),
        (b"[]", "wrong"),
        (b'{"cmd": "ls"}', "no field cmd"),
        (b'{"command": 1}', "command is wrong"),
        (b'{"command": []}', "empty"),
        (b'{"command": "a\\u0000"}', "NUL"),
        (b'{"command": "\\ud800"}', "string"),
        (b'{"command": "ls", "timeout": -1}', "positive"),
        (b'{"command": "ls", "timeout": NaN}', "timeout"),
        (b'{"command": "ls", "env": {"A=B": ""}}', "variable"),
        (b'{"command": "ls", "input": "!", "encoding": "base64", "stream": true}', "base64"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_request_is_explained(box, body, told):
    assert told in box.call("POST", "/exec", content=body, status=400)["error"]


def test_what_does_not_exist_is_named(gateway):
    assert "no workspace" in gateway.call("GET", "/api/sandboxes/%2e%2e/diff", status=404)["error"]
    assert "no workspace" in gateway.refusal(404, workspace="../\0\udcff")
    assert "/docs" in gateway.call("GET", "/api/nothing", status=404)["error"]
    gateway.call("PUT", "/api/sandboxes", status=405)


def test_replies_are_as_described(gateway, box):
    from jsonschema import validate

    api = gateway.call("GET", "/openapi.json")
    box.run("echo a > a")
    calls = [("get", "/api/sandboxes", None), ("get", "/api/workspaces", None)]
    calls += [
        (method, "/api/sandboxes/{id}" + route, body)
        for method, route, body in (
            *(("get", route, None) for route in ("", "/folders", "/diff")),
            ("post", "/exec", {"command": "true"}),
            *(("post", route, None) for route in ("/checkpoint", "/apply", "/undo")),
            ("post", "/rollback", {"checkpoint": "1"}),
        )
    ]
    strict = {
        name: {**schema, "additionalProperties": False}
        for name, schema in api["components"]["schemas"].items()
    }
    for method, path, body in calls:
        schema = api["paths"][path][method]["responses"]["200"]["content"]["application/json"]
        reply = gateway.call(method, path.format(id=box.id), body)
        assert reply
        validate(reply, {**schema["schema"], "components": {"schemas": strict}})


def test_a_unix_socket_and_a_printed_token(scratch):
    path = scratch.root / "socket"
    with socket.socket(socket.AF_UNIX) as abandoned:
        abandoned.bind(str(path))
    gateway = Gateway(scratch, "--unix", path, token=None, stderr=subprocess.PIPE)
    token = gateway.process.stderr.readline().split()[-1]
    gateway.call("GET", "/api/sandboxes", status=401)
    gateway.http.headers["Authorization"] = f"Bearer {token}"
    assert gateway.create().run("echo hello") == "hello\n"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert "in use" in scratch.chimera("gateway", "--unix", path, status=1).stderr
    assert gateway.stop() == 0
    assert not path.exists()


def test_the_journal_is_not_private(monkeypatch):
    from chimera.gateway import tokens

    one, other = socket.socketpair()
    with one, other:
        assert tokens.is_private(one.fileno())
        status = os.fstat(one.fileno())
        monkeypatch.setenv("JOURNAL_STREAM", f"{status.st_dev}:{status.st_ino}")
        assert not tokens.is_private(one.fileno())


@pytest.mark.parametrize(
    ("words", "env", "told"),
    [
        ("--port 70000", {}, "0 to 65535"),
        ("--port 1 --unix s", {}, "either"),
        ("--ro missing", {}, "give a path that exists"),
        ("--on-deny ask", {}, "nobody to ask"),
        ("", {"CHIMERA_TOKEN": ""}, "unset it"),
    ],
)
def test_bad_options(scratch, words, env, told):
    assert told in scratch.chimera("gateway", *words.split(), env=env, status=2).stderr


def test_a_missing_extra_names_the_install_command(scratch):
    code = "import sys, chimera.cli; sys.modules['fastapi'] = None; chimera.cli.main()"
    assert "pip install" in scratch.call([sys.executable, "-c", code, "gateway"], status=1).stderr
