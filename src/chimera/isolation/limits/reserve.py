"""Without --disk: ends a sandbox that is about to fill the state directory's file system.

Asking for the free space is cheap, so that is polled. Only when it falls below the reserve is the
workspace counted, to tell whether the sandbox or somebody else has taken it. A file
below --rw or of the caller's output counts only while a guest has it open.
"""

import heapq
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from chimera import paths, text
from chimera.events import EventLog
from chimera.isolation.limits import hits, poll_interval
from chimera.isolation.limits.guests import Census, is_in_workspace
from chimera.linux import dirfd
from chimera.workspace import store
from chimera.workspace.store import WorkspaceDir

_SLICE, _AT_ONCE = 0.01, 0.001
_TIMESTAMP_GRANULARITY = 20_000_000  # nanoseconds; two of the kernel's slowest ticks
_LARGE_TREE = 100_000  # entries
_HINT = "free some space, set CHIMERA_HOME to a larger disk, or allow more with --disk"


class ReserveBounds(NamedTuple):
    """How large the reserve of one resource may be."""

    minimum: int
    maximum: int
    """Between these, the reserve is a twentieth of the file system."""
    harmless: int
    """A sandbox that takes less is never blamed."""


BYTES, INODES = ReserveBounds(256 << 20, 2 << 30, 4 << 20), ReserveBounds(10_000, 100_000, 200)


class Gauge:
    """The reserve of one resource, which is bytes or inodes. It does no I/O."""

    def __init__(self, bounds: ReserveBounds, total: int, free: int, used: int, now: int) -> None:
        self._full = min(max(total // 20, bounds.minimum), bounds.maximum, total // 4)
        self._harmless = bounds.harmless
        self.restart(free, used, now)

    def restart(self, free: int, used: int, now: int) -> None:
        """Of a file system that is nearly full through no fault of its own, a sandbox gets half."""
        self.reserve = min(self._full, free // 2)
        self._free_at_start, self._used_at_start = free, used
        self.roomy_at = now
        """When twice the reserve was last free."""

    def is_low(self, free: int, now: int) -> bool:
        self.reserve = max(self.reserve, min(self._full, free // 2))
        self._free_at_start = max(self._free_at_start, free)
        if free >= 2 * self.reserve:
            self.roomy_at = now
        return free < self.reserve

    def blames(self, free: int, used: int, recent: int) -> bool:
        """`recent` is the part of `used` that has changed since `roomy_at`.

        Growth alone would blame a sandbox that has long been idle, and `recent` alone one that
        touches a large file.
        """
        growth = used - self._used_at_start
        is_active = min(growth, recent) >= max(self.reserve // 2, self._harmless)
        return is_active and 4 * growth >= self._free_at_start - free

    def blames_unfinished(self, free: int, used: int, recent: int) -> bool:
        """For a tree that is too large to count before the rest of the reserve goes."""
        growth = used - self._used_at_start
        return free < self.reserve // 2 and growth >= self.reserve and recent > 0

    def refuses(self, free: int, wanted: int) -> bool:
        return wanted >= self._harmless and free - wanted < self.reserve


class _Usage:
    """The bytes and inodes that a sandbox holds, and those of them that changed after `since`."""

    def __init__(self, since: int) -> None:
        self.since = since
        self.used, self.recent = [0, 0], [0, 0]
        self._seen: set[int] = set()

    def add(self, status: os.stat_result, *, is_open: bool = False) -> None:
        """An overlay shows its own device, so inode numbers alone tell files apart."""
        if status.st_ino in self._seen:
            return
        if is_open or (status.st_nlink > 1 and stat.S_ISREG(status.st_mode)):
            self._seen.add(status.st_ino)
        self.add_amounts((status.st_blocks * 512, 1), status.st_ctime_ns)

    def add_amounts(self, amounts: tuple[int, ...], changed: int) -> None:
        for index, amount in enumerate(amounts):
            self.used[index] += amount
            if changed >= self.since:
                self.recent[index] += amount


def _free(status: os.statvfs_result) -> tuple[int, int]:
    return status.f_bavail * status.f_frsize, status.f_favail


class ReserveWatch:
    """Polls the free space, and finds out whose fault it is when that runs low."""

    def __init__(
        self,
        keeper: int,
        workspace: WorkspaceDir,
        events: EventLog,
        end: Callable[[], None],
        first: tuple[os.statvfs_result, int],
    ) -> None:
        """`first` is the file system's status when the sandbox started, and that time."""
        self._workspace, self._events, self._end = workspace, events, end
        self._census = Census(keeper)
        self._device = os.fstat(workspace.fd).st_dev
        status, now = first
        space, inodes = self._free = self._free_when_counted = _free(status)
        before = workspace.manifest
        self._gauges = (
            Gauge(BYTES, status.f_blocks * status.f_frsize, space, before.size, now),
            Gauge(INODES, status.f_files, inodes, before.entries, now),
        )
        self._host_files: dict[int, int] = {}
        """The size at first sight of each file outside the workspace that a guest writes to."""
        self._count: Iterator[None] | None = None
        self._refusals = 0
        self._lines: dict[str, str] = {}

    def lines(self) -> list[str]:
        return list(self._lines.values())

    def _free_now(self) -> tuple[int, int]:
        return _free(os.fstatvfs(self._workspace.fd))

    def poll(self) -> float:
        """Returns the seconds until the next look."""
        free = self._free = self._free_now()
        now = time.time_ns()
        if self._count is None and hits.ENDED not in self._lines:
            low = [i for i, gauge in enumerate(self._gauges) if gauge.is_low(free[i], now)]
            if low:
                self._count = self._judge(low, free)
        deadline = time.monotonic() + _SLICE
        for _ in self._count or ():
            if time.monotonic() > deadline:
                return _AT_ONCE
        self._count = None
        return poll_interval(*free)

    def _judge(self, low: list[int], free: tuple[int, int]) -> Iterator[None]:
        usage = _Usage(min(self._gauges[i].roomy_at for i in low) - _TIMESTAMP_GRANULARITY)
        for _ in self._counting(usage, free):
            for index in low:
                gauge = self._gauges[index]
                so_far = (usage.used[index], usage.recent[index])
                if gauge.blames(free[index], *so_far) or (
                    usage.used[1] >= _LARGE_TREE
                    and gauge.blames_unfinished(self._free[index], *so_far)
                ):
                    self._stop(index, usage.used[index])
                    return
            yield
        free, now = self._free_now(), time.time_ns()
        self._free_when_counted = free
        for index in low:
            self._gauges[index].restart(free[index], usage.used[index], now)

    def _counting(self, usage: _Usage, free: tuple[int, int]) -> Iterator[None]:
        """Open files first, then the newest directories, to find a runaway guest's soon."""
        self._add_open_files(usage)
        yield
        pending = [(0, b"/" + name) for name in (store.TREE, store.WORK)]
        with dirfd.DirCache(b".", self._workspace.fd) as top:
            while pending:
                order, directory = heapq.heappop(pending)
                changed = -order
                try:
                    for name, status in _entries(top.at(directory)):
                        usage.add(status)
                        if stat.S_ISDIR(status.st_mode):
                            heapq.heappush(
                                pending, (-status.st_ctime_ns, paths.join(directory, name))
                            )
                        yield
                except PermissionError:
                    # What a guest is changing out of sight is taken to hold all that was lost.
                    if changed >= usage.since and _is_guests_own(directory):
                        then = self._free_when_counted
                        usage.add_amounts((then[0] - free[0], then[1] - free[1]), changed)
                        yield
                except OSError:
                    pass  # It was moved or removed meanwhile.

    def _add_open_files(self, usage: _Usage) -> None:
        """They may have no name, or be the host's: below --rw, or the caller's output."""
        overlays = self._overlays()
        host_files = {}
        for guest in self._census.take():
            for link in guest.writable_descriptors():
                try:
                    status = os.stat(link)
                    if not stat.S_ISREG(status.st_mode):
                        continue
                    if is_in_workspace(link, self._workspace.path, overlays):
                        usage.add(status, is_open=True)
                    elif status.st_dev == self._device:
                        host_files[status.st_ino] = status
                except OSError:
                    continue
        for inode, status in host_files.items():
            size = status.st_blocks * 512
            growth = size - self._host_files.setdefault(inode, size)
            usage.add_amounts((growth, 0), status.st_ctime_ns)

    def _overlays(self) -> set[int]:
        try:
            return self._census.own_mounts(b"overlay")[0]
        except OSError:
            return set()

    def _stop(self, index: int, used: int) -> None:
        reserve = self._gauges[index].reserve
        left = (text.size(reserve), f"{reserve:,} inodes")[index]
        self._log(("disk_reserve", "inode_reserve")[index], reserve, used, hits.ENDED)
        self._lines[hits.ENDED] = (
            f"the sandbox was filling the disk of {text.show(self._workspace.store.path)}, which "
            f"had less than {left} left, so it was ended; {_HINT}"
        )
        self._end()

    def allows_fallocate(self, link: bytes, offset: int, length: int) -> bool:
        """One call could take the whole disk between two looks."""
        gauge, free = self._gauges[0], self._free_now()[0]
        if not gauge.refuses(free, length):
            return True
        try:
            status = os.stat(link)
            if status.st_dev != self._device:
                if not is_in_workspace(link, self._workspace.path, self._overlays()):
                    return True
        except PermissionError:  # An undumpable guest's file is most likely in the workspace.
            status = None
        except OSError:
            return True
        held = status.st_blocks * 512 if status else 0
        if not gauge.refuses(free, min(length, offset + length - held)):
            return True
        self._refusals += 1
        self._log("disk_reserve", gauge.reserve, length, hits.REFUSED)
        times = f" ({self._refusals:,} times)" if self._refusals > 1 else ""
        self._lines[hits.REFUSED] = (
            f"allocating {text.size(length)} would have left less than {text.size(gauge.reserve)} "
            f"on the disk of {text.show(self._workspace.store.path)}, so it was refused{times}; "
            f"{_HINT}"
        )
        return False

    def _log(self, limit: str, value: int, peak: int, effect: str) -> None:
        self._events.write(
            "limit", limit=limit, flag="--disk", value=value, peak=peak, effect=effect
        )


def _entries(directory: int) -> Iterator[tuple[bytes, os.stat_result]]:
    """One at a time, since a runaway guest's directory can hold millions."""
    fd = os.open(b".", dirfd.LIST, dir_fd=directory)
    try:
        with os.scandir(fd) as entries:
            for entry in entries:
                try:
                    status = entry.stat(follow_symlinks=False)
                except FileNotFoundError:
                    continue
                yield os.fsencode(entry.name), status
    finally:
        os.close(fd)


def _is_guests_own(directory: bytes) -> bool:
    """The engines keep closed directories too: in `work`, and as stand-ins for the host's."""
    path = directory.removeprefix(b"/" + store.TREE)
    return path != directory and (not os.path.lexists(path) or os.access(path, os.R_OK))
