"""Takes an apply back, whether it was finished or not."""

from __future__ import annotations

import os

from chimera import paths
from chimera.linux import calls, folders
from chimera.workspace import state, store
from chimera.workspace.apply import renaming, retire
from chimera.workspace.apply.journal import OLD, Entry
from chimera.workspace.apply.transaction import Transaction, is_closed
from chimera.workspace.state import ABSENT, FOLDER


class Reversible(Transaction):
    def moved_on(self) -> dict[bytes, str]:
        """Where the host is no longer as this apply left it."""
        found = {}
        self._progress.begin("checking", len(self._journal.entries))
        for entry in self._journal.entries:
            self._progress.tick()
            try:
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
            left_as = (folder.new.mode, folder.new.mode | 0o700, folder.old.mode | 0o700)
            if now.kind == FOLDER and now.mode not in left_as:
                found[folder.path] = "its mode changed since the apply"
        return found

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
        journal, left = self._journal, {}
        swapped = self._phase != store.STAGING
        if swapped and self._phase != store.UNDOING:
            self._enter(store.UNDOING)
        self._host.forget()
        self._open_folders()
        self._progress.begin("restoring", len(journal.entries))
        for index in reversed(range(len(journal.entries))):
            self._progress.tick()
            spare = journal.spare(index)
            renaming.mend(self._host, spare, journal.entries[index].path)
            if swapped and not self._swap_back(index):
                left[journal.entries[index].path] = self._rescue(index)
            renaming.discard(self._host, spare)
        self._close_folders(forward=False)
        if swapped:
            retire.reinstate(self._opened.tree, self._own, self._stored.fd, journal)
            self._retally()
        with folders.Folders(b".", self._stored.fd) as workspace:
            renaming.discard(workspace, b"/" + self._phase)
        return left

    def _swap_back(self, index: int) -> bool:
        """Afterwards the spare name holds the staged version, or nothing."""
        entry, spare, host = self._journal.entries[index], self._journal.spare(index), self._host
        old = b"%s/%d" % (OLD, index)
        if entry.old.kind == ABSENT:
            if host.stat(spare) or not host.stat(entry.path):
                return True
            if not self._holds_staged(entry, entry.path):
                return False
            renaming.put(host, entry.path, spare)
            return True
        if self._own.stat(old):
            if not host.stat(paths.parent(spare)):
                return False
            if not host.stat(spare) and not renaming.carry(self._own, old, host, spare):
                self._sync()
            renaming.discard(self._own, old)
        if not host.stat(spare) or (entry.staged and self._holds_staged(entry, spare)):
            return True
        if not self._holds_staged(entry, entry.path):
            return False
        if entry.staged:
            renaming.exchange(host, spare, entry.path)
        else:
            renaming.put(host, spare, entry.path)
        if entry.old.kind == FOLDER:
            host.forget(entry.path)
            host.chmod(entry.path, entry.old.mode)
        return True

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
