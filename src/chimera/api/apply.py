"""An apply from the request to the result. Every front end goes through `run`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol, TypeVar

from chimera import paths
from chimera.errors import UsageError, WorkspaceError
from chimera.workspace import gitindex
from chimera.workspace import view as opening
from chimera.workspace.apply import apply_lock, consent
from chimera.workspace.apply import proposal as commands
from chimera.workspace.apply.proposal import Proposal, Say
from chimera.workspace.git import layout
from chimera.workspace.manifest import SERVE
from chimera.workspace.progress import Progress
from chimera.workspace.state import FILE, UNKNOWN
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.view import WorkspaceView

_T = TypeVar("_T")


class Reviewer(Protocol):
    """How a front end words a refusal, and how it gets a yes."""

    def refuse_obstacles(self, proposal: Proposal) -> NoReturn: ...

    def confirm_risks(self, proposal: Proposal) -> None:
        """Raises ConflictError for a no."""


@dataclass(frozen=True)
class Unattended:
    """For a program, which cannot be asked. The hints name its own way to give each option."""

    skip_hint: str
    yes_hint: str

    def refuse_obstacles(self, proposal: Proposal) -> NoReturn:
        hints = [self.skip_hint, *other_ways(proposal, "force", "the option branch")]
        raise commands.refusal("nothing was applied", proposal.obstacles, "; ".join(hints))

    def confirm_risks(self, proposal: Proposal) -> None:
        what = "nothing was applied, since these are risky"
        raise commands.refusal(what, proposal.risks, self.yes_hint)


def other_ways(proposal: Proposal, force: str, branch: str) -> list[str]:
    """What a refusal adds to its front end's hint, with that one's names for two options."""
    found = []
    if proposal.offers_branch:
        found.append(f"{branch} puts all the work on a new branch")
    if proposal.is_forced and any(it.is_conflict for it in proposal.plan.obstacles.values()):
        found.append(
            f"the host has changed since the conflicts were shown, so give {force} again "
            "to overwrite these"
        )
    return found


@dataclass(frozen=True)
class ApplyRequest:
    propose: Callable[[WorkspaceView], Proposal]
    dry_run: bool = False
    """A dry run is never refused. Its proposal has the obstacles and the risks."""
    skip_conflicts: bool = False
    yes: bool = False


def request(
    wanted: Sequence[bytes],
    *,
    everything: bool,
    dry_run: bool,
    skip_conflicts: bool,
    force: bool,
    yes: bool,
    branch: str | None = None,
    spelled: tuple[str, str] = ("force", "skip_conflicts"),
) -> ApplyRequest:
    """From the options of `workspace apply`. `spelled` has the caller's names for two of them."""
    if force and skip_conflicts:
        raise UsageError(f"{spelled[0]} overrides conflicts and {spelled[1]} leaves them; give one")

    if branch is not None and (everything or force or skip_conflicts):
        raise UsageError("a new branch takes only the project, and nothing conflicts with it")
    agreed: list[consent.Consent] = []

    def propose(opened: WorkspaceView) -> Proposal:
        """A second call overwrites only what the first one found, which the user may have seen."""
        given = agreed[0] if agreed else force and consent.given(opened.stored)
        places = list(map(opened.place, wanted))
        proposal = commands.propose(
            opened, places, everything=everything, force=given, branch=branch
        )
        agreed[:] = [
            consent.versions(proposal.plan.overridden) if proposal.risks and not yes else given
        ]
        return replace(proposal, is_forced=force)

    return ApplyRequest(propose, dry_run, skip_conflicts, yes)


def run(
    stored: WorkspaceDir,
    asked: ApplyRequest,
    reviewer: Reviewer,
    describe: Callable[[WorkspaceView, Proposal], _T],
    progress: Progress,
    say: Say,
) -> _T:
    """Returns what `describe` makes of the proposal, while the tree still holds its changes.

    Stopping a sandbox ends its processes. So the apply is first tried beside it, and it goes on
    running if the apply is refused or has nothing to take.
    """
    confirmed: set[object] = set()

    def check_risks(proposal: Proposal) -> None:
        versions = _risky_versions(proposal)
        if not asked.yes and not versions <= confirmed:
            with apply_lock.released():
                reviewer.confirm_risks(proposal)
            confirmed.update(versions)

    if not asked.dry_run and _has_sandbox(stored):
        trial = None
        try:
            with opening.reading(stored, progress) as opened:
                proposal = asked.propose(opened)
                is_sure = _has_lasting_obstacle(opened, proposal)
                is_idle = proposal.is_empty and not proposal.plan.obstacles
                if is_idle and not stored.unfinished():
                    return describe(opened, proposal)
                trial = proposal
        except WorkspaceError:
            pass  # A guest was in the way, or the apply itself will say what is wrong.
        if trial and not stored.unfinished():
            if is_sure and not asked.skip_conflicts:
                consent.remember(stored, trial.plan)
                reviewer.refuse_obstacles(trial)
            check_risks(trial)

    with commands.applying(stored, progress, say, dry_run=asked.dry_run) as opened:
        proposal = asked.propose(opened)
        if asked.dry_run or proposal.plan.obstacles:
            consent.remember(stored, proposal.plan)
        if asked.dry_run:
            return describe(opened, proposal)
        if proposal.plan.obstacles and not asked.skip_conflicts:
            reviewer.refuse_obstacles(proposal)
        check_risks(proposal)
        described = describe(opened, proposal)
        commands.carry_out(opened, proposal, say)
        if not proposal.plan.obstacles:
            consent.forget(stored)
    return described


def _has_sandbox(stored: WorkspaceDir) -> bool:
    return not stored.try_lock() and stored.manifest.command == SERVE and not stored.unfinished()


def _has_lasting_obstacle(opened: WorkspaceView, proposal: Proposal) -> bool:
    """A base with no proof yet may get one when the sandbox stops, unless its file is too new."""
    changes, began = opened.changes, opened.stored.manifest.began
    bases = {delta.path: delta.base for delta in changes.deltas}
    for path, obstacle in proposal.plan.obstacles.items():
        if path not in bases or layout.is_git_directory(path):
            return True  # It is about commits or a lock, and not about a base.
        if bases[path].kind == UNKNOWN:
            now = changes.on_host(path)
            # The supervisor holds the git index open, and so has proof of its own for that.
            if now.kind == FILE and now.ctime > began and not gitindex.is_index(path):
                return True
        elif obstacle.is_conflict or changes.bases.of(paths.parent(path)).kind != UNKNOWN:
            return True
    return False


def _risky_versions(proposal: Proposal) -> set[object]:
    """A yes is for the files as they were then. No guest can set a ctime."""
    found: set[object] = set(proposal.risks.items())
    found.update(
        (delta.path, delta.kind, delta.new.inode, delta.new.size, delta.new.ctime)
        for delta in proposal.plan.taken
        if delta.path in proposal.risks
    )
    risky = (each for each in proposal.commits if not proposal.risks.keys().isdisjoint(each.files))
    found.update(each.id for each in risky)
    return found
