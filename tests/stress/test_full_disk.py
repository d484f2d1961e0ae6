"""A full or read-only state directory, and a working directory that is deleted."""

import os
import shutil

import pytest

from stress.shared import refusal, workspace
from support import hosts
from support.scratch import python

pytestmark = pytest.mark.slow

FILES = {"edit": "old\n", "gone": "old\n", "move": "old\n", "folder/inner/file": "old\n"}
LOOK = "grep -r . . | sort"
CHANGE = """
    import errno, os
    for change in (
        lambda: os.write(os.open("edit", os.O_WRONLY | os.O_APPEND), b"new\\n"),
        lambda: os.unlink("gone"),
        lambda: os.rename("move", "moved"),
        lambda: os.rename("folder", "renamed"),
    ):
        try:
            change()
        except OSError as error:
            assert error.errno in (errno.ENOSPC, errno.ENOENT), error
"""


def test_changes_that_find_no_room(each_engine):
    """The disk gets a little more room each time, until all of them fit."""
    scratch = each_engine
    scratch.write(FILES)
    admin = hosts.small_state_directory(scratch, "1m")
    guest, filler = scratch.start(), scratch.state / "filler"
    admin.ask(f"cat /dev/zero > {filler}", status=1)
    for _ in range(12):
        guest.ask(python(CHANGE))
        seen = guest.ask(LOOK).splitlines()
        assert sum("move" in line for line in seen) == 1
        assert sum(line.endswith("/inner/file:old") for line in seen) == 1
        assert "./edit:old" in seen and ".chimera" not in "".join(seen)
        admin.ask(f"truncate -s -4096 {filler}")
    admin.ask(f"cat /dev/zero >> {filler}", status=1)
    assert {"./edit:new", "./moved:old", "./renamed/inner/file:old"} <= set(seen)
    guest.process.communicate("exit\n")

    hosts.enlarge_state_directory(scratch, admin)
    scratch.apply(guest.id)
    assert scratch.host(LOOK).stdout.splitlines() == seen


def _stuck(scratch, way):
    """A state directory with a run that has ended and one that was killed. Returns how to free
    it."""
    scratch.write(FILES)
    admin = hosts.small_state_directory(scratch, "1m")
    scratch.run("echo first > edit", "--name", "ended")
    scratch.apply("ended")
    scratch.run("echo second > edit", "-w", "ended")
    workspace(scratch, "checkpoint", "ended")
    guest = scratch.start("--name", "killed")
    guest.ask("echo work > made; echo work >> move; rm gone")
    guest.process.kill()
    guest.process.wait()
    admin.ask(f"flock {scratch.state}/workspaces/{guest.id} true")
    if way == "full":
        admin.ask(f"cat /dev/zero > {scratch.state}/filler", status=1)
        return lambda: hosts.enlarge_state_directory(scratch, admin)
    admin.ask(f"mount --bind -o ro {scratch.state} {scratch.state}")
    return lambda: admin.ask(f"umount {scratch.state}")


@pytest.mark.long
@pytest.mark.parametrize(("way", "advice"), [("full", "free some"), ("read-only", "writable")])
def test_a_state_directory_that_takes_nothing(scratch, way, advice):
    free = _stuck(scratch, way)
    before, changes = scratch.host(LOOK).stdout, ["D gone", "A made", "M move"]
    assert scratch.diff("killed", ".") == changes
    workspace(scratch, "export", "killed", "../work.tar")

    lines = ["apply ended", "apply killed", "branch ended", "checkpoint ended", "rollback ended 1"]
    lines += ["import ../work.tar", *["undo ended", "rm ended"] * (way == "read-only")]
    for line in (*(f"workspace {line}" for line in lines), "run -w killed true", "serve -d"):
        assert advice in refusal(scratch, line), line
    assert scratch.host(LOOK).stdout == before

    free()
    assert (scratch.diff("ended"), scratch.diff("killed", ".")) == (["M edit"], changes)
    scratch.apply(workspace(scratch, "import", "../work.tar"))
    assert scratch.host("cat made move").stdout == "work\nold\nwork\n"


@pytest.mark.parametrize("directory", ["own", "/var/tmp"])
def test_a_closed_directory_is_never_left_out(kernel, directory):
    guest = kernel.start()
    guest.ask(f"mkdir -p {directory}; echo work > {directory}/{guest.id}; chmod 0 {directory}")
    guest.process.kill()
    stored = kernel.state / "workspaces" / guest.id
    kernel.host(f"flock {stored} chmod 500 {stored}")
    for line in (f"diff {guest.id}", f"export {guest.id} ../work.tar"):
        assert "the guest closed" in refusal(kernel, f"workspace {line}")
    stored.chmod(0o700)
    assert f"{directory}/{guest.id}" in workspace(kernel, "diff", guest.id)


@pytest.mark.parametrize("can_look", [True, False])
def test_work_in_a_stand_in_that_was_closed_again_is_never_left_out(kernel, can_look):
    """The tree gets what a run leaves for a closed directory of root's, and then a file in it."""
    closed = [
        path
        for path in ("/root", "/lost+found")
        if os.path.isdir(path) and not any(os.access(path, right) for right in (4, 2, 1))
    ]
    if not closed:
        pytest.skip("no directory of root's is closed here")
    guest = kernel.start()
    guest.ask("echo work > made")
    guest.process.kill()
    stored = kernel.state / "workspaces" / guest.id
    stand_in = f"{stored}/tree{closed[0]}"
    kernel.host(f"flock {stored} chmod 500 {stored}")
    kernel.host(f"chmod u+w {stored}/tree; mkdir -p {stand_in}; chmod 0 {stand_in}")
    assert kernel.diff(guest.id) == ["A made"]

    kernel.host(f"chmod 700 {stand_in}; echo work > {stand_in}/kept; chmod 0 {stand_in}")
    kernel.host(f"touch -r {closed[0]} {stand_in}")
    if not can_look:
        hosts.refusing(kernel, "unshare")
    for line in (f"diff {guest.id}", f"export {guest.id} ../work.tar"):
        assert "the guest closed" in refusal(kernel, f"workspace {line}")
    stored.chmod(0o700)
    assert f"A {closed[0]}/kept" in kernel.diff(guest.id)


def test_old_versions_that_find_no_room(scratch):
    """An apply moves them to the state directory, and an undo moves them back."""
    admin = hosts.small_state_directory(scratch, "1m")
    admin.ask("mkdir disk; mount -t tmpfs -o size=3m tmpfs disk; yes | head -c 2M > disk/big || :")
    before = scratch.host("cksum disk/big").stdout
    job = scratch.run("echo small > disk/new; mv disk/new disk/big").id
    assert "nothing is lost" in refusal(scratch, f"workspace apply {job}")
    hosts.enlarge_state_directory(scratch, admin)
    scratch.apply(job)
    assert scratch.host("ls -A disk; cat disk/big").stdout == "big\nsmall\n"

    admin.ask("cat /dev/zero > disk/filler", status=1)
    assert "free some" in refusal(scratch, f"workspace undo {job}")
    admin.ask("rm disk/filler")
    workspace(scratch, "undo", job)
    assert scratch.host("ls -A disk; cksum disk/big").stdout == f"big\n{before}"
    assert scratch.diff(job, ".") == ["M disk/big"]


def test_doctor_sees_a_read_only_state_directory(scratch):
    scratch.run("true")
    hosts.private_mounts(scratch, f"mount --bind -o ro {scratch.state} {scratch.state}")
    lines = scratch.chimera("doctor", status=None).stdout.splitlines()
    assert "Read-only" in next(line for line in lines if line.startswith("state"))


def test_commands_in_a_deleted_directory(scratch):
    """Those that need it say that it has gone, and the others work."""
    adrift = "mkdir ../adrift; cd ../adrift; rmdir ../adrift"
    scratch.run("touch made", "--name", "job")
    scratch.serve("--name", "warm")
    for line in (
        *("serve", "trace true", "exec warm true", "exec -C sub warm true", "doctor", "mcp"),
        *("gateway", "policy deny warm --path file", "workspace diff job --patch"),
        *("workspace diff job made", "workspace apply job made"),
        *("workspace export job work.tar", "workspace import work.tar"),
    ):
        assert "the working directory no longer exists" in refusal(scratch, line, adrift), line
    done = scratch.host(f"""{adrift}
        chimera exec -C {scratch.project} warm true; chimera ps; chimera events warm
        chimera stop warm; chimera workspace list; chimera workspace branch job
        chimera workspace rollback job $(chimera workspace checkpoint job)
        chimera workspace export job ~/work.tar; chimera workspace import ~/work.tar
        chimera workspace apply job; chimera workspace undo job; chimera workspace diff job
        chimera workspace rm job; chimera workspace prune >/dev/null
    """)
    assert done.stdout.endswith(f"\nA {scratch.project}/made\n")


def test_the_host_deletes_the_project_during_the_run(each_engine):
    scratch = each_engine
    scratch.write(FILES)
    guest = scratch.start()
    guest.ask("echo work > made; echo work >> edit")
    shutil.rmtree(scratch.project)
    guest.ask("ls; echo more > later; mv folder renamed", status=None)
    assert "workspace kept" in guest.finish()

    away = {"cwd": scratch.home}
    assert f"{scratch.project}/made" in workspace(scratch, "diff", guest.id, **away)
    kept = scratch.run("cat project/made project/edit", "-w", guest.id, **away)
    assert kept.stdout == "work\nold\nwork\n"
    assert "--force" in scratch.apply(guest.id, status=1, **away).stderr
    assert not os.path.exists(scratch.project)
    scratch.apply(guest.id, "--force", **away)
    assert scratch.host("cat made edit").stdout == kept.stdout
