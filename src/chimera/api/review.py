"""`Review`: a workspace's changes as items to pick from, and applying exactly what was seen."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

from chimera import paths, text
from chimera.api import apply, diff
from chimera.api.apply import Applied, ApplyPlan, ApplyRequest, Reviewer
from chimera.api.diff import FileDiff
from chimera.api.reporter import Reporter
from chimera.errors import UsageError
from chimera.linux.dirfd import DirCache
from chimera.workspace import rollback, store
from chimera.workspace.apply import consent, picks, proposal
from chimera.workspace.apply.picks import RENAMED, CommitSummary
from chimera.workspace.bases import Bases
from chimera.workspace.changes import ADDED, MODIFIED, REMOVED, Changes, Delta
from chimera.workspace.review import summary
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.state import DIRECTORY, LINK, UNKNOWN
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree
from chimera.workspace.view import WorkspaceView, explained


@dataclass(frozen=True, slots=True)
class ReviewItem:
    """What is picked as one: a change, a rename, a repository's commits, or a bundle of changes.

    Every string but `path` is safe to print.
    """

    revision: str
    number: int
    """Its place in the review that has that `revision`."""
    path: str
    name: str
    """The path as a user would type it in the project."""
    label: str
    """All of the item in one line."""
    group: str
    kind: str
    """`A`, `M`, `D`, `R` for a rename or `T` for a change of type."""
    detail: str
    """What a patch would not say, such as a mode."""
    renamed_from: str
    commits: CommitSummary | None
    risk: str
    obstacle: str
    """Why it cannot be applied as it is."""
    can_force: bool
    """The obstacle is a conflict, and picking the item overwrites the host."""
    lost: list[str]
    """The host's files that overwriting would remove."""
    stays: str
    """Why it stays in the workspace although it has no obstacle."""
    is_default: bool
    """A plain `apply` takes it without asking."""
    is_bundle: bool
    is_directory: bool
    is_outside: bool
    """It lies outside the project and its repository."""
    is_merged: bool
    """The host has edited it too, and the two will be merged."""
    is_committed: bool
    """A commit changes it. If the commits are picked and this is not, they arrive without it."""


class ItemChange(NamedTuple):
    """One of the changes that make up a `ReviewItem`."""

    kind: str
    name: str
    detail: str
    risk: str
    is_file: bool
    """False for git's objects, references and indexes, which arrive as commits."""


class Review:
    """A workspace's changes at one moment. Iterate over it, or index it, for its items."""

    def __init__(
        self,
        view: WorkspaceView,
        reopen: Callable[[], AbstractContextManager[WorkspaceDir]],
        reporter: Reporter,
        *,
        bundle: bool,
    ) -> None:
        """It keeps no descriptor of `view`."""
        workspace, self._reopen, self._reporter = view.workspace, reopen, reporter
        self._whole = whole = proposal.propose(view, everything=True)
        self._bases, self._hidden, self._places = view.bases, view.hidden, whole.places
        self._items = list(picks.gather(view, whole, bundle=bundle).items())
        self._merged = set(whole.plan.merged)
        obstacles = whole.plan.obstacles.items()
        self._unwritable = {path for path, each in obstacles if not each.is_conflict}
        self._unwritable.update(delta.path for delta in whole.plan.hidden)
        self.revision, self.time = os.urandom(8).hex(), time.time()
        self.can_undo = workspace.has(store.UNDO) or bool(workspace.unfinished())
        self.is_suspect = workspace.manifest.suspect
        """The machine went down before the workspace was safely on disk."""

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[ReviewItem]:
        return map(self.__getitem__, range(len(self._items)))

    def __getitem__(self, number: int) -> ReviewItem:
        if not 0 <= number < len(self._items):
            raise UsageError(f"this list has no change {number}")
        (path, item), short = self._items[number], self._places.short
        first, last = item.deltas[0], item.deltas[-1]
        if not item.is_bundle:
            path = last.path  # A directory of dependencies may have just one change.
        can_force, lost = False, []
        if item.obstacle:
            can_force = not any(paths.enclosing(d.path, self._unwritable) for d in item.deltas)
            lost = list(map(short, consent.lost(picks.in_the_way(self._whole.plan, item.deltas))))
        return ReviewItem(
            revision=self.revision,
            number=number,
            path=os.fsdecode(path),
            name=short(path),
            label=self._label(path, item),
            group=item.group,
            kind=item.kind or (first.kind if first.path == path else MODIFIED),
            detail=self._item_detail(item),
            renamed_from=short(first.path) if item.kind == RENAMED else "",
            commits=item.commits,
            risk=item.risk,
            obstacle=item.obstacle,
            can_force=can_force,
            lost=lost,
            stays=item.stays,
            is_default=item.is_default,
            is_bundle=item.is_bundle,
            is_directory=not item.commits and (item.is_bundle or summary.is_directory(last)),
            is_outside=item.is_outside,
            is_merged=any(delta.path in self._merged for delta in item.deltas),
            is_committed=item.is_committed,
        )

    def _label(self, path: bytes, item: picks.Pickable) -> str:
        if item.commits:
            return "; ".join([f"git: {item.commits.label}", *item.commits.switches])
        if item.is_bundle:
            return f"{self._places.short(path)}/  {summary.counts(item.deltas)}"
        ends = item.deltas if item.kind == RENAMED else item.deltas[-1:]
        return " -> ".join(summary.label(delta, self._places) for delta in ends)

    def _item_detail(self, item: picks.Pickable) -> str:
        last = item.deltas[-1]
        if item.commits:
            return ""
        if item.is_bundle:
            return f"{text.count(len(item.deltas), 'change')}, applied together"
        if last.kind == REMOVED and last.base.kind == DIRECTORY:
            held = sum(1 for _ in self._bases.below(last.path))
            return f"with {text.count(held, 'path')} in it"
        return _detail(last)

    def _pickable(self, item: ReviewItem) -> picks.Pickable:
        if item.revision != self.revision:
            raise UsageError(f"the item {item.name} is from another review; pick from this one")
        return self._items[item.number][1]

    def changes(self, item: ReviewItem) -> Iterator[ItemChange]:
        pickable = self._pickable(item)
        for delta in pickable.deltas:
            name, risk = summary.label(delta, self._places), self._whole.risks.get(delta.path, "")
            is_file = delta.path not in pickable.internal
            yield ItemChange(delta.kind, name, _detail(delta), risk, is_file)

    @contextmanager
    def files(
        self, item: ReviewItem, *, only_risky: bool = False, as_guest: bool = False
    ) -> Iterator[tuple[list[FileDiff], bool]]:
        """The item's files, and whether `as_guest` withheld some that the sandbox may not read."""
        deltas, risks = self._pickable(item).deltas, self._whole.risks
        with self._reopen() as workspace:
            denied = diff.denied_paths(workspace) if as_guest else None
            with self._read(workspace, deltas) as changes:
                shown = deltas if denied is None else diff.visible_to_guest(changes, denied, deltas)
                writer = PatchWriter(changes)
                pairs = writer.pairs(d for d in shown if not only_risky or d.path in risks)
                files = [FileDiff(writer, pair, self._places, lambda: risks) for pair in pairs]
                yield files, len(shown) < len(deltas)

    @contextmanager
    def _read(self, workspace: WorkspaceDir, deltas: list[Delta]) -> Iterator[Changes]:
        """Reading the bases and walking the tree again would take longer than an item's diff."""
        if is_locked := workspace.try_lock():
            rollback.finish(workspace)
        with (
            explained(f"read workspace {workspace.id}"),
            Tree(workspace, locked=is_locked) as tree,
            DirCache(paths.ROOT) as host,
            closing(Bases(workspace, self._bases)) as bases,
        ):
            yield Changes(tree, host, bases, self._hidden, known=deltas)

    def apply(self, picked: Iterable[ReviewItem], reporter: Reporter | None = None) -> Applied:
        """Apply these items as they were seen, or raise ConflictError if they are no longer so.

        Picking a risky item is the yes for it. Picking a conflict overwrites the host, if that
        still has the version that was seen.
        """
        chosen = {item.number: self._pickable(item) for item in picked}
        deltas = [delta for number in sorted(chosen) for delta in chosen[number].deltas]
        request = ApplyRequest(lambda view: picks.propose(view, deltas, self._whole))
        reviewer = _AsReviewed(set(map(os.fsdecode, self._whole.risks)))
        with self._reopen() as workspace:
            return apply.run(workspace, request, reviewer, reporter or self._reporter)


class _AsReviewed(Reviewer):
    """Accepts the risks that the review showed, and nothing else."""

    def __init__(self, seen: set[str]) -> None:
        self._seen = seen

    def refuse(self, plan: ApplyPlan) -> NoReturn:
        picks.refuse(
            {
                os.fsencode(path): reason if path in plan.unwritable else f"conflict: {reason}"
                for path, reason in plan.conflicts.items()
            }
        )

    def confirm(self, plan: ApplyPlan) -> None:
        if unseen := [path for path in plan.risks if path not in self._seen]:
            picks.refuse({os.fsencode(path): plan.risks[path] for path in unseen})


def _detail(delta: Delta) -> str:
    base, new = delta.base, delta.new
    if delta.kind == REMOVED:
        return ""
    if delta.kind == ADDED:
        return "link" if new.kind == LINK else f"{new.kind}, mode {new.mode:o}"
    if base.kind == UNKNOWN:
        return "compared with what the host has now"
    if base.kind != new.kind:
        return f"{base.kind} -> {new.kind}"
    return f"mode {base.mode:o} -> {new.mode:o}" if base.mode != new.mode else ""
