"""A sandbox that stays, and that stops and restarts under its id when a client needs its workspace.

The workspace stays locked and the control socket stays open throughout, so other clients only wait.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from chimera.control.commands import CommandRequest, CommandResult
from chimera.control.server import ControlServer
from chimera.linux.loop import Loop
from chimera.policy.options import PATH_FIELDS, Settings
from chimera.supervisor.copies import CopyRefresher
from chimera.supervisor.supervisor import Supervisor
from chimera.workspace import host_snapshot, store
from chimera.workspace.progress import SILENT

if TYPE_CHECKING:
    from chimera.supervisor.active import ActiveSandbox
    from chimera.supervisor.bases import BaseTracker
    from chimera.supervisor.box import Box

# Seconds. Most sandboxes with --rm are gone by then, and pay nothing.
_SURVEY_AFTER = 0.5


class Lasting(Supervisor):
    def __init__(
        self,
        settings: Settings,
        say: Callable[[str], None],
        loop: Loop,
        *,
        owns_process: bool = False,
    ) -> None:
        said: set[str] = set()

        def say_once(note: str) -> None:
            if note not in said:
                said.add(note)
                say(note)

        super().__init__(settings, say_once, loop, owns_process=owns_process)
        self._server: ControlServer | None = None
        self._witness: host_snapshot.HostSnapshot | None = None
        self._starts, self._record = 1, settings.policy.record
        self._is_between = False
        """The sandbox has stopped, or is stopping, in order to start again."""

    def serve(
        self, command: CommandRequest, ready: Callable[[ActiveSandbox], None]
    ) -> CommandResult:
        """`ready` is called at the first start alone."""
        try:
            return super().serve(command, ready)
        finally:
            if self._server:
                self._server.close()

    def _run(
        self, command: CommandRequest, ready: Callable[[ActiveSandbox], None] | None
    ) -> CommandResult:
        try:
            outcome = super()._run(command, ready)
            while self._is_between:
                self._lend()
                outcome = super()._run(command, ready)
            return outcome
        except Exception as error:
            if self._server:
                self._server.fail(error)
            raise
        finally:
            if self._server:
                self._server.close_door()
            self._close_witness()

    def _close_witness(self) -> None:
        if self._witness:
            self._witness.close()

    def _lend(self) -> None:
        """Returns when the client is done, even if the sandbox has been told to end meanwhile."""
        server, live, workspace = self._server, self._live, self._workspace
        assert server
        assert live
        assert workspace
        # The paths are stored with the workspace, pinned to what they meant at the first start.
        stored: dict[str, Any] = dict.fromkeys((*PATH_FIELDS, "mapped", "hide_patterns"), ())
        policy = self._settings.policy._replace(rootfs=None, **stored)
        self._starts += 1
        if self._record:  # A recording begins by replacing its file.
            stem, suffix = os.path.splitext(self._record)
            policy = policy._replace(record=b"%s.%d%s" % (stem, self._starts, suffix))
        self._settings = self._settings._replace(policy=policy, engine=live.box.engine.name)
        self._live, self._is_between = None, False
        self._close_witness()
        server.lend(workspace.fd)
        self._loop.run_until(lambda: not server.is_lent)

    def _open_existing(self) -> None:
        workspace = self._workspace
        if workspace is None:
            super()._open_existing()
            return
        from chimera.workspace.apply import proposal
        from chimera.workspace.bases import unchanged

        # The client may have died at any step.
        with proposal.recovered(workspace, SILENT, self._say):
            unchanged.drop(workspace)
        self._before = workspace.manifest

    def _open_door(self, live: ActiveSandbox) -> None:
        if self._server is None:
            door = live.make_door()
            assert door
            self._server = ControlServer(live, door, can_pause=True)
        live.server = self._server
        self._witness = None if live.keeps else _light_witness(live)

    def _stay(self, live: ActiveSandbox, ready: Callable[[ActiveSandbox], None]) -> CommandResult:
        assert self._server
        outcome = super()._stay(live, self._server.resume if self._server.is_pausing else ready)
        if self._server.is_pausing:
            self._is_between = self._started = live.workspace.keeps_socket = True
        else:
            self._server.close_door()
        return outcome

    def _finish(self, box: Box, books: BaseTracker | None, *, started: bool) -> None:
        workspace = self._workspace
        if workspace and self._is_between:
            self._tidy(box)
            if books:
                self.workspace_id = workspace.id
                books.settle(SILENT, summarise=False)
            elif self._witness:
                from chimera.workspace.view import WorkspaceView

                with WorkspaceView(workspace, SILENT) as opened:
                    opened.settle(self._witness)
        elif workspace and self._settings.rm and _holds_host_files(workspace):
            self._say(f"workspace {workspace.id} is kept, since it holds files of the host's")
            self._tidy(box)
        else:
            super()._finish(box, books, started=started)


def _light_witness(live: ActiveSandbox) -> host_snapshot.HostSnapshot:
    """A sandbox with --rm keeps no books, but an apply before its end still needs proven bases."""
    workspace, loop = live.workspace, live.loop
    manifest = workspace.manifest
    seen, others = host_snapshot.HostSnapshot(manifest.began), [manifest.cwd, manifest.home]
    seen.anchor([manifest.project, *others])
    host_snapshot.pass_tick(workspace.fd, manifest.began)
    live.copies = CopyRefresher(loop, workspace, seen, live.refresh_view)

    def survey() -> None:
        if live.commands:
            loop.idle_task(seen.survey(manifest.project, others))
            loop.idle_task(host_snapshot.read_originals(seen, manifest))
            loop.idle_task(seen.save(workspace.fd))
        else:
            loop.after(_SURVEY_AFTER, survey)

    loop.after(_SURVEY_AFTER, survey)
    return seen


def _holds_host_files(workspace: store.WorkspaceDir) -> bool:
    return bool(workspace.unfinished()) or workspace.has(store.RESCUED)
