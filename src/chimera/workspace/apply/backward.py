"""Takes an apply back, whether it was finished or not."""

from __future__ import annotations

import enum
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from chimera import paths, text
from chimera.linux import calls, folders
from chimera.workspace import state, store
from chimera.workspace.apply import appends, records, renaming, repository, retire, times, writers
from chimera.workspace.apply.journal import DETACHED, OLD, Entry
from chimera.workspace.apply.transaction import Transaction, is_closed
from chimera.workspace.manifest import MIXED
from chimera.workspace.review import groups
from chimera.workspace.state import ABSENT, FILE, FOLDER, State

_PATIENCE = 2.0
"""How long going back waits, in all, for programs to close the files that it takes out."""


class _Result(enum.Enum):
    RESTORED = enum.auto()
    NOT_APPLIED = enum.auto()
    CHANGED = enum.auto()
    OPEN = enum.auto()
    LOST = enum.auto()


@dataclass
class Outcome:
    """What going back did."""

    restored: list[bytes] = field(default_factory=list)
    superseded: dict[bytes, str] = field(default_factory=dict)
    """Paths that stay as the host has changed them since, each with a sentence that says so."""
    failed: dict[bytes, str] = field(default_factory=dict)
    """Paths that still have what was applied, likewise."""
    set_aside: list[str] = field(default_factory=list)
    """A sentence for each other version that was kept."""


def _files(entry: Entry, top: bytes) -> list[bytes]:
    return [top + inner for inner, made in entry.staged if made.kind == FILE]


class Reversible(Transaction):
    _swapped: set[int] | None = None
    """The swaps that were begun. Only the process that made them knows."""

    @cached_property
    def outcome(self) -> Outcome:
        return Outcome()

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
                for path in _files(entry, entry.path):
                    if reason := self._writers.reason(path):
                        found.setdefault(path, reason)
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
        own = {self._spare(index) for index in range(len(journal.entries)) if objects}
        own.update(entry.path for entry in journal.entries if objects)
        used = {
            top
            for top in set(map(groups.repository, objects))
            if top and repository.is_used_since(self._host, top, journal.began, own)
        }
        return {path for path in objects if groups.repository(path) in used}

    def _is_in_use(self, entry: Entry, path: bytes) -> bool:
        return any(map(self._writers.has_writer, _files(entry, path)))

    @cached_property
    def _verified(self) -> dict[tuple[object, ...], bool]:
        """A file with many names is read once, though each rename changes its ctime."""
        return {}

    def _is_still(self, path: bytes, now: State, then: State, known_as: bytes) -> bool:
        facts = (*now[:4], *now[5:8], then.mode, then.digest, then.xattrs)
        if facts not in self._verified:
            self._verified[facts] = state.is_still(self._host, path, now, then, known_as)
        return self._verified[facts]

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
                if not self._is_still(path + inner, now, then, entry.path + inner):
                    return False
            elif now.mode != then.mode or (is_closed(now) and now.mtime != then.mtime):
                return False
            elif is_closed(now):
                closed.add(entry.path + inner)
        return all(paths.enclosing(entry.path + inner, closed) for inner in expected)

    def take_back(self) -> Outcome:
        """Put the host and the workspace back as they were before the apply."""
        swapped = self._phase != store.STAGING
        if self._phase == store.UNDO:
            self._watch_parents()  # They may have been made anew since.
        if swapped and self._phase != store.UNDOING:
            self._enter(store.UNDOING)
        self._host.forget()
        self._writers = writers.Writers(self._host)
        self._open_folders()
        if swapped:
            self._revert_steps()
            self._restore_all()
            times.touch(self._host, self._journal.touches, forward=False)
        else:
            self._unstage()
        self._close_folders(forward=False)
        self._release_steps()
        if swapped:
            if not self._own.stat(b"/" + DETACHED):
                self._reinstate()
            self._retally()
            self.outcome.restored += [f.path for f in self._journal.folders if f.old != f.new]
            self.outcome.restored.sort()
        else:
            self._sync()
        records.pop(self._stored)
        with folders.Folders(b".", self._stored.fd) as workspace:
            renaming.discard(workspace, b"/" + self._phase)
        return self.outcome

    def _revert_steps(self) -> None:
        for step, folder in self._steps(backward=True):
            left = step.revert(folder)
            for path, reason in left.items():
                self.outcome.failed[path] = f"{text.show(path)} was not put back ({reason})"
            self.outcome.restored += [path for path in step.targets() if path not in left]

    def _unstage(self) -> None:
        pending = list(range(len(self._entries)))
        while pending:
            for index in pending:
                renaming.mend(self._host, self._spare(index), self._entries[index].path)
                renaming.discard(self._host, self._spare(index))
            pending = self._relocate()

    def _restore_all(self) -> None:
        self._relocate()
        self._fetch_old()
        self._progress.begin("restoring", len(self._entries))
        results: dict[int, _Result] = {}
        pending = list(range(len(self._entries)))
        while pending:
            for index in reversed(pending):
                self._progress.tick()
                if results.get(index) not in (_Result.RESTORED, _Result.NOT_APPLIED):
                    results[index] = self._swap_back(index)
            # A pass of its own, so that a program that was about to open a file has done so.
            for index in pending:
                if results[index] in (_Result.RESTORED, _Result.NOT_APPLIED):
                    self._drop_staged(index)
            pending = self._relocate()
        for index, result in sorted(results.items()):
            self._report(index, result)

    def _report(self, index: int, result: _Result) -> None:
        path, outcome = self._entries[index].path, self.outcome
        if result == _Result.RESTORED:
            outcome.restored.append(path)
        elif result == _Result.LOST:
            outcome.failed[path] = f"{text.show(path)} stays applied, as its old version is gone"
        elif result != _Result.NOT_APPLIED:
            place = self._rescue(index)
            saved = f"; its old version is {text.show(place)}" if place else ""
            if result == _Result.OPEN:
                outcome.failed[path] = (
                    f"{text.show(path)} stays applied, as {writers.REASON}{saved}"
                )
            else:
                stays = "has changed since the apply, and stays as it is"
                outcome.superseded[path] = f"{text.show(path)} {stays}{saved}"

    def _reinstate(self) -> None:
        if self._stored.manifest.whiteout:  # What comes back may be in the other spelling.
            self._stored.save(self._stored.manifest._replace(spelling=MIXED), sync=True)
        retire.reinstate(self._opened.tree, self._own, self._stored.fd, self._journal)

    def _fetch_old(self) -> None:
        """Bring the old versions back from the workspace, to their spare names."""
        host, doubled = self._host, []
        self._progress.begin("fetching the old versions", len(self._entries))
        for index, entry in enumerate(self._entries):
            self._progress.tick()
            spare, old = self._spare(index), b"%s/%d" % (OLD, index)
            renaming.mend(host, spare, entry.path)
            if self._own.stat(old) and state.of(host.stat(paths.parent(spare))).kind == FOLDER:
                if host.stat(spare) or not renaming.carry(self._own, old, host, spare):
                    doubled.append(old)
        if doubled:
            self._sync()
        for old in doubled:
            renaming.discard(self._own, old)

    def _swap_back(self, index: int) -> _Result:
        """After a success the spare name holds the staged version, or nothing."""
        entry, spare, host = self._entries[index], self._spare(index), self._host
        if self._swapped is not None and index not in self._swapped:
            return _Result.NOT_APPLIED
        aside = state.of(host.stat(spare))
        if entry.old.kind == ABSENT:
            if aside.kind != ABSENT or entry.path in self._needed or not host.stat(entry.path):
                return _Result.NOT_APPLIED
            return self._take_out(entry, spare, renaming.put)
        if aside.kind == ABSENT:
            return self._without_old(index)
        if entry.staged and self._is_staged(entry, spare, aside):
            return _Result.NOT_APPLIED
        if aside.kind == entry.old.kind and aside.mode != entry.old.mode:
            # A move that was cut short leaves the permission that it needed.
            if aside.mode in (entry.old.mode | lent for lent in (0o200, 0o400, 0o500)):
                host.chmod(spare, entry.old.mode)
        if entry.staged:
            result = self._take_out(
                entry, spare, lambda *_: renaming.exchange(host, spare, entry.path)
            )
            return result if result == _Result.RESTORED else self._take_appended(index) or result
        try:
            renaming.put(host, spare, entry.path)
        except (FileExistsError, *folders.MISSING):
            return _Result.CHANGED
        return _Result.RESTORED

    def _is_staged(self, entry: Entry, spare: bytes, aside: State) -> bool:
        """The two versions can have the same content. Then time and inode tell them apart."""
        staged = entry.staged[0][1]
        if aside[:4] == entry.old[:4]:
            if (aside.mtime, aside.inode) != (staged.mtime, staged.inode):
                return False
        elif aside.inode == staged.inode and self._swapped is not None:
            return True
        return self._holds_staged(entry, spare)

    def _without_old(self, index: int) -> _Result:
        """It is back already, or never left, or somebody has removed the spare name."""
        entry = self._entries[index]
        now = state.of(self._host.stat(entry.path))
        if self._own.stat(b"%s/%d" % (OLD, index)):
            return _Result.CHANGED
        if now.kind == entry.old.kind == FOLDER or now[:4] == entry.old[:4]:
            if not entry.staged or now.inode != entry.staged[0][1].inode:
                return _Result.NOT_APPLIED
        if state.of(self._host.stat(paths.parent(entry.path))).kind != FOLDER:
            return _Result.CHANGED
        if now.kind == entry.old.kind and now.inode == entry.old.inode:
            return _Result.NOT_APPLIED
        if entry.staged and now.inode == entry.staged[0][1].inode:
            return _Result.LOST
        return _Result.LOST if self._holds_staged(entry, entry.path) else _Result.CHANGED

    @cached_property
    def _deadline(self) -> float:
        return time.monotonic() + _PATIENCE

    def _await_closed(self, entry: Entry, path: bytes) -> bool:
        while self._is_in_use(entry, path):
            if time.monotonic() > self._deadline:
                return False
            time.sleep(0.001)
        return True

    def _take_out(
        self, entry: Entry, spare: bytes, move: Callable[[folders.Folders, bytes, bytes], None]
    ) -> _Result:
        """Move the staged version to the spare name, unless the host has changed it."""
        host = self._host
        if not self._await_closed(entry, entry.path):
            return _Result.OPEN
        before = state.of(host.stat(entry.path))
        if not self._holds_staged(entry, entry.path):
            return _Result.CHANGED
        try:
            move(host, entry.path, spare)
        except folders.MISSING:
            return _Result.CHANGED
        # Only now can nobody find it by its name, so only now does a check settle it.
        if not self._is_in_use(entry, spare) and state.of(host.stat(spare))[:4] == before[:4]:
            if before.kind != FOLDER or self._holds_staged(entry, spare):
                return _Result.RESTORED
        if entry.old.kind == FILE and self._is_appended(entry, spare):
            self._move_appended(entry, spare)
            return _Result.RESTORED
        try:
            move(host, spare, entry.path)
        except (FileExistsError, *folders.MISSING):
            return _Result.RESTORED  # The host has used the name again. `_drop_staged` keeps both.
        return _Result.CHANGED

    def _is_appended(self, entry: Entry, path: bytes) -> bool:
        return appends.is_only_appended(self._host, path, entry.staged[0][1], entry.path)

    def _move_appended(self, entry: Entry, spare: bytes) -> None:
        with appends.target(self._host, entry.path) as old:
            if old is not None:
                appends.move(self._host, spare, entry.staged[0][1], entry.path, old)

    def _take_appended(self, index: int) -> _Result | None:
        """The old version comes back, and gets what the host has appended to the new one."""
        entry, spare = self._entries[index], self._spare(index)
        if not self._is_appended(entry, entry.path) or not self._await_closed(entry, entry.path):
            return None
        with appends.target(self._host, spare) as old:
            if old is None:
                return None
            renaming.exchange(self._host, spare, entry.path)
            appends.move(self._host, spare, entry.staged[0][1], entry.path, old)
        return _Result.RESTORED

    def _drop_staged(self, index: int) -> None:
        """The spare name goes. What a host program wrote there while it had the real name stays."""
        entry, spare = self._entries[index], self._spare(index)
        was_exposed = self._swapped is None or index in self._swapped
        if was_exposed and self._host.stat(spare) and not self._is_disposable(entry, spare):
            if entry.staged and entry.old.kind == FILE and self._is_appended(entry, spare):
                self._move_appended(entry, spare)
            if not self._is_disposable(entry, spare) and (place := self._rescue(index)):
                self.outcome.set_aside.append(
                    f"the host wrote to the applied version of {text.show(entry.path)} as that was "
                    f"taken back; it is now {text.show(place)}"
                )
        renaming.discard(self._host, spare)

    def _is_disposable(self, entry: Entry, spare: bytes) -> bool:
        return self._await_closed(entry, spare) and self._holds_staged(entry, spare)

    def _rescue(self, index: int) -> bytes | None:
        """Moves what has the spare name, or else the old version, to where it stays."""
        spare, old = self._spare(index), b"%s/%d" % (OLD, index)
        side, path = (self._host, spare) if self._host.stat(spare) else (self._own, old)
        if not side.stat(path):
            return None
        if not self._stored.has(store.RESCUED):
            os.mkdir(store.RESCUED, 0o700, dir_fd=self._stored.fd)
        place = b"/%s/%s-%d" % (store.RESCUED, self._journal.token.encode(), index)
        with folders.Folders(b".", self._stored.fd) as workspace:
            while workspace.stat(place):
                place += b"+"
            renaming.carry(side, path, workspace, place)
        calls.syncfs(self._stored.fd)
        renaming.discard(side, path)
        return self._stored.path + place
