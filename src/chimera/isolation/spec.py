"""What a sandbox is built from, and the record of a part of that which is not enforced."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from chimera.linux.host import Host
from chimera.linux.mounts import Mount
from chimera.policy.options import Policy
from chimera.policy.visibility.hidden_paths import Hidden
from chimera.workspace.pins import Pin

if TYPE_CHECKING:
    from chimera.syscalls import SystemCalls

PROVIDED = b"/dev/chimera"


class ProvidedFile(NamedTuple):
    """A file that Chimera makes for the guest. It is no part of the workspace."""

    path: bytes
    """In PROVIDED."""
    content: bytes
    covers: tuple[bytes, ...] = ()
    """The files that it also takes the place of, where the guest has them."""


class SandboxSpec(NamedTuple):
    """All that an engine builds a sandbox from."""

    policy: Policy
    host: Host
    mounts: dict[bytes, Mount]
    hidden: Hidden
    cwd: bytes
    home: bytes
    fds: Mapping[int, int] = {}
    """The descriptors of a one-off run's command: the guest's numbers, and this process's."""
    handler: "SystemCalls | None" = None
    is_warm: bool = False
    """It is for commands that will bring their own descriptors later."""
    is_kept: bool = True
    """The workspace is to stay, so a guest's `fsync` has to reach the disk."""
    provided: tuple[ProvidedFile, ...] = ()
    pin: Pin | None = None

    # An engine finds these out during the set-up, and fills them in on a copy of its own.
    landlock: int = 0
    """The kernel's Landlock ABI, or 0."""
    lacking: frozenset[bytes] = frozenset()
    """The subjects of steps that failed in an earlier attempt, to be done without."""
    terminal: bytes | None = None
    """The device of the terminal among `fds`."""

    def lower(self, path: bytes) -> bytes:
        """Where a guest's path is on disk, if the tree lacks it."""
        return self.pin.real(path) if self.pin else path


class Gap(NamedTuple):
    """A part of the policy or of the promises that the kernel does not enforce."""

    reason: str
    """Completes "--strict refuses, since"."""
    warning: str = ""
    """What a run without --strict says of it, if anything."""
