"""Hides paths from runtimes that are at work, with rules in the config, which they only read."""

import errno
import mmap
import os
import stat
from struct import pack

from chimera.engines.inprocess import wire
from chimera.engines.inprocess.zones import MASKED, zone_at
from chimera.linux import abi, symlinks
from chimera.workspace import store
from chimera.workspace.tree import Tree, is_whiteout

_SEEN_IN_TREE = (wire.ZONE_COW, wire.ZONE_READ_ONLY, *MASKED)


class RuntimeHider:
    """The in-process engines' `PathHider`."""

    gap: str | None = (
        "under this engine only the runtime enforces a live denial: that stops accidents, "
        "but may not stop hostile code"
    )

    def __init__(
        self,
        workspace: store.WorkspaceDir,
        zones: dict[bytes, int],
        mapping: mmap.mmap,
        closed: set[bytes],
    ) -> None:
        """`closed` gets the paths, for the supervisor's side to refuse as well."""
        self._workspace, self._zones, self._mapping, self._closed = (
            workspace,
            zones,
            mapping,
            closed,
        )
        self._slots: dict[bytes, int] = {}
        self._count = 0

    def _look(self, path: bytes) -> tuple[os.stat_result, bytes | None]:
        """What the guest has at a path with no symlink above it, and the target if it is one."""
        zone = zone_at(path, self._zones)
        if zone == wire.ZONE_PRIVATE:
            path = self._workspace.path + b"/" + store.WORK + path
        with Tree(self._workspace) as tree:
            held = tree.stat(path) if zone in _SEEN_IN_TREE else None
            if is_whiteout(held) if held else zone in (*MASKED, wire.ZONE_ABSENT):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            if held:
                return held, tree.readlink(path) if stat.S_ISLNK(held.st_mode) else None
        return os.lstat(path), symlinks.target(path)

    def resolve(self, path: bytes) -> bytes:
        return symlinks.resolve(path, lambda inner: self._look(inner)[1])

    def hide(self, path: bytes) -> list[str]:
        if len(path) >= abi.PATH_MAX:
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        is_directory = stat.S_ISDIR(self._look(path)[0].st_mode)
        slot = self._slots[path] = min(set(range(wire.LIVE_SLOTS)).difference(self._slots.values()))
        start = wire.LIVE_OFFSET + slot * wire.LIVE_RULE_SIZE
        self._mapping[start + 4 : start + 8 + len(path)] = pack("I", len(path)) + path
        self._set_zone(slot, wire.ZONE_CLOSED_DIRECTORY if is_directory else wire.ZONE_CLOSED_FILE)
        self._count = max(self._count, slot + 1)
        self._mapping[wire.LIVE_COUNT_OFFSET : wire.LIVE_COUNT_OFFSET + 8] = pack("Q", self._count)
        self._closed.add(path)
        return []

    def _set_zone(self, slot: int, zone: int) -> None:
        """One byte, so that no runtime sees half of it."""
        self._mapping[wire.LIVE_OFFSET + slot * wire.LIVE_RULE_SIZE] = zone

    def reveal(self, path: bytes) -> None:
        self._set_zone(self._slots.pop(path), 0)
        self._closed.remove(path)
