"""Bounds on a sandbox's memory, processor time, processes and disk.

`manager` is the way in. Every sandbox gets a cap on processes and the highest OOM score, which cost
a few system calls, and one that lasts gets a watch on the disk's `reserve`. All else loads only if
a limit is asked for: `enforcer` gives each to the kernel (`cgroup`, `controls`) or to a watch
(`tasks`, `memory`, `disk`).
"""

import os

from chimera.isolation import namespaces
from chimera.linux import host as linux_host
from chimera.linux.host import Host

NAMES = ("mem", "cpu", "pids", "disk", "io_rbps", "io_wbps")
DEFAULT_PIDS = 8192

MAX_POLL_INTERVAL = 0.5
_MIN_POLL_INTERVAL = 0.005
# Far above what a guest can take, so that it gets only a small part between two polls.
_BYTES_A_SECOND, _INODES_A_SECOND = 100 << 30, 4_000_000


def poll_interval(free_bytes: int, free_inodes: int) -> float:
    """Some file systems, such as Btrfs, have no count of inodes."""
    seconds = free_bytes / _BYTES_A_SECOND
    if free_inodes:
        seconds = min(seconds, free_inodes / _INODES_A_SECOND)
    return min(max(seconds, _MIN_POLL_INTERVAL), MAX_POLL_INTERVAL)


def machine_tasks() -> tuple[int, int]:
    """How many threads the whole machine has, and the latest pid. Zeros if it will not say."""
    try:
        running, latest = linux_host.read(b"/proc/loadavg").split()[3:5]
        return int(running.partition(b"/")[2]), int(latest)
    except (OSError, ValueError):
        return 0, 0


def kernel_counts_tasks(host: Host, lacking: frozenset[bytes]) -> bool:
    """Whether RLIMIT_NPROC bounds this sandbox alone.

    It counts for each user namespace since Linux 5.14. The machine's root is exempt under any
    name, and /proc belongs to that user.
    """
    is_root = host.uid in (0, os.stat("/proc").st_uid)
    return host.kernel >= (5, 14) and namespaces.ALL not in lacking and not is_root
