"""Stages a plan, swaps it in, and keeps what it replaced."""

from __future__ import annotations

import os

from chimera import paths, text
from chimera.errors import ConflictError
from chimera.linux import calls, folders
from chimera.workspace import bases, state, store
from chimera.workspace.apply import renaming, repository, retire
from chimera.workspace.apply.backward import Reversible
from chimera.workspace.apply.journal import KEPT, OLD, Entry, Folder, step_folder
from chimera.workspace.apply.staging import Stager
from chimera.workspace.apply.steps import Plan, Swap
from chimera.workspace.state import ABSENT, State


def _overtaken(path: bytes) -> ConflictError:
    reason = "changed on the host during the apply"
    return ConflictError(
        f"{text.show(path)} {reason}, so nothing was applied; try again",
        {os.fsdecode(path): reason},
    )


class Apply(Reversible):
    def commit(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        """Raises with the host as it was, or returns with all of the plan on it."""
        try:
            self._stage(plan, remaining)
            self._enter(store.SWAPPING)
            self._swap_all(plan.swaps)
            for step, folder in self._steps():
                step.commit(folder)
            self._sync()
            self._enter(store.CLOSING)
        except BaseException:
            if self._phase != store.CLOSING:
                self.take_back()
            raise

    def _stage(self, plan: Plan, remaining: dict[bytes, State]) -> None:
        journal, own, tree = self._journal, self._own.at(paths.ROOT), self._opened.tree
        journal.entries = [Entry(swap.path, swap.old, []) for swap in plan.swaps]
        for path, old, new, sets_xattrs in sorted(plan.retouches.values()):
            if state.of(self._host.stat(path))[:2] != old[:2]:
                raise _overtaken(path)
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
            journal.entries[index].staged.extend(stager.stage(swap, journal.spare(index)))
        stager.finish()
        for step, folder in self._steps():
            step.prepare(folder)
        self._host.forget()
        journal.write(own)
        self._progress.begin("syncing")
        self._sync()

    def _swap_all(self, swaps: list[Swap]) -> None:
        self._progress.begin("applying", len(swaps))
        in_objects = False
        for index, swap in enumerate(swaps):
            self._progress.tick()
            if repository.is_object(swap.path) != in_objects:
                in_objects = not in_objects
                if index:  # The order has to hold on the disk too.
                    self._sync()
            spare = self._journal.spare(index)
            try:
                if swap.old.kind == ABSENT:
                    renaming.put(self._host, spare, swap.path)
                    continue
                if swap.pieces:
                    renaming.exchange(self._host, spare, swap.path)
                else:
                    renaming.set_aside(self._host, swap.path, spare)
                # Only now is it out of everyone's reach, so only now does a check settle it.
                if self._is_as_planned(swap, spare):
                    continue
            except (FileExistsError, *folders.MISSING):
                pass
            raise _overtaken(swap.path)

    def _is_as_planned(self, swap: Swap, spare: bytes) -> bool:
        now = state.of(self._host.stat(spare))
        if swap.inside is None:
            return now[:4] == swap.old[:4] and now.inode == swap.old.inode

        def facts(entry: State) -> tuple[object, ...]:
            """A folder that was moved entry by entry has another size and inode."""
            return entry[:2] if entry.kind == state.FOLDER else entry[:4]

        found = {swap.path + inner: facts(there) for inner, there in self._below(spare)}
        planned = {swap.path: swap.old, **swap.inside}
        return found == {path: facts(then) for path, then in planned.items()}

    def close(self, *, resumed: bool = False) -> None:
        """The host has everything. Tidy it, and the workspace."""
        journal = self._journal
        self._release_steps()
        self._open_folders()
        self._progress.begin("keeping the old versions", len(journal.entries))
        copied = []
        for index, entry in enumerate(journal.entries):
            self._progress.tick()
            spare = journal.spare(index)
            if resumed:
                renaming.mend(self._host, spare, entry.path)
            if entry.old.kind == ABSENT or (resumed and not self._host.stat(spare)):
                continue
            if not renaming.carry(self._host, spare, self._own, b"%s/%d" % (OLD, index)):
                copied.append(spare)
        if copied:
            calls.syncfs(self._stored.fd)
        for spare in copied:
            renaming.discard(self._host, spare)
        self._close_folders(forward=True)
        retire.retire(self._opened.tree, self._own, self._stored.fd, journal)
        self._retally()
        with folders.Folders(b".", self._stored.fd) as workspace:
            renaming.mend(workspace, b"/" + store.UNDO, b"/" + store.UNDO)
            renaming.discard(workspace, b"/" + store.UNDO)
        self._enter(store.UNDO)
