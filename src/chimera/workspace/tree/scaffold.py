"""Directories that the engine puts in the tree before the guest starts, and takes out again."""

import os
import stat
from collections.abc import Callable

from chimera import paths
from chimera.linux import dirfd, host
from chimera.workspace.tree import OWN_XATTRS, Tree, permissions, user_xattrs


class Scaffold:
    """Remembers the directories that it made, to remove those that the guest left alone."""

    def __init__(self) -> None:
        self._made: dict[bytes, tuple[int, dict[str, bytes]]] = {}

    def put_up(
        self, tree: Tree, wanted: list[bytes], lower: Callable[[bytes], bytes] = bytes
    ) -> None:
        """Give the tree these directories and those above them, each like the host's."""
        needed = {directory for path in wanted for directory in (path, *paths.ancestors(path))}
        resumed = bool(tree.names(paths.ROOT))
        # A pin lacks the directories that the host has made since.
        models = {path: lower(path) for path in needed}
        models.update({p: p for p, at in models.items() if at != p and not os.path.isdir(at)})
        made = [
            (path, os.lstat(models[path]))
            for path in sorted(needed - {paths.ROOT})
            if not (resumed and (tree.stat(path) or tree.replaced(path)))
        ]
        for path, _ in made:
            os.mkdir(paths.split(path)[1], 0o700, dir_fd=tree.writable(paths.parent(path)))
        if paths.ROOT in wanted:
            os.chmod(dirfd.through_proc(tree.at(paths.ROOT)), 0o755)
        for path, status in reversed(made):
            fd = tree.open(path)
            try:
                self._made[path] = _imitate(fd, models[path], status)
            finally:
                os.close(fd)

    def take_down(self, tree: Tree) -> None:
        """Remove those that the guest left as they were."""
        for path in sorted(self._made, reverse=True):
            status = tree.stat(path)
            if not status or not stat.S_ISDIR(status.st_mode) or tree.names(path):
                continue
            now = (tree.mode(status), user_xattrs(dirfd.through_proc(tree.at(path))))
            is_as_made = now == self._made[path]
            if is_as_made and not tree.replaced(path) and not _given_away(path, status):
                os.rmdir(paths.split(path)[1], dir_fd=tree.writable(paths.parent(path)))
        tree.abandon()


def _given_away(path: bytes, status: os.stat_result) -> bool:
    if os.geteuid() != 0 or not os.path.exists(path):
        return False
    owner = os.lstat(path)[4:6]
    return owner != status[4:6] and host.can_give(*owner)


def _imitate(fd: int, path: bytes, status: os.stat_result) -> tuple[int, dict[str, bytes]]:
    copied = {}
    try:
        if status[4:6] != os.fstat(fd)[4:6] and host.can_give(status.st_uid, status.st_gid):
            os.chown(fd, status.st_uid, status.st_gid)
        for name in os.listxattr(path, follow_symlinks=False):
            is_users = name.startswith("user.") and not name.startswith(OWN_XATTRS)
            if is_users or name == "system.posix_acl_default":
                value = os.getxattr(path, name, follow_symlinks=False)
                os.setxattr(fd, name, value)
                copied.update({name: value} if is_users else {})
    except OSError:
        pass  # A directory that cannot be read still serves as a way to what lies below it.
    os.chmod(fd, permissions.effective_mode(path, status))
    os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
    return stat.S_IMODE(os.fstat(fd).st_mode), copied
