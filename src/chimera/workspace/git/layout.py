"""Finds the host's repositories that a guest changed: see gitrepository-layout(5)."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from chimera import paths
from chimera.workspace import pins, state
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.git import formats, worktrees
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.state import DIRECTORY

LEDGER = b"chimera-applied"
OPERATIONS = {
    b"rebase-merge": "a rebase",
    b"rebase-apply": "a rebase or `git am`",
    b"MERGE_HEAD": "a merge",
    b"CHERRY_PICK_HEAD": "a cherry-pick",
    b"REVERT_HEAD": "a revert",
    b"sequencer": "a cherry-pick or revert",
}

# What only git itself writes. All else, such as settings and hooks, is reviewed as a file.
_INTERNAL = re.compile(
    rb"(objects|refs|logs|rr-cache|rebase-merge|rebase-apply|sequencer|lost-found|lfs)(/.*)?"
    rb"|[A-Z_]+|index|sharedindex\.\w+|packed-refs(\.new)?|shallow|gc\.(log|pid)|[^/]+\.lock"
    rb"|info/(refs|grafts)|" + LEDGER,
    re.DOTALL,
)
_SETTING = re.compile(
    rb"/(config(\.worktree)?|description|hooks(/[^/]+)?|info(/(?!refs|grafts)[^/]+)?)\Z"
)
LFS_OBJECT = re.compile(rb"lfs/objects/[0-9a-f]{2}/[0-9a-f]{2}/([0-9a-f]{64})")


class Checkout(NamedTuple):
    """One work tree of a repository."""

    directory: bytes
    """Where its HEAD and its index lie."""
    top: bytes
    """Its work tree."""


class Repository(NamedTuple):
    """A repository of the host's, with the guest's changes inside its git directory."""

    directory: bytes
    object_format: str
    checkouts: list[Checkout]
    internals: list[Delta]
    new_checkouts: list[bytes]
    """The git directories of the work trees that the guest added. They arrive as files."""

    def top(self, places: ProjectPlaces) -> bytes:
        """The work tree that the paths of its commits are shown in."""
        tops = [checkout.top for checkout in self.checkouts]
        return places.project if places.project in tops else next(iter(tops), self.directory)


def is_git_directory(directory: bytes) -> bool:
    """On the host."""
    return os.path.isfile(directory + b"/HEAD") and os.path.isdir(directory + b"/objects")


def find(changes: Changes, places: ProjectPlaces) -> list[Repository]:
    """Outer ones first. One that the guest made, or deleted whole, is only files."""
    found: dict[bytes, Repository | None] = {}

    def lookup(directory: bytes) -> Repository | None:
        if directory not in found:
            found[directory] = open_at(changes, directory)
        return found[directory]

    for delta in changes.deltas:
        outer = places.repository(delta.path)
        repository = lookup(outer) if outer and outer != delta.path else None
        while repository and delta.path.startswith(repository.directory + b"/modules/"):
            modules = repository.directory + b"/modules/"
            inner = [above for above in paths.ancestors(delta.path) if above.startswith(modules)]
            repository = next(filter(None, map(lookup, reversed(inner))), None)
        if repository:
            _add_change(repository, delta)
    changed = {path: each for path, each in found.items() if each and each.internals}
    if changes.deltas and (pin := pins.of(changes.tree.workspace)):
        own, common = worktrees.git_directories(places.project)
        if has_left_pin(changes, pin, own) and (repository := lookup(common)):
            changed[common] = repository
    return [changed[path] for path in sorted(changed, key=lambda path: (path.count(b"/"), path))]


def has_left_pin(changes: Changes, pin: pins.Pin, directory: bytes) -> bool:
    """Whether the host has switched to another branch than the pin has."""
    head = directory + b"/HEAD"
    then, now = (formats.read(changes.host, path) for path in (pin.real(head), head))
    return then is not None and formats.head_ref(then) != formats.head_ref(now)


def _add_change(repository: Repository, delta: Delta) -> None:
    name = paths.relative(delta.path, repository.directory)
    if name.startswith(b"worktrees/") and name.count(b"/") > 1:
        _, which, name = name.split(b"/", 2)
        directory = b"%s/worktrees/%s" % (repository.directory, which)
        if all(checkout.directory != directory for checkout in repository.checkouts):
            if name == b"HEAD":
                repository.new_checkouts.append(directory)
            return
    if _INTERNAL.fullmatch(name):
        repository.internals.append(delta)


def open_at(changes: Changes, directory: bytes) -> Repository | None:
    """None unless the host has a repository there that the guest has not deleted."""
    if state.of(changes.tree.stat(directory)).kind not in (DIRECTORY, state.ABSENT):
        return None
    if os.path.realpath(directory) != directory or not is_git_directory(directory):
        return None
    settings = dict(worktrees.settings(directory + b"/config"))
    if settings.get("extensions.refstorage", b"files") != b"files":
        return None
    object_format = "sha256" if settings.get("extensions.objectformat") == b"sha256" else "sha1"
    return Repository(directory, object_format, checkouts(directory), [], [])


def checkouts(directory: bytes) -> list[Checkout]:
    settings = dict(worktrees.settings(directory + b"/config"))
    settings.update(worktrees.settings(directory + b"/config.worktree"))
    found = []
    if configured := settings.get("core.worktree"):
        found.append(Checkout(directory, os.path.realpath(os.path.join(directory, configured))))
    elif directory.endswith(b"/.git") and settings.get("core.bare") != b"true":
        found.append(Checkout(directory, paths.parent(directory)))
    linked = directory + b"/worktrees"
    for name in sorted(os.listdir(linked)) if os.path.isdir(linked) else ():
        own = paths.join(linked, name)
        if pointer := worktrees.read(own + b"/gitdir").rstrip(b"\r\n").replace(b"\0", b""):
            top = os.path.realpath(os.path.dirname(os.path.join(own, pointer)))
            found.append(Checkout(own, top))
    return found


def is_partial(repository: bytes) -> bool:
    with suppress(OSError):
        packs = os.listdir(repository + b"/objects/pack")
        return any(name.endswith(b".promisor") for name in packs)
    return False


def operation(checkout: Checkout) -> str | None:
    """One that is unfinished on the host."""
    begun = (name for name in OPERATIONS if os.path.lexists(paths.join(checkout.directory, name)))
    return OPERATIONS.get(next(begun, b""))


def rebased_branch(checkout: Checkout) -> bytes | None:
    """HEAD is detached during a rebase, which moves this branch at its end."""
    for name in (b"/rebase-merge/head-name", b"/rebase-apply/head-name"):
        if (ref := worktrees.read(checkout.directory + name).strip()).startswith(b"refs/"):
            return ref
    return None


def is_setting(path: bytes) -> bool:
    """Whether it is a setting or a hook of a repository that the host has. Each stands alone."""
    found = _SETTING.search(path)
    return bool(found and is_git_directory(path[: found.start()]))
