"""Puts a sandbox's processes in a cgroup that only root can enter, and removes it.

It is a child of the cgroup that they are in, so every limit that held them still does. The daemon
takes its place from /proc, and never from a client.
"""

import errno
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple, Self

from chimera import paths, text
from chimera.errors import SetupError, UsageError
from chimera.guard.protocol import Peer
from chimera.linux import host, mounts

PREFIX = b"chimera-guard-"

_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_MAX_ROUNDS, _MAX_SECONDS = 64, 10


class ProcessStatus(NamedTuple):
    """What /proc/PID/status says of a process's parent and rights."""

    parent: int
    uids: frozenset[int]
    gids: frozenset[int]
    capabilities: int
    no_new_privs: bool

    @classmethod
    def parse(cls, status: bytes) -> Self:
        # The first line is a name of the process's own choosing.
        fields = dict(line.partition(b":")[::2] for line in status.split(b"\n")[1:])
        uids, gids = (frozenset(map(int, fields[name].split())) for name in (b"Uid", b"Gid"))
        capabilities, no_new_privs = int(fields[b"CapPrm"], 16), bool(int(fields[b"NoNewPrivs"]))
        return cls(int(fields[b"PPid"]), uids, gids, capabilities, no_new_privs)

    def may_be_ruled_by(self, uid: int) -> bool:
        """A rule could mislead a program that has more rights than the user, or can get them."""
        is_plain = len(self.gids) == 1 and not self.capabilities and self.no_new_privs
        return uid == 0 or (self.uids == {uid} and is_plain)


def look_up(pid: int) -> ProcessStatus | None:
    try:
        return ProcessStatus.parse(host.read(b"/proc/%d/status" % pid))
    except (FileNotFoundError, ProcessLookupError):
        return None


def mount_point() -> bytes:
    for mount in mounts.current().values():
        if mount.kind == b"cgroup2" and mount.root == paths.ROOT:
            return mount.point
    raise SetupError("the guard needs cgroup v2; run `mount -t cgroup2 cgroup2 /sys/fs/cgroup`")


def of(pid: int, top: bytes) -> bytes:
    path = (b"\n" + host.read(b"/proc/%d/cgroup" % pid)).rpartition(b"\n0::")[2][:-1]
    if not paths.is_normal(path):
        raise UsageError("that process is outside the guard's cgroup namespace")
    return (top + path).rstrip(b"/")


def check_claim(peer: Peer, init: int) -> None:
    """The answer is the same whether or not the process exists."""
    process = look_up(init)
    keeper = process and look_up(process.parent)
    if not (process and keeper and keeper.parent == peer.pid and process.may_be_ruled_by(peer.uid)):
        raise UsageError(f"process {init} is not the init of a sandbox that you have started")
    # The programs take a path from the root of the mount namespace.
    if os.readlink(b"/proc/%d/root" % init) != paths.ROOT:
        raise UsageError("it cannot rule the paths of a sandbox that was started in a chroot")


class Cgroup:
    """One of the guard's cgroups, held open since its parent's owner could reuse the name."""

    def __init__(self, path: bytes) -> None:
        self.path = path
        self._fd = os.open(path, _DIRECTORY)
        status = os.fstat(self._fd)
        self.id = status.st_ino
        if status.st_uid:
            os.close(self._fd)
            raise UsageError(f"the cgroup {text.show(path)} is not root's")

    @classmethod
    def below(cls, parent: bytes) -> Self:
        path = parent + b"/" + PREFIX + os.urandom(8).hex().encode()
        os.mkdir(path, 0o755)
        made = cls(path)
        try:
            made._write(b"cgroup.max.descendants", 0)
        except OSError:
            made.remove()
            raise
        return made

    def _file(self, name: bytes) -> bytes:
        return b"/proc/self/fd/%d/%s" % (self._fd, name)

    def _write(self, name: bytes, number: int) -> None:
        fd = os.open(self._file(name), os.O_WRONLY)
        try:
            os.write(fd, b"%d" % number)
        finally:
            os.close(fd)

    def members(self, directory: bytes = b".") -> list[int]:
        listed = host.read(self._file(directory + b"/cgroup.procs")).split()
        return [pid for pid in map(int, listed) if pid]

    @property
    def is_empty(self) -> bool:
        try:
            return b"populated 0" in host.read(self._file(b"cgroup.events"))
        except OSError as error:
            return error.errno in (errno.ENOENT, errno.ENODEV)  # It has been removed.

    def add(self, pid: int) -> None:
        self._write(b"cgroup.procs", pid)

    def gather(self, init: int, uid: int, top: bytes) -> None:
        """Take in init and all below it, which may be forking meanwhile. Init adopts orphans."""
        is_guest = {0: False, init: True}
        moved: set[int] = set()
        deadline = time.monotonic() + _MAX_SECONDS
        for _ in range(_MAX_ROUNDS):
            is_settled = True
            for pid in self.members(b".."):
                if time.monotonic() > deadline:
                    raise UsageError("the sandbox's cgroup has too many processes to go through")
                # One that has gone may have been a guest, and have left a child behind.
                if pid not in moved and (verdict := _descends(pid, is_guest)) is not False:
                    is_settled = False
                    if verdict:
                        self._move(pid, uid, top)
                        moved.add(pid)
            if is_settled:
                if init not in self.members():
                    raise UsageError("the sandbox has ended, or has changed its cgroup")
                return
        raise UsageError("processes come and go too fast in the sandbox's cgroup; try again")

    def _move(self, pid: int, uid: int, top: bytes) -> None:
        """A cgroup takes a process only by its pid, which may be another's by then."""
        before = look_up(pid)
        if not before:
            return
        refusal = UsageError(f"process {pid} is not one that you may rule")
        if not before.may_be_ruled_by(uid):
            raise refusal
        try:
            if of(pid, top) != paths.split(self.path)[0]:
                return  # To take it from elsewhere would free it of the limits there.
            self.add(pid)
        except (FileNotFoundError, ProcessLookupError):
            return
        after = look_up(pid)
        if after and not after.may_be_ruled_by(uid):
            self._put_back(pid)
            raise refusal

    def _put_back(self, pid: int) -> None:
        """Where it was found. Anything else about it, such as its parent, is its user's choice."""
        with suppress(OSError):
            self._write(b"../cgroup.procs", pid)

    def disband(self) -> None:
        """After a failure to gather."""
        for pid in self.members():
            self._put_back(pid)

    def remove(self) -> None:
        """The kernel refuses while a process is left. Either way it is no longer held."""
        with suppress(OSError):
            if os.path.samestat(os.lstat(self.path), os.fstat(self._fd)):
                os.rmdir(self.path)
        self.close()

    def close(self) -> None:
        os.close(self._fd)


def _descends(pid: int, is_guest: dict[int, bool]) -> bool | None:
    """None if it or an ancestor has just gone. `is_guest` keeps what is found."""
    ancestry: set[int] = set()
    while pid not in is_guest:
        process = look_up(pid)
        if process is None or pid in ancestry:
            return None
        ancestry.add(pid)
        pid = process.parent
    is_guest.update(dict.fromkeys(ancestry, is_guest[pid]))
    return is_guest[pid]


def populated(top: bytes) -> set[int]:
    """The ids of an earlier daemon's cgroups that still have a process."""
    found = set()
    for cgroup in existing(top):
        if not cgroup.is_empty:
            found.add(cgroup.id)
        cgroup.close()
    return found


def existing(top: bytes) -> Iterator[Cgroup]:
    """Those that an earlier daemon has made."""
    pending = [top]
    while pending:
        directory = pending.pop()
        try:
            with os.scandir(directory) as entries:
                pending += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
            if paths.split(directory)[1].startswith(PREFIX):
                yield Cgroup(directory)
        except (OSError, UsageError):
            pass  # It has gone, or is some user's own.
