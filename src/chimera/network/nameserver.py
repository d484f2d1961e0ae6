"""The sandbox's name server.

Where a rule or a proxy decides by name, a name gets a made-up address, so that a connection tells
which name the guest meant even if several share a server. Elsewhere it gets its real addresses.
No query for a refused name leaves the sandbox, since a name is itself a message to whoever serves
its domain.
"""

import asyncio
import ipaddress
import os
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from chimera.network import dns
from chimera.network.enforcer import Enforcer
from chimera.network.outbound.dialer import Dialer
from chimera.network.outbound.tunnels import receive
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, Address

# Clients that guard against request forgery refuse every special-purpose range, so these are
# ordinary unicast: one that its holder keeps without public services, and one not yet allocated.
FAKE_RANGES = (ipaddress.ip_network("28.19.0.0/16"), ipaddress.ip_network("3c00::/112"))
MAX_NAMES = 60_000
MAX_PENDING = 512

_FAKE_REVERSED = ".19.28.in-addr.arpa"
_LOCAL = {dns.A: [socket.inet_aton("127.0.0.1")], dns.AAAA: [bytes(15) + b"\1"]}
_SAME_LOOKUP = 1.0  # in seconds. A client asks for both families.
_TIMEOUT = 5


class NameServer:
    """Answers guests' DNS queries, and remembers which name each address was given for."""

    def __init__(
        self,
        enforcer: Enforcer,
        dialer: Dialer,
        local_names: list[list[bytes]],
        *,
        resolves_early: bool,
        is_inspected: bool,
    ) -> None:
        """Unless it `resolves_early`, a name is looked up only when a connection is let through."""
        self._enforcer, self._dialer, self._resolves_early = enforcer, dialer, resolves_early
        self._is_inspected = is_inspected
        self._real: dict[Address, list[str]] = {}
        for written, *aliases in local_names:
            with suppress(ValueError):
                for alias in aliases:
                    name = hosts.canonical(alias.decode())
                    self._remember(name, ipaddress.ip_address(written.decode()))
        self._numbers: dict[str, int] = {}
        """The one that was asked for last comes last."""
        self._names: dict[int, str] = {}
        self._pending = 0
        self._last_denied = ("", 0.0)

    def names_at(self, address: Address) -> list[str]:
        """The names that guests were given this real address for, the latest first."""
        return self._real.get(address, [])

    def _remember(self, name: str, address: Address) -> None:
        others = [each for each in self._real.pop(address, ()) if each != name]
        self._real[address] = [name, *others][: 256 if address.is_loopback else 8]
        if len(self._real) > MAX_NAMES:
            del self._real[next(iter(self._real))]

    def _may_be_real(self, name: str, found: Sequence[Address]) -> bool:
        rules = self._enforcer.rules
        if not found or rules.has_allowlist or self._enforcer.asks:
            return False
        if any(each.is_loopback for each in found):  # That leads to the guest's own.
            return not rules.implies_name(name)
        by_name = (*rules.deny, *(rule for _, rule in rules.live))
        return not self._is_inspected and not any(rule.names(name) for rule in by_name)

    def name_of(self, address: Address) -> str | None:
        """For a made-up address."""
        among = FAKE_RANGES[address.version == 6]
        return self._names.get(int(address) - int(among.network_address))

    def _fake_address(self, name: str, kind: int) -> bytes:
        number = self._numbers.pop(name, None)
        if number is None and len(self._numbers) >= MAX_NAMES:
            number = self._numbers.pop(next(iter(self._numbers)))
        number = self._numbers[name] = number or len(self._numbers) + 1
        self._names[number] = name
        return FAKE_RANGES[kind == dns.AAAA][number].packed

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
        denied = self._enforcer.rules.check_lookup(name)
        is_reverse = name.endswith(".arpa") and kind not in (dns.A, dns.AAAA)
        if is_reverse and (denied or name.endswith(_FAKE_REVERSED)):
            return dns.reply(asked, dns.NO_SUCH_NAME)
        if denied and not self._enforcer.asks:
            last, when = self._last_denied
            self._last_denied = (name, time.monotonic())
            if name != last or time.monotonic() - when > _SAME_LOOKUP:
                await self._enforcer.appeal(name, denied, None, may_ask=False)
            return dns.reply(asked, dns.NO_SUCH_NAME)
        families = {dns.A}
        # SVCB and HTTPS records hold real addresses, and keys that hide the server's name.
        if not denied and self._resolves_early and kind not in (dns.SVCB, dns.HTTPS):
            if kind not in (dns.A, dns.AAAA):
                return await _forward(asked, over_tcp=over_tcp)
            try:
                found = await self._dialer.look_up(name)
            except OSError as error:
                is_final = error.errno in (socket.EAI_NONAME, socket.EAI_NODATA)
                return dns.reply(asked, dns.NO_SUCH_NAME if is_final else dns.FAILURE)
            if self._may_be_real(name, found):
                real = [each for each in found if each.version == (6 if kind == dns.AAAA else 4)]
                for each in real:
                    self._remember(name, each)
                return dns.reply(asked, dns.NO_ERROR, [each.packed for each in real])
            families.update(dns.AAAA for each in found if each.version == 6)
        fake = [self._fake_address(name, kind)] if kind in families else []
        return dns.reply(asked, dns.NO_ERROR, fake)

    def serve_datagrams(self, sock: socket.socket, ended: Callable[[], None]) -> None:
        """For a UDP socket, or for our end of a resolver, which calls `ended` at a hang-up."""
        loop = asyncio.get_running_loop()

        async def respond(message: bytes, sender: Any) -> None:
            if answer := await self.answer(message):
                with suppress(OSError):
                    sock.sendmsg([answer], [], socket.MSG_NOSIGNAL, sender if is_udp else None)

        def ready() -> None:
            try:
                message, sender = sock.recvfrom(512)
            except BlockingIOError:
                return
            except OSError:
                message = b""
            if message:
                self._enforcer.spawn(respond(message, sender))
            elif not is_udp:
                loop.remove_reader(sock.fileno())
                ended()

        is_udp = sock.family != socket.AF_UNIX
        loop.add_reader(sock.fileno(), ready)

    async def serve_stream(self, guest: socket.socket) -> None:
        with suppress(OSError):
            while answer := await self.answer(await _receive_frame(guest), over_tcp=True):
                await asyncio.get_running_loop().sock_sendall(guest, _frame(answer))


def _frame(message: bytes) -> bytes:
    return len(message).to_bytes(2) + message


async def _receive_frame(stream: socket.socket) -> bytes:
    return await receive(stream, int.from_bytes(await receive(stream, 2)))


def _host_name_servers() -> list[str]:
    with suppress(OSError), open("/etc/resolv.conf", errors="replace") as file:
        rows = [line.split() for line in file]
        if found := [row[1] for row in rows if row[:1] == ["nameserver"] and row[1:]]:
            return found[:3]
    return ["127.0.0.1"]


async def _forward(asked: dns.DnsQuestion, *, over_tcp: bool) -> bytes:
    """For records such as SRV and TXT, which the C library does not look up."""
    loop = asyncio.get_running_loop()
    sent = dns.query(int.from_bytes(os.urandom(2)), asked)
    for server in _host_name_servers():
        family = socket.AF_INET6 if ":" in server else socket.AF_INET
        kind = socket.SOCK_STREAM if over_tcp else socket.SOCK_DGRAM
        with suppress(OSError), socket.socket(family, kind) as sock:
            sock.setblocking(False)
            async with asyncio.timeout(_TIMEOUT):
                await loop.sock_connect(sock, (server, dns.PORT))
                await loop.sock_sendall(sock, _frame(sent) if over_tcp else sent)
                answer = await (_receive_frame(sock) if over_tcp else loop.sock_recv(sock, 65535))
            if passed := dns.passed_on(answer, sent, asked):
                return passed
    return dns.reply(asked, dns.FAILURE)
