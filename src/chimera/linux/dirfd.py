"""Reach files below a root by descriptor, following no symlink, at any depth."""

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

# What a lookup gives when nothing is there, or when something that is no directory is in the way.
MISSING = (FileNotFoundError, NotADirectoryError)

_MAX_OPEN = 32
_NEAR, _LONG_LIVED_EVERY = 6, 128
_MIN_FOR_THREADS, _THREADS = 16, 8


def _is_long_lived(directory: bytes) -> bool:
    """One deep directory in many stays open longer, so that going back up need not start at `/`."""
    return len(directory) > 2 * _LONG_LIVED_EVERY and hash(directory) % _LONG_LIVED_EVERY == 0


class DirCache:
    """Opens paths below a root directory, which they name as `/`.

    The directories that were used last stay open, so walking a tree costs one `open` a directory.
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
        """Call after a directory was renamed or removed."""
        for path in [path for path in self._open if paths.within(path, below)]:
            os.close(self._open.pop(path))

    def abandon(self) -> None:
        """`forget`, without waiting for the disk to take back the directories that were removed."""
        held, self._open = list(self._open.values()), {}
        async_close.close(held)

    def at(self, directory: bytes) -> int:
        fd = self._open.get(directory)
        if fd is not None:
            return fd
        missing = []
        while directory != paths.ROOT and directory not in self._open:
            missing.append(directory)
            directory = paths.parent(directory)
        fd = self._open.get(directory, self._root)
        if len(missing) > _NEAR:
            fd = self._descend(fd, missing[_NEAR:])
        for directory in reversed(missing[:_NEAR]):
            fd = self._hold(directory, self._enter(fd, directory))
        return fd

    def _descend(self, fd: int, chain: list[bytes]) -> int:
        """A long descent must not push all else out, so only a few steps and its end are held."""
        passing = None
        try:
            for directory in reversed(chain):
                fd = self._enter(fd, directory)
                if passing is not None:
                    os.close(passing)
                passing = fd
                if directory is chain[0] or _is_long_lived(directory):
                    passing = None
                    self._hold(directory, fd)
        finally:
            if passing is not None:
                os.close(passing)
        return fd

    def _hold(self, directory: bytes, fd: int) -> int:
        if len(self._open) >= _MAX_OPEN:
            oldest = list(self._open)[: _MAX_OPEN * 5 // 8]
            spared = next((each for each in oldest if not _is_long_lived(each)), oldest[0])
            os.close(self._open.pop(spared))
        self._open[directory] = fd
        return fd

    def _enter(self, above: int, directory: bytes) -> int:
        return os.open(paths.split(directory)[1], ANCHOR, dir_fd=above)

    def locate(self, path: bytes) -> tuple[int, bytes]:
        """The descriptor of the directory that holds `path`, and the name in it."""
        directory, _, name = path.rpartition(b"/")
        return self.at(directory or paths.ROOT), name or b"."

    def stat(self, path: bytes) -> os.stat_result | None:
        try:
            directory, name = self.locate(path)
            return os.stat(name, dir_fd=directory, follow_symlinks=False)
        except MISSING:
            return None

    def names(self, directory: bytes) -> list[bytes]:
        return names_in(self.at(directory))

    def open(self, path: bytes) -> int:
        """Open a regular file or a directory for reading."""
        directory, name = self.locate(path)
        return os.open(name, READ, dir_fd=directory)

    def readlink(self, path: bytes) -> bytes:
        directory, name = self.locate(path)
        return os.readlink(name, dir_fd=directory)

    def chmod(self, path: bytes, mode: int) -> None:
        directory, name = self.locate(path)
        chmod_at(directory, name, mode)


def through_proc(fd: int, name: bytes = b".") -> bytes:
    """A path for calls that take no directory descriptor."""
    return b"/proc/self/fd/%d/%s" % (fd, name)


def entries(directory: bytes) -> list[os.DirEntry[bytes]]:
    """Nothing for what cannot be listed."""
    try:
        with os.scandir(directory) as listing:
            return list(listing)
    except OSError:
        return []


def names_in(directory: int) -> list[bytes]:
    fd = os.open(b".", LIST, dir_fd=directory)
    try:
        return [os.fsencode(name) for name in os.listdir(fd)]
    finally:
        os.close(fd)


def chmod_at(directory: int, name: bytes, mode: int) -> None:
    """chmod that refuses a symlink."""
    fd = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)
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


def replace_file(directory: int, name: bytes, data: bytes, *, sync: bool = False) -> None:
    """Write a small file so that readers see all of the old one or all of the new."""
    draft = name + b".new"
    fd = os.open(
        draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o600, dir_fd=directory
    )
    try:
        write_all(fd, data)
        if sync:
            os.fsync(fd)
    finally:
        os.close(fd)
    os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
    if sync:
        sync_directory(directory)


def sync_directory(directory: int) -> None:
    fd = os.open(b".", LIST, dir_fd=directory)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def remove_tree(directory: int, name: bytes, *, hurry: bool = False) -> None:
    """Remove an entry with all below it, whatever the modes. It need not exist.

    With `hurry` it is gone on return, but a few blocks may be freed only a moment later.
    """
    try:
        os.unlink(name, dir_fd=directory)
        return
    except FileNotFoundError:
        return
    except IsADirectoryError:
        pass
    with DirCache(b".", directory) as top:
        _remove(top, b"/" + name, is_worker=False)
        if hurry:
            top.abandon()


def _remove(top: DirCache, start: bytes, *, is_worker: bool) -> None:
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
            if is_worker:
                top.forget(path)
            continue
        try:
            inner = _unlink_files(top.at(path))
        except PermissionError:
            top.chmod(path, 0o700)
            inner = _unlink_files(top.at(path))
        if len(inner) >= _MIN_FOR_THREADS and not is_worker:
            _remove_in_threads(top.at(path), inner)
            inner = _unlink_files(top.at(path))
        pending += [(path, True), *[(paths.join(path, child), False) for child in inner]]


def _remove_in_threads(directory: int, names: list[bytes]) -> None:
    """Have threads remove what they can of these directories, since much of the time is waiting."""

    def work(own: DirCache, done: threading.Event) -> None:
        try:
            with own:
                while True:
                    _remove(own, b"/" + names.pop(), is_worker=True)
        except (IndexError, OSError):
            pass  # The caller meets the same obstacle.
        finally:
            done.set()

    started = []
    try:
        for _ in range(_THREADS):
            own, done = DirCache(b".", directory), threading.Event()
            try:
                threading.Thread(target=work, args=(own, done), daemon=True).start()
            except RuntimeError:
                own.close()
                break
            started.append(done)
        _await_all(started)
    except OSError:
        _await_all(started)  # Fewer will do, or none.
    finally:  # After an interrupt, each thread ends with the directory that it has.
        names.clear()
        _await_all(started)


def _await_all(threads_done: list[threading.Event]) -> None:
    """Before Python 3.13, `Thread.join` returns early once a signal has interrupted it."""
    for done in threads_done:
        done.wait()


def _unlink_files(directory: int) -> list[bytes]:
    """Unlink what is no directory, and return the names of the rest."""
    rest = []
    for name in names_in(directory):
        try:
            os.unlink(name, dir_fd=directory)
        except IsADirectoryError:
            rest.append(name)
    return rest
