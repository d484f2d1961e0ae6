"""What an apply does to a workspace's pin.

What is applied leaves the tree, so a new pin must show it. If the guest's commits have joined the
host's on the branch that both are on, that is a pin of the host. Otherwise it is the old pin with
those entries, and the guest sees nothing change.
"""

import os
from collections.abc import Sequence

from chimera import paths
from chimera.errors import ChimeraError
from chimera.linux import dirfd
from chimera.workspace import host_snapshot, pins
from chimera.workspace.pins import AFTER, BEFORE, Pin, pinning
from chimera.workspace.store import TREE, WorkspaceDir
from chimera.workspace.tree import Tree, substitutes


def advance(workspace: WorkspaceDir, tree: Tree, phase: int, retired: Sequence[bytes]) -> None:
    """Call when the host has the changes, and the tree still has too. It can be done twice."""
    dirfd.remove_tree(workspace.fd, pins.PENDING)
    if pins.of(phase, AFTER) is None:
        pin = pins.of(workspace.fd)
        tops = [path for path in retired if pin and _touches(pin, path)]
        if pin is None or not tops:
            return
        pins.share(workspace.fd, phase, new=BEFORE)
        try:
            if _has_joined_host(pin, tree, tops):
                pinning.take(workspace, pinning.scope_of(workspace), phase, AFTER)
            else:
                pinning.absorb(workspace, pin, tree, tops, phase, AFTER)
        except (OSError, ChimeraError):
            pass  # The apply stands. With no pin the guest sees the host, which has it all.
    pins.share(phase, workspace.fd, old=AFTER)


def restore(phase: int, workspace: int) -> None:
    """Call before an undo gives the tree its entries back. A pin from a later sync stays."""
    now, before, after = pins.of(workspace), pins.of(phase, BEFORE), pins.of(phase, AFTER)
    if before is None or (now and now.origin) != (after and after.origin):
        return
    if now and now.origin != before.origin and not _release(now, workspace):
        return
    pins.share(phase, workspace, old=BEFORE)


def _release(pin: Pin, workspace: int) -> bool:
    """False if the guest's git has built on this pin, whose objects it then needs."""
    own = host_snapshot.git_directory(pin.roots[0])
    common, index = pin.roots[1] if pin.roots[1:] else own, own + b"/index"
    with dirfd.DirCache(TREE, workspace) as tree, pins.PinnedHost(pin) as lower:
        try:
            if any(map(tree.stat, (common + b"/objects", common + b"/refs", own + b"/HEAD"))):
                return False
            if guests := substitutes.read(tree, index):
                first = substitutes.read(lower, index) or (b"",)
                if substitutes.digest(guests[0]) != substitutes.digest(first[0]):
                    return False
                os.unlink(b"index", dir_fd=tree.at(own))  # `git status` has only refreshed it.
        except PermissionError:
            return False
    return True


def _touches(pin: Pin, path: bytes) -> bool:
    return pin.covers(path) or path in pin.live or any(paths.within(r, path) for r in pin.roots)


def _has_joined_host(pin: Pin, tree: Tree, tops: list[bytes]) -> bool:
    own = host_snapshot.git_directory(pin.roots[0])
    branches = (pin.roots[1] if pin.roots[1:] else own) + b"/refs/heads"
    leaves = (paths.within(top, branches) or paths.within(branches, top) for top in tops)
    if not (tree.stat(branches) and any(leaves)):
        return False
    head = own + b"/HEAD"
    with pins.PinnedHost(pin) as lower, dirfd.DirCache(paths.ROOT) as host:
        guests = substitutes.read(tree, head) or substitutes.read(lower, head)
        hosts = substitutes.read(host, head)
    return bool(guests and hosts and guests[0] == hosts[0] and os.path.isdir(branches))
