"""Hides paths in a view that is in use, with mounts that the keeper puts over them.

A mount changes nothing in the workspace, and covers a copy as well as the host's file. But a guest
that is inside a directory already stays below the mount, so what it can reach from there is covered
too.
"""

import errno
import os
import stat
from collections.abc import Callable
from contextlib import suppress

from chimera import paths, text
from chimera.engines.launcher.channel import Launcher
from chimera.errors import SetupError, UsageError
from chimera.isolation.steps import FD_A, FD_B, PASSED, TOLERATE_ANY, Step, send
from chimera.linux import abi, calls, dirfd, symlinks
from chimera.policy.visibility.places import Places

_FSCONFIG_SET_STRING, _FSCONFIG_CMD_CREATE = 1, 6
_MOVE_BY_DESCRIPTORS = 0x44
_UMOUNT_NOFOLLOW = 8
_SEALED = abi.MS_RDONLY | abi.MS_NOSUID | abi.MS_NODEV | abi.MS_NOEXEC
_MAX_COVERS, _MAX_ROUNDS = 2048, 8
_HANDLE = os.O_PATH | os.O_NOFOLLOW

_CLOSED_DIRECTORY = [
    Step("fsopen", b"tmpfs", 1, into=FD_B),
    Step("fsconfig", FD_B, _FSCONFIG_SET_STRING, b"mode", b"0", 0),
    Step("fsconfig", FD_B, _FSCONFIG_CMD_CREATE, 0, 0, 0),
    Step("fsmount", FD_B, 1, _SEALED, into=FD_A),
    Step("close", FD_B),
]
# Not even root can open a device on a mount that allows none.
_CLOSED_FILE = [
    Step("open_tree", abi.AT_FDCWD, b"/dev/null", abi.OPEN_TREE_CLONE, into=FD_A),
    Step("mount_setattr", FD_A, b"", abi.AT_EMPTY_PATH, abi.words(_SEALED, 0, 0, 0), 32),
]


class _Covers:
    """The mounts for one path. No guest can move a mount point, so directory and name stay true."""

    def __init__(self) -> None:
        self.directories: list[int] = []
        self.mounts: list[tuple[int, bytes]] = []
        self.seen: set[tuple[int, int]] = set()

    def hold(self, fd: int) -> int:
        self.directories.append(fd)
        return fd


class MountHider:
    """The kernel engine's `PathHider`, which goes by the guest's paths."""

    gap = None

    def __init__(
        self, root: int, launcher: Launcher, refresh: Callable[[], None], pinned: set[bytes]
    ) -> None:
        """`pinned` gets the directories that must not be renamed, which would copy the covers."""
        self._root, self._launcher, self._refresh, self._pinned = root, launcher, refresh, pinned
        self._covers: dict[bytes, _Covers] = {}

    def resolve(self, path: bytes) -> bytes:
        self._refresh()
        return symlinks.resolve(path, lambda inner: symlinks.target(inner, self._root))

    def hide(self, path: bytes) -> list[str]:
        covers = self._covers[path] = _Covers()
        try:
            directory, name = paths.split(path)
            resolve = calls.RESOLVE_IN_ROOT | calls.RESOLVE_NO_SYMLINKS
            above = covers.hold(calls.openat2(self._root, directory, os.O_PATH, resolve))
            is_directory = stat.S_ISDIR(os.lstat(name, dir_fd=above).st_mode)
            self._cover(covers, above, name)
        except BaseException:
            self.reveal(path)
            raise
        self._pinned.update(paths.ancestors(path))
        if is_directory and not self._cover_insiders(covers, path):
            return [
                f"a guest is inside {text.show(path)} already, and can still open some of what "
                "is there; end that process, or stop the sandbox and resume it with --hide"
            ]
        return []

    def _cover(self, covers: _Covers, directory: int, name: bytes) -> None:
        target = os.open(name, _HANDLE, dir_fd=directory)
        try:
            is_directory = stat.S_ISDIR(os.fstat(target).st_mode)
            steps = [
                *(_CLOSED_DIRECTORY if is_directory else _CLOSED_FILE),
                Step("move_mount", FD_A, b"", PASSED, b"", _MOVE_BY_DESCRIPTORS),
                *([send("cover", FD_A)] if name == b"." else []),
                Step("close", FD_A),
            ]
            sent = self._launcher.run(steps, [target])
        finally:
            os.close(target)
        covers.mounts.append((covers.hold(sent["cover"]) if name == b"." else directory, name))

    def _cover_insiders(self, covers: _Covers, path: bytes) -> bool:
        """False if there is too much to cover, or guests keep moving."""
        for _ in range(_MAX_ROUNDS):
            before = len(covers.seen)
            try:
                for link, inner in self._held_within(path):
                    self._cover_around(
                        covers, link, len(paths.parts(inner)) - len(paths.parts(path))
                    )
            except (OSError, SetupError):
                return False
            if len(covers.seen) == before:
                return True
        return False

    def _held_within(self, path: bytes) -> list[tuple[bytes, bytes]]:
        """The links in the guests' /proc that lead to `path` or below, and where they lead."""
        found = []
        top = dirfd.through_proc(self._root, b"proc")
        for pid in filter(bytes.isdigit, os.listdir(top)):
            own = top + b"/" + pid
            links = [b"%s/task/%s/cwd" % (own, task) for task in _listing(own + b"/task")]
            for link in links + [b"%s/fd/%s" % (own, fd) for fd in _listing(own + b"/fd")]:
                try:
                    inner = os.readlink(link)
                except OSError:
                    continue
                if paths.within(inner, path):
                    found.append((link, inner))
        return found

    def _cover_around(self, covers: _Covers, link: bytes, depth: int) -> None:
        """Covers the entries of a held directory, and the directories that `..` leads to."""
        try:
            held = os.open(link, os.O_PATH | os.O_DIRECTORY)
        except (FileNotFoundError, NotADirectoryError, ProcessLookupError):
            return
        identity = os.fstat(held)[1:3]
        if identity in covers.seen or not os.fstat(held).st_mode & 0o777:
            os.close(held)
            return
        covers.seen.add(identity)
        chain = [covers.hold(held)]
        while len(chain) < depth and os.fstat(chain[-1]).st_mode & 0o777:
            chain.append(covers.hold(os.open(b"..", os.O_PATH, dir_fd=chain[-1])))
        names = os.listdir(dirfd.through_proc(held, b"."))
        if len(covers.mounts) + len(names) > _MAX_COVERS:
            raise OSError(errno.ENOSPC, "too many mounts")
        for name in names:
            with suppress(FileNotFoundError):
                self._cover(covers, held, name)
        for above in chain[1:]:
            if os.fstat(above).st_mode & 0o777:  # Otherwise it is a cover already.
                self._cover(covers, above, b".")

    def reveal(self, path: bytes) -> None:
        covers = self._covers[path]
        while covers.mounts:
            directory, name = covers.mounts[-1]
            # The kernel has dropped the mount by itself if the host has removed what it sat on.
            flags = abi.MNT_DETACH | _UMOUNT_NOFOLLOW
            unmount = Step("umount2", name, flags, tolerate=TOLERATE_ANY)
            self._launcher.run([Step("fchdir", PASSED), unmount, Step("chdir", b"/")], [directory])
            covers.mounts.pop()
        for fd in self._covers.pop(path).directories:
            os.close(fd)
        self._pinned.clear()
        self._pinned.update(*map(paths.ancestors, self._covers))

    def close(self) -> None:
        while self._covers:
            for fd in self._covers.popitem()[1].directories:
                os.close(fd)


def _listing(directory: bytes) -> list[bytes]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


class AliasHider:
    """A `PathHider` that goes by the host's paths, over one that goes by the guest's."""

    gap = None

    def __init__(self, inner: MountHider, places: Places, pinned: set[bytes]) -> None:
        self._inner, self._places, self._pinned = inner, places, pinned
        self._meanings: dict[bytes, tuple[list[bytes], list[bytes]]] = {}
        """For each resolved path: the host's paths that it means, and the guest's names."""
        self._hidden: dict[bytes, tuple[list[bytes], list[bytes]]] = {}

    def resolve(self, path: bytes) -> bytes:
        """As with --hide, the path counts both as the host's and as the guest's."""
        reached = self._existing([*self._places.to_guest(path), path])
        sources = [source for name in reached if (source := self._places.to_host(name))]
        sources += [path] if self._places.names_of([path]) else []
        names = self._existing([*reached, *self._places.names_of(sources)])
        if not names:
            raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
        if paths.ROOT in names:
            raise UsageError(f"{text.show(path)} holds the guest's root; give a narrower path")
        real = (sources or names)[0]
        outermost = [name for name in names if not paths.enclosing(paths.parent(name), names)]
        self._meanings[real] = (sources, outermost)
        return real

    def _existing(self, names: list[bytes]) -> list[bytes]:
        found = []
        for name in names:
            try:
                found.append(self._inner.resolve(name))
            except OSError:
                continue
        return list(dict.fromkeys(found))

    def _covered(self) -> set[bytes]:
        return {name for _, names in self._hidden.values() for name in names}

    def hide(self, path: bytes) -> list[str]:
        sources, names = self._meanings.pop(path)
        covered, warnings = self._covered(), []
        done: list[bytes] = []
        self._hidden[path] = (sources, done)
        try:
            for name in names:
                warnings += [] if name in covered else self._inner.hide(name)
                done.append(name)
        except BaseException:
            self.reveal(path)
            raise
        self._pin()
        return warnings

    def reveal(self, path: bytes) -> None:
        for name in set(self._hidden.pop(path)[1]) - self._covered():
            self._inner.reveal(name)
        self._pin()

    def _pin(self) -> None:
        self._pinned.clear()
        for sources, _ in self._hidden.values():
            self._pinned.update(*map(paths.ancestors, sources))
