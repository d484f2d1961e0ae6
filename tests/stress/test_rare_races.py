"""Moments that the soak meets only by luck."""

import fcntl
import itertools
import os
import sys

import pytest

pytestmark = pytest.mark.slow

KILLED_BEFORE_STEP = """\
import os, sys
from chimera import cli
from chimera.engines.inprocess.upper import Upper

left, move = int(sys.argv.pop(1)), Upper._move

def tripping(*args):
    global left
    left -= 1
    if left == 0:
        os.kill(os.getpid(), 9)
    move(*args)

Upper._move = tripping
cli.main()
"""

# Between two steps of the supervisor's rename, another guest tries to move the new name away.
MEDDLED_WITH = """\
import os, time
from chimera import cli
from chimera.engines.inprocess.upper import Upper

def dying(*args):
    time.sleep(0.5)
    os.kill(os.getpid(), 9)

Upper._delete = dying
cli.main()
"""

# Just when the directory has been emptied, a guest writes to it.
LATECOMER = """\
import os, sys
from chimera import cli
from chimera.engines.kernel import mover

is_killed, imitate = sys.argv.pop(1) == "kill", mover.copy_directory_attributes

def interfering(view, source, *rest):
    mover.copy_directory_attributes = imitate
    for name in ("file", "new"):
        os.write(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=view.at(source)), b"late\\n")
    if is_killed:
        os.kill(os.getpid(), 9)
    imitate(view, source, *rest)

mover.copy_directory_attributes = interfering
cli.main()
"""


@pytest.mark.parametrize("in_process", ["dispatch"], indirect=True)
def test_a_guests_rename_waits_for_the_supervisors(in_process):
    scratch = in_process
    scratch.write({"file": "mine\n"})
    scratch.run("echo other > new", "--name", "work")
    script = "mv file new & until grep -q mine new; do :; done; mv new newer"
    argv = [*scratch.launcher("-w", "work")[1:], "bash", "-c", script]
    scratch.call([sys.executable, "-c", MEDDLED_WITH, *argv], status=-9)
    assert scratch.run("grep -l mine *", "-w", "work").stdout == "new\n"


@pytest.mark.parametrize("in_process", ["dispatch"], indirect=True)
@pytest.mark.parametrize("target", ["free", "taken"])
def test_a_killed_rename_leaves_one_name(in_process, target):
    scratch = in_process
    scratch.write({"file": "mine\n", "taken": "other\n"})
    scratch.run("touch file", "--name", "start")
    for step in itertools.count(1):
        scratch.chimera("workspace", "branch", "start", "--name", name := f"step{step}")
        argv = [*scratch.launcher("-w", name)[1:], "mv", "file", target]
        done = scratch.call(
            [sys.executable, "-c", KILLED_BEFORE_STEP, str(step), *argv], status=None
        )
        assert scratch.run("grep -l mine *", "-w", name).stdout in ("file\n", f"{target}\n")
        if done.returncode != -9:
            break
    assert (done.returncode, step > 2) == (0, True)


@pytest.mark.parametrize(("end", "status", "directory"), [("finish", 0, "b"), ("kill", -9, "a")])
def test_a_directory_that_is_written_to_while_it_moves(kernel, end, status, directory):
    kernel.write({"a/file": "early\n"})
    argv = [*kernel.launcher("--name", "job")[1:], "mv", "a", "b"]
    kernel.call([sys.executable, "-c", LATECOMER, end, *argv], status=status)
    look = f"ls -A; cd {directory}; cat file new file.displaced-*"
    assert kernel.run(look, "-w", "job").stdout.split() == [directory, "late", "late", "early"]


def test_prune_takes_a_workspace_that_never_got_its_manifest(scratch):
    kept = scratch.run("touch made").id
    scratch.host(f"cd {scratch.state}/workspaces; rm {kept}/manifest.json; mkdir -p 0123abcd/tree")
    scratch.host(f"touch -d '1 minute ago' {scratch.state}/workspaces/*")
    scratch.chimera("workspace", "prune")
    assert scratch.workspaces() == [kept]


def test_a_name_is_free_again_if_its_taker_died_before_the_manifest(scratch):
    scratch.run("touch first", "--name", "other")
    scratch.host(f"cd {scratch.state}; mkdir -p workspaces/0123abcd/tree; ln -s 0123abcd names/job")
    taker = os.open(scratch.state / "workspaces/0123abcd", os.O_RDONLY)
    fcntl.flock(taker, fcntl.LOCK_EX)
    assert "is taken" in scratch.run("true", "--name", "job", status=125).stderr
    os.close(taker)
    scratch.run("touch made", "--name", "job")
    assert scratch.run("ls", "-w", "job").stdout == "made\n"
