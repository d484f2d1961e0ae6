"""Carries a path that is denied during a run to every name that the guest has for it."""

from __future__ import annotations

import errno
import os
from typing import TYPE_CHECKING

from chimera import paths, text
from chimera.errors import UsageError

if TYPE_CHECKING:
    from chimera.isolation.steps import PathHider
    from chimera.policy.visibility.places import Places


class EveryName:
    """A `PathHider` that goes by the host's paths, over one that goes by the guest's."""

    gap = None

    def __init__(self, inner: PathHider, places: Places, pinned: set[bytes]) -> None:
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
        covered, notes = self._covered(), []
        done: list[bytes] = []
        self._hidden[path] = (sources, done)
        try:
            for name in names:
                notes += [] if name in covered else self._inner.hide(name)
                done.append(name)
        except BaseException:
            self.reveal(path)
            raise
        self._pin()
        return notes

    def reveal(self, path: bytes) -> None:
        for name in set(self._hidden.pop(path)[1]) - self._covered():
            self._inner.reveal(name)
        self._pin()

    def _pin(self) -> None:
        self._pinned.clear()
        for sources, _ in self._hidden.values():
            self._pinned.update(*map(paths.ancestors, sources))

    def close(self) -> None:
        self._inner.close()
