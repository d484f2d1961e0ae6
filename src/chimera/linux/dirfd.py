"""Reach files below a root by descriptor, following no symlink, at any depth."""

from __future__ import annotations

import errno
import os
import stat
import threading
from typing import Self

from chimera import paths
from chimera.linux import async_close

ANCHOR = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
LIST = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
READ = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL

# What a lookup gives when nothing is there, or when something that is no folder is in the way.
MISSING = (FileNotFoundError, NotADirectoryError)

_MOST_OPEN = 32
_NEAR, _MILESTONE = 6, 128
_WORTH_SHARING, _HELPERS = 16, 8


def _is_milestone(folder: bytes) -> bool:
    """One deep folder in many stays open longer, so that going back up need not start at `/`."""
    return len(folder) > 2 * _MILESTONE and hash(folder) % _MILESTONE == 0


class DirCache:
    """Paths are absolute, with the root folder as `/`.

    The folders that were used last stay open, so walking a tree costs one `open` a folder.
    A descriptor from `at` is borrowed, and good until the next call on this object.
    """

    def __init__(self, root: bytes, inside: int | None = None) -> None:
        self._root = os.open(root, ANCHOR, dir_fd=inside)
        self._open: dict[bytes, int] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.forget()
        os.close(self._root)

    def forget(self, below: bytes = paths.ROOT) -> None:
        """Call after a folder was renamed or removed."""
        for path in [path for path in self._open if paths.within(path, below)]:
            os.close(self._open.pop(path))

    def abandon(self) -> None:
        """`forget`, without waiting for the disk to take back the folders that were removed."""
        held, self._open = list(self._open.values()), {}
        async_close.close(held)

    def at(self, folder: bytes) -> int:
        fd = self._open.get(folder)
        if fd is not None:
            return fd
        missing = []
        while folder != paths.ROOT and folder not in self._open:
            missing.append(folder)
            folder = paths.parent(folder)
        fd = self._open.get(folder, self._root)
        if len(missing) > _NEAR:
            fd = self._descend(fd, missing[_NEAR:])
        for folder in reversed(missing[:_NEAR]):
            fd = self._hold(folder, self._enter(fd, folder))
        return fd

    def _descend(self, fd: int, way: list[bytes]) -> int:
        """A long way down must not push all else out, so only its milestones and end are held."""
        passing = None
        try:
            for folder in reversed(way):
                fd = self._enter(fd, folder)
                if passing is not None:
                    os.close(passing)
                passing = fd
                if folder is way[0] or _is_milestone(folder):
                    passing = None
                    self._hold(folder, fd)
        finally:
            if passing is not None:
                os.close(passing)
        return fd

    def _hold(self, folder: bytes, fd: int) -> int:
        if len(self._open) >= _MOST_OPEN:
            oldest = list(self._open)[: _MOST_OPEN * 5 // 8]
            spared = next((each for each in oldest if not _is_milestone(each)), oldest[0])
            os.close(self._open.pop(spared))
        self._open[folder] = fd
        return fd

    def _enter(self, above: int, folder: bytes) -> int:
        return os.open(paths.split(folder)[1], ANCHOR, dir_fd=above)

    def locate(self, path: bytes) -> tuple[int, bytes]:
        """The descriptor of the folder that holds `path`, and the name in it."""
        folder, _, name = path.rpartition(b"/")
        return self.at(folder or paths.ROOT), name or b"."

    def stat(self, path: bytes) -> os.stat_result | None:
        try:
            folder, name = self.locate(path)
            return os.stat(name, dir_fd=folder, follow_symlinks=False)
        except MISSING:
            return None

    def names(self, folder: bytes) -> list[bytes]:
        return names_in(self.at(folder))

    def open(self, path: bytes) -> int:
        """Open a regular file or a folder for reading."""
        folder, name = self.locate(path)
        return os.open(name, READ, dir_fd=folder)

    def readlink(self, path: bytes) -> bytes:
        folder, name = self.locate(path)
        return os.readlink(name, dir_fd=folder)

    def chmod(self, path: bytes, mode: int) -> None:
        folder, name = self.locate(path)
        chmod_at(folder, name, mode)


def through_proc(fd: int, name: bytes = b".") -> bytes:
    """A path for calls that take no folder descriptor."""
    return b"/proc/self/fd/%d/%s" % (fd, name)


def entries(folder: bytes) -> list[os.DirEntry[bytes]]:
    """Nothing for what cannot be listed."""
    try:
        with os.scandir(folder) as listing:
            return list(listing)
    except OSError:
        return []


def names_in(folder: int) -> list[bytes]:
    fd = os.open(b".", LIST, dir_fd=folder)
    try:
        return [os.fsencode(name) for name in os.listdir(fd)]
    finally:
        os.close(fd)


def chmod_at(folder: int, name: bytes, mode: int) -> None:
    """chmod that refuses a symlink."""
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
    try:
        if stat.S_ISLNK(os.fstat(fd).st_mode):
            raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), name)
        os.chmod(b"/proc/self/fd/%d" % fd, mode)
    finally:
        os.close(fd)


def write_all(fd: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        view = view[os.write(fd, view) :]


def replace_file(folder: int, name: bytes, data: bytes, *, sync: bool = False) -> None:
    """Write a small file so that readers see all of the old one or all of the new."""
    draft = name + b".new"
    fd = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600, dir_fd=folder)
    try:
        write_all(fd, data)
        if sync:
            os.fsync(fd)
    finally:
        os.close(fd)
    os.rename(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
    if sync:
        sync_folder(folder)


def sync_folder(folder: int) -> None:
    fd = os.open(b".", LIST, dir_fd=folder)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove_tree(folder: int, name: bytes, *, hurry: bool = False) -> None:
    """Remove an entry with all below it, whatever the modes. It need not exist.

    With `hurry` it is gone on return, but a few blocks may be freed only a moment later.
    """
    try:
        os.unlink(name, dir_fd=folder)
        return
    except FileNotFoundError:
        return
    except IsADirectoryError:
        pass
    with DirCache(b".", folder) as top:
        _remove(top, b"/" + name, is_helper=False)
        if hurry:
            top.abandon()


def _remove(top: DirCache, start: bytes, *, is_helper: bool) -> None:
    pending = [(start, False)]
    while pending:
        path, emptied = pending.pop()
        if not emptied:
            top.at(path)  # The wait for the disk then comes with the close, which holds no lock.
        above, last = top.locate(path)
        try:
            os.rmdir(last, dir_fd=above)
        except OSError:
            if emptied:
                raise
        else:
            if is_helper:
                top.forget(path)
            continue
        try:
            inner = _unlink_files(top.at(path))
        except PermissionError:
            top.chmod(path, 0o700)
            inner = _unlink_files(top.at(path))
        if len(inner) >= _WORTH_SHARING and not is_helper:
            _share_out(top.at(path), inner)
            inner = _unlink_files(top.at(path))
        pending += [(path, True), *[(paths.join(path, child), False) for child in inner]]


def _share_out(folder: int, names: list[bytes]) -> None:
    """Have threads remove what they can of these folders, since much of the time is waiting."""

    def work(own: DirCache, done: threading.Event) -> None:
        try:
            with own:
                while True:
                    _remove(own, b"/" + names.pop(), is_helper=True)
        except (IndexError, OSError):
            pass  # The caller meets the same obstacle.
        finally:
            done.set()

    started = []
    try:
        for _ in range(_HELPERS):
            own, done = DirCache(b".", folder), threading.Event()
            try:
                threading.Thread(target=work, args=(own, done), daemon=True).start()
            except RuntimeError:
                own.close()
                break
            started.append(done)
        _await_all(started)
    except OSError:
        _await_all(started)  # Fewer will do, or none.
    finally:  # After an interrupt, each helper ends with the folder that it has.
        names.clear()
        _await_all(started)


def _await_all(threads_done: list[threading.Event]) -> None:
    """Before Python 3.13, `Thread.join` returns early once a signal has interrupted it."""
    for done in threads_done:
        done.wait()


def _unlink_files(folder: int) -> list[bytes]:
    """Unlink what is no folder, and return the names of the rest."""
    rest = []
    for name in names_in(folder):
        try:
            os.unlink(name, dir_fd=folder)
        except IsADirectoryError:
            rest.append(name)
    return rest
