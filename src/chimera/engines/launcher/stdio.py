"""The descriptors that a command is given, made safe to give.

A descriptor leads to the host's own file, past the view. Through one that was opened only for
reading, its owner could still chmod or truncate the file. So such a file is opened a second
time, through a read-only mount, and the guest gets that.
"""

import fcntl
import os
import stat
from collections.abc import Mapping

from chimera.engines.launcher.channel import Launcher
from chimera.errors import SetupError
from chimera.isolation import namespaces
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import FD_A, FD_B, TOLERATE_ANY, Step, open_as, send
from chimera.linux import abi
from chimera.linux.loop import Loop

_KEPT_FLAGS = os.O_ACCMODE | os.O_APPEND | os.O_NONBLOCK


class Stdio:
    """One command's descriptors, from their examination to the command's end."""

    def __init__(self, fds: Mapping[int, int]) -> None:
        """`fds` maps each of the guest's descriptors to one of this process."""
        self._given = dict(fds)
        self._until_spawned: list[int] = []
        self._until_closed: list[int] = []
        self._offsets: list[tuple[int, int]] = []
        """Each file that was opened again: the guest's descriptor, and the caller's."""
        self._paths: dict[int, tuple[bytes, int, bool]] = {}
        self.outputs: list[int] = []
        """Those open for writing, which the guest may open again as /dev/stdout and the like."""
        self.terminal: bytes | None = None
        for number, fd in fds.items():
            self._examine(number, fd)

    def _examine(self, number: int, fd: int) -> None:
        status, flags = os.fstat(fd), fcntl.fcntl(fd, fcntl.F_GETFL)
        writes = flags & os.O_ACCMODE != os.O_RDONLY
        path = os.readlink(b"/proc/self/fd/%d" % fd)
        if not path.startswith(b"/"):  # a pipe, a socket, or something else with no file behind it
            return
        if writes:
            self.outputs.append(fd)
        if os.isatty(fd):
            if self.terminal is None and path != b"/dev/ptmx" and _is_same_file(path, status):
                self.terminal = path
            return
        owned = os.geteuid() in (0, status.st_uid)
        if stat.S_ISREG(status.st_mode):
            exposed = not writes and (owned or os.access(path, os.W_OK))
        elif stat.S_ISFIFO(status.st_mode):
            exposed = owned and flags & os.O_ACCMODE != os.O_WRONLY
        else:
            exposed = owned
        if exposed and _is_same_file(path, status) and not path.startswith(b"/proc/"):
            self._paths[number] = (path, flags & _KEPT_FLAGS, stat.S_ISFIFO(status.st_mode))

    def steps(self) -> list[Step]:
        """For a process that still sees the host's mounts."""
        steps = []
        read_only = abi.words(abi.MS_RDONLY, 0, 0, 0)
        again = b"/proc/self/fd/%d" % FD_A
        for number, (path, flags, is_fifo) in self._paths.items():
            clone = abi.OPEN_TREE_CLONE | os.O_CLOEXEC
            steps += [
                Step("open_tree", abi.AT_FDCWD, path, clone, into=FD_A),
                Step("mount_setattr", FD_A, b"", abi.AT_EMPTY_PATH, read_only, 32),
                open_as(FD_B, again, flags | os.O_NOCTTY | os.O_NONBLOCK),
                Step("fcntl", FD_B, fcntl.F_SETFL, flags),
                send(f"stream {number}", FD_B),
            ]
            if is_fifo:
                # poll reports a hang-up only to a reader that has seen a writer come.
                writer = open_as(FD_B, again, os.O_WRONLY | os.O_NONBLOCK, tolerate=TOLERATE_ANY)
                steps += [writer, Step("close", FD_B)]
        return steps

    def adopt(self, descriptors: dict[str, int]) -> dict[int, int]:
        """What to give the guest. Takes over the descriptors that `steps` have sent."""
        given = dict(self._given)
        sent = {n: descriptors.pop(f"stream {n}") for n in given if f"stream {n}" in descriptors}
        self._until_spawned += sent.values()
        for number, fd in sent.items():
            status, original = os.fstat(fd), given[number]
            if not os.path.samestat(status, os.fstat(original)):
                raise SetupError(f"the file behind descriptor {number} was replaced; try again")
            given[number] = fd
            if stat.S_ISREG(status.st_mode):
                _copy_offset(original, fd)
                self._offsets.append((self._hold(fd), self._hold(original)))
        self.outputs = [self._hold(fd) for fd in self.outputs]
        return given

    def _hold(self, fd: int) -> int:
        """A descriptor of the same file that lasts until `close`, and keeps no named pipe open."""
        is_fifo = stat.S_ISFIFO(os.fstat(fd).st_mode)
        held = os.open(b"/proc/self/fd/%d" % fd, os.O_PATH) if is_fifo else os.dup(fd)
        self._until_closed.append(held)
        return held

    def spawned(self) -> None:
        """A pipe's other end must see it close when the command does."""
        while self._until_spawned:
            os.close(self._until_spawned.pop())

    def close(self) -> None:
        """Whoever reads a file next goes on where the guest stopped."""
        self.spawned()
        while self._offsets:
            _copy_offset(*self._offsets.pop())
        while self._until_closed:
            os.close(self._until_closed.pop())


class StdioReopener:
    """Carries out `Stdio.steps` for commands that come when the sandbox is up.

    That takes the host's mounts, which the sandbox's own processes have left behind. So it is done
    by a second launcher, which is started when it is first needed.
    """

    def __init__(self, loop: Loop, spec: SandboxSpec) -> None:
        self._loop, self._spec = loop, spec
        self._launcher: Launcher | None = None

    def reopen(self, stdio: Stdio) -> dict[str, int]:
        steps = stdio.steps()
        if not steps:
            return {}
        steps.append(Step("close_range", FD_A, FD_B, 0))
        if self._launcher:
            try:
                return self._launcher.run(steps)
            except SetupError:  # The host may have mounted something since.
                self.close()
        self._launcher = Launcher(self._loop)
        self._launcher.run(namespaces.enter(self._spec.host, self._spec.lacking, own_network=False))
        return self._launcher.run(steps)

    def close(self) -> None:
        if self._launcher:
            launcher, self._launcher = self._launcher, None
            launcher.close()


def _is_same_file(path: bytes, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except OSError:
        return False


def _copy_offset(source: int, target: int) -> None:
    os.lseek(target, os.lseek(source, 0, os.SEEK_CUR), os.SEEK_SET)
