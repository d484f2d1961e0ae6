"""Puts a guest's commits and staged changes on top of the host's, in a copy of the tree.

The guest's references, logs and index are then written anew, as if it had started from the new
pin. As in an apply, no git reads the guest's `.git`.
"""

import os
import time
from collections.abc import Mapping
from contextlib import suppress

from chimera import paths, text
from chimera.linux import dirfd
from chimera.workspace import pins, state
from chimera.workspace.changes import REMOVED
from chimera.workspace.git import formats, index, quarantine, replay
from chimera.workspace.git.command import NO_USER_SETTINGS, GitError, GitRunner
from chimera.workspace.git.formats import GITLINK, HEAD, STASH, GitEntry
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.layout import Checkout
from chimera.workspace.git.objects import Objects
from chimera.workspace.git.uncommitted import seen_on
from chimera.workspace.pins import Pin
from chimera.workspace.tree import Tree, is_directory

_KEPT = (b"objects/", b"lfs/", b"shallow")


class _TreeOverPin(pins.PinnedHost):
    """The tree over a pin, for reading."""

    def __init__(self, pin: Pin, tree: Tree) -> None:
        super().__init__(pin)
        self._tree = tree

    def stat(self, path: bytes) -> os.stat_result | None:
        return self._tree.stat(path) if self._tree.replaced(path) else super().stat(path)

    def open(self, path: bytes) -> int:
        return self._tree.open(path) if self._tree.replaced(path) else super().open(path)

    def names(self, directory: bytes) -> list[bytes]:
        if self._tree.replaced(directory):
            return self._tree.names(directory)
        if not is_directory(self._tree.stat(directory)):
            return super().names(directory)
        below = super().names(directory) if is_directory(super().stat(directory)) else []
        return list({*below, *self._tree.names(directory)})


class _RepositoryFiles:
    """A repository's files and references: in the guest's view, or in the old or the new pin."""

    def __init__(self, side: dirfd.DirCache, repository: bytes) -> None:
        self.side, self.refs = side, formats.host_refs(side, repository)

    def read(self, path: bytes) -> bytes | None:
        return formats.read(self.side, path)

    def head(self, checkout: Checkout) -> tuple[bytes, str | None]:
        content = self.read(checkout.directory + b"/HEAD")
        ref = formats.head_ref(content)
        return ref, (formats.object_id(content) if ref == HEAD else self.refs.get(ref))


def rebase(guest: GuestRepository, old: Pin, new: Pin, draft: Tree) -> None:
    """Raises GitError, and the draft is then of no use."""
    directory = guest.repository.directory
    with (
        _TreeOverPin(old, guest.changes.tree) as view,
        pins.PinnedHost(old) as before,
        pins.PinnedHost(new) as after,
        quarantine.opened(guest) as objects,
    ):
        with open(objects.directory + b"/objects/info/alternates", "ab") as file:
            stores = (pin.real(directory + b"/objects") for pin in (old, new))
            file.writelines(store + b"\n" for store in stores if b"\n" not in store)
        sides = (_RepositoryFiles(side, directory) for side in (view, before, after))
        _Rebaser(guest, objects, draft, *sides).run()


class _Rebaser:
    """Rebases one repository's references and indexes from the old pin onto the new."""

    def __init__(
        self,
        guest: GuestRepository,
        objects: Objects,
        draft: Tree,
        own: _RepositoryFiles,
        before: _RepositoryFiles,
        after: _RepositoryFiles,
    ) -> None:
        self._guest, self._objects, self._draft = guest, objects, draft
        self._own, self._before, self._after = own, before, after
        self._directory = guest.repository.directory
        self._files: dict[bytes, bytes] = {}
        self._wanted: list[str] = []
        for name, moved in guest.arriving.items():
            if all(entry.message != formats.APPLIED for entry in guest.logged(name)):
                continue
            # That apply was undone, so the pin has commits that are the guest's again.
            if moved.base:
                before.refs[name] = moved.base
            else:
                before.refs.pop(name, None)
        self._refs = {name: id for name, id in own.refs.items() if id != before.refs.get(name)}
        self._refs.pop(STASH, None)

    def run(self) -> None:
        guest, objects, after = self._guest, self._objects, self._after
        stashes = guest.stashes  # Those that an apply has delivered are the host's by now.
        quarantine.fetch(objects, guest, [*self._refs.values(), *(each.new for each in stashes)])
        settled = {
            self._checkout(each) for each in guest.repository.checkouts if guest.has_used(each)
        }
        for name, tip in self._refs.items():
            base, host = self._before.refs.get(name), after.refs.get(name)
            is_other_branch = name.startswith(formats.BRANCHES) and name not in settled
            if is_other_branch and host not in (base, None):
                self._refs[name] = self._replayed(name, base, tip, host)
        for name, tip in self._refs.items():
            if tip != after.refs.get(name):
                self._set(self._directory, name, [(tip, b"chimera: sync")], after.refs.get(name))
        if stashes:
            steps = [(entry.new or "", entry.message) for entry in stashes]
            self._set(self._directory, STASH, steps, after.refs.get(STASH))
        self._pack()
        self._replace()

    def _replayed(self, name: bytes, base: str | None, tip: str | None, onto: str | None) -> str:
        objects = self._objects
        if tip is None or onto is None:
            return tip or onto or ""
        builds_on_base = objects.is_ancestor(base, tip)
        has_dropped_commit = builds_on_base and not objects.is_ancestor(base, onto)
        if objects.is_ancestor(onto, tip) and not has_dropped_commit:
            return tip
        if not builds_on_base:
            label = text.show(formats.short(name))
            raise GitError(f"the guest's {label} does not build on what the host had")
        if objects.is_ancestor(tip, onto):
            return onto
        return replay.replay(objects, base, tip, onto, seen_on(self._guest, objects, base))[tip]

    def _checkout(self, checkout: Checkout) -> bytes:
        """Returns the guest's branch there."""
        guest, objects = self._guest, self._objects
        own = formats.index(checkout.directory, self._own.read)
        if guest.operation(checkout) or own.is_unmerged:
            raise GitError("the guest is in the middle of a rebase or merge; finish that first")
        if own.skipped:
            raise GitError("the guest has used git in a sparse checkout, which sync cannot merge")
        (ref, tip), (old_ref, old) = self._own.head(checkout), self._before.head(checkout)
        host_ref, host = self._after.head(checkout)
        if host_ref not in (old_ref, ref):
            raise GitError("the host has switched to another branch; switch back, or apply")
        theirs = self._after.refs.get(ref)
        if ref != host_ref and theirs != self._before.refs.get(ref):
            if not objects.is_ancestor(theirs, tip):
                label = text.show(formats.short(ref))
                raise GitError(f"the host has other commits on {label}; check that out, or apply")
        staged_ids = {entry.id for entry in own.entries.values() if entry.mode != GITLINK}
        earlier = formats.index(checkout.directory, self._before.read)
        known = {entry.id for entry in earlier.entries.values()}
        quarantine.fetch(objects, guest, [tip, *(staged_ids - known)])
        base = old if host_ref == old_ref else self._before.refs.get(ref)
        new = (tip if host == old else self._replayed(ref, base, tip, host)) or None
        if new and ref != HEAD:
            self._refs[ref] = new
        if new and (ref, new) != (host_ref, host):
            self._set(checkout.directory, HEAD, [(new, b"chimera: sync")], host)
        self._files.pop(checkout.directory + b"/HEAD", None)
        if ref != host_ref or (ref == HEAD and new != host):
            head = (new or "").encode() if ref == HEAD else b"ref: " + ref
            self._files[checkout.directory + b"/HEAD"] = head + b"\n"
        seen = seen_on(guest, objects, base)
        self._index(checkout, index.staged(objects, own, tip), objects.tree_of(new), seen)
        return ref

    def _index(
        self,
        checkout: Checkout,
        staged: Mapping[bytes, tuple[GitEntry | None, GitEntry | None]],
        tree: str | None,
        seen: replay.Seen | None,
    ) -> None:
        objects, edits = self._objects, {}
        for name, (old, new) in staged.items():
            try:
                entries = (old, objects.entry(tree, name), new)
                edits[name] = replay.merge_from_seen(objects, name, entries, seen)
            except replay.ReplayConflictError:
                raise GitError(f"what the guest staged clashes in {text.show(name)}") from None
        tree, file = objects.edit(tree, edits), objects.directory + b"/synced-index"
        self._wanted += [entry.id for entry in edits.values() if entry and entry.mode != GITLINK]
        git = GitRunner(objects.directory, env={**NO_USER_SETTINGS, b"GIT_INDEX_FILE": file})
        git.run("read-tree", tree)
        self._wanted.append(tree)  # The index names it.
        with open(file, "rb") as made:
            self._files[checkout.directory + b"/index"] = made.read()
        os.unlink(file)

    def _set(
        self, directory: bytes, name: bytes, steps: list[tuple[str, bytes]], old: str | None
    ) -> None:
        """An apply tells by the log what the guest started from."""
        path = b"%s/logs/%s" % (directory, name)
        log = self._after.read(path) or b""
        for id, message in steps:
            ids = f"{old or '0' * len(id)} {id}".encode()
            log += b"%s Chimera <> %d +0000\t%s\n" % (ids, int(time.time()), message)
            self._wanted.append(old := id)
        self._files[paths.join(directory, name)] = steps[-1][0].encode() + b"\n"
        if not name.startswith(formats.TAGS):
            self._files[path] = log

    def _pack(self) -> None:
        objects = self._objects
        known = [id for id in self._after.refs.values() if objects.kind(id)]
        listed = "".join(f"{id}\n" for id in (*self._wanted, *(f"^{id}" for id in known)))
        stem = objects.directory + b"/synced"
        options = ("--revs", "--quiet", "--missing=allow-promisor")
        for name in objects.git.run("pack-objects", *options, stem, stdin=listed.encode()).split():
            for ending in (name + b".pack", name + b".idx"):
                with open(stem + b"-" + ending, "rb") as file:
                    self._files[self._directory + b"/objects/pack/pack-" + ending] = file.read()

    def _replace(self) -> None:
        draft = self._draft
        for delta in reversed(self._guest.repository.internals):
            path = delta.path
            status = draft.stat(path)
            if is_directory(status):
                draft.set_opaque(path, False)
            elif status and (
                delta.kind == REMOVED or not paths.relative(path, self._directory).startswith(_KEPT)
            ):
                os.unlink(paths.split(path)[1], dir_fd=draft.writable(paths.parent(path)))
        for path, content in self._files.items():
            self._write(path, content)

    def _write(self, path: bytes, content: bytes) -> None:
        draft = self._draft
        for directory in reversed(list(paths.ancestors(path))):
            if draft.stat(directory) is None:
                above, name = draft.writable(paths.parent(directory)), paths.split(directory)[1]
                os.mkdir(name, dir_fd=above)
                if (like := state.of(self._after.side.stat(directory))).kind == state.DIRECTORY:
                    dirfd.chmod_at(above, name, like.mode)
        above, name = draft.writable(paths.parent(path)), paths.split(path)[1]
        with suppress(FileNotFoundError):
            os.unlink(name, dir_fd=above)
        with open(os.open(name, dirfd.CREATE, 0o666, dir_fd=above), "wb") as file:
            file.write(content)
