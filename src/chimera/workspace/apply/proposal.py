"""Proposes an apply, with its plan, commits and risks, and carries a proposal out."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from chimera import paths, text
from chimera.linux import dirfd
from chimera.workspace import groups, store
from chimera.workspace.apply import commits, consent, execution, leftovers, selection
from chimera.workspace.apply.consent import Consent
from chimera.workspace.apply.steps import Plan
from chimera.workspace.changes import Delta, in_order
from chimera.workspace.git import listing
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.progress import Progress
from chimera.workspace.review.risks import Risks
from chimera.workspace.view import WorkspaceView, locked

Say = Callable[[str], None]


@dataclass(frozen=True)
class Proposal:
    """An apply that has been planned, and not yet agreed to."""

    plan: Plan
    left: list[Delta]
    """What was not asked for."""
    risks: dict[bytes, str]
    in_scope: Callable[[bytes], bool]
    places: ProjectPlaces
    is_plain: bool = False
    """It is for the project and its repository, as no paths were given."""
    commits: list[listing.Commit] = field(default_factory=list)
    """Those that arrive, with the ids that they have on the host."""
    warnings: list[str] = field(default_factory=list)
    waiting: list[Delta] = field(default_factory=list)
    """What stays in the workspace since the guest's branch is not checked out."""
    offers_branch: bool = False
    """Commits are held up, and could go on a new branch."""
    is_forced: bool = False
    files: list[Delta] = field(default_factory=list)
    """What is taken, but for git's objects, references and indexes."""
    skipped_files: list[Delta] = field(default_factory=list)

    @property
    def is_empty(self) -> bool:
        return not (self.plan.taken or self.plan.steps)

    @property
    def staying(self) -> list[Delta]:
        """All that stays in the workspace: not asked for, skipped, hidden or waiting."""
        return in_order([*self.left, *self.plan.skipped, *self.plan.hidden, *self.waiting])


@contextmanager
def recovered(
    workspace: store.WorkspaceDir, progress: Progress, say: Say
) -> Iterator[WorkspaceView]:
    """Lock a workspace, after seeing to an apply or undo that was interrupted."""
    workspace.lock()
    execution.recover(workspace, progress, say)
    with locked(workspace, "apply", progress) as view:
        yield view


def propose(
    view: WorkspaceView,
    wanted: Sequence[bytes] = (),
    *,
    everything: bool = False,
    force: Consent = False,
    branch: str | None = None,
) -> Proposal:
    """With `branch`, which is empty for the default name, the work goes on a new branch."""
    changes, places = view.changes, groups.places_for(view.workspace.manifest)
    if wanted:
        chosen = selection.by_path(changes, places, wanted)
    else:
        chosen = changes.deltas if everything else selection.by_default(changes, places)
    if branch is not None:
        planned = commits.plan_branch(view, places, chosen, branch, wanted)
        return _proposal(view, places, chosen, planned)
    proposal = propose_these(view, places, chosen, force=force, named=wanted)
    return replace(proposal, is_plain=not (wanted or everything))


def propose_these(
    view: WorkspaceView,
    places: ProjectPlaces,
    chosen: list[Delta],
    *,
    force: Consent,
    named: Sequence[bytes] = (),
) -> Proposal:
    """Commits that are chosen arrive without the changes that are not."""
    planned = commits.plan(view, places, chosen, force, named)
    return _proposal(view, places, chosen, planned, named)


def _proposal(
    view: WorkspaceView,
    places: ProjectPlaces,
    chosen: list[Delta],
    planned: commits.Planned,
    named: Sequence[bytes] = (),
) -> Proposal:
    changes, plan, wanted = view.changes, planned.plan, set(named)
    asked = {delta.path for delta in chosen}
    left = [delta for delta in changes.deltas if delta.path not in asked]
    internal = listing.internals(changes, places) | planned.in_commits
    risks = commits.risks(changes, places, planned.commits)
    files = [delta for delta in plan.taken if delta.path not in internal]
    risks |= Risks(changes, places).of(files)
    if view.workspace.manifest.suspect and (plan.swaps or plan.steps):
        risks[view.workspace.path] = (
            "the machine went down before this workspace was safely on disk"
        )
    view.progress.end()

    def in_scope(path: bytes) -> bool:
        is_asked = not wanted or paths.enclosing(path, wanted) is not None
        return is_asked and not (planned.held and paths.enclosing(path, planned.held))

    return Proposal(
        plan,
        left,
        risks,
        in_scope,
        places,
        files=files,
        skipped_files=[delta for delta in plan.skipped if delta.path not in internal],
        commits=planned.commits,
        warnings=planned.warnings,
        waiting=planned.waiting,
        offers_branch=planned.offers_branch,
    )


def warnings(view: WorkspaceView, proposal: Proposal) -> list[str]:
    """What the user may not expect of this apply, because of what it leaves."""
    manifest, places, plain = view.workspace.manifest, proposal.places, proposal.is_plain
    plan, taken = proposal.plan, proposal.plan.taken
    left = in_order([*proposal.left, *plan.skipped, *plan.hidden])
    found = proposal.warnings + leftovers.warnings(view.changes, places, taken, left, plain=plain)
    if lost := consent.lost(plan.overridden):
        found.append(f"this overwrites the host's {', '.join(map(places.short, lost))}")
    if plan.ignored:
        listed = ", ".join(map(places.short, plan.ignored))
        found.append(f"git ignores these and both sides changed them, so the host's stay: {listed}")
    if plain and proposal.left and manifest.foreign and manifest.project != places.project:
        found.append(
            "this workspace was imported, so only the project that you are in counts as its own; "
            f"it was made in {text.show(manifest.project)}"
        )
    return found


def carry_out(view: WorkspaceView, proposal: Proposal, say: Say) -> None:
    if consent.lost(proposal.plan.overridden):
        dirfd.replace_file(view.workspace.fd, store.FORCED, b"")
    execution.apply(view, proposal.plan, proposal.in_scope, say)
