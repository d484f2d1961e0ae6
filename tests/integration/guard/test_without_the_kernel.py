"""The guard's pure parts, its build, and what a host without one sees. Nothing here loads eBPF."""

import errno
import os
import socket
import struct
import subprocess
from pathlib import Path
from unittest.mock import Mock

import pytest

import chimera
from chimera.errors import SetupError, UsageError
from chimera.guard import build, guest_paths, layout, protocol, records, rules
from chimera.guard.daemon import libbpf, requests
from chimera.guard.daemon.cgroups import ProcessStatus
from chimera.guard.layout import DENY, EXEMPT
from chimera.linux import abi, mounts, syscalls_aarch64, syscalls_x86_64
from chimera.supervisor.guard_link import GuardedHider
from support.scratch import need


@pytest.fixture
def unguarded(entered, monkeypatch):
    """Whether or not this machine has a guard, the scratch host has none."""
    entered.env["CHIMERA_GUARD_SOCKET"] = str(entered.root / "guard")
    monkeypatch.setenv("CHIMERA_GUARD_SOCKET", entered.env["CHIMERA_GUARD_SOCKET"])
    return entered


def test_without_a_daemon_nothing_runs(unguarded):
    scratch = unguarded
    said = scratch.run("touch ran", "--guard", "--rw", ".", status=125).stderr
    assert "`chimera guard serve`" in said
    with pytest.raises(SetupError, match="chimera guard serve"), chimera.Sandbox(guard=True) as box:
        box.run(["true"])
    assert not (scratch.project / "ran").exists()
    assert scratch.workspaces() == []
    assert "`chimera guard serve`" in scratch.chimera("guard", "status", status=1).stderr


def test_doctor_takes_a_missing_guard_for_no_failure(unguarded):
    lines = unguarded.chimera("doctor").stdout.splitlines()
    (line,) = (each for each in lines if each.startswith("guard"))
    assert line.split()[1] == "ok"
    assert "no guard is listening" in line


def test_a_user_cannot_pose_as_the_guard(unguarded):
    unguarded.write({"notes": "text"})
    with socket.socket(socket.AF_UNIX) as impostor:
        impostor.bind(unguarded.env["CHIMERA_GUARD_SOCKET"])
        impostor.listen()
        assert "is not root's" in unguarded.run("true", "--guard", status=125).stderr
        guest = unguarded.start()
        said = unguarded.chimera("policy", "deny", guest.id, "--path", "notes").stderr
    assert "the guard does not enforce this" in said
    assert "denied" in guest.ask("cat notes", status=1)


@pytest.mark.parametrize(
    ("words", "said"),
    [("watch", "needs a cgroup"), ("status /", "takes no cgroup"), ("stop", "invalid choice")],
)
def test_bad_commands(unguarded, words, said):
    assert said in unguarded.chimera("guard", *words.split(), status=2).stderr


def test_the_programs_are_compiled_once(tmp_path, monkeypatch):
    need("clang")
    built = build.compiled(str(tmp_path))
    assert built.read_bytes().startswith(b"\x7fELF")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert build.compiled(str(tmp_path)) == built
    built.chmod(0o666)
    with pytest.raises(SetupError, match="another user can change"):
        build.compiled(str(tmp_path))


@pytest.mark.parametrize(
    ("machine", "table"), [("x86_64", syscalls_x86_64), ("aarch64", syscalls_aarch64)]
)
def test_both_sides_agree_on_the_layout(machine, table):
    facts = {
        "sizeof(struct subscriber)": layout.SUBSCRIBER.size,
        "sizeof(struct header)": layout.HEADER.size,
        "sizeof(struct branch)": layout.BRANCH.size,
        "sizeof(struct node)": layout.NODE.size,
        "KINDS": len(layout.KINDS),
    }
    shared = (
        "EXEC OPEN CONNECT REFUSED_CALL REFUSED_PATH AT_ROOT DETACHED ANCESTOR DENY EXEMPT WATCH"
    )
    facts |= {name: getattr(layout, name) for name in shared.split()}
    checks = "".join(f'_Static_assert({c} == {value}ULL, "");\n' for c, value in facts.items())
    flags = [*build.flags(machine, table.NUMBERS), "-Wextra", "-Wno-unused-parameter", "-Werror"]
    source = f'#include "{build.source()}"\n{checks}'
    argv = [need("clang"), *flags, "-fsyntax-only", "-xc", "-"]
    subprocess.run(argv, input=source, text=True, check=True)


def test_a_missing_tool_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SetupError, match="install the package clang"):
        build.compiled(str(tmp_path))
    monkeypatch.setattr(libbpf, "LIBRARY", "libbpf.so.none")
    with pytest.raises(SetupError, match="install the package libbpf1"):
        libbpf.library()


def test_systemd_takes_the_unit(tmp_path):
    unit = Path(build.__file__).with_name("chimera-guard.service")
    copy = tmp_path / unit.name
    copy.write_text(unit.read_text().replace("/usr/local/bin/chimera", "/bin/true"))
    done = subprocess.run([need("systemd-analyze"), "verify", copy], capture_output=True, text=True)
    assert done.returncode == 0
    assert unit.name not in done.stderr


def test_rules_come_back_from_their_tree():
    wanted = {b"/a/b": DENY, b"/a": DENY, b"/a/b/c/\xff\n": EXEMPT, b"/ab/" + b"n" * 255: DENY}
    tree = rules.tree_of(wanted)
    assert len(tree) == 6
    assert tree[0, b"ab"] == (rules.id_of(b"/ab"), layout.ANCESTOR)
    assert rules.rules_of({**tree, (7, b"orphan"): (8, DENY)}) == wanted


@pytest.mark.parametrize(
    "paths",
    [
        *([path] for path in (b"/", b"", b"a", b"/a/", b"/a/../b", b"//a", b"/a\0b")),
        [b"/" + b"n" * 256],
        [b"/a" * 65],
        [b"/%d" % each for each in range(layout.MAX_NAMES + 1)],
    ],
    ids=lambda paths: repr(paths[0][:8]),
)
def test_a_bad_rule_is_refused(paths):
    with pytest.raises(UsageError):
        rules.tree_of(dict.fromkeys(paths, DENY))


@pytest.mark.parametrize("deny", [None, "/a", [1], ["/\0"], ["/\ud800"], [["/a"]]])
def test_a_bad_list_of_rules_is_refused(deny):
    with pytest.raises(UsageError):
        requests.rules_in({"deny": deny, "exempt": []})


def test_an_in_process_guests_path_is_denied_in_each_place():
    own = guest_paths.GuestPaths((b"/h/state/tree",), (b"/opt/runtime",))
    assert own.denied([b"/h/a"]) == {b"/h/a": b"/h/a", b"/h/state/tree/h/a": b"/h/a"}
    assert own.exempt(own.denied([b"/h/a"])) == []
    assert own.exempt(own.denied([b"/h", b"/opt"])) == [b"/h/state/tree", b"/opt/runtime"]
    assert own.as_guests(b"/h/state/tree/h/a") == b"/h/a"
    assert own.as_guests(b"/h/state/trees") == b"/h/state/trees"


def test_shadow_files_are_found_under_other_names():
    table = mounts.parse(b"1 1 8:1 / / rw - ext4 a rw\n2 1 8:1 /etc /mnt/etc rw - ext4 a rw\n")
    found = guest_paths.shadow_files(table, [(b"/", b"/host"), (b"/etc/shadow", b"/s")])
    assert {b"/etc/gshadow", b"/mnt/etc/shadow", b"/host/mnt/etc/shadow-", b"/s"} <= set(found)


@pytest.mark.parametrize("strict", [False, True])
def test_with_the_daemon_away_only_the_engine_is_left(strict):
    engine, guarding = Mock(gap="only the runtime"), Mock(is_armed=True)
    engine.hide.return_value = []
    hider = GuardedHider(engine, guarding, strict=strict)
    assert (hider.hide(b"/a"), hider.gap) == ([], None)
    guarding.deny.side_effect = guarding.allow.side_effect = SetupError("it has stopped")
    with pytest.raises(SetupError, match="/a stays denied"):
        hider.reveal(b"/a")
    engine.reveal.assert_not_called()
    if strict:
        with pytest.raises(SetupError, match="--strict refuses"):
            hider.hide(b"/b")
    else:
        assert hider.hide(b"/b") == ["the guard does not enforce this: it has stopped"]
    assert engine.hide.call_count == (1 if strict else 2)


def record(kind, result=0, detail=0, names=b"", end=layout.AT_ROOT, rest=b""):
    return layout.HEADER.pack(kind, 7, result, detail, len(names), end) + names + rest


LOCAL = struct.pack("H", socket.AF_UNIX)
SIX = struct.pack("H", socket.AF_INET6) + b"\0P" + bytes(19) + b"\1"


@pytest.mark.parametrize(
    ("raw", "fields"),
    [
        (record(layout.OPEN, 3, os.O_RDWR, b"b\0a\0"), {"path": b"/a/b", "write": True}),
        (record(layout.OPEN, 3), {"path": b"/"}),
        (record(layout.OPEN, 3, names=b"b\0", end=0), {"path": b".../b"}),
        (record(layout.OPEN, -2, names=b"a\0", rest=b"b\0"), {"path": b"/a/b", "error": "ENOENT"}),
        (record(layout.OPEN, -errno.EFAULT, names=b"a\0"), {"path": None}),
        (record(layout.EXEC, 0, 3, b"a\0", rest=b"a\0\0"), {"command": [b"a", b""]}),
        (record(layout.EXEC, 0, 9, rest=b"a\0b"), {"command": [b"a", b"b"], "cut": True}),
        (record(layout.EXEC, names=b"memfd:a\0", end=layout.DETACHED), {"path": b"memfd:a"}),
        (record(layout.CONNECT, -512, rest=SIX), {"address": "[::1]:80", "error": "EINTR"}),
        (record(layout.CONNECT, names=b"a\0", rest=LOCAL + b"s"), {"address": b"/a/s"}),
        (record(layout.CONNECT, rest=LOCAL + b"\0s"), {"address": b"@s"}),
        (record(layout.CONNECT), {"address": None}),
        (record(layout.REFUSED_CALL, -1, abi.SYSCALLS["bpf"]), {"call": "bpf", "error": "EPERM"}),
        (record(layout.REFUSED_CALL, 0, 2**64 - 1), {"number": -1, "error": "SIGSYS"}),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else "-".join(value),
)
def test_records(raw, fields):
    decoded = records.decode(raw)[1]
    assert {name: decoded[name] for name in (*fields, "pid")} == {**fields, "pid": 7}


def test_a_loss_is_counted_once():
    tally = records.LossCounter()
    tally.known[layout.OPEN] = 4
    assert tally.losses([0, 9, 0, 1, 2]) == {"open": 5, "denied": 3}
    assert tally.losses([0, 9, 0, 1, 2]) == {}


def test_a_frame_is_taken_when_it_is_whole():
    whole = protocol.frame(protocol.RECORD, b"body")
    assert not any(protocol.take(bytearray(whole[:size])) for size in range(len(whole)))
    buffer = bytearray(whole * 2)
    assert (protocol.take(buffer), buffer) == ((protocol.RECORD, b"body"), whole)


@pytest.mark.parametrize(
    "change",
    [
        (b"Uid:\t5\t5\t5", b"Uid:\t5\t5\t0"),
        (b"Gid:\t6\t6", b"Gid:\t6\t42"),
        (b"CapPrm:\t00", b"CapPrm:\t20"),
        (b"NoNewPrivs:\t1", b"NoNewPrivs:\t0"),
    ],
)
def test_a_user_rules_only_a_process_that_has_no_more_rights(change):
    status = (
        b"Name:\tx\nPPid:\t1\nUid:\t5\t5\t5\t5\nGid:\t6\t6\t6\t6\nCapPrm:\t00\nNoNewPrivs:\t1\n"
    )
    plain, raised = ProcessStatus.parse(status), ProcessStatus.parse(status.replace(*change))
    assert [plain.may_be_ruled_by(uid) for uid in (0, 5, 6)] == [True, True, False]
    assert [raised.may_be_ruled_by(uid) for uid in (0, 5, 6)] == [True, False, False]
