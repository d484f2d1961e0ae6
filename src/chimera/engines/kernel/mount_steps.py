"""The few operations that a view is built from, as steps."""

import os
import stat

from chimera import paths
from chimera.isolation.steps import TOLERATE_ANY, Step
from chimera.linux import abi

SAFE = abi.MS_NOSUID | abi.MS_NODEV


def below(directory: bytes, path: bytes) -> bytes:
    """Where the absolute `path` lies in a tree that is put together in `directory`."""
    return directory if path == paths.ROOT else directory + path


def in_view(path: bytes) -> bytes:
    """Init builds the view in `root`, below its working directory."""
    return below(b"root", path)


def mkdir(path: bytes, mode: int, tolerate: int = 0) -> list[Step]:
    steps = [Step("mkdirat", abi.AT_FDCWD, path, mode, tolerate=tolerate)]
    if mode & stat.S_ISGID:
        steps.append(Step("fchmodat", abi.AT_FDCWD, path, mode))
    return steps


def own_like(path: bytes, status: os.stat_result | None) -> list[Step]:
    """Only root can give things away, and only root's guests can tell."""
    if status is None or os.geteuid() != 0 or (status.st_uid, status.st_gid) == (0, os.getegid()):
        return []
    owner = (status.st_uid, status.st_gid)
    return [Step("fchownat", abi.AT_FDCWD, path, *owner, 0, tolerate=TOLERATE_ANY)]


def mknod(path: bytes, mode: int) -> Step:
    return Step("mknodat", abi.AT_FDCWD, path, mode, 0)


def link(source: bytes, path: bytes) -> Step:
    return Step("linkat", abi.AT_FDCWD, source, abi.AT_FDCWD, path, 0)


def symlink(target: bytes, path: bytes) -> Step:
    return Step("symlinkat", target, abi.AT_FDCWD, path)


def mount(kind: bytes, target: bytes, flags: int, options: bytes, subject: bytes) -> Step:
    return Step("mount", kind, target, kind, flags, options, subject=subject)


def restrict(target: bytes, flags: int, subject: bytes = b"") -> Step:
    """Add mount flags, to the mounts below as well. MOUNT_ATTR_* equal these MS_* flags."""
    attributes = abi.words(flags, 0, 0, 0)
    at = abi.AT_RECURSIVE | abi.AT_SYMLINK_NOFOLLOW
    return Step("mount_setattr", abi.AT_FDCWD, target, at, attributes, 32, subject=subject)


def graft(source: bytes, target: bytes, subject: bytes) -> Step:
    """A bind mount, with the mounts below."""
    return Step("mount", source, target, 0, abi.MS_BIND | abi.MS_REC, 0, subject=subject)


def bind(source: bytes, path: bytes, flags: int) -> list[Step]:
    """Show `source` at `path` in the view."""
    steps = [graft(source, in_view(path), path)]
    return [*steps, restrict(in_view(path), flags, path)] if flags else steps


def bind_read_only(source: bytes, path: bytes) -> list[Step]:
    return bind(source, path, SAFE | abi.MS_RDONLY)
