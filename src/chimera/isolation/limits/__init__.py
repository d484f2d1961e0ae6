"""Bounds on a sandbox's memory, processor time, processes and disk.

Every sandbox gets a cap on processes and the highest OOM score, which cost a few system calls, and
one that lasts gets a watch on the disk's `reserve`. All else loads only if a limit is asked for:
`enforcer` gives each to the kernel (`cgroup`, `controls`) or to a watch (`tasks`, `memory`,
`disk`).
"""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.events import EventLog
from chimera.isolation import namespaces
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux import abi
from chimera.linux import host as linux_host
from chimera.linux.host import Host
from chimera.linux.loop import Loop
from chimera.linux.notify import Listener, Notification
from chimera.policy.options import Policy
from chimera.workspace.store import WorkspaceDir

if TYPE_CHECKING:
    from chimera.isolation.limits.enforcer import LimitEnforcer
    from chimera.isolation.limits.reserve import ReserveWatch

NAMES = ("mem", "cpu", "pids", "disk", "io_rbps", "io_wbps")
DEFAULT_PIDS = 8192
TRAPPED = ("fallocate",)

_RLIMIT_NPROC = 6
_KEEPER_AND_INIT = 2
_GLANCE_EVERY = 0.5
_SHORTEST_POLL = 0.005
# Far above what a guest can take, so that it gets only a small part between two polls.
_BYTES_A_SECOND, _INODES_A_SECOND = 100 << 30, 4_000_000
_FIRST_TO_BE_KILLED = b"1000"


def poll_interval(free_bytes: int, free_inodes: int) -> float:
    """Some file systems, such as Btrfs, have no count of inodes."""
    seconds = free_bytes / _BYTES_A_SECOND
    if free_inodes:
        seconds = min(seconds, free_inodes / _INODES_A_SECOND)
    return min(max(seconds, _SHORTEST_POLL), _GLANCE_EVERY)


def _set_oom_score_adj(pid: int, value: bytes | None) -> None:
    """None means this process's own. Anyone may raise a score, and lower it again that far."""
    try:
        value = value or linux_host.read(b"/proc/self/oom_score_adj")
        fd = os.open(b"/proc/%d/oom_score_adj" % pid, os.O_WRONLY)
        try:
            os.write(fd, value)
        finally:
            os.close(fd)
    except OSError:
        pass  # In another sandbox /proc is read-only, and that sandbox's score is inherited.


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


def _cap(spec: SandboxSpec) -> list[Step]:
    most = spec.policy.pids or DEFAULT_PIDS
    if not kernel_counts_tasks(spec.host, spec.lacking):
        # All of the user's threads count, so this is only a backstop, well above what they have.
        others = machine_tasks()[0]
        if not others:
            return []
        most = others + max(most, DEFAULT_PIDS)
    most = min(most, 1 << 32) + _KEEPER_AND_INIT
    if 0 <= (inherited := os.sysconf("SC_CHILD_MAX")) < most:
        most = inherited
    return [Step("prlimit64", 0, _RLIMIT_NPROC, abi.words(most, most), 0)]


class Limits:
    """All limits of one sandbox, from its keeper's start to its end."""

    def __init__(self, policy: Policy, host: Host) -> None:
        self._policy, self._host = policy, host
        self._enforcer: LimitEnforcer | None = None
        self._reserve: ReserveWatch | None = None
        self._load_reserve: Callable[[], ReserveWatch] | None = None
        self._keeper = 0
        self._lacking: frozenset[bytes] = frozenset()
        self._is_closed = False
        if any(getattr(policy, name) for name in NAMES):
            self._load()

    def _load(self) -> LimitEnforcer:
        from chimera.isolation.limits.enforcer import LimitEnforcer

        self._enforcer = LimitEnforcer(self._policy, self._host)
        return self._enforcer

    def admit(self, keeper: int) -> None:
        """A keeper has been started, and has no child yet. Each attempt at set-up has a new one.

        Raises SetupError if this host cannot enforce one of the policy's limits, as `steps` may.
        """
        self._keeper = keeper
        _set_oom_score_adj(keeper, _FIRST_TO_BE_KILLED)  # for init and the guests to inherit
        if self._enforcer:
            self._enforcer.admit(keeper)

    def steps(self, spec: SandboxSpec) -> list[Step]:
        """Init's, before it gives up its privileges."""
        self._lacking = spec.lacking
        if not self._enforcer:
            return _cap(spec)
        steps = self._enforcer.steps(spec)
        return steps if self._enforcer.has_cgroup_for("pids") else steps + _cap(spec)

    def gaps(self) -> list[Gap]:
        """After `steps`: the limits that are left to a watch."""
        return self._enforcer.gaps(self._lacking) if self._enforcer else []

    def watch(
        self, loop: Loop, workspace: WorkspaceDir, events: EventLog, end: Callable[[], None]
    ) -> None:
        """The sandbox is up. `end` kills every guest and keeps the workspace."""
        _set_oom_score_adj(self._keeper, None)
        if not self._policy.disk:
            self._watch_reserve(loop, workspace, events, end)

        def begin(enforcer: LimitEnforcer) -> None:
            enforcer.watch(loop, self._keeper, self._lacking, workspace, events, end)

        def glance() -> None:
            if self._is_closed:
                return
            if machine_tasks()[0] >= DEFAULT_PIDS:
                begin(self._load())
            else:
                loop.after(_GLANCE_EVERY, glance)

        if self._enforcer:
            begin(self._enforcer)
        else:
            loop.after(_GLANCE_EVERY, glance)

    def _watch_reserve(
        self, loop: Loop, workspace: WorkspaceDir, events: EventLog, end: Callable[[], None]
    ) -> None:
        status, now = os.fstatvfs(workspace.fd), time.time_ns()

        def load() -> ReserveWatch:
            if self._reserve is None:
                from chimera.isolation.limits.reserve import ReserveWatch

                self._reserve = ReserveWatch(self._keeper, workspace, events, end, (status, now))
            return self._reserve

        def look() -> None:
            if not self._is_closed:
                loop.after(load().look(), look)

        self._load_reserve = load
        loop.after(poll_interval(status.f_bavail * status.f_frsize, status.f_favail), look)

    def trap(self, listener: Listener, call: Notification) -> None:
        """Answers the calls in TRAPPED."""
        fd, _, offset, length = call.args[:4]
        link = b"/proc/%d/fd/%d" % (call.thread, fd & 0xFFFFFFFF)
        is_valid = offset + length < 1 << 63
        if self._load_reserve and is_valid:
            if not self._load_reserve().allows_fallocate(link, offset, length):
                listener.answer(call, -errno.ENOSPC)
                return
        listener.proceed(call)

    def warnings(self) -> list[str]:
        """A line for each limit that has been hit so far. It changes when that is hit again."""
        asked = self._enforcer.warnings() if self._enforcer else []
        return asked + (self._reserve.lines() if self._reserve else [])

    def close(self) -> None:
        """The keeper has been reaped."""
        self._is_closed = True
        if self._enforcer:
            self._enforcer.close()
