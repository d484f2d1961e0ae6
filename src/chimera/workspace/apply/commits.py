"""Plans an apply in which repositories arrive as commits, and all else as files."""

import hashlib
import os
import re
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from chimera import paths, text
from chimera.errors import UsageError
from chimera.workspace import groups, state
from chimera.workspace.apply import consent, planner
from chimera.workspace.apply.consent import Consent
from chimera.workspace.apply.steps import Obstacle, Plan
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta, in_order
from chimera.workspace.git import branching, formats, layout, listing, quarantine, update, worktrees
from chimera.workspace.git.choice import PathChoice
from chimera.workspace.git.command import GitError, UnfetchableError
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.merge import MergeResult, RepositoryMerge, show
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.review import gitignore
from chimera.workspace.review.risks import Risks
from chimera.workspace.state import DIRECTORY, FILE
from chimera.workspace.view import WorkspaceView

_HISTORY = re.compile(rb"/(refs/.*|reftable/.*|packed-refs|HEAD)\Z", re.DOTALL)
_UNREAD = state.State(FILE, size=1 << 62)
"""A version in a commit. No check can clear it by the content of the workspace's file."""


@dataclass
class Planned:
    """A plan, with what it means for the repositories that it touches."""

    plan: Plan
    commits: list[listing.Commit] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    waiting: list[Delta] = field(default_factory=list)
    """What stays since the guest's branch is not checked out."""
    held: set[bytes] = field(default_factory=set)
    """The directories in which the guest's view must stay as it is."""
    in_commits: set[bytes] = field(default_factory=set)
    """What is taken with no file written, since it reaches the host in commits."""
    offers_branch: bool = False


def plan(
    view: WorkspaceView,
    places: ProjectPlaces,
    chosen: list[Delta],
    force: Consent,
    named: Collection[bytes],
) -> Planned:
    with ExitStack() as stack:
        return _CommitPlanner(view, places, chosen, force, named).run(stack)


def risks(
    changes: Changes, places: ProjectPlaces, commits: list[listing.Commit]
) -> dict[bytes, str]:
    """A commit can hold a file that a later one removes, or lie on a branch that the guest left."""
    holders = {path: commit for commit in commits for path in commit.files}
    if not holders:
        return {}
    found = Risks(changes, places).of(Delta(p, MODIFIED, _UNREAD, state.UNPROVEN) for p in holders)
    return {
        path: f"{reason} (in a commit on {text.show(holders[path].branch)})"
        for path, reason in found.items()
    }


class _CommitPlanner:
    """Divides the chosen changes into commits and files, and plans both."""

    def __init__(
        self,
        view: WorkspaceView,
        places: ProjectPlaces,
        chosen: list[Delta],
        force: Consent,
        named: Collection[bytes],
    ) -> None:
        self._view, self._changes, self._places = view, view.changes, places
        self._chosen, self._force, self._named = chosen, force, named
        self._asked = {delta.path for delta in chosen}
        self._waiting_tops: set[bytes] = set()

    def run(self, stack: ExitStack) -> Planned:
        guests = listing.guests(self._view, self._places)
        internal = {path for guest in guests for path in guest.deltas}
        guests = [guest for guest in guests if self._is_asked(guest)]
        locks = self._locks(guests)
        merges, broken = [], {}
        for guest in guests:
            if guest.repository.directory in locks.values():
                continue
            try:
                objects = stack.enter_context(quarantine.opened(guest))
                merges.append(RepositoryMerge(guest, objects, self._places, self._may_write))
                self._waiting_tops.update(checkout.top for checkout in merges[-1].waiting)
            except GitError as error:
                broken[guest.repository.directory] = Obstacle(str(error), False)

        stopped = {*locks.values(), *(checkout.top for checkout in locks), *broken}
        stopped.update(
            checkout.top for directory in broken for checkout in layout.checkouts(directory)
        )
        skipped = [d for d in self._chosen if paths.enclosing(d.path, stopped)] if stopped else []
        rest = [d for d in self._chosen if not (stopped and paths.enclosing(d.path, stopped))]
        files = [delta for delta in rest if delta.path not in internal]
        waiting = self._waiting(merges, files)
        away = {delta.path for delta in waiting}
        files, arrived = self._rebased(merges, [d for d in files if d.path not in away])
        large = [delta for merge in merges for delta in _lfs_objects(merge.guest)]

        planned = Planned(self._plan_files(in_order([*files, *large])), waiting=waiting)
        plan = planned.plan
        plan.taken += arrived
        planned.in_commits.update(delta.path for delta in arrived)
        plan.skipped += skipped
        plan.obstacles.update(broken)
        for checkout in locks:
            plan.obstacles[checkout.directory + b"/index.lock"] = Obstacle(update.LOCKED, False)
        planned.held = {*stopped, *self._waiting_tops}
        renamed: dict[str, str] = {}
        for merge in reversed(merges):  # A submodule comes before the commits that name its own.
            self._add(planned, merge, renamed, {delta.path for delta in large})
        plan.taken, plan.skipped = in_order(plan.taken), in_order(plan.skipped)
        return planned

    def _is_asked(self, guest: GuestRepository) -> bool:
        if guest.deltas:
            return not self._asked.isdisjoint(guest.deltas)
        return not self._named and any(map(self._places.in_project, self._asked))

    def _locks(self, guests: list[GuestRepository]) -> dict[layout.Checkout, bytes]:
        """The work trees of this apply in which git is at work, each with its repository."""
        found = {
            checkout: guest.repository.directory
            for guest in guests
            for checkout in filter(guest.has_used, guest.repository.checkouts)
        }
        project = self._places.project
        if any(map(self._places.is_own, self._asked)):
            own, common = worktrees.git_directories(project)
            found[layout.Checkout(own, project)] = common
        return {
            each: directory for each, directory in found.items() if update.is_locked(each.directory)
        }

    def _may_write(self, top: bytes) -> bool:
        is_in_waiting = paths.enclosing(paths.parent(top), self._waiting_tops)
        if is_in_waiting and os.path.isfile(top + b"/.git"):
            return False  # A submodule waits with the work tree around it.
        if top == self._places.project or self._places.in_project(top):
            return True
        inside = [
            delta.path in self._asked
            for delta in self._changes.within([top])
            if not self._places.is_own(delta.path)
        ]
        return bool(inside) and all(inside)

    def _waiting(self, merges: list[RepositoryMerge], files: list[Delta]) -> list[Delta]:
        if not self._waiting_tops:
            return []
        tops = {checkout.top for merge in merges for checkout in merge.following}
        tops |= self._waiting_tops | {self._places.project}
        # The files of a work tree that the guest added arrive with its entry in `.git`.
        tops.update(checkout.top for merge in merges for checkout in merge.added)
        directories = {merge.guest.repository.directory for merge in merges}
        return [
            delta
            for delta in files
            if paths.enclosing(delta.path, tops) in self._waiting_tops
            and not paths.enclosing(delta.path, directories)
        ]

    def _rebased(
        self, merges: list[RepositoryMerge], files: list[Delta]
    ) -> tuple[list[Delta], list[Delta]]:
        """Where the host has checked out the guest's branch since, that has the files' bases.

        Also returns the changes that the host got by that checkout.
        """
        changes, arrived, bases = self._changes, [], {}
        by_path = {delta.path: delta for delta in files}
        for merge in merges:
            for top, shared in merge.shared_files():
                for name, entry in shared.items():
                    delta = by_path.get(paths.join(top, name))
                    if delta is None or paths.enclosing(delta.path, changes.hidden):
                        continue
                    if listing.holds(merge.objects, changes.tree, delta.path, entry):
                        arrived.append(delta)
                    elif listing.holds(merge.objects, changes.host, delta.path, entry):
                        now = changes.on_host(delta.path)
                        bases[delta.path] = state.examined(changes.host, delta.path, now)
        done = {delta.path for delta in arrived}
        kept = [d._replace(base=bases.get(d.path, d.base)) for d in files if d.path not in done]
        return kept, arrived

    def _plan_files(self, files: list[Delta]) -> Plan:
        """No consent lets files take the place of a repository that the user has committed to."""
        own = paths.join(self._places.project, b".git")
        deleted = []
        gone = next((d.path for d in files if d.kind == REMOVED and paths.within(own, d.path)), b"")
        if gone and layout.is_git_directory(own) and formats.host_refs(self._changes.host, own):
            deleted = [delta for delta in files if paths.within(delta.path, gone)]
            files = [delta for delta in files if not paths.within(delta.path, gone)]
        plan = self._ask_planner(files, self._force)
        if guarded := [
            path for path, each in plan.overridden.items() if any(map(_is_history, each.lost))
        ]:
            versions = consent.versions(plan.overridden)
            plan = self._ask_planner(files, {p: v for p, v in versions.items() if p not in guarded})
        for path, obstacle in plan.obstacles.items():
            if any(map(_is_history, obstacle.lost)):
                plan.obstacles[path] = Obstacle("that would drop commits of yours", False)
        if deleted:
            reason = "the guest deleted the repository with your commits, which only you can do"
            plan.obstacles[gone] = Obstacle(reason, False)
            plan.skipped += deleted
        return plan

    def _ask_planner(self, files: list[Delta], force: Consent) -> Plan:
        since, progress = self._view.workspace.manifest.since, self._view.progress
        return planner.plan(self._changes, files, since, progress, force=force, named=self._named)

    def _add(
        self, planned: Planned, merge: RepositoryMerge, renamed: dict[str, str], large: set[bytes]
    ) -> None:
        plan, guest = planned.plan, merge.guest
        directory = guest.repository.directory
        internals = [delta for delta in guest.repository.internals if delta.path not in large]
        result = self._decide(planned, merge, renamed)
        if result is None:
            plan.skipped += internals
            planned.held.add(directory)
            return
        renamed.update(result.renamed)
        planned.commits += result.commits
        planned.warnings += result.warnings
        if not result.update.is_empty():
            plan.steps.append(result.update)
        planned.warnings += [self._about_waiting(merge, each) for each in merge.waiting]
        if result.stays:
            planned.waiting += internals
            planned.held.add(directory)
            return
        plan.taken += internals
        for checkout in merge.waiting:  # Its files leave the tree for the pin.
            done = [
                delta
                for delta in planned.waiting
                if paths.within(delta.path, checkout.top) and not groups.repository(delta.path)
            ]
            plan.taken += done
            planned.in_commits.update(delta.path for delta in done)
            planned.waiting = [d for d in planned.waiting if d.path not in planned.in_commits]
            planned.held.discard(checkout.top)

    def _decide(
        self, planned: Planned, merge: RepositoryMerge, renamed: Mapping[str, str]
    ) -> MergeResult | None:
        """None if the repository stays in the workspace."""
        plan, guest = planned.plan, merge.guest
        directory = guest.repository.directory
        is_own = directory == worktrees.git_directories(self._places.project)[1]
        try:
            result = merge.decide(PathChoice(self._changes, self._chosen, self._named), renamed)
        except GitError as error:
            plan.obstacles[directory] = Obstacle(str(error), False)
            planned.offers_branch |= is_own and not isinstance(error, UnfetchableError)
            return None
        if result.clashes:
            refs = sorted((name, old) for name, (old, _) in result.update.refs.items())
            version = state.hash_content(b"", repr((refs, result.clashes)).encode())[:32]
            obstacle = Obstacle("; ".join(result.clashes), True, version)
            force = self._force
            if not (force.get(directory) == version if isinstance(force, Mapping) else force):
                plan.obstacles[directory] = obstacle
                planned.offers_branch |= is_own
                return None
            plan.overridden[directory] = obstacle
        # Commits and files arrive together, or the work tree would seem to revert the commits.
        needed = {path for each in result.update.checkouts for path in each.paths()}
        skipped = {delta.path for delta in plan.skipped} - plan.ignored.keys()
        if any(paths.enclosing(path, skipped) for path in needed) or any(
            paths.within(path, directory + b"/modules") or paths.within(path, directory + b"/lfs")
            for path in skipped
        ):
            planned.warnings.append(
                "the commits stay in the workspace, with the files that conflict"
            )
            planned.offers_branch |= is_own
            return None
        return result

    def _about_waiting(self, merge: RepositoryMerge, checkout: layout.Checkout) -> str:
        ref = merge.heads[checkout][0]
        message = f"the checkout stays on {show(merge.host_head(checkout)[0])}"
        if checkout.top != self._places.project:
            message += f" in {self._places.short(checkout.top)}"
        message += f", and the workspace on {show(ref)}"
        tree = self._changes.tree
        left = [p for p in merge.uncommitted(checkout) if state.of(tree.stat(p)).kind != DIRECTORY]
        ignored = gitignore.ignored(self._changes, left)
        if named := [self._places.short(path) for path in left if path not in ignored]:
            message += (
                f"; its uncommitted work waits there ({text.some(named)}), "
                "until you check that out and apply again, or use --branch"
            )
        return message


def _is_history(path: bytes) -> bool:
    return bool(_HISTORY.search(path)) and any(map(layout.is_git_directory, paths.ancestors(path)))


def _lfs_objects(guest: GuestRepository) -> list[Delta]:
    """The new files of Git LFS that have the content that their name says, with their
    directories."""
    tree, found = guest.changes.tree, set()
    for path, delta in guest.deltas.items():
        named = layout.LFS_OBJECT.fullmatch(paths.relative(path, guest.repository.directory))
        if named and delta.new.kind == FILE and not os.path.lexists(path):
            with open(tree.open(path), "rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() == named[1].decode():
                    found.add(path)
    found.update(directory for directory in paths.above(found) if not os.path.lexists(directory))
    return [
        delta._replace(kind=ADDED, base=state.NOTHING)
        for path, delta in guest.deltas.items()
        if path in found
    ]


def plan_branch(
    view: WorkspaceView,
    places: ProjectPlaces,
    chosen: list[Delta],
    name: str,
    named: Collection[bytes],
) -> Planned:
    """Nothing leaves the workspace, and no file of the work tree is written."""
    changes, workspace = view.changes, view.workspace
    own, common = worktrees.git_directories(places.project)
    guest = listing.of_project(view, places)
    if guest is None:
        raise UsageError(
            f"--branch needs a git repository on the host, in {text.show(places.project)}"
        )
    label = workspace.manifest.name or workspace.id
    ref = branching.choose_name(guest, name, label)
    choice = PathChoice(changes, [*chosen, *guest.repository.internals], named)
    files = [
        delta
        for delta in chosen
        if places.in_project(delta.path)
        and not (places.repository(delta.path) or paths.enclosing(delta.path, changes.hidden))
    ]
    planned = Planned(Plan(), held={paths.ROOT})
    with quarantine.opened(guest) as objects:
        checkout = layout.Checkout(own, places.project)
        message = f"Add the uncommitted work of workspace {label}"
        result = branching.decide(guest, objects, places, checkout, ref, files, choice, message)
    if result.update.refs:
        large = _lfs_objects(guest)
        planned.plan = planner.plan(changes, large, 0, view.progress, force=False)
        planned.plan.steps.append(result.update)
    planned.commits, planned.warnings = result.commits, result.warnings
    others = [each for each in listing.guests(view, places) if each.repository.directory != common]
    if inner := list(filter(listing.tips, others)):
        listed = text.some([places.short(each.repository.top(places)) for each in inner])
        planned.warnings.append(f"the commits in {listed} stay in the workspace")
    return planned
