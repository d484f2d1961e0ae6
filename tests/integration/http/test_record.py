"""The HAR file."""

import base64
import gzip
import json
import os

import pytest

from chimera.errors import SetupError, UsageError
from chimera.network.http import limits
from support.inspector import HOST, PLACEHOLDER, REAL
from support.scratch import eventually

pytestmark = pytest.mark.isolated


@pytest.fixture
def path(tmp_path):
    return tmp_path / "traffic.har"


def entries(path):
    return json.loads(path.read_bytes())["log"]["entries"]


def test_it_holds_the_traffic_and_no_credential(inspect, server, path):
    rig = inspect(server, secrets=[f"KEY@{HOST}"], deny=[f"{HOST}/no"], record=bytes(path))
    assert entries(path) == [] and path.stat().st_mode & 0o777 == 0o600
    server.default = lambda handler: handler.reply(f"é {REAL}", headers={"Set-Cookie": "own=1"})
    headers = {"Authorization": "Bearer own=2", "X-Api-Key": "own=3", "X-A": PLACEHOLDER}
    rig.ask(f"/a?k={REAL}&b=c", headers=headers)
    rig.ask("/no")
    rig.close()
    first, second = entries(path)
    assert first["request"]["url"] == f"https://{HOST}/a?k=[secret KEY]&b=c"
    assert {"name": "b", "value": "c"} in first["request"]["queryString"]
    assert {"name": "X-A", "value": "[secret KEY]"} in first["request"]["headers"]
    assert first["response"]["content"]["text"] == "é [secret KEY]"
    assert second["response"]["status"] == 403 and second["_denied"]
    assert REAL not in path.read_text() and "own=" not in path.read_text()


def test_bodies_are_decoded_and_bounded(inspect, server, path):
    def answer(handler):
        list(handler.pieces())
        handler.reply(gzip.compress(b"a" * (9 << 20)), headers={"Content-Encoding": "gzip"})

    server.default, rig = answer, inspect(server, allow=[HOST], record=bytes(path))
    response = rig.ask("/", "PUT", b"\xff" * 999999, {"Accept-Encoding": "br, gzip;q=0.5"})
    assert response.headers["Content-Encoding"] == "gzip"
    assert server.requests[0].headers["accept-encoding"] == "gzip;q=0.5"
    rig.close()
    (entry,) = entries(path)
    assert entry["request"]["bodySize"] == 999999
    assert base64.b64decode(entry["request"]["postData"]["text"]) == b"\xff" * limits.RECORDED_BODY
    assert entry["response"]["content"]["text"] == "a" * limits.RECORDED_BODY
    assert "only the start" in entry["response"]["content"]["comment"]


def test_a_stream_that_is_open_at_the_end_is_kept(inspect, server, path):
    def endless(handler):
        handler.start(200, {"Content-Length": 99})
        handler.wfile.write(b"so far")

    server.default, rig = endless, inspect(server, allow=[HOST], record=bytes(path))
    assert rig.start().read(6) == b"so far"
    rig.close()
    assert entries(path)[0]["response"]["content"]["text"] == "so far"


def test_a_full_file_stays_valid_and_says_so(inspect, server, path, monkeypatch):
    monkeypatch.setattr(limits, "RECORD", 3000)
    rig = inspect(server, allow=[HOST], record=bytes(path))
    assert {rig.ask().status for _ in range(6)} == {200}
    eventually(lambda: "left out" in path.read_text())
    rig.close()
    log = json.loads(path.read_text())["log"]
    assert log["entries"] and log["comment"].startswith(f"{6 - len(log['entries'])} more")


@pytest.mark.parametrize("kind", ["symlink", "dangling", "fifo", "folder", "file"])
def test_it_replaces_nothing_but_a_record(inspect, plain, path, kind):
    (other := path.with_name("other")).write_text("precious")
    {
        "symlink": lambda: path.symlink_to(other),
        "dangling": lambda: path.symlink_to("new"),
        "fifo": lambda: os.mkfifo(path),
        "folder": path.mkdir,
        "file": lambda: path.hardlink_to(other),
    }[kind]()
    with pytest.raises(UsageError, match="not a HAR file"):
        inspect(plain, "http://a.test", record=bytes(path))
    assert other.read_text() == "precious" and len(os.listdir(path.parent)) == 2


def test_no_link_is_written_through(inspect, plain, path):
    (other := path.with_name("other")).write_text('{"log": "old"}')
    path.hardlink_to(other)
    rig = inspect(plain, "http://a.test", record=bytes(path))
    moved = path.rename(path.with_name("moved"))
    path.symlink_to(other)
    rig.ask()
    rig.close()
    assert other.read_text() == '{"log": "old"}' and len(entries(moved)) == 1
    with pytest.raises(SetupError, match="another path"):
        inspect(plain, "http://a.test", record=bytes(path.with_name("missing") / "x.har"))
