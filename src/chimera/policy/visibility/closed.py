"""Which parts of homes and drives a guest has. Nothing here looks at a disk."""

from __future__ import annotations

from collections.abc import Iterable

from chimera import paths


class Visibility:
    """Of the host's entries, a *closed* directory holds only closed ones and *shown* paths.

    A shown path is there with all below it. What no closed directory holds is there too.
    """

    def __init__(
        self,
        closed: Iterable[bytes] = (),
        shown: Iterable[bytes] = (),
        installations: Iterable[bytes] = (),
    ) -> None:
        """The directories between a closed one and a path below it must be closed too: see `of`."""
        self.installations = frozenset(installations)
        """The directories that are shown for a program in them, and may also hold its login."""
        self.closed, self.shown = frozenset(closed), frozenset(shown)
        self._rules = self.closed | self.shown

    @staticmethod
    def of(
        private: Iterable[bytes], shown: Iterable[bytes], kept: Iterable[bytes] = ()
    ) -> Visibility:
        """The deeper of `private` and `shown` wins. `kept` directories are there, be they empty."""
        wanted = set(shown)
        closed = set(private) - wanted
        rules = closed | wanted

        def is_in_closed(path: bytes) -> bool:
            return path != paths.ROOT and paths.enclosing(paths.parent(path), rules) in closed

        needed = set(filter(is_in_closed, wanted))
        directories = {*closed, *(p for p in kept if paths.enclosing(p, rules) in closed)}
        between = {
            p for p in paths.above(directories | needed) if paths.enclosing(p, rules) in closed
        }
        return Visibility(directories | between, needed)

    def shows(self, path: bytes) -> bool:
        """Whether the guest has the host's entry at this path, which is free of symlinks."""
        rule = paths.enclosing(path, self._rules)
        return rule == path or rule not in self.closed

    def shows_whole(self, path: bytes) -> bool:
        """As `shows`, but not for a closed directory."""
        return paths.enclosing(path, self._rules) not in self.closed

    def names_in(self, directory: bytes) -> set[bytes]:
        """Those that a closed directory may hold."""
        return {name for above, name in map(paths.split, self._rules) if above == directory}
