"""The descriptors that a command is given, made safe to give.

A descriptor leads to the host's own file, past the view. Through one that was opened only for
reading, its owner could still chmod or truncate the file. So such a file is opened a second
time, through a read-only mount, and the guest gets that.
"""

from __future__ import annotations

import fcntl
import os
import stat
from collections.abc import Mapping

from chimera.errors import SetupError
from chimera.isolation import steps as plan
from chimera.isolation.steps import Step
from chimera.linux import abi

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


class Streams:
    def __init__(self, fds: Mapping[int, int]) -> None:
        """`fds` maps each of the guest's descriptors to one of this process."""
        self._given = dict(fds)
        self._reopened: dict[int, int] = {}
        self._paths: dict[int, tuple[bytes, int, bool]] = {}
        self.outputs: list[int] = []
        """Those open for writing, which the guest may open again as /dev/stdout and the like."""
        self.terminal: bytes | None = None
        for number, fd in fds.items():
            self._examine(number, fd)

    def _examine(self, number: int, fd: int) -> None:
        status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
        if stat.S_ISDIR(status.st_mode) or flags & os.O_PATH:
            raise SetupError(
                f"descriptor {number} is a directory or a bare path, which would lead out of the "
                "sandbox; redirect it from a file"
            )
        writes = flags & os.O_ACCMODE != os.O_RDONLY
        path = os.readlink(b"/proc/self/fd/%d" % fd)
        if not path.startswith(b"/"):  # a pipe, a socket, or something else with no file behind it
            return
        if writes:
            self.outputs.append(fd)
        if os.isatty(fd):
            if self.terminal is None and path != b"/dev/ptmx" and _is_at(path, status):
                self.terminal = path
            return
        owned = os.geteuid() in (0, status.st_uid)
        if stat.S_ISREG(status.st_mode):
            exposed = not writes and (owned or os.access(path, os.W_OK))
        elif stat.S_ISFIFO(status.st_mode):
            exposed = owned and flags & os.O_ACCMODE != os.O_WRONLY
        else:
            exposed = owned
        if exposed and _is_at(path, status) and not path.startswith(b"/proc/"):
            self._paths[number] = (path, flags & _KEPT_FLAGS, stat.S_ISFIFO(status.st_mode))

    def steps(self) -> list[Step]:
        """For init, while it still sees the host."""
        steps = []
        read_only = abi.words(abi.MS_RDONLY, 0, 0, 0)
        again = b"/proc/self/fd/%d" % plan.FD_A
        for number, (path, flags, is_fifo) in self._paths.items():
            clone = abi.OPEN_TREE_CLONE | os.O_CLOEXEC
            steps += [
                Step("open_tree", abi.AT_FDCWD, path, clone, into=plan.FD_A),
                Step("mount_setattr", plan.FD_A, b"", abi.AT_EMPTY_PATH, read_only, 32),
                plan.open_as(plan.FD_B, again, flags | os.O_NOCTTY | os.O_NONBLOCK),
                Step("fcntl", plan.FD_B, fcntl.F_SETFL, flags),
                plan.send(f"stream {number}", plan.FD_B),
            ]
            if is_fifo:
                # poll reports a hang-up only to a reader that has seen a writer come.
                writer = plan.open_as(plan.FD_B, again, os.O_WRONLY | os.O_NONBLOCK)
                writer.tolerate = plan.TOLERATE_ANY
                steps += [writer, Step("close", plan.FD_B)]
        return steps

    def adopt(self, descriptors: Mapping[str, int]) -> dict[int, int]:
        """What to give the guest, now that `steps` have sent their descriptors."""
        given = dict(self._given)
        for number in filter(lambda number: f"stream {number}" in descriptors, self._paths):
            fd, original = descriptors[f"stream {number}"], self._given[number]
            if not os.path.samestat(os.fstat(fd), os.fstat(original)):
                raise SetupError(f"the file behind descriptor {number} was replaced; try again")
            given[number] = fd
            if stat.S_ISREG(os.fstat(fd).st_mode):
                self._reopened[number] = fd
                _follow(original, fd)
        return given

    @property
    def followed(self) -> list[int]:
        """The descriptors that must stay open until `finish`."""
        return [end for number, new in self._reopened.items() for end in (new, self._given[number])]

    def finish(self) -> None:
        """Whoever reads the file next goes on where the guest stopped."""
        for number, fd in self._reopened.items():
            _follow(fd, self._given[number])
        self._reopened.clear()


def _is_at(path: bytes, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False


def _follow(leader: int, follower: int) -> None:
    os.lseek(follower, os.lseek(leader, 0, os.SEEK_CUR), os.SEEK_SET)
