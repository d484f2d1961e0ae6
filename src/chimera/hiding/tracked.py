"""Finds the git indexes that may list hidden files."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from chimera import paths
from chimera.hiding.resolve import MISSING

if TYPE_CHECKING:
    from chimera.hiding.resolve import Hidden


def by_work_tree(hidden: Hidden) -> dict[bytes, set[bytes]]:
    """The work trees that the guest has, each with the names of what is hidden in it."""
    existing = {path for path, kind in hidden.kinds.items() if kind != MISSING}
    existing.update(path for path in hidden.credentials if path in hidden.kinds)
    existing.difference_update(hidden.state)
    shown = (
        folder for folder in paths.above(existing) if hidden.shows(paths.join(folder, b".git"))
    )
    tops = {folder for folder in shown if os.access(paths.join(folder, b".git"), os.F_OK)}
    found: dict[bytes, set[bytes]] = {}
    for path in existing if tops else ():
        top = paths.enclosing(paths.parent(path), tops)
        if top and not paths.within(path, paths.join(top, b".git")):
            found.setdefault(top, set()).add(paths.relative(path, top))
    return found
