"""What is at a path: in the tree, on the host, or in a base record."""

import errno
import functools
import hashlib
import os
import stat
from typing import NamedTuple

from chimera import paths, text
from chimera.linux.dirfd import MISSING, DirCache
from chimera.linux.host import can_give
from chimera.workspace import gitindex
from chimera.workspace.tree import Tree, is_whiteout, user_xattrs
from chimera.workspace.tree.sparse import extents

FILE, DIRECTORY, LINK, FIFO, OTHER = "file", "folder", "link", "fifo", "other"
ABSENT, DELETED, UNKNOWN = "absent", "deleted", "unknown"

_KINDS = {stat.S_IFREG: FILE, stat.S_IFDIR: DIRECTORY, stat.S_IFLNK: LINK, stat.S_IFIFO: FIFO}

MAX_HASHED = 256 << 20
"""A larger file is known by its inode, size and time alone."""
CHUNK = 1 << 20


class State(NamedTuple):
    """The kind and attributes of one entry, and a digest of its content once that is read."""

    kind: str
    mode: int = 0
    size: int = 0
    mtime: int = 0
    ctime: int = 0
    inode: int = 0
    uid: int = 0
    gid: int = 0
    digest: str = ""
    """The SHA-256 of a file, or the target of a link. Empty if it was not read."""
    xattrs: str = ""
    """A hash of the user xattrs. Empty if there are none, or if `digest` is."""
    copy: int = -1
    """In a base: where a copy of the content starts in the workspace's file of copies."""
    rest: str = ""
    """In the base of a directory that was listed: what its unrecorded names were."""


NOTHING = State(ABSENT)
UNPROVEN = State(UNKNOWN)

shared = functools.cache(int)
"""Most files have the same few modes and owners, and one object serves for all."""


def of(status: os.stat_result | None) -> State:
    if status is None:
        return NOTHING
    mode = status.st_mode
    fields = (
        _KINDS.get(mode & 0o170000, OTHER),
        shared(mode & 0o7777),
        status.st_size,
        status.st_mtime_ns,
        status.st_ctime_ns,
        status.st_ino,
        shared(status.st_uid),
        shared(status.st_gid),
        "",
        "",
        -1,
        "",
    )
    return tuple.__new__(State, fields)  # Half the cost of State(...), and this runs for each file.


def in_tree(tree: Tree, status: os.stat_result) -> State:
    if is_whiteout(status):
        return State(DELETED)
    state, mode = of(status), tree.mode(status)
    return state if mode == state.mode else state._replace(mode=mode)


def hash_xattrs(xattrs: dict[str, bytes]) -> str:
    if not xattrs:
        return ""
    joined = b"".join(b"%s=%s;" % (os.fsencode(k), v.hex().encode()) for k, v in xattrs.items())
    return hashlib.sha256(joined).hexdigest()[:32]


def hash_content(path: bytes, content: bytes) -> str:
    """Git rewrites its index whenever it looks at the files, so only the entries count."""
    if gitindex.is_index(path):
        content = gitindex.without_stat_data(content)
    return hashlib.sha256(content).hexdigest()


def read_all(fd: int, size: int) -> bytes:
    content = os.pread(fd, size + 1, 0)
    while len(content) < size and (more := os.pread(fd, size - len(content), len(content))):
        content += more
    return content


def read_file(side: DirCache, path: bytes, size: int) -> bytes:
    fd = side.open(path)
    try:
        return read_all(fd, size)
    finally:
        os.close(fd)


def hash_open_file(path: bytes, fd: int, size: int) -> str:
    if size <= CHUNK or (size <= MAX_HASHED and gitindex.is_index(path)):
        return hash_content(path, read_all(fd, size))
    digest = hashlib.sha256()
    for offset in range(0, size + 1, CHUNK):
        digest.update(os.pread(fd, CHUNK, offset))
    return digest.hexdigest()


def examined(side: DirCache, path: bytes, state: State, known_as: bytes = b"") -> State:
    """`state` with its digest and xattrs filled in, as far as they can be read."""
    try:
        if state.kind == LINK:
            return state._replace(digest=text.decode(side.readlink(path)))
        if state.kind == DIRECTORY:
            return state._replace(xattrs=hash_xattrs(directory_xattrs(side, path)))
        if state.kind != FILE or state.size > MAX_HASHED:
            return state
        fd = side.open(path)
    except (PermissionError, FileNotFoundError):
        return state
    try:
        digest = hash_open_file(known_as or path, fd, state.size)
        return State(*state[:8], digest, hash_xattrs(user_xattrs(fd)))
    finally:
        os.close(fd)


def directory_xattrs(side: DirCache, path: bytes) -> dict[str, bytes]:
    return user_xattrs(b"/proc/self/fd/%d" % side.at(path))


def holds_xattrs(side: DirCache) -> bool:
    """If the tree's file system has none, a file that lacks them has not lost them."""
    try:
        os.getxattr(b"/proc/self/fd/%d" % side.at(paths.ROOT), "user.chimera")
    except OSError as error:
        return error.errno != errno.ENOTSUP
    return True


def same_content(one: State, other: State) -> bool:
    """Both must have been examined."""
    if one.kind != other.kind:
        return False
    return one.kind not in (FILE, LINK) or (one.digest != "" and one.digest == other.digest)


def same_attributes(one: State, other: State) -> bool:
    """Only root can change owners, and only for root does the tree keep them."""
    if one[6:8] != other[6:8] and can_give(*one[6:8]) and can_give(*other[6:8]):
        return False
    return one.mode == other.mode or one.kind == LINK


def same(one: State, other: State) -> bool:
    return same_content(one, other) and same_attributes(one, other) and one.xattrs == other.xattrs


def is_still(host: DirCache, path: bytes, now: State, then: State, known_as: bytes = b"") -> bool:
    """Whether the host's entry, which is no directory, is as it was. A mere touch changes nothing.

    Times count only where there is no digest, since a write through a mapping may move none.
    """
    if now.kind != then.kind or not same_attributes(now, then):
        return False
    untouched = (now.inode, now.size, now.mtime) == (then.inode, then.size, then.mtime)
    if now.kind == ABSENT or (untouched and now.ctime == then.ctime and not then.digest):
        return True
    if then.digest:
        now = examined(host, path, now, known_as)
    return untouched if now.kind == FILE and not now.digest else same(now, then)


def equal_files(one: DirCache, other: DirCache, path: bytes) -> bool:
    """Compare two files of one size that are too large to be hashed."""
    with open(one.open(path), "rb", 0) as left, open(other.open(path), "rb", 0) as right:
        if user_xattrs(left.fileno()) != user_xattrs(right.fileno()):
            return False
        fds = (left.fileno(), right.fileno())
        size = max(os.fstat(fd).st_size for fd in fds)
        for start, length in sorted({stretch for fd in fds for stretch in extents(fd, size)}):
            for offset in range(start, start + length, CHUNK):
                wanted = min(CHUNK, start + length - offset)
                if os.pread(fds[0], wanted, offset) != os.pread(fds[1], wanted, offset):
                    return False
        return os.fstat(fds[0]).st_size == os.fstat(fds[1]).st_size


def allows(side: DirCache, path: bytes, access: int) -> bool:
    """`os.access`, for a path of any length."""
    try:
        directory, name = side.locate(path)
    except (PermissionError, *MISSING):
        return False
    return os.access(name, access, dir_fd=directory, follow_symlinks=False)
