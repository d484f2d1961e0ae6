"""Stages a plan, swaps it in, and keeps what it replaced."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from chimera import paths, text
from chimera.errors import ConflictError
from chimera.linux import calls, folders
from chimera.workspace import bases, pins, state, store
from chimera.workspace.apply import records, renaming, repository, retire, times, writers
from chimera.workspace.apply.backward import Reversible
from chimera.workspace.apply.journal import KEPT, OLD, Entry, Folder, step_folder
from chimera.workspace.apply.staging import Stager
from chimera.workspace.apply.steps import Plan, Swap
from chimera.workspace.state import ABSENT, FILE, FOLDER, State


class OvertakenError(ConflictError):
    """The host got to a path between the plan and the swap."""

    def __init__(self, path: bytes, *, is_open: bool = False) -> None:
        reason = "was open for writing" if is_open else "changed"
        reason += " on the host during the apply"
        self.what = f"{text.show(path)} {reason}"
        message = f"{self.what}, so nothing was applied; try again"
        super().__init__(message, {os.fsdecode(path): reason})


class Apply(Reversible):
    def commit(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        """Returns with all of the plan on the host, or raises after `take_back`."""
        self._swapped = set()
        try:
            self._stage(plan, remaining)
            self._check_before(plan)
            self._enter(store.SWAPPING)
            self._swap_all(plan)
            times.touch(self._host, self._journal.touches, forward=True)
            for step, folder in self._steps():
                step.commit(folder)
            self._sync()
            self._check_after(plan)
            self._enter(store.CLOSING)
        except BaseException:
            if self._phase != store.CLOSING:
                self.take_back()
            raise

    def _stage(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        journal, own, tree = self._journal, self._own.at(paths.ROOT), self._opened.tree
        journal.entries = [Entry(swap.path, swap.old, []) for swap in plan.swaps]
        self._entries = list(journal.entries)
        self._host.forget()
        self._watch_parents()
        for path, old, new, sets_xattrs in sorted(plan.retouches.values()):
            if state.of(self._host.stat(path))[:2] != old[:2]:
                raise OvertakenError(path)
            before, after = (
                {name: value.hex() for name, value in state.folder_xattrs(side, path).items()}
                if sets_xattrs
                else {}
                for side in (self._host, tree)
            )
            changed = {
                name: (before.get(name), after.get(name))
                for name in sorted({*before, *after})
                if before.get(name) != after.get(name)
            }
            journal.folders.append(Folder(path, old, new, changed))
        journal.steps = plan.steps
        journal.write(own)
        folders.sync_folder(self._stored.fd)
        for name in (OLD, KEPT, *map(step_folder, range(len(plan.steps)))):
            os.mkdir(name[1:], 0o700, dir_fd=own)
        bases.write(own, retire.AFTER, remaining)
        if self._stored.has(bases.FILE):
            os.link(bases.FILE, retire.BEFORE, src_dir_fd=self._stored.fd, dst_dir_fd=own)

        self._open_folders()
        self._progress.begin("copying", sum(len(swap.pieces) for swap in plan.swaps))
        stager = Stager(self._opened.changes, self._progress)
        for index, swap in enumerate(plan.swaps):
            with _overtaken_if_missing(swap.path):
                journal.entries[index].staged.extend(stager.stage(swap, self._spare(index)))
        new_times = times.Times(self._opened, plan.swaps, set(journal.retired))
        journal.touches = new_times.touches
        folder_times: dict[bytes, int] = {}
        for index, swap in enumerate(plan.swaps):
            with _overtaken_if_missing(swap.path):
                folder_times.update(self._set_times(index, swap, new_times))
        with _overtaken_if_missing(os.path.commonpath([*journal.parents] or [paths.ROOT])):
            stager.finish(folder_times)
        for step, folder in self._steps():
            step.prepare(folder)
        self._host.forget()
        journal.write(own)
        self._progress.begin("syncing")
        self._sync()

    def _set_times(self, index: int, swap: Swap, new_times: times.Times) -> dict[bytes, int]:
        """Returns those of the folders, which are set along with their modes."""
        staged, for_folders = self._entries[index].staged, {}
        for number, piece in enumerate(swap.pieces):
            if (mtime := new_times.by_path.get(piece.path)) is not None:
                inner, made = staged[number]
                staged[number] = (inner, made._replace(mtime=mtime))
                if made.kind == FOLDER:
                    for_folders[self._spare(index) + inner] = mtime
                else:
                    times.set_time(self._host, self._spare(index) + inner, mtime)
        return for_folders

    def _check_before(self, plan: Plan) -> None:
        """Staging takes longest. What the host did meanwhile is found with nothing to take back."""
        self._host.forget()
        for index, swap in enumerate(plan.swaps):
            if swap.pieces and not self._host.stat(self._spare(index)):
                raise OvertakenError(swap.path)
            if not self._is_as_planned(swap, swap.path):
                raise OvertakenError(swap.path)
            if swap.path not in plan.held_open and self._writers.is_beside_open_database(swap.path):
                raise OvertakenError(swap.path, is_open=True)

    def _check_after(self, plan: Plan) -> None:
        """A program may have looked a name up before the swap, and opened the file after it."""
        self._writers = writers.Writers(self._host)
        for index, swap in enumerate(plan.swaps):
            if swap.old.kind != ABSENT and self._host.stat(self._spare(index)):
                self._check_old(plan, swap, self._spare(index))

    def _check_old(self, plan: Plan, swap: Swap, place: bytes) -> None:
        for path, then in {swap.path: swap.old, **(swap.inside or {})}.items():
            if then.kind == FILE and path not in plan.held_open:
                if self._writers.has_writer(place + path[len(swap.path) :]):
                    raise OvertakenError(path, is_open=True)
        if not self._is_as_planned(swap, place):
            raise OvertakenError(swap.path)

    def _swap_all(self, plan: Plan) -> None:
        self._progress.begin("applying", len(plan.swaps))
        in_objects = False
        for index, swap in enumerate(plan.swaps):
            self._progress.tick()
            if repository.is_object(swap.path) != in_objects:
                in_objects = not in_objects
                if index:  # The order has to hold on the disk too.
                    self._sync()
            with _overtaken_if_missing(swap.path):
                self._swap(plan, index)

    def _swap(self, plan: Plan, index: int) -> None:
        host, swap, spare = self._host, plan.swaps[index], self._spare(index)
        assert self._swapped is not None
        if swap.old.kind == ABSENT:
            try:
                renaming.put(host, spare, swap.path)
            except FileExistsError:
                raise OvertakenError(swap.path) from None
            self._swapped.add(index)
            return
        with self._writers.lease(swap.path) as lease:
            is_forced = swap.path in plan.held_open
            if swap.inside is None and not self._is_as_planned(swap, swap.path):
                raise OvertakenError(swap.path)
            if lease.is_contested() and not is_forced:
                raise OvertakenError(swap.path, is_open=True)
            self._swapped.add(index)
            if swap.pieces:
                renaming.exchange(host, spare, swap.path)
            else:
                try:
                    renaming.set_aside(host, swap.path, spare)
                except folders.MISSING:
                    self._swapped.remove(index)
                    raise
            if lease.is_contested() and not is_forced:
                # The program waits for the lease, and then finds its file under its name again.
                self._swap_back(index)
                if not host.stat(spare):
                    self._swapped.remove(index)
                raise OvertakenError(swap.path, is_open=True)
        # Only now can nobody find it by its name, so only now does a check settle it.
        if not self._is_as_planned(swap, spare):
            raise OvertakenError(swap.path)

    def _is_as_planned(self, swap: Swap, place: bytes) -> bool:
        if swap.inside is None:
            status = self._host.stat(place)
            now, old = state.of(status), swap.old
            # A rename changes the ctime, as does what the apply does to a file's other names.
            if status and place == swap.path and status.st_nlink == 1 and now.ctime != old.ctime:
                return False
            return now[:4] == old[:4] and now.inode == old.inode

        def facts(entry: State) -> tuple[object, ...]:
            """A folder that was moved entry by entry has another size and inode."""
            return entry[:2] if entry.kind == FOLDER else entry[:4]

        found = {swap.path + inner: facts(there) for inner, there in self._below(place)}
        planned = {swap.path: swap.old, **swap.inside}
        return found == {path: facts(then) for path, then in planned.items()}

    def close(self, *, resumed: bool = False) -> None:
        """The host has everything. Tidy it, and the workspace."""
        self._release_steps()
        self._open_folders()
        self._progress.begin("keeping the old versions", len(self._entries))
        pending = list(range(len(self._entries)))
        while pending:
            self._keep_old(pending, resumed=resumed)
            pending = self._relocate()
        self._close_folders(forward=True)
        if any(map(self._stored.has, (pins.FILE, pins.PENDING))):
            from chimera.workspace import repinning

            phase = self._own.at(paths.ROOT)
            repinning.advance(self._stored, self._opened.tree, phase, self._journal.retired)
        retire.retire(self._opened.tree, self._own, self._stored.fd, self._journal)
        self._retally()
        records.push(self._stored)
        self._enter(store.UNDO)

    def _keep_old(self, indices: list[int], *, resumed: bool) -> None:
        copied = []
        for index in indices:
            self._progress.tick()
            entry, spare = self._entries[index], self._spare(index)
            if resumed:
                renaming.mend(self._host, spare, entry.path)
            if entry.old.kind == ABSENT or not self._host.stat(spare):
                continue
            if not renaming.carry(self._host, spare, self._own, b"%s/%d" % (OLD, index)):
                copied.append(spare)
        if copied:
            calls.syncfs(self._stored.fd)
        for spare in copied:
            renaming.discard(self._host, spare)


@contextmanager
def _overtaken_if_missing(path: bytes) -> Iterator[None]:
    try:
        yield
    except folders.MISSING:
        raise OvertakenError(path) from None
