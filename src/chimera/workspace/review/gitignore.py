"""Which paths git ignores, by the rules that the host had when the workspace began.

The host's `git check-ignore` decides, in a temporary work tree that holds only those rules. What
a guest wrote can make a path count as tracked. It makes none ignored, but in `_SELF_IGNORING`.
"""

import os
import tempfile
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import partial

from chimera import paths, text
from chimera.linux import host
from chimera.workspace import groups, manifest, pins, state
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.git import formats, worktrees
from chimera.workspace.git.command import GitError, GitRunner
from chimera.workspace.review.risks import Risks
from chimera.workspace.state import ABSENT, DIRECTORY, FILE

_RULES = b".gitignore"
_MANY = 1000
# The tools that make these directories put a .gitignore in them that says `*`.
_SELF_IGNORING = frozenset(
    b".venv venv .pytest_cache .mypy_cache .ruff_cache .hypothesis .tox .nox .pixi htmlcov".split()
)
# In a partial clone, reading an old .gitignore must not start a download.
_ENV = {b"GIT_ALLOW_PROTOCOL": b"none", b"GIT_FLUSH": b"0"}


def ignored(changes: Changes, some: Iterable[bytes]) -> set[bytes]:
    """Those of these paths, the host's or the guest's, that git ignores.

    None is if git cannot be asked. A directory that holds a tracked file is not.
    """
    described = manifest.decode(host.read(manifest.FILE, changes.tree.workspace))
    places = groups.places_for(described)
    asked = [path for path in some if places.in_project(path) and not groups.repository(path)]
    tops = {
        directory
        for directory in paths.above(asked)
        if paths.within(directory, places.project)
        and not paths.within(places.home, directory)
        and os.path.lexists(paths.join(directory, b".git"))
    }
    by_top: dict[bytes, list[bytes]] = {}
    for path in asked:
        if top := paths.enclosing(paths.parent(path), tops):
            by_top.setdefault(top, []).append(path)
    # An imported workspace says nothing true of this host's past.
    since = None if described.foreign else described.since or described.began
    found: set[bytes] = set()
    for top, inside in by_top.items():
        with suppress(GitError, OSError):
            found |= _WorkTree(changes, top, since).ignored(inside)
    return found


def left_out(
    changes: Changes, places: groups.ProjectPlaces, deltas: list[Delta], named: Collection[bytes]
) -> tuple[list[Delta], str]:
    """The changes for a patch, and a warning about the others if there are any.

    An ignored path that was `named` counts, with all below it, and so does a risky change.
    """
    found = ignored(changes, {*named, *(delta.path for delta in deltas)})
    asked = found.intersection(named)
    others = [delta for delta in deltas if delta.path in found]
    if asked:
        others = [delta for delta in others if not paths.enclosing(delta.path, asked)]
    out = {delta.path for delta in others} - Risks(changes, places).of(others).keys()
    if not out:
        return deltas, ""
    tops = sorted(path for path in out if paths.parent(path) not in out)
    where = text.some(list(map(places.short, tops)))
    count = text.count(len(out), "change")
    warning = f"left out of the patch, as ignored by git: {count} ({where})"
    return [delta for delta in deltas if delta.path not in out], warning


class _WorkTree:
    """The ignore rules of one of the host's work trees, as they were at `since`."""

    def __init__(self, changes: Changes, top: bytes, since: int | None) -> None:
        self._changes, self._top, self._since = changes, top, since
        self._directory = worktrees.git_directories(top)[0]
        self._pin = pins.of(changes.tree.workspace)

    def ignored(self, some: list[bytes]) -> set[bytes]:
        if os.geteuid() not in (0, os.stat(self._directory).st_uid):
            return set()  # Git itself reads no settings of another user's.
        above = {directory for directory in paths.above(some) if paths.within(directory, self._top)}
        whole = set(filter(self._ignores_itself, above))
        if len(some) > _MANY:
            # Most lie in a few directories, and all in an ignored directory is ignored.
            depth = self._top.count(b"/")
            high = {directory for directory in above if directory.count(b"/") <= depth + 1}
            whole |= self._matching(list(high - {self._top}), high)
        covered = {directory for directory in above if paths.enclosing(directory, whole)}
        found = {path for path in some if path in whole or paths.parent(path) in covered}
        found |= self._matching([path for path in some if path not in found], above - covered)
        return self._untracked(found) if found else found

    def _matching(self, some: list[bytes], above: set[bytes]) -> set[bytes]:
        with tempfile.TemporaryDirectory(prefix=b"chimera-ignore-") as copy:

            def make(directory: bytes) -> bytes:
                made = os.path.join(copy, paths.relative(directory, self._top))
                os.makedirs(made, exist_ok=True)
                return made

            for directory in above:
                if rules := self._rules(paths.join(directory, _RULES)):
                    with open(os.path.join(make(directory), _RULES), "wb") as file:
                        file.write(rules)
            for path in some:  # A rule that ends in a slash is only for directories.
                with suppress(OSError):
                    if path in above or self._is_directory(path):
                        make(path)
            # A name that starts with a colon would be a pathspec's magic.
            names = b"".join(b"./%s\0" % paths.relative(path, self._top) for path in some)
            git = GitRunner(self._directory, copy, _ENV)
            out = git.run("check-ignore", "--no-index", "--stdin", "-z", stdin=names, accept=(0, 1))
        return {paths.join(self._top, name[2:]) for name in out.split(b"\0") if name}

    def _is_directory(self, path: bytes) -> bool:
        kind = state.of(self._changes.tree.stat(path)).kind
        if kind in (FILE, state.LINK, DIRECTORY):
            return kind == DIRECTORY
        return self._changes.on_host(path).kind == DIRECTORY

    def _rules(self, path: bytes) -> bytes | None:
        changes = self._changes
        if self._pin and self._pin.holds(path) and paths.enclosing(path, changes.hidden) is None:
            return formats.read(changes.host, self._pin.real(path))
        if self._since is not None and path in changes.bases.records:
            base = changes.bases.records[path]
            copy = changes.bases.content(path, base)
            if base.kind == ABSENT or copy is not None:
                return copy
        now = changes.on_host(path)
        if now.kind != FILE:
            return None
        if not self._since or now.mtime <= self._since:
            return formats.read(changes.host, path)
        # The host has written it since. What was committed then is the nearest that is known.
        name = b"HEAD@{@%d +0000}:%s" % (self._since // 10**9, paths.relative(path, self._top))
        return GitRunner(self._directory, env=_ENV).run("cat-file", "blob", name, accept=(0, 128))

    def _ignores_itself(self, directory: bytes) -> bool:
        """The guest's word counts only for a directory that it made."""
        if paths.split(directory)[1] not in _SELF_IGNORING or directory == self._top:
            return False
        changes, path = self._changes, paths.join(directory, _RULES)
        rules = formats.read(changes.host, path) if changes.on_host(path).kind == FILE else None
        if rules is None and changes.bases.of(directory).kind == ABSENT:
            rules = formats.read(changes.tree, path)
        lines = [line for line in (rules or b"").splitlines() if line and line[:1] != b"#"]
        return lines == [b"*"]

    def _untracked(self, some: set[bytes]) -> set[bytes]:
        changes = self._changes
        on_host = partial(formats.read, changes.host)
        indexes = [formats.index(self._directory, on_host)]

        def in_guest(path: bytes) -> bytes | None:
            return formats.read(changes.tree, path) or on_host(path)

        if changes.tree.replaced(self._directory + b"/index"):
            with suppress(GitError):
                indexes.append(formats.index(self._directory, in_guest))
        names = set().union(*(index.entries.keys() | index.intended for index in indexes))
        tracked = {paths.join(self._top, name.rstrip(b"/")) for name in names}
        return some - tracked - paths.above(tracked)
