"""Carries out a plan, or takes it back, so that a crash at any step loses nothing.

    staging   new versions are made under spare names      crash: they are removed
    swapping  each changes places with its target          crash: they are swapped back
    closing   old versions move into the workspace         crash: it is finished
    undo      done; `undo_records` keeps the directory
    undoing   old versions are swapped back in             crash: it is finished

Going back never removes anything but an exact copy of what the workspace holds.
"""

import enum
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

from chimera import paths, text
from chimera.errors import ConflictError, WorkspaceError
from chimera.linux import calls, dirfd
from chimera.workspace import bases, groups, state, store, undo_records, writers
from chimera.workspace.apply import appends, repinning, repository, retire, times
from chimera.workspace.apply.journal import (
    BASES_AFTER,
    BASES_BEFORE,
    KEPT,
    OLD,
    DirectoryRecord,
    Journal,
    SwapRecord,
    read_verified,
    step_directory,
)
from chimera.workspace.apply.relocation import DirectoryTracker
from chimera.workspace.apply.staging import Stager, set_attributes
from chimera.workspace.apply.steps import JournaledStep, Plan, Swap
from chimera.workspace.bases import Bases
from chimera.workspace.manifest import MIXED
from chimera.workspace.state import ABSENT, DIRECTORY, FILE, State
from chimera.workspace.tree import renames
from chimera.workspace.view import WorkspaceView, tally
from chimera.workspace.writers import Writers

_CLOSE_TIMEOUT = 2.0
"""How long going back waits, in all, for programs to close the files that it takes out."""


class HostChangedError(ConflictError):
    """The host got to a path between the plan and the swap."""

    def __init__(self, path: bytes, *, is_open: bool = False) -> None:
        reason = "was open for writing" if is_open else "changed"
        reason += " on the host during the apply"
        self.what = f"{text.show(path)} {reason}"
        message = f"{self.what}, so nothing was applied; try again"
        super().__init__(message, {os.fsdecode(path): reason})


@dataclass
class UndoOutcome:
    """What going back did."""

    restored: list[bytes] = field(default_factory=list)
    superseded: dict[bytes, str] = field(default_factory=dict)
    """Paths that stay as the host has changed them since, each with a sentence that says so."""
    failed: dict[bytes, str] = field(default_factory=dict)
    """Paths that still have what was applied, likewise."""
    set_aside: list[str] = field(default_factory=list)
    """A sentence for each other version that was kept."""


class _SwapResult(enum.Enum):
    """What came of taking one swap back."""

    RESTORED = enum.auto()
    NOT_APPLIED = enum.auto()
    CHANGED = enum.auto()
    OPEN = enum.auto()
    LOST = enum.auto()


class Transaction:
    """One apply and its journal: `commit` and `finish` go forward, and `revert` goes back."""

    def __init__(self, view: WorkspaceView, phase: bytes, journal: Journal | None = None) -> None:
        """With a journal this begins an apply; without, it takes up the one in `phase`."""
        self._view, self._workspace = view, view.workspace
        self._host, self._progress = view.host, view.progress
        self._phase = phase
        if journal:
            os.mkdir(phase, 0o700, dir_fd=self._workspace.fd)
        try:
            self._own = dirfd.DirCache(phase, self._workspace.fd)
        except NotADirectoryError:
            raise self._damaged("it is no directory") from None
        try:
            self._journal = journal or read_verified(self._own, phase)
        except ValueError as error:
            self._own.close()
            raise self._damaged(str(error)) from None
        self._entries = list(self._journal.entries)
        """The journal's, each with the path that it has on the host now."""
        self._tracker = DirectoryTracker(self._host, self._journal.parents)
        self._writers = Writers(self._host)
        self._begun: int | None = None
        """How many of the swaps were begun. Only the process that made them knows."""
        self._verified: dict[tuple[object, ...], bool] = {}
        """A file with many names is read once, though each rename changes its ctime."""
        self.outcome = UndoOutcome()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._tracker.close()
        self._own.close()

    # Going forward

    def commit(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        """Returns with all of the plan on the host, or raises after `revert`."""
        self._begun = 0
        try:
            self._stage(plan, remaining)
            self._check_before(plan)
            self._enter(store.SWAPPING)
            self._swap_all(plan)
            times.touch(self._host, self._journal.touches, forward=True)
            for step, directory in self._steps():
                step.commit(directory)
            self._sync()
            self._check_after(plan)
            self._enter(store.CLOSING)
        except BaseException:
            if self._phase != store.CLOSING:
                self.revert()
            raise

    def _stage(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        journal, own, tree = self._journal, self._own.at(paths.ROOT), self._view.tree
        journal.entries = [SwapRecord(swap.path, swap.old, []) for swap in plan.swaps]
        self._entries = list(journal.entries)
        self._host.forget()
        self._watch_parents()
        for path, old, new, sets_xattrs in sorted(plan.attribute_changes.values()):
            if state.of(self._host.stat(path))[:2] != old[:2]:
                raise HostChangedError(path)
            before, after = (
                {name: value.hex() for name, value in state.directory_xattrs(side, path).items()}
                if sets_xattrs
                else {}
                for side in (self._host, tree)
            )
            changed = {
                name: (before.get(name), after.get(name))
                for name in sorted({*before, *after})
                if before.get(name) != after.get(name)
            }
            journal.directories.append(DirectoryRecord(path, old, new, changed))
        journal.steps = plan.steps
        journal.write(own)
        dirfd.sync_directory(self._workspace.fd)
        for name in (OLD, KEPT, *map(step_directory, range(len(plan.steps)))):
            os.mkdir(name[1:], 0o700, dir_fd=own)
        bases.write(own, BASES_AFTER, remaining)
        if self._workspace.has(bases.FILE):
            os.link(bases.FILE, BASES_BEFORE, src_dir_fd=self._workspace.fd, dst_dir_fd=own)

        self._open_directories()
        directories = self._make_new_versions(plan)
        new_times = times.NewTimes(self._view, plan.swaps, set(journal.retired))
        journal.touches = new_times.touches
        directory_times: dict[bytes, int] = {}
        for index, swap in enumerate(plan.swaps):
            with _conflict_if_missing(swap.path):
                directory_times.update(self._set_times(index, swap, new_times))
        with _conflict_if_missing(os.path.commonpath([*journal.parents] or [paths.ROOT])):
            for path, new in reversed(directories):
                mtime = directory_times.get(path, new.mtime)
                set_attributes(self._host, path, new._replace(mtime=mtime))
        for step, directory in self._steps():
            step.prepare(directory)
        self._host.forget()
        journal.write(own)
        self._progress.begin("syncing")
        self._sync()

    def _make_new_versions(self, plan: Plan) -> list[tuple[bytes, State]]:
        """Returns the directories, which still lack their attributes."""
        self._progress.begin("copying", sum(len(swap.pieces) for swap in plan.swaps))
        stager = Stager(self._view.changes, self._progress)
        for index, swap in enumerate(plan.swaps):
            with _conflict_if_missing(swap.path):
                self._entries[index].staged.extend(stager.stage(swap, self._spare(index)))
        return stager.directories

    def _set_times(self, index: int, swap: Swap, new_times: times.NewTimes) -> dict[bytes, int]:
        """Returns those of the directories, which are set along with their modes."""
        staged, for_directories = self._entries[index].staged, {}
        for number, piece in enumerate(swap.pieces):
            if (mtime := new_times.by_path.get(piece.path)) is not None:
                inner, made = staged[number]
                staged[number] = (inner, made._replace(mtime=mtime))
                if made.kind == DIRECTORY:
                    for_directories[self._spare(index) + inner] = mtime
                else:
                    times.set_time(self._host, self._spare(index) + inner, mtime)
        return for_directories

    def _check_before(self, plan: Plan) -> None:
        """Staging takes longest. What the host did meanwhile is found with nothing to take back."""
        self._host.forget()
        for index, swap in enumerate(plan.swaps):
            if swap.pieces and not self._host.stat(self._spare(index)):
                raise HostChangedError(swap.path)
            if not self._is_as_planned(swap, swap.path):
                raise HostChangedError(swap.path)
            if swap.path not in plan.held_open and self._writers.is_beside_open_database(swap.path):
                raise HostChangedError(swap.path, is_open=True)

    def _check_after(self, plan: Plan) -> None:
        """A program may have looked a name up before the swap, and opened the file after it."""
        self._writers = Writers(self._host)
        for index, swap in enumerate(plan.swaps):
            if swap.old.kind != ABSENT and self._host.stat(self._spare(index)):
                self._check_old(plan, swap, self._spare(index))

    def _check_old(self, plan: Plan, swap: Swap, place: bytes) -> None:
        for path, then in ((swap.path, swap.old), *(swap.inside or {}).items()):
            if then.kind == FILE and path not in plan.held_open:
                if self._writers.has_writer(place + path[len(swap.path) :]):
                    raise HostChangedError(path, is_open=True)
        if not self._is_as_planned(swap, place):
            raise HostChangedError(swap.path)

    def _swap_all(self, plan: Plan) -> None:
        self._progress.begin("applying", len(plan.swaps))
        in_objects = False
        for index, swap in enumerate(plan.swaps):
            self._progress.tick()
            if repository.is_object(swap.path) != in_objects:
                in_objects = not in_objects
                if index:  # The order has to hold on the disk too.
                    self._sync()
            with _conflict_if_missing(swap.path):
                self._swap(plan, index)

    def _swap(self, plan: Plan, index: int) -> None:
        host, swap, spare = self._host, plan.swaps[index], self._spare(index)
        if swap.old.kind == ABSENT:
            try:
                renames.put(host, spare, swap.path)
            except FileExistsError:
                raise HostChangedError(swap.path) from None
            self._begun = index + 1
            return
        with self._writers.lease(swap.path) as lease:
            is_forced = swap.path in plan.held_open
            if swap.inside is None and not self._is_as_planned(swap, swap.path):
                raise HostChangedError(swap.path)
            if lease.is_contested() and not is_forced:
                raise HostChangedError(swap.path, is_open=True)
            self._begun = index + 1
            if swap.pieces:
                renames.exchange(host, spare, swap.path)
            else:
                try:
                    renames.set_aside(host, swap.path, spare)
                except dirfd.MISSING:
                    self._begun = index
                    raise
            if lease.is_contested() and not is_forced:
                # The program waits for the lease, and then finds its file under its name again.
                self._swap_back(index)
                if not host.stat(spare):
                    self._begun = index
                raise HostChangedError(swap.path, is_open=True)
        # Only now can nobody find it by its name, so only now does a check settle it.
        if not self._is_as_planned(swap, spare):
            raise HostChangedError(swap.path)

    def _is_as_planned(self, swap: Swap, place: bytes) -> bool:
        if swap.inside is None:
            status = self._host.stat(place)
            now, old = state.of(status), swap.old
            # A rename changes the ctime, as does what the apply does to a file's other names.
            if status and place == swap.path and status.st_nlink == 1 and now.ctime != old.ctime:
                return False
            return now[:4] == old[:4] and now.inode == old.inode

        def facts(entry: State) -> tuple[object, ...]:
            """A directory that was moved entry by entry has another size and inode."""
            return entry[:2] if entry.kind == DIRECTORY else entry[:4]

        found = {swap.path + inner: facts(there) for inner, there in self._below(place)}
        planned = {swap.path: swap.old, **swap.inside}
        return found == {path: facts(then) for path, then in planned.items()}

    def finish(self, *, resumed: bool = False) -> None:
        """The host has everything. Clean up there and in the workspace."""
        self._release_steps()
        self._open_directories()
        self._progress.begin("keeping the old versions", len(self._entries))
        pending = list(range(len(self._entries)))
        while pending:
            self._keep_old(pending, resumed=resumed)
            pending = self._relocate()
        self._close_directories(forward=True)
        if self._workspace.is_pinned():
            phase = self._own.at(paths.ROOT)
            repinning.advance(self._workspace, self._view.tree, phase, self._journal.retired)
        retire.retire(self._view.tree, self._own, self._workspace.fd, self._journal)
        self._update_tally()
        undo_records.push(self._workspace)
        self._enter(store.UNDO)

    def _keep_old(self, indices: list[int], *, resumed: bool) -> None:
        copied = []
        for index in indices:
            self._progress.tick()
            entry, spare = self._entries[index], self._spare(index)
            if resumed:
                renames.repair(self._host, spare, entry.path)
            if entry.old.kind == ABSENT or not self._host.stat(spare):
                continue
            if not renames.move(self._host, spare, self._own, b"%s/%d" % (OLD, index)):
                copied.append(spare)
        if copied:
            calls.syncfs(self._workspace.fd)
        for spare in copied:
            renames.discard(self._host, spare)

    # Going back

    def changed_since_apply(self) -> dict[bytes, str]:
        """Where the host is no longer as this apply left it."""
        found = {}
        self._progress.begin("checking", len(self._journal.entries))
        for entry in self._journal.entries:
            self._progress.tick()
            try:
                if entry.path in self._needed:
                    continue
                if state.of(self._host.stat(paths.parent(entry.path))).kind != DIRECTORY:
                    found[entry.path] = "its directory is gone"
                elif not self._holds_staged(entry, entry.path):
                    found[entry.path] = "changed since the apply"
                for path in _files(entry, entry.path):
                    if reason := self._writers.reason(path):
                        found.setdefault(path, reason)
            except PermissionError:
                continue  # The apply itself may have closed a directory above. It is checked later.
        for directory in self._journal.directories:
            try:
                now = state.of(self._host.stat(directory.path))
            except PermissionError:
                continue
            if now.kind == DIRECTORY and not directory.has_own_mode(now):
                found[directory.path] = "its mode changed since the apply"
        for step, own in self._steps():
            found.update(step.changed_since_apply(own))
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

    def _is_in_use(self, entry: SwapRecord, path: bytes) -> bool:
        return any(map(self._writers.has_writer, _files(entry, path)))

    def _is_still(self, path: bytes, now: State, then: State, known_as: bytes) -> bool:
        facts = (*now[:4], *now[5:8], then.mode, then.digest, then.xattrs)
        if facts not in self._verified:
            self._verified[facts] = state.is_still(self._host, path, now, then, known_as)
        return self._verified[facts]

    def _holds_staged(self, entry: SwapRecord, path: bytes) -> bool:
        """Whether `path` has just what was staged, or for a removal, nothing."""
        if not entry.staged:
            return self._host.stat(path) is None
        expected = dict(entry.staged)
        closed = set()
        for inner, now in self._below(path):
            then = expected.pop(inner, None)
            if then is None or then.kind != now.kind:
                return False
            if now.kind != DIRECTORY:
                if not self._is_still(path + inner, now, then, entry.path + inner):
                    return False
            elif now.mode != then.mode or (_is_closed(now) and now.mtime != then.mtime):
                return False
            elif _is_closed(now):
                closed.add(entry.path + inner)
        return all(paths.enclosing(entry.path + inner, closed) for inner in expected)

    def revert(self) -> UndoOutcome:
        """Put the host and the workspace back as they were before the apply."""
        swapped = self._phase != store.STAGING
        if self._phase == store.UNDO:
            self._watch_parents()  # They may have been made anew since.
        if swapped and self._phase != store.UNDOING:
            self._enter(store.UNDOING)
        self._host.forget()
        self._writers = Writers(self._host)
        self._open_directories()
        if swapped:
            self._revert_steps()
            self._restore_all()
            times.touch(self._host, self._journal.touches, forward=False)
        else:
            self._unstage()
        self._close_directories(forward=False)
        self._release_steps()
        if swapped:
            if not self._own.stat(b"/" + undo_records.DETACHED):
                self._reinstate()
            self._update_tally()
            self.outcome.restored += [f.path for f in self._journal.directories if f.old != f.new]
            self.outcome.restored.sort()
        else:
            self._sync()
        undo_records.pop(self._workspace)
        with dirfd.DirCache(b".", self._workspace.fd) as top:
            renames.discard(top, b"/" + self._phase)
        return self.outcome

    def _revert_steps(self) -> None:
        for step, directory in self._steps(backward=True):
            left = step.revert(directory)
            for path, reason in left.items():
                self.outcome.failed[path] = f"{text.show(path)} was not put back ({reason})"
            self.outcome.restored += [path for path in step.targets() if path not in left]

    def _unstage(self) -> None:
        pending = list(range(len(self._entries)))
        while pending:
            for index in pending:
                renames.repair(self._host, self._spare(index), self._entries[index].path)
                renames.discard(self._host, self._spare(index))
            pending = self._relocate()

    def _restore_all(self) -> None:
        self._relocate()
        self._fetch_old()
        self._progress.begin("restoring", len(self._entries))
        results: dict[int, _SwapResult] = {}
        pending = list(range(len(self._entries)))
        while pending:
            for index in reversed(pending):
                self._progress.tick()
                if results.get(index) not in (_SwapResult.RESTORED, _SwapResult.NOT_APPLIED):
                    results[index] = self._swap_back(index)
            # A pass of its own, so that a program that was about to open a file has done so.
            for index in pending:
                if results[index] in (_SwapResult.RESTORED, _SwapResult.NOT_APPLIED):
                    self._drop_staged(index)
            pending = self._relocate()
        for index, result in sorted(results.items()):
            self._report(index, result)

    def _report(self, index: int, result: _SwapResult) -> None:
        path, outcome = self._entries[index].path, self.outcome
        if result == _SwapResult.RESTORED:
            outcome.restored.append(path)
        elif result == _SwapResult.LOST:
            outcome.failed[path] = f"{text.show(path)} stays applied, as its old version is gone"
        elif result != _SwapResult.NOT_APPLIED:
            place = self._rescue(index)
            saved = f"; its old version is {text.show(place)}" if place else ""
            if result == _SwapResult.OPEN:
                outcome.failed[path] = (
                    f"{text.show(path)} stays applied, as {writers.REASON}{saved}"
                )
            else:
                stays = "has changed since the apply, and stays as it is"
                outcome.superseded[path] = f"{text.show(path)} {stays}{saved}"

    def _reinstate(self) -> None:
        manifest = self._workspace.manifest
        if manifest.whiteout:  # What comes back may be in the other format.
            self._workspace.save(manifest._replace(whiteout_format=MIXED), sync=True)
        retire.reinstate(self._view.tree, self._own, self._workspace.fd, self._journal)

    def _fetch_old(self) -> None:
        """Bring the old versions back from the workspace, to their spare names."""
        host, doubled = self._host, []
        self._progress.begin("fetching the old versions", len(self._entries))
        for index, entry in enumerate(self._entries):
            self._progress.tick()
            spare, old = self._spare(index), b"%s/%d" % (OLD, index)
            renames.repair(host, spare, entry.path)
            if self._own.stat(old) and state.of(host.stat(paths.parent(spare))).kind == DIRECTORY:
                if host.stat(spare) or not renames.move(self._own, old, host, spare):
                    doubled.append(old)
        if doubled:
            self._sync()
        for old in doubled:
            renames.discard(self._own, old)

    def _swap_back(self, index: int) -> _SwapResult:
        """After a success the spare name holds the staged version, or nothing."""
        entry, spare, host = self._entries[index], self._spare(index), self._host
        if self._begun is not None and index >= self._begun:
            return _SwapResult.NOT_APPLIED
        aside = state.of(host.stat(spare))
        if entry.old.kind == ABSENT:
            if aside.kind != ABSENT or entry.path in self._needed or not host.stat(entry.path):
                return _SwapResult.NOT_APPLIED
            return self._take_out(entry, spare, renames.put)
        if aside.kind == ABSENT:
            return self._without_old(index)
        if entry.staged and self._is_staged(entry, spare, aside):
            return _SwapResult.NOT_APPLIED
        if aside.kind == entry.old.kind and aside.mode != entry.old.mode:
            # A move that was cut short leaves the permission that it needed.
            if aside.mode in (entry.old.mode | lent for lent in (0o200, 0o400, 0o500)):
                host.chmod(spare, entry.old.mode)
        if entry.staged:
            result = self._take_out(
                entry, spare, lambda *_: renames.exchange(host, spare, entry.path)
            )
            if result == _SwapResult.RESTORED:
                return result
            return self._take_appended(index) or result
        try:
            renames.put(host, spare, entry.path)
        except (FileExistsError, *dirfd.MISSING):
            return _SwapResult.CHANGED
        return _SwapResult.RESTORED

    def _is_staged(self, entry: SwapRecord, spare: bytes, aside: State) -> bool:
        """The two versions can have the same content. Then time and inode tell them apart."""
        staged = entry.staged[0][1]
        if aside[:4] == entry.old[:4]:
            if (aside.mtime, aside.inode) != (staged.mtime, staged.inode):
                return False
        elif aside.inode == staged.inode and self._begun is not None:
            return True
        return self._holds_staged(entry, spare)

    def _without_old(self, index: int) -> _SwapResult:
        """It is back already, or never left, or somebody has removed the spare name."""
        entry = self._entries[index]
        now = state.of(self._host.stat(entry.path))
        if self._own.stat(b"%s/%d" % (OLD, index)):
            return _SwapResult.CHANGED
        if now.kind == entry.old.kind == DIRECTORY or now[:4] == entry.old[:4]:
            if not entry.staged or now.inode != entry.staged[0][1].inode:
                return _SwapResult.NOT_APPLIED
        if state.of(self._host.stat(paths.parent(entry.path))).kind != DIRECTORY:
            return _SwapResult.CHANGED
        if now.kind == entry.old.kind and now.inode == entry.old.inode:
            return _SwapResult.NOT_APPLIED
        if entry.staged and now.inode == entry.staged[0][1].inode:
            return _SwapResult.LOST
        return _SwapResult.LOST if self._holds_staged(entry, entry.path) else _SwapResult.CHANGED

    @cached_property
    def _deadline(self) -> float:
        return time.monotonic() + _CLOSE_TIMEOUT

    def _await_closed(self, entry: SwapRecord, path: bytes) -> bool:
        while self._is_in_use(entry, path):
            if time.monotonic() > self._deadline:
                return False
            time.sleep(0.001)
        return True

    def _take_out(
        self, entry: SwapRecord, spare: bytes, move: Callable[[dirfd.DirCache, bytes, bytes], None]
    ) -> _SwapResult:
        """Move the staged version to the spare name, unless the host has changed it."""
        host = self._host
        if not self._await_closed(entry, entry.path):
            return _SwapResult.OPEN
        before = state.of(host.stat(entry.path))
        if not self._holds_staged(entry, entry.path):
            return _SwapResult.CHANGED
        try:
            move(host, entry.path, spare)
        except dirfd.MISSING:
            return _SwapResult.CHANGED
        # Only now can nobody find it by its name, so only now does a check settle it.
        if not self._is_in_use(entry, spare) and state.of(host.stat(spare))[:4] == before[:4]:
            if before.kind != DIRECTORY or self._holds_staged(entry, spare):
                return _SwapResult.RESTORED
        if entry.old.kind == FILE and self._is_appended(entry, spare):
            self._move_appended(entry, spare)
            return _SwapResult.RESTORED
        try:
            move(host, spare, entry.path)
        except (FileExistsError, *dirfd.MISSING):
            # The host has used the name again. `_drop_staged` keeps both.
            return _SwapResult.RESTORED
        return _SwapResult.CHANGED

    def _is_appended(self, entry: SwapRecord, path: bytes) -> bool:
        return appends.is_only_appended(self._host, path, entry.staged[0][1], entry.path)

    def _move_appended(self, entry: SwapRecord, spare: bytes) -> None:
        with appends.target(self._host, entry.path) as old:
            if old is not None:
                appends.move(self._host, spare, entry.staged[0][1], entry.path, old)

    def _take_appended(self, index: int) -> _SwapResult | None:
        """The old version comes back, and gets what the host has appended to the new one."""
        entry, spare = self._entries[index], self._spare(index)
        if not self._is_appended(entry, entry.path) or not self._await_closed(entry, entry.path):
            return None
        with appends.target(self._host, spare) as old:
            if old is None:
                return None
            renames.exchange(self._host, spare, entry.path)
            appends.move(self._host, spare, entry.staged[0][1], entry.path, old)
        return _SwapResult.RESTORED

    def _drop_staged(self, index: int) -> None:
        """The spare name goes. What a host program wrote there while it had the real name stays."""
        entry, spare = self._entries[index], self._spare(index)
        was_exposed = self._begun is None or index < self._begun
        if was_exposed and self._host.stat(spare) and not self._is_disposable(entry, spare):
            if entry.staged and entry.old.kind == FILE and self._is_appended(entry, spare):
                self._move_appended(entry, spare)
            if not self._is_disposable(entry, spare) and (place := self._rescue(index)):
                self.outcome.set_aside.append(
                    f"the host wrote to the applied version of {text.show(entry.path)} as that was "
                    f"taken back; it is now {text.show(place)}"
                )
        renames.discard(self._host, spare)

    def _is_disposable(self, entry: SwapRecord, spare: bytes) -> bool:
        return self._await_closed(entry, spare) and self._holds_staged(entry, spare)

    def _rescue(self, index: int) -> bytes | None:
        """Moves what has the spare name, or else the old version, to where it stays."""
        spare, old = self._spare(index), b"%s/%d" % (OLD, index)
        side, path = (self._host, spare) if self._host.stat(spare) else (self._own, old)
        if not side.stat(path):
            return None
        if not self._workspace.has(store.RESCUED):
            os.mkdir(store.RESCUED, 0o700, dir_fd=self._workspace.fd)
        place = b"/%s/%s-%d" % (store.RESCUED, self._journal.token.encode(), index)
        with dirfd.DirCache(b".", self._workspace.fd) as top:
            while top.stat(place):
                place += b"+"
            renames.move(side, path, top, place)
        calls.syncfs(self._workspace.fd)
        renames.discard(side, path)
        return self._workspace.path + place

    # Both ways

    def _damaged(self, flaw: str) -> WorkspaceError:
        workspace = self._workspace
        if self._phase != store.UNDO:
            return workspace.damaged("apply journal", flaw)
        return WorkspaceError(
            f"the apply journal of workspace {workspace.id} is damaged ({text.escape(flaw)}), so "
            f"nothing was undone; the old versions are in {text.show(workspace.path)}/undo/old"
        )

    def _spare(self, index: int) -> bytes:
        return self._journal.spare(index, self._entries[index].path)

    def _watch_parents(self) -> None:
        self._tracker.watch({paths.parent(entry.path) for entry in self._entries})

    def _relocate(self) -> list[int]:
        """Follows the directories that the host has moved. Returns the entries with a new path."""
        moved, found = self._tracker.moved(), []
        for index, entry in enumerate(self._journal.entries if moved else ()):
            directory, name = paths.split(entry.path)
            path = paths.join(moved.get(directory, directory), name)
            last = self._entries[index].path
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

    def _steps(self, *, backward: bool = False) -> Iterator[tuple[JournaledStep, int]]:
        """Each with a descriptor of its directory. One that has no directory was never begun."""
        numbered = list(enumerate(self._journal.steps))
        for number, step in reversed(numbered) if backward else numbered:
            if self._own.stat(step_directory(number)):
                fd = self._own.open(step_directory(number))
                try:
                    yield step, fd
                finally:
                    os.close(fd)

    def _release_steps(self) -> None:
        for step, directory in self._steps(backward=True):
            step.release(directory)

    def _enter(self, phase: bytes) -> None:
        self._workspace.rename(self._phase, phase)
        self._phase = phase
        dirfd.sync_directory(self._workspace.fd)

    def _sync(self) -> None:
        """Every file system that the apply touches."""
        calls.syncfs(self._workspace.fd)
        synced = {os.fstat(self._workspace.fd).st_dev}
        touched = {paths.parent(entry.path) for entry in self._entries}
        touched.update(record.path for record in self._journal.directories)
        for directory in sorted(touched):
            try:
                device = os.fstat(self._host.at(directory)).st_dev
                fd = None if device in synced else self._host.open(directory)
            except (*dirfd.MISSING, PermissionError):
                continue
            if fd is not None:
                synced.add(device)
                try:
                    calls.syncfs(fd)
                finally:
                    os.close(fd)

    def _below(self, top: bytes) -> Iterable[tuple[bytes, State]]:
        """All at and below a host path, by the path from there. A closed directory looks empty."""
        self._host.forget(top)
        pending = [b""]
        while pending:
            inner = pending.pop()
            now = state.of(self._host.stat(top + inner))
            yield inner, now
            if now.kind == DIRECTORY and not _is_closed(now):
                pending += [inner + b"/" + name for name in self._host.names(top + inner)]

    def _open_directories(self) -> None:
        for directory in self._journal.directories:
            now = state.of(self._host.stat(directory.path))
            if directory.has_own_mode(now) and now.mode & 0o700 != 0o700:
                self._host.chmod(directory.path, now.mode | 0o700)

    def _close_directories(self, *, forward: bool) -> None:
        for directory in reversed(self._journal.directories):
            wanted = directory.new if forward else directory.old
            if not directory.has_own_mode(state.of(self._host.stat(directory.path))):
                continue
            place = dirfd.through_proc(self._host.at(directory.path))
            present = state.directory_xattrs(self._host, directory.path) if directory.xattrs else {}
            for name, values in directory.xattrs.items():
                if (present[name].hex() if name in present else None) != values[not forward]:
                    continue  # done already, or the user has set it since
                if (value := values[forward]) is None:
                    os.removexattr(place, name)
                else:
                    os.setxattr(place, name, bytes.fromhex(value))
            if os.geteuid() == 0 and directory.old[6:8] != directory.new[6:8]:
                os.chown(place, wanted.uid, wanted.gid)
            os.chmod(place, wanted.mode)

    def _update_tally(self) -> None:
        entries, size = tally(self._view.tree, Bases(self._workspace))
        self._view.tree.restore_modes()
        self._sync()
        manifest = self._workspace.manifest
        suspect = manifest.suspect and entries > 0
        since = (
            min(filter(None, (self._journal.since, manifest.since)), default=0) if entries else 0
        )
        tallied = manifest._replace(entries=entries, size=size, suspect=suspect, since=since)
        if tallied != manifest:
            self._workspace.save(tallied._replace(boot=""), sync=True)


def _is_closed(directory: State) -> bool:
    return os.geteuid() != 0 and directory.mode & (stat.S_IRUSR | stat.S_IXUSR) != 0o500


def _files(entry: SwapRecord, top: bytes) -> list[bytes]:
    return [top + inner for inner, made in entry.staged if made.kind == FILE]


@contextmanager
def _conflict_if_missing(path: bytes) -> Iterator[None]:
    try:
        yield
    except dirfd.MISSING:
        raise HostChangedError(path) from None
