"""Gives a sandbox its pin: at the start if the policy calls for one, or once a guest uses git."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING

from chimera import paths
from chimera.errors import SetupError
from chimera.isolation.spec import SandboxSpec
from chimera.linux import dirfd, host
from chimera.linux.loop import Loop
from chimera.policy.visibility import project as projects
from chimera.workspace import host_snapshot, pins, store
from chimera.workspace.progress import Progress
from chimera.workspace.store import WorkspaceDir

if TYPE_CHECKING:
    from chimera.workspace.pins.pinning import PinScope


_INTERVAL = 0.5
_SIGNS = (b"/logs/HEAD", b"/HEAD", b"/index")
_HINT = "give --live to follow the host instead"


class AutoPin:
    """Pins a workspace once its guest has staged, committed or switched.

    No engine can swap the layer below a running process. So the pin is taken as soon as that is
    seen, and holds from the next start. Until then the user is told if the host's checkout moves.
    """

    def __init__(self, loop: Loop, workspace: WorkspaceDir, cwd: bytes, *, may_pin: bool) -> None:
        """Without `may_pin` no command will follow, so there is only the user to tell."""
        self._loop, self._workspace, self._cwd, self._may_pin = loop, workspace, cwd, may_pin
        self._git = host_snapshot.git_directory(workspace.manifest.project)
        self._judged: dict[bytes, tuple[int, int]] = {}
        self._since = time.time_ns()
        """Until then, a move of the host's checkout did no harm, or has been told of."""
        self._warnings: list[str] = []
        self._has_used_git = False
        self.is_pending = False
        loop.after(_INTERVAL, self._repeat)

    def _repeat(self) -> None:
        self.check()
        if not self._has_used_git:
            self._loop.after(_INTERVAL, self._repeat)

    def check(self) -> None:
        """Where the guest has left the repository alone, this is one system call."""
        if self._has_used_git:
            return
        now, top = time.time_ns(), self._workspace.fd
        if os.access(store.TREE + self._git, os.F_OK, dir_fd=top):
            self._has_used_git = any(self._is_new_sign(self._git + name) for name in _SIGNS)
        if not self._has_used_git:
            self._since = now
        elif self._may_pin:
            try:
                self.is_pending = _take_pending(self._workspace, self._cwd)
            except SetupError as error:
                self._warnings.append(f"{error}, so this workspace still follows the host")

    def _is_new_sign(self, path: bytes) -> bool:
        try:
            status = os.lstat(store.TREE + path, dir_fd=self._workspace.fd)
        except OSError:
            return False
        version = (status.st_ino, status.st_ctime_ns)
        if self._judged.get(path) == version:
            return False
        self._judged[path] = version
        return _guest_changed(self._workspace, path)

    def warnings(self) -> list[str]:
        """Call when a command has ended. Each is given once."""
        self.check()
        warnings, self._warnings = self._warnings, []
        if self._has_used_git:
            since, self._since = self._since, time.time_ns()
            if _checkout_moved(self._workspace.manifest.project, since):
                warnings.append(
                    "the host's checkout moved while the guest was using git, and the guest saw "
                    "that, so check its commits; --pin keeps the project still from the start"
                )
        return warnings

    def promote(self) -> None:
        """Call when the sandbox has stopped, and its changes have their bases."""
        if self.is_pending:
            promote(self._workspace)


def _scope(workspace: WorkspaceDir, cwd: bytes) -> PinScope:
    from chimera.workspace.pins import pinning

    its = workspace.manifest
    if its.foreign and not paths.within(cwd, its.project) and not workspace.has(pins.FILE):
        raise SetupError("this workspace was imported from another project, so it cannot be pinned")
    return pinning.scope_of(workspace)


def prepare(
    workspace: WorkspaceDir, spec: SandboxSpec, progress: Progress, say: Callable[[str], None]
) -> pins.Pin | None:
    """Call once the manifest is this run's, and every earlier change has its base."""
    policy = spec.policy
    promote(workspace)
    was_pinned = workspace.has(pins.FILE)
    if policy.live or not (was_pinned or policy.pin or policy.agent):
        dirfd.remove_tree(workspace.fd, pins.FILE)
        return None
    from chimera.workspace.pins import pinning

    try:
        wanted = _scope(workspace, spec.cwd)
    except SetupError as error:
        if policy.pin:
            raise SetupError(f"{error}; start in a project's directory, or {_HINT}") from None
        if was_pinned:
            say(f"{error}, so workspace {workspace.id} follows the host again")
            dirfd.remove_tree(workspace.fd, pins.FILE)
        return None
    pin = pins.of(workspace.fd)
    if pin and pinning.is_whole(pin):
        return pinning.adjust(workspace, pin, wanted, policy.hide_patterns)
    if was_pinned:
        say(f"the pin of workspace {workspace.id} is lost, so it has the project as it is now")
    try:
        return pinning.take(
            workspace, wanted, workspace.fd, pins.FILE, progress, cached=not spec.is_kept
        )
    except SetupError as error:
        raise SetupError(f"{error}; {_HINT}") from None


def _take_pending(workspace: WorkspaceDir, cwd: bytes) -> bool:
    """False for a project that is never pinned. Raises SetupError if the attempt fails."""
    from chimera.workspace.pins import pinning

    try:
        wanted = _scope(workspace, cwd)
    except SetupError:
        return False
    pinning.take(workspace, wanted, workspace.fd, pins.PENDING)
    return True


def promote(workspace: WorkspaceDir) -> None:
    if workspace.has(pins.PENDING):
        os.rename(pins.PENDING, pins.FILE, src_dir_fd=workspace.fd, dst_dir_fd=workspace.fd)


def _guest_changed(workspace: WorkspaceDir, path: bytes) -> bool:
    """For a file of the host's git directory. A mere `git status` changes none."""
    from chimera.workspace import state
    from chimera.workspace.bases import Bases
    from chimera.workspace.tree import Tree, substitutes

    if not os.path.isfile(host_snapshot.git_directory(workspace.manifest.project) + b"/HEAD"):
        return False  # The repository is the guest's own.
    with (
        Tree(workspace, locked=False) as tree,
        dirfd.DirCache(paths.ROOT) as top,
        closing(Bases(workspace)) as bases,
    ):
        own, hosts = substitutes.read(tree, path), substitutes.read(top, path)
        if own is None or path in substitutes.untouched(tree):
            return False
        known = (bases.of(path).digest, hosts and state.hash_content(path, hosts[0]))
        return state.hash_content(path, own[0]) not in known


def _checkout_moved(project: bytes, since: int) -> bool:
    own = host_snapshot.git_directory(project)
    signs = [own + b"/HEAD"]
    try:
        if (head := host.read(signs[0])).startswith(b"ref: refs/"):
            signs.append(paths.join(projects.common_directory(project) or own, head[5:].strip()))
        return any(os.lstat(path).st_mtime_ns > since for path in filter(os.path.exists, signs))
    except (OSError, ValueError):
        return False
