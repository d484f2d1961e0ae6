"""Which paths of a guest's commits the user has left out of an apply."""

import os
from collections.abc import Collection, Iterable, Iterator

from chimera import paths
from chimera.workspace import groups
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.git import replay
from chimera.workspace.git.guest import GuestRepository
from chimera.workspace.git.index import expand
from chimera.workspace.git.objects import Objects
from chimera.workspace.state import DIRECTORY


class PathChoice:
    """Says of each path in a commit whether the user took it."""

    def __init__(self, changes: Changes, chosen: Iterable[Delta], named: Collection[bytes]) -> None:
        """`named` has the paths that the user gave."""
        self._hidden, self._is_by_path = changes.hidden, bool(named)
        taken = {delta.path for delta in chosen if delta.new.kind != DIRECTORY}
        self._picked = {*taken, *named}
        left = {delta.path for delta in changes.deltas if delta.new.kind != DIRECTORY} - taken
        self._verdicts = dict.fromkeys(left, True) | dict.fromkeys(taken, False)
        self._replaced = {delta.path for delta in changes.deltas if delta.new.kind == DIRECTORY}
        self._above_left = paths.above(path for path in left if not groups.repository(path))

    def is_rejected(self, path: bytes) -> bool:
        """Whether its change was not chosen, or is never written."""
        nearest = paths.enclosing(path, self._verdicts)
        if nearest is None or (nearest != path and nearest in self._replaced):
            return False
        return self._verdicts[nearest] or paths.enclosing(nearest, self._hidden) is not None

    def unpicked(
        self,
        guest: GuestRepository,
        objects: Objects,
        tops: list[bytes],
        commits: list[str],
        stashes: list[str],
    ) -> set[bytes]:
        """The names that only intermediate commits hold, if the user takes part of a work tree.

        Such a file has no change to reject, and may be a rejected one under an earlier name.
        """
        if not self._is_by_path and self._above_left.isdisjoint(tops):
            return set()
        names = replay.intermediate(objects, commits, stashes)
        names.update(_added_and_gone(guest, objects, set(commits)))
        return {
            name
            for name in names
            if not any(paths.enclosing(paths.join(top, name), self._picked) for top in tops)
        }


def _added_and_gone(guest: GuestRepository, objects: Objects, commits: set[str]) -> Iterator[bytes]:
    """The new files of the guest's last commit that it has since moved or removed."""
    for checkout in filter(guest.has_used, guest.repository.checkouts):
        tip, index = guest.head(checkout)[1], guest.index(checkout)
        if not tip or tip not in commits:
            continue
        skipped = expand(objects, index).skipped if index else ()
        for name, (old, _) in replay.net_change(objects, tip, commits).items():
            path = paths.join(checkout.top, name)
            below = guest.pin.real(path) if guest.pin else path
            if not (old or name in skipped or guest.changes.tree.stat(path)):
                if not os.path.lexists(below):
                    yield name
