"""Runs a transaction from start to end, and says what came of it: apply, recovery and undo."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from chimera import errors, text
from chimera.errors import ConflictError, WorkspaceError
from chimera.events import EventLog
from chimera.workspace import checkpoints, pausing, store
from chimera.workspace import opened as opening
from chimera.workspace.apply import retire, turns
from chimera.workspace.apply.forward import Apply
from chimera.workspace.apply.journal import Journal
from chimera.workspace.apply.steps import Plan
from chimera.workspace.opened import Opened
from chimera.workspace.progress import Progress

Say = Callable[[str], None]


def refusal(what: str, found: dict[bytes, str], way_out: str) -> ConflictError:
    listed = text.some([f"{text.show(path)} ({reason})" for path, reason in found.items()], 3)
    named = {os.fsdecode(path): reason for path, reason in found.items()}
    return ConflictError(f"{what}: {listed}; {way_out}", named)


def apply(opened: Opened, plan: Plan, in_scope: Callable[[bytes], bool], say: Say) -> None:
    stored = opened.stored
    if not (plan.taken or plan.steps):
        return  # And the last apply is still the one to undo.
    journal = Journal(os.urandom(4).hex(), time.time_ns(), stored.manifest.since)
    remaining = retire.plan(opened.changes, plan.taken, in_scope, journal)
    try:
        with Apply(opened, store.STAGING, journal) as transaction:
            transaction.commit(plan, remaining)
            transaction.close()
    except OSError as error:
        failure = errors.explain(error, f"apply workspace {stored.id}")
        if stored.unfinished():
            outcome = "nothing is lost: `apply` again finishes, and `undo` rolls back"
        elif checkpoints._undo_token(stored) == journal.token.encode():
            outcome = "all was applied"
        else:
            outcome = "the host is as it was"
        raise WorkspaceError(f"{failure}; {outcome}") from error
    finally:
        opened.progress.end()
    _log(stored, "apply", len(plan.taken))


def recover(stored: store.Stored, progress: Progress, say: Say) -> None:
    """See to an apply or undo that was interrupted. The caller holds the lock."""
    if phase := stored.unfinished():
        with opening.locked(stored, "recover", progress) as opened, Apply(opened, phase) as it:
            if phase == store.CLOSING:
                it.close(resumed=True)
                progress.end()
                say("finished the apply that was interrupted")
            else:
                _tell_left(it.take_back(), progress, say)


def undo(stored: store.Stored, progress: Progress, say: Say) -> list[bytes]:
    """Returns the paths that were restored."""
    with turns.taken(stored.store, say):
        _to_undo(stored)  # before anything is stopped
        with (
            pausing.paused(stored, "undo", say),
            opening.locked(stored, "undo the apply of", progress) as opened,
        ):
            return _undo(opened, say)


def _undo(opened: Opened, say: Say) -> list[bytes]:
    stored, progress = opened.stored, opened.progress
    phase = _to_undo(stored)
    with Apply(opened, phase) as transaction:
        moved = transaction.moved_on() if phase in (store.UNDO, store.CLOSING) else {}
        if moved:
            progress.end()
            way_out = "put those back as they were applied, then undo again"
            raise refusal("nothing was undone, since the host has moved on", moved, way_out)
        if phase == store.UNDO:
            checkpoints.before_undo(stored, progress)
        left = transaction.take_back()
        _tell_left(left, progress, say)
        restored = [path for path in transaction.targets() if path not in left]
    _log(stored, "undo", len(restored))
    return restored


def _to_undo(stored: store.Stored) -> bytes:
    phase = stored.unfinished() or store.UNDO
    if not stored.has(phase):
        raise WorkspaceError(f"workspace {stored.id} has no apply to undo")
    return phase


def _tell_left(left: dict[bytes, bytes | None], progress: Progress, say: Say) -> None:
    progress.end()
    for path, place in left.items():
        saved = f"; its old version is {text.show(place)}" if place else ""
        say(f"{text.show(path)} has changed since the apply, and stays as it is{saved}")


def _log(stored: store.Stored, kind: str, count: int) -> None:
    try:
        events = EventLog(stored.fd)
    except OSError:
        return
    events.write(kind, changes=count)
    events.close()
