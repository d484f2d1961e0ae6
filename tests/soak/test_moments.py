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

# Just when the folder has been emptied, a guest writes to it.
LATECOMER = """\
import os, sys
from chimera import cli
from chimera.engines.kernel import mover

is_killed, imitate = sys.argv.pop(1) == "kill", mover.imitate_folder

def interfering(view, source, *rest):
    mover.imitate_folder = imitate
    for name in ("file", "new"):
        os.write(os.open(name, os.O_WRONLY | os.O_CREAT, dir_fd=view.at(source)), b"late\\n")
    if is_killed:
        os.kill(os.getpid(), 9)
    imitate(view, source, *rest)

mover.imitate_folder = interfering
cli.main()
"""


@pytest.mark.parametrize("in_process", ["dispatch"], indirect=True)
def test_a_guests_rename_waits_for_the_supervisors(in_process):
    world = in_process
    world.write({"file": "mine\n"})
    world.run("echo other > new", "--name", "work")
    script = "mv file new & until grep -q mine new; do :; done; mv new newer"
    argv = [*world.launcher("-w", "work")[1:], "bash", "-c", script]
    world.call([sys.executable, "-c", MEDDLED_WITH, *argv], status=-9)
    assert world.run("grep -l mine *", "-w", "work").stdout == "new\n"


@pytest.mark.parametrize("in_process", ["dispatch"], indirect=True)
@pytest.mark.parametrize("target", ["free", "taken"])
def test_a_killed_rename_leaves_one_name(in_process, target):
    world = in_process
    world.write({"file": "mine\n", "taken": "other\n"})
    world.run("touch file", "--name", "start")
    for step in itertools.count(1):
        world.chimera("workspace", "branch", "start", "--name", name := f"step{step}")
        argv = [*world.launcher("-w", name)[1:], "mv", "file", target]
        done = world.call([sys.executable, "-c", KILLED_BEFORE_STEP, str(step), *argv], status=None)
        assert world.run("grep -l mine *", "-w", name).stdout in ("file\n", f"{target}\n")
        if done.returncode != -9:
            break
    assert (done.returncode, step > 2) == (0, True)


@pytest.mark.parametrize(("end", "status", "folder"), [("finish", 0, "b"), ("kill", -9, "a")])
def test_a_folder_that_is_written_to_while_it_moves(kernel, end, status, folder):
    kernel.write({"a/file": "early\n"})
    argv = [*kernel.launcher("--name", "job")[1:], "mv", "a", "b"]
    kernel.call([sys.executable, "-c", LATECOMER, end, *argv], status=status)
    look = f"ls -A; cd {folder}; cat file new file.displaced-*"
    assert kernel.run(look, "-w", "job").stdout.split() == [folder, "late", "late", "early"]


def test_prune_takes_a_workspace_that_never_got_its_manifest(world):
    kept = world.run("touch made").id
    world.host(f"cd {world.state}/workspaces; rm {kept}/manifest.json; mkdir -p 0123abcd/tree")
    world.host(f"touch -d '1 minute ago' {world.state}/workspaces/*")
    world.chimera("workspace", "prune")
    assert world.workspaces() == [kept]


def test_a_name_is_free_again_if_its_taker_died_before_the_manifest(world):
    world.run("touch first", "--name", "other")
    world.host(f"cd {world.state}; mkdir -p workspaces/0123abcd/tree; ln -s 0123abcd names/job")
    taker = os.open(world.state / "workspaces/0123abcd", os.O_RDONLY)
    fcntl.flock(taker, fcntl.LOCK_EX)
    assert "is taken" in world.run("true", "--name", "job", status=125).stderr
    os.close(taker)
    world.run("touch made", "--name", "job")
    assert world.run("ls", "-w", "job").stdout == "made\n"
