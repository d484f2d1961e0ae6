"""Serves one connection that the host rules allow, from the guest's first bytes to its end.

One server may answer for many names. So a host that is allowed by name must also match the TLS
server name, and on port 80 the Host header.
"""

import asyncio
import errno
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from chimera import text
from chimera.network import rules, sniffing
from chimera.network.enforcer import Enforcer
from chimera.network.inspection import Inspection
from chimera.network.outbound.dialer import Dialer
from chimera.network.rules import Denied
from chimera.network.sockets import Outbound, fail
from chimera.network.tcp.relay import SpliceRelay
from chimera.policy import hosts
from chimera.policy.hosts import Address, Target

_HTTP_PORT = 80
_TIMEOUT = 30  # in seconds, for a guest to say which protocol it speaks
_GREETING_WAIT = 0.2  # after which it may be waiting for the server's greeting


@dataclass(slots=True)
class TcpConnection:
    """A connection that a guest has been allowed to make."""

    target: Target
    pid: int | None
    addresses: Sequence[Address] = ()
    dialing: asyncio.Task[Outbound] | None = None
    """None if nothing is to reach the server before a request has been allowed."""
    is_to_proxy: bool = False

    @property
    def is_near(self) -> bool:
        return any(rules.kind_of(each) != rules.PUBLIC for each in self.addresses)

    def close_outbound(self, close: Callable[[socket.socket], None] = socket.socket.close) -> None:
        task = self.dialing
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            close(task.result().socket)


class TcpProxy:
    """Connects to the server for an allowed connection, and relays or inspects its bytes."""

    def __init__(
        self, enforcer: Enforcer, dialer: Dialer, inspection: Inspection, relay: SpliceRelay
    ) -> None:
        self._enforcer, self._dialer = enforcer, dialer
        self.inspection, self.relay = inspection, relay

    async def open(
        self, target: Target, pid: int | None, chosen: Address | None = None
    ) -> TcpConnection:
        """Raises OSError if a name leads nowhere, or to an address that is refused.

        `chosen` is a real address of the name's, if the guest has connected to one.
        """
        connection, is_plain = TcpConnection(target, pid), target.port == _HTTP_PORT
        connection.is_to_proxy = self._enforcer.rules.proxy_at(target) is not None
        if not (connection.is_to_proxy or self._must_inspect(target)):
            if chosen and not self._enforcer.rules.check_address(target, chosen):
                connection.addresses = [chosen]
            else:
                connection.addresses = await self._dialer.check(target, pid, plain_http=is_plain)
            dialing = self._dialer.reach(target, connection.addresses, plain_http=is_plain)
            connection.dialing = self._enforcer.spawn(dialing)
        return connection

    async def admit_datagrams(self, target: Target, chosen: Address | None) -> Address | Denied:
        """Where UDP for a target is to go. Raises OSError if a name leads nowhere."""
        in_force = self._enforcer.rules
        if denied := in_force.check_datagram(target):
            return denied
        # QUIC would pass what is checked over TCP: the server's name, and each request.
        needs_check = in_force.has_allowlist and target.port in hosts.WEB_PORTS and not chosen
        if needs_check or self.inspection.decrypts(target):
            return Denied("default")
        found = [chosen] if chosen else await self._dialer.look_up(target.host)
        for address in sorted(found, key=lambda each: each.version):
            denied = in_force.check_datagram(target, address)
            if self.inspection.is_ruled(Target(rules.host_of(address), target.port)):
                denied = Denied("an HTTP rule for that address")
            if not denied:
                return address
        if denied:
            return denied
        raise fail(errno.EHOSTUNREACH)

    def _must_inspect(self, target: Target) -> bool:
        """Whether nothing may pass that has not been inspected."""
        is_judged = self.inspection.has_judge and not (
            self._enforcer.rules.names_port(target) and target.port not in hosts.WEB_PORTS
        )
        return is_judged or self.inspection.is_ruled(target)

    async def serve(self, guest: socket.socket, connection: TcpConnection) -> None:
        """Raises OSError where the guest is to see a reset."""
        if connection.dialing is None:
            await self._serve_inspected(guest, connection)
            return
        target, outbound = connection.target, await connection.dialing
        decrypts = self.inspection.decrypts(target)
        # A server that is allowed by name may answer for other names too.
        checks_host = (
            target.port == _HTTP_PORT
            and self._enforcer.rules.has_allowlist
            and not hosts.is_address(target.host)
        )
        is_proxied = outbound.proxy_headers is not None
        if decrypts or checks_host or is_proxied:
            if await sniffing.ready(guest, outbound.socket) is guest:
                kind = await _protocol(guest)
                if kind != sniffing.HTTP and is_proxied:
                    outbound.socket.close()
                    dialing = self._dialer.reach(target, connection.addresses, plain_http=False)
                    connection.dialing = self._enforcer.spawn(dialing)
                    outbound = await connection.dialing
                if kind == sniffing.HTTP or (kind == sniffing.TLS and decrypts):
                    await self._inspect(guest, connection, kind, outbound)
                    return
            elif is_proxied:  # A proxy never speaks first, so it has hung up.
                raise fail(errno.ECONNRESET)
        await self.relay.join(
            guest, outbound.socket, lambda: self._check_server_name(guest, connection)
        )

    async def _serve_inspected(self, guest: socket.socket, connection: TcpConnection) -> None:
        """Besides HTTP, only a protocol passes whose server greets, as those of SSH and SMTP do."""
        target, first, outbound = connection.target, None, None
        is_open = self._enforcer.rules.names_port(target) or self.inspection.only_denies(target)
        may_be_silent = is_open and target.port not in hosts.WEB_PORTS
        with suppress(TimeoutError):
            async with asyncio.timeout(_GREETING_WAIT if may_be_silent else _TIMEOUT):
                first = await sniffing.peek(guest)
        is_ssh = sniffing.protocol(first or b"") == sniffing.SSH
        if is_ssh and not is_open:
            denied = Denied("HTTP rules", f"--allow-host {text.quote(str(target))}")
            if not await self._enforcer.appeal(str(target), denied, connection.pid):
                raise fail(errno.EACCES)
        if is_ssh or (first is None and may_be_silent):
            connection.dialing = self._enforcer.spawn(self._dialer.dial(target))
            outbound = await connection.dialing
            async with asyncio.timeout(_TIMEOUT):
                if is_ssh or await sniffing.ready(guest, outbound.socket) is outbound.socket:
                    greeting = await sniffing.peek(outbound.socket, sniffing.has_greeting)
                else:
                    greeting = b""
            is_ssh_server = sniffing.protocol(greeting) == sniffing.SSH
            if is_ssh_server if is_ssh else sniffing.is_greeting(greeting):
                await self.relay.join(guest, outbound.socket)
                return
            first = None if is_ssh else await sniffing.peek(guest)
        if first:
            await self._inspect(guest, connection, sniffing.protocol(first), outbound)

    async def _inspect(
        self, guest: socket.socket, connection: TcpConnection, kind: str, outbound: Outbound | None
    ) -> None:
        connection.dialing = None  # The inspector owns `outbound` from here on.
        await self.inspection.inspector().serve(
            guest, connection.target, connection.pid, tls=kind == sniffing.TLS, outbound=outbound
        )

    async def _check_server_name(self, guest: socket.socket, connection: TcpConnection) -> None:
        first, target = await sniffing.peek(guest), connection.target
        if sniffing.protocol(first) != sniffing.TLS:
            return
        if not sniffing.has_hello(first):
            async with asyncio.timeout(_TIMEOUT):
                first = await sniffing.peek(guest, sniffing.has_hello)
        denied: Denied | None
        try:
            given = sniffing.server_name(first)
            name = hosts.canonical(given.decode("ascii")) if given else target.host
        except ValueError:
            name, denied = target.host, Denied("a TLS greeting that cannot be read")
        else:
            if name == target.host:
                return
            denied = self._enforcer.rules.check_server_name(target, name)
        named = Target(name, target.port)
        if not denied and self.inspection.is_ruled(named):
            denied = Denied("an HTTP rule for that name")
        subject = f"{named} at {target.host}"
        if denied and not await self._enforcer.appeal(subject, denied, connection.pid):
            raise fail(errno.EACCES)


async def _protocol(guest: socket.socket) -> str:
    """It waits for the end of a line, or a request in pieces would get past the rules."""
    first = await sniffing.peek(guest, sniffing.is_decisive)
    return sniffing.protocol(first) if sniffing.is_decisive(first) else sniffing.HTTP
