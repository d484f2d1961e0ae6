"""Gives a sandbox the pin that its policy and its workspace call for."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from chimera import paths
from chimera.errors import SetupError
from chimera.hiding import project as projects
from chimera.linux import folders, host
from chimera.workspace import pins, store, witness

if TYPE_CHECKING:
    from chimera.plan import Situation
    from chimera.session.live import Live
    from chimera.workspace.pinning import Scope
    from chimera.workspace.progress import Progress
    from chimera.workspace.store import Stored

_WAY_OUT = "give --live to follow the host instead"


def _scope(workspace: Stored, cwd: bytes) -> Scope:
    from chimera.workspace import pinning

    its = workspace.manifest
    if its.foreign and not paths.within(cwd, its.project) and not workspace.has(pins.FILE):
        raise SetupError("this workspace was imported from another project, so it cannot be pinned")
    return pinning.scope_of(workspace)


def prepare(
    workspace: Stored, at: Situation, progress: Progress, say: Callable[[str], None]
) -> pins.Pin | None:
    """Call once the manifest is this run's, and every earlier change has its base."""
    policy = at.policy
    promote(workspace)
    was_pinned = workspace.has(pins.FILE)
    if policy.live or not (was_pinned or policy.pin or policy.agent):
        folders.remove_tree(workspace.fd, pins.FILE)
        return None
    from chimera.workspace import pinning

    try:
        wanted = _scope(workspace, at.cwd)
    except SetupError as error:
        if policy.pin:
            raise SetupError(f"{error}; start in a project's folder, or {_WAY_OUT}") from None
        if was_pinned:
            say(f"{error}, so workspace {workspace.id} follows the host again")
            folders.remove_tree(workspace.fd, pins.FILE)
        return None
    pin = pins.of(workspace.fd)
    if pin and pinning.is_whole(pin):
        return pinning.adjust(workspace, pin, wanted, policy.hide_patterns)
    if was_pinned:
        say(f"the pin of workspace {workspace.id} is lost, so it has the project as it is now")
    try:
        return pinning.take(
            workspace, wanted, workspace.fd, pins.FILE, progress, cached=not at.is_kept
        )
    except SetupError as error:
        raise SetupError(f"{error}; {_WAY_OUT}") from None


def take_pending(workspace: Stored, cwd: bytes) -> bool:
    """False for a project that is never pinned. Raises SetupError if the attempt fails."""
    from chimera.workspace import pinning

    try:
        wanted = _scope(workspace, cwd)
    except SetupError:
        return False
    pinning.take(workspace, wanted, workspace.fd, pins.PENDING)
    return True


def promote(workspace: Stored) -> None:
    if workspace.has(pins.PENDING):
        os.rename(pins.PENDING, pins.FILE, src_dir_fd=workspace.fd, dst_dir_fd=workspace.fd)


def guest_changed(workspace: Stored, path: bytes) -> bool:
    """For a file of the host's git folder. A mere `git status` changes none."""
    from chimera.workspace import state, substitutes
    from chimera.workspace.bases import Bases
    from chimera.workspace.tree import Tree

    if not os.path.isfile(witness.git_folder(workspace.manifest.project) + b"/HEAD"):
        return False  # The repository is the guest's own.
    with (
        Tree(workspace, locked=False) as tree,
        folders.Folders(paths.ROOT) as top,
        closing(Bases(workspace)) as bases,
    ):
        own, hosts = substitutes.read(tree, path), substitutes.read(top, path)
        if own is None or path in substitutes.untouched(tree):
            return False
        known = (bases.of(path).digest, hosts and state.hash_content(path, hosts[0]))
        return state.hash_content(path, own[0]) not in known


def checkout_moved(project: bytes, since: int) -> bool:
    own = witness.git_folder(project)
    signs = [own + b"/HEAD"]
    try:
        if (head := host.read(signs[0])).startswith(b"ref: refs/"):
            signs.append(paths.join(projects.common_folder(project) or own, head[5:].strip()))
        return any(os.lstat(path).st_mtime_ns > since for path in filter(os.path.exists, signs))
    except (OSError, ValueError):
        return False


def can_restart(live: Live) -> bool:
    """Whether a restart would cost the guests nothing: no process, and no file in memory."""
    box = live.box
    if box.situation.policy.tmpfs:
        return False
    top, shared = live.workspace.fd, store.WORK + b"/dev/shm"
    if box.root is not None:
        top, shared = box.root, b"dev/shm"
    try:
        if os.listdir(folders.through_proc(top, shared)):
            return False
    except OSError:
        pass
    parents: dict[int, int] = {}
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        try:
            parents[pid] = int(host.stat_fields(pid)[1])
        except (OSError, IndexError):
            continue
    inits = [pid for pid, parent in parents.items() if parent == box.keeper_pid]
    return len(inits) == 1 and inits[0] not in parents.values()
