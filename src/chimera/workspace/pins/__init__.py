"""A pin: a snapshot of the project that takes the host's place below a workspace's tree.

It lies in `pins/KEY` in the state directory, and never changes, so workspaces share it. Its `tree`
mirrors host paths. Whatever uses a pin has a hard link to its FILE, so the count of links says
whether it is still needed, through every rename, removal and crash.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from chimera import jsontext, paths, text
from chimera.linux import dirfd, host

DIRECTORY = b"pins"
FILE = b"pin.json"
PENDING = b"pin.next.json"
"""In a workspace: a pin that was taken under a running sandbox, and holds from its next start."""
BEFORE, AFTER = b"pin.before.json", b"pin.after.json"
"""In the directory of an apply."""
CACHED = b"cached.json"
"""In the directory of pins: keeps a large pin that no workspace uses any more."""


class Pin(NamedTuple):
    """Where a pin lies, and which paths it covers."""

    directory: bytes
    roots: tuple[bytes, ...]
    """The project, and its git directory if that lies elsewhere."""
    live: tuple[bytes, ...] = ()
    """The directories below those that still follow the host. The pin has them empty."""
    omitted: tuple[bytes, ...] = ()
    """What was hidden or could not be read."""
    origin: str = ""
    """The key of the snapshot of the host that it is, or that it was derived from."""
    boot: str = ""
    entries: int = 0
    size: int = 0
    """With `entries`, a tally. If it differs after a reboot, the pin never reached the disk."""

    @property
    def tree(self) -> bytes:
        return self.directory + b"/tree"

    def covers(self, path: bytes) -> bool:
        """Whether an engine looks in the pin for this path."""
        within = paths.within
        return any(within(path, root) for root in self.roots) and not any(
            within(path, directory) for directory in self.live
        )

    def holds(self, path: bytes) -> bool:
        """Whether the pin says what the host had there."""
        return self.covers(path) and not paths.enclosing(path, self.omitted)

    def real(self, path: bytes) -> bytes:
        """Where a guest's path is on disk, if the tree lacks it."""
        return self.tree + path if self.covers(path) else path

    def encode(self) -> bytes:
        fields = {**self._asdict(), "folder": paths.split(self.directory)[1]}
        del fields["directory"]
        return jsontext.dumps(fields).encode() + b"\n"


def of(workspace: int, name: bytes = FILE) -> Pin | None:
    """The pin that a directory in the state directory refers to, if that is there and whole."""
    try:
        fields = jsontext.loads(host.read(name, workspace))
        for listed in ("roots", "live", "omitted"):
            fields[listed] = tuple(map(text.encode, fields[listed]))
        fields["directory"] = fields["folder"]
        pin = Pin(**{field: fields[field] for field in Pin._fields})
        key = text.encode(fields["folder"])
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        return None
    if not key.isalnum() or not all(map(paths.is_normal, pin.roots + pin.live)):
        return None
    for above in paths.ancestors(os.readlink(b"/proc/self/fd/%d" % workspace)):
        if os.path.isdir(b"%s/%s/%s/tree" % (above, DIRECTORY, key)):
            return pin._replace(directory=b"%s/%s/%s" % (above, DIRECTORY, key))
    return None


def attach(pin: Pin, workspace: int, name: bytes = FILE) -> None:
    _link(pin.directory + b"/" + FILE, None, name, workspace)


def share(source: int, target: int, old: bytes = FILE, new: bytes = FILE) -> None:
    """Have `target` refer to the same pin as `source`, or likewise to none."""
    try:
        _link(old, source, new, target)
    except FileNotFoundError:
        dirfd.remove_tree(target, new)


def _link(old: bytes, source: int | None, new: bytes, target: int) -> None:
    draft = new + b".new"
    dirfd.remove_tree(target, draft)
    os.link(old, draft, src_dir_fd=source, dst_dir_fd=target)
    os.rename(draft, new, src_dir_fd=target, dst_dir_fd=target)
    dirfd.remove_tree(target, draft)  # A rename onto another link to the file does nothing.


class PinnedHost(dirfd.DirCache):
    """What a pinned guest has below its tree: the pin where that covers, and else the host."""

    def __init__(self, pin: Pin) -> None:
        self._pin, self._pinned = pin, dirfd.DirCache(pin.tree)
        super().__init__(paths.ROOT)

    def close(self) -> None:
        super().close()
        self._pinned.close()

    def at(self, directory: bytes) -> int:
        return self._pinned.at(directory) if self._pin.covers(directory) else super().at(directory)

    def locate(self, path: bytes) -> tuple[int, bytes]:
        if self._pin.covers(path):
            return self._pinned.locate(path)
        directory, _, name = path.rpartition(b"/")
        return super().at(directory or paths.ROOT), name or b"."


def lower(workspace: int) -> dirfd.DirCache:
    pin = of(workspace)
    return PinnedHost(pin) if pin else dirfd.DirCache(paths.ROOT)


@contextmanager
def locked(state: bytes, *, wait: bool = True) -> Iterator[int]:
    """The directory of pins. Raises BlockingIOError if it is in use, unless this is to `wait`."""
    path = state + b"/" + DIRECTORY
    os.makedirs(path, 0o700, exist_ok=True)
    fd = os.open(path, dirfd.LIST)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield fd
    finally:
        fcntl.flock(fd, fcntl.LOCK_UN)  # A fork of this process may have the descriptor too.
        os.close(fd)


def remove(directory: int, key: bytes) -> None:
    with suppress(*dirfd.MISSING):  # first, so that nobody takes the rest for a pin
        os.unlink(key + b"/" + FILE, dir_fd=directory)
    dirfd.remove_tree(directory, key)


def sweep(directory: int, *, cached_too: bool) -> None:
    """Remove the pins that nothing uses. The caller holds the lock."""
    if cached_too:
        dirfd.remove_tree(directory, CACHED)
    for key in filter(bytes.isalnum, dirfd.names_in(directory)):
        with suppress(*dirfd.MISSING):
            if os.stat(key + b"/" + FILE, dir_fd=directory).st_nlink > 1:
                continue
        remove(directory, key)


def sweep_unless_busy(state: bytes, *, cached_too: bool) -> None:
    """Whoever holds the lock sweeps too, so this need not wait."""
    if os.path.isdir(state + b"/" + DIRECTORY):
        with suppress(OSError), locked(state, wait=False) as directory:
            sweep(directory, cached_too=cached_too)
