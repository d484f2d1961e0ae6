"""What a guest did in a repository of the host's, in git's terms. Every string is safe to print."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.workspace.changes import Changes
from chimera.workspace.git import formats, layout
from chimera.workspace.git.command import GitError
from chimera.workspace.git.formats import BRANCHES, HEAD
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.view import WorkspaceView

if TYPE_CHECKING:
    from chimera.workspace.git.listing import Commit

MAX_SUBJECT = 200
_SHORT_SUBJECT, _SHORT_ID = 50, 7


class GitActivity:
    """The commits, branches, tags and stashes that a guest made in one repository."""

    def __init__(
        self, guest: GuestRepository, places: ProjectPlaces, commits: Sequence[Commit] = ()
    ) -> None:
        """Of `commits`, it keeps those that are this repository's."""
        self.guest, self.places, self.directory = guest, places, guest.repository.directory
        self.commits = [each for each in commits if each.repository == self.directory]

    @property
    def where(self) -> str:
        """Nothing for the project's own repository."""
        top = self.guest.repository.top(self.places)
        return "" if top == self.places.project else f" in {self.places.short(top)}"

    def label(self) -> str:
        """All of it in a few words."""
        parts = [
            f"{text.count(len(some), 'commit')} {place}"
            for place, some in self.by_branch().items()
            if some[0].branch != "stash"
        ]
        return self._joined(parts, {commit.branch for commit in self.commits})

    def label_by_reflog(self) -> str:
        """As `label`, without the objects, which only a sandbox may read."""
        guest, parts, covered = self.guest, [], set()
        logs = {name: guest.logged(name) for name, moved in guest.arriving.items() if moved.tip}
        for checkout in filter(guest.has_used, guest.repository.checkouts):
            if guest.head(checkout)[0] == HEAD:
                entries = guest.logged(HEAD, checkout.directory)
                switches = [i for i, e in enumerate(entries) if e.message.startswith(b"checkout")]
                logs[HEAD] = entries[switches[-1] + 1 :] if switches else entries
        for name, entries in logs.items():
            branch = text.decode(formats.short(name))
            steps = [e.message for e in entries if not e.message.lower().startswith(b"branch: ")]
            if not steps:
                continue
            covered.add(branch)
            if subjects := _subjects(steps):
                listed = text.some([f'"{_cut(each, _SHORT_SUBJECT)}"' for each in subjects], 2)
                parts.append(f"{text.count(len(subjects), 'commit')} {_place(branch)} ({listed})")
            else:
                parts.append(f"new history {_place(branch)}")
        return self._joined(parts, covered)

    def _joined(self, parts: list[str], covered: set[str]) -> str:
        parts += self._references(covered)
        if self.guest.stashes:
            parts.append("a stash" if len(self.guest.stashes) == 1 else "stashes")
        if not parts:
            checkouts = self.guest.repository.checkouts
            is_staged = any(each.directory + b"/index" in self.guest.deltas for each in checkouts)
            parts.append("changes to git's index" if is_staged else "changes to git's records")
        return text.some(parts, 3) + self.where

    def _references(self, covered: set[str]) -> Iterator[str]:
        for name, moved in self.guest.arriving.items():
            short = text.decode(formats.short(name))
            shown = _cut(short, MAX_SUBJECT)
            if not name.startswith(BRANCHES):
                yield f"new tag {shown}"
            elif moved.tip is None:
                yield f"branch {shown} deleted"
            elif short not in covered:
                yield f"branch {shown} moved" if moved.base else f"new branch {shown}"

    def by_branch(self) -> dict[str, list[Commit]]:
        found: dict[str, list[Commit]] = {}
        for commit in self.commits:
            found.setdefault(_place(commit.branch), []).append(commit)
        return found

    def lines(self, limit: int) -> Iterator[str]:
        """The commits under their branches, oldest first."""
        for place, some in self.by_branch().items():
            yield f"{place}:"
            if len(some) > limit:
                yield f"  {text.count(len(some) - limit, 'earlier commit')}"
            yield from (f"  {line(commit)}" for commit in some[-limit:])

    def switches(self) -> list[str]:
        """A sentence for each work tree that an apply would put on another branch."""
        guest, found = self.guest, []
        for checkout in filter(guest.has_used, guest.repository.checkouts):
            path = checkout.directory + b"/HEAD"
            old, new = formats.head_ref(guest.on_host(path)), guest.head(checkout)[0]
            if old != new and checkout in self._following():
                is_own = checkout.top == self.places.project
                which = "" if is_own else f" {self.places.short(checkout.top)}"
                found.append(f"apply switches{which} from {_head(old)} to {_head(new)}")
        return found

    def _following(self) -> list[layout.Checkout]:
        from chimera.workspace.git import merge, quarantine

        with suppress(GitError), quarantine.opened(self.guest) as objects:
            plan = merge.RepositoryMerge(self.guest, objects, self.places, self.places.in_project)
            return plan.following
        return []


def find(changes: Changes, places: ProjectPlaces, since: int) -> list[GitActivity]:
    """Without their commits."""
    return [
        GitActivity(GuestRepository(changes, each, since), places)
        for each in layout.find(changes, places)
    ]


def listed(view: WorkspaceView, places: ProjectPlaces) -> list[GitActivity]:
    """With their commits."""
    from chimera.workspace.git import listing

    commits = listing.commits(view, places)
    return [GitActivity(guest, places, commits) for guest in listing.guests(view, places)]


def holding(activities: list[GitActivity], some: set[bytes]) -> set[bytes]:
    """Those of these paths at or below which a commit changes a file."""
    files = {
        path for activity in activities for commit in activity.commits for path in commit.files
    }
    return some & (files | paths.above(files))


def line(commit: Commit) -> str:
    return f"{commit.id[:_SHORT_ID]} {_cut(commit.subject, MAX_SUBJECT)}"


def _cut(words: str, limit: int) -> str:
    return text.show(words if len(words) <= limit else words[: limit - 3] + "...")


def _head(ref: bytes) -> str:
    return "a detached HEAD" if ref == HEAD else _cut(text.decode(formats.short(ref)), MAX_SUBJECT)


def _place(branch: str) -> str:
    special = {"HEAD": "on no branch", "stash": "in the stash"}
    return special.get(branch) or f"on {_cut(branch, MAX_SUBJECT)}"


def _subjects(steps: list[bytes]) -> list[str] | None:
    """From a reflog's messages. None if one of them can stand for any number of commits."""
    subjects: list[str] = []
    for step in steps:
        action, _, subject = step.partition(b": ")
        if action == b"commit (amend)":
            del subjects[-1:]
        elif action not in (b"commit", b"commit (initial)", b"cherry-pick", b"revert"):
            return None
        subjects.append(text.decode(subject))
    return subjects
