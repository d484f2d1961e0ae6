"""What the supervisor does for a guest where Landlock and seccomp cannot tell what is allowed.

Each act is on a descriptor of the supervisor's own, which it has checked first, so a guest has
nothing to swap in between.
"""

import errno
import fcntl
import os
import stat
import threading
import time
from collections.abc import Callable

from chimera import paths
from chimera.engines.inprocess import confinement, wire
from chimera.engines.inprocess.zones import zone_at
from chimera.isolation.spec import SandboxSpec
from chimera.linux import abi, dirfd, sockets
from chimera.workspace import pins, store
from chimera.workspace.tree import OWN_XATTRS

_UTIME_NOW, _UTIME_OMIT = (1 << 30) - 1, (1 << 30) - 2
_MAX_LISTINGS = 4
_TIOCGPTN = 0x80045430
_OPEN_FLAGS = os.O_NONBLOCK | os.O_DIRECTORY | os.O_APPEND
_XATTRS = (b"user.", b"system.posix_acl_", b"security.capability")


def refuse(number: int = errno.EPERM) -> OSError:
    return OSError(number, os.strerror(number))


def checked(path: bytes) -> bytes:
    if not paths.is_normal(path):
        raise refuse(errno.EINVAL)
    return path


class Delegate:
    """Opens, connects and changes attributes in a guest's place."""

    def __init__(
        self,
        workspace: store.WorkspaceDir,
        spec: SandboxSpec,
        zones: dict[bytes, int],
        outputs: list[int],
    ) -> None:
        """`outputs` has what the commands that are running were given for writing."""
        self._workspace, self._policy, self._zones = workspace, spec.policy, zones
        own = (workspace.path + b"/" + name for name in (store.TREE, store.WORK))
        self._writable = tuple(path.rstrip(b"/") + b"/" for path in (*own, *spec.policy.rw))
        self._writable += (b"pipe:[", b"socket:[")
        self._terminals: dict[bytes, int] = {}
        """The far end of each pty that a guest has made. It dies with the pty."""
        self._connects = confinement.brokers_connect(spec)
        self._host_sockets: set[tuple[int, ...]] = set()
        """Those below --rw, by inode, since a guest can give them other names."""
        if spec.policy.rw and self._connects:
            found = set(sockets.below(spec.policy.rw)).difference(spec.policy.socket)
            self._host_sockets = {os.lstat(path)[1:3] for path in found}
        self._outputs = outputs
        self._listings: dict[int, int] = {}
        """/proc/PID/fd of the threads that asked last, and at 0 our own, to save a walk."""

    def _listing(self, thread: int) -> int:
        fd = self._listings.get(thread)
        if fd is None:
            if len(self._listings) > _MAX_LISTINGS:
                self._drop_listings()
            path = b"/proc/%d/fd" % thread if thread else b"/proc/self/fd"
            fd = self._listings[thread] = os.open(path, os.O_PATH)
        return fd

    def _drop_listings(self) -> None:
        while self._listings:
            os.close(self._listings.popitem()[1])

    def fetch(self, thread: int, number: int) -> int:
        """What a thread has open as `number`. A failure may mean that its id has a new owner."""
        if not thread:  # It is in a pid namespace that we cannot see into.
            raise refuse(errno.ESRCH)
        try:
            return os.open(b"%d" % number, os.O_PATH, dir_fd=self._listing(thread))
        except OSError:
            self._drop_listings()
            raise

    def close(self) -> None:
        self._drop_listings()
        while self._terminals:
            os.close(self._terminals.popitem()[1])

    def change(self, request: wire.RuntimeRequest) -> None:
        if request.ask <= wire.ASK_UTIMENS:
            self.change_status(request.ask, request.fd, request.numbers)
            return
        link = b"/proc/self/fd/%d" % request.fd
        if not self._is_guests(os.readlink(link), request.fd):
            raise refuse()
        if not request.path.startswith(_XATTRS) or request.path.startswith(OWN_XATTRS.encode()):
            raise refuse(
                errno.EPERM
                if request.path.startswith((b"user.", b"trusted.", b"security."))
                else errno.EOPNOTSUPP
            )
        if request.ask == wire.ASK_SETXATTR:
            os.setxattr(link, request.path, request.other, request.numbers[0])
        elif request.ask == wire.ASK_REMOVEXATTR:
            os.removexattr(link, request.path)
        else:
            raise refuse(errno.ENOSYS)

    def change_status(self, ask: int, fd: int, numbers: tuple[int, ...]) -> None:
        """The mode, owner or times. Unpacking an archive asks this for every file."""
        own, link = self._listing(0), b"%d" % fd  # It leads to the inode itself, even a symlink's.
        if not self._is_guests(os.readlink(link, dir_fd=own), fd):
            raise refuse()
        if ask == wire.ASK_UTIMENS and numbers[1] == numbers[3] == _UTIME_NOW:
            os.utime(link, dir_fd=own)
        elif ask == wire.ASK_UTIMENS:
            status = os.fstat(fd)
            accessed = _time(numbers[0], numbers[1], status.st_atime_ns)
            modified = _time(numbers[2], numbers[3], status.st_mtime_ns)
            os.utime(link, ns=(accessed, modified), dir_fd=own)
        elif ask == wire.ASK_CHMOD:
            if stat.S_ISLNK(os.fstat(fd).st_mode):
                raise refuse(errno.EOPNOTSUPP)
            os.chmod(link, numbers[0] & 0o7777, dir_fd=own)
        elif ask == wire.ASK_CHOWN:
            os.chown(link, numbers[0], numbers[1], dir_fd=own)
        else:
            raise refuse(errno.ENOSYS)

    def _is_guests(self, path: bytes, fd: int) -> bool:
        if path.startswith(self._writable) or path in self._policy.rw:
            return True
        status = os.fstat(fd)
        if stat.S_ISREG(status.st_mode) and path.endswith(b" (deleted)") and not status.st_nlink:
            return True
        given = [each for each in map(os.fstat, self._outputs) if not stat.S_ISCHR(each.st_mode)]
        mine = (*given, *map(os.fstat, self._terminals.values()))
        return any(os.path.samestat(status, each) for each in mine)

    def open(self, path: bytes, flags: int) -> int:
        kept = flags & (os.O_ACCMODE | _OPEN_FLAGS) | os.O_NOCTTY
        if path in (b"/dev/ptmx", b"/dev/pts/ptmx"):
            return self._new_terminal(kept)
        if path == b"/dev/pts":
            return os.open(path, dirfd.LIST)
        if path in self._terminals:
            return os.open(b"/proc/self/fd/%d" % self._terminals[path], kept)
        for link in (b"/proc/self/fd/%d" % fd for fd in self._outputs):
            if os.readlink(link) == path:
                # Without O_NONBLOCK, a named pipe that has lost its reader would hold us up.
                again = os.open(link, kept | flags & os.O_TRUNC | os.O_NONBLOCK)
                os.set_blocking(again, not flags & os.O_NONBLOCK)
                return again
        reads = flags & os.O_ACCMODE == os.O_RDONLY and not flags & os.O_TRUNC
        if not reads or zone_at(checked(path), self._zones) not in (
            wire.ZONE_COW,
            wire.ZONE_READ_ONLY,
        ):
            raise refuse(errno.EACCES)
        with pins.lower(self._workspace.fd) as host:
            handle = _handle(host, path)
        try:
            if stat.S_IFMT(os.fstat(handle).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
                raise refuse(errno.EACCES)
            return os.open(b"/proc/self/fd/%d" % handle, kept)
        finally:
            os.close(handle)

    def _new_terminal(self, flags: int) -> int:
        for path in [path for path, fd in self._terminals.items() if not os.fstat(fd).st_nlink]:
            os.close(self._terminals.pop(path))
        master = os.open(b"/dev/ptmx", flags)
        try:
            number = int.from_bytes(fcntl.ioctl(master, _TIOCGPTN, bytes(4)), "little")
            path = b"/dev/pts/%d" % number
            self._terminals[path] = os.open(path, os.O_PATH)
        except OSError:
            os.close(master)
            raise
        return master

    def connect(self, request: wire.RuntimeRequest, done: Callable[[int], None]) -> None:
        """Raises at once, or calls `done` from a thread, since a guest could make it wait."""
        from chimera.linux import calls

        if not self._connects:
            raise refuse()
        handle = self._socket_file(checked(request.path)) if request.path else -1
        address = request.other
        if request.path:
            address = abi.words(abi.AF_UNIX, size=2) + b"/proc/self/fd/%d" % handle
        elif not _is_allowed(address, self._workspace.id):
            raise refuse(errno.ECONNREFUSED)

        def attempt(fd: int) -> None:
            result = 0
            try:
                blocking = os.get_blocking(fd)
                os.set_blocking(fd, False)
                try:
                    calls.connect(fd, address)
                finally:
                    os.set_blocking(fd, blocking)
            except OSError as error:
                result = -(error.errno or errno.EIO)
            os.close(fd)
            if handle >= 0:
                os.close(handle)
            done(result)

        try:
            threading.Thread(target=attempt, args=(os.dup(request.fd),), daemon=True).start()
        except (OSError, RuntimeError):
            if handle >= 0:
                os.close(handle)
            raise refuse(errno.EBADF) from None

    def _socket_file(self, path: bytes) -> int:
        zone = zone_at(path, self._zones)
        if zone in (wire.ZONE_DIRECT, wire.ZONE_SYSTEM):
            if path not in self._policy.socket and not paths.enclosing(path, self._policy.rw):
                raise refuse(errno.ECONNREFUSED)
            side = dirfd.DirCache(paths.ROOT)
        else:
            side = dirfd.DirCache(
                store.WORK if zone == wire.ZONE_PRIVATE else store.TREE, self._workspace.fd
            )
        with side:
            handle = _handle(side, path)
        if os.fstat(handle)[1:3] in self._host_sockets:
            os.close(handle)
            raise refuse(errno.ECONNREFUSED)
        return handle


def _handle(side: dirfd.DirCache, path: bytes) -> int:
    directory, name = side.locate(path)
    return os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=directory)


def _is_allowed(address: bytes, workspace_id: str) -> bool:
    """The kernel refuses an address of another family than the socket's."""
    family, rest = int.from_bytes(address[:2], "little"), address[2:]
    if family == abi.AF_UNIX:
        return rest.startswith(b"\0%s:" % workspace_id.encode())
    return family in (0, abi.AF_INET, abi.AF_INET6) or (family == abi.AF_NETLINK and not any(rest))


def _time(seconds: int, nanoseconds: int, present: int) -> int:
    if nanoseconds in (_UTIME_NOW, _UTIME_OMIT):
        return time.time_ns() if nanoseconds == _UTIME_NOW else present
    if not 0 <= nanoseconds < 10**9:
        raise refuse(errno.EINVAL)
    return seconds * 10**9 + nanoseconds
