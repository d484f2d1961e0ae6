"""What the HTTP layer needs of the rest of the network. It is called in the network's thread."""

from typing import Protocol

from chimera.network.sockets import Outbound
from chimera.policy.hosts import Target


class HttpBackend(Protocol):
    """Connects, denies and logs for the HTTP layer. `outbound.dialer.Dialer` implements it."""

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
