"""Landlock rules, as steps: what a guest may write, read, execute, signal and connect to."""

import errno
import os
from typing import NamedTuple

from chimera.isolation.steps import FD_A, FD_RULESET, TOLERATE_ANY, Step, open_as, send
from chimera.linux import abi

EXECUTE = 1
WRITE_FILE = 1 << 1
READ_FILE = 1 << 2
READ_DIR = 1 << 3
REMOVE = 1 << 4 | 1 << 5
MAKE_DEVICE = 1 << 6 | 1 << 11
MAKE_OTHER = 1 << 7 | 1 << 8 | 1 << 9 | 1 << 10 | 1 << 12
REFER = 1 << 13
TRUNCATE = 1 << 14
IOCTL_DEV = 1 << 15
RESOLVE_UNIX = 1 << 16
SCOPE_ABSTRACT_UNIX_SOCKET = 1
SCOPE_SIGNAL = 2

# The first ABI that has each feature. ABI 1 can guard writes only by refusing every rename
# between directories, which ordinary programs survive only if a runtime does those for them.
ABI_WRITES = 2
ABI_TRUNCATE = 3
ABI_IOCTLS = 5
ABI_SCOPES = 6
ABI_SOCKET_PATHS = 9

_PATH_BENEATH = 1
_RESOLVE_NO_SYMLINKS = 4
_RESTRICT = Step("landlock_restrict_self", FD_RULESET, 0)

ASK_ABI = Step("landlock_create_ruleset", 0, 0, 1, tolerate=TOLERATE_ANY)


class Writable(NamedTuple):
    """What a guest may write to."""

    paths: list[bytes]
    """Files, and directories with all below them."""
    sockets: tuple[bytes, ...]
    fds: list[int]
    """Init's descriptors of further files."""


def handled(version: int) -> int:
    rights = WRITE_FILE | REMOVE | MAKE_DEVICE | MAKE_OTHER
    rights |= REFER if version >= ABI_WRITES else 0
    rights |= TRUNCATE if version >= ABI_TRUNCATE else 0
    return rights | (RESOLVE_UNIX if version >= ABI_SOCKET_PATHS else 0)


def _allow(fd: int, rights: int, tolerate: int = 0) -> Step:
    rule = abi.words(rights) + abi.words(fd, size=4)
    return Step("landlock_add_rule", FD_RULESET, _PATH_BENEATH, rule, 0, tolerate=tolerate)


def _create(version: int, rights: int) -> Step:
    scopes = SCOPE_ABSTRACT_UNIX_SOCKET | SCOPE_SIGNAL if version >= ABI_SCOPES else 0
    ruleset = abi.words(rights, 0, scopes)
    return Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=FD_RULESET)


def _grant(rights: int, writable: Writable, *, by_trial: bool) -> list[Step]:
    """`by_trial`: each path gets both kinds of rule, since a file refuses a directory's rights."""
    on_files = rights & (READ_FILE | WRITE_FILE | TRUNCATE | IOCTL_DEV)
    on_directories = rights & ~(EXECUTE | IOCTL_DEV | MAKE_DEVICE | RESOLVE_UNIX)
    for_directory, for_file = [_allow(FD_A, on_directories)], [_allow(FD_A, on_files)]
    if by_trial:
        for_directory = for_file = [_allow(FD_A, on_directories, errno.EINVAL), *for_file]
    files = [path for path in writable.paths if not os.path.isdir(path)]
    rules = [(path, for_directory) for path in writable.paths if path not in files]
    rules += [(path, for_file) for path in files]
    if rights & RESOLVE_UNIX:
        rules += [(path, [_allow(FD_A, RESOLVE_UNIX)]) for path in writable.sockets]
    steps = [step for path, its in rules for step in (open_as(FD_A, path, os.O_PATH), *its)]
    # So that /dev/stdout can be opened again. Pipes need no rule, and Landlock refuses one.
    return steps + [_allow(fd, on_files, TOLERATE_ANY) for fd in writable.fds]


def restrict_writes(version: int, writable: Writable) -> list[Step]:
    """For guests with mounts of their own, where the host cannot tell a file from a directory."""
    if version < ABI_WRITES:
        return []
    rights = handled(version)
    return [_create(version, rights), *_grant(rights, writable, by_trial=True), _RESTRICT]


def restrict_all(
    version: int, writable: Writable, readable: list[bytes], program: bytes
) -> list[Step]:
    """Also allows reading only below `readable` and `writable`, and executing only `program`."""
    if not version:
        return []
    rights = handled(version) | EXECUTE | READ_FILE | READ_DIR
    if version >= ABI_IOCTLS:
        rights |= IOCTL_DEV
    steps = [
        _create(version, rights),
        open_as(FD_A, program, os.O_PATH),
        _allow(FD_A, EXECUTE | READ_FILE),
    ]
    # If one has gone meanwhile, the rule is for the one before again.
    reading = _allow(FD_A, READ_FILE | READ_DIR, TOLERATE_ANY)
    flags = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW
    for path in readable:
        steps += [open_as(FD_A, path, flags, tolerate=TOLERATE_ANY), reading]
    return [*steps, *_grant(rights, writable, by_trial=False), _RESTRICT]


def restrict_exec(allowed: tuple[bytes, ...], loaders: set[bytes]) -> list[Step]:
    """A layer that allows executing only these, and what lies below them."""
    # Any layer refuses renames between directories, unless it grants them.
    ruleset = abi.words(EXECUTE | REFER)
    steps = [Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=FD_RULESET)]
    # A path that the view lacks gets no rule. Nor does one that a guest has made a symlink.
    lookups = dict.fromkeys(sorted(loaders), 0) | dict.fromkeys(allowed, _RESOLVE_NO_SYMLINKS)
    for index, (path, resolve) in enumerate(lookups.items()):
        how = abi.words(os.O_PATH | os.O_CLOEXEC, 0, resolve)
        steps += [
            Step("close", FD_A, tolerate=errno.EBADF),
            Step("openat2", abi.AT_FDCWD, path, how, len(how), into=FD_A, tolerate=TOLERATE_ANY),
            _allow(FD_A, EXECUTE, errno.EBADF),
        ]
        # A rule is tied to an inode. Once overlayfs drops the lookup of a file that has two names
        # or was copied up, it makes another inode. The supervisor's descriptor keeps the lookup.
        if not os.path.isdir(path):
            steps.append(send(f"program {index}", FD_A, tolerate=errno.EBADF))
    return [*steps, open_as(FD_A, b"/", os.O_PATH), _allow(FD_A, REFER), _RESTRICT]


def keep_from_init(free: int) -> list[Step]:
    """A command's steps, which use `free` and the number below. Only as pid 1 is init safe."""
    # Any layer refuses renames between directories, unless it grants them.
    ruleset = abi.words(REFER, 0, SCOPE_SIGNAL)
    rule = abi.words(REFER) + abi.words(free - 1, size=4)
    return [
        Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=free),
        open_as(free - 1, b"/", os.O_PATH),
        Step("landlock_add_rule", free, _PATH_BENEATH, rule, 0),
        Step("landlock_restrict_self", free, 0),
    ]
