"""What an apply has decided to do."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

from chimera.workspace.changes import Delta
from chimera.workspace.state import State


class NewEntry(NamedTuple):
    """One entry to be made on the host."""

    path: bytes
    new: State
    merged: bytes | None = None
    twin: bytes | None = None
    """An unchanged host file of which this is another name."""


class Swap(NamedTuple):
    """One rename on the host. With no pieces it removes; a new directory brings all below it."""

    path: bytes
    old: State
    pieces: list[NewEntry]
    inside: dict[bytes, State] | None = None
    """What an old directory holds."""


class AttributeChange(NamedTuple):
    """A host directory that stays, but has its attributes changed, if only for the moment."""

    path: bytes
    old: State
    new: State
    sets_xattrs: bool = False


class Obstacle(NamedTuple):
    """Why a change cannot be applied as it is."""

    reason: str
    is_conflict: bool
    """If not, the path cannot be written, and no flag overrides that."""
    version: str = ""
    """Of a conflict: identifies what the host has there. Consent to overwrite is for this alone."""
    lost: tuple[bytes, ...] = ()
    """Of a conflict: the files that the host added or changed there, which overwriting removes."""


class JournaledStep(Protocol):
    """A change to the host that is no swap, such as an update of git's references.

        apply       prepare, (the swaps), commit, release
        going back  revert, (the swaps), release

    After a crash or for an undo it is made anew from its record, by the journal. So `revert`
    and `release` must be safe to call twice, and however far `prepare` and `commit` had come.
    `directory` is a descriptor of an empty directory of its own, which stays with the undo record.
    """

    kind: ClassVar[str]

    def record(self) -> dict[str, Any]:
        """For JSON. It is journalled before `prepare`, and again after it."""

    def prepare(self, directory: int) -> None:
        """Take locks and check. ConflictError stops the apply before any swap."""

    def commit(self, directory: int) -> None:
        """Compare and swap. Any exception takes the whole apply back."""

    def changed_since_apply(self, directory: int) -> dict[bytes, str]:
        """What stands in the way of an undo, each with the reason. Writes nothing."""

    def revert(self, directory: int) -> dict[bytes, str]:
        """Returns the targets that could not be put back, each with the reason."""

    def release(self, directory: int) -> None:
        """Remove the lock files that it made, and nobody else's."""

    def targets(self) -> list[bytes]:
        """The paths by which the user knows what it changes."""


@dataclass
class Plan:
    """What an apply will do to the host, and what it leaves out."""

    swaps: list[Swap] = field(default_factory=list)
    attribute_changes: dict[bytes, AttributeChange] = field(default_factory=dict)
    taken: list[Delta] = field(default_factory=list)
    """The changes that the host will have afterwards, also those that it has already."""
    obstacles: dict[bytes, Obstacle] = field(default_factory=dict)
    overridden: dict[bytes, Obstacle] = field(default_factory=dict)
    """The conflicts that go the workspace's way, by consent."""
    ignored: dict[bytes, str] = field(default_factory=dict)
    """Paths that git ignores and at which the host's version stays, each with the reason."""
    skipped: list[Delta] = field(default_factory=list)
    hidden: list[Delta] = field(default_factory=list)
    merged: list[bytes] = field(default_factory=list)
    disarmed: list[bytes] = field(default_factory=list)
    """Files that lose a setuid or setgid bit."""
    spared: list[bytes] = field(default_factory=list)
    """Git objects that the guest removed, and that stay since the host may need them."""
    steps: list[JournaledStep] = field(default_factory=list)
    """Committed in this order after the swaps, and reverted in the opposite order before them."""
    held_open: set[bytes] = field(default_factory=set)
    """Host files that are replaced by force although a program has them open for writing."""
