"""What an apply has decided to do."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from chimera.workspace.changes import Delta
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
    sets_xattrs: bool = False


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
    spared: list[bytes] = field(default_factory=list)
    """Git objects that the guest removed, and that stay since the host may need them."""
