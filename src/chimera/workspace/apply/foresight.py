"""Finds conflicts while a sandbox runs, so that it is not stopped for an apply that is refused."""

from __future__ import annotations

from collections.abc import Callable

from chimera.errors import WorkspaceError
from chimera.workspace import opened
from chimera.workspace.apply.commands import Proposal
from chimera.workspace.manifest import SERVE
from chimera.workspace.progress import Progress
from chimera.workspace.state import UNKNOWN
from chimera.workspace.store import Stored


def refused(
    stored: Stored, progress: Progress, propose: Callable[[opened.Opened], Proposal]
) -> Proposal | None:
    """A proposal with a conflict that stopping the sandbox would not settle, if there is one."""
    if stored.try_lock() or stored.manifest.command != SERVE or stored.unfinished():
        return None
    try:
        with opened.reading(stored, progress) as it:
            proposal = propose(it)
            # A base that has no proof yet may get one when the sandbox stops.
            proven = {delta.path for delta in it.changes.deltas if delta.base.kind != UNKNOWN}
    except WorkspaceError:
        return None  # A guest was in the way, or the apply itself will say what is wrong.
    obstacles = proposal.plan.obstacles
    is_sure = any(path in proven and each.is_conflict for path, each in obstacles.items())
    return proposal if is_sure and not stored.unfinished() else None
