"""Chooses how each limit is enforced on this host, and keeps the watches going."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import errors, text
from chimera.errors import SetupError
from chimera.events import EventLog
from chimera.isolation.limits import DEFAULT_PIDS, NAMES, cgroup, kernel_counts_tasks, tasks
from chimera.isolation.limits.controls import CONTROLLERS, Controls
from chimera.isolation.limits.guests import Census
from chimera.isolation.limits.hits import LimitHits, flag
from chimera.isolation.spec import Gap, SandboxSpec
from chimera.isolation.steps import Step
from chimera.linux.host import Host
from chimera.linux.loop import Loop, Timer
from chimera.policy.options import Policy
from chimera.workspace.store import WorkspaceDir

if TYPE_CHECKING:
    from chimera.isolation.limits.disk import DiskWatch
    from chimera.isolation.limits.memory import MemoryWatch

CGROUP, RLIMIT, WATCH, AFFINITY, NOTHING = "cgroup", "rlimit", "watch", "affinity", "nothing"

_OFTEN, _SELDOM, _AT_ONCE = 0.02, 0.25, 0.001
_IDLE_AFTER = 1.0
_REST_PER_WORK, _MAX_REST = 10, 0.25
CGROUP_HINT = (
    "start Chimera alone in a delegated cgroup, as `systemd-run --scope -p Delegate=yes` does"
)


def mechanism(name: str, controllers: set[bytes], *, kernel_counts: bool) -> str:
    """How a limit is enforced, given the controllers of the sandbox's cgroup."""
    if name in CONTROLLERS and CONTROLLERS[name] <= controllers:
        return CGROUP
    if name == "pids" and kernel_counts:
        return RLIMIT
    return {"cpu": AFFINITY, "io_rbps": NOTHING, "io_wbps": NOTHING}.get(name, WATCH)


def _flags(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(map(flag, names[:-1])), flag(names[-1]))))


class LimitEnforcer:
    """Gives each limit that was asked for to a cgroup, an rlimit or a watch."""

    def __init__(self, policy: Policy, host: Host) -> None:
        self._policy, self._host = policy, host
        self._names = [name for name in NAMES if getattr(policy, name)]
        self._cgroup: cgroup.SandboxCgroup | None = None
        self._no_cgroup = ""
        self._hits: LimitHits | None = None
        self._controls: Controls | None = None
        self._tasks: tasks.TaskWatch | None = None
        self._memory: MemoryWatch | None = None
        self._disk: DiskWatch | None = None
        self._processors: set[int] = set()
        self._needs_census = self._is_closed = False
        self._busy_at = time.monotonic()
        self._idle_timer: Timer | None = None

    def _mechanism(self, name: str, lacking: frozenset[bytes] | None = None) -> str:
        counts = lacking is not None and kernel_counts_tasks(self._host, lacking)
        return mechanism(
            name, self._cgroup.controllers if self._cgroup else set(), kernel_counts=counts
        )

    def has_cgroup_for(self, name: str) -> bool:
        return name in self._names and self._mechanism(name) == CGROUP

    def _why_no_cgroup(self, names: list[str]) -> str:
        if not self._cgroup:
            return self._no_cgroup
        missing = set().union(*(CONTROLLERS[name] for name in names)) - self._cgroup.controllers
        return f"the {' or '.join(sorted(map(text.decode, missing)))} controller is not delegated"

    def admit(self, keeper: int) -> None:
        self._drop_cgroup()
        wanted: set[bytes] = set().union(*(CONTROLLERS.get(name, ()) for name in self._names))
        if wanted and not self._no_cgroup:
            try:
                self._cgroup = cgroup.SandboxCgroup(keeper, wanted)
            except cgroup.NoCgroupError as error:
                self._no_cgroup = str(error)
        if names := [name for name in self._names if self._mechanism(name) == NOTHING]:
            raise SetupError(
                f"only a cgroup can enforce {_flags(names)}, but {self._why_no_cgroup(names)}; "
                f"leave that out, or {CGROUP_HINT}"
            )
        if self._policy.cpu and self._mechanism("cpu") == AFFINITY:
            if self._policy.cpu < 1:
                raise SetupError(
                    f"only a cgroup can enforce a --cpu below 1, but {self._why_no_cgroup(['cpu'])}"
                    f"; give --cpu 1, or {CGROUP_HINT}"
                )
            self._processors = tasks.choose_processors(int(self._policy.cpu))
            os.sched_setaffinity(keeper, self._processors)

    def steps(self, spec: SandboxSpec) -> list[Step]:
        if self._cgroup:
            check_out_of_reach(spec)
        if not self._policy.disk:
            return []
        from chimera.isolation.limits import disk

        return disk.steps(spec, self._policy.disk)

    def gaps(self, lacking: frozenset[bytes]) -> list[Gap]:
        policy, found = self._policy, []
        if policy.disk:
            hint = "set CHIMERA_HOME to a directory on a file system of the size that you can spare"
            found.append(Gap(f"the kernel does not enforce --disk; leave that out, and {hint}"))
        loose = [
            name
            for name in self._names
            if name != "disk" and self._mechanism(name, lacking) in (WATCH, AFFINITY)
        ]
        if not loose:
            return found
        flags, why = _flags(loose), self._why_no_cgroup(loose)
        reason = f"the kernel would not enforce {flags}: {why}; {CGROUP_HINT}"
        instead = "watches the sandbox, which can overshoot for a moment"
        if loose == ["cpu"]:
            instead = "pins the sandbox to that many processors"
        warnings = [f"with no cgroup for {flags}, Chimera {instead}; `chimera doctor` says why"]
        if self._processors and policy.cpu and policy.cpu % 1:
            warnings.append(f"without a cgroup, --cpu {policy.cpu:g} counts as {int(policy.cpu)}")
        return found + [Gap(reason, warning) for warning in warnings]

    def watch(
        self,
        loop: Loop,
        keeper: int,
        lacking: frozenset[bytes],
        workspace: WorkspaceDir,
        events: EventLog,
        end: Callable[[], None],
    ) -> None:
        policy = self._policy
        self._loop = loop
        limit_hits = self._hits = LimitHits(policy, events)
        census = self._census = Census(keeper)
        if self._cgroup:
            names = [name for name in self._names if self.has_cgroup_for(name)]
            self._controls = Controls(self._cgroup.top + cgroup.GUESTS, policy, names, limit_hits)
            try:
                self._cgroup.release_keeper()
                self._controls.impose()
            except OSError as error:
                raise SetupError(errors.explain(error, f"set {_flags(names)}")) from None
        mechanisms = {name: self._mechanism(name, lacking) for name in self._names}
        if WATCH in mechanisms.values() or self._processors:
            census.check()
        if mechanisms.get("pids") != CGROUP:
            has_rlimit = kernel_counts_tasks(self._host, lacking)
            self._tasks = tasks.TaskWatch(
                policy.pids or DEFAULT_PIDS, limit_hits, end, has_rlimit=has_rlimit
            )
        if policy.mem and mechanisms["mem"] == WATCH:
            from chimera.isolation.limits.memory import MemoryWatch

            self._memory = MemoryWatch(policy.mem, census, limit_hits, end)
        if policy.disk:
            from chimera.isolation.limits.disk import DiskWatch

            self._disk = DiskWatch(policy.disk, workspace, census, limit_hits, end)
        self._needs_census = bool(self._memory or self._processors or self._disk)
        self._needs_census |= bool(self._tasks and policy.pids)
        loop.after(_OFTEN, self._poll)

    def _poll(self) -> None:
        if self._is_closed:
            return
        began, self._idle_timer = time.monotonic(), None
        if self._controls:
            self._controls.poll()
        guests = []
        if self._tasks and (self._needs_census or self._tasks.is_near()):
            guests = self._tasks.poll(self._census)
        elif self._needs_census:
            guests = self._census.take()
        if self._memory:
            self._memory.poll(guests)
        if self._processors:
            tasks.keep_on(self._processors, guests)
        rest = min(max(_REST_PER_WORK * (time.monotonic() - began), _OFTEN), _MAX_REST)
        if self._disk:
            self._disk.poll()
        if guests:
            self._busy_at = began
        if (self._disk and self._disk.is_urgent) or (self._memory and self._memory.is_suspicious):
            self._loop.after(_AT_ONCE, self._poll)
        elif not self._needs_census:
            self._loop.after(_SELDOM, self._poll)
        elif began > self._busy_at + _IDLE_AFTER:
            self._idle_timer = self._loop.after(_SELDOM, self._poll)
        else:
            self._loop.after(rest, self._poll)

    def warnings(self) -> list[str]:
        """A command is about to start, or has ended. Usually this only reads a few counters."""
        if not self._hits:
            return []
        if not self._is_closed:
            self._busy_at = time.monotonic()
            if self._idle_timer:
                self._loop.cancel(self._idle_timer)
                self._idle_timer = None
                self._loop.after(_OFTEN, self._poll)
            if self._controls:
                self._controls.poll()
            if self._tasks and self._policy.pids:
                self._tasks.poll_between_commands(self._census)
            if self._disk:
                self._disk.poll(to_the_end=True)
        return self._hits.lines()

    def _drop_cgroup(self) -> None:
        if self._cgroup:
            self._cgroup.close()
            self._cgroup = None

    def close(self) -> None:
        self._is_closed = True
        if self._controls:
            self._controls.close()
        if self._memory:
            self._memory.close()
        self._drop_cgroup()


def check_out_of_reach(spec: SandboxSpec) -> None:
    """The cgroup's files are the user's own. /sys is read-only, but they may show elsewhere too."""
    if exposed := cgroup.exposed_by(spec):
        raise SetupError(
            f"--rw {text.show(exposed[0])} would let guests lift their limits through the "
            f"cgroups at {text.show(exposed[1])}; grant a narrower directory"
        )
