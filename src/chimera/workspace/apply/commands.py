"""The steps of an apply, which `sequence` puts in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from chimera import paths, text
from chimera.workspace import opened as opening
from chimera.workspace import pausing, store
from chimera.workspace.apply import execution, leftovers, planner, selection, turns
from chimera.workspace.apply.execution import refusal as refusal
from chimera.workspace.apply.execution import undo as undo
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
        with (
            turns.taken(stored.store, say),
            pausing.paused(stored, "apply", say),
            recovered(stored, progress, say) as opened,
        ):
            yield opened


@contextmanager
def recovered(stored: store.Stored, progress: Progress, say: Say) -> Iterator[Opened]:
    """Lock a workspace, after seeing to an apply or undo that was interrupted."""
    stored.lock()
    execution.recover(stored, progress, say)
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


def carry_out(opened: Opened, proposal: Proposal, say: Say) -> None:
    execution.apply(opened, proposal.plan, proposal.in_scope, say)
