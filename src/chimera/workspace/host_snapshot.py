"""Proof of what the host looked like when a run began.

An engine that cannot see a copy-up records the base later, from the host. That is sound only
for an entry that has not changed since the run began, which its ctime shows. A ctime cannot
show that a name was absent, or that a directory above was not swapped for another, once anything
else in that directory has changed. For that, the project's directories are listed while the run
starts. Its small files are kept in memory too: if the host edits one during the run, that shows
what the edit was (see `bases.revisions`).
"""

from __future__ import annotations

import os
import stat
import sys
import time
from collections.abc import Iterator

from chimera import jsontext, paths, text
from chimera.linux import dirfd, host
from chimera.workspace.manifest import Manifest
from chimera.workspace.tree import user_xattrs

Original = tuple[os.stat_result, bytes | None, dict[str, bytes]]
"""A file's status, its content unless that was too large, and its user xattrs."""


MAX_FILES = 4096
MAX_FILE_SIZE = 256 << 10
MAX_TOTAL_SIZE = 8 << 20
"""Limits on the files whose content is kept."""
GENERATED = frozenset((b"node_modules", b".venv", b"__pycache__", b".cache"))
_SQLITE_PAGE = 512


FILE = b"witness.jsonl"

# Past this the survey stops. What it has not reached is proven by ctimes alone.
_MAX_LISTED = 4 << 20
_DIRECTORY_COST = 300


def pass_tick(directory: int, began: int) -> None:
    """Wait until any change to a file gets a ctime later than `began`.

    File times come from a clock that lags by up to a tick. Since Linux 6.13 a change right
    after a stat pulls that clock forward, so this does not sleep there.
    """
    for attempt in range(100):
        if os.fstat(directory).st_ctime_ns > began:
            return
        if attempt > 1:
            time.sleep(0.0005)
        os.utime(directory)


def git_directory(project: bytes) -> bytes:
    """Where the project's index lies. In a linked work tree or a submodule, `.git` is a pointer."""
    usual = paths.join(project, b".git")
    if not os.path.isfile(usual):
        return usual
    try:
        pointer = host.read(usual).partition(b"gitdir: ")[2].rstrip(b"\r\n")
        return os.path.realpath(os.path.join(project, pointer)) if pointer else usual
    except (OSError, ValueError):
        return usual


class HostSnapshot:
    """The directories, names and small files that the host had when a run began."""

    def __init__(self, began: int) -> None:
        self.began = began
        self.git_index: tuple[bytes, int] | None = None
        """The project's git index, held open. Editors rewrite it all the time."""
        self.originals: dict[bytes, Original] = {}
        self._seen: dict[bytes, tuple[int, int, int]] = {}
        self._names: dict[bytes, bytes] = {}
        self._fine: set[int] = set()
        """The devices on which a ctime has shown a fraction of a second."""
        self._is_saved = False

    def close(self) -> None:
        if self.git_index:
            os.close(self.git_index[1])
            self.git_index = None

    def is_old(self, status: os.stat_result) -> bool:
        # A whole second suggests a file system that rounds times down, by up to two seconds.
        # But a clock that ticks in step with the second gives one to a file now and then.
        slack = 0 if self._keeps_fractions(status) else 2 * 10**9
        return status.st_ctime_ns + slack <= self.began

    def _keeps_fractions(self, status: os.stat_result) -> bool:
        if status.st_ctime_ns % 10**9:
            self._fine.add(status.st_dev)
        return status.st_dev in self._fine

    def anchor(self, places: list[bytes]) -> None:
        """Note which directories these are, and those above them. Call before the guest starts."""
        for place in places:
            for directory in (place, *paths.ancestors(place)):
                if directory in self._seen:
                    break
                try:
                    status = os.lstat(directory)
                except OSError:
                    continue
                self._keeps_fractions(status)
                self._seen[directory] = (status.st_dev, status.st_ino, status.st_mode)

    def survey(self, project: bytes, others: list[bytes]) -> Iterator[None]:
        """List the project and the top of the other anchors. Yields often, so others can run."""
        with dirfd.DirCache(paths.ROOT) as top:
            try:
                index = paths.join(git_directory(project), b"index")
                self.git_index = (index, top.open(index))
            except OSError:
                pass
            queue = [(project, True), *((other, False) for other in others if other != project)]
            budget = _MAX_LISTED
            for directory, descend in queue:
                inner: list[bytes] = []
                try:
                    yield from self._list(top, directory, inner)
                except OSError:
                    continue
                inner = inner if descend else []
                budget -= len(self._names.get(directory, b"")) + _DIRECTORY_COST * len(inner)
                if budget < 0:
                    return
                queue += [(paths.join(directory, name), True) for name in inner]
                yield

    def _list(self, top: dirfd.DirCache, directory: bytes, inner: list[bytes]) -> Iterator[None]:
        fd = top.open(directory)
        try:
            status = os.fstat(fd)
            if directory in self._seen:
                if not self._is_seen(directory, status):
                    return
            else:
                above = os.fstat(top.at(paths.parent(directory)))
                settled = self.is_old(status) or self.is_old(above)
                if not (settled and self._is_seen(paths.parent(directory), above)):
                    return
                mode = status.st_mode if self.is_old(status) else 0
                self._seen[directory] = (status.st_dev, status.st_ino, mode)
            names = bytearray(b"/")
            with os.scandir(fd) as entries:
                for count, entry in enumerate(entries, 1):
                    name = os.fsencode(entry.name)
                    names += name + b"/"
                    if entry.is_dir(follow_symlinks=False):
                        inner.append(name)
                    if len(names) > _MAX_LISTED:
                        return
                    if count % 256 == 0:
                        yield
            if self.is_old(os.fstat(fd)):
                self._names[directory] = bytes(names)
        finally:
            os.close(fd)

    def _is_seen(self, directory: bytes, status: os.stat_result) -> bool:
        return self._seen.get(directory, (0, 0))[:2] == (status.st_dev, status.st_ino)

    def mode(self, directory: bytes) -> int | None:
        seen = self._seen.get(directory)
        return stat.S_IMODE(seen[2]) if seen and seen[2] else None

    def names(self, directory: bytes) -> list[bytes] | None:
        names = self._names.get(directory)
        return None if names is None else names.split(b"/")[1:-1]

    def is_same_directory(self, top: dirfd.DirCache, directory: bytes) -> bool:
        """Whether the directory that is at this path now was there when the run began."""
        status = top.stat(directory)
        while status and stat.S_ISDIR(status.st_mode):
            if directory in self._seen:
                return self._is_seen(directory, status)
            if directory == paths.ROOT:
                return True
            directory = paths.parent(directory)
            above = top.stat(directory)
            # A rename stamps the directory that moved as well as the one that it moved into.
            if not (above and (self.is_old(status) or self.is_old(above))):
                return False
            status = above
        return False

    def was_absent(self, top: dirfd.DirCache, path: bytes, *, absent_now: bool) -> bool:
        while path != paths.ROOT:
            path, name = paths.split(path)
            if path in self._names:
                return b"/" + name + b"/" not in self._names[path]
            status = top.stat(path)
            if status and stat.S_ISDIR(status.st_mode) and self.is_same_directory(top, path):
                return absent_now and self.is_old(status)
            absent_now = status is None
        return False

    def save(self, workspace: int) -> Iterator[None]:
        """Store what is known, for the next open after a crash.

        A later save appends, so that a kill in the middle of it loses nothing of an earlier one.
        """
        flags = os.O_WRONLY | os.O_CREAT | (os.O_APPEND if self._is_saved else os.O_TRUNC)
        with open(os.open(FILE, flags, 0o600, dir_fd=workspace), "wb") as file:
            if not self._is_saved:
                file.write(b"%d\n" % self.began)
            for directory, seen in list(self._seen.items()):
                line = jsontext.dumps([directory, *seen, self._names.get(directory)])
                file.write(line.encode() + b"\n")
                yield
        self._is_saved = True

    @staticmethod
    def load(workspace: int, began: int, *, same_boot: bool) -> HostSnapshot:
        """Whatever can still be trusted of a saved survey. Device numbers change at a reboot."""
        snapshot = HostSnapshot(began)
        snapshot._keeps_fractions(os.fstat(workspace))
        try:
            first, *lines = host.read(FILE, workspace).split(b"\n")[:-1]
            for line in lines if int(first) == began else ():
                encoded, device, inode, mode, names = jsontext.loads(line)
                if same_boot:
                    snapshot._seen[text.encode(encoded)] = (device, inode, mode)
                if names is not None:
                    snapshot._names[text.encode(encoded)] = text.encode(names)
        except (OSError, ValueError):
            pass
        return snapshot


def read_originals(snapshot: HostSnapshot, manifest: Manifest) -> Iterator[None]:
    """Fill `snapshot.originals` from the directories that it has listed. Yields after each file."""
    budget, queue = MAX_TOTAL_SIZE, [manifest.project]
    hidden, visibility = frozenset(manifest.hidden), manifest.visibility
    with dirfd.DirCache(paths.ROOT) as host:
        for directory in queue:
            in_use = _open_in_this_process()
            for name in snapshot.names(directory) or ():
                path = paths.join(directory, name)
                if name == b".git" or name in GENERATED:
                    continue
                if path in hidden or not visibility.shows(path):
                    continue
                try:
                    status = host.stat(path)
                    if status and stat.S_ISDIR(status.st_mode):
                        queue.append(path)
                    elif status and stat.S_ISREG(status.st_mode) and snapshot.is_old(status):
                        fits = status.st_size <= min(budget, MAX_FILE_SIZE)
                        is_read = fits and not _may_be_locked(status, in_use)
                        found = (
                            _read_original(host, path, status) if is_read else (status, None, {})
                        )
                        snapshot.originals[path] = found
                        budget -= len(found[1] or b"")
                except OSError:
                    continue
                if len(snapshot.originals) >= MAX_FILES:
                    return
                yield


def _read_original(host: dirfd.DirCache, path: bytes, status: os.stat_result) -> Original:
    directory, name = host.locate(path)
    keeps_atime = os.O_NOATIME if status.st_uid == os.geteuid() else 0
    fd = os.open(name, dirfd.READ | keeps_atime, dir_fd=directory)
    try:
        content, xattrs = os.pread(fd, status.st_size + 1, 0), user_xattrs(fd)
        after = os.fstat(fd)
    finally:
        os.close(fd)
    is_same = os.path.samestat(after, status) and after.st_ctime_ns == status.st_ctime_ns
    return status, content if is_same and len(content) == status.st_size else None, xattrs


def _may_be_locked(status: os.stat_result, in_use: set[tuple[int, ...]]) -> bool:
    """Closing a file drops this process's locks on it, and this may be the user's own program."""
    may_be_database = "_sqlite3" in sys.modules and status.st_size % _SQLITE_PAGE == 0
    return may_be_database or status[1:3] in in_use


def _open_in_this_process() -> set[tuple[int, ...]]:
    found: set[tuple[int, ...]] = set()
    for number in os.listdir("/proc/self/fd"):
        try:
            found.add(os.fstat(int(number))[1:3])
        except OSError:
            continue
    return found
