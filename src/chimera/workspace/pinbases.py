"""Bases for the paths that a pin holds. The guest saw the pin, so they need no proof."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from chimera.linux.folders import Folders
from chimera.workspace import pins, state
from chimera.workspace.bases import MOST_COPIED, Bases
from chimera.workspace.state import ABSENT, DELETED, FILE, State


class PinBases:
    def __init__(self, workspace: int, bases: Bases) -> None:
        self._pin, self._bases = pins.of(workspace), bases

    def holds(self, path: bytes) -> bool:
        return self._pin is not None and self._pin.holds(path)

    @contextmanager
    def _opened(self) -> Iterator[Folders]:
        assert self._pin
        with Folders(self._pin.tree) as side:
            yield side

    @cached_property
    def _sources(self) -> dict[bytes, tuple[int, ...]]:
        from chimera.workspace import pinstore

        assert self._pin
        return pinstore.sources(self._pin)

    def base(self, path: bytes, new: State, *, keeps_copy: bool) -> State:
        with self._opened() as side:
            base = state.examined(side, path, state.of(side.stat(path)))
            if base.kind != FILE:
                return base
            if not base.digest and (source := self._sources.get(path)):
                return base._replace(inode=source[0], ctime=source[3])  # It is known by these.
            if keeps_copy and new.kind != DELETED and base.size <= MOST_COPIED:
                return self._bases.with_copy(path, base, state.read_file(side, path, base.size))
            return base

    def names(self, folder: bytes) -> tuple[set[bytes], str]:
        """And what any other name there was."""
        with self._opened() as side:
            return set(side.names(folder)), ABSENT
