"""Files that the host changed during a run, before the guest's version had a base.

The guest may have started from the host's later version, or from one that it read before. No time
can tell, since a program may read long before it writes. So the base is unknown unless the
guest's content shows that it has the host's edit, and that is judged by how the run left it.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator

from chimera.linux import dirfd
from chimera.workspace import linediff, state
from chimera.workspace.bases import MAX_COPIED, Bases
from chimera.workspace.bases.walk import walk
from chimera.workspace.state import ABSENT, CHUNK, DELETED, FILE, UNKNOWN, State
from chimera.workspace.tree import Tree


def resolved(tree: Tree, recorded: Bases) -> Iterator[tuple[bytes, State]]:
    """The bases that can be told from the tree as it is now."""
    deleted = {}
    for path, (_, later) in recorded.revisions.items():
        if not recorded.is_undecided(path):
            continue
        try:
            status = tree.stat(path)
            if status is None or state.in_tree(tree, status).kind == DELETED:
                deleted[path] = later
            elif base := base_of(tree, recorded, path):
                yield path, base
        except (PermissionError, *dirfd.MISSING):
            continue  # A guest that is still running has closed or removed it.
    moved = _digests_in_tree(tree, recorded, list(deleted.values())) if deleted else set()
    yield from ((path, later) for path, later in deleted.items() if later.digest in moved)


def _digests_in_tree(tree: Tree, recorded: Bases, wanted: list[State]) -> set[str]:
    """A file that was moved has taken the host's edit along."""
    facts = {(each.size, each.mtime) for each in wanted}
    return {
        state.examined(tree, entry.path, entry.new).digest
        for entry in walk(tree, recorded, live=True)
        if entry.new.kind == FILE and (entry.new.size, entry.new.mtime) in facts
    } - {""}


def base_of(tree: Tree, recorded: Bases, path: bytes) -> State | None:
    """For a path that has a revision, and that the tree holds."""
    earlier, later = recorded.revisions[path]
    status = tree.stat(path)
    new = state.examined(tree, path, state.in_tree(tree, status)) if status else state.NOTHING
    if new.kind != FILE:
        return None
    if later.digest and new.ctime >= later.ctime and _has_attributes(earlier, later, new):
        if state.same_content(new, later) or _has_content(tree, recorded, path, new):
            return later
    return earlier if state.same(new, earlier) else None


def _has_attributes(earlier: State, later: State, new: State) -> bool:
    """Whether the guest has the mode, owner and xattrs that the host may have given it."""
    is_copy = state.same_content(new, later) and new.mtime == later.mtime
    return is_copy or any(
        other.kind == FILE and state.same_attributes(other, later) and other.xattrs == later.xattrs
        for other in (earlier, new)
    )


def _has_content(tree: Tree, recorded: Bases, path: bytes, new: State) -> bool:
    earlier, later = recorded.revisions[path]
    if earlier.kind == UNKNOWN:
        return False
    # If the host cut the end off, the guest's older content would begin with the rest too.
    if earlier.size <= later.size <= new.size and _prefix(tree, path, later.size) == later.digest:
        return True
    before = b"" if earlier.kind == ABSENT else recorded.content(path, earlier)
    after = recorded.content(path, later)
    if before is None or after is None or new.size > 8 * MAX_COPIED:
        return False
    return includes_edit(before, after, state.read_file(tree, path, new.size))


def _prefix(tree: Tree, path: bytes, size: int) -> str:
    digest = hashlib.sha256()
    with open(tree.open(path), "rb", 0) as file:
        for offset in range(0, size, CHUNK):
            digest.update(os.pread(file.fileno(), min(CHUNK, size - offset), offset))
    return digest.hexdigest()


def includes_edit(before: bytes, after: bytes, guests: bytes) -> bool:
    """Whether `guests` has every line that the edit added, and none that it removed."""
    old, edited, new = linediff.split(before), linediff.split(after), linediff.split(guests)
    by_host, by_guest = linediff.edits(old, edited), linediff.edits(edited, new)
    if not by_host:
        # The host may have had less for a while, as between `git stash` and `git stash pop`.
        return all(edit.start == edit.end for edit in by_guest)
    replaced = {line for edit in by_guest for line in range(edit.start, edit.end)}
    touching = {place: edit for edit in by_guest for place in range(edit.start, edit.end + 1)}
    gained = Counter(new) - Counter(edited)
    for edit in by_host:
        removed = set(old[edit.start : edit.end])
        near = [touching[place] for place in (edit.new_start, edit.new_end) if place in touching]
        if edit.new_start == edit.new_end:
            if near or not removed.isdisjoint(gained):
                return False
        elif not replaced.isdisjoint(range(edit.new_start, edit.new_end)) or any(
            not removed.isdisjoint(new[each.new_start : each.new_end]) for each in near
        ):
            return False
    return True
