"""`apply --branch`: all of a guest's work in a repository, committed or not, as new branches."""

import itertools
import os
import re
import tempfile
import time
from collections.abc import Iterable

from chimera import paths, text
from chimera.errors import UsageError
from chimera.workspace import groups, state
from chimera.workspace.changes import REMOVED, Delta
from chimera.workspace.git import command, formats, index, listing, merge, quarantine, replay
from chimera.workspace.git.choice import PathChoice
from chimera.workspace.git.formats import BRANCHES, GITLINK, GitEntry
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.layout import Checkout
from chimera.workspace.git.objects import CommitObject, Objects
from chimera.workspace.git.update import RepositoryUpdate
from chimera.workspace.state import DIRECTORY, FILE, LINK

_CONVERTING = ("filter", "ident", "working-tree-encoding")
_NOBODY = b"Chimera <chimera@localhost> %d +0000"


def choose_name(guest: GuestRepository, given: str, label: str) -> bytes:
    if given:
        ref = BRANCHES + os.fsencode(given)
        if not formats.is_ref_name(ref) or given.startswith("-") or given in ("HEAD", "@"):
            raise UsageError(f"{text.quote(given)} is no valid name for a branch")
        if ref in guest.host_refs:
            raise UsageError(f"the branch {text.quote(given)} exists; give --branch another name")
        return ref
    first = BRANCHES + b"chimera/" + re.sub(rb"[^\w-]", b"-", os.fsencode(label))
    names = (first + (b"-%d" % n if n > 1 else b"") for n in itertools.count(1))
    return next(name for name in names if name not in guest.host_refs)


def decide(
    guest: GuestRepository,
    objects: Objects,
    places: groups.ProjectPlaces,
    checkout: Checkout,
    ref: bytes,
    deltas: list[Delta],
    choice: PathChoice,
    message: str,
) -> merge.MergeResult:
    """`deltas` are the work tree's. The guest's other branches get `ref` and their own name."""
    own, tip = guest.head(checkout)
    staged = guest.index(checkout)
    moved = {n: m.tip for n, m in guest.arriving.items() if n.startswith(BRANCHES) and m.tip}
    wanted = [tip, *moved.values()]
    if staged:
        known = set(formats.index(checkout.directory, guest.on_host).entries.values())
        wanted += [e.id for e in staged.entries.values() if e not in known and e.mode != GITLINK]
    quarantine.fetch(objects, guest, wanted)

    edits: dict[bytes, GitEntry | None] = {}
    if staged and not staged.is_unmerged:
        pairs = index.staged(objects, index.expand(objects, staged), tip)
        edits = {name: new for name, (_, new) in pairs.items()}
    tracked = {*objects.files(objects.tree_of(tip)), *(staged.entries if staged else ())}
    files = _FileAdder(guest, objects, checkout)
    edits |= files.edits(deltas, tracked)
    tree = objects.edit(objects.tree_of(tip), edits)
    has_edits = tree != (objects.tree_of(tip) or objects.edit(None, {}))
    if has_edits:
        parents, headers = (tip,) if tip else (), _headers(checkout)
        tip = objects.write_commit(CommitObject(tree, parents, headers, message.encode() + b"\n"))

    on_host = listing.on_host(guest)
    commits = merge.own_commits(guest, objects, [tip, *moved.values()])
    earlier = guest.ledger.rejections()
    unpicked = choice.unpicked(guest, objects, [checkout.top], commits, [])

    def is_left_out(id: str, name: bytes) -> bool:
        is_rejected = choice.is_rejected(paths.join(checkout.top, name))
        return is_rejected or name in unpicked or name in earlier.get(id, ())

    renamed = replay.strip(objects, commits, is_left_out, {})
    tips = {own: tip, **{name: id for name, id in moved.items() if name != own}}
    final = {name: renamed.get(id, id) for name, id in tips.items() if id}
    result = merge.MergeResult(RepositoryUpdate(guest.repository.directory))
    for name, id in final.items():
        if id in commits or (name == own and has_edits) or objects.between([id], on_host):
            new = ref + b"-" + formats.short(name) if result.update.refs else ref
            if new in guest.host_refs:
                raise UsageError(f"the branch {merge.show(new)} exists; give --branch another name")
            result.update.refs[new] = (None, id)
            result.warnings.append(f"the work goes on the new branch {merge.show(new)}")
    if os.path.isdir(objects.directory + b"/lfs"):
        result.update.large = files.large
    if guest.stashes:
        result.warnings.append("the guest's stashes stay in the workspace")
    merge.check_names(guest.host_refs, result.update.refs)
    arriving = [(name, id) for name, (_, id) in result.update.refs.items() if id]
    result.commits = list(listing.describe(objects, guest.repository, places, arriving, on_host))
    merge.pack(objects, result.update, [id for _, id in arriving], on_host)
    return result


def _headers(checkout: Checkout) -> tuple[bytes, bytes]:
    git = command.on_host(checkout.directory, checkout.top)
    who = git.run("var", "GIT_COMMITTER_IDENT", accept=(0, 128)).strip() or _NOBODY % time.time()
    return b"author " + who, b"committer " + who


class _FileAdder:
    """Makes entries of the guest's files as `git add --all` would, with the user's own filters."""

    def __init__(self, guest: GuestRepository, objects: Objects, checkout: Checkout) -> None:
        self._guest, self._objects, self._top = guest, objects, checkout.top
        self._tree = guest.changes.tree
        # Git reads the guest's rules from a work tree that holds nothing else.
        self._rules = tempfile.mkdtemp(dir=paths.parent(objects.directory))
        env = {b"GIT_OBJECT_DIRECTORY": objects.directory + b"/objects"}
        env |= command.lfs_in(objects.directory)
        self.large: list[bytes] = []
        """The files that Git LFS stands a pointer in for."""
        self._git = command.on_host(checkout.directory, self._rules, env)

    def edits(self, deltas: list[Delta], tracked: set[bytes]) -> dict[bytes, GitEntry | None]:
        by_name = {paths.relative(delta.path, self._top): delta for delta in deltas}
        removed = {delta.path for delta in deltas if delta.kind == REMOVED}
        found: dict[bytes, GitEntry | None] = {
            name: None for name in tracked if paths.enclosing(paths.join(self._top, name), removed)
        }
        files = [
            name
            for name, delta in by_name.items()
            if delta.new.kind in (FILE, LINK) and formats.is_tracked_name(name)
        ]
        nested = self._copy_rules(files)
        files = [
            name for name in files if name in tracked or not paths.enclosing(b"/" + name, nested)
        ]
        untracked = [b"./" + name for name in files if name not in tracked]
        ignored = self._ask("check-ignore", "--no-index", names=untracked)
        files = sorted(set(files) - {name.removeprefix(b"./") for name in ignored})
        rows = self._ask("check-attr", *_CONVERTING, names=files)
        attributes = list(zip(rows[::3], rows[1::3], rows[2::3], strict=True))
        converted = {name for name, _, value in attributes if value != b"unspecified"}
        self.large = [
            paths.join(self._top, name)
            for name, key, value in attributes
            if (key, value) == (b"filter", b"lfs") and by_name[name].new.kind == FILE
        ]
        for name in files:
            found[name] = self._entry(name, by_name[name].new, name in converted)
        return found

    def _ask(self, *arguments: str, names: Iterable[bytes]) -> list[bytes]:
        given = b"".join(name + b"\0" for name in names)
        answer = self._git.run(*arguments, "-z", "--stdin", stdin=given, accept=(0, 1))
        return answer.split(b"\0")[:-1]

    def _copy_rules(self, files: list[bytes]) -> set[bytes]:
        """Returns the directories that are repositories of their own, each after a slash."""
        nested = set()
        for directory in paths.above(b"/" + name for name in files):
            real, copy = (top + directory.rstrip(b"/") for top in (self._top, self._rules))
            os.makedirs(copy, exist_ok=True)
            for name in (b"/.gitignore", b"/.gitattributes"):
                content = self._guest.read(real + name)
                if content and not os.path.isdir(copy + name):
                    with open(copy + name, "wb") as file:
                        file.write(content)
            marker = state.of(self._tree.stat(real + b"/.git")).kind
            if directory != paths.ROOT and (
                marker in (FILE, DIRECTORY) or os.path.lexists(real + b"/.git")
            ):
                nested.add(directory)
        return nested

    def _entry(self, name: bytes, new: state.State, is_converted: bool) -> GitEntry:
        path, mode = paths.join(self._top, name), listing.mode_of(new)
        if new.kind == LINK:
            return GitEntry(mode, self._objects.write(b"blob", self._tree.readlink(path)))
        content = None if is_converted else formats.read(self._tree, path)
        if content is not None and b"\r" not in content:
            return GitEntry(mode, self._objects.write(b"blob", content))
        with open(self._tree.open(path), "rb") as file:
            id = self._git.run(
                "hash-object", "-w", "--stdin", b"--path=" + name, stdin=file.fileno()
            )
        return GitEntry(mode, id.decode().strip())
