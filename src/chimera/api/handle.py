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
from chimera.supervisor.asking import CallbackAsker, Denial
from chimera.supervisor.supervisor import Supervisor
from chimera.text import say
from chimera.workspace import store
from chimera.workspace.manifest import SERVE

if TYPE_CHECKING:
    from chimera.supervisor.handles import RemoteSupervisor, SupervisorThread
    from chimera.syscalls import SystemCalls


class SupervisorRef:
    """A supervisor that is up, with the counts of the `with` blocks and commands that hold it.

    It ends with the last block, or else with the last hold. One that is not `shared` serves a
    single command.
    """

    def __init__(self, supervisor: SupervisorThread | RemoteSupervisor, *, shared: bool) -> None:
        self.supervisor, self.shared = supervisor, shared
        self.blocks = self.holds = 0


class SandboxHandle:
    """Starts, joins and ends the supervisors behind one `Sandbox`. Safe from several threads."""

    def __init__(
        self, settings: Settings, handler: SystemCalls | None, ask: Callable[[Denial], str] | None
    ) -> None:
        self.settings, self._handler, self._ask = settings, handler, ask
        self._ref: SupervisorRef | None = None
        self._kept_in: str | None = None
        self._one_off: Supervisor | None = None
        self._lock = threading.Lock()

    def copy(self) -> SandboxHandle:
        """For another sandbox with the same settings."""
        return SandboxHandle(self.settings, self._handler, self._ask)

    @property
    def workspace_id(self) -> str | None:
        ref, one_off = self._ref, self._one_off
        if ref:
            return ref.supervisor.id
        return self._kept_in or (one_off.running_in if one_off else None)

    @property
    def is_kept(self) -> bool:
        return self._kept_in is not None

    @property
    def is_up(self) -> bool:
        return self._ref is not None

    def make_workspace(self) -> None:
        """Unless there is one, or none would be kept."""
        if not (self.workspace_id or self.settings.workspace or self.settings.rm or self._one_off):
            self.enter()
            self.leave()

    def run(self, command: CommandRequest, loop: Loop) -> CommandResult | SupervisorRef:
        """Run it in a sandbox of its own, or if one is up, return a hold on that instead."""
        with self._lock:
            self._ref = ref = self._ref or self._join()
            if ref:
                ref.holds += 1
                return ref
            if not self.settings.rm:
                return self._run_one_off(command, loop)
        return self._run_one_off(command, loop)

    def _run_one_off(self, command: CommandRequest, loop: Loop) -> CommandResult:
        calls = ask = None
        if self._ask:
            calls = CallQueue(loop)
            ask = CallbackAsker(calls, self._ask)
        request = command._replace(handler=self._handler)
        supervisor = Supervisor(self.settings, request, say, loop, ask=ask)
        self._one_off = None if self.settings.rm else supervisor
        try:
            ended = supervisor.run().command
        finally:
            self._continue_in(supervisor.kept_in)
            self._one_off = None
            if calls:
                calls.close()
        for warning in ended.warnings:
            say(warning)
        return ended

    def _continue_in(self, workspace_id: str | None) -> None:
        """The paths are stored with the workspace now, pinned to what they meant then.

        The bounds are given again, since another run in the workspace can store looser ones.
        """
        if workspace_id:
            self._kept_in = workspace_id
            bounds = self.settings.policy.bounds()
            engine, project = self.settings.engine, self.settings.project
            self.settings = Settings(bounds, workspace=workspace_id, engine=engine, project=project)

    def _join(self) -> SupervisorRef | None:
        if self.settings.workspace is None:
            return None
        with store.Store().open(self.settings.workspace) as workspace:
            if not workspace.has(store.CONTROL):
                return None
            from chimera.supervisor import handles

            joined = handles.join(workspace, self.settings)
        if joined and (self._handler or self._ask):
            joined.close()
            raise UsageError(
                f"sandbox {joined.id} is running, and joining it cannot add system_calls or ask; "
                f"leave that out, or first run `chimera stop {joined.id}`"
            )
        if joined and not joined.keeps:
            say(f"sandbox {joined.id} discards its workspace when it ends, with this work too")
        return SupervisorRef(joined, shared=True) if joined else None

    def _start(self, cwd: bytes, program: bytes = b"", *, shared: bool) -> SupervisorRef:
        from chimera.supervisor.handles import SupervisorThread

        request = CommandRequest(SERVE, cwd, {}, handler=self._handler, program=program)
        thread = SupervisorThread(self.settings, say, request, self._ask)
        thread.wait_until_ready()
        return SupervisorRef(thread, shared=shared)

    def hold(self, cwd: bytes, program: bytes = b"", *, shared: bool = False) -> SupervisorRef:
        """Starts a sandbox if need be. With `rm`, only a `shared` one serves other commands too."""
        with self._lock:
            ref = self._ref or self._join()
            if ref or shared or not self.settings.rm:
                self._ref = ref = ref or self._start(cwd, program, shared=True)
                ref.holds += 1
                return ref
        return self._start(cwd, program, shared=False)

    def try_hold(self) -> SupervisorRef | None:
        """A hold within a `with` block, which takes no waiting to get or to release."""
        if not self._lock.acquire(blocking=False):
            return None
        try:
            if self._ref and self._ref.blocks:
                self._ref.holds += 1
                return self._ref
            return None
        finally:
            self._lock.release()

    def release(self, ref: SupervisorRef) -> None:
        if not ref.shared:
            ref.supervisor.close()
        elif ref is self._ref:
            with self._lock:
                ref.holds -= 1
                if ref is self._ref and not ref.holds and not ref.blocks:
                    self._end(ref)

    def enter(self, cwd: bytes | None = None, *, keep: bool = True) -> None:
        """Without `keep`, a new workspace stays only if it has been used."""
        with self._lock:
            ref = self._ref or self._join()
            self._ref = ref = ref or self._start(cwd or host.working_directory(), shared=True)
            if keep:
                ref.supervisor.keep()
            ref.blocks += 1

    def leave(self, *, force: bool = False) -> None:
        """With `force`, it ends even if other blocks are open."""
        if self._ref:
            with self._lock:
                if ref := self._ref:
                    ref.blocks -= 1
                    if force or ref.blocks <= 0:
                        self._end(ref)

    def _end(self, ref: SupervisorRef) -> None:
        try:
            ref.supervisor.close()
        finally:
            self._continue_in(ref.supervisor.kept_in)
            self._ref = None
