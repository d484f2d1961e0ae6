"""What several of these tests need."""

import os
import stat
import subprocess
from contextlib import contextmanager

from support.scratch import CHIMERA, eventually, snapshot

LINES = "".join(f"line {number}\n" for number in range(1, 10))


def picture(root):
    """A snapshot with the times of files alone, and with which names are one file."""
    found = snapshot(root, times=False)
    names = {}
    for name in sorted(found):
        try:
            status = os.lstat(os.path.join(root, name))
        except PermissionError:
            continue
        if stat.S_ISREG(status.st_mode):
            first = names.setdefault(status.st_ino, name)
            found[name].update(mtime=status.st_mtime_ns, first_name=first)
    return found


def read(scratch, name):
    return (scratch.project / name).read_text()


def path_of(scratch, workspace):
    return scratch.state / "workspaces" / workspace


def undo(scratch, workspace, **options):
    return scratch.chimera("workspace", "undo", workspace, **options)


def refused(scratch, workspace, *arguments, command="apply"):
    """The words of a command that must fail and leave the host alone."""
    before = scratch.snapshot()
    words = scratch.chimera("workspace", command, workspace, *arguments, status=1).stderr
    assert scratch.snapshot() == before
    return words


class Guest:
    """A sandboxed shell that runs one line at a time, so that the host can act in between."""

    def __init__(self, scratch, process):
        self._scratch_host, self.process = scratch, process
        self.id = self.do("true")

    def do(self, line):
        self.process.stdin.write(f"{{ {line}; }} > /dev/null\necho $CHIMERA_WORKSPACE\n")
        self.process.stdin.flush()
        said = self.process.stdout.readline()
        assert said, "the guest has ended"
        return said.strip()

    def wait_for_survey(self):
        saved = path_of(self._scratch_host, self.id) / "witness.jsonl"
        eventually(lambda: '/"]\n' in saved.read_text())  # a directory's list of names

    def wait_for_base(self, name):
        saved = path_of(self._scratch_host, self.id) / "bases.jsonl"
        eventually(lambda: saved.exists() and f'/{name}"' in saved.read_text())


@contextmanager
def running(scratch, *flags, cwd=None):
    with subprocess.Popen(
        [CHIMERA, "run", *flags, "bash", "-e"],
        cwd=cwd or scratch.project,
        env=scratch.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    ) as process:
        yield Guest(scratch, process)
    assert process.returncode in (0, -9)
