"""The Landlock layer of --allow-exec, for an engine whose guests really execute their programs."""

from __future__ import annotations

import errno
import os
import struct

from chimera.isolation import landlock
from chimera.isolation import steps as plan
from chimera.isolation.steps import Step
from chimera.linux import abi

_LOADERS = (
    *(b"/lib64/ld-linux-x86-64.so.2", b"/lib/ld-linux-aarch64.so.1"),
    *(b"/lib/ld-musl-x86_64.so.1", b"/lib/ld-musl-aarch64.so.1"),
)
_PATH_BENEATH, _PT_INTERP, _NO_SYMLINKS = 1, 3, 4


def loaders(allowed: tuple[bytes, ...]) -> set[bytes]:
    """The kernel executes a program's dynamic loader too, so Landlock has to allow that."""
    return {*_LOADERS, *filter(None, map(_loader_of, (b"/bin/sh", *allowed)))}


def _loader_of(program: bytes) -> bytes | None:
    if not os.path.isfile(program):
        return None
    try:
        with open(program, "rb") as file:
            head = file.read(16384)
        table, size, count = struct.unpack_from("<Q14xHH", head, 32)
        for index in range(count if head.startswith(b"\x7fELF\x02") else 0):
            kind, offset, length = struct.unpack_from("<I4xQ16xQ", head, table + index * size)
            if kind == _PT_INTERP and head[offset : offset + 1] == b"/":
                return head[offset : offset + length].partition(b"\0")[0]
    except (OSError, OverflowError, struct.error):
        pass
    return None


def restrict(allowed: tuple[bytes, ...]) -> list[Step]:
    # Any layer refuses renames between directories, unless it grants them.
    ruleset = abi.words(landlock.EXECUTE | landlock.REFER)
    steps = [Step("landlock_create_ruleset", ruleset, len(ruleset), 0, into=plan.FD_RULESET)]
    # A path that the view lacks gets no rule. Nor does one that a guest has made a symlink.
    ways = {**dict.fromkeys(sorted(loaders(allowed)), 0), **dict.fromkeys(allowed, _NO_SYMLINKS)}
    for index, (path, resolve) in enumerate(ways.items()):
        how = abi.words(os.O_PATH | os.O_CLOEXEC, 0, resolve)
        opening = Step("openat2", abi.AT_FDCWD, path, how, len(how), into=plan.FD_A)
        opening.tolerate = plan.TOLERATE_ANY
        closing = Step("close", plan.FD_A, tolerate=errno.EBADF)
        steps += [closing, opening, _allow(landlock.EXECUTE, errno.EBADF)]
        # A rule is tied to an inode. Once overlayfs drops the lookup of a file that has two names
        # or was copied up, it makes another inode. The supervisor's descriptor keeps the lookup.
        if not os.path.isdir(path):
            steps.append(plan.send(f"program {index}", plan.FD_A))
            steps[-1].tolerate = errno.EBADF
    steps += [plan.open_as(plan.FD_A, b"/", os.O_PATH), _allow(landlock.REFER, 0)]
    return [*steps, Step("landlock_restrict_self", plan.FD_RULESET, 0)]


def _allow(rights: int, tolerate: int) -> Step:
    rule = abi.words(rights) + abi.words(plan.FD_A, size=4)
    return Step("landlock_add_rule", plan.FD_RULESET, _PATH_BENEATH, rule, 0, tolerate=tolerate)
