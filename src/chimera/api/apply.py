"""An apply from the request to the result. Every front end goes through `run`."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, NoReturn

from chimera import paths, text
from chimera.api.change import Change, as_changes
from chimera.api.reporter import Reporter
from chimera.control import suspend
from chimera.errors import ConflictError, UsageError, WorkspaceError
from chimera.workspace import gitindex
from chimera.workspace.apply import apply_lock, consent, execution
from chimera.workspace.apply import proposal as proposing
from chimera.workspace.apply.proposal import Proposal
from chimera.workspace.git import layout
from chimera.workspace.git.listing import Commit
from chimera.workspace.review import outside, summary
from chimera.workspace.review.risks import Risks
from chimera.workspace.state import FILE, UNKNOWN
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.view import WorkspaceView, locked, reading

_MAX_NAMED = 12


class ApplyPlan:
    """What an apply is about to do. The long lists are made when they are first asked for."""

    conflicts: dict[str, str]
    """The paths that block the apply, each with its reason."""
    unwritable: set[str]
    """Those of the `conflicts` that `force` cannot overcome."""
    merged: list[str]
    commits: list[Commit]
    """Those that arrive, oldest first."""

    def __init__(self, proposal: Proposal) -> None:
        self._proposal, obstacles = proposal, proposal.plan.obstacles.items()
        self.conflicts = {os.fsdecode(path): each.reason for path, each in obstacles}
        self.unwritable = {os.fsdecode(path) for path, each in obstacles if not each.is_conflict}
        self.merged = list(map(os.fsdecode, proposal.plan.merged))
        self.commits = proposal.commits

    @cached_property
    def changes(self) -> list[Change]:
        return as_changes(self._proposal.plan.taken, self._proposal.places, self._proposal.risks)

    def name_status(self) -> Iterator[tuple[str, str]]:
        """The kind and path of each change, but for git's objects, references and indexes."""
        return ((delta.kind, os.fsdecode(delta.path)) for delta in self._proposal.files)

    @cached_property
    def risks(self) -> dict[str, str]:
        """The paths that need a yes, also inside commits, each with its reason."""
        return {os.fsdecode(path): reason for path, reason in self._proposal.risks.items()}

    def describe_conflicts(self) -> Iterator[str]:
        """A line for each of the `conflicts`, and for each file that overwriting would remove."""
        for path, obstacle in self._proposal.plan.obstacles.items():
            what = "conflict" if obstacle.is_conflict else "cannot write"
            yield f"{what}: {text.show(path)}: {obstacle.reason}"
            for lost in obstacle.lost:
                if lost != path:
                    yield f"  the host's {text.show(lost)} would go"

    def describe_risks(self) -> Iterator[str]:
        """A line for each of the `risks`, or for a directory that has many of one kind."""
        similar: dict[tuple[bytes, str], list[bytes]] = {}
        for path, reason in self._proposal.risks.items():
            top = self._proposal.places.bulky_root(path) if reason in outside.GENERAL else None
            similar.setdefault((top or path, reason), []).append(path)
        for (top, reason), members in similar.items():
            where = text.show(members[0])
            if len(members) > 1:
                where = f"{len(members):,} files in {text.show(top)}"
            yield f"risky: {where}: {reason}"

    def hints(self, force: str = "force", branch: str = "the option branch") -> list[str]:
        """The hints that only some refusals have, with the caller's names for two options."""
        found = []
        if self._proposal.offers_branch:
            found.append(f"{branch} puts all the work on a new branch")
        if self._proposal.is_forced and self.conflicts.keys() - self.unwritable:
            found.append(
                f"the host has changed since the conflicts were shown, so give {force} again "
                "to overwrite these"
            )
        return found


class Applied(ApplyPlan):
    """What an apply did, or with `dry_run` would do."""

    warnings: list[str]
    """What the user may not expect, because of what is left or overwritten."""

    def __init__(self, view: WorkspaceView, proposal: Proposal, *, dry_run: bool) -> None:
        """The tree must still hold the changes."""
        super().__init__(proposal)
        self._id, self._dry_run, self._left = view.workspace.id, dry_run, proposal.staying
        self._left_risks: dict[bytes, str] = {}
        if self._left:
            self._left_risks = Risks(view.changes, proposal.places).of(self._left)
        self.warnings = proposing.warnings(view, proposal)

    def __repr__(self) -> str:
        names = ("changes", "left", "conflicts", "merged", "commits")
        return f"Applied({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"

    @cached_property
    def left(self) -> list[Change]:
        """All that stays in the workspace: outside the project, not chosen, hidden, or skipped."""
        return as_changes(self._left, self._proposal.places, self._left_risks)

    def report(self) -> Iterator[str]:
        """The lines with which `chimera workspace apply` ends, the `warnings` among them."""
        proposal, plan = self._proposal, self._proposal.plan
        if plan.merged:
            yield f"merged with the host's edits: {self._named(plan.merged)}"
        if plan.disarmed:
            yield f"without their setuid or setgid bit: {self._named(plan.disarmed)}"
        if plan.spared:
            yield (
                "git objects that the guest pruned stay, since the repository has been used "
                "on the host; `git gc` removes those that nothing needs"
            )
        yield from self._report_left()
        yield from self.warnings
        for commit in self.commits[-_MAX_NAMED:]:
            where = f"{commit.id[:7]} on {text.show(commit.branch)}"
            yield f"commit {where}: {text.escape(commit.subject)}"
        parts = [summary.counts(proposal.files)] if proposal.files else []
        if self.commits:
            parts.append(text.count(len(self.commits), "commit"))
        done = ", ".join(parts) or "the changes in git"
        if proposal.is_empty:
            yield "nothing to apply"
        elif self._dry_run:
            yield f"would apply: {done}"
        else:
            yield f"applied: {done}; `chimera workspace undo {self._id}` takes that back"

    def _report_left(self) -> Iterator[str]:
        proposal, plan = self._proposal, self._proposal.plan
        if plan.skipped:
            files = proposal.skipped_files
            parts = [summary.counts(files)] if files else []
            if len(files) < len(plan.skipped):
                parts.append("the changes in git")
            yield f"skipped, and still in the workspace: {', '.join(parts)}"
        if plan.hidden:
            hidden = self._named([delta.path for delta in plan.hidden])
            yield (
                f"left, since hidden paths are never written: {hidden}; "
                "`diff --patch` shows what the guest wrote there"
            )
        if proposal.left and proposal.is_plain:
            outline = text.some(summary.outline(proposal.left, proposal.places), _MAX_NAMED)
            yield (
                f"left in the workspace, as outside the project: {summary.counts(proposal.left)} "
                f"({outline}); a PATH or --all takes those too"
            )
        elif proposal.left:
            yield f"still in the workspace: {summary.counts(proposal.left)}"

    def _named(self, some: list[bytes]) -> str:
        return text.some(list(map(self._proposal.places.short, dict.fromkeys(some))))


class Reviewer:
    """Decides on an apply's risky changes, and words its refusals. This one asks nobody.

    Override `confirm` to ask someone, or the two hints to name your own way to give each option.
    """

    skip_hint = "skip_conflicts=True applies the rest"
    yes_hint = "review them, then pass yes=True"

    def refuse(self, plan: ApplyPlan) -> NoReturn:
        """Raise the ConflictError for the plan's conflicts."""
        hint = "; ".join([self.skip_hint, *plan.hints()])
        raise _refusal("nothing was applied", plan.conflicts, hint)

    def confirm(self, plan: ApplyPlan) -> None:
        """Return to accept the plan's risks, or raise. A risky file that changes asks again."""
        raise _refusal("nothing was applied, since these are risky", plan.risks, self.yes_hint)


def _refusal(what: str, found: Mapping[str, str], hint: str) -> ConflictError:
    return execution.refusal(what, {os.fsencode(path): why for path, why in found.items()}, hint)


class ApplyRequest(NamedTuple):
    """Which changes to apply, and what may be passed over without asking."""

    propose: Callable[[WorkspaceView], Proposal]
    dry_run: bool = False
    """A dry run is never refused. Its proposal has the obstacles and the risks."""
    skip_conflicts: bool = False
    yes: bool = False


def request_from(
    wanted: Sequence[bytes],
    *,
    everything: bool,
    dry_run: bool,
    skip_conflicts: bool,
    force: bool,
    yes: bool,
    branch: str | None,
) -> ApplyRequest:
    """From the options of `Workspace.apply`. An empty `branch` stands for the default name."""
    if force and skip_conflicts:
        raise UsageError("force overrides conflicts and skip_conflicts leaves them; give one")
    if branch is not None and (everything or force or skip_conflicts):
        raise UsageError("a new branch takes only the project, and nothing conflicts with it")
    agreed: consent.Consent | None = None

    def propose(view: WorkspaceView) -> Proposal:
        """A second call overwrites only what the first one found, which the user may have seen."""
        nonlocal agreed
        given = (force and consent.given(view.workspace)) if agreed is None else agreed
        places = list(map(view.place, wanted))
        proposal = proposing.propose(
            view, places, everything=everything, force=given, branch=branch
        )
        agreed = consent.versions(proposal.plan.overridden) if proposal.risks and not yes else given
        return replace(proposal, is_forced=force)

    return ApplyRequest(propose, dry_run, skip_conflicts, yes)


def run(
    workspace: WorkspaceDir, request: ApplyRequest, reviewer: Reviewer, reporter: Reporter
) -> Applied:
    """Plan, refuse or confirm, and carry out.

    Stopping a sandbox ends its processes. So the apply is first tried beside it, and it goes on
    running if the apply is refused or has nothing to take.
    """
    confirmed: set[object] = set()

    def check_risks(proposal: Proposal) -> None:
        versions = _risky_versions(proposal)
        if not request.yes and not versions <= confirmed:
            with apply_lock.released():
                reviewer.confirm(ApplyPlan(proposal))
            confirmed.update(versions)

    def refuse(proposal: Proposal) -> NoReturn:
        plan = ApplyPlan(proposal)
        reviewer.refuse(plan)
        Reviewer().refuse(plan)  # A user's reviewer that returns must not let conflicts pass.

    if not request.dry_run and has_sandbox(workspace) and not workspace.unfinished():
        trial = None
        try:
            with reading(workspace, reporter) as view:
                proposal = request.propose(view)
                is_sure = _has_lasting_obstacle(view, proposal)
                is_idle = proposal.is_empty and not proposal.plan.obstacles
                if is_idle and not workspace.unfinished():
                    return Applied(view, proposal, dry_run=False)
                trial = proposal
        except WorkspaceError:
            pass  # A guest was in the way, or the apply itself will say what is wrong.
        if trial and not workspace.unfinished():
            if is_sure and not request.skip_conflicts:
                consent.remember(workspace, trial.plan)
                refuse(trial)
            check_risks(trial)

    with locked_for_apply(workspace, reporter, dry_run=request.dry_run) as view:
        proposal = request.propose(view)
        if request.dry_run or proposal.plan.obstacles:
            consent.remember(workspace, proposal.plan)
        if request.dry_run:
            return Applied(view, proposal, dry_run=True)
        if proposal.plan.obstacles and not request.skip_conflicts:
            refuse(proposal)
        check_risks(proposal)
        applied = Applied(view, proposal, dry_run=False)
        proposing.carry_out(view, proposal, reporter.warn)
        if not proposal.plan.obstacles:
            consent.forget(workspace)
    return applied


@contextmanager
def locked_for_apply(
    workspace: WorkspaceDir, reporter: Reporter, *, dry_run: bool
) -> Iterator[WorkspaceView]:
    """Lock a workspace for an apply. Its sandbox stops meanwhile, unless this is a dry run."""
    if dry_run:
        workspace.refuse_unfinished()
        with reading(workspace, reporter) as view:
            yield view
    else:
        with (
            apply_lock.held(workspace.store, reporter.warn),
            suspend.suspended(workspace, "apply", reporter.warn),
            proposing.recovered(workspace, reporter, reporter.warn) as view,
        ):
            yield view


def undo(workspace: WorkspaceDir, reporter: Reporter) -> list[bytes]:
    """Returns the paths that were restored."""
    with apply_lock.held(workspace.store, reporter.warn):
        execution.phase_to_undo(workspace)  # before anything is stopped
        with (
            suspend.suspended(workspace, "undo", reporter.warn),
            locked(workspace, "undo the apply of", reporter) as view,
        ):
            return execution.undo_last(view, reporter.warn)


def has_sandbox(workspace: WorkspaceDir) -> bool:
    """Whether a long-lived sandbox runs in it. If nothing does, this takes the lock."""
    return not workspace.try_lock() and workspace.manifest.is_long_lived


def _has_lasting_obstacle(view: WorkspaceView, proposal: Proposal) -> bool:
    """A base with no proof yet may get one when the sandbox stops, unless its file is too new."""
    changes, began = view.changes, view.workspace.manifest.began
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
