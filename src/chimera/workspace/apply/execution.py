"""Runs a transaction from start to end, and says what came of it: apply, recovery and undo."""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from chimera import errors, text
from chimera.control import suspend
from chimera.errors import ChimeraError, ConflictError, WorkspaceError
from chimera.workspace import checkpoints, store, undo_records
from chimera.workspace import view as opening
from chimera.workspace.apply import apply_lock, retire
from chimera.workspace.apply.journal import Journal
from chimera.workspace.apply.steps import Plan
from chimera.workspace.apply.transaction import OvertakenError, Transaction, UndoOutcome
from chimera.workspace.progress import Progress
from chimera.workspace.view import WorkspaceView

Say = Callable[[str], None]
_MAX_IN_ERROR = 5


def refusal(what: str, found: dict[bytes, str], hint: str) -> ConflictError:
    listed = text.some([f"{text.show(path)} ({reason})" for path, reason in found.items()], 3)
    named = {os.fsdecode(path): reason for path, reason in found.items()}
    return ConflictError(f"{what}: {listed}; {hint}", named)


def apply(opened: WorkspaceView, plan: Plan, in_scope: Callable[[bytes], bool], say: Say) -> None:
    stored = opened.stored
    if not (plan.taken or plan.steps):
        return  # And the last apply is still the one to undo.
    journal = Journal(os.urandom(4).hex(), time.time_ns(), stored.manifest.since)
    remaining = retire.plan(opened.changes, plan.taken, in_scope, journal)
    outcome = UndoOutcome()
    try:
        with Transaction(opened, store.STAGING, journal) as transaction:
            outcome = transaction.outcome
            transaction.commit(plan, remaining)
            transaction.finish()
    except (OSError, ChimeraError) as error:
        left = _sentences(outcome)
        if isinstance(error, ChimeraError) and not left:
            raise
        if isinstance(error, OSError):
            cause = errors.explain(error, f"apply workspace {stored.id}")
        else:
            cause = error.what if isinstance(error, OvertakenError) else str(error)
        left = _shortened(left, opened.progress, say)
        raise WorkspaceError(f"{cause}; {_state_after(stored, journal, left)}") from error
    except BaseException:
        _tell(_sentences(outcome), opened.progress, say)
        raise
    finally:
        opened.progress.end()
    stored.log("apply", changes=len(plan.taken))
    for path in sorted(plan.held_open):
        say(f"a program still writes to the old {text.show(path)}, not the new one; restart it")


def _state_after(stored: store.WorkspaceDir, journal: Journal, left: list[str]) -> str:
    if stored.unfinished():
        return "; ".join(["nothing is lost: `apply` again finishes, and `undo` rolls back", *left])
    if undo_records.token(stored) == journal.token.encode():
        return "all was applied"
    if left:
        return "the apply was taken back, except that " + "; ".join(left)
    return "the host is as it was"


def recover(stored: store.WorkspaceDir, progress: Progress, say: Say) -> None:
    """See to an apply or undo that was interrupted. The caller holds the lock."""
    if phase := stored.unfinished():
        with (
            opening.locked(stored, "recover", progress) as opened,
            Transaction(opened, phase) as it,
        ):
            if phase == store.CLOSING:
                it.finish(resumed=True)
                progress.end()
                say("finished the apply that was interrupted")
            else:
                _tell(_sentences(it.revert()), progress, say)


def undo(stored: store.WorkspaceDir, progress: Progress, say: Say) -> list[bytes]:
    """Returns the paths that were restored."""
    with apply_lock.held(stored.store, say):
        phase_to_undo(stored)  # before anything is stopped
        with (
            suspend.suspended(stored, "undo", say),
            opening.locked(stored, "undo the apply of", progress) as opened,
        ):
            return undo_last(opened, say)


def undo_last(opened: WorkspaceView, say: Say) -> list[bytes]:
    stored, progress = opened.stored, opened.progress
    phase = phase_to_undo(stored)
    with Transaction(opened, phase) as transaction:
        moved = transaction.moved_on() if phase in (store.UNDO, store.CLOSING) else {}
        if moved:
            progress.end()
            hint = "put those back as they were applied, or close them, then undo again"
            raise refusal("nothing was undone, since the host has moved on", moved, hint)
        if phase == store.UNDO:
            checkpoints.before_undo(stored, progress)
        outcome = transaction.revert()
    stored.log("undo", changes=len(outcome.restored))
    _tell([*outcome.superseded.values(), *outcome.set_aside], progress, say)
    if outcome.failed:
        restored = text.count(len(outcome.restored), "path")
        failed = _shortened(list(outcome.failed.values()), progress, say)
        raise WorkspaceError(
            f"the undo is incomplete: it restored {restored}, but {'; '.join(failed)}"
        )
    return outcome.restored


def phase_to_undo(stored: store.WorkspaceDir) -> bytes:
    phase = stored.unfinished() or store.UNDO
    if not stored.has(phase):
        raise WorkspaceError(f"workspace {stored.id} has no apply to undo")
    return phase


def _sentences(outcome: UndoOutcome) -> list[str]:
    return [*outcome.failed.values(), *outcome.superseded.values(), *outcome.set_aside]


def _shortened(sentences: list[str], progress: Progress, say: Say) -> list[str]:
    """Those that an error has room for. The others are said."""
    rest = sentences[_MAX_IN_ERROR:]
    _tell(rest, progress, say)
    return [*sentences[:_MAX_IN_ERROR], f"and {len(rest)} more"] if rest else sentences


def _tell(sentences: list[str], progress: Progress, say: Say) -> None:
    progress.end()
    for sentence in sentences:
        say(sentence)
