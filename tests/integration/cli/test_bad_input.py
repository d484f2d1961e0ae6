"""Bad input gets one clear line and no traceback, and nothing is lost."""

import json
import os
import shlex

import pytest

from support import hosts
from support.scratch import CHIMERA


def refused(scratch, line, status, words, **options):
    done = scratch.chimera(*shlex.split(line), status=status, **options)
    assert done.stdout == ""
    (said,) = done.stderr.splitlines()
    assert said.startswith("chimera: ")
    assert words in said


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("frobnicate", 2, "no command frobnicate"),
        ("diff abc", 2, "chimera workspace diff"),
        ("workspace", 2, "list"),
        ("workspace frobnicate", 2, "frobnicate"),
        ("workspace list --bogus", 2, "--bogus"),
        ("workspace diff", 2, "ID"),
        ("workspace diff 12345678", 1, "no workspace 12345678"),
        ("workspace apply ../..", 1, "no workspace"),
        ("workspace rm ''", 1, "empty"),
        ("workspace prune --older-than soon", 2, "soon"),
        ("doctor --bogus", 2, "--bogus"),
        ("run --bogus true", 125, "no option --bogus"),
        ("run --hid x true", 125, "did you mean --hide"),
        ("run '--\x1b[2J' true", 125, "\\x1b"),
        ("run --hide", 125, "needs a value"),
        ("run --hide '' true", 125, "empty path"),
        ("run --hide . true", 125, "working directory"),
        ("run --hide / true", 125, "working directory"),
        ("run --rm=1 true", 125, "takes no value"),
        ("run --rm -w abc true", 125, "--from"),
        ("run -w a --from b true", 125, "one of them"),
        ("run -w 12345678 true", 125, "no workspace 12345678"),
        ("run --from nobody true", 125, "no workspace nobody"),
        ("run --name ../up true", 125, "cannot be a name"),
        ("run --name '' true", 125, "cannot be a name"),
        ("run --name 1234abcd true", 125, "looks like a workspace id"),
        ("run --net wifi true", 125, "wifi"),
        ("run --engine steam true", 125, "steam"),
        ("run --env =x true", 125, "name is missing"),
        *[(f"run --timeout={bad} true", 125, "positive") for bad in ("0", "-1", "nan", "inf", "")],
        ("run --ro missing true", 125, "missing"),
        ("run --rw missing true", 125, "missing"),
        ("run --rw . --ro . true", 125, "both"),
        ("run --rw /dev/null true", 125, "neither a file nor a directory"),
        ("run --rw /proc true", 125, "/proc"),
        ("run --rw ~/.local/state/chimera true", 125, "state directory"),
        ("run --socket . true", 125, "not a socket"),
        ("run no-such-program", 127, "no-such-program: command not found"),
        ("run ''", 127, "not found"),
        ("run /etc/passwd", 126, "Permission denied"),
    ],
)
def test_a_wrong_command_line(scratch, line, status, words):
    before = scratch.snapshot()
    refused(scratch, line, status, words)
    assert (scratch.workspaces(), scratch.snapshot()) == ([], before)


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--hide . true", 125),
        ("--rw /proc true", 125),
        ("--name taken true", 125),
        ("--ro . missing", 127),
    ],
)
def test_a_failed_resume_loses_nothing_and_stores_no_option(scratch, options, status):
    scratch.run("true", "--name", "taken")
    workspace = scratch.run("echo work > made", "--name", "job").id
    refused(scratch, f"run -w job {options}", status, "")
    assert scratch.run("echo more >> made; cat made", "-w", "job").stdout == "work\nmore\n"
    assert scratch.diff(workspace) == ["A made"]


def test_a_name_that_is_taken(scratch):
    workspace = scratch.run("touch made", "--name", "job").id
    for more in ("", "--rm", "--from job"):
        refused(scratch, f"run --name job {more} true", 125, workspace)
    assert (scratch.workspaces(), scratch.diff("job")) == ([workspace], ["A made"])


def test_an_ambiguous_prefix(scratch):
    for new in ("abcd0000", "abcd1111"):
        directory = scratch.state / "workspaces"
        (directory / scratch.run("true").id).rename(directory / new)
    refused(scratch, "workspace rm abcd", 1, "abcd0000, abcd1111")
    assert len(scratch.workspaces()) == 2


def test_a_workspace_that_is_in_use(scratch):
    guest = scratch.start()
    guest.ask("touch made")
    refused(scratch, f"workspace rm {guest.id}", 1, "in use")
    refused(scratch, f"workspace apply {guest.id}", 1, "in use")
    refused(scratch, f"run -w {guest.id} --net none true", 125, "cannot change --net")
    guest.finish()
    assert scratch.diff(guest.id) == ["A made"]


def test_a_working_directory_that_has_gone(scratch):
    done = scratch.host(f"mkdir gone; cd gone; rmdir ../gone; {CHIMERA} run true", status=125)
    assert done.stderr == "chimera: the working directory no longer exists; change to another\n"


def test_a_working_directory_that_the_workspace_deleted(scratch):
    scratch.write({"sub/file": ""})
    workspace = scratch.run("rm -r sub").id
    refused(
        scratch, f"run -w {workspace} true", 125, "another directory", cwd=scratch.project / "sub"
    )
    assert scratch.diff(workspace) == ["D sub"]


@pytest.mark.parametrize("place", ["sealed/state", "file", "file/state", "/", "~", "/proc/state"])
def test_an_unusable_state_directory(scratch, place):
    scratch.host("touch file; mkdir -m 555 sealed")
    before = scratch.snapshot()
    refused(scratch, "run touch made", 125, "CHIMERA_HOME", env={"CHIMERA_HOME": place})
    assert scratch.snapshot() == before


def test_a_state_directory_that_became_unwritable(scratch):
    workspace = scratch.run("touch made").id
    (scratch.state / "workspaces").chmod(0o500)
    refused(scratch, "run true", 125, "state directory")
    refused(scratch, f"workspace rm {workspace}", 1, "Permission denied")
    (scratch.state / "workspaces").chmod(0o700)
    assert scratch.diff(workspace) == ["A made"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda text: "", "damaged"),
        (lambda text: text[:40], "damaged"),
        (lambda text: "[]", "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"cwd": 7}), "damaged"),
        (lambda text: json.dumps(json.loads(text) | {"policy": {"future": 1}}), "future"),
        (lambda text: json.dumps({"format": 99}), "upgrade"),
    ],
    ids=["empty", "cut", "list", "field", "rule", "newer"],
)
def test_a_manifest_that_cannot_be_read(scratch, damage, words):
    workspace = scratch.run("touch made").id
    manifest = scratch.state / "workspaces" / workspace / "manifest.json"
    sound = manifest.read_text()
    manifest.write_text(damage(sound))

    for line in ("run -w {} true", "run --from {} true", "workspace diff {}", "workspace apply {}"):
        refused(scratch, line.format(workspace), 125 if line.startswith("run") else 1, words)
    assert workspace in scratch.chimera("workspace", "list").stdout
    scratch.chimera("workspace", "prune")

    manifest.write_text(sound)
    assert (scratch.workspaces(), scratch.diff(workspace)) == ([workspace], ["A made"])


def test_a_disk_that_is_full_from_the_start(scratch):
    admin = hosts.small_state_directory(scratch, "1m")
    workspace = scratch.run("echo work > made").id
    admin.ask(f"cat /dev/zero > {scratch.state}/filler", status=1)
    refused(scratch, "run touch other", 125, "No space left")
    refused(scratch, f"run -w {workspace} touch other", 125, "No space left")
    admin.ask(f"rm {scratch.state}/filler")
    assert scratch.diff(workspace) == ["A made"]
    assert len(json.loads(scratch.chimera("workspace", "list", "--json").stdout)) == 1


def test_a_disk_that_the_guest_fills(scratch):
    scratch.write({"file": "old\n", "gone": ""})
    admin = hosts.small_state_directory(scratch, "1m")
    script = "echo new > file; rm gone; cat /dev/zero > filler 2>/dev/null || true"
    done = scratch.run(script, "--name", "job", status=125)
    (said,) = done.stderr.splitlines()
    assert "No space left" in said
    assert "is kept" in said

    hosts.enlarge_state_directory(scratch, admin)

    scratch.run("rm filler", "-w", "job")
    scratch.apply("job")
    assert (os.listdir(scratch.project), (scratch.project / "file").read_text()) == (
        ["file"],
        "new\n",
    )


@pytest.mark.parametrize("flags", [["--rm"], ["--name", "job"]])
def test_a_full_disk_can_be_emptied(scratch, flags):
    hosts.small_state_directory(scratch, "1m")
    done = scratch.run("cat /dev/zero > filler || echo full", *flags, status=None)
    assert done.stdout == "full\n"
    if "job" in flags:
        scratch.chimera("workspace", "rm", "job")
    assert scratch.host(f"ls {scratch.state}/workspaces").stdout == ""


def test_too_few_descriptors(scratch):
    for limit in (8, 12, 20, 64):
        done = scratch.host(f"ulimit -n {limit}; {CHIMERA} run touch made", status=125)
        (said,) = done.stderr.splitlines()
        assert "ulimit -n" in said, limit
    assert (scratch.workspaces(), os.listdir(scratch.project)) == ([], [])
