"""The supervisor's side of `EngineHooks`: denials, live policy, the network and the guard.

A run without a denial or one of these options loads none of the parts that are put together here.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.engines.protocol import DeniedSyscall, Instance
from chimera.errors import SetupError
from chimera.events import EventLog
from chimera.isolation.spec import SandboxSpec
from chimera.linux.loop import Loop
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.supervisor.asking import Ask
from chimera.supervisor.networking import LazyNetwork
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.supervisor.denials import DenialHandler
    from chimera.supervisor.guard_link import GuardLink
    from chimera.supervisor.live_policy import LivePolicy

# The C library asks these services if they are there, and does without.
_TRIED_BY_LIBC = (b"/var/run/nscd/", b"/run/nscd/", b"/run/systemd/", b"/var/lib/sss/", b"/dev/")


class SupervisorHooks:
    """Hears what one instance's guests try, and decides and records what becomes of that."""

    _instance: Instance

    def __init__(
        self,
        loop: Loop,
        spec: SandboxSpec,
        workspace: store.WorkspaceDir,
        events: EventLog,
        network: LazyNetwork | None,
        *,
        before_write: Callable[[bytes, str], None],
        ask: Ask,
        end: Callable[[], None],
    ) -> None:
        """`end` has the supervisor stop the sandbox and keep the workspace."""
        self._loop, self._spec, self._id, self._ask = loop, spec, workspace.id, ask
        self.events, self.network, self.before_write, self.end = events, network, before_write, end
        self._tree = paths.join(workspace.path, store.TREE)
        self._hidden = tuple(p for p, kind in spec.hidden.kinds.items() if kind != MISSING)
        self._shadow_files: set[bytes] = set()
        """Those that the engine refuses, before the guard can."""
        self._denial_handler: DenialHandler | None = None
        self._live: LivePolicy | None = None
        self._guard: GuardLink | None = None

    def attach(self, instance: Instance) -> None:
        """Before the first command, starts the network and --guard. Raises SetupError."""
        self._instance = instance
        if self.network:
            self.network.start(instance, self._denials, self.events)
        if not self._spec.policy.guard:
            return
        guard = self._register_with_guard()
        if instance.guard_target().layers:
            hider = instance.hider()
            for path in guard.fixed:
                with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                    if hider.resolve(path) == path:
                        hider.hide(path)
                        self._shadow_files.add(path)

    def _denials(self) -> DenialHandler:
        if self._denial_handler is None:
            from chimera.supervisor.denials import DenialHandler

            self._denial_handler = DenialHandler(
                self._spec,
                self.events,
                self._id,
                ask=self._ask,
                kill=self._kill,
                process_name=self._instance.process_name,
            )
        return self._denial_handler

    def _kill(self) -> None:
        """The guests are gone on return, so none gets to act on a refusal."""
        self._instance.kill()
        self.end()

    def deny_syscall(self, call: DeniedSyscall) -> None:
        self._denials().refuse_call(call)

    def denied_exec(self, pid: int | None, program: bytes) -> None:
        self._denials().refuse_exec(pid, program)

    def tried_path(self, pid: int, path: bytes) -> None:
        if self._live and (cover := paths.enclosing(path, self._live.covered)):
            self._denials().notice_hidden(pid, cover, is_live=True)
        elif path.startswith(self._hidden) and (cover := paths.enclosing(path, self._hidden)):
            self._denials().notice_hidden(pid, cover, is_live=False)
        elif path in self._shadow_files:
            self._denials().notice_shadow_file(pid, path)

    def tried_socket(self, pid: int, path: bytes) -> None:
        if path.startswith(_TRIED_BY_LIBC):
            return
        real = os.path.realpath(path)
        try:
            if not stat.S_ISSOCK(os.stat(real).st_mode) or os.path.lexists(self._tree + real):
                return
        except OSError:
            return
        if real not in self._spec.policy.socket and not paths.enclosing(real, self._hidden):
            self._denials().notice_socket(pid, real)

    def flush_events(self) -> None:
        """Have all that has happened so far logged."""
        self._instance.flush_events()
        if self.network:
            self.network.flush_events()
        if self._guard:
            self._guard.flush_events()

    def warnings(self, *, failed: bool) -> list[str]:
        """Of the limits and denials so far, after a command that `failed` or did not."""
        found = list(self._instance.limits_hit())
        if self._denial_handler:
            found += self._denial_handler.warnings(failed=failed)
        if failed and self.network and self.network.last_failure:
            found.append(self.network.last_failure)
        if self._spec.policy.guard and self._guard and self._guard.trouble:
            found.append(f"the guard's record is not complete, since {self._guard.trouble}")
        if self.events.dropped:
            dropped = text.count(self.events.dropped, "event")
            found.append(f"left {dropped} out of the log, for lack of room")
        return found

    @property
    def covered(self) -> frozenset[bytes]:
        """The real paths that live denials hide."""
        return frozenset(self._live.covered if self._live else ())

    def change(self, request: Mapping[bytes, list[bytes]]) -> list[tuple[bytes, bytes]]:
        """Answers `chimera policy` with the fields of a reply. May raise ChimeraError."""
        warnings = []
        if request.get(b"action", [])[-1:] == [b"deny"] and b"path" in request:
            warnings = self._try_guard()
        self._instance.flush_events()
        reply = self._live_policy().answer(request)
        return reply + [(b"note", text.encode(warning)) for warning in warnings]

    def _live_policy(self) -> LivePolicy:
        if self._live is None:
            from chimera.supervisor.live_policy import LivePolicy

            self._live = LivePolicy(self._spec, self._instance.hider(), self.network, self.events)
        return self._live

    def _try_guard(self) -> list[str]:
        """Where there is one, it also enforces the denials of a sandbox without --guard."""
        from chimera.guard import protocol

        try:
            if not self._guard and os.path.exists(protocol.address()):
                self._register_with_guard()
        except SetupError as error:
            return [f"the guard does not enforce this: {error}"]
        return []

    def _register_with_guard(self) -> GuardLink:
        from chimera.supervisor.guard_link import GuardedHider, GuardLink

        target, live = self._instance.guard_target(), self._live_policy()
        guard = GuardLink(
            self._loop, self._spec, target, self._id, self.events, self._guard_refused
        )
        guard.register(live.covered)
        self._guard = guard
        hider = GuardedHider(self._instance.hider(), guard, strict=bool(self._spec.policy.strict))
        live.use_guard(hider, guard.fixed)
        return guard

    def _guard_refused(self, pid: int, cover: bytes) -> None:
        if self._guard and cover in self._guard.fixed:
            self._denials().notice_shadow_file(pid, cover, source="guard")
        else:
            self._denials().notice_hidden(pid, cover, is_live=True, source="guard")

    def close(self) -> None:
        """The instance has stopped. The events log is still open."""
        if self._guard:
            self._guard.close()
        if self._denial_handler:
            self._denial_handler.close()
