"""A sandbox that is up: it starts commands, and listens for clients on its control socket."""

from __future__ import annotations

import errno
import os
import socket
import time
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.engines.launcher.process import LauncherProcess
from chimera.errors import SetupError, explain
from chimera.policy import secrets
from chimera.policy.visibility import hidden_paths
from chimera.supervisor import asking, grants
from chimera.supervisor.bases import BaseTracker
from chimera.workspace import host_snapshot, store

if TYPE_CHECKING:
    from chimera.control.server import ControlServer
    from chimera.engines.launcher.channel import StepError
    from chimera.engines.launcher.process import Invocation, ProcessListener
    from chimera.events import EventLog
    from chimera.linux.loop import Loop
    from chimera.supervisor.asking import Ask, Denial
    from chimera.supervisor.box import Box
    from chimera.supervisor.copies import CopyRefresher
    from chimera.supervisor.pinning import AutoPin
    from chimera.workspace.store import WorkspaceDir

_BACKLOG = 4096


class ActiveSandbox:
    def __init__(
        self, loop: Loop, workspace: WorkspaceDir, box: Box, events: EventLog, *, keeps: bool
    ) -> None:
        self.loop, self.workspace, self.box, self.events = loop, workspace, box, events
        self.keeps = keeps
        self.since = time.time()
        self.books: BaseTracker | None = None
        self.autopin: AutoPin | None = None
        self.copies: CopyRefresher | None = None
        self.commands = 0
        """How many have been started."""
        self.asker: Ask | None = None
        """Who answers if no client can."""
        self.is_warm = self.has_run = self.was_asked_to_end = False
        self.is_provisional = False
        """A new workspace is to stay only if a command has run."""
        self.last_environment: tuple[object, tuple[dict[bytes, bytes], list[bytes]]] | None = None
        self._given: set[bytes] = set()
        events.conceal = lambda words: secrets.concealed(words, self._given)
        self._ending = False
        self._door: socket.socket | None = None
        self.server: ControlServer | None = None

    @property
    def is_over(self) -> bool:
        return self._ending or self.box.init.ended

    def end(self) -> None:
        self._ending = True

    def stop(self) -> None:
        self.was_asked_to_end = self._ending = True

    def open_books(self, *, afresh: bool = False) -> None:
        """Before the first command. `afresh`: what the host did until now is no conflict."""
        workspace = self.workspace
        if self.keeps and afresh:
            workspace.save(workspace.manifest._replace(began=time.time_ns()))
        if self.keeps:
            self.books = BaseTracker(self.loop, workspace, self.refresh_view)
            self.copies = self.books.copies
            host_snapshot.pass_tick(workspace.fd, workspace.manifest.began)

    def refresh_view(self) -> None:
        self.box.begin_refresh()()

    def note(self, path: bytes, fate: str) -> None:
        if self.books:
            self.books.note(path, fate)

    def ask(self, denial: Denial, done: Callable[[str], None]) -> None:
        if self.asker:
            self.asker(denial, done)
        elif not (self.server and self.server.ask(denial, done)):
            self.loop.after(0, lambda: done(asking.NO))

    def environment(
        self,
        callers: Mapping[bytes, bytes],
        asked: Mapping[bytes, bytes] | None,
        more: tuple[bytes, ...] = (),
    ) -> tuple[dict[bytes, bytes], list[bytes]]:
        """A command's variables, and the names of those withheld."""
        options = self.box.situation.policy.env + more
        # What the sandbox was started to pass needs no client to bring it.
        own = {n: os.environb[n] for n in self.box.situation.policy.env if n in os.environb}
        callers = {**own, **callers} if own else callers
        self._given |= secrets.given_secrets(options, callers)
        variables, withheld = secrets.guest_environment(callers, asked, options)
        if self.box.networking:
            before, variables = variables, self.box.networking.environment(variables)
            replaced = {name for name, value in variables.items() if before.get(name) != value}
            withheld = [name for name in withheld if name not in replaced]
        variables[b"CHIMERA_WORKSPACE"] = self.workspace.id.encode()
        return variables, withheld

    def start(self, call: Invocation, follower: ProcessListener) -> LauncherProcess:
        box = self.box
        grants.check_not_closed(call.cwd, box.situation.hidden.visibility, self.workspace)
        if box.situation.policy.agent:
            from chimera.policy.agents import catalog

            call = call._replace(argv=catalog.command(box.situation.policy, call.argv))
        if self.is_warm and not self.commands:
            self.open_books(afresh=True)
        if self.copies and self.commands:
            self.copies.check(may_remove=True)
        self.commands += 1
        if self.autopin:
            self.autopin.check()
        if box.networking:
            call = call._replace(argv=box.networking.conceal(call.argv))
        self.events.write("start", command=call.argv, cwd=call.cwd, engine=box.engine.name)
        assert box.oversight
        return LauncherProcess(self.loop, box.init, box.oversight, follower, call)

    def newly_matched(self) -> list[bytes]:
        """The paths that have come to match a pattern of --hide since the start."""
        at = self.box.situation
        if not at.policy.hide_patterns:
            return []
        now = hidden_paths.find(
            at.policy, self.workspace.store.path, at.mounts, at.hidden.visibility
        )
        return sorted(path for path in now.asked if not paths.enclosing(path, at.hidden.protected))

    def time_limit(self, asked: float | None) -> float | None:
        limits = (self.box.situation.policy.timeout, asked)
        return min((each for each in limits if each is not None), default=None)

    def warnings(self, *, failed: bool) -> list[str]:
        box = self.box
        assert box.limits
        assert box.oversight
        return box.limits.warnings() + box.oversight.warnings(failed=failed)

    def why_missing(self, failure: StepError, call: Invocation) -> list[str]:
        """For a program that the host may well have."""
        policy = self.box.situation.policy
        if failure.errno != errno.ENOENT:
            return []
        if policy.rootfs:
            return [f"it and its loader must be in --rootfs {text.show(policy.rootfs)}"]
        if policy.only:
            return ["--only must show it and its loader, as `--profile cell` does for the system's"]
        program = os.path.realpath(os.path.join(call.cwd, call.argv[0]))
        if b"/" in call.argv[0] and os.path.isfile(program):
            if not self.box.situation.hidden.visibility.shows(program):
                return [f"it leads to a closed path; --show {text.quote(program)} opens that"]
        return []

    def make_door(self) -> socket.socket | None:
        """A one-off run goes on without, where the state directory cannot hold a socket."""
        door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            self._remove_door()
            door.bind(store.control_address(self.workspace.fd))
            door.listen(_BACKLOG)
        except OSError as error:
            door.close()
            if self.is_warm:
                hint = "set CHIMERA_HOME to a directory on a local disk"
                raise SetupError(explain(error, "make the control socket", hint)) from None
            return None
        door.setblocking(False)
        return door

    def open_door(self) -> None:
        self._door = self.make_door()
        if self._door:
            self.loop.watch(self._door.fileno(), self._knock)

    def _knock(self, _: int) -> None:
        assert self._door
        if self.server is None:
            from chimera.control.server import ControlServer

            self.server = ControlServer(self, self._door)
        self.server.accept()

    def _remove_door(self) -> None:
        try:
            os.unlink(store.CONTROL, dir_fd=self.workspace.fd)
        except FileNotFoundError:
            pass

    def close_door(self) -> None:
        """Call while the events log is open, and the remarks can still be had."""
        if self._door:
            self._remove_door()
            self.loop.unwatch(self._door.fileno())
            self._door.close()
            self._door = None
        if self.server:
            self.server.end_commands()

    def hang_up(self) -> None:
        """Last of all, since a client that asked for the end takes this as the sign of it."""
        if self.server:
            self.server.close()
