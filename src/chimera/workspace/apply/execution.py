"""Runs a transaction from start to end, and says what came of it: apply, recovery and undo."""

import os
import time
from collections.abc import Callable

from chimera import errors, text
from chimera.errors import ChimeraError, ConflictError, WorkspaceError
from chimera.workspace import checkpoints, store, undo_records
from chimera.workspace.apply import retire
from chimera.workspace.apply.journal import Journal
from chimera.workspace.apply.steps import Plan
from chimera.workspace.apply.transaction import HostChangedError, Transaction, UndoOutcome
from chimera.workspace.progress import Progress
from chimera.workspace.view import WorkspaceView, locked

Say = Callable[[str], None]
_MAX_IN_ERROR = 5


def refusal(what: str, found: dict[bytes, str], hint: str) -> ConflictError:
    listed = text.some([f"{text.show(path)} ({reason})" for path, reason in found.items()], 3)
    named = {os.fsdecode(path): reason for path, reason in found.items()}
    return ConflictError(f"{what}: {listed}; {hint}", named)


def apply(view: WorkspaceView, plan: Plan, in_scope: Callable[[bytes], bool], say: Say) -> None:
    workspace = view.workspace
    if not (plan.taken or plan.steps):
        return  # And the last apply is still the one to undo.
    journal = Journal(os.urandom(4).hex(), time.time_ns(), workspace.manifest.since)
    remaining = retire.plan(view.changes, plan.taken, in_scope, journal)
    outcome = UndoOutcome()
    try:
        with Transaction(view, store.STAGING, journal) as transaction:
            outcome = transaction.outcome
            transaction.commit(plan, remaining)
            transaction.finish()
    except (OSError, ChimeraError) as error:
        left = _sentences(outcome)
        if isinstance(error, ChimeraError) and not left:
            raise
        if isinstance(error, OSError):
            cause = errors.explain(error, f"apply workspace {workspace.id}")
        else:
            cause = error.what if isinstance(error, HostChangedError) else str(error)
        left = _shortened(left, view.progress, say)
        raise WorkspaceError(f"{cause}; {_state_after(workspace, journal, left)}") from error
    except BaseException:
        _say_all(_sentences(outcome), view.progress, say)
        raise
    finally:
        view.progress.end()
    workspace.log("apply", changes=len(plan.taken))
    for path in sorted(plan.held_open):
        say(f"a program still writes to the old {text.show(path)}, not the new one; restart it")


def _state_after(workspace: store.WorkspaceDir, journal: Journal, left: list[str]) -> str:
    if workspace.unfinished():
        return "; ".join(["nothing is lost: `apply` again finishes, and `undo` rolls back", *left])
    if undo_records.token(workspace) == journal.token.encode():
        return "all was applied"
    if left:
        return "the apply was taken back, except that " + "; ".join(left)
    return "the host is as it was"


def recover(workspace: store.WorkspaceDir, progress: Progress, say: Say) -> None:
    """See to an apply or undo that was interrupted. The caller holds the lock."""
    if phase := workspace.unfinished():
        with (
            locked(workspace, "recover", progress) as view,
            Transaction(view, phase) as transaction,
        ):
            if phase == store.CLOSING:
                transaction.finish(resumed=True)
                progress.end()
                say("finished the apply that was interrupted")
            else:
                _say_all(_sentences(transaction.revert()), progress, say)


def undo_last(view: WorkspaceView, say: Say) -> list[bytes]:
    """Returns the paths that were restored."""
    workspace, progress = view.workspace, view.progress
    phase = phase_to_undo(workspace)
    with Transaction(view, phase) as transaction:
        moved = transaction.changed_since_apply() if phase in (store.UNDO, store.CLOSING) else {}
        if moved:
            progress.end()
            hint = "put those back as they were applied, or close them, then undo again"
            raise refusal("nothing was undone, since the host has moved on", moved, hint)
        if phase == store.UNDO:
            checkpoints.before_undo(workspace, progress)
        outcome = transaction.revert()
    workspace.log("undo", changes=len(outcome.restored))
    _say_all([*outcome.superseded.values(), *outcome.set_aside], progress, say)
    if outcome.failed:
        restored = text.count(len(outcome.restored), "path")
        failed = _shortened(list(outcome.failed.values()), progress, say)
        raise WorkspaceError(
            f"the undo is incomplete: it restored {restored}, but {'; '.join(failed)}"
        )
    return outcome.restored


def phase_to_undo(workspace: store.WorkspaceDir) -> bytes:
    phase = workspace.unfinished() or store.UNDO
    if not workspace.has(phase):
        raise WorkspaceError(f"workspace {workspace.id} has no apply to undo")
    return phase


def _sentences(outcome: UndoOutcome) -> list[str]:
    return [*outcome.failed.values(), *outcome.superseded.values(), *outcome.set_aside]


def _shortened(sentences: list[str], progress: Progress, say: Say) -> list[str]:
    """Those that an error has room for. The others are said."""
    rest = sentences[_MAX_IN_ERROR:]
    _say_all(rest, progress, say)
    return [*sentences[:_MAX_IN_ERROR], f"and {len(rest)} more"] if rest else sentences


def _say_all(sentences: list[str], progress: Progress, say: Say) -> None:
    progress.end()
    for sentence in sentences:
        say(sentence)
