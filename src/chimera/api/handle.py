"""When a `Sandbox` is up: for one command, or for as long as something holds it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.control.commands import CommandRequest, CommandResult
from chimera.errors import UsageError
from chimera.linux import host
from chimera.linux.loop import CallQueue, Loop
from chimera.policy.options import Settings
from chimera.supervisor.asking import CallbackAsker
from chimera.supervisor.supervisor import Supervisor
from chimera.text import say
from chimera.workspace import store
from chimera.workspace.manifest import SERVE

if TYPE_CHECKING:
    from chimera.supervisor.asking import Denial
    from chimera.supervisor.handles import RemoteSupervisor, SupervisorThread
    from chimera.syscalls import SystemCalls


class Stay:
    """A sandbox that is up. It ends with the last `with` block, or else with the last hold."""

    def __init__(self, sandbox: SupervisorThread | RemoteSupervisor, *, shared: bool) -> None:
        self.sandbox, self.shared = sandbox, shared
        self.blocks = self.holds = 0


class SandboxHandle:
    def __init__(
        self,
        settings: Settings,
        handler: SystemCalls | None,
        decide: Callable[[Denial], str] | None,
    ) -> None:
        self.settings, self._handler, self._decide = settings, handler, decide
        self._stay: Stay | None = None
        self._kept_in: str | None = None
        self._alone: Supervisor | None = None
        self._turn = threading.Lock()

    def twin(self) -> SandboxHandle:
        return SandboxHandle(self.settings, self._handler, self._decide)

    @property
    def workspace_id(self) -> str | None:
        stay, alone = self._stay, self._alone
        return stay.sandbox.id if stay else self._kept_in or (alone.running_in if alone else None)

    @property
    def is_up(self) -> bool:
        return self._stay is not None

    def make_workspace(self) -> None:
        """Unless there is one, or none would be kept."""
        if not (self.workspace_id or self.settings.workspace or self.settings.rm or self._alone):
            self.enter()
            self.leave()

    def run(self, command: CommandRequest, loop: Loop) -> CommandResult | Stay:
        """Run it in a sandbox of its own, or if one is up, return a hold on that instead."""
        with self._turn:
            self._stay = stay = self._stay or self._join()
            if stay:
                stay.holds += 1
                return stay
            if not self.settings.rm:
                return self._run_alone(command, loop)
        return self._run_alone(command, loop)

    def _run_alone(self, command: CommandRequest, loop: Loop) -> CommandResult:
        calls = ask = None
        if self._decide:
            calls = CallQueue(loop)
            ask = CallbackAsker(calls, self._decide)
        request = command._replace(handler=self._handler)
        supervisor = Supervisor(self.settings, request, say, loop, ask=ask)
        self._alone = None if self.settings.rm else supervisor
        try:
            outcome = supervisor.run().command
        finally:
            self._continue_in(supervisor.kept_in)
            self._alone = None
            if calls:
                calls.close()
        for warning in outcome.warnings:
            say(warning)
        return outcome

    def _continue_in(self, workspace_id: str | None) -> None:
        """The paths are stored with the workspace now, pinned to what they meant then.

        The bounds are given again, since another run in the workspace can store looser ones.
        """
        if workspace_id:
            self._kept_in = workspace_id
            bounds = self.settings.policy.bounds()
            engine, project = self.settings.engine, self.settings.project
            self.settings = Settings(bounds, workspace=workspace_id, engine=engine, project=project)

    def _join(self) -> Stay | None:
        if self.settings.workspace is None:
            return None
        with store.Store().open(self.settings.workspace) as stored:
            if not stored.has(store.CONTROL):
                return None
            from chimera.supervisor import handles

            joined = handles.join(stored, self.settings)
        if joined and (self._handler or self._decide):
            joined.close()
            raise UsageError(
                f"sandbox {joined.id} is running, and joining it cannot add system_calls or ask; "
                f"leave that out, or first run `chimera stop {joined.id}`"
            )
        if joined and not joined.keeps:
            say(f"sandbox {joined.id} discards its workspace when it ends, with this work too")
        return Stay(joined, shared=True) if joined else None

    def _start(self, cwd: bytes, program: bytes = b"", *, shared: bool) -> Stay:
        from chimera.supervisor.handles import SupervisorThread

        place = CommandRequest(SERVE, cwd, {}, handler=self._handler, program=program)
        warm = SupervisorThread(self.settings, say, place, self._decide)
        warm.wait_until_ready()
        return Stay(warm, shared=shared)

    def hold(self, cwd: bytes, program: bytes = b"", *, shared: bool = False) -> Stay:
        """Starts a sandbox if need be. With `rm`, only a `shared` one serves other commands too."""
        with self._turn:
            stay = self._stay or self._join()
            if stay or shared or not self.settings.rm:
                self._stay = stay = stay or self._start(cwd, program, shared=True)
                stay.holds += 1
                return stay
        return self._start(cwd, program, shared=False)

    def hold_at_once(self) -> Stay | None:
        """A hold within a `with` block, which takes no waiting to get or to release."""
        if not self._turn.acquire(blocking=False):
            return None
        try:
            if self._stay and self._stay.blocks:
                self._stay.holds += 1
                return self._stay
            return None
        finally:
            self._turn.release()

    def release(self, stay: Stay) -> None:
        if not stay.shared:
            stay.sandbox.close()
        elif stay is self._stay:
            with self._turn:
                stay.holds -= 1
                if stay is self._stay and not stay.holds and not stay.blocks:
                    self._end(stay)

    def enter(self, *, keep: bool = True) -> None:
        """Without `keep`, a new workspace stays only if it has been used."""
        with self._turn:
            stay = self._stay or self._join() or self._start(host.working_directory(), shared=True)
            self._stay = stay
            if keep:
                stay.sandbox.keep()
            stay.blocks += 1

    def leave(self, *, for_good: bool = False) -> None:
        if self._stay:
            with self._turn:
                if stay := self._stay:
                    stay.blocks -= 1
                    if for_good or stay.blocks <= 0:
                        self._end(stay)

    def _end(self, stay: Stay) -> None:
        try:
            stay.sandbox.close()
        finally:
            self._continue_in(stay.sandbox.kept_in)
            self._stay = None
