"""Rewrites commits: onto another tip, or without some changes. Neither side is special here.

Files merge as they do in an apply, by `linediff.merge`, so no merge driver runs and a commit merges
just when its files do. Renames are not followed. Authors, dates and messages stay.
"""

from collections.abc import Callable, Container, Iterable, Mapping
from functools import cache

from chimera import text
from chimera.workspace import linediff
from chimera.workspace.git.command import GitError
from chimera.workspace.git.formats import EXECUTABLE, GITLINK, REGULAR, GitEntry
from chimera.workspace.git.objects import CommitObject, Diff, Objects

Seen = Callable[[bytes, GitEntry | None, GitEntry | None], GitEntry | None]
"""From a name, its committed entry and the host's, to the file that the guest found there."""


class ReplayConflictError(GitError):
    """Both sides changed one thing."""


def merge_entry(
    objects: Objects, base: GitEntry | None, ours: GitEntry | None, theirs: GitEntry | None
) -> GitEntry | None:
    """Raises ReplayConflictError."""
    if ours in (base, theirs):
        return theirs
    if theirs == base:
        return ours
    if not (base and ours and theirs):
        raise ReplayConflictError
    if not {base.mode, ours.mode, theirs.mode} <= {REGULAR, EXECUTABLE}:
        raise ReplayConflictError
    mode = theirs.mode if ours.mode == base.mode else ours.mode
    if base.id in (ours.id, theirs.id) or ours.id == theirs.id:
        return GitEntry(mode, theirs.id if ours.id == base.id else ours.id)
    try:
        texts = [objects.read(entry.id, b"blob") for entry in (base, ours, theirs)]
    except GitError:
        raise ReplayConflictError from None
    merged = linediff.merge(*texts) if all(map(linediff.is_text, texts)) else None
    if merged is None:
        raise ReplayConflictError
    return GitEntry(mode, objects.write(b"blob", merged))


def merge_from_seen(
    objects: Objects,
    name: bytes,
    entries: tuple[GitEntry | None, GitEntry | None, GitEntry | None],
    seen: Seen | None,
) -> GitEntry | None:
    """As `merge_entry`. An uncommitted edit that the guest found may be on both sides by now."""
    base, ours, theirs = entries
    try:
        return merge_entry(objects, base, ours, theirs)
    except ReplayConflictError:
        found = seen(name, base, ours) if seen else None
        if found is None:
            raise
        return merge_entry(objects, found, ours, theirs)


def replay(
    objects: Objects,
    base: str | None,
    tip: str,
    onto: str,
    seen: Seen | None = None,
    *,
    force: bool = False,
) -> dict[str, str]:
    """Puts the commits from `base` to `tip` on top of `onto`. Returns their new ids.

    Raises ReplayConflictError, unless with `force` the commit's version of each such file wins.
    """
    pending = objects.between([tip], [base, onto])
    inside = set(pending)
    fork = _fork(objects, tip, inside)
    if fork is None and base:
        raise GitError("the two histories have no commit in common")
    found = {fork: onto} if fork else {}
    root = None if fork else _root(objects, tip)
    hosts = cache(lambda: [objects.tree_of(id) for id in objects.between([onto], [fork])])
    for id in pending:
        commit = objects.commit(id)
        moved = next((parent for parent in commit.parents if parent in found), None)
        if moved is None and id != root:
            continue
        target, edits = objects.tree_of(found[moved] if moved else onto), {}
        old_tree = objects.tree_of(moved)
        theirs = objects.diff(old_tree, target)
        for name, (old, new) in objects.diff(old_tree, commit.tree).items():
            ours = theirs.get(name, (old, old))[1]
            try:
                edits[name] = merge_from_seen(objects, name, (old, ours, new), seen)
            except ReplayConflictError:
                is_first = old == objects.entry(objects.tree_of(fork), name)
                if new and is_first and any(objects.entry(tree, name) == new for tree in hosts()):
                    continue  # The host committed this very version, and went on from it.
                if not force:
                    raise ReplayConflictError(
                        f"the commit {text.quote(commit.subject)} clashes in {text.show(name)}"
                    ) from None
                edits[name] = new
        parents = tuple(found.get(parent, parent) for parent in commit.parents) or (onto,)
        found[id] = _write(objects, commit, objects.edit(target, edits), parents)
    return {id: new for id, new in found.items() if id in inside or id == tip}


def intermediate(objects: Objects, commits: list[str], stashes: Iterable[str]) -> set[bytes]:
    """The files that `commits` change, but in no stash and at no end of their history."""
    stashed = {id for stash in stashes for id in (stash, *objects.commit(stash).parents[1:])}
    inside = set(commits) - stashed
    changed: set[bytes] = set()
    lasting: set[bytes] = set()
    ends = set(inside)
    for id in commits:
        commit = objects.commit(id)
        names = objects.diff(objects.tree_of(next(iter(commit.parents), None)), commit.tree)
        if id in inside:
            changed.update(names)
            ends.difference_update(commit.parents)
        else:
            lasting.update(names)
    for end in ends:
        lasting.update(net_change(objects, end, inside))
    return changed - lasting


def net_change(objects: Objects, tip: str, commits: Container[str]) -> Diff:
    """What those of `commits` that lead to `tip` change in all."""
    return objects.diff(objects.tree_of(_fork(objects, tip, commits)), objects.tree_of(tip))


def _fork(objects: Objects, tip: str, inside: Container[str]) -> str | None:
    """The first commit outside, by first parents. None if those end in a root commit."""
    id: str | None = tip
    while id and id in inside:
        id = next(iter(objects.commit(id).parents), None)
    return id


def _root(objects: Objects, id: str) -> str:
    while parents := objects.commit(id).parents:
        id = parents[0]
    return id


def strip(
    objects: Objects,
    commits: Iterable[str],
    is_rejected: Callable[[str, bytes], bool],
    renamed: Mapping[str, str],
    kept: Container[str] = (),
) -> dict[str, str]:
    """Takes the rejected paths' changes out of `commits`, which have their parents first.

    `renamed` has the commits that were rewritten in submodules. Returns it with the commits that
    changed here. One that is left empty is dropped, unless it is to be `kept`.
    """
    found = dict(renamed)
    for id in commits:
        if id in found:
            continue
        commit = objects.commit(id)
        parents = tuple(found.get(parent, parent) for parent in commit.parents)
        olds = [objects.tree_of(parent) for parent in commit.parents] or [None]
        news = [objects.tree_of(parent) for parent in parents] or [None]
        own = objects.diff(olds[0], commit.tree)
        edits: dict[bytes, GitEntry | None] = {}
        for name, (before, after) in objects.diff(news[0], commit.tree).items():
            if is_rejected(id, name):
                # A merge may bring what the user did there.
                if all(objects.entry(other, name) != after for other in news[1:]):
                    edits[name] = before
            elif after and after.mode == GITLINK and after.id in found:
                edits[name] = after._replace(id=found[after.id])
            elif name not in own:
                edits[name] = before  # It was taken out of an earlier commit.
        if edits or parents != commit.parents:
            tree = objects.edit(commit.tree, edits)
            found[id] = _write(objects, commit, tree, parents, keep=id in kept)
    return found


def _write(
    objects: Objects, old: CommitObject, tree: str, parents: tuple[str, ...], *, keep: bool = False
) -> str:
    if len(parents) == 1 and not keep and tree == objects.tree_of(parents[0]):
        if not old.parents or old.tree != objects.tree_of(old.parents[0]):
            return parents[0]
    return objects.write_commit(old._replace(tree=tree, parents=parents))
