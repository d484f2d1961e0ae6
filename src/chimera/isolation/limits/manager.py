"""Applies a sandbox's limits: the defaults at once, and the rest through parts that load on use."""

from __future__ import annotations

import errno
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.events import EventLog
from chimera.isolation.limits import (
    DEFAULT_PIDS,
    MAX_POLL_INTERVAL,
    NAMES,
    kernel_counts_tasks,
    machine_tasks,
    poll_interval,
)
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

_RLIMIT_NPROC = 6
_KEEPER_AND_INIT = 2
_MAX_OOM_SCORE = b"1000"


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


def _cap(spec: SandboxSpec) -> list[Step]:
    limit = spec.policy.pids or DEFAULT_PIDS
    if not kernel_counts_tasks(spec.host, spec.lacking):
        # All of the user's threads count, so this is only a backstop, well above what they have.
        others = machine_tasks()[0]
        if not others:
            return []
        limit = others + max(limit, DEFAULT_PIDS)
    limit = min(limit, 1 << 32) + _KEEPER_AND_INIT
    if 0 <= (inherited := os.sysconf("SC_CHILD_MAX")) < limit:
        limit = inherited
    return [Step("prlimit64", 0, _RLIMIT_NPROC, abi.words(limit, limit), 0)]


class Limits:
    """All limits of one sandbox, from its keeper's start to its end."""

    TRAPPED = ("fallocate",)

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
        _set_oom_score_adj(keeper, _MAX_OOM_SCORE)  # for init and the guests to inherit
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

        def poll_tasks() -> None:
            if self._is_closed:
                return
            if machine_tasks()[0] >= DEFAULT_PIDS:
                begin(self._load())
            else:
                loop.after(MAX_POLL_INTERVAL, poll_tasks)

        if self._enforcer:
            begin(self._enforcer)
        else:
            loop.after(MAX_POLL_INTERVAL, poll_tasks)

    def _watch_reserve(
        self, loop: Loop, workspace: WorkspaceDir, events: EventLog, end: Callable[[], None]
    ) -> None:
        status, now = os.fstatvfs(workspace.fd), time.time_ns()

        def load() -> ReserveWatch:
            if self._reserve is None:
                from chimera.isolation.limits.reserve import ReserveWatch

                self._reserve = ReserveWatch(self._keeper, workspace, events, end, (status, now))
            return self._reserve

        def poll() -> None:
            if not self._is_closed:
                loop.after(load().poll(), poll)

        self._load_reserve = load
        loop.after(poll_interval(status.f_bavail * status.f_frsize, status.f_favail), poll)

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
