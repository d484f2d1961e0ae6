"""The move that lets overlayfs rename a host directory is interrupted at every step."""

import errno
import itertools
import sys

import pytest

from support import hosts
from support.scratch import python

# The command line, with a fault before the Nth change that the mover makes.
FAULTY = """\
import errno, os, sys
from chimera import cli
from chimera.engines.kernel import mover
from chimera.linux import calls

fault, left = sys.argv.pop(1), int(sys.argv.pop(1))

def tripping(function):
    def call(*args, **named):
        global left
        if sys._getframe(1).f_globals is vars(mover):
            left -= 1
            if left == 0 and fault == "kill":
                os.kill(os.getpid(), 9)
            if left == 0:
                raise OSError(errno.EIO, "injected")
        return function(*args, **named)
    return call

calls.renameat2 = tripping(calls.renameat2)
for name in ("mkdir", "rmdir", "rename", "utime"):
    setattr(os, name, tripping(getattr(os, name)))
cli.main()
"""
RENAME = python(
    "import os\ntry: os.rename('a', 'n')\nexcept OSError as e: raise SystemExit(e.errno)"
)
LOOK = "find . -mindepth 1 -printf '%p %y %m\\n' | sort; grep -r . . | sort"


@pytest.mark.long
@pytest.mark.parametrize(("fault", "status"), [("kill", -9), ("error", errno.EIO)])
def test_an_interrupted_move_loses_nothing(kernel, fault, status):
    kernel.write(
        dict.fromkeys(["a/one", "a/gone", "a/sealed/two", "a/sealed/deep/three"], "host\n")
    )
    kernel.host("chmod 555 a/sealed")
    work = "echo guest >> a/one; rm a/gone; mkdir a/own; echo guest > a/own/new"
    undisturbed = kernel.run(f"{work}; {LOOK}")
    before, changes = kernel.snapshot(), kernel.diff(undisturbed.id)

    for step in itertools.count(1):
        name = f"step{step}"
        argv = [*kernel.launcher("--name", name)[1:], "bash", "-ec", f"{work}; {RENAME}"]
        done = kernel.call([sys.executable, "-c", FAULTY, fault, str(step), *argv], status=None)
        if done.returncode == 0:
            break
        assert done.returncode == status, done.stderr
        resumed = kernel.run(f"{LOOK}; {RENAME}; mv n a", "-w", name)
        assert resumed.stdout == undisturbed.stdout, name
        assert kernel.diff(name) == changes, name

    assert step > 10
    assert kernel.snapshot() == before


def test_a_move_that_fills_the_disk_is_taken_back(kernel):
    kernel.write({f"a/sub/{n}": bytes([65 + n]) * 300_000 for n in range(10)})
    admin = hosts.small_state_directory(kernel, "2m")
    look = "ls -A . a; cat a/sub/* | cksum"
    done = kernel.run(f"{RENAME} || echo $?; {look}", "--name", "job", status=None)
    assert done.stdout == f"{errno.ENOSPC}\n" + kernel.host(look).stdout
    hosts.enlarge_state_directory(kernel, admin)
    assert kernel.diff("job") == []


# The way is cleared just after the supervisor has looked, as by another guest's rename.
CLEARED_LATE = """\
import os
from chimera import cli
from chimera.linux import abi
from chimera.linux.notify import Listener

proceed = Listener.proceed

def clearing(listener, call):
    if call.number == abi.SYSCALLS["renameat2"]:
        here = f"/proc/{call.thread}/cwd"
        os.unlink(f"{here}/file")
        os.makedirs(f"{here}/absent")
    proceed(listener, call)

Listener.proceed = clearing
cli.main()
"""


@pytest.mark.parametrize(
    ("new", "flags", "error"),
    [
        ("file", 1, errno.EEXIST),
        ("file", 0, errno.ENOTDIR),
        ("absent", 2, errno.ENOENT),
        ("absent/inner", 0, errno.ENOENT),
        ("a/inner", 1, errno.EINVAL),
    ],
)
def test_a_doomed_rename_never_turns_into_exdev(kernel, new, flags, error):
    kernel.write({"a/one": "", "file": ""})
    rename = python(f"""
        import ctypes
        ctypes.CDLL(None, use_errno=True).renameat2(-100, b"a", -100, b"{new}", {flags})
        print(ctypes.get_errno())
    """)
    argv = [*kernel.launcher("--rm")[1:], "bash", "-ec", rename]
    done = kernel.call([sys.executable, "-c", CLEARED_LATE, *argv])
    assert done.stdout == kernel.host(rename).stdout == f"{error}\n"
