"""What the supervisor decides and records while guests run: trapped calls, denials, the audit."""

from __future__ import annotations

from chimera import plan, text
from chimera.errors import UsageError
from chimera.supervisor import wire
from chimera.supervisor.traps import PrivateSockets, Traps
from chimera.walls import build, namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from chimera.events import EventLog
    from chimera.plan import Engine, Situation, View
    from chimera.supervisor.asking import Ask
    from chimera.supervisor.launcher import Launcher
    from chimera.supervisor.loop import Loop


class Oversight:
    def __init__(
        self,
        loop: Loop,
        launcher: Launcher,
        engine: Engine,
        situation: Situation,
        view: View,
        descriptors: Mapping[str, int],
        outputs: list[int],
        events: EventLog,
        *,
        note: Callable[[bytes, str], None],
        ask: Ask,
        end: Callable[[], None],
    ) -> None:
        """`end` kills every guest and keeps the workspace."""
        for name in ("deny_syscall", "allow_syscall", "allow_exec", "on_deny", "audit"):
            if getattr(situation.policy, name):
                raise UsageError(f"--{name.replace('_', '-')} cannot be enforced; leave it out")
        self._keeper, self._view = launcher.keeper, view
        traps = Traps(loop, descriptors.get("listener"), events)
        guard = None
        if namespaces.shares_processes(situation):
            from chimera.supervisor.processes import ProcessGuard

            guard = ProcessGuard(launcher.pid, traps.refuse)
            traps.route(guard.TRAPPED, guard)
        if build.needs_private_sockets(situation, view):
            sockets = PrivateSockets(launcher.keeper, traps.refuse)
            traps.route(sockets.TRAPPED, sockets)
        running = plan.Running(
            *(loop, descriptors, outputs, self.refresh, note, traps.judge),
            guard.owns if guard else lambda _: True,
        )
        traps.route(engine.trapped, engine.attach(running))
        self._traps = traps

    def refresh(self) -> None:
        """Have guests see what has changed on the host."""
        if self._view.refresh:
            self._keeper.wait(self._keeper.send(wire.REQUEST_RUN, self._view.refresh), alone=True)

    def remarks(self, *, failed: bool) -> list[str]:
        """What to tell the user of the denials so far, after a command that `failed` or did not."""
        refused = sorted(self._traps.refused)
        return [f"refused system calls: {text.some(refused)}"] if refused and failed else []

    def change(self, request: Mapping[bytes, list[bytes]]) -> list[tuple[bytes, bytes]]:
        """Answers `chimera policy` with the fields of a reply. May raise ChimeraError."""
        raise UsageError("this sandbox cannot change its policy")

    def close(self) -> None:
        """No guest is left. The events log is still open."""
