"""What an apply has decided to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from chimera.workspace.changes import Delta
from chimera.workspace.review import groups
from chimera.workspace.state import State


class Piece(NamedTuple):
    """One entry to be made on the host."""

    path: bytes
    new: State
    merged: bytes | None = None
    twin: bytes | None = None
    """An unchanged host file of which this is another name."""


class Swap(NamedTuple):
    """One rename on the host. With no pieces it removes; a new folder brings all below it."""

    path: bytes
    old: State
    pieces: list[Piece]
    inside: dict[bytes, State] | None = None
    """What an old folder holds."""


class Retouch(NamedTuple):
    """A host folder that stays, but has its attributes changed, if only for the moment."""

    path: bytes
    old: State
    new: State


class Obstacle(NamedTuple):
    reason: str
    is_conflict: bool
    """If not, the path cannot be written, and no flag overrides that."""


@dataclass
class Plan:
    swaps: list[Swap] = field(default_factory=list)
    retouches: dict[bytes, Retouch] = field(default_factory=dict)
    taken: list[Delta] = field(default_factory=list)
    """The changes that the host will have afterwards, also those that it has already."""
    obstacles: dict[bytes, Obstacle] = field(default_factory=dict)
    skipped: list[Delta] = field(default_factory=list)
    hidden: list[Delta] = field(default_factory=list)
    merged: list[bytes] = field(default_factory=list)
    disarmed: list[bytes] = field(default_factory=list)
    """Files that lose a setuid or setgid bit."""


def is_git_object(swap: Swap) -> bool:
    repository = groups.repository(swap.path)
    return repository is not None and b"/objects/" in swap.path[len(repository) :] + b"/"


def rank(swap: Swap) -> int:
    """Objects come before the refs that name them, and nothing is removed before all is there."""
    if not groups.repository(swap.path):
        return 2 if swap.pieces else 4
    if not is_git_object(swap):
        return 3 if swap.pieces else 4
    if swap.pieces:
        return 0 if swap.path.endswith(b".pack") else 1
    return 6 if swap.path.endswith(b".pack") else 5
