"""Landlock rules: a second wall around writes, and the first around signals and sockets."""

from __future__ import annotations

import os

from chimera import plan
from chimera.linux import abi
from chimera.plan import Step

WRITE_FILE = 1 << 1
REMOVE = 1 << 4 | 1 << 5
MAKE_DEVICE = 1 << 6 | 1 << 11
MAKE_OTHER = 1 << 7 | 1 << 8 | 1 << 9 | 1 << 10 | 1 << 12
REFER = 1 << 13
TRUNCATE = 1 << 14
RESOLVE_UNIX = 1 << 16
SCOPE_ABSTRACT_UNIX_SOCKET = 1
SCOPE_SIGNAL = 2

# The first ABI that has each feature. ABI 1 can guard writes only by refusing every rename
# between folders, which ordinary programs don't survive.
ABI_WRITES = 2
ABI_TRUNCATE = 3
ABI_SCOPES = 6
ABI_SOCKET_PATHS = 9

_PATH_BENEATH = 1

ASK_ABI = Step("landlock_create_ruleset", 0, 0, 1, tolerate=plan.TOLERATE_ANY)


def handled(version: int) -> int:
    rights = WRITE_FILE | REMOVE | MAKE_DEVICE | MAKE_OTHER | REFER
    rights |= TRUNCATE if version >= ABI_TRUNCATE else 0
    return rights | (RESOLVE_UNIX if version >= ABI_SOCKET_PATHS else 0)


def _allow(fd: int, rights: int, tolerate: int = 0) -> Step:
    rule = abi.words(rights) + abi.words(fd, size=4)
    return Step("landlock_add_rule", plan.FD_RULESET, _PATH_BENEATH, rule, 0, tolerate=tolerate)


def restrict(
    version: int, folders: list[bytes], files: list[bytes], sockets: list[bytes], outputs: list[int]
) -> list[Step]:
    """Allow writes below `folders`, to `files`, and to `outputs`, which are descriptors."""
    if version < ABI_WRITES:
        return []
    rights = handled(version)
    scopes = SCOPE_ABSTRACT_UNIX_SOCKET | SCOPE_SIGNAL if version >= ABI_SCOPES else 0
    ruleset = abi.words(rights, 0, scopes)
    steps = [Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=plan.FD_RULESET)]
    on_files = rights & (WRITE_FILE | TRUNCATE)
    for places, allowed in (
        (folders, rights & ~(MAKE_DEVICE | RESOLVE_UNIX)),
        (files, on_files),
        (sockets, rights & RESOLVE_UNIX),
    ):
        for path in places if allowed else ():
            steps += [plan.open_as(plan.FD_A, path, os.O_PATH), _allow(plan.FD_A, allowed)]
    # So that /dev/stdout can be opened again. Pipes need no rule, and Landlock refuses one.
    steps += [_allow(fd, on_files, plan.TOLERATE_ANY) for fd in outputs]
    return [*steps, Step("landlock_restrict_self", plan.FD_RULESET, 0)]
