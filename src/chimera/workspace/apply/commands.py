"""The steps of an apply, which `sequence` puts in order, and `undo` from start to end."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from chimera import errors, paths, text
from chimera.errors import ConflictError, WorkspaceError
from chimera.events import EventLog
from chimera.linux import folders
from chimera.workspace import checkpoints, pausing, store
from chimera.workspace import opened as opening
from chimera.workspace.apply import leftovers, planner, retire, selection
from chimera.workspace.apply.forward import Apply
from chimera.workspace.apply.journal import Journal
from chimera.workspace.apply.steps import Plan
from chimera.workspace.changes import Delta, in_order
from chimera.workspace.opened import Opened
from chimera.workspace.progress import Progress
from chimera.workspace.review import scope
from chimera.workspace.review.groups import Places
from chimera.workspace.review.risks import Risks

Say = Callable[[str], None]


@dataclass(frozen=True)
class Proposal:
    plan: Plan
    left: list[Delta]
    """What was not asked for."""
    risks: dict[bytes, str]
    in_scope: Callable[[bytes], bool]
    places: Places
    is_plain: bool = False
    """It is for the project and its repository, as no paths were given."""

    @property
    def obstacles(self) -> dict[bytes, str]:
        return {path: obstacle.reason for path, obstacle in self.plan.obstacles.items()}

    @property
    def staying(self) -> list[Delta]:
        """All that stays in the workspace: not asked for, skipped or hidden."""
        return in_order([*self.left, *self.plan.skipped, *self.plan.hidden])


@contextmanager
def applying(
    stored: store.Stored, progress: Progress, say: Say, *, dry_run: bool = False
) -> Iterator[Opened]:
    """Lock a workspace for an apply. Its sandbox stops meanwhile, unless this is a dry run."""
    if dry_run:
        stored.refuse_unfinished()
        with opening.reading(stored, progress) as opened:
            yield opened
    else:
        with pausing.paused(stored, "apply", say), recovered(stored, progress, say) as opened:
            yield opened


@contextmanager
def recovered(stored: store.Stored, progress: Progress, say: Say) -> Iterator[Opened]:
    """Lock a workspace, after seeing to an apply or undo that was interrupted."""
    stored.lock()
    if phase := stored.unfinished():
        with opening.locked(stored, "recover", progress) as opened, Apply(opened, phase) as apply:
            if phase == store.CLOSING:
                apply.close(resumed=True)
                progress.end()
                say("finished the apply that was interrupted")
            else:
                _tell_left(apply.take_back(), progress, say)
    with opening.locked(stored, "apply", progress) as opened:
        yield opened


def places_of(opened: Opened) -> Places:
    return scope.of(opened.stored.manifest)


def propose(
    opened: Opened, wanted: Sequence[bytes] = (), *, everything: bool = False, force: bool = False
) -> Proposal:
    changes, places = opened.changes, places_of(opened)
    if wanted:
        chosen, named = selection.by_path(changes, places, wanted), set(wanted)
        proposal = propose_these(opened, places, chosen, force=force)
        return replace(proposal, in_scope=lambda path: bool(paths.enclosing(path, named)))
    chosen = changes.deltas if everything else selection.by_default(changes, places)
    return replace(propose_these(opened, places, chosen, force=force), is_plain=not everything)


def propose_these(opened: Opened, places: Places, chosen: list[Delta], *, force: bool) -> Proposal:
    changes = opened.changes
    since = opened.stored.manifest.since
    plan = planner.plan(changes, chosen, since, opened.progress, force=force)
    asked = {delta.path for delta in chosen}
    left = [delta for delta in changes.deltas if delta.path not in asked]
    risks = Risks(changes, places).of(plan.taken)
    if opened.stored.manifest.suspect and plan.swaps:
        risks[opened.stored.path] = "the machine went down before this workspace was safely on disk"
    opened.progress.end()
    return Proposal(plan, left, risks, lambda _: True, places)


def warnings(opened: Opened, proposal: Proposal) -> list[str]:
    """What the user may not expect of this apply, because of what it leaves."""
    its, places, plain = opened.stored.manifest, proposal.places, proposal.is_plain
    taken = proposal.plan.taken
    found = leftovers.warnings(opened.changes, places, taken, proposal.staying, plain=plain)
    if plain and proposal.left and its.foreign and its.project != places.project:
        found.append(
            "this workspace was imported, so only the project that you are in counts as its own; "
            f"it was made in {text.show(its.project)}"
        )
    return found


def refusal(what: str, found: dict[bytes, str], way_out: str) -> ConflictError:
    listed = text.some([f"{text.show(path)} ({reason})" for path, reason in found.items()], 3)
    named = {os.fsdecode(path): reason for path, reason in found.items()}
    return ConflictError(f"{what}: {listed}; {way_out}", named)


def carry_out(opened: Opened, proposal: Proposal) -> None:
    plan, stored = proposal.plan, opened.stored
    if not plan.taken:
        return  # And the last apply can still be undone.
    journal = Journal(os.urandom(4).hex(), time.time_ns(), stored.manifest.since)
    remaining = retire.plan(opened.changes, plan.taken, proposal.in_scope, journal)
    try:
        with Apply(opened, store.STAGING, journal) as apply:
            apply.commit(plan, remaining)
            apply.close()
    except OSError as error:
        failure = errors.explain(error, f"apply workspace {stored.id}")
        if stored.unfinished():
            outcome = "nothing is lost: `apply` again finishes, and `undo` rolls back"
        else:
            outcome = "all was applied" if _is_last(stored, journal) else "the host is as it was"
        raise WorkspaceError(f"{failure}; {outcome}") from error
    finally:
        opened.progress.end()
    _log(stored, "apply", len(plan.taken))


def _is_last(stored: store.Stored, journal: Journal) -> bool:
    try:
        with folders.Folders(store.UNDO, stored.fd) as last:
            return Journal.read(last.at(paths.ROOT)).token == journal.token
    except (OSError, ValueError):
        return False


def undo(stored: store.Stored, progress: Progress, say: Say) -> list[bytes]:
    """Returns the paths that were restored."""
    _to_undo(stored)  # before anything is stopped
    with (
        pausing.paused(stored, "undo", say),
        opening.locked(stored, "undo the apply of", progress) as opened,
    ):
        phase = _to_undo(stored)
        with Apply(opened, phase) as apply:
            moved = apply.moved_on() if phase in (store.UNDO, store.CLOSING) else {}
            if moved:
                progress.end()
                way_out = "put those back as they were applied, then undo again"
                raise refusal("nothing was undone, since the host has moved on", moved, way_out)
            if phase == store.UNDO:
                checkpoints.before_undo(stored, progress)
            left = apply.take_back()
            _tell_left(left, progress, say)
            restored = [path for path in apply.targets() if path not in left]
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
