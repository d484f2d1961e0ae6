"""The events log, --audit and `chimera events`."""

import json
import os

import pytest

from chimera import events as log
from support.denials import calling, events
from support.scratch import CHIMERA, IN_PROCESS, python

PROBE = """
    import ctypes, os
    folder = os.open("sub", os.O_RDONLY)
    os.close(os.open("inner", os.O_RDONLY, dir_fd=folder))
    os.close(os.open(b"odd\\xff\\x1b[2J\\n" + b"x" * 200, os.O_WRONLY | os.O_CREAT))
    libc = ctypes.CDLL(None)
    libc.prctl(4, 0)  # PR_SET_DUMPABLE
    inet = bytes([2, 0, 0, 9, 127, 0, 0, 1, *[0] * 8])
    for address in (inet, b"\\1\\0no.sock", b"\\1\\0\\0chimera-test-nobody"):
        libc.connect(-1, address, len(address))
    os.execv("/bin/true", ["true", "a b", "", "y" * 100000])
"""


@pytest.mark.core
def test_the_audit_has_every_exec_open_and_connect(each_engine):
    scratch, project = each_engine, str(each_engine.project)
    scratch.write({"sub/inner": ""})
    script = f"cat missing || true; {python(PROBE)}"
    done = scratch.run(script, "--audit")
    logged = events(scratch, done.id)
    assert [event["kind"] for event in (*logged[:2], logged[-1])] == ["start", "exec", "exit"]
    opened = {(e["path"], e["write"]) for e in logged if e["kind"] == "open"}
    odd = f"{project}/odd\udcff\x1b[2J\n{'x' * 200}"
    assert {(f"{project}/missing", False), (f"{project}/sub/inner", False), (odd, True)} <= opened
    addresses = [event["address"] for event in logged if event["kind"] == "connect"]
    assert addresses[-3:] == ["127.0.0.1:9", f"{project}/no.sock", "@chimera-test-nobody"]
    first, cat, _, last = (event for event in logged if event["kind"] == "exec")
    assert (first["command"], cat["command"]) == (["bash", "-ec", script], ["cat", "missing"])
    assert (last["path"], last["command"][:3], last["cut"]) == (
        "/bin/true",
        ["true", "a b", ""],
        True,
    )
    assert cat["pid"] in {e["pid"] for e in logged if e.get("path") == f"{project}/missing"}
    listing = scratch.chimera("events", done.id, "--kind", "open").stdout
    assert "odd\\xff\\x1b[2J\\n" in listing
    assert listing.replace("\n", "").isprintable()


def test_events_are_there_at_the_exit_and_out_of_the_guests_reach(each_engine):
    scratch = each_engine
    scratch.write({"secret": ""})
    served = scratch.serve("--audit", "--hide", "secret")
    file = scratch.state / "workspaces" / served.id / "events.jsonl"
    opens = python("[open('/dev/null').close() for _ in range(3000)]")
    script = f"""
        refused cat {file} secret; refused eval 'echo forged >> {file}'; refused rm {file}
        {opens}
    """
    done = scratch.exec(served, script)
    logged = list(map(json.loads, file.read_text().splitlines()))
    assert (done.stdout, logged[-1]["kind"]) == ("", "exit")
    assert sum(event.get("path") == "/dev/null" for event in logged) >= 3000
    assert f"denied opening {scratch.project}/secret once; --hide refuses it" in done.stderr
    assert "denied" not in scratch.exec(served, "true").stderr


def test_without_the_audit_only_commands_and_denials_are_logged(each_engine):
    (each_engine.home / ".netrc").write_text("dummy")
    done = each_engine.run("cat ~/.netrc || true", "--show", "~")
    seen = ["denied"] * (each_engine.engine in IN_PROCESS)
    assert [event["kind"] for event in events(each_engine, done.id)] == ["start", *seen, "exit"]
    assert (f"`--show {each_engine.home}/.netrc` allows it" in done.stderr) == bool(seen)


def test_a_flood_is_bounded_counted_and_crowds_out_nothing(scratch):
    done = scratch.run(calling(*["keyctl"] * 4000, "bpf"))
    logged = events(scratch, done.id, "denied")
    (dropped,) = (event for event in logged if event["kind"] == "dropped")
    names = [event["call"] for event in logged if event["kind"] == "denied"]
    assert dropped["count"] > 0
    assert (names.count("keyctl") + dropped["count"], names[-1]) == (4000, "bpf")
    assert "4,001 times" in done.stderr
    assert f"left {dropped['count']:,} events out of the log" in done.stderr


def test_allowances_are_apart_and_refill(tmp_path, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(log.time, "monotonic", lambda: clock[0])
    monkeypatch.setitem(log.ALLOWANCES, "open", 1000)
    directory = os.open(tmp_path, os.O_RDONLY)
    (tmp_path / "events.jsonl").write_text('{"torn":')
    written = log.EventLog(directory)
    for day in range(2):
        clock[0] = 86400.0 * day
        for _ in range(100):
            written.write("open", path="/x")
        written.write("denied", call="bpf")
        written.write("exit", status=0)
    for _ in range(30_000):
        written.write("start", command=[b"git", b"status"], cwd=b"/home/user/project")
    written.close()
    os.close(directory)
    logged = list(map(json.loads, (tmp_path / "events.jsonl").read_text().splitlines()[1:]))
    kinds = [event["kind"] for event in logged]
    kept = kinds.index("denied")
    assert 0 < kept < 100
    assert kinds == (["open"] * kept + ["denied", "dropped", "exit"]) * 2 + ["start"] * 30_000
    assert (logged[kept + 1]["of"], logged[kept + 1]["count"]) == ("open", 100 - kept)


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_following_shows_events_as_they_come_and_ends_with_the_sandbox(scratch, how):
    served = scratch.serve()
    follower = scratch.spawn(
        [CHIMERA, "events", served.id, "-f", "--kind", "denied,exit", "--json"]
    )
    scratch.exec(served, calling("bpf"))
    assert [json.loads(follower.stdout.readline())["kind"] for _ in "12"] == ["denied", "exit"]
    assert follower.poll() is None
    getattr(served, how)()
    assert (follower.stdout.read(), follower.wait()) == ("", 0)
    assert len(scratch.chimera("events", served.id, "-f").stdout.splitlines()) == 3


def test_a_damaged_or_hostile_log_is_read_safely(scratch):
    workspace = scratch.run("true").id
    file = scratch.state / "workspaces" / workspace / "events.jsonl"
    flawed = [b"[]", b"\xff", b'{"kind":1}', b"[" * 100000, b"x" * (3 << 20)]
    flawed += [b'{"time":NaN,"kind":"open"}', b'{"time":1e999,"kind":"open"}']
    odd = b'{"time":1e300,"kind":"\\u001b[2J","\\u009b":["\\ud800",{"\\u001b":1}],"a":["\\ud800"]}'
    file.write_bytes(b"\n".join([*flawed, odd, b'{"time":1,"kind":"exit"}', b'{"time":2,"ki']))
    for flags in ((), ("--json",)):
        done = scratch.chimera("events", workspace, *flags)
        assert [line.isprintable() for line in done.stdout.splitlines()] == [True, True]
        assert "passed over 7 damaged lines" in done.stderr
    assert "the kinds are" in scratch.chimera("events", workspace, "--kind", "x", status=2).stderr
    file.unlink()
    os.mkfifo(file)
    assert "no regular file" in scratch.chimera("events", workspace, status=1).stderr
