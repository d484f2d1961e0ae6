"""A command as a caller asks a sandbox for it, and how it ended."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from chimera.policy.visibility.closed import Visibility
    from chimera.syscalls import SystemCalls


class CommandRequest(NamedTuple):
    argv: tuple[bytes, ...]
    cwd: bytes
    fds: Mapping[int, int]
    """Each of the guest's descriptors, and the one of this process that it is a copy of."""
    environment: Mapping[bytes, bytes] | None = None
    timeout: float | None = None
    shown: tuple[bytes, ...] | None = None
    """What listings call it, if not `argv`."""
    handler: SystemCalls | None = None
    program: bytes = b""
    """What a sandbox that stays is started for, if it is for one program."""
    typed: tuple[bytes, ...] = ()
    """The words that the user typed. The guest is shown the paths among them."""


class CommandResult(NamedTuple):
    status: int
    """A wait status."""
    timeout: float | None
    """The time limit, if it was hit."""
    interrupted: bool
    withheld: list[bytes]
    credentials: tuple[bytes, ...]
    warnings: list[str]
    """Of limits that were hit and of denials."""
    engine: str
    passed_over: dict[str, str]
    """The engines that `auto` tried first, each with the reason."""
    closed: Visibility | None = None
    """What the guest had of homes and drives, if its own home was closed."""
