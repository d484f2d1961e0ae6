"""Bounds on a sandbox's memory, processor time, processes and disk.

Every sandbox gets a cap on processes, which costs one system call. All else loads only if a limit
is asked for: `enforcer` gives each to the kernel (`cgroup`, `controls`) or to a watch (`tasks`,
`memory`, `disk`).
"""

from __future__ import annotations

import os

from chimera.linux import abi
from chimera.linux import host as linux_host
from chimera.plan import Step
from chimera.walls import namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from chimera.events import EventLog
    from chimera.linux.host import Host
    from chimera.plan import Situation
    from chimera.policy.model import Policy
    from chimera.supervisor.limits.enforcer import Enforcer
    from chimera.supervisor.loop import Loop
    from chimera.workspace.store import Stored

NAMES = ("mem", "cpu", "pids", "disk", "io_rbps", "io_wbps")
DEFAULT_PIDS = 8192

_RLIMIT_NPROC = 6
_KEEPER_AND_INIT = 2
_GLANCE_EVERY = 0.5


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


def _cap(situation: Situation) -> list[Step]:
    most = situation.policy.pids or DEFAULT_PIDS
    if not kernel_counts_tasks(situation.host, situation.lacking):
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
    def __init__(self, policy: Policy, host: Host) -> None:
        self._policy, self._host = policy, host
        self._enforcer: Enforcer | None = None
        self._keeper = 0
        self._lacking: frozenset[bytes] = frozenset()
        self.notes: list[str] = []
        """For the user, before the command starts."""
        if any(getattr(policy, name) for name in NAMES):
            self._load()

    def _load(self) -> Enforcer:
        from chimera.supervisor.limits.enforcer import Enforcer

        self._enforcer = Enforcer(self._policy, self._host)
        return self._enforcer

    def admit(self, keeper: int) -> None:
        """A keeper has been started, and has no child yet. Each attempt at set-up has a new one.

        Raises SetupError if this host cannot enforce one of the policy's limits, as `steps` may.
        """
        self._keeper = keeper
        if self._enforcer:
            self._enforcer.admit(keeper)

    def steps(self, situation: Situation) -> list[Step]:
        """Init's, before it gives up its privileges."""
        self._lacking = situation.lacking
        if not self._enforcer:
            return _cap(situation)
        steps, self.notes = self._enforcer.plan(situation)
        return steps if self._enforcer.has_cgroup_for("pids") else steps + _cap(situation)

    def watch(
        self, loop: Loop, workspace: Stored, events: EventLog, end: Callable[[], None]
    ) -> None:
        """The sandbox is up. `end` kills every guest and keeps the workspace."""

        def begin(enforcer: Enforcer) -> None:
            enforcer.watch(loop, self._keeper, self._lacking, workspace, events, end)

        def glance() -> None:
            if machine_tasks()[0] >= DEFAULT_PIDS:
                begin(self._load())
            else:
                loop.after(_GLANCE_EVERY, glance)

        if self._enforcer:
            begin(self._enforcer)
        else:
            loop.after(_GLANCE_EVERY, glance)

    def remarks(self) -> list[str]:
        """A line for each limit that has been hit so far. It changes when that is hit again."""
        return self._enforcer.remarks() if self._enforcer else []

    def close(self) -> None:
        """The keeper has been reaped."""
        if self._enforcer:
            self._enforcer.close()
