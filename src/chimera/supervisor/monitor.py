"""What the supervisor decides and records while guests run: trapped calls, denials, the audit.

A run without a denial or one of these options loads none of the parts that are put together here.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.engines.kernel import connect_traps
from chimera.engines.launcher import confinement, wire
from chimera.engines.launcher.traps import PrivateSockets, Traps
from chimera.errors import SetupError
from chimera.isolation import namespaces, steps
from chimera.isolation.steps import Step
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.engines.audit import AuditLog
    from chimera.engines.kernel.auditor import SeccompAuditor
    from chimera.engines.launcher.channel import Launcher
    from chimera.events import EventLog
    from chimera.isolation.steps import (
        Deputy,
        Engine,
        NetworkHooks,
        PathHider,
        SandboxSpec,
        Trap,
        View,
    )
    from chimera.linux.loop import Loop
    from chimera.supervisor.asking import Ask
    from chimera.supervisor.denials import DenialHandler
    from chimera.supervisor.guard_link import GuardLink
    from chimera.supervisor.live_policy import LivePolicy
    from chimera.supervisor.networking import LazyNetwork
    from chimera.workspace.store import WorkspaceDir

# The C library asks these services if they are there, and does without.
_TRIED_BY_LIBC = (b"/var/run/nscd/", b"/run/nscd/", b"/run/systemd/", b"/var/lib/sss/", b"/dev/")


class Monitor:
    """It fulfils `plan.Overseer` for the engine, and `plan.Starter` for commands."""

    def __init__(
        self,
        loop: Loop,
        launcher: Launcher,
        engine: Engine,
        situation: SandboxSpec,
        view: View,
        descriptors: Mapping[str, int],
        outputs: list[int],
        events: EventLog,
        *,
        workspace: WorkspaceDir,
        networking: LazyNetwork | None,
        note: Callable[[bytes, str], None],
        ask: Ask,
        end: Callable[[], None],
    ) -> None:
        """`end` kills every guest and keeps the workspace."""
        self._launcher, self._engine, self._at, self._view = launcher, engine, situation, view
        self._events, self._id, self._ask, self._end = events, workspace.id, ask, end
        self._tree = paths.join(workspace.path, store.TREE)
        self._referee: DenialHandler | None = None
        self._amendments: LivePolicy | None = None
        self._witness: SeccompAuditor | None = None
        self._loop, self._workspace = loop, workspace
        self._guarding: GuardLink | None = None
        self._hider: PathHider | None = None
        self._shadow_files: set[bytes] = set()
        """Those that the runtime refuses, before the guard can."""
        self.deputy: Deputy | None = None
        self._hidden = tuple(p for p, kind in situation.hidden.kinds.items() if kind != MISSING)
        self.audit: AuditLog | None = None
        if situation.policy.audit:
            from chimera.engines import audit

            self.audit = audit.AuditLog(events)

        traps = self._traps = Traps(
            loop,
            descriptors.get("listener"),
            confinement.denied(situation, view, engine.trapped),
            lambda attempt: self.referee.refuse_call(attempt),
        )
        self.judge, self.route = traps.judge, traps.route
        guard = None
        if namespaces.shares_processes(situation):
            from chimera.engines.launcher.process_filter import ProcessFilter

            guard = ProcessFilter(launcher.pid, traps.refuse)
            traps.route(guard.TRAPPED, guard)
        if confinement.needs_private_sockets(situation, view):
            sockets = PrivateSockets(launcher.keeper, traps.refuse)
            traps.route(sockets.TRAPPED, sockets)
        self._networking, relaying = networking, None
        self.switchboard: NetworkHooks | None = None
        if networking:
            networking.start(situation, lambda: self.referee, events, self._keep)
            self.switchboard, relaying = networking, networking.trap
            traps.route(confinement.relayed(situation, view), relaying)
        connecting = connect_traps.watching(self, relaying)
        if not engine.in_process:
            traps.route(confinement.CONNECTING, connecting)
        if confinement.witnessed(situation, view):
            self._bear_witness(descriptors["root"], connecting)
        elif allowed := situation.policy.allow_exec:
            from chimera.engines.launcher import exec_allowlist

            # musl's is a link to a file whose name gives nothing away.
            self.referee.loaders = set(map(os.path.realpath, exec_allowlist.loaders(allowed)))
        self._running = steps.EngineContext(
            *(loop, descriptors, outputs, self.refresh, self._keep, note, self),
            guard.owns if guard else lambda _: True,
        )
        traps.route(engine.trapped, engine.attach(self._running))
        events.gather = self._gather

    def _gather(self) -> None:
        self._engine.gather()
        if self._networking:
            self._networking.gather()
        if self._guarding:
            self._guarding.gather()

    def start_guard(self) -> None:
        """For --guard, before the first command. Raises SetupError."""
        guarding = self.deputy = self._register()
        if self._engine.in_process:  # The supervisor opens some files for those guests.
            hider = self._engines_hider()
            for path in guarding.fixed:
                try:
                    if hider.resolve(path) == path:
                        hider.hide(path)
                        self._shadow_files.add(path)
                except (FileNotFoundError, NotADirectoryError, PermissionError):
                    pass

    def _register(self) -> GuardLink:
        from chimera.supervisor.guard_link import GuardedHider, GuardLink

        guarding = GuardLink(
            *(self._loop, self._at, self._engine, self._workspace, self._events),
            refused=self._notice_guarded,
        )
        amendments = self._amended()
        guarding.register(self._launcher.init.pid, amendments.covered)
        self._guarding = guarding
        strict = bool(self._at.policy.strict)
        amendments.hide_with(GuardedHider(self._engines_hider(), guarding, strict=strict))
        amendments.guarded = set(guarding.fixed)
        return guarding

    def _notice_guarded(self, pid: int, cover: bytes) -> None:
        if cover in self._amended().guarded:
            self.referee.notice_shadow_file(pid, cover, source="guard")
        else:
            self.referee.notice_hidden(pid, cover, is_live=True, source="guard")

    def _bear_witness(self, root: int, connecting: Trap) -> None:
        from chimera.engines.kernel.auditor import SeccompAuditor
        from chimera.engines.launcher import exec_allowlist

        allowed = self._at.policy.allow_exec
        witness = self._witness = SeccompAuditor(self, root, judges=bool(allowed))
        self._traps.route(confinement.EXECUTING, witness.executing)
        if self.audit:
            self._traps.route(confinement.OPENING, witness.opening)
            self._traps.route(
                confinement.CONNECTING,
                lambda listener, call: witness.connecting(listener, call, connecting),
            )
        if allowed:
            self.referee.loaders = witness.existing(exec_allowlist.loaders(allowed))
            self.referee.programs = witness.existing(allowed).intersection(allowed)

    @property
    def referee(self) -> DenialHandler:
        if self._referee is None:
            from chimera.supervisor.denials import DenialHandler

            self._referee = DenialHandler(
                *(self._at, self._events, self._id),
                in_process=self._engine.in_process,
                ask=self._ask,
                kill=self._kill,
            )
        return self._referee

    def _kill(self) -> None:
        """The guests are gone on return, so none gets to act on a refusal."""
        self._launcher.end()
        self._end()

    def _keep(self, steps: list[Step], fds: list[int]) -> dict[str, int]:
        keeper = self._launcher.keeper
        request = keeper.send(wire.REQUEST_RUN, steps, fds)
        keeper.wait(request, alone=True)
        return request.descriptors

    def refresh(self) -> None:
        """Have guests see what has changed on the host."""
        if self._view.refresh:
            self._keep(self._view.refresh, [])

    def start(
        self, argv: tuple[bytes, ...], variables: list[bytes], cwd: bytes, report: int
    ) -> tuple[list[Step], list[int]]:
        if self._witness and not self._witness.starting(argv, variables, cwd):
            return [Step("execve", b"/", 0, 0)], []  # It fails with EACCES.
        return self._engine.start(argv, variables, cwd, report)

    def may_run(self, pid: int | None, program: bytes) -> bool:
        return self.referee.may_run(pid, program)

    def notice_hidden(self, pid: int, path: bytes) -> None:
        if self._amendments and (cover := paths.enclosing(path, self._amendments.covered)):
            self.referee.notice_hidden(pid, cover, is_live=True)
        elif path.startswith(self._hidden) and (cover := paths.enclosing(path, self._hidden)):
            self.referee.notice_hidden(pid, cover, is_live=False)
        elif path in self._shadow_files:
            self.referee.notice_shadow_file(pid, path)

    def notice_socket(self, pid: int, path: bytes) -> None:
        if path.startswith(_TRIED_BY_LIBC):
            return
        policy, real = self._at.policy, os.path.realpath(path)
        try:
            if not stat.S_ISSOCK(os.stat(real).st_mode) or os.path.lexists(self._tree + real):
                return
        except OSError:
            return
        if real not in policy.socket and not paths.enclosing(real, self._hidden):
            self.referee.notice_socket(pid, real)

    def warnings(self, *, failed: bool) -> list[str]:
        """What to tell the user of the denials so far, after a command that `failed` or did not."""
        found = self._referee.warnings(failed=failed) if self._referee else []
        if failed and self._networking and self._networking.last_failure:
            found = [*found, self._networking.last_failure]
        if self.deputy and self._guarding and self._guarding.trouble:
            found = [*found, f"the guard's record is not complete, since {self._guarding.trouble}"]
        if self._events.dropped:
            dropped = text.count(self._events.dropped, "event")
            return [*found, f"left {dropped} out of the log, for lack of room"]
        return found

    def change(self, request: Mapping[bytes, list[bytes]]) -> list[tuple[bytes, bytes]]:
        """Answers `chimera policy` with the fields of a reply. May raise ChimeraError."""
        notes = []
        if request.get(b"action", [])[-1:] == [b"deny"] and b"path" in request:
            notes = self._call_guard()
        self._engine.gather()
        return self._amended().answer(request) + [(b"note", text.encode(note)) for note in notes]

    def _call_guard(self) -> list[str]:
        """Where there is one, it also enforces the denials of a sandbox without --guard."""
        from chimera.guard import protocol

        try:
            if not self._guarding and os.path.exists(protocol.address()):
                self._register()
        except SetupError as error:
            return [f"the guard does not enforce this: {error}"]
        return []

    def _engines_hider(self) -> PathHider:
        self._hider = self._hider or self._engine.hider(self._running)
        return self._hider

    @property
    def covered(self) -> frozenset[bytes]:
        """The real paths that live denials hide."""
        return frozenset(self._amendments.covered if self._amendments else ())

    def _amended(self) -> LivePolicy:
        if self._amendments is None:
            from chimera.supervisor.live_policy import LivePolicy

            hider = self._engines_hider()
            self._amendments = LivePolicy(self._at, hider, self._networking, self._events)
        return self._amendments

    def close(self) -> None:
        """No guest is left. The events log is still open."""
        self._engine.gather()
        self._events.gather = None
        if self._guarding:
            self._guarding.close()
        if self._referee:
            self._referee.close()
        if self._amendments:
            self._amendments.close()
        self._traps.close()
