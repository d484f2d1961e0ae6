"""Finds a sandbox's processes, and what they hold open, in the host's /proc."""

import os
import stat
from collections.abc import Iterator
from signal import SIGKILL
from typing import NamedTuple

from chimera import paths
from chimera.errors import SetupError
from chimera.linux import host, mounts

_FORKED_WITHOUT_EXEC = 0x40


class Guest(NamedTuple):
    """One process of a sandbox, as /proc/PID/stat had it."""

    pid: int
    parent: int
    state: bytes
    threads: int
    start_time: int
    is_fork: bool
    """It has executed no program of its own yet."""

    @property
    def is_alive(self) -> bool:
        return self.state != b"Z" or self.threads > 1

    def thread_ids(self) -> list[int]:
        try:
            return list(map(int, os.listdir(b"/proc/%d/task" % self.pid)))
        except OSError:
            return []

    @property
    def directory(self) -> bytes:
        """A process whose first thread has ended shows its memory and files only in the others."""
        others = (
            [each for each in self.thread_ids() if each != self.pid] if self.state == b"Z" else []
        )
        return b"/proc/%d" % self.pid + (b"/task/%d" % others[0] if others else b"")

    def kill(self) -> bool:
        now = look_up(self.pid)
        try:
            if now and now.start_time == self.start_time:
                os.kill(self.pid, SIGKILL)
                return True
        except (ProcessLookupError, PermissionError):
            pass
        return False

    def nameless_files(self) -> Iterator[tuple[bytes, os.stat_result]]:
        """Its descriptors of memfds and deleted files. PermissionError if it is not dumpable."""
        directory = self.directory + b"/fd/"
        try:
            numbers = os.listdir(directory)
        except (FileNotFoundError, ProcessLookupError):
            return
        for number in numbers:
            try:
                # Only such a file is worth a stat, which on a network mount can hang.
                if not os.readlink(directory + number).endswith(b" (deleted)"):
                    continue
                status = os.stat(directory + number)
            except OSError:
                continue
            if stat.S_ISREG(status.st_mode) and not status.st_nlink:
                yield directory + number, status

    def writable_descriptors(self) -> Iterator[bytes]:
        """Their links, whose mode is the descriptor's. None if it is not dumpable."""
        directory = self.directory + b"/fd/"
        try:
            numbers = os.listdir(directory)
        except OSError:
            return
        for number in numbers:
            try:
                if os.lstat(directory + number).st_mode & stat.S_IWUSR:
                    yield directory + number
            except OSError:
                continue


def is_in_workspace(link: bytes, workspace: bytes, overlays: set[int]) -> bool:
    """For a descriptor's link. `overlays` has the ids of the sandbox's own mounts."""
    try:
        if paths.within(os.readlink(link), workspace):
            return True
        facts = host.read(link.replace(b"/fd/", b"/fdinfo/"))
    except OSError:
        return False
    return int(facts.partition(b"mnt_id:")[2].split()[0]) in overlays


def look_up(pid: int) -> Guest | None:
    try:
        fields = host.stat_fields(pid)
        is_fork = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
        return Guest(pid, int(fields[1]), fields[0], int(fields[17]), int(fields[19]), is_fork)
    except (OSError, IndexError):
        return None


class Census:
    """The keeper or init adopts every orphan, so the guests are init's descendants."""

    def __init__(self, keeper: int) -> None:
        self._keeper = keeper
        # By inode too, which is new when a pid is used again. A stranger never becomes a guest.
        self._outsiders: set[tuple[str, int]] = set()

    def check(self) -> None:
        """Before the first command, when the keeper's one child is init."""
        if not self._descendants():
            raise SetupError(
                "this host's /proc hides the sandbox's processes (is it mounted with hidepid?), "
                "so their use cannot be watched; run in a delegated cgroup, or drop the limits"
            )

    def take(self) -> list[Guest]:
        return [guest for guest in self._descendants() if guest.parent != self._keeper]

    def _descendants(self) -> list[Guest]:
        with os.scandir("/proc") as entries:
            listed = {(entry.name, entry.inode()) for entry in entries if entry.name.isdigit()}
        self._outsiders &= listed
        children: dict[int, list[Guest]] = {}
        keys = {int(key[0]): key for key in listed - self._outsiders}
        pending = list(keys.keys() - {self._keeper})
        while pending:
            gone = []
            for pid in pending:
                if found := look_up(pid):
                    children.setdefault(found.parent, []).append(found)
                else:
                    gone.append(pid)
            # Their parent has ended meanwhile, so another look shows who adopted them.
            pending = [child.pid for pid in gone for child in children.pop(pid, ())]

        def below(pids: list[int]) -> list[Guest]:
            found = [child for pid in pids for child in children.pop(pid, ())]
            for each in found:
                found += children.pop(each.pid, ())
            return found

        ours = below([self._keeper])
        # One whose parent cannot be seen is neither.
        known = [0, *(int(name) for name, _ in self._outsiders)] if children else []
        self._outsiders.update(keys[each.pid] for each in below(known))
        return ours

    def own_mounts(self, kind: bytes) -> tuple[set[int], list[bytes]]:
        """Of the file systems of a kind that only the sandbox has: mount ids, and paths to each."""
        hosts = {row[2] for row in mounts.table(host.read(b"/proc/self/mountinfo"))}
        table = host.read(b"/proc/%d/mountinfo" % self._keeper)
        own = {
            mount.device: b"/proc/%d/root%s" % (self._keeper, point)
            for point, mount in mounts.parse(table).items()
            if mount.kind == kind and mount.device not in hosts and b"rw" in mount.options
        }
        return {int(row[0]) for row in mounts.table(table) if row[2] in own}, list(own.values())
