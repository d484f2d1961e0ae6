"""What the HTTP layer needs of the rest of the network. It is called in the network's thread."""

from __future__ import annotations

import socket
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from chimera.policy.hosts import Target

HIGHEST_SNIFF = 1 << 16
"""The most bytes that are looked at to tell which protocol a guest speaks."""


class UnreachableError(OSError):
    """Its text says why for a guest to read, and holds no credential."""


class AddressDeniedError(UnreachableError):
    """The policy refuses the address that a name has led to. The denial is logged already."""


@dataclass(frozen=True, slots=True)
class Outbound:
    """A connection on its way to a server."""

    socket: socket.socket
    """Connected, and not blocking."""
    proxy_headers: Mapping[bytes, bytes] | None = None
    """If not None, the far end is a proxy: requests need absolute targets, and these headers."""


class HttpBackend(Protocol):
    async def dial(self, target: Target, *, plain_http: bool = False) -> Outbound:
        """Checks the addresses, and goes through the host's proxy. Raises UnreachableError."""
        ...

    async def dial_own(self, host: str, port: int, *, plain_http: bool = False) -> Outbound:
        """The same for Chimera's own use, where the sandbox's rules do not apply."""
        ...

    async def deny(
        self, kind: str, subject: str, rule: str, allow: str | None, pid: int | None
    ) -> bool:
        """Logs a denial, or kills, or asks the user. True if they let it go ahead.

        `kind` is `host` or `request`, `rule` what refuses it, and `allow` the flag that would not.
        """
        ...

    def log(self, kind: str, /, **details: object) -> None:
        """Writes an event."""
        ...
