"""Checkpoints: copies of a workspace's tree and base records, and going back to one.

A checkpoint that was taken after an apply lacks what was applied, since the guest saw that on the
host. So an undo first saves what it takes off the host, and a rollback to such a checkpoint does
to its copy what the undo did to the workspace.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chimera import paths, text
from chimera.control import suspend
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import calls, dirfd, host
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, manifest, pins, rollback, store, undo_records, view
from chimera.workspace.apply import journal, retire
from chimera.workspace.bases import Bases
from chimera.workspace.copying import copy_tree
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import Progress
from chimera.workspace.rollback import DRAFT, CheckpointDir
from chimera.workspace.store import CHECKPOINTS, WorkspaceDir
from chimera.workspace.tree import Tree

MAX_CHECKPOINTS = 32

_UNDONE = b"undone-"
"""Before the token of an apply that checkpoints have been through, and that was undone since."""
_KEPT = journal.KEPT[1:]
_MIN_ENTRY_SIZE = 4096

Say = Callable[[str], None]


class Checkpoint(NamedTuple):
    id: str
    created: float
    entries: int
    size: int


def ids(stored: WorkspaceDir) -> list[str]:
    """Oldest first."""
    try:
        with DirCache(CHECKPOINTS, stored.fd) as directory:
            names = directory.names(paths.ROOT)
    except FileNotFoundError:
        return []
    return [name.decode() for name in sorted(filter(bytes.isdigit, names), key=int)]


def listing(stored: WorkspaceDir) -> list[Checkpoint]:
    found = []
    for checkpoint in ids(stored):
        try:
            with _open(stored, checkpoint) as saved:
                its, tokens = saved.manifest, saved.applies()
            entries, size = its.entries, its.size
            for lost in filter(None, (_undone(stored, token) for token in tokens)):
                with _open(stored, lost) as more:
                    entries, size = entries + more.manifest.entries, size + more.manifest.size
        except (FileNotFoundError, WorkspaceError):
            continue  # It is being dropped, or is damaged, which a rollback would explain.
        found.append(Checkpoint(checkpoint, its.created, entries, size))
    return found


def _open(stored: WorkspaceDir, checkpoint: str) -> CheckpointDir:
    return CheckpointDir(stored, CHECKPOINTS + b"/" + checkpoint.encode())


def _undone(stored: WorkspaceDir, token: bytes) -> str | None:
    """The name of what `before_undo` has kept of this apply."""
    name = _UNDONE + token
    return name.decode() if token.isalnum() and stored.has(CHECKPOINTS + b"/" + name) else None


def _tokens(stored: WorkspaceDir) -> set[bytes]:
    found = set()
    for checkpoint in ids(stored):
        with suppress(FileNotFoundError), _open(stored, checkpoint) as saved:
            found.update(saved.applies())
    return found


def before_undo(stored: WorkspaceDir, progress: Progress) -> None:
    """Keeps what the checkpoints since the last apply have on the host alone. Needs the lock."""
    token = undo_records.token(stored)
    if not token.isalnum() or token not in _tokens(stored) or _undone(stored, token):
        return
    with _drafting(stored, progress) as draft, CheckpointDir(stored, store.UNDO) as last:
        _save_undone(last, stored.manifest, draft, progress)
        calls.syncfs(stored.fd)
    stored.rename(DRAFT, CHECKPOINTS + b"/" + _UNDONE + token)


def take(stored: WorkspaceDir, progress: Progress, say: Say) -> str:
    with (
        suspend.suspended(stored, "checkpoint", say),
        view.locked(stored, "take a checkpoint of", progress) as it,
    ):
        stored.refuse_unfinished()
        checkpoint = str(int(max(ids(stored), key=int, default=0)) + 1)
        now = stored.manifest._replace(created=time.time(), name=None, boot=host.boot_id())
        _make_draft(stored, stored, it.tree, now, _applies(stored), progress)
        stored.rename(DRAFT, CHECKPOINTS + b"/" + checkpoint.encode())
        stored.log("checkpoint", checkpoint=checkpoint)
        _drop_oldest(stored, say)
    return checkpoint


def roll_back(stored: WorkspaceDir, checkpoint: str, progress: Progress, say: Say) -> None:
    check_exists(stored, checkpoint)  # before anything is stopped
    with suspend.suspended(stored, "rollback", say):
        with view.locked(stored, "roll back", progress):
            stored.refuse_unfinished()
            check_exists(stored, checkpoint)
            with _open(stored, checkpoint) as saved, Tree(saved) as tree:
                then, tokens = saved.manifest, saved.applies()
                if then.boot != host.boot_id():
                    lost = view.tally(tree, bases.Bases(saved)) != (then.entries, then.size)
                    then = then._replace(suspect=then.suspect or lost)
                _make_draft(stored, saved, tree, then, tokens, progress)
            # Nothing of the copy is synced, so after a reboot its tally has to be checked.
            stored.save(stored.manifest._replace(boot=host.boot_id()), sync=True)
        with view.explained(f"roll back workspace {stored.id}"):
            rollback.commit(stored)
        stored.log("rollback", checkpoint=checkpoint)
        if stored.has(store.UNDO + b"/" + undo_records.DETACHED):
            say(
                "the host keeps what was applied, so that still shows in the sandbox; "
                f"`chimera workspace undo {stored.id}` takes the last apply back"
            )


@contextmanager
def replacing(opened: view.WorkspaceView) -> Iterator[WorkspaceDir]:
    """A copy of the workspace, which takes its place unless the block fails."""
    stored = opened.stored
    its = stored.manifest._replace(name=None, boot=host.boot_id())
    _make_draft(stored, stored, opened.tree, its, _applies(stored), opened.progress)
    try:
        with CheckpointDir(stored, DRAFT) as draft:
            yield draft
        calls.syncfs(stored.fd)  # The old tree is about to go.
    except BaseException:
        rollback.remove_draft(stored)
        raise
    opened.tree.give_back()
    rollback.commit(stored)


def check_exists(stored: WorkspaceDir, checkpoint: str) -> None:
    if not isinstance(checkpoint, str):
        raise UsageError(f"a checkpoint is the string that checkpoint() gave, not {checkpoint!r}")
    with view.explained(f"list the checkpoints of workspace {stored.id}"):
        known = ids(stored)
    if checkpoint not in known:
        span = " to ".join(dict.fromkeys(known[:1] + known[-1:]))
        raise WorkspaceError(
            f"workspace {stored.id} has no checkpoint {text.quote(checkpoint[:40])}; "
            + (f"it has {span}" if known else "none has been taken")
        )


def _make_draft(
    stored: WorkspaceDir,
    source: WorkspaceDir,
    tree: Tree,
    its: Manifest,
    tokens: list[bytes],
    progress: Progress,
) -> None:
    with _drafting(stored, progress) as draft:
        progress.begin("copying", its.entries)
        _copy_into(tree, draft.fd, store.TREE, progress)
        # The file of copies only grows, so the places that the records name stay good.
        bases.write(draft.fd, bases.FILE, bases.Bases(source).records)
        pins.share(source.fd, draft.fd)
        dirfd.replace_file(draft.fd, rollback.APPLIES, b" ".join(tokens), sync=True)
        dirfd.replace_file(draft.fd, manifest.FILE, its.encode(), sync=True)
        standing = {
            undo_records.token(stored, record) for record in undo_records.newest_first(stored)
        }
        for token in tokens:
            if token not in standing and (lost := _undone(stored, token)):
                with _open(stored, lost) as saved:
                    _put_back_undone(saved, draft, progress)


@contextmanager
def _drafting(stored: WorkspaceDir, progress: Progress) -> Iterator[WorkspaceDir]:
    if not stored.has(CHECKPOINTS):
        os.mkdir(CHECKPOINTS, 0o700, dir_fd=stored.fd)
    rollback.remove_draft(stored)
    os.mkdir(DRAFT, 0o700, dir_fd=stored.fd)
    try:
        with CheckpointDir(stored, DRAFT) as draft:
            yield draft
    except BaseException:
        rollback.remove_draft(stored)
        raise
    finally:
        progress.end()


def _applies(stored: WorkspaceDir) -> list[bytes]:
    """Their tokens, without those from which a rollback has taken the tree to another time."""
    return [
        undo_records.token(stored, record)
        for record in undo_records.newest_first(stored)
        if not stored.has(record + b"/" + undo_records.DETACHED)
    ]


def _drop_oldest(stored: WorkspaceDir, say: Say) -> None:
    sizes = {each.id: each.size + each.entries * _MIN_ENTRY_SIZE for each in listing(stored)}
    room, known = stored.manifest.policy.disk, ids(stored)
    while len(known) > MAX_CHECKPOINTS or (room and len(known) > 1 and sum(sizes.values()) > room):
        why = (
            f"a workspace keeps {MAX_CHECKPOINTS}"
            if len(known) > MAX_CHECKPOINTS
            else "they must fit in --disk"
        )
        oldest = known.pop(0)
        sizes.pop(oldest, None)
        stored.rename(CHECKPOINTS + b"/" + oldest.encode(), DRAFT)
        rollback.remove_draft(stored)
        say(f"dropped checkpoint {oldest}, the oldest, since {why}")
    with DirCache(CHECKPOINTS, stored.fd) as directory:
        names = {name for name in directory.names(paths.ROOT) if name.startswith(_UNDONE)}
    for name in names and names - {_UNDONE + token for token in _tokens(stored)}:
        stored.rename(CHECKPOINTS + b"/" + name, DRAFT)
        rollback.remove_draft(stored)


def _save_undone(
    last: WorkspaceDir, its: manifest.Manifest, saved: WorkspaceDir, progress: Progress
) -> None:
    """From the directory of the last apply to an empty one."""
    progress.begin("copying for the checkpoints")
    with Tree(last, described=its, top=_KEPT) as kept:
        _copy_into(kept, saved.fd, store.TREE, progress)
    _link_records(last, saved.fd)
    with Tree(saved, described=its) as tree:
        entries, size = view.tally(tree, Bases(saved))
    its = its._replace(name=None, entries=entries, size=size)
    dirfd.replace_file(saved.fd, manifest.FILE, its.encode(), sync=True)


def _put_back_undone(saved: WorkspaceDir, draft: WorkspaceDir, progress: Progress) -> None:
    """Into a copy of a checkpoint."""
    its = draft.manifest
    its = its._replace(spelling=manifest.MIXED) if its.whiteout else its
    os.mkdir(store.UNDOING, 0o700, dir_fd=draft.fd)
    with DirCache(store.UNDOING, draft.fd) as phase, Tree(draft, described=its) as tree:
        with Tree(saved) as kept:
            _copy_into(kept, phase.at(paths.ROOT), _KEPT, progress)
        _link_records(saved, phase.at(paths.ROOT))
        steps = journal.Journal.read(phase.at(paths.ROOT))
        steps.read_only = _read_only_copies(steps, phase)
        retire.reinstate(tree, phase, draft.fd, steps)
        entries, size = view.tally(tree, Bases(draft))
    dirfd.remove_tree(draft.fd, store.UNDOING)
    since = min(filter(None, (steps.since, its.since)), default=0)
    draft.save(its._replace(entries=entries, size=size, since=since), sync=True)


def _copy_into(source: Tree, directory: int, name: bytes, progress: Progress) -> None:
    os.mkdir(name, 0o700, dir_fd=directory)
    with DirCache(name, directory) as copy:
        copy_tree(source, paths.ROOT, copy, paths.ROOT, progress.tick)


def _link_records(source: WorkspaceDir, directory: int) -> None:
    for name in filter(source.has, (journal.FILE, journal.BASES_BEFORE, pins.BEFORE, pins.AFTER)):
        os.link(name, name, src_dir_fd=source.fd, dst_dir_fd=directory)


def _read_only_copies(steps: journal.Journal, phase: DirCache) -> list[tuple[bytes, int, int]]:
    """The journal knows these directories by their inodes."""
    numbers, found = {path: number for number, path in enumerate(steps.retired)}, []
    for path, _, mode in steps.read_only:
        if top := paths.enclosing(path, numbers):
            with suppress(PermissionError):
                if status := phase.stat(
                    b"%s/%d%s" % (journal.KEPT, numbers[top], path[len(top) :])
                ):
                    found.append((path, status.st_ino, mode))
    return found
