"""Carries out a plan so that a crash at any step loses nothing.

    staging   new versions are made under spare names      crash: they are removed
    swapping  each changes places with its target          crash: they are swapped back
    closing   old versions move into the workspace         crash: it is finished
    undo      done; `records` keeps the folder
    undoing   old versions are swapped back in             crash: it is finished

Going back never removes anything but an exact copy of what the workspace holds.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Self

from chimera import paths, text
from chimera.errors import WorkspaceError
from chimera.linux import calls, folders
from chimera.workspace import state, store
from chimera.workspace.apply import records
from chimera.workspace.apply.journal import Journal, step_folder
from chimera.workspace.apply.relocation import Tracker
from chimera.workspace.apply.steps import Step
from chimera.workspace.apply.writers import Writers
from chimera.workspace.bases import Bases
from chimera.workspace.opened import Opened, tally
from chimera.workspace.state import FOLDER, State


class Transaction:
    """What going forward and going back have in common."""

    def __init__(self, opened: Opened, phase: bytes, journal: Journal | None = None) -> None:
        """With a journal this begins an apply; without, it takes up the one in `phase`."""
        self._opened, self._stored = opened, opened.stored
        self._host, self._progress = opened.host, opened.progress
        self._phase = phase
        if journal:
            os.mkdir(phase, 0o700, dir_fd=self._stored.fd)
        try:
            self._own = folders.Folders(phase, self._stored.fd)
        except NotADirectoryError:
            raise self._damaged("it is no folder") from None
        try:
            self._journal = journal or records.verified(self._own, phase)
        except ValueError as error:
            self._own.close()
            raise self._damaged(str(error)) from None
        self._entries = list(self._journal.entries)
        """The journal's, each with the path that it has on the host now."""
        self._tracker = Tracker(self._host, self._journal.parents)
        self._writers = Writers(self._host)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tracker.close()
        self._own.close()

    def _damaged(self, flaw: str) -> WorkspaceError:
        stored = self._stored
        if self._phase != store.UNDO:
            return stored.damaged("apply journal", flaw)
        return WorkspaceError(
            f"the apply journal of workspace {stored.id} is damaged ({text.escape(flaw)}), so "
            f"nothing was undone; the old versions are in {text.show(stored.path)}/undo/old"
        )

    def _spare(self, index: int) -> bytes:
        return self._journal.spare(index, self._entries[index].path)

    def _watch_parents(self) -> None:
        self._tracker.watch({paths.parent(entry.path) for entry in self._entries})

    def _relocate(self) -> list[int]:
        """Follows the folders that the host has moved. Returns the entries that have a new path."""
        moved, found = self._tracker.moved(), []
        for index, entry in enumerate(self._journal.entries if moved else ()):
            folder, name = paths.split(entry.path)
            path, last = paths.join(moved.get(folder, folder), name), self._entries[index].path
            if path == last:
                continue
            # An inode number may have been used again, so it alone proves nothing.
            has_staged = bool(entry.staged) and not self._host.stat(last)
            has_staged = (
                has_staged and state.of(self._host.stat(path)).inode == entry.staged[0][1].inode
            )
            if has_staged or self._host.stat(self._journal.spare(index, path)):
                self._entries[index] = entry._replace(path=path)
                found.append(index)
        return found

    def _steps(self, *, backward: bool = False) -> Iterator[tuple[Step, int]]:
        """Each with a descriptor of its folder. One that has no folder was never begun."""
        numbered = list(enumerate(self._journal.steps))
        for number, step in reversed(numbered) if backward else numbered:
            if self._own.stat(step_folder(number)):
                fd = self._own.open(step_folder(number))
                try:
                    yield step, fd
                finally:
                    os.close(fd)

    def _release_steps(self) -> None:
        for step, folder in self._steps(backward=True):
            step.release(folder)

    def _enter(self, phase: bytes) -> None:
        fd = self._stored.fd
        os.rename(self._phase, phase, src_dir_fd=fd, dst_dir_fd=fd)
        self._phase = phase
        folders.sync_folder(fd)

    def _sync(self) -> None:
        """Every file system that the apply touches."""
        calls.syncfs(self._stored.fd)
        synced = {os.fstat(self._stored.fd).st_dev}
        touched = {paths.parent(entry.path) for entry in self._entries}
        for folder in sorted(touched.union(folder.path for folder in self._journal.folders)):
            try:
                device = os.fstat(self._host.at(folder)).st_dev
                fd = None if device in synced else self._host.open(folder)
            except (*folders.MISSING, PermissionError):
                continue
            if fd is not None:
                synced.add(device)
                try:
                    calls.syncfs(fd)
                finally:
                    os.close(fd)

    def _below(self, top: bytes) -> Iterable[tuple[bytes, State]]:
        """All at and below a host path, by the path from there. A closed folder looks empty."""
        self._host.forget(top)
        pending = [b""]
        while pending:
            inner = pending.pop()
            now = state.of(self._host.stat(top + inner))
            yield inner, now
            if now.kind == FOLDER and not is_closed(now):
                pending += [inner + b"/" + name for name in self._host.names(top + inner)]

    def _open_folders(self) -> None:
        for folder in self._journal.folders:
            now = state.of(self._host.stat(folder.path))
            if folder.has_own_mode(now) and now.mode & 0o700 != 0o700:
                self._host.chmod(folder.path, now.mode | 0o700)

    def _close_folders(self, *, forward: bool) -> None:
        for folder in reversed(self._journal.folders):
            wanted = folder.new if forward else folder.old
            if not folder.has_own_mode(state.of(self._host.stat(folder.path))):
                continue
            place = folders.through_proc(self._host.at(folder.path))
            present = state.folder_xattrs(self._host, folder.path) if folder.xattrs else {}
            for name, values in folder.xattrs.items():
                if (present[name].hex() if name in present else None) != values[not forward]:
                    continue  # done already, or the user has set it since
                if (value := values[forward]) is None:
                    os.removexattr(place, name)
                else:
                    os.setxattr(place, name, bytes.fromhex(value))
            if os.geteuid() == 0 and folder.old[6:8] != folder.new[6:8]:
                os.chown(place, wanted.uid, wanted.gid)
            os.chmod(place, wanted.mode)

    def _retally(self) -> None:
        entries, size = tally(self._opened.tree, Bases(self._stored))
        self._opened.tree.give_back()
        self._sync()
        manifest = self._stored.manifest
        suspect = manifest.suspect and entries > 0
        since = min(filter(None, (self._journal.since, manifest.since)), default=0) * bool(entries)
        tallied = manifest._replace(entries=entries, size=size, suspect=suspect, since=since)
        if tallied != manifest:
            self._stored.save(tallied._replace(boot=""), sync=True)


def is_closed(folder: State) -> bool:
    return os.geteuid() != 0 and folder.mode & (stat.S_IRUSR | stat.S_IXUSR) != 0o500
