"""One connection that the host rules allow, from the guest's first bytes to its end."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chimera import text
from chimera.network import rules
from chimera.network.outbound.backend import Outbound
from chimera.network.rules import Denied
from chimera.network.sockets import fail
from chimera.network.tcp import sniffing
from chimera.network.tcp.relay import SpliceRelay
from chimera.policy import hosts
from chimera.policy.hosts import Address, Target

if TYPE_CHECKING:
    from chimera.network.enforcer import Enforcer
    from chimera.network.inspection import Inspection
    from chimera.network.outbound.dialer import Dialer

_HTTP_PORT = 80
_PATIENCE = 30  # in seconds, for a guest to say which protocol it speaks
_SILENCE = 0.2  # after which it may be waiting for the server's greeting


@dataclass(slots=True)
class TcpConnection:
    """A connection that a guest has been let to make."""

    target: Target
    pid: int | None
    addresses: Sequence[Address] = ()
    dialling: asyncio.Task[Outbound] | None = None
    """None if nothing is to reach the server before a request has been allowed."""
    is_to_proxy: bool = False

    def hang_up(self, close: Callable[[socket.socket], None] = socket.socket.close) -> None:
        task = self.dialling
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            close(task.result().socket)


class TcpProxy:
    def __init__(
        self,
        gate: Enforcer,
        dialler: Dialer,
        inspection: Inspection,
        relay: SpliceRelay,
        name_of: Callable[[Address], str | None],
    ) -> None:
        self._name_of = name_of
        self._gate, self._dialler, self._inspection, self.relay = gate, dialler, inspection, relay

    async def place(
        self, target: Target, pid: int | None, chosen: Address | None = None
    ) -> TcpConnection:
        """Raises OSError if a name leads nowhere, or to an address that is refused.

        `chosen` is a real address of the name's, if the guest has connected to one.
        """
        call, is_plain = TcpConnection(target, pid), target.port == _HTTP_PORT
        call.is_to_proxy = self._gate.rules.proxy_at(target) is not None
        if not (call.is_to_proxy or self._is_guarded(target)):
            if chosen and not self._gate.rules.for_address(target, chosen):
                call.addresses = [chosen]
            else:
                call.addresses = await self._dialler.check(target, pid, plain_http=is_plain)
            reaching = self._dialler.reach(target, call.addresses, plain_http=is_plain)
            call.dialling = self._gate.spawn(reaching)
        return call

    async def admit_datagrams(self, target: Target, chosen: Address | None) -> Address | Denied:
        """Where UDP for a target is to go. Raises OSError if a name leads nowhere."""
        by = self._gate.rules
        if denied := by.for_datagram(target):
            return denied
        # QUIC would pass what is checked over TCP: the server's name, and each request.
        needs_check = by.is_closed and target.port in hosts.WEB_PORTS and not chosen
        if needs_check or self._inspection.decrypts(target):
            return Denied("default")
        found = [chosen] if chosen else await self._dialler.look_up(target.host)
        for address in sorted(found, key=lambda each: each.version):
            denied = by.for_datagram(target, address)
            if self._inspection.is_ruled(Target(rules.host_of(address), target.port)):
                denied = Denied("an HTTP rule for that address")
            if not denied:
                return address
        if denied:
            return denied
        raise fail(errno.EHOSTUNREACH)

    def _is_guarded(self, target: Target) -> bool:
        """Whether nothing may pass that has not been inspected."""
        is_judged = self._inspection.has_judge and not (
            self._gate.rules.names_port(target) and target.port not in hosts.WEB_PORTS
        )
        return is_judged or self._inspection.is_ruled(target)

    async def carry(self, guest: socket.socket, call: TcpConnection) -> None:
        """Raises OSError where the guest is to see a reset."""
        if call.is_to_proxy:
            from chimera.network.tcp.proxy_server import ProxyServer

            await ProxyServer(guest, call, self._gate, self._name_of).serve(self, self._inspection)
            return
        if call.dialling is None:
            await self._guard(guest, call)
            return
        target, line = call.target, await call.dialling
        decrypts = self._inspection.decrypts(target)
        # A server that is allowed by name may answer for other names too.
        checks_host = (
            target.port == _HTTP_PORT
            and self._gate.rules.is_closed
            and not hosts.is_address(target.host)
        )
        if decrypts or checks_host or line.proxy_headers is not None:
            if await sniffing.ready(guest, line.socket) is guest:
                kind = await _protocol(guest)
                if kind != sniffing.HTTP and line.proxy_headers is not None:
                    line.socket.close()
                    reaching = self._dialler.reach(target, call.addresses, plain_http=False)
                    call.dialling = self._gate.spawn(reaching)
                    line = await call.dialling
                if kind == sniffing.HTTP or (kind == sniffing.TLS and decrypts):
                    is_tls, call.dialling = kind == sniffing.TLS, None
                    await self._inspection.serve(guest, target, call.pid, tls=is_tls, line=line)
                    return
            elif line.proxy_headers is not None:  # A proxy never speaks first, so it has hung up.
                raise fail(errno.ECONNRESET)
        await self.relay.join(guest, line.socket, lambda: self._check_server_name(guest, call))

    async def _guard(self, guest: socket.socket, call: TcpConnection) -> None:
        """Besides HTTP, only a protocol passes whose server greets, as those of SSH and SMTP do."""
        target, first, line = call.target, None, None
        is_open = self._gate.rules.names_port(target) or self._inspection.only_denies(target)
        may_be_silent = is_open and target.port not in hosts.WEB_PORTS
        with suppress(TimeoutError):
            async with asyncio.timeout(_SILENCE if may_be_silent else _PATIENCE):
                first = await sniffing.peek(guest)
        is_ssh = sniffing.protocol(first or b"") == sniffing.SSH
        if is_ssh and not is_open:
            denied = Denied("HTTP rules", f"--allow-host {text.quote(str(target))}")
            if not await self._gate.refuse(str(target), denied, call.pid):
                raise fail(errno.EACCES)
        if is_ssh or (first is None and may_be_silent):
            call.dialling = self._gate.spawn(self._dialler.dial(target))
            line = await call.dialling
            async with asyncio.timeout(_PATIENCE):
                if is_ssh or await sniffing.ready(guest, line.socket) is line.socket:
                    greeting = await sniffing.peek(line.socket, sniffing.has_greeting)
                else:
                    greeting = b""
            if (
                sniffing.protocol(greeting) == sniffing.SSH
                if is_ssh
                else sniffing.is_greeting(greeting)
            ):
                await self.relay.join(guest, line.socket)
                return
            first = None if is_ssh else await sniffing.peek(guest)
        if first:
            is_tls, call.dialling = sniffing.protocol(first) == sniffing.TLS, None
            await self._inspection.serve(guest, target, call.pid, tls=is_tls, line=line)

    async def _check_server_name(self, guest: socket.socket, call: TcpConnection) -> None:
        first, target = await sniffing.peek(guest), call.target
        if sniffing.protocol(first) != sniffing.TLS:
            return
        if not sniffing.has_hello(first):
            async with asyncio.timeout(_PATIENCE):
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
            denied = self._gate.rules.for_server_name(target, name)
        named = Target(name, target.port)
        if not denied and self._inspection.is_ruled(named):
            denied = Denied("an HTTP rule for that name")
        if denied and not await self._gate.refuse(f"{named} at {target.host}", denied, call.pid):
            raise fail(errno.EACCES)


async def _protocol(guest: socket.socket) -> str:
    """It waits for the end of a line, or a request in pieces would get past the rules."""
    first = await sniffing.peek(guest, sniffing.is_telling)
    return sniffing.protocol(first) if sniffing.is_telling(first) else sniffing.HTTP


def is_near(call: TcpConnection) -> bool:
    return any(rules.kind_of(each) != rules.PUBLIC for each in call.addresses)
