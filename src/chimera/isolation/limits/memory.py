"""--mem where there is no cgroup for it: adds up what guests really use, and kills the largest.

Use is what the kernel could not drop: anonymous and shared pages, in memory or in swap, page
tables, memfds, and the files of the sandbox's own tmpfs mounts. Each page counts once. But of a
process that is not dumpable, shared pages count in full, and memfds not at all.
"""

import os
from collections.abc import Callable

from chimera.isolation.limits import guests as processes
from chimera.isolation.limits import hits
from chimera.isolation.limits.guests import Census, Guest
from chimera.isolation.limits.hits import LimitHits
from chimera.linux import host

_KILLED_BY_NOW = 1 << (9 - 1)  # SIGKILL in a mask of pending signals


def _read(guest: Guest, name: bytes) -> bytes:
    try:
        return host.read(guest.directory + b"/" + name)
    except OSError:
        return b""


def _total(table: bytes, *names: bytes) -> int:
    """The sum of some of the lines `Name: 12 kB`, in bytes."""
    rests = (table.partition(b"\n" + name + b":")[2] for name in names)
    return 1024 * sum(int(rest.split(None, 1)[0]) for rest in rests if rest)


def _is_dying(status: bytes) -> bool:
    pending = status.partition(b"\nShdPnd:")[2].split(None, 1)
    return bool(pending and int(pending[0], 16) & _KILLED_BY_NOW)


def _borrows_memory(guest: Guest) -> bool:
    """A child of vfork shows all of its parent's memory as its own, while the parent waits."""
    parent = processes.look_up(guest.parent) if guest.is_fork else None
    threads = map(processes.look_up, parent.thread_ids() if parent else ())
    return any(thread and thread.state == b"D" for thread in threads)


class MemoryWatch:
    """Polls the guests' use of memory."""

    def __init__(
        self, limit: int, census: Census, limit_hits: LimitHits, end: Callable[[], None]
    ) -> None:
        self._limit, self._hits, self._end = limit, limit_hits, end
        self._mounts = [os.open(path, os.O_PATH) for path in census.own_mounts(b"tmpfs")[1]]
        self._devices = {os.fstat(fd).st_dev for fd in self._mounts}
        probe = host.memory_file("probe")
        self._memfd_device = os.fstat(probe).st_dev
        os.close(probe)
        self.is_suspicious = False
        """The last look found too much, and the next is to confirm that."""

    def close(self) -> None:
        while self._mounts:
            os.close(self._mounts.pop())

    def poll(self, guests: list[Guest]) -> None:
        statuses = {guest: _read(guest, b"status") for guest in guests if guest.is_alive}
        statuses = {guest: status for guest, status in statuses.items() if not _is_dying(status)}
        held = {guest: self._memfds(guest) for guest in statuses}
        memfds = {inode: size for each in held.values() for inode, size in each.items()}
        mounted = sum((s.f_blocks - s.f_bfree) * s.f_frsize for s in map(os.fstatvfs, self._mounts))
        in_files = mounted + sum(memfds.values())
        # These figures cost nothing, but count a shared page in every process that has it.
        uses = {
            guest: _total(status, b"RssAnon", b"RssShmem", b"VmSwap", b"VmPTE")
            for guest, status in statuses.items()
        }
        if in_files + sum(uses.values()) > self._limit:
            uses = {
                guest: self._share(guest, statuses[guest], uses[guest], memfds) for guest in uses
            }
        total = in_files + sum(uses.values())
        # Processes are read one after another, so a fork or an exit can make a page count twice.
        was_suspicious, self.is_suspicious = self.is_suspicious, total > self._limit
        if not (was_suspicious and self.is_suspicious):
            return
        self.is_suspicious = False
        if mounted >= self._limit:  # No kill would free that.
            self._hits.add("mem", total, hits.ENDED)
            self._end()
        elif max(uses, key=lambda guest: uses[guest] + sum(held[guest].values())).kill():
            self._hits.add("mem", total, hits.KILLED)

    def _memfds(self, guest: Guest) -> dict[int, int]:
        try:
            return {
                status.st_ino: status.st_blocks * 512
                for _, status in guest.nameless_files()
                if status.st_dev == self._memfd_device
            }
        except PermissionError:
            return {}

    def _share(self, guest: Guest, status: bytes, at_most: int, memfds: dict[int, int]) -> int:
        """Its share of the pages that it maps, but for those of files that are counted whole."""
        if _borrows_memory(guest):
            return 0
        rollup = _read(guest, b"smaps_rollup")
        if b"\nPss_Anon:" not in rollup:  # It has just ended, is not dumpable, or Linux is old.
            return at_most if b"\nRssAnon:" in _read(guest, b"status") else 0
        shared = _total(rollup, b"Pss_Shmem")
        if shared:
            shared = max(shared - self._mapped_of_files(_read(guest, b"smaps"), memfds), 0)
        return shared + _total(rollup, b"Pss_Anon", b"SwapPss") + _total(status, b"VmPTE")

    def _mapped_of_files(self, smaps: bytes, memfds: dict[int, int]) -> int:
        total, is_counted = 0, False
        for line in smaps.split(b"\n"):
            if line.startswith(b"Pss:"):
                total += 1024 * int(line.split()[1]) if is_counted else 0
            elif line and not line[:1].isupper():
                numbers, inode = line.split(None, 5)[3:5]
                device = os.makedev(*(int(number, 16) for number in numbers.split(b":")))
                is_memfd = device == self._memfd_device and int(inode) in memfds
                is_counted = is_memfd or device in self._devices
        return total
