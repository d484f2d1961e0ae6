"""Sandboxes, commands, files and events through the API."""

import base64
import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import canaries
from support.gateway import TOKEN, Box, Gateway
from support.scratch import eventually, need

pytestmark = pytest.mark.isolated


def test_a_sandbox_is_made_listed_deleted_and_resumed(gateway):
    box = gateway.create(name="first")
    box.run("echo kept > file")
    (listed,) = gateway.call("GET", "/api/sandboxes")
    assert (listed["id"], listed["name"]) == (box.id, "first")
    assert Box(gateway, "first").call("GET")["cwd"] == str(gateway.scratch.project)
    assert "taken" in gateway.refusal(409, name="first")
    box.call("DELETE", status=204)
    assert gateway.running() == []
    assert "not running" in box.call("POST", "/exec", {"command": "true"}, status=404)["error"]
    assert box.diff() == ["A file"]
    assert gateway.create(workspace="first").run("cat file") == "kept\n"
    assert gateway.call("POST", "/api/sandboxes", {"workspace": box.id})["id"] == box.id
    gateway.call("DELETE", "/api/workspaces/first", status=204)
    assert (gateway.running(), gateway.scratch.workspaces()) == ([], [])
    assert os.listdir(gateway.scratch.project) == []


def test_rm_and_cwd(gateway):
    gateway.scratch.write({"inner/file": "here"})
    box = gateway.create(rm=True, cwd="inner")
    assert box.run("cat file") == box.run("cat inner/file", cwd="..") == "here"
    assert box.call("GET", "/files?path=file") == b"here"
    box.call("DELETE", status=204)
    assert gateway.scratch.workspaces() == []
    assert "not a directory" in gateway.refusal(400, cwd="inner/file")


def test_a_sandbox_that_is_stopped_elsewhere_is_forgotten(gateway, box):
    gateway.scratch.chimera("stop", box.id)
    box.call("GET", status=404)
    assert gateway.running() == []
    assert gateway.create(workspace=box.id).run("echo again") == "again\n"


@pytest.mark.parametrize(
    ("command", "options", "ending"),
    [
        ("exit 3", {}, (3, None, False)),
        ("exit 143", {}, (143, None, False)),
        ("kill -TERM $$", {}, (143, 15, False)),
        ("exit 124", {}, (124, None, False)),
        (["sleep", "100"], {"timeout": 0.05}, (124, 15, True)),
        (["/etc/passwd"], {}, (126, None, False)),
        (["no-such-program"], {}, (127, None, False)),
    ],
)
def test_the_status_is_exact(box, command, options, ending):
    with box.stream(command, **options) as lines:
        (last,) = lines
    assert box.exec(command, **options) == {"stdout": "", "stderr": "", "truncated": False, **last}
    assert (last["status"], last["signal"], last["timed_out"]) == ending
    assert bool(last["error"]) == (last["status"] in (126, 127))


def test_arguments_input_and_variables_arrive_as_they_are(box):
    assert box.run(["printf", "[%s]", "a;b c", "", "é"]) == "[a;b c][][é]"
    assert box.run(["sh", "-c", 'printf %s "$0" | od -An -tx1', "\udcff"]).split() == ["ff"]
    assert box.run('echo "$X$SOME_API_KEY"; cat', env={"X": "1"}, input="in") == "1\nin"
    data = base64.b64encode(os.urandom(300_000)).decode()
    assert box.run(["cat"], input=data, encoding="base64") == data
    with box.stream(["cat"], input=data, encoding="base64") as lines:
        pieces = [base64.b64decode(line["stdout"]) for line in lines if "stdout" in line]
    assert b"".join(pieces) == base64.b64decode(data)


def test_output_comes_while_the_command_runs(box):
    box.run("mkfifo go")
    with box.stream(r"printf 'one\303'; read x < go; printf '\251'; echo bad >&2; exit 7") as lines:
        assert next(lines) == {"stdout": "one"}
        box.run("echo > go")
        *rest, last = lines
    assert sorted(rest, key=str) == [{"stderr": "bad\n"}, {"stdout": "é"}]
    assert last["status"] == 7


def test_a_client_that_leaves_takes_its_command_along(gateway, box):
    with box.stream("echo up; exec yes 8471") as lines:
        next(lines)
    eventually(lambda: box.exec(["pgrep", "-f", "^yes 8471"])["status"] == 1)
    curl = [need("curl"), "-H", f"Authorization: Bearer {TOKEN}", "-d", '{"command": "sleep 8471"}']
    client = gateway.scratch.spawn([*curl, f"{gateway.address}{box.path}/exec"])
    eventually(lambda: box.exec(["pgrep", "-f", "^sleep 8471"])["status"] == 0)
    client.kill()
    eventually(lambda: box.exec(["pgrep", "-f", "^sleep 8471"])["status"] == 1)


def test_a_client_that_does_not_read_holds_its_command_back(box):
    with box.stream("head -c 200M /dev/zero | tr '\\0' x; touch finished", timeout=0.5):
        eventually(lambda: b'"timeout":true' in box.call("GET", "/events?kind=exit"))
    assert box.diff() == []


def test_collected_output_is_bounded(box):
    done = box.exec("head -c 17M /dev/zero | tr '\\0' x; echo end >&2")
    assert (len(done["stdout"]), done["truncated"], done["stderr"]) == (16 << 20, True, "end\n")


def test_a_background_process_outlives_its_command_and_may_write(box):
    assert box.run("mkfifo go; (read x < go; seq 30000 && touch alive) & echo left") == "left\n"
    box.run("echo > go")
    eventually(lambda: "A alive" in box.diff())


def test_fifty_clients_get_their_own_output_and_leave_nothing_open(gateway):
    boxes = [gateway.create() for _ in range(2)]
    boxes[0].run("true"), boxes[1].run("true")

    def pipes():
        return sum(each.startswith("pipe:") for each in canaries.descriptors(gateway.process.pid))

    def client(number):
        script = f"seq -f '{number} %g' 3000; echo {number} >&2; exit {number}"
        with boxes[number % 2].stream(script) as lines:
            *parts, last = lines
        out, err = ("".join(part.get(name, "") for part in parts) for name in ("stdout", "stderr"))
        assert out == "".join(f"{number} {line}\n" for line in range(1, 3001))
        assert (err, last["status"]) == (f"{number}\n", number)

    before = pipes()
    with ThreadPoolExecutor(50) as pool:
        list(pool.map(client, range(50)))
    eventually(lambda: pipes() <= before)


def test_files_are_the_guests(gateway, box):
    gateway.scratch.write({"host": "0123456789"})
    content = os.urandom(200_000)
    box.call("PUT", "/files?path=new/a%20b%FF", content=content, status=204)
    assert box.call("GET", "/files?path=new/a%20b%FF") == content
    assert box.call("GET", "/files?path=host&offset=2&length=3") == b"234"
    (entry,) = box.call("GET", "/folders?path=new")["entries"]
    assert (entry["name"], entry["kind"], entry["size"]) == ("a b\udcff", "file", 200_000)
    assert [each["name"] for each in box.call("GET", "/folders")["entries"]] == ["host", "new"]
    assert os.listdir(gateway.scratch.project) == ["host"]
    box.call("GET", "/files?path=missing", status=404)
    box.call("GET", "/files?path=new", status=409)
    box.call("PUT", "/files?path=/etc/passwd", content=b"", status=403)
    box.call("GET", "/files?path=a%00", status=400)
    box.run("truncate -s 65M large")
    assert "offset" in box.call("GET", "/files?path=large", status=413)["error"]


def test_a_symlink_leads_the_gateway_nowhere_that_a_guest_cannot_go(gateway):
    gateway.scratch.write({"secret": "dummy-secret", "plain": "host"})
    box = gateway.create(hide=["secret"])
    box.run("ln -s secret one; ln -s plain two")
    reply = gateway.http.get(f"{box.path}/files?path=one")
    assert reply.json()["error"].startswith("cannot read")
    box.call("PUT", "/files?path=two", content=b"guest", status=204)
    assert (box.run("cat plain"), (gateway.scratch.project / "plain").read_text()) == (
        "guest",
        "host",
    )


def test_events_so_far_and_as_they_come(box):
    box.exec("exit 1"), box.exec("exit 2")
    lines = box.call("GET", "/events?kind=exit").splitlines()
    assert [json.loads(line)["status"] for line in lines] == [1, 2]
    assert "no kind" in box.call("GET", "/events?kind=nonsense", status=400)["error"]
    with box.lines("GET", "/events?kind=exit&last=1&follow=true") as events:
        assert next(events)["status"] == 2
        box.call("POST", "/checkpoint")
        box.exec("exit 3")
        assert next(events)["status"] == 3
        box.gateway.clear()
        assert list(events) == []


@pytest.mark.slow
def test_sandboxes_are_bounded_and_idle_ones_end(scratch):
    gateway = Gateway(scratch, "--max-sandboxes", 2, "--idle", 3)
    busy = gateway.create()
    with busy.stream("mkfifo go; echo up; read x < go") as lines:
        next(lines)
        with ThreadPoolExecutor(4) as pool:
            replies = list(pool.map(gateway.http.post, ["/api/sandboxes"] * 4))
        assert sorted(reply.status_code for reply in replies) == [201, 429, 429, 429]
        eventually(lambda: gateway.running() == [busy.id])
        busy.run("echo > go")
        assert next(lines)["status"] == 0
    eventually(lambda: gateway.running() == [])
    assert busy.diff() == ["A go"]
    assert len(scratch.workspaces()) == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_a_signal_ends_the_sandboxes_and_tells_their_clients(scratch, number):
    gateway = Gateway(scratch)
    kept, _ = gateway.create(), gateway.create(rm=True)
    with (
        kept.stream("touch made; echo up; sleep 100") as lines,
        kept.lines("GET", "/events?follow=1") as events,
    ):
        next(lines)
        gateway.process.send_signal(number)
        assert next(lines)["status"] == 137
        assert next(events)["kind"] == "start"
        list(events)
    assert gateway.process.wait(60) == 0
    assert (scratch.workspaces(), scratch.diff(kept.id)) == ([kept.id], ["A made"])
