"""Writes a new pin from a list of entries, and finds the pins that are there.

A small pin is a plain copy. A large one has hard links to the files that an earlier pin has too,
and to git's objects, which git never changes in place. No other file of the host's is linked.
So in a large pin, a guest can see a link count above 1.
"""

import errno
import fcntl
import hashlib
import marshal
import os
import stat
import struct
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from chimera import paths
from chimera.linux import abi, dirfd, host
from chimera.workspace import gitindex, host_snapshot, pins
from chimera.workspace.pins import Pin
from chimera.workspace.tree import OWN_XATTRS
from chimera.workspace.tree.copying import copy_content

_LOW = 0xFFFFFFFF
_HASHES = {20: "sha1", 32: "sha256"}
_CTIME, _INODE = struct.Struct(">II"), struct.Struct(">I")
_INODE_AT = 20


Identity = tuple[int, ...]
"""What tells one version of a host file from another: see `identity`."""
PinEntry = tuple[bytes, os.stat_result, bool]
"""Where to read it; its status; and whether it never changes, so that a link will do."""

MAX_SMALL_ENTRIES, MAX_SMALL_SIZE = 2000, 32 << 20
_BATCH, _MAX_THREADS = 500, 4
_MAX_READ = 16 << 10
_SET_ID = stat.S_ISUID | stat.S_ISGID
_SOURCES = b"sources"
_DRAFT = b"draft"


def identity(status: os.stat_result) -> Identity:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_mode


def sources(pin: Pin) -> dict[bytes, Identity]:
    """The host's files that the pin has copies of."""
    try:
        found = marshal.loads(host.read(pin.directory + b"/" + _SOURCES))
    except (OSError, ValueError, EOFError, TypeError):
        return {}
    return found if isinstance(found, dict) else {}


def is_small(entries: int, size: int) -> bool:
    return entries <= MAX_SMALL_ENTRIES and size <= MAX_SMALL_SIZE


def total_size(entries: Mapping[bytes, PinEntry]) -> int:
    return sum(s.st_size for _, s, _ in entries.values() if stat.S_ISREG(s.st_mode))


class PinStore:
    """The directory of pins, from `locked`. A pin must be attached before the lock is let go."""

    def __init__(self, path: bytes, fd: int) -> None:
        self._path, self._fd = path, fd

    def find(self, key: bytes) -> Pin | None:
        return pins.of(self._fd, key + b"/" + pins.FILE)

    def latest(self, roots: tuple[bytes, ...]) -> Pin | None:
        """Of this project, and written since the machine started, so that it is whole."""
        found = filter(None, map(self.find, filter(bytes.isalnum, dirfd.names_in(self._fd))))
        usable = [pin for pin in found if pin.roots == roots and pin.boot == host.boot_id()]
        return max(usable, key=lambda pin: os.stat(pin.directory).st_mtime_ns, default=None)

    def cache(self, pin: Pin) -> None:
        """Have one that is costly to make again outlive its workspace, until the next is made."""
        if not is_small(pin.entries, pin.size):
            pins.attach(pin, self._fd, pins.CACHED)

    def sweep(self, *, cached_too: bool) -> None:
        pins.sweep(self._fd, cached_too=cached_too)

    def write(
        self,
        key: bytes,
        described: Pin,
        entries: Mapping[bytes, PinEntry],
        identities: dict[bytes, Identity],
        tick: Callable[[], None],
    ) -> Pin:
        """`entries` has each directory before what it holds. One that has vanished is left out."""
        pins.remove(self._fd, _DRAFT)
        draft = self._path + b"/" + _DRAFT
        try:
            os.mkdir(draft, 0o700)
            # The directories above are open to all, for a guest of root's that changes its user.
            for directory in sorted(paths.above(described.roots)):
                os.mkdir(draft + b"/tree" + directory)
                os.chmod(draft + b"/tree" + directory, 0o755)
            writer = _PinWriter(
                draft + b"/tree", links=not is_small(len(entries), total_size(entries))
            )
            count, size = writer.write(entries, tick)
            _restamp(draft + b"/tree", described.roots[0], identities)
            pin = described._replace(
                directory=self._path + b"/" + key,
                origin=described.origin or key.decode(),
                boot=host.boot_id(),
                entries=count,
                size=size,
            )
            for name, content in ((_SOURCES, marshal.dumps(identities)), (pins.FILE, pin.encode())):
                dirfd.replace_file(self._fd, _DRAFT + b"/" + name, content)
            pins.remove(self._fd, key)
            os.rename(draft, pin.directory)
        except BaseException:
            pins.remove(self._fd, _DRAFT)
            raise
        return pin


def _restamp(tree: bytes, project: bytes, identities: dict[bytes, Identity]) -> None:
    """The index may be a link to another pin's, so it is replaced. Its size and times stay."""
    path = host_snapshot.git_directory(project) + b"/index"
    source = identities.pop(path, None)
    if source is None or not stat.S_ISREG(source[4]):
        return
    with suppress(FileNotFoundError, PermissionError):
        status, content = os.lstat(tree + path), host.read(tree + path)
        content = _restamped(content, project, tree, identities)
        os.unlink(tree + path)
        with open(os.open(tree + path, dirfd.CREATE, 0o600), "wb", 0) as file:
            dirfd.write_all(file.fileno(), content)
            _own_and_date(file.fileno(), status)
            os.chmod(file.fileno(), _mode(status))


@contextmanager
def locked(state: bytes) -> Iterator[PinStore]:
    with pins.locked(state) as fd:
        yield PinStore(state + b"/" + pins.DIRECTORY, fd)


class _PinWriter:
    """Copies or links entries into the tree of a new pin."""

    def __init__(self, tree: bytes, *, links: bool) -> None:
        self._tree, self._links = tree, links
        self._can_clone = True
        self._given_modes: set[int] = set()
        """Those that the umask leaves as they are."""
        self._first_names: dict[tuple[int, int], bytes] = {}

    def write(self, entries: Mapping[bytes, PinEntry], tick: Callable[[], None]) -> tuple[int, int]:
        """Returns the tally."""
        made, leaves, last = [], [], []
        for path, entry in entries.items():
            source, status, is_constant = entry
            if stat.S_ISDIR(status.st_mode):
                os.mkdir(self._tree + path, 0o700)
                made.append((source, self._tree + path, status))
            elif status.st_nlink > 1 and not is_constant:
                last.append((path, entry))  # One thread makes these, as they are linked.
            else:
                leaves.append((path, entry))
        batches = [leaves[at : at + _BATCH] for at in range(0, len(leaves), _BATCH)] + [last]
        sizes: list[int] = []
        workers = ThreadPoolExecutor(min(len(batches), len(os.sched_getaffinity(0)), _MAX_THREADS))
        try:
            for written in workers.map(self._leaves, batches):
                sizes += written
                for _ in written:
                    tick()
        finally:
            workers.shutdown(cancel_futures=True)
        for source, target, status in reversed(made):
            _copy_xattrs(source, target)
            _own_and_date(target, status)
            os.chmod(target, _mode(status) | (0o500 if _OWN[0] else 0))
        return len(made) + len(sizes), sum(sizes)

    def _leaves(self, batch: list[tuple[bytes, PinEntry]]) -> list[int]:
        """The size of each that was written."""
        with dirfd.DirCache(self._tree) as tree:
            return self._leaves_in(tree, batch)

    def _leaves_in(self, tree: dirfd.DirCache, batch: list[tuple[bytes, PinEntry]]) -> list[int]:
        sizes = []
        for path, (source, status, is_constant) in batch:
            target, kind = self._tree + path, stat.S_IFMT(status.st_mode)
            try:
                if kind == stat.S_IFREG:
                    is_linked = (is_constant or status.st_nlink > 1) and self._link(
                        source, target, status, is_constant=is_constant
                    )
                    sizes.append(
                        status.st_size
                        if is_linked
                        else self._copy(source, status.st_uid, *tree.locate(path))
                    )
                    continue
                if kind == stat.S_IFLNK:
                    os.symlink(os.readlink(source), target)
                else:
                    os.mknod(target, kind)
                    os.chmod(target, stat.S_IMODE(status.st_mode))
                _own_and_date(target, status)
                sizes.append(0)
            except OSError as error:
                # The host has removed it since it was listed, or put another kind in its place.
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.EINVAL):
                    raise
        return sizes

    def _link(
        self, source: bytes, target: bytes, status: os.stat_result, *, is_constant: bool
    ) -> bool:
        if is_constant:
            twin = source if self._links else target
        else:
            twin = self._first_names.setdefault((status.st_dev, status.st_ino), target)
        if twin != target:
            with suppress(OSError):  # It is on another file system, or another user's.
                os.link(twin, target, follow_symlinks=False)
                return True
        return False

    def _copy(self, source: bytes, owner: int, directory: int, name: bytes) -> int:
        """Returns its size."""
        original = os.open(source, dirfd.READ | (os.O_NOATIME if owner == _OWN[0] else 0))
        try:
            status = os.fstat(original)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
            mode = _mode(status) | (0o400 if _OWN[0] else 0)
            # Setting an xattr takes the right to write, and a write clears the setuid bit.
            first = mode & 0o777 | 0o200
            copy = os.open(name, dirfd.CREATE, first, dir_fd=directory)
            try:
                size = self._content(original, copy, status)
                if mode not in self._given_modes and stat.S_IMODE(os.fstat(copy).st_mode) == mode:
                    self._given_modes.add(mode)
                _copy_xattrs(original, copy)
                _own_and_date(copy, status)
                if mode not in self._given_modes:
                    os.chmod(copy, mode)
            finally:
                os.close(copy)
        finally:
            os.close(original)
        return size

    def _content(self, original: int, copy: int, status: os.stat_result) -> int:
        size = status.st_size
        if size <= _MAX_READ:
            content = os.read(original, size)
            if (written := os.write(copy, content)) < len(content):
                dirfd.write_all(copy, content[written:])
            return len(content)
        if self._can_clone:
            try:
                fcntl.ioctl(copy, abi.FICLONE, original)
                return os.fstat(copy).st_size
            except OSError:
                self._can_clone = False
        if status.st_blocks * 512 >= size:
            done = 0
            while done < size and (sent := os.sendfile(copy, original, None, size - done)):
                done += sent
            return done
        copy_content(original, copy, size)  # It has holes.
        return size


_OWN = (os.geteuid(), os.getegid())


def _mode(status: os.stat_result) -> int:
    """A copy of another user's file must not run as this one."""
    mode = stat.S_IMODE(status.st_mode)
    if (
        stat.S_ISREG(status.st_mode)
        and mode & _SET_ID
        and status[4:6] != _OWN
        and not host.can_give(*status[4:6])
    ):
        return mode & ~_SET_ID
    return mode


def _own_and_date(target: int | bytes, status: os.stat_result) -> None:
    follows = isinstance(target, int)
    if status[4:6] != _OWN and host.can_give(status.st_uid, status.st_gid):
        with suppress(PermissionError):
            os.chown(target, status.st_uid, status.st_gid, follow_symlinks=follows)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns), follow_symlinks=follows)


def _copy_xattrs(source: int | bytes, target: int | bytes) -> None:
    """overlayfs would obey its own marks in a lower layer, so those stay out."""
    try:
        for name in os.listxattr(source):
            if name.startswith(("user.", "system.posix_acl_")) and not name.startswith(OWN_XATTRS):
                os.setxattr(target, name, os.getxattr(source, name))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise


def _restamped(
    content: bytes, project: bytes, tree: bytes, sources: Mapping[bytes, tuple[int, ...]]
) -> bytes:
    """A git index with the inodes and ctimes of the pin's files, where it had the host's.

    Otherwise a guest's git would read every file again, and its plumbing would call them changed.
    """
    for size, name in _HASHES.items():
        try:
            version, spans, _ = gitindex.find_spans(content, size)
        except gitindex.MALFORMED:
            continue
        if version == 4:  # Its names are compressed. git will refresh it.
            break
        result, prefix = bytearray(content[:-size]), paths.join(project, b"")
        for start, first, end in spans:
            path = prefix + content[first : end - 1]
            source = sources.get(path)
            if source and content.startswith(_ctime(source[3]), start):
                if content.startswith(_INODE.pack(source[0] & _LOW), start + _INODE_AT):
                    try:
                        copy = os.lstat(tree + path)
                    except OSError:
                        continue
                    result[start : start + _CTIME.size] = _ctime(copy.st_ctime_ns)
                    _INODE.pack_into(result, start + _INODE_AT, copy.st_ino & _LOW)
        return bytes(result) + hashlib.new(name, result, usedforsecurity=False).digest()
    return content


def _ctime(nanoseconds: int) -> bytes:
    seconds, rest = divmod(nanoseconds, 10**9)
    return _CTIME.pack(seconds & _LOW, rest)
