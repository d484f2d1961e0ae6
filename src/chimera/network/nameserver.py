"""The sandbox's name server.

Where a rule or a proxy decides by name, a name gets a made-up address, so that a connection tells
which name the guest meant even if several share a server. Elsewhere it gets its real addresses.
No query for a refused name leaves the sandbox, since a name is itself a message to whoever serves
its domain.
"""

from __future__ import annotations

import asyncio
import ipaddress
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from chimera.network import dns
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, Address

if TYPE_CHECKING:
    from chimera.network.enforcer import Enforcer
    from chimera.network.outbound.dialer import Dialer

# Clients that guard against request forgery refuse every special-purpose range, so these are
# ordinary unicast: one that its holder keeps without public services, and one not yet allocated.
MADE_UP = (ipaddress.ip_network("28.19.0.0/16"), ipaddress.ip_network("3c00::/112"))
MAX_NAMES = 60_000
MAX_PENDING = 512

_MADE_UP_REVERSED = ".19.28.in-addr.arpa"
_LOCAL = {dns.A: [socket.inet_aton("127.0.0.1")], dns.AAAA: [bytes(15) + b"\1"]}
_SAME_LOOKUP = 1.0  # in seconds. A client asks for both families.
_PATIENCE = 5


class NameServer:
    def __init__(
        self,
        gate: Enforcer,
        dialler: Dialer,
        local_names: list[list[bytes]],
        *,
        looks_ahead: bool,
        is_inspected: bool,
    ) -> None:
        """Unless it `looks_ahead`, a name is looked up only when a connection is let through."""
        self._gate, self._dialler, self._looks_ahead = gate, dialler, looks_ahead
        self._is_inspected = is_inspected
        self._real: dict[Address, list[str]] = {}
        for spelled, *aliases in local_names:
            with suppress(ValueError):
                for alias in aliases:
                    name = hosts.canonical(alias.decode())
                    self._note(name, ipaddress.ip_address(spelled.decode()))
        self._numbers: dict[str, int] = {}
        """The one that was asked for last comes last."""
        self._names: dict[int, str] = {}
        self._pending = 0
        self._last_denied = ("", 0.0)

    def names_at(self, address: Address) -> list[str]:
        """The names that guests were given this real address for, the latest first."""
        return self._real.get(address, [])

    def _note(self, name: str, address: Address) -> None:
        others = [each for each in self._real.pop(address, ()) if each != name]
        self._real[address] = [name, *others][: 256 if address.is_loopback else 8]
        if len(self._real) > MAX_NAMES:
            del self._real[next(iter(self._real))]

    def _may_be_real(self, name: str, found: Sequence[Address]) -> bool:
        rules = self._gate.rules
        if not found or rules.is_closed or self._gate.asks:
            return False
        if any(each.is_loopback for each in found):  # That leads to the guest's own.
            return not rules.implies_name(name)
        by_name = (*rules.deny, *(rule for _, rule in rules.live))
        return not self._is_inspected and not any(rule.names(name) for rule in by_name)

    def name_of(self, address: Address) -> str | None:
        """For a made-up address."""
        among = MADE_UP[address.version == 6]
        return self._names.get(int(address) - int(among.network_address))

    def _made_up(self, name: str, kind: int) -> bytes:
        number = self._numbers.pop(name, None)
        if number is None and len(self._numbers) >= MAX_NAMES:
            number = self._numbers.pop(next(iter(self._numbers)))
        number = self._numbers[name] = number or len(self._numbers) + 1
        self._names[number] = name
        return MADE_UP[kind == dns.AAAA][number].packed

    async def answer(self, message: bytes, *, over_tcp: bool = False) -> bytes | None:
        try:
            asked = dns.question(message)
        except ValueError:
            return None
        if self._pending >= MAX_PENDING:
            return dns.reply(asked, dns.FAILURE)
        self._pending += 1
        try:
            return await self._answer(asked, over_tcp=over_tcp)
        finally:
            self._pending -= 1

    async def _answer(self, asked: dns.DnsQuestion, *, over_tcp: bool) -> bytes:
        name, kind = asked.name, asked.kind
        if name is None:
            return dns.reply(asked, dns.NO_SUCH_NAME)
        if name == LOCALHOST or name.endswith("." + LOCALHOST):
            return dns.reply(asked, dns.NO_ERROR, _LOCAL.get(kind, ()))
        denied = self._gate.rules.for_name(name)
        is_reverse = name.endswith(".arpa") and kind not in (dns.A, dns.AAAA)
        if is_reverse and (denied or name.endswith(_MADE_UP_REVERSED)):
            return dns.reply(asked, dns.NO_SUCH_NAME)
        if denied and not self._gate.asks:
            last, when = self._last_denied
            self._last_denied = (name, time.monotonic())
            if name != last or time.monotonic() - when > _SAME_LOOKUP:
                await self._gate.refuse(name, denied, None, may_ask=False)
            return dns.reply(asked, dns.NO_SUCH_NAME)
        families = {dns.A}
        # SVCB and HTTPS records hold real addresses, and keys that hide the server's name.
        if not denied and self._looks_ahead and kind not in (dns.SVCB, dns.HTTPS):
            if kind not in (dns.A, dns.AAAA):
                return await _forward(asked, over_tcp=over_tcp)
            try:
                found = await self._dialler.look_up(name)
            except OSError as error:
                is_final = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
                return dns.reply(asked, dns.NO_SUCH_NAME if is_final else dns.FAILURE)
            if self._may_be_real(name, found):
                real = [each for each in found if each.version == (6 if kind == dns.AAAA else 4)]
                for each in real:
                    self._note(name, each)
                return dns.reply(asked, dns.NO_ERROR, [each.packed for each in real])
            families.update(dns.AAAA for each in found if each.version == 6)
        return dns.reply(
            asked, dns.NO_ERROR, [self._made_up(name, kind)] if kind in families else ()
        )

    def serve_datagrams(self, door: socket.socket, ended: Callable[[], None]) -> None:
        """For a UDP socket, or for our end of a resolver, which calls `ended` at a hang-up."""
        loop = asyncio.get_running_loop()

        async def respond(message: bytes, sender: Any) -> None:
            if answer := await self.answer(message):
                with suppress(OSError):
                    door.sendmsg([answer], [], socket.MSG_NOSIGNAL, sender if is_udp else None)

        def ready() -> None:
            try:
                message, sender = door.recvfrom(512)
            except BlockingIOError:
                return
            except OSError:
                message = b""
            if message:
                self._gate.spawn(respond(message, sender))
            elif not is_udp:
                loop.remove_reader(door.fileno())
                ended()

        is_udp = door.family != socket.AF_UNIX
        loop.add_reader(door.fileno(), ready)

    async def serve_stream(self, guest: socket.socket) -> None:
        with suppress(OSError, EOFError):
            while answer := await self.answer(await _framed(guest), over_tcp=True):
                await asyncio.get_running_loop().sock_sendall(guest, _frame(answer))


def _frame(message: bytes) -> bytes:
    return len(message).to_bytes(2) + message


async def _framed(stream: socket.socket) -> bytes:
    async def exactly(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := await asyncio.get_running_loop().sock_recv(stream, size - len(data))):
                raise EOFError
            data += more
        return data

    return await exactly(int.from_bytes(await exactly(2)))


def _hosts_servers() -> list[str]:
    with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        rows = [line.split() for line in file]
        if found := [row[1] for row in rows if row[:1] == ["nameserver"] and row[1:]]:
            return found[:3]
    return ["127.0.0.1"]


async def _forward(asked: dns.DnsQuestion, *, over_tcp: bool) -> bytes:
    """For records such as SRV and TXT, which the C library does not look up."""
    loop = asyncio.get_running_loop()
    sent = dns.query(int.from_bytes(os.urandom(2)), asked)
    for server in _hosts_servers():
        family = socket.AF_INET6 if ":" in server else socket.AF_INET
        kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
        with suppress(OSError, EOFError), socket.socket(family, kind) as line:
            line.setblocking(False)
            async with asyncio.timeout(_PATIENCE):
                await loop.sock_connect(line, (server, dns.PORT))
                await loop.sock_sendall(line, _frame(sent) if over_tcp else sent)
                answer = await (_framed(line) if over_tcp else loop.sock_recv(line, 65535))
            if passed := dns.passed_on(answer, sent, asked):
                return passed
    return dns.reply(asked, dns.FAILURE)
