"""What a guest's path is to the kernel, under each engine, and the other way round.

Under the `kernel` engine the two are the same. An in-process guest sees the host's mounts, and has
one path in up to three places: on the host, in the workspace's tree, and among its private files.
"""

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from chimera import paths
from chimera.linux import mounts

SHADOW_FILES = (b"/etc/shadow", b"/etc/shadow-", b"/etc/gshadow", b"/etc/gshadow-")


def shadow_files(
    table: dict[bytes, mounts.Mount], mapped: Iterable[tuple[bytes, bytes]]
) -> list[bytes]:
    """Wherever a guest can find them. `mapped` has each SRC:DEST."""
    real = [os.path.realpath(path) for path in SHADOW_FILES]
    real += [alias for path in real for alias in mounts.aliases(path, table)]
    moved = [
        paths.join(dest, rest) if (rest := paths.relative(path, source)) else dest
        for source, dest in mapped
        for path in real
        if paths.within(path, source)
    ]
    return list(dict.fromkeys([*SHADOW_FILES, *real, *moved]))


class GuestPaths(NamedTuple):
    """Maps between the paths that a guest uses and those that the kernel sees."""

    layers: tuple[bytes, ...] = ()
    """The directories that hold the guest's own files, each under its whole path."""
    needed: tuple[bytes, ...] = ()
    """What else the engine has to open, whatever is denied around it."""

    def denied(self, guests: Iterable[bytes]) -> dict[bytes, bytes]:
        """Each path that the kernel is to deny, with the guest's that it stands for."""
        return {layer + path: path for path in guests for layer in (b"", *self.layers)}

    def exempt(self, denied: dict[bytes, bytes]) -> list[bytes]:
        """To deny the directory that holds the workspace must not deny all of the guest's files."""
        own = (*self.layers, *self.needed)
        return [path for path in own if paths.enclosing(paths.parent(path), denied)]

    def is_lookup(self, event: dict[str, Any]) -> bool:
        """A runtime tries openat2 first at each lookup, and a copy before the host's file."""
        if not self.layers or event.get("error") not in ("ENOSYS", "ENOENT"):
            return False
        if event.get("call") == "openat2":
            return True
        path = event.get("path") or b""
        return event.get("write") is False and self.as_guests(path) != path

    def as_guests(self, path: bytes) -> bytes:
        for layer in self.layers:
            if paths.within(path, layer):
                return path[len(layer) :] or paths.ROOT
        return path
