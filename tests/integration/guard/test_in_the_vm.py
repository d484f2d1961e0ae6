"""The guard on a real kernel. A sandbox is slow to start there, so each serves several checks."""

import contextlib
import json
import os
import pwd
import socket
import subprocess
from pathlib import Path

import pytest

import chimera
from chimera import cli
from chimera.api import doctor
from chimera.errors import SetupError
from chimera.guard import layout, protocol
from chimera.guard.client import GuardClient
from chimera.guard.daemon import programs
from chimera.guard.daemon.libbpf import Map
from support.scratch import CHIMERA, RESTRICTED, eventually

pytestmark = [pytest.mark.core, pytest.mark.root]

STRANGER = 54321
NO_RULES = {"deny": [], "exempt": []}


def client(uid=0):
    os.seteuid(uid)
    try:
        return contextlib.closing(GuardClient())
    finally:
        os.seteuid(0)


def guarded(uid=0):
    with client(uid) as asking:
        return asking.sandboxes()


def refusal(uid, do, **fields):
    with client(uid) as asking, pytest.raises(SetupError) as raised:
        asking.request(do, **fields)
    return str(raised.value)


def logged(scratch, guest):
    lines = (scratch.state / "workspaces" / guest.id / "events.jsonl").read_text().splitlines()
    return list(map(json.loads, lines))


def matching(events, kind, **fields):
    return [each for each in events if {"kind": kind, **fields}.items() <= each.items()]


def entering(cgroup):
    return ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs && exec "$@"', "sh"]


def nothing_is_left(cgroup):
    with contextlib.closing(Map(programs.PINS + b"/rules", layout.BRANCH.size, 0)) as rules:
        return not guarded() and not os.path.exists(cgroup) and not list(rules)


def far_below(directory, cleanup):
    """A descriptor of a directory whose path is longer than any call takes."""
    fd = os.open(directory, os.O_RDONLY)
    for _ in range(20):
        cleanup.callback(os.close, fd)
        os.mkdir("n" * 255, dir_fd=fd)
        fd = os.open("n" * 255, os.O_RDONLY, dir_fd=fd)
    cleanup.callback(os.close, fd)
    return fd


def check_other_users(scratch, sandbox):
    cgroup = Path(sandbox["cgroup"])
    init = min(map(int, (cgroup / "cgroup.procs").read_text().split()))
    assert guarded(scratch.uid) == [sandbox]
    assert guarded(STRANGER) == []
    for uid in (STRANGER, scratch.uid):  # Nor can its owner take it from its supervisor.
        assert "only root can watch" in refusal(uid, "watch", path=str(cgroup))
        assert "you have started no sandbox" in refusal(uid, "resume", cgroup=cgroup.stat().st_ino)
        assert "has registered no sandbox" in refusal(uid, "rules", **NO_RULES)
        claim = {"pid": init, "workspace": "0" * 8, "audit": True, **NO_RULES}
        assert "not the init of a sandbox that you" in refusal(uid, "register", **claim)
    assert "denied" in scratch.host(f"echo $$ > {cgroup}/cgroup.procs", status=1).stderr
    assert guarded() == [sandbox]


def test_a_guarded_sandbox_from_start_to_end(daemon, user_host, capsys):
    scratch = user_host("kernel", {"notes": "text\n", "shared/inner/old": "old\n"})
    project, as_tester = scratch.project, scratch.prefix
    own = Path(os.environ["CHIMERA_TEST_CGROUP"], "guarded")
    own.mkdir()
    for path in (own, own / "cgroup.procs", own / "cgroup.subtree_control"):
        os.chown(path, scratch.uid, -1)
    scratch.prefix = [*entering(own), *as_tester]
    guest = scratch.start("--guard", "--net", "host", "--pids", "99", "--rw", project / "shared")
    scratch.prefix = as_tester

    (sandbox,) = guarded()
    assert (sandbox["workspace"], sandbox["uid"]) == (guest.id, scratch.uid)
    assert Path(sandbox["cgroup"]).with_name("pids.max").read_text() == "100\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = f"cat notes; echo > made; : <>/dev/tcp/127.0.0.1/{port}; refused cat missing 2>&-"
        assert guest.ask(script) == "text\n"
    assert "not permitted" in guest.ask("unshare --user true", status=1)
    assert "Permission denied" in guest.ask("ln -s /etc/shadow link; cat link", status=1)
    assert scratch.host("cat /etc/shadow").stdout == "dummy\n"
    # The overlay's own open of this file has the path /etc/shadow, inside its layer.
    assert guest.ask("mkdir /tmp/etc; echo own > /tmp/etc/shadow; cat /tmp/etc/shadow") == "own\n"
    check_other_users(scratch, sandbox)

    # No mount can keep a guest that is inside a directory from what is made there later.
    guest.tell("cd shared/inner")
    guest.ask("cat old")
    assert scratch.chimera("policy", "deny", guest.id, "--path", "shared/inner").stderr == ""
    scratch.write({"shared/inner/new": "new\n"})
    assert "Permission denied" in guest.ask("cat new", status=1)
    assert cli.execute(["guard", "status"]) == 0
    assert f"  deny    {project}/shared/inner\n" in capsys.readouterr().out

    daemon.crash()
    assert "Permission denied" in guest.ask("cat new", status=1)
    assert "Permission denied" in guest.ask("cat /etc/gshadow", status=1)
    long, floods = "/missing" + "/x" * 2000, 1200
    guest.ask(f"perl -e 'open F, q({long}) for 1..{floods}'")
    assert "has adopted 1 sandbox" in daemon.start()
    assert guarded()[0]["deny"] == [*sandbox["deny"], f"{project}/shared/inner"]
    scratch.chimera("policy", "allow", guest.id, "--path", "shared/inner")
    assert guest.ask("cat new") == "new\n"

    said = guest.finish()
    assert "denied opening /etc/shadow once; --guard refuses it" in said
    assert "events out of the log" in said
    assert nothing_is_left(sandbox["cgroup"])
    assert not [path for path in own.iterdir() if path.is_dir()]
    events = logged(scratch, guest)
    told = [event for event in events if event.get("source") == "guard"]
    (cat,) = matching(told, "exec", path="/usr/bin/cat", command=["cat", "notes"])
    assert matching(told, "open", path=f"{project}/notes", write=False, pid=cat["pid"])
    assert matching(told, "open", path=f"{project}/made", write=True)
    assert matching(told, "open", path=f"{project}/missing", error="ENOENT")
    assert matching(told, "connect", address=f"127.0.0.1:{port}")
    assert [each["call"] for each in matching(told, "denied", error="EPERM")] == ["unshare"]
    assert len(matching(told, "denied", path=f"{project}/shared/inner", rule="policy deny")) == 2
    assert matching(told, "denied", path="/etc/gshadow", rule="--guard")
    assert not matching(told, "exec", command=["cat", "/etc/shadow"])
    (dropped,) = matching(events, "dropped", of="open")
    assert 0 < dropped["count"] < floods
    assert dropped["count"] + len(matching(told, "open", path=long)) == floods


def test_the_kernel_enforces_a_denial_where_only_a_runtime_did(daemon, user_host):
    files = {"up/notes/file": "secret\n", "up/notes-too": "free\n", "edited": "old\n"}
    scratch = user_host(RESTRICTED, files)
    guest = scratch.start()
    guest.ask("echo new > edited")
    assert guarded() == []
    denying = ("--path", "up/notes", "--path", "edited", "--path", scratch.home / ".local")
    done = scratch.chimera("policy", "deny", guest.id, *denying, "--json")
    assert (json.loads(done.stdout)["enforced"], done.stderr) == ("kernel", "")
    assert (
        guest.ask("refused cat up/notes/file edited 2>&-; echo kept > made; cat made") == "kept\n"
    )
    (sandbox,) = guarded()
    assert not sandbox["audit"]
    members = Path(sandbox["cgroup"], "cgroup.procs").read_text().split()
    assert len(members) == 2  # init and the shell

    deep = far_below(scratch.project / "up/notes", scratch.cleanup)

    def worked(*scripts, prefix=(*scratch.prefix, "--nnp")):
        """Stands in for a guest that has got past its runtime and every wall."""
        script = "".join(f"({each}) >/dev/null 2>&1 && echo '{each}'\n" for each in scripts)
        argv = [*entering(sandbox["cgroup"]), *prefix, "sh", "-c", script]
        options = {"cwd": scratch.project, "pass_fds": [deep], "capture_output": True, "text": True}
        return subprocess.run(argv, **options).stdout

    copy = f"{scratch.state}/workspaces/{guest.id}/tree{scratch.project}/edited"
    reads = [": <up/notes/file", ": <up/notes", f": <{copy}", ": <up/notes-too"]
    reads.append(f": </proc/self/fd/{deep}/.")
    changes = ["mv up/notes out", "mv up down", "ln up/notes/file out", "rm -f up/notes/file"]
    assert worked(*reads, *changes) == ": <up/notes-too\n"
    # What could run a setuid program is not the owner's to rule.
    assert worked(reads[0], prefix=scratch.prefix) == reads[0] + "\n"
    assert scratch.host("cat up/notes/file").stdout == "secret\n"

    scratch.chimera("policy", "reset", guest.id)
    assert worked(*reads).splitlines() == reads
    assert guest.ask("cat up/notes/file edited") == "secret\nnew\n"
    events = logged(scratch, guest)
    assert matching(events, "denied", path=f"{scratch.project}/edited", source="guard")
    assert not matching(events, "open")

    pins = Path(os.fsdecode(programs.PINS))
    with client() as watching:
        watching.request("watch", path=sandbox["cgroup"])
        assert list(pins.glob("audit_*_link"))
        daemon.process.terminate()
        assert "1 sandbox stay in force" in daemon.process.communicate()[1]
    assert not list(pins.glob("audit_*_link"))
    old = (pins / "rules").stat()
    assert "has adopted 1 sandbox" in daemon.start()
    assert os.path.samestat(old, (pins / "rules").stat())
    guest.process.kill()
    eventually(lambda: nothing_is_left(sandbox["cgroup"]), "the clean-up")

    # The entry of a sandbox that has ended meanwhile does not keep the old programs.
    daemon.crash()
    sizes = layout.KEY.size, layout.SUBSCRIBER.size
    with contextlib.closing(Map(programs.PINS + b"/followers", *sizes)) as followers:
        followers[layout.KEY.pack(1 << 40)] = bytes(layout.SUBSCRIBER.size)
    daemon.start()
    assert not os.path.samestat(old, (pins / "rules").stat())


def test_what_the_supervisor_does_for_a_guest_is_ruled_and_logged(daemon, entered):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        chimera.Sandbox(guard=True, engine="translate", net="host") as sandbox,
    ):
        port = server.getsockname()[1]
        script = f": </etc/shadow; echo > made; : <>/dev/tcp/127.0.0.1/{port}"
        done = sandbox.run(["bash", "-c", script], capture_output=True, text=True)
        events = sandbox.events()
    assert "/etc/shadow: Permission denied" in done.stderr
    assert matching(events, "denied", path="/etc/shadow", rule="--guard")
    assert matching(events, "exec", command=["bash", "-c", script], source="guard")
    assert matching(events, "open", path=f"{entered.project}/made", write=True, source="guard")
    assert matching(events, "connect", address=f"127.0.0.1:{port}", source="supervisor")
    assert not matching(events, "denied", call="openat2")


def test_root_watches_any_cgroup(daemon, scratch):
    top = Path(os.environ["CHIMERA_TEST_CGROUP"], "watched")
    (top / "inner").mkdir(parents=True)
    assert "there is no cgroup" in refusal(0, "watch", path="/../../../etc")
    watch = scratch.spawn([CHIMERA, "guard", "watch", "/tests/watched", "--json"])
    assert "watching" in watch.stderr.readline()
    scratch.call(["echo", "outside"])
    scratch.call([*entering(top / "inner"), "/bin/echo", "inside"])
    events = (json.loads(line) for line in watch.stdout)
    first = next(event for event in events if event["kind"] == "exec")
    assert (first["path"], first["command"]) == ("/usr/bin/echo", ["/bin/echo", "inside"])


def test_bad_requests_are_refused_and_harm_nobody(daemon):
    def said(raw):
        with socket.socket(socket.AF_UNIX) as link:
            link.connect(protocol.SOCKET)
            link.sendall(raw)
            return json.loads(protocol.take(bytearray(link.recv(4096)))[1])["error"]

    assert "at most 1,048,576 bytes" in said(b"\xff" * 5)
    assert "a JSON object" in said(protocol.frame(protocol.MESSAGE, b"[" * 9999))
    assert "another version" in said(protocol.message({"version": 0, "do": "status"}))
    assert "knows no request" in refusal(STRANGER, "mount")
    assert "of the type int" in refusal(STRANGER, "resume", cgroup="/")
    with contextlib.ExitStack() as held:
        for _ in range(layout.MAX_SANDBOXES_EACH + 32):
            held.enter_context(client(STRANGER))
        assert "at most 160 connections from a user" in refusal(STRANGER, "status")
        assert "at most 160 connections" in refusal(STRANGER + 1, "status")  # It has no account.
        assert guarded(pwd.getpwnam("nobody").pw_uid) == guarded() == []
    assert doctor._guard().detail == f"listening at {protocol.SOCKET}"
