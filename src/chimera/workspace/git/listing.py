"""The commits that a guest made, for a review. Writes nothing to the host."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from chimera import paths, text
from chimera.linux.dirfd import DirCache
from chimera.workspace import groups, state
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.git import formats, layout, quarantine, worktrees
from chimera.workspace.git.command import GitError
from chimera.workspace.git.formats import HEAD, STASH, TAGS, GitEntry
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.objects import Objects
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.view import WorkspaceView


@dataclass(frozen=True, slots=True)
class Commit:
    """A guest's commit, as a review shows it."""

    repository: bytes
    """Its git directory."""
    id: str
    subject: str
    branch: str
    """A branch's name, or `HEAD`, `stash` or `tag NAME`."""
    files: tuple[bytes, ...]


def internals(changes: Changes, places: ProjectPlaces) -> set[bytes]:
    """The changed paths that arrive as commits, and never as files."""
    return {delta.path for each in layout.find(changes, places) for delta in each.internals}


def guests(view: WorkspaceView, places: ProjectPlaces) -> list[GuestRepository]:
    return [_guest_of(view, each) for each in layout.find(view.changes, places)]


def of_project(view: WorkspaceView, places: ProjectPlaces) -> GuestRepository | None:
    """Also if the guest has not touched it. None if the host has no repository there."""
    common = worktrees.git_directories(places.project)[1]
    changed = (each for each in layout.find(view.changes, places) if each.directory == common)
    repository = next(changed, None) or layout.open_at(view.changes, common)
    return _guest_of(view, repository) if repository else None


def _guest_of(view: WorkspaceView, repository: layout.Repository) -> GuestRepository:
    manifest = view.workspace.manifest
    return GuestRepository(view.changes, repository, manifest.since or manifest.began)


def tips(guest: GuestRepository) -> list[tuple[bytes, str]]:
    """Each reference that may lead to new commits."""
    found = [(name, moved.tip) for name, moved in guest.arriving.items()]
    heads = [guest.head(each) for each in guest.repository.checkouts if guest.has_used(each)]
    found += [head for head in heads if head[0] == HEAD]
    found += [(STASH, entry.new) for entry in guest.stashes]
    return [(name, id) for name, id in found if id]


def on_host(guest: GuestRepository) -> list[str]:
    """All that keeps a commit of the host's alive, but for reflogs."""
    stashes = formats.reflog(guest.on_host(guest.repository.directory + b"/logs/" + STASH))
    heads = [guest.on_host(each.directory + b"/HEAD") for each in guest.repository.checkouts]
    others = [*(entry.new for entry in stashes), *map(formats.object_id, heads)]
    return [*guest.host_refs.values(), *filter(None, others)]


def commits(view: WorkspaceView, places: ProjectPlaces) -> list[Commit]:
    """Oldest first. A repository whose commits cannot be fetched has none; `apply` says why."""
    found: list[Commit] = []
    for guest in guests(view, places):
        if wanted := tips(guest):
            with suppress(GitError), quarantine.opened(guest) as objects:
                quarantine.fetch(objects, guest, [id for _, id in wanted])
                known = [*on_host(guest), *guest.ledger.refs.values()]
                known += [moved.base for moved in guest.arriving.values()]
                found += describe(objects, guest.repository, places, wanted, known)
    return found


def describe(
    objects: Objects,
    repository: layout.Repository,
    places: ProjectPlaces,
    wanted: Iterable[tuple[bytes, str]],
    known: Iterable[str | None],
) -> Iterator[Commit]:
    """A commit is listed once, under the shortest branch that has it."""
    top, known = repository.top(places), list(known)
    ranges = [(name, tip, objects.between([tip], known)) for name, tip in wanted]
    ranges.sort(key=lambda each: (not each[0].startswith(formats.BRANCHES), len(each[2])))
    seen = set()
    for name, tip, ids in ranges:
        label = text.decode(formats.short(name))
        label = "stash" if name == STASH else f"tag {label}" if name.startswith(TAGS) else label
        # A stash keeps its index and its untracked files in commits of their own.
        parts = objects.commit(tip).parents[1:] if name == STASH and ids else ()
        for id in ids:
            if id not in seen and id not in parts:
                seen.add(id)
                names = touched(objects, id)
                if name == STASH and id == tip:
                    names |= names.union(*(touched(objects, part) for part in parts))
                files = tuple(paths.join(top, each) for each in sorted(names))
                yield Commit(repository.directory, id, objects.commit(id).subject, label, files)


def touched(objects: Objects, id: str) -> set[bytes]:
    """The files in which a commit differs from all of its parents."""
    commit = objects.commit(id)
    olds = [objects.tree_of(parent) for parent in commit.parents] or [None]
    return set.intersection(*(set(objects.diff(old, commit.tree)) for old in olds))


def holds(objects: Objects, side: DirCache, path: bytes, entry: GitEntry | None) -> bool:
    """Whether a file of the tree or the host is just what an entry says, with no filter."""
    now = state.of(side.stat(path))
    if entry is None or now.kind not in (state.FILE, state.LINK):
        return entry is None and now.kind in (state.ABSENT, state.OTHER)
    content = side.readlink(path) if now.kind == state.LINK else formats.read(side, path)
    return content is not None and entry == (mode_of(now), objects.name(b"blob", content))


def mode_of(file: state.State) -> int:
    if file.kind == state.LINK:
        return formats.SYMLINK
    return formats.EXECUTABLE if file.mode & 0o100 else formats.REGULAR


def committed(objects: Objects, changes: Changes, top: bytes, tip: str | None) -> set[bytes]:
    """The changed paths of a work tree that are as a commit has them."""
    files = objects.files(objects.tree_of(tip))
    directories = paths.above(paths.join(top, name) for name in files)

    def is_committed(delta: Delta) -> bool:
        if delta.new.kind == state.DIRECTORY:
            return delta.path in directories
        entry = files.get(paths.relative(delta.path, top))
        was_directory = entry is None and delta.path in directories
        return not was_directory and holds(objects, changes.tree, delta.path, entry)

    inside = [d for d in changes.within([top]) if not groups.repository(d.path)]
    return {delta.path for delta in inside if is_committed(delta)}


def delivered(view: WorkspaceView, places: ProjectPlaces) -> set[bytes]:
    """The changed paths that an earlier apply brought to the host inside commits."""
    found: set[bytes] = set()
    for guest in guests(view, places):
        if not (guest.ledger.refs or guest.ledger.stashes) or guest.arriving or guest.stashes:
            continue
        with suppress(GitError), quarantine.opened(guest) as objects:
            for checkout in filter(guest.has_used, guest.repository.checkouts):
                tip = guest.head(checkout)[1]
                quarantine.fetch(objects, guest, [tip])
                lost = {text.encode(name) for _, names in guest.ledger.rejected for name in names}
                held = committed(objects, view.changes, checkout.top, tip)
                found |= {path for path in held if paths.relative(path, checkout.top) not in lost}
            found.update(guest.deltas)
    return found
