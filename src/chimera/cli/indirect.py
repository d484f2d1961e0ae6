"""The runs that go through a control socket: one that joins a sandbox, and one that asks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chimera import remote
from chimera.cli.terminal import console
from chimera.errors import UsageError
from chimera.workspace import store

if TYPE_CHECKING:
    from chimera.control.commands import CommandRequest, CommandResult
    from chimera.policy.options import Settings
    from chimera.supervisor.supervisor import Supervisor


def run(
    settings: Settings, command: CommandRequest
) -> tuple[Supervisor | None, CommandResult] | None:
    """None if it is neither."""
    on_deny = settings.policy.on_deny
    reference = settings.from_ if settings.workspace is None else settings.workspace
    if settings.from_ is not None and remote.is_outside(store.Store(), settings.from_):
        reference = None  # Asking is a grant, which does not travel.
    if reference is not None:
        with store.Store().open(reference) as workspace:
            if settings.workspace is not None and workspace.has(store.CONTROL):
                if outcome := _join(workspace, settings, command):
                    return None, outcome
            on_deny = on_deny or workspace.manifest.policy.on_deny
    return _asking(settings, command) if on_deny == "ask" else None


def _join(
    workspace: store.WorkspaceDir, settings: Settings, command: CommandRequest
) -> CommandResult | None:
    from chimera.api.attach import AttachedCommand
    from chimera.supervisor.handles import join

    joined = join(workspace, settings)
    if joined and not joined.keeps:
        raise UsageError(
            f"sandbox {joined.id} is running with --rm, so what this command writes would be "
            f"discarded; if that is fine, use `chimera exec {joined.id}`"
        )
    return AttachedCommand(joined.connect, command, joined.fields).run() if joined else None


def _asking(settings: Settings, command: CommandRequest) -> tuple[Supervisor, CommandResult]:
    """The guest must not have the terminal, so this process is a client of its own sandbox."""
    from chimera.api.attach import AttachedCommand
    from chimera.supervisor.handles import SupervisorThread

    place = command._replace(fds={})
    warm = SupervisorThread(settings, console.say, place, sums_up=True)
    warm.wait_until_ready()
    try:
        outcome = AttachedCommand(warm.connect, command, ()).run()
    finally:
        warm.close()
    return warm.session, outcome
