"""--disk: measures the workspace, and ends a sandbox that outgrows it.

No kernel quota is open to an ordinary user. Adding up the tree is slow, but asking the file system
for its free space is not, so a drop in that is what sets off a count. Others free space too, which
could hide the drop, so the tree is also counted now and then.
"""

import errno
import os
import stat
import time
from collections.abc import Callable, Iterator
from struct import pack

from chimera import paths
from chimera.isolation import bpf, seccomp
from chimera.isolation.limits import hits
from chimera.isolation.limits.guests import Census, is_in_workspace
from chimera.isolation.limits.hits import LimitHits
from chimera.isolation.spec import SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux import abi, dirfd
from chimera.workspace import store
from chimera.workspace.store import WorkspaceDir

MIN_ENTRY_SIZE = 4096
"""What a name counts for, however empty its file."""
_CLEANUP_ALLOWANCE = 256 * 1024
_SLICE = 0.01
_REST_PER_WORK = 20
_ENTRIES_A_STEP = 256
_RLIMIT_FSIZE = 1
_FREES_SPACE = 0x02 | 0x08  # FALLOC_FL_PUNCH_HOLE, FALLOC_FL_COLLAPSE_RANGE
_IF_ABOVE = 0x25


def steps(spec: SandboxSpec, limit: int) -> list[Step]:
    """One fallocate could take the whole disk between two looks, so a larger one is refused.

    RLIMIT_FSIZE does that too, but also cuts short writes to the caller's files and below --rw.
    """
    if seccomp.FILTERS in spec.lacking:
        rlimit = Step(
            "prlimit64", 0, _RLIMIT_FSIZE, abi.words(limit, limit), 0, tolerate=errno.EPERM
        )
        return [] if spec.policy.sources("rw") else [rlimit]
    number, mode, length = 0, 24, 40  # in struct seccomp_data
    program = (
        (bpf.LOAD, 0, 0, number),
        (bpf.IF_EQUAL, 0, 8, abi.SYSCALLS["fallocate"]),
        (bpf.LOAD, 0, 0, mode),
        (bpf.IF_ANY_BIT, 6, 0, _FREES_SPACE),
        (bpf.LOAD, 0, 0, length + 4),
        (_IF_ABOVE, 3, 0, limit >> 32),
        (bpf.IF_EQUAL, 0, 3, limit >> 32),
        (bpf.LOAD, 0, 0, length),
        (_IF_ABOVE, 0, 1, limit & 0xFFFFFFFF),
        (bpf.RETURN, 0, 0, bpf.ERRNO | errno.EDQUOT),
        (bpf.RETURN, 0, 0, bpf.ALLOW),
    )
    code = b"".join(pack("HBBI", *each) for each in program)
    return [
        Step("prctl", abi.PR_SET_NO_NEW_PRIVS, 1),
        *seccomp.install(code, spec.host.kernel, listening=False),
    ]


class DiskWatch:
    """Counts the workspace in slices, so that guests' calls are served meanwhile."""

    def __init__(
        self,
        limit: int,
        workspace: WorkspaceDir,
        census: Census,
        limit_hits: LimitHits,
        end: Callable[[], None],
    ) -> None:
        self._limit, self._workspace, self._census = limit, workspace, census
        self._hits, self._end = limit_hits, end
        self._overlays = census.own_mounts(b"overlay")[0]
        self._ceiling = 1 << 63
        self._used = self._free = self._sum = 0
        """As of the last count; and how far the present one has got."""
        self._unseen_since: tuple[int, int] | None = None
        self._due = self._cost = 0.0
        self._count: Iterator[None] | None = None
        self.is_urgent = False
        for _ in self._counting():
            pass

    def _free_space(self) -> int:
        status = os.fstatvfs(self._workspace.fd)
        return status.f_bfree * status.f_frsize + status.f_ffree * MIN_ENTRY_SIZE

    def poll(self, *, to_the_end: bool = False) -> None:
        """`to_the_end`: a command is over, and there may be no other look."""
        self.is_urgent = self._used + self._free - self._free_space() > self._ceiling
        if not self._count and (self.is_urgent or time.monotonic() >= self._due):
            self._count, self._cost = self._counting(), 0
        elif to_the_end and not self.is_urgent:
            return
        began = time.monotonic()
        for _ in self._count or ():
            if time.monotonic() > began + _SLICE and not (to_the_end and self.is_urgent):
                self._cost += time.monotonic() - began
                return
        if self._count:
            now = time.monotonic()
            self._due = now + _REST_PER_WORK * (self._cost + now - began)
            self._count, self.is_urgent = None, False

    def _counting(self) -> Iterator[None]:
        free, self._sum = self._free_space(), 0
        seen: set[tuple[int, int]] = set()
        closed: list[bytes] = []
        yield from self._add_names(seen, closed)
        self._add_nameless(seen)
        used = self._sum
        if not closed:
            self._unseen_since = None
        else:
            # What cannot be looked into is taken to hold all that the disk has lost meanwhile.
            self._unseen_since = self._unseen_since or (self._used or used, self._free or free)
            used = max(used, self._unseen_since[0] + self._unseen_since[1] - free)
        if used > self._ceiling:
            self._hits.add("disk", used, hits.ENDED)
            self._end()
        self._used, self._free = used, free
        # A workspace that is too large already has to be entered to be tidied.
        allowed = used + _CLEANUP_ALLOWANCE if used > self._limit else self._limit
        self._ceiling = min(self._ceiling, allowed)

    def _add_names(self, seen: set[tuple[int, int]], closed: list[bytes]) -> Iterator[None]:
        pending = [b"/" + store.TREE, b"/" + store.WORK]
        with dirfd.DirCache(b".", self._workspace.fd) as top:
            while pending and self._sum <= self._ceiling:
                directory = pending.pop()
                try:
                    fd = top.at(directory)
                    for index, name in enumerate(dirfd.names_in(fd), 1):
                        if self._add_name(fd, name, seen):
                            pending.append(paths.join(directory, name))
                        if not index % _ENTRIES_A_STEP:
                            yield
                except PermissionError:
                    if not _is_engines(directory):
                        closed.append(directory)
                except dirfd.MISSING:
                    pass
                except OSError:
                    closed.append(directory)
                yield

    def _add_name(self, directory: int, name: bytes, seen: set[tuple[int, int]]) -> bool:
        """Whether it is a directory."""
        try:
            status = os.stat(name, dir_fd=directory, follow_symlinks=False)
        except FileNotFoundError:
            return False
        identity = (status.st_dev, status.st_ino)
        # A file that is moved during the count can be met twice, like one with two links.
        self._sum += max(0 if identity in seen else status.st_blocks * 512, MIN_ENTRY_SIZE)
        seen.add(identity)
        return stat.S_ISDIR(status.st_mode)

    def _add_nameless(self, seen: set[tuple[int, int]]) -> None:
        inodes = {inode for _, inode in seen}  # An overlay shows its own device.
        for guest in self._census.take():
            try:
                for link, status in guest.nameless_files():
                    if status.st_ino not in inodes and is_in_workspace(
                        link, self._workspace.path, self._overlays
                    ):
                        inodes.add(status.st_ino)
                        self._sum += max(status.st_blocks * 512, MIN_ENTRY_SIZE)
            except PermissionError:
                pass


def _is_engines(directory: bytes) -> bool:
    """The engines keep a few closed directories of their own in `work`."""
    parts = directory.split(b"/")[1:]
    is_overlays = len(parts) == 3 and parts[2] == b"work" and parts[1] != b"spare"
    return parts[0] == store.WORK and (
        is_overlays or parts[1:] in ([b"closed-folder"], [b"dev", b"pts"])
    )
