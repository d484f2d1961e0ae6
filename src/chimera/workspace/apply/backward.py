"""Takes an apply back, whether it was finished or not."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import cached_property

from chimera import paths
from chimera.linux import calls, folders
from chimera.workspace import state, store
from chimera.workspace.apply import renaming, repository, retire
from chimera.workspace.apply.journal import DETACHED, OLD, Entry
from chimera.workspace.apply.transaction import Transaction, is_closed
from chimera.workspace.manifest import MIXED
from chimera.workspace.review import groups
from chimera.workspace.state import ABSENT, FOLDER


class Reversible(Transaction):
    def moved_on(self) -> dict[bytes, str]:
        """Where the host is no longer as this apply left it."""
        found = {}
        self._progress.begin("checking", len(self._journal.entries))
        for entry in self._journal.entries:
            self._progress.tick()
            try:
                if entry.path in self._needed:
                    continue
                if state.of(self._host.stat(paths.parent(entry.path))).kind != FOLDER:
                    found[entry.path] = "its folder is gone"
                elif not self._holds_staged(entry, entry.path):
                    found[entry.path] = "changed since the apply"
            except PermissionError:
                continue  # The apply itself may have closed a folder above. It is checked later.
        for folder in self._journal.folders:
            try:
                now = state.of(self._host.stat(folder.path))
            except PermissionError:
                continue
            if now.kind == FOLDER and not folder.has_own_mode(now):
                found[folder.path] = "its mode changed since the apply"
        for step, own in self._steps():
            found.update(step.moved_on(own))
        return found

    @cached_property
    def _needed(self) -> set[bytes]:
        """The applied git objects that stay, as a branch or commit made since may rest on them."""
        journal = self._journal
        added = [e.path for e in journal.entries if e.old.kind == ABSENT]
        objects = list(filter(repository.is_object, added))
        own = {journal.spare(index) for index in range(len(journal.entries)) if objects}
        own.update(entry.path for entry in journal.entries if objects)
        used = {
            top
            for top in set(map(groups.repository, objects))
            if top and repository.is_used_since(self._host, top, journal.began, own)
        }
        return {path for path in objects if groups.repository(path) in used}

    def _holds_staged(self, entry: Entry, path: bytes) -> bool:
        """Whether `path` has just what was staged, or for a removal, nothing."""
        if not entry.staged:
            return self._host.stat(path) is None
        expected = dict(entry.staged)
        closed = set()
        for inner, now in self._below(path):
            then = expected.pop(inner, None)
            if then is None or then.kind != now.kind:
                return False
            if now.kind != FOLDER:
                if not state.is_still(self._host, path + inner, now, then, entry.path + inner):
                    return False
            elif now.mode != then.mode or (is_closed(now) and now.mtime != then.mtime):
                return False
            elif is_closed(now):
                closed.add(entry.path + inner)
        return all(paths.enclosing(entry.path + inner, closed) for inner in expected)

    def take_back(self) -> dict[bytes, bytes | None]:
        """Put the host and the workspace back as they were before the apply.

        Returns the paths left alone because the host has changed them since, each with the place
        where its old version was put.
        """
        journal = self._journal
        left: dict[bytes, bytes | None] = {}
        swapped = self._phase != store.STAGING
        if swapped and self._phase != store.UNDOING:
            self._enter(store.UNDOING)
        if swapped:
            for step, folder in self._steps(backward=True):
                left.update(dict.fromkeys(step.revert(folder)))
        self._host.forget()
        self._open_folders()
        self._fetch_old()
        self._progress.begin("restoring", len(journal.entries))
        for index in reversed(range(len(journal.entries))):
            self._progress.tick()
            if swapped and not self._swap_back(index):
                left[journal.entries[index].path] = self._rescue(index)
            renaming.discard(self._host, journal.spare(index))
        self._close_folders(forward=False)
        self._release_steps()
        if swapped:
            if not self._own.stat(b"/" + DETACHED):
                self._reinstate()
            self._retally()
        else:
            self._sync()
        with folders.Folders(b".", self._stored.fd) as workspace:
            renaming.discard(workspace, b"/" + self._phase)
        return left

    def _reinstate(self) -> None:
        if self._stored.manifest.whiteout:  # What comes back may be in the other spelling.
            self._stored.save(self._stored.manifest._replace(spelling=MIXED), sync=True)
        retire.reinstate(self._opened.tree, self._own, self._stored.fd, self._journal)

    def _fetch_old(self) -> None:
        """Bring the old versions back from the workspace, to their spare names."""
        host, doubled = self._host, []
        self._progress.begin("fetching the old versions", len(self._journal.entries))
        for index, entry in enumerate(self._journal.entries):
            self._progress.tick()
            spare, old = self._journal.spare(index), b"%s/%d" % (OLD, index)
            renaming.mend(host, spare, entry.path)
            if self._own.stat(old) and state.of(host.stat(paths.parent(spare))).kind == FOLDER:
                if host.stat(spare) or not renaming.carry(self._own, old, host, spare):
                    doubled.append(old)
        if doubled:
            self._sync()
        for old in doubled:
            renaming.discard(self._own, old)

    def _swap_back(self, index: int) -> bool:
        """Afterwards the spare name holds the staged version, or nothing."""
        entry, spare, host = self._journal.entries[index], self._journal.spare(index), self._host
        aside = state.of(host.stat(spare))
        if entry.old.kind == ABSENT:
            if aside.kind != ABSENT or not host.stat(entry.path) or entry.path in self._needed:
                return True
            return self._take_out(entry, spare, renaming.put)
        if aside.kind == ABSENT:
            return not self._own.stat(b"%s/%d" % (OLD, index))
        if entry.staged:
            # The two versions can have the same content. Then time and inode tell them apart.
            staged = entry.staged[0][1]
            is_other = (aside.mtime, aside.inode) != (staged.mtime, staged.inode)
            if not (aside[:4] == entry.old[:4] and is_other) and self._holds_staged(entry, spare):
                return True
        if aside.kind == entry.old.kind and aside.mode != entry.old.mode:
            # A move that was cut short leaves the permission that it needed.
            if aside.mode in (entry.old.mode | lent for lent in (0o200, 0o400, 0o500)):
                host.chmod(spare, entry.old.mode)
        if entry.staged:
            return self._take_out(
                entry, spare, lambda *_: renaming.exchange(host, spare, entry.path)
            )
        try:
            renaming.put(host, spare, entry.path)
        except (FileExistsError, *folders.MISSING):
            return False
        return True

    def _take_out(
        self, entry: Entry, spare: bytes, move: Callable[[folders.Folders, bytes, bytes], None]
    ) -> bool:
        """Move the staged version to the spare name, unless the host has changed it."""
        host = self._host
        before = state.of(host.stat(entry.path))
        if not self._holds_staged(entry, entry.path):
            return False
        move(host, entry.path, spare)
        # Only now is it out of everyone's reach, so only now does a check settle it.
        if state.of(host.stat(spare))[:4] == before[:4]:
            if before.kind != FOLDER or self._holds_staged(entry, spare):
                return True
        move(host, spare, entry.path)
        return False

    def _rescue(self, index: int) -> bytes | None:
        entry, spare, old = (
            self._journal.entries[index],
            self._journal.spare(index),
            b"%s/%d" % (OLD, index),
        )
        if entry.old.kind == ABSENT:
            return None
        if not self._stored.has(store.RESCUED):
            os.mkdir(store.RESCUED, 0o700, dir_fd=self._stored.fd)
        place = b"/%s/%s-%d" % (store.RESCUED, self._journal.token.encode(), index)
        side, path = (self._host, spare) if self._host.stat(spare) else (self._own, old)
        with folders.Folders(b".", self._stored.fd) as workspace:
            renaming.carry(side, path, workspace, place)
        calls.syncfs(self._stored.fd)
        return self._stored.path + place
