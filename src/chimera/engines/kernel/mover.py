"""Moves a directory into the upper layer, through the guest's own view of it."""

import errno
import os
import stat

from chimera import paths
from chimera.linux import calls, dirfd
from chimera.linux.abi import RENAME_NOREPLACE
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, rename_journal
from chimera.workspace.tree.copying import copy_directory_attributes

# How often a directory that has just been emptied may turn out to have a new entry.
_MAX_RETRIES = 1000


class DirectoryMover:
    """Moves entry by entry, under a journal, while guests go on working."""

    def __init__(self, workspace: WorkspaceDir, root: int) -> None:
        self._workspace, self._root = workspace, root
        self._journal: tuple[bytes, bytes, dict[bytes, int]] = (b"", b"", {})

    def move_up(self, directory: bytes) -> None:
        """Afterwards the guest sees the same files, unless this raises and it sees the old ones."""
        if self._is_up(directory):
            return
        if self._workspace.has(
            rename_journal.FILE
        ):  # an earlier move could be neither made nor unmade
            raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
        spare = paths.join(paths.parent(directory), rename_journal.spare_name())
        self._journal = (directory, spare, {})
        rename_journal.begin(self._workspace, *self._journal)
        with dirfd.DirCache(b".", self._root) as view, Tree(self._workspace, locked=False) as tree:
            try:
                self._move_contents(view, directory, spare, tree)
            except OSError as error:
                self._roll_back(view, directory, spare)
                rename_journal.end(self._workspace)
                if error.errno == errno.EOVERFLOW:  # someone else's file: let `mv` copy instead
                    raise OSError(errno.EXDEV, os.strerror(errno.EXDEV)) from None
                raise
        rename_journal.end(self._workspace)

    def _is_up(self, directory: bytes) -> bool:
        with Tree(self._workspace, locked=False) as tree:
            try:
                if not tree.stat(directory):
                    return False
                return bool(tree.replaced(directory)) or not os.path.isdir(directory)
            except PermissionError:
                return False

    def _roll_back(self, view: dirfd.DirCache, directory: bytes, spare: bytes) -> None:
        view.forget()
        if view.stat(spare):
            self._move_contents(view, spare, directory, None)
        for path, mode in sorted(self._journal[2].items(), reverse=True):
            if view.stat(path):
                view.chmod(path, mode)

    def _move_contents(
        self, view: dirfd.DirCache, top: bytes, into: bytes, tree: Tree | None
    ) -> None:
        """Move all that is below `top` to the same place below `into`, which then takes its name.

        With no `tree` it is the way back, on which `into` keeps its name and attributes. Guests go
        on working meanwhile.
        """
        back = tree is None
        pending: list[tuple[bytes, bytes, os.stat_result | None]] = [(top, into, None)]
        retries = _MAX_RETRIES
        while pending:
            source, target, status = pending.pop()
            if source != top and not view.stat(source):
                continue  # A guest has removed it.
            if status is None:
                status = self._open_up(view, source)
                if not view.stat(target):
                    above, name = view.locate(target)
                    os.mkdir(name, 0o700, dir_fd=above)
            inner = self._move_entries(view, source, target, back=back)
            if inner:  # This directory is looked at again, for what the guest has added meanwhile.
                pending.append((source, target, status))
                pending += [(paths.join(source, n), paths.join(target, n), None) for n in inner]
                continue
            if not back:
                copy_directory_attributes(view, source, target, status, tree)
            above, name = view.locate(source)
            try:
                if source == top and not back:
                    os.rename(paths.split(into)[1], name, src_dir_fd=above, dst_dir_fd=above)
                else:
                    os.rmdir(name, dir_fd=above)
            except OSError as error:
                if error.errno != errno.ENOTEMPTY or not (retries := retries - 1):
                    raise
                view.chmod(target, stat.S_IMODE(status.st_mode) | 0o700)
                pending.append((source, target, status))
            view.forget(source)

    def _open_up(self, view: dirfd.DirCache, directory: bytes) -> os.stat_result:
        """The chmod also copies the directory up, which recovery relies on."""
        status = os.fstat(view.at(directory))
        mode = stat.S_IMODE(status.st_mode)
        if mode & 0o700 != 0o700:
            self._journal[2][directory] = mode
            rename_journal.begin(self._workspace, *self._journal)
        view.chmod(directory, mode | 0o700)
        return status

    def _move_entries(
        self, view: dirfd.DirCache, source: bytes, target: bytes, *, back: bool
    ) -> list[bytes]:
        """Returns the names of the directories that cannot go as a whole."""
        inner = []
        above = os.dup(view.at(source))
        try:
            into = view.at(target)
            for name in dirfd.names_in(above):
                try:
                    if not _move_entry(above, into, name, back=back):
                        inner.append(name)
                except FileNotFoundError:
                    continue  # A guest has removed it.
        finally:
            os.close(above)
        return inner


def _move_entry(source: int, target: int, name: bytes, *, back: bool) -> bool:
    """False for a directory that has to go piece by piece."""
    mode = os.lstat(name, dir_fd=source).st_mode
    if stat.S_ISCHR(mode) or stat.S_ISBLK(mode):  # A workspace holds no device.
        raise OSError(errno.EXDEV, os.strerror(errno.EXDEV))
    try:
        calls.renameat2(source, name, target, name, RENAME_NOREPLACE)
    except FileExistsError:
        if stat.S_ISDIR(mode) and stat.S_ISDIR(os.lstat(name, dir_fd=target).st_mode):
            return False
        # A guest has used the name while its owner was away in the spare directory.
        spare = source if back else target
        calls.renameat2(
            spare, name, spare, aside := rename_journal.displaced(name), RENAME_NOREPLACE
        )
        return _move_entry(source, target, aside if back else name, back=back)
    except OSError as error:
        if not (stat.S_ISDIR(mode) and error.errno in (errno.EXDEV, errno.EACCES)):
            raise
        return False
    return True
