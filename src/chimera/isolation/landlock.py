"""Landlock rules: a second wall around writes, and the first around signals and sockets."""

from __future__ import annotations

import errno
import os

from chimera.isolation import steps as plan
from chimera.isolation.steps import Step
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

ASK_ABI = Step("landlock_create_ruleset", 0, 0, 1, tolerate=plan.TOLERATE_ANY)


def handled(version: int) -> int:
    rights = WRITE_FILE | REMOVE | MAKE_DEVICE | MAKE_OTHER
    rights |= REFER if version >= ABI_WRITES else 0
    rights |= TRUNCATE if version >= ABI_TRUNCATE else 0
    return rights | (RESOLVE_UNIX if version >= ABI_SOCKET_PATHS else 0)


def _allow(fd: int, rights: int, tolerate: int = 0) -> Step:
    rule = abi.words(rights) + abi.words(fd, size=4)
    return Step("landlock_add_rule", plan.FD_RULESET, _PATH_BENEATH, rule, 0, tolerate=tolerate)


def restrict(
    version: int,
    directories: list[bytes],
    files: list[bytes],
    sockets: list[bytes],
    outputs: list[int],
    reach: plan.ReadAllowlist | None = None,
) -> list[Step]:
    """Allow writes below `directories`, to `files`, and to `outputs`, which are descriptors.

    With `reach`, reading is allowed only there and wherever writing is.
    """
    if version < (1 if reach else ABI_WRITES):
        return []
    rights = handled(version) | (EXECUTE | READ_FILE | READ_DIR if reach else 0)
    rights |= IOCTL_DEV if reach and version >= ABI_IOCTLS else 0
    scopes = SCOPE_ABSTRACT_UNIX_SOCKET | SCOPE_SIGNAL if version >= ABI_SCOPES else 0
    ruleset = abi.words(rights, 0, scopes)
    steps = [Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=plan.FD_RULESET)]
    if reach:
        steps += [
            plan.open_as(plan.FD_A, reach.runtime, os.O_PATH),
            _allow(plan.FD_A, EXECUTE | READ_FILE),
        ]
        # If one has gone meanwhile, the rule is for the one before again.
        reading = _allow(plan.FD_A, READ_FILE | READ_DIR, plan.TOLERATE_ANY)
        for path in reach.readable:
            opening = plan.open_as(plan.FD_A, path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
            opening.tolerate = plan.TOLERATE_ANY
            steps += [opening, reading]
    on_files = rights & (READ_FILE | WRITE_FILE | TRUNCATE | IOCTL_DEV)
    on_directories = rights & ~(EXECUTE | IOCTL_DEV | MAKE_DEVICE | RESOLVE_UNIX)
    for_directory, for_file = [_allow(plan.FD_A, on_directories)], [_allow(plan.FD_A, on_files)]
    if not reach:
        # In a rearranged view the host cannot tell which it is. A file refuses a directory's
        # rights.
        for_directory = for_file = [_allow(plan.FD_A, on_directories, errno.EINVAL), *for_file]
    for_socket = [_allow(plan.FD_A, RESOLVE_UNIX)] if rights & RESOLVE_UNIX else []
    for places, rules in ((directories, for_directory), (files, for_file), (sockets, for_socket)):
        for path in places if rules else ():
            steps += [plan.open_as(plan.FD_A, path, os.O_PATH), *rules]
    # So that /dev/stdout can be opened again. Pipes need no rule, and Landlock refuses one.
    steps += [_allow(fd, on_files, plan.TOLERATE_ANY) for fd in outputs]
    return [*steps, Step("landlock_restrict_self", plan.FD_RULESET, 0)]


def keep_from_init(version: int, free: int) -> list[Step]:
    """A command's steps, which use `free` and the number below. Only as pid 1 is init safe."""
    if version < ABI_SCOPES:
        return []
    # Any layer refuses renames between directories, unless it grants them.
    ruleset = abi.words(REFER, 0, SCOPE_SIGNAL)
    rule = abi.words(REFER) + abi.words(free - 1, size=4)
    return [
        Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=free),
        plan.open_as(free - 1, b"/", os.O_PATH),
        Step("landlock_add_rule", free, _PATH_BENEATH, rule, 0),
        Step("landlock_restrict_self", free, 0),
    ]
