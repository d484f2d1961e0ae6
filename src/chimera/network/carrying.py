"""One connection that the host rules allow, from the guest's first bytes to its end."""

from __future__ import annotations

import asyncio
import errno
import socket
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from chimera import text
from chimera.network import rules, sniffing
from chimera.network.addresses import fail
from chimera.network.outside import Line
from chimera.network.relay import Relay
from chimera.network.rules import Denied
from chimera.policy import hosts
from chimera.policy.hosts import Address, Target

if TYPE_CHECKING:
    from chimera.network.dialling import Dialler
    from chimera.network.gate import Gate
    from chimera.network.inspection import Inspection

_HTTP_PORT = 80
_PATIENCE = 30  # in seconds, for a guest to say which protocol it speaks


@dataclass(slots=True)
class Call:
    """A connection that a guest has been let to make."""

    target: Target
    pid: int | None
    addresses: Sequence[Address] = ()
    dialling: asyncio.Task[Line] | None = None
    """None if nothing is to reach the server before a request has been allowed."""

    def hang_up(self, close: Callable[[socket.socket], None] = socket.socket.close) -> None:
        task = self.dialling
        if task and not task.cancel() and not task.cancelled() and not task.exception():
            close(task.result().socket)


class Carrier:
    def __init__(self, gate: Gate, dialler: Dialler, inspection: Inspection, relay: Relay) -> None:
        self._gate, self._dialler, self._inspection, self.relay = gate, dialler, inspection, relay

    async def place(self, target: Target, pid: int | None) -> Call:
        """Raises OSError if a name leads nowhere, or to an address that is refused."""
        call, is_plain = Call(target, pid), target.port == _HTTP_PORT
        if not self._is_guarded(target):
            call.addresses = await self._dialler.check(target, pid, plain_http=is_plain)
            reaching = self._dialler.reach(target, call.addresses, plain_http=is_plain)
            call.dialling = self._gate.spawn(reaching)
        return call

    def _is_guarded(self, target: Target) -> bool:
        """Whether nothing may pass that has not been inspected."""
        is_judged = self._inspection.has_judge and not (
            self._gate.rules.names_port(target) and target.port not in hosts.WEB_PORTS
        )
        return is_judged or self._inspection.is_ruled(target)

    async def carry(self, guest: socket.socket, call: Call) -> None:
        """Raises OSError where the guest is to see a reset."""
        if call.dialling is None:
            await self._guard(guest, call)
            return
        target, line = call.target, await call.dialling
        decrypts = self._inspection.decrypts(target)
        if decrypts or target.port == _HTTP_PORT:
            if await sniffing.ready(guest, line.socket) is guest:
                kind = sniffing.protocol(await sniffing.peek(guest))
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

    async def _guard(self, guest: socket.socket, call: Call) -> None:
        target = call.target
        async with asyncio.timeout(_PATIENCE):
            first = await sniffing.peek(guest)
        kind = sniffing.protocol(first)
        if first and kind != sniffing.SSH:
            await self._inspection.serve(guest, target, call.pid, tls=kind == sniffing.TLS)
        elif first:
            await self._carry_ssh(guest, call)

    async def _carry_ssh(self, guest: socket.socket, call: Call) -> None:
        """A forge has HTTP rules and takes git over SSH. Only the server's word proves it SSH."""
        target = call.target
        if not self._gate.rules.names_port(target) and not self._inspection.only_denies(target):
            denied = Denied("HTTP rules", f"--allow-host {text.quote(str(target))}")
            if not await self._gate.refuse(str(target), denied, call.pid):
                raise fail(errno.EACCES)
        call.dialling = self._gate.spawn(self._dialler.dial(target))
        server = (await call.dialling).socket
        async with asyncio.timeout(_PATIENCE):
            greeting = await sniffing.peek(server, lambda data: len(data) >= 4)
        if sniffing.protocol(greeting) != sniffing.SSH:
            raise fail(errno.EPROTO)
        await self.relay.join(guest, server)

    async def _check_server_name(self, guest: socket.socket, call: Call) -> None:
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


def is_near(call: Call) -> bool:
    return any(rules.kind_of(each) != rules.PUBLIC for each in call.addresses)
