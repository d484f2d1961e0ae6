"""Decides which programs --allow-exec lets a guest run."""

import os
import struct
from collections.abc import Container
from typing import NamedTuple

from chimera import paths

_LOADERS = (
    *(b"/lib64/ld-linux-x86-64.so.2", b"/lib/ld-linux-aarch64.so.1"),
    *(b"/lib/ld-musl-x86_64.so.1", b"/lib/ld-musl-aarch64.so.1"),
)
_LOADER_NAMES = (b"ld-linux", b"ld-musl", b"ld-2.", b"ld.so")
_PT_INTERP = 3


class ExecAllowlist(NamedTuple):
    """The paths of --allow-exec, as an engine has found them."""

    programs: Container[bytes]
    loaders: Container[bytes]
    """The dynamic loaders that are known by path, and not only by name."""

    def permits(self, program: bytes) -> bool:
        """For a path with no symlink.

        The dynamic loader runs any file that it is given, so no directory's grant covers it.
        """
        if program in self.loaders or paths.split(program)[1].startswith(_LOADER_NAMES):
            return program in self.programs
        return bool(paths.enclosing(program, self.programs))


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
