"""Plans a host index: the user's staged work stays staged, and so does the guest's."""

from collections.abc import Callable, Container, Mapping
from contextlib import suppress
from typing import NamedTuple

from chimera import text
from chimera.workspace.git import formats, replay
from chimera.workspace.git.command import GitError, GitRunner
from chimera.workspace.git.formats import GITLINK, TREE, GitEntry, Index
from chimera.workspace.git.objects import Objects
from chimera.workspace.git.replay import ReplayConflictError


class IndexRow(NamedTuple):
    """What an index has for one name."""

    mode: int
    id: str
    is_skipped: bool = False


INTENDED = IndexRow(0, "")
Edits = dict[bytes, tuple[IndexRow | None, IndexRow | None]]


def expand(objects: Objects, index: Index) -> Index:
    """With files in place of a sparse index's directories."""
    entries, skipped = dict(index.entries), set(index.skipped)
    for directory, entry in index.entries.items():
        if entry.mode == TREE:
            del entries[directory]
            inside = {directory + name: each for name, each in objects.files(entry.id).items()}
            entries.update(inside)
            skipped.update(inside)
    return index._replace(entries=entries, skipped=skipped)


def row(index: Index, name: bytes) -> IndexRow | None:
    entry = index.entries.get(name)
    if entry is None:
        return INTENDED if name in index.intended else None
    return IndexRow(*entry, name in index.skipped)


def rows(git: GitRunner) -> dict[bytes, IndexRow]:
    """Of the index that this git uses. An unmerged or merely intended entry matches no plan."""
    found = {}
    for line in git.run("ls-files", "-z", "--stage", "-t").split(b"\0")[:-1]:
        facts, _, name = line.partition(b"\t")
        tag, mode, id, stage = facts.split()
        found[name] = IndexRow(int(mode, 8), id.decode() if stage == b"0" else "-", tag == b"S")
    return found


def staged(
    objects: Objects, guest: Index, tip: str | None
) -> dict[bytes, tuple[GitEntry | None, GitEntry | None]]:
    """Where the guest's index differs from its commit."""
    committed = objects.files(objects.tree_of(tip))
    names = {name for name, _ in committed.items() ^ guest.entries.items()}
    found = {name: (committed.get(name), guest.entries.get(name)) for name in names}
    for name, (_, new) in found.items():
        is_known = new is None or new.mode in formats.MODES
        if not (formats.is_tracked_name(name) and is_known):
            raise GitError(f"the guest's index has a bad entry for {text.show(name)}")
        if new and new.mode != GITLINK and objects.kind(new.id) != b"blob":
            raise GitError(f"what the guest staged for {text.show(name)} is missing")
    return found


def take_over(
    objects: Objects,
    host: Index,
    guest: Index,
    tips: tuple[str | None, str | None],
    is_rejected: Callable[[bytes], bool],
    renamed: Mapping[str, str],
) -> Edits:
    """For a host index that is as the guest found it. `tips` are the guest's and the new one."""
    target: dict[bytes, GitEntry | None] = dict(objects.files(objects.tree_of(tips[1])))
    for name, (_, new) in staged(objects, guest, tips[0]).items():
        target[name] = new and new._replace(id=renamed.get(new.id, new.id))
    edits: Edits = {}
    for name in {*target, *host.entries, *host.intended, *guest.intended}:
        entry = target.get(name)
        wanted = IndexRow(*entry, name in guest.skipped) if entry else None
        if not entry and name in guest.intended and formats.is_tracked_name(name):
            wanted = INTENDED
        if wanted != row(host, name) and not is_rejected(name):
            edits[name] = (row(host, name), wanted)
    return edits


class IndexMerger:
    """Merges the guest's staged changes into a host index that the user has changed meanwhile."""

    def __init__(self, objects: Objects, host: Index, old: str | None, new: str | None) -> None:
        self._objects, self._host = objects, host
        self._new_tree = objects.tree_of(new)
        self._committed = objects.diff(objects.tree_of(old), self._new_tree)
        self._target: dict[bytes, GitEntry | None] = {}

    def add_commits(self, was_seen: Callable[[bytes, GitEntry], bool]) -> list[bytes]:
        """Returns the names at which the user's staged version clashes. It stays as it is."""
        clashes = []
        for name, (old, new) in self._committed.items():
            mine = self._host.entries.get(name)
            try:
                self._target[name] = replay.merge_entry(self._objects, old, mine, new)
            except ReplayConflictError:
                if mine and was_seen(name, mine):
                    self._target[name] = new
                else:
                    clashes.append(name)
        return sorted(clashes)

    def add_staged(self, guest: Index, tip: str | None, is_own: Callable[[bytes], bool]) -> None:
        """Where the user has staged a file too, the guest's edit stays unstaged."""
        for name, (old, new) in staged(self._objects, guest, tip).items():
            mine = self._target.get(name, self._host.entries.get(name))
            if is_own(name) and mine == self._objects.entry(self._new_tree, name):
                with suppress(ReplayConflictError):
                    self._target[name] = replay.merge_entry(self._objects, old, mine, new)

    def edits(self, skipped_by_guest: Container[bytes]) -> Edits:
        host, found = self._host, {}
        for name, entry in self._target.items():
            is_skipped = name in (host.skipped if name in host.entries else skipped_by_guest)
            if entry != host.entries.get(name):
                found[name] = (row(host, name), IndexRow(*entry, is_skipped) if entry else None)
        return found


def changed_files(git: GitRunner) -> set[bytes]:
    """The tracked files that are staged or edited."""
    options = ("--porcelain", "-z", "--no-renames", "-uno", "--ignore-submodules=all")
    return {line[3:] for line in git.run("status", *options).split(b"\0")[:-1]}
