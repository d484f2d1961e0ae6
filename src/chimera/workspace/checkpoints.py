"""Checkpoints: copies of a workspace's tree and base records, and going back to one.

A checkpoint that was taken after an apply lacks what was applied, since the guest saw that on the
host. So an undo first saves what it takes off the host, and a rollback to such a checkpoint does
to its copy what the undo did to the workspace.
"""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chimera import paths, text
from chimera.errors import UsageError, WorkspaceError
from chimera.linux import calls, dirfd, host
from chimera.linux.dirfd import DirCache
from chimera.workspace import bases, manifest, pins, rollback, store, undo_records, view
from chimera.workspace.apply import journal, retire
from chimera.workspace.bases import Bases
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import Progress
from chimera.workspace.rollback import DRAFT, CheckpointDir
from chimera.workspace.store import CHECKPOINTS, WorkspaceDir
from chimera.workspace.tree import Tree
from chimera.workspace.tree.copying import copy_tree

MAX_CHECKPOINTS = 32

_UNDONE = b"undone-"
"""Before the token of an apply that checkpoints have been through, and that was undone since."""
_KEPT = journal.KEPT[1:]
_MIN_ENTRY_SIZE = 4096

Say = Callable[[str], None]


class Checkpoint(NamedTuple):
    """A checkpoint as a listing shows it."""

    id: str
    created: float
    entries: int
    size: int


def ids(workspace: WorkspaceDir) -> list[str]:
    """Oldest first."""
    try:
        with DirCache(CHECKPOINTS, workspace.fd) as directory:
            names = directory.names(paths.ROOT)
    except FileNotFoundError:
        return []
    return [name.decode() for name in sorted(filter(bytes.isdigit, names), key=int)]


def listing(workspace: WorkspaceDir) -> list[Checkpoint]:
    found = []
    for checkpoint in ids(workspace):
        try:
            with _open(workspace, checkpoint) as saved:
                described, tokens = saved.manifest, saved.applies()
            entries, size = described.entries, described.size
            for lost in filter(None, (_undone(workspace, token) for token in tokens)):
                with _open(workspace, lost) as more:
                    entries, size = entries + more.manifest.entries, size + more.manifest.size
        except (FileNotFoundError, WorkspaceError):
            continue  # It is being dropped, or is damaged, which a rollback would explain.
        found.append(Checkpoint(checkpoint, described.created, entries, size))
    return found


def _open(workspace: WorkspaceDir, checkpoint: str) -> CheckpointDir:
    return CheckpointDir(workspace, CHECKPOINTS + b"/" + checkpoint.encode())


def _undone(workspace: WorkspaceDir, token: bytes) -> str | None:
    """The name of what `before_undo` has kept of this apply."""
    name = _UNDONE + token
    return name.decode() if token.isalnum() and workspace.has(CHECKPOINTS + b"/" + name) else None


def _tokens(workspace: WorkspaceDir) -> set[bytes]:
    found = set()
    for checkpoint in ids(workspace):
        with suppress(FileNotFoundError), _open(workspace, checkpoint) as saved:
            found.update(saved.applies())
    return found


def before_undo(workspace: WorkspaceDir, progress: Progress) -> None:
    """Keeps what the checkpoints since the last apply have on the host alone. Needs the lock."""
    token = undo_records.token(workspace)
    if not token.isalnum() or token not in _tokens(workspace) or _undone(workspace, token):
        return
    with _drafting(workspace, progress) as draft, CheckpointDir(workspace, store.UNDO) as last:
        _save_undone(last, workspace.manifest, draft, progress)
        calls.syncfs(workspace.fd)
    workspace.rename(DRAFT, CHECKPOINTS + b"/" + _UNDONE + token)


def take(workspace: WorkspaceDir, progress: Progress, say: Say) -> str:
    with view.locked(workspace, "take a checkpoint of", progress) as opened:
        workspace.refuse_unfinished()
        checkpoint = str(int(max(ids(workspace), key=int, default=0)) + 1)
        now = workspace.manifest._replace(created=time.time(), name=None, boot=host.boot_id())
        _make_draft(workspace, workspace, opened.tree, now, _applies(workspace), progress)
        workspace.rename(DRAFT, CHECKPOINTS + b"/" + checkpoint.encode())
        workspace.log("checkpoint", checkpoint=checkpoint)
        _drop_oldest(workspace, say)
    return checkpoint


def roll_back(workspace: WorkspaceDir, checkpoint: str, progress: Progress, say: Say) -> None:
    with view.locked(workspace, "roll back", progress):
        workspace.refuse_unfinished()
        check_exists(workspace, checkpoint)
        with _open(workspace, checkpoint) as saved, Tree(saved) as tree:
            then, tokens = saved.manifest, saved.applies()
            if then.boot != host.boot_id():
                lost = view.tally(tree, bases.Bases(saved)) != (then.entries, then.size)
                then = then._replace(suspect=then.suspect or lost)
            _make_draft(workspace, saved, tree, then, tokens, progress)
        # Nothing of the copy is synced, so after a reboot its tally has to be checked.
        workspace.save(workspace.manifest._replace(boot=host.boot_id()), sync=True)
    with view.explained(f"roll back workspace {workspace.id}"):
        rollback.commit(workspace)
    workspace.log("rollback", checkpoint=checkpoint)
    if workspace.has(store.UNDO + b"/" + undo_records.DETACHED):
        say(
            "the host keeps what was applied, so that still shows in the sandbox; "
            f"`chimera workspace undo {workspace.id}` takes the last apply back"
        )


@contextmanager
def replacing(opened: view.WorkspaceView) -> Iterator[WorkspaceDir]:
    """A copy of the workspace, which takes its place unless the block fails."""
    workspace = opened.workspace
    described = workspace.manifest._replace(name=None, boot=host.boot_id())
    _make_draft(workspace, workspace, opened.tree, described, _applies(workspace), opened.progress)
    try:
        with CheckpointDir(workspace, DRAFT) as draft:
            yield draft
        calls.syncfs(workspace.fd)  # The old tree is about to go.
    except BaseException:
        rollback.remove_draft(workspace)
        raise
    opened.tree.restore_modes()
    rollback.commit(workspace)


def check_exists(workspace: WorkspaceDir, checkpoint: str) -> None:
    if not isinstance(checkpoint, str):
        raise UsageError(f"a checkpoint is the string that checkpoint() gave, not {checkpoint!r}")
    with view.explained(f"list the checkpoints of workspace {workspace.id}"):
        known = ids(workspace)
    if checkpoint not in known:
        span = " to ".join(dict.fromkeys(known[:1] + known[-1:]))
        raise WorkspaceError(
            f"workspace {workspace.id} has no checkpoint {text.quote(checkpoint[:40])}; "
            + (f"it has {span}" if known else "none has been taken")
        )


def _make_draft(
    workspace: WorkspaceDir,
    source: WorkspaceDir,
    tree: Tree,
    described: Manifest,
    tokens: list[bytes],
    progress: Progress,
) -> None:
    with _drafting(workspace, progress) as draft:
        progress.begin("copying", described.entries)
        _copy_into(tree, draft.fd, store.TREE, progress)
        # The file of copies only grows, so the places that the records name stay good.
        bases.write(draft.fd, bases.FILE, bases.Bases(source).records)
        pins.share(source.fd, draft.fd)
        dirfd.replace_file(draft.fd, rollback.APPLIES, b" ".join(tokens), sync=True)
        dirfd.replace_file(draft.fd, manifest.FILE, described.encode(), sync=True)
        standing = {
            undo_records.token(workspace, record) for record in undo_records.newest_first(workspace)
        }
        for token in tokens:
            if token not in standing and (lost := _undone(workspace, token)):
                with _open(workspace, lost) as saved:
                    _put_back_undone(saved, draft, progress)


@contextmanager
def _drafting(workspace: WorkspaceDir, progress: Progress) -> Iterator[WorkspaceDir]:
    if not workspace.has(CHECKPOINTS):
        os.mkdir(CHECKPOINTS, 0o700, dir_fd=workspace.fd)
    rollback.remove_draft(workspace)
    os.mkdir(DRAFT, 0o700, dir_fd=workspace.fd)
    try:
        with CheckpointDir(workspace, DRAFT) as draft:
            yield draft
    except BaseException:
        rollback.remove_draft(workspace)
        raise
    finally:
        progress.end()


def _applies(workspace: WorkspaceDir) -> list[bytes]:
    """Their tokens, without those from which a rollback has taken the tree to another time."""
    return [
        undo_records.token(workspace, record)
        for record in undo_records.newest_first(workspace)
        if not workspace.has(record + b"/" + undo_records.DETACHED)
    ]


def _drop_oldest(workspace: WorkspaceDir, say: Say) -> None:
    sizes = {each.id: each.size + each.entries * _MIN_ENTRY_SIZE for each in listing(workspace)}
    limit, known = workspace.manifest.policy.disk, ids(workspace)
    while len(known) > MAX_CHECKPOINTS or (
        limit and len(known) > 1 and sum(sizes.values()) > limit
    ):
        why = (
            f"a workspace keeps {MAX_CHECKPOINTS}"
            if len(known) > MAX_CHECKPOINTS
            else "they must fit in --disk"
        )
        oldest = known.pop(0)
        sizes.pop(oldest, None)
        workspace.rename(CHECKPOINTS + b"/" + oldest.encode(), DRAFT)
        rollback.remove_draft(workspace)
        say(f"dropped checkpoint {oldest}, the oldest, since {why}")
    with DirCache(CHECKPOINTS, workspace.fd) as directory:
        names = {name for name in directory.names(paths.ROOT) if name.startswith(_UNDONE)}
    for name in names and names - {_UNDONE + token for token in _tokens(workspace)}:
        workspace.rename(CHECKPOINTS + b"/" + name, DRAFT)
        rollback.remove_draft(workspace)


def _save_undone(
    last: WorkspaceDir, described: manifest.Manifest, saved: WorkspaceDir, progress: Progress
) -> None:
    """From the directory of the last apply to an empty one."""
    progress.begin("copying for the checkpoints")
    with Tree(last, described=described, top=_KEPT) as kept:
        _copy_into(kept, saved.fd, store.TREE, progress)
    _link_records(last, saved.fd)
    with Tree(saved, described=described) as tree:
        entries, size = view.tally(tree, Bases(saved))
    described = described._replace(name=None, entries=entries, size=size)
    dirfd.replace_file(saved.fd, manifest.FILE, described.encode(), sync=True)


def _put_back_undone(saved: WorkspaceDir, draft: WorkspaceDir, progress: Progress) -> None:
    """Into a copy of a checkpoint."""
    described = draft.manifest
    if described.whiteout:
        described = described._replace(whiteout_format=manifest.MIXED)
    os.mkdir(store.UNDOING, 0o700, dir_fd=draft.fd)
    with DirCache(store.UNDOING, draft.fd) as phase, Tree(draft, described=described) as tree:
        with Tree(saved) as kept:
            _copy_into(kept, phase.at(paths.ROOT), _KEPT, progress)
        _link_records(saved, phase.at(paths.ROOT))
        steps = journal.Journal.read(phase.at(paths.ROOT))
        steps.read_only = _read_only_copies(steps, phase)
        retire.reinstate(tree, phase, draft.fd, steps)
        entries, size = view.tally(tree, Bases(draft))
    dirfd.remove_tree(draft.fd, store.UNDOING)
    since = min(filter(None, (steps.since, described.since)), default=0)
    draft.save(described._replace(entries=entries, size=size, since=since), sync=True)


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
                copy = b"%s/%d%s" % (journal.KEPT, numbers[top], path[len(top) :])
                if status := phase.stat(copy):
                    found.append((path, status.st_ino, mode))
    return found
