"""Keeps a guest's connect in progress until the server has answered, without holding up the guest.

The guest's socket sends its SYN to a listener that drops every packet. If the server accepts, a
second socket on that port connects back, and TCP's simultaneous open joins the two at once. If it
does not, the listener is closed, and the guest's next SYN is refused.
"""

import asyncio
import socket
import time
from typing import Self

from chimera.network.outbound.dialer import connected
from chimera.network.tcp.loopback import Loopback

_IP_MINTTL = 21


class DeferredHandshake:
    """Holds a guest's SYN unanswered, and then completes or refuses the connection."""

    def __init__(self, silent: socket.socket, answering: socket.socket) -> None:
        """Owns two new TCP sockets of the guest's network. Raises OSError."""
        self._silent, self._answering, self._began = silent, answering, time.monotonic()
        try:
            silent.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)  # Guests send with less.
            silent.bind(("127.0.0.1", 0))
            for each in (silent, answering):
                each.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
            self.port: int = silent.getsockname()[1]
            answering.bind(("127.0.0.1", self.port))
            silent.listen()
        except OSError:
            self.close()
            raise

    @classmethod
    async def make(cls, loopback: Loopback) -> Self:
        silent = await loopback.new_socket()
        try:
            answering = await loopback.new_socket()
        except BaseException:
            silent.close()
            raise
        return cls(silent, answering)

    async def refuse(self) -> None:
        """No other program may get the port before the next SYN, whose delay doubles each time."""
        self._silent.close()
        await asyncio.sleep(time.monotonic() - self._began + 2)

    async def complete(self, guest: tuple[str, int]) -> socket.socket:
        """Our end of the connection. Raises OSError if the guest has given up."""
        with self._silent:
            return await connected(self._answering, guest)

    def close(self) -> None:
        self._silent.close()
        self._answering.close()
