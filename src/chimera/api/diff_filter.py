"""What a patch may show to whoever drives a sandbox.

A patch is made outside the sandbox, and has the host's side of each file.
"""

from __future__ import annotations

import os
from collections.abc import Iterable

from chimera import paths
from chimera.control.client import ControlClient, GoneError, NotRunningError
from chimera.errors import WorkspaceError
from chimera.policy.visibility.places import Places
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.state import ABSENT
from chimera.workspace.store import WorkspaceDir

_PATIENCE = 60


def denied(stored: WorkspaceDir) -> frozenset[bytes]:
    """The host paths that `chimera policy deny` names, also where a denial has lapsed."""
    try:
        with ControlClient(stored, _PATIENCE) as client:
            reply = client.request(b"policy")
    except (NotRunningError, GoneError):
        return frozenset()  # Live denials end with their sandbox.
    except TimeoutError:
        raise WorkspaceError(
            f"sandbox {stored.id} does not say what it denies, as it is suspended or "
            "restarting; try again when it runs"
        ) from None
    named = {*reply.get(b"denied", ()), *reply.get(b"covered", ())}
    if stored.manifest.policy.rearranges:
        named.update(filter(None, map(Places(stored.manifest.policy).to_host, list(named))))
    return frozenset((*named, *map(os.path.realpath, named)))


def narrow(changes: Changes, closed: frozenset[bytes], deltas: Iterable[Delta]) -> list[Delta]:
    """Those that are neither hidden nor `closed`. Nor is such a path read for a deleted
    directory."""
    changes.hidden |= closed
    shows = changes.tree.visibility.shows
    return [
        delta
        for delta in deltas
        if not paths.enclosing(delta.path, changes.hidden)
        if delta.base.kind == ABSENT or shows(delta.path)
    ]
