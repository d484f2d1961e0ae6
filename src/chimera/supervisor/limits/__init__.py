"""Bounds on a sandbox's memory, processor time, processes and disk."""

from __future__ import annotations

from chimera.errors import SetupError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from chimera.events import EventLog
    from chimera.linux.host import Host
    from chimera.plan import Situation, Step
    from chimera.policy.model import Policy
    from chimera.supervisor.loop import Loop
    from chimera.workspace.store import Stored


class Limits:
    def __init__(self, policy: Policy, host: Host) -> None:
        """Raises SetupError if this host cannot enforce one of the policy's limits."""
        for name in ("mem", "cpu", "pids", "disk", "io_rbps", "io_wbps"):
            if getattr(policy, name):
                raise SetupError(f"--{name.replace('_', '-')} cannot be enforced; leave it out")
        self.notes: list[str] = []
        """For the user, before the command starts."""

    def admit(self, keeper: int) -> None:
        """A keeper has been started, and has no child yet. Each attempt at set-up has a new one."""

    def steps(self, situation: Situation) -> list[Step]:
        """Init's, before it gives up its privileges."""
        return []

    def watch(
        self, loop: Loop, workspace: Stored, events: EventLog, end: Callable[[], None]
    ) -> None:
        """The sandbox is up. `end` kills every guest and keeps the workspace."""

    def remarks(self) -> list[str]:
        """A line for each limit that has been hit so far."""
        return []

    def close(self) -> None:
        """The keeper has been reaped."""
