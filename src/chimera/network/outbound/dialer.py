"""Connections to the outside: lookups, the check of what a name leads to, and the host's proxy."""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

from chimera import text
from chimera.network import rules
from chimera.network.enforcer import Enforcer, resolve_threadsafe
from chimera.network.outbound import tunnels
from chimera.network.outbound.backend import AddressDeniedError, Outbound, UnreachableError
from chimera.network.outbound.proxies import Malformed, Proxies, Proxy
from chimera.network.tcp import sniffing
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, WEB_PORTS, Address, Target

if TYPE_CHECKING:
    from chimera.network.http.trust import HostTrust

PATIENCE = 30
"""In seconds, for a server or a proxy to accept a connection."""
_NEXT_ADDRESS_AFTER = 0.25  # RFC 8305
_BEHIND_A_PROXY = 1  # How long a lookup may take where it is only a check.
_BEFORE_ANOTHER_ROUTE = 5
_REMEMBERED, _MISS_REMEMBERED = 30, 2
_MAX_REMEMBERED, _MAX_LOOKUPS, _MAX_ADDRESSES = 4096, 32, 16
_LOOPBACK = (ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1"))


class Dialer:
    """It fulfils `Outside`."""

    def __init__(
        self, gate: Enforcer, proxies: Proxies, is_ruled: Callable[[Target], bool]
    ) -> None:
        """`is_ruled` says whether there are HTTP rules for a target."""
        self._gate, self._proxies, self._is_ruled = gate, proxies, is_ruled
        self._known: dict[str, tuple[float, asyncio.Future[Sequence[Address] | OSError]]] = {}
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)
        self.log = gate.supervisor.log

    def download_queries(self, target: Target) -> list[str] | None:
        return self._gate.rules.download_queries(target)

    async def deny(
        self, kind: str, subject: str, rule: str, allow: str | None, pid: int | None
    ) -> bool:
        return await self._gate.supervisor.deny(kind, subject, rule=rule, allow=allow, pid=pid)

    async def look_up(self, name: str) -> Sequence[Address]:
        """For the name server. Behind a proxy, a name need not be known here."""
        if self._proxies.are_set and not self._proxies.spares(name):
            return ()
        return await self._addresses(name)

    async def _addresses(self, host: str) -> Sequence[Address]:
        if host == LOCALHOST:
            return _LOOPBACK
        if address := hosts.address_of(host):
            return [address]
        until, finding = self._known.get(host, (0, None))
        if finding is None or until < time.monotonic():
            finding = self._gate.spawn(self._find(host))
            self._known.pop(host, None)
            self._known[host] = (time.monotonic() + _REMEMBERED, finding)
            if len(self._known) > _MAX_REMEMBERED:
                del self._known[next(iter(self._known))]
        found = finding.result() if finding.done() else await asyncio.shield(finding)
        if isinstance(found, OSError):
            raise socket.gaierror(*found.args)
        return found

    async def _find(self, name: str) -> Sequence[Address] | OSError:
        """In a thread that nothing waits for at exit, unlike those of asyncio's own pool."""
        result: asyncio.Future[Sequence[Address] | OSError] = asyncio.Future()

        def ask() -> None:
            found: Sequence[Address] | OSError
            try:
                rows = socket.getaddrinfo(name.encode(), None, type=socket.SOCK_STREAM)
                spelled = dict.fromkeys(str(row[4][0]).partition("%")[0] for row in rows)
                found = [a for a in map(hosts.address_of, spelled) if a][:_MAX_ADDRESSES]
            except OSError as error:
                found = error
            resolve_threadsafe(result, found)

        async with self._lookups:
            threading.Thread(target=ask, name="chimera-lookup", daemon=True).start()
            found = await result
        if isinstance(found, OSError) and not self._proxies.are_set and name in self._known:
            self._known[name] = (time.monotonic() + _MISS_REMEMBERED, self._known[name][1])
        return found

    async def check(
        self, target: Target, pid: int | None, *, plain_http: bool
    ) -> Sequence[Address]:
        """The addresses that an allowed target may be reached at. Raises UnreachableError."""
        has_proxy = self._proxies.leading_to(target, plain_http=plain_http) is not None
        if hosts.is_address(target.host):
            return await self._addresses(target.host)
        patience = PATIENCE
        if has_proxy:
            patience = _BEHIND_A_PROXY if target.port in WEB_PORTS else _BEFORE_ANOTHER_ROUTE
        try:
            async with asyncio.timeout(patience):
                found = await self._addresses(target.host)
        except OSError as error:
            if has_proxy:
                if denied := self._gate.rules.for_unresolved(target):
                    await self._refuse(str(target), denied, pid)
                return ()
            reason = error.strerror or "the lookup timed out"
            raise UnreachableError(
                errno.EHOSTUNREACH, f"cannot find {target.host}: {reason}"
            ) from None
        verdicts = {address: self._verdict(target, address) for address in found}
        allowed = [address for address, denied in verdicts.items() if denied is None]
        refused = [(address, denied) for address, denied in verdicts.items() if denied]
        if refused and (has_proxy or not allowed):  # A proxy could pick any of them.
            address, denied = refused[0]
            await self._refuse(f"{target} at {address}", denied, pid)
            return [address]
        return allowed

    async def _refuse(self, subject: str, denied: rules.Denied, pid: int | None) -> None:
        """Returns only if the user lets it go ahead."""
        if not await self._gate.refuse(subject, denied, pid):
            hint = f"; `{denied.allow}` allows it" if denied.allow else ""
            raise AddressDeniedError(errno.EACCES, f"the sandbox refuses {subject}{hint}")

    def _verdict(self, target: Target, address: Address) -> rules.Denied | None:
        """HTTP rules for an address are not to be dodged by a name that leads there."""
        meant = Target(rules.host_of(address), target.port)
        if self._is_ruled(meant) and not self._is_ruled(target):
            option = f"--allow-host {text.quote(str(meant))}"
            is_registry = self._gate.rules.download_queries(meant) is not None
            return rules.Denied("an HTTP rule for that address", option if is_registry else None)
        return self._gate.rules.for_address(target, address)

    async def dial(self, target: Target, *, plain_http: bool = False) -> Outbound:
        addresses = await self.check(target, None, plain_http=plain_http)
        return await self.reach(target, addresses, plain_http=plain_http)

    async def dial_own(self, host: str, port: int, *, plain_http: bool = False) -> Outbound:
        with suppress(ValueError):
            host = hosts.canonical(host)
        return await self.reach(Target(host, port), None, plain_http=plain_http)

    async def reach(
        self, target: Target, addresses: Sequence[Address] | None, *, plain_http: bool
    ) -> Outbound:
        """`addresses` come from `check`. With None, the target is looked up and not checked."""
        proxy = self._proxies.leading_to(target, plain_http=plain_http)
        kinds = {self._gate.rules.kind_of(each) for each in addresses or ()}
        if proxy is None or (kinds and kinds <= {rules.LOOPBACK, rules.OWN}):
            return await self._directly(target, addresses, PATIENCE)
        # On other ports most clients know nothing of proxies, and most proxies take no CONNECT.
        may_go_directly = bool(addresses) and target.port not in WEB_PORTS
        if may_go_directly and (isinstance(proxy, Malformed) or rules.PUBLIC not in kinds):
            with suppress(UnreachableError):
                return await self._directly(target, addresses, _BEFORE_ANOTHER_ROUTE)
        if isinstance(proxy, Malformed):
            why = f"{proxy.variable} is no URL of an HTTP or SOCKS proxy; change or unset it"
            raise UnreachableError(errno.EHOSTUNREACH, f"cannot reach {target}: {why}")
        try:
            async with asyncio.timeout(PATIENCE):
                return await self._through(proxy, target, addresses or (), plain_http=plain_http)
        except OSError as error:
            is_declined = isinstance(error, tunnels.DeclinedError) and not proxy.is_socks
            if proxy.is_optional or (may_go_directly and is_declined):
                with suppress(UnreachableError):
                    return await self._directly(target, addresses, _BEFORE_ANOTHER_ROUTE)
            raise _unreachable(f"the host's proxy, for {target}", error) from None

    async def _directly(
        self, target: Target, addresses: Sequence[Address] | None, patience: float
    ) -> Outbound:
        try:
            async with asyncio.timeout(patience):
                addresses = await self._addresses(target.host) if addresses is None else addresses
                return Outbound(await _first_to_accept(addresses, target.port))
        except OSError as error:
            raise _unreachable(str(target), error) from None

    async def _through(
        self, proxy: Proxy, target: Target, addresses: Sequence[Address], *, plain_http: bool
    ) -> Outbound:
        line = await _first_to_accept(await self._addresses(proxy.host), proxy.target.port)
        if proxy.scheme == "https":
            line = await tunnels.decrypted(line, proxy.host, self._trust, self._gate)
        if plain_http and not proxy.is_socks:
            return Outbound(line, proxy.headers)
        try:
            await tunnels.request(line, proxy, self._as_told(proxy, target, addresses))
        except BaseException:
            line.close()
            raise
        return Outbound(line)

    def _as_told(self, proxy: Proxy, target: Target, addresses: Sequence[Address]) -> Target:
        """A proxy's own lookup could give another address than the one that was checked.

        So it is told that address, but on the web's ports, where proxies decide by the name.
        """
        takes_names = proxy.scheme not in ("socks4", "socks5")
        if not addresses or (
            takes_names and (target.port in WEB_PORTS or self._gate.rules.is_named(target))
        ):
            return target
        return Target(str(min(addresses, key=lambda each: each.version)), target.port)

    @cached_property
    def _trust(self) -> HostTrust:
        from chimera.network.http.trust import HostTrust

        trust = HostTrust(self._proxies.environ)
        trust.read()
        return trust


def _unreachable(whom: str, error: OSError) -> UnreachableError:
    if isinstance(error, TimeoutError):
        return UnreachableError(errno.ETIMEDOUT, f"{whom} did not answer in {PATIENCE} s")
    number = error.errno if error.errno and error.errno > 0 else errno.EHOSTUNREACH
    return UnreachableError(number, f"cannot reach {whom}: {error.strerror}")


async def connected(line: socket.socket, address: tuple[str, int]) -> socket.socket:
    """Closes `line` if it fails. A near server has answered before the first look."""
    try:
        line.setblocking(False)
        line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        number = line.connect_ex(address)
        number = line.connect_ex(address) if number == errno.EINPROGRESS else number
        if number == errno.EALREADY:
            await sniffing.ready(writable=line)
            number = line.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))
    except BaseException:
        line.close()
        raise
    return line


async def _connect(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    line = await connected(socket.socket(family), (str(address), port))
    line.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return line


async def _first_to_accept(addresses: Sequence[Address], port: int) -> socket.socket:
    if len(addresses) == 1:
        return await _connect(addresses[0], port)
    if addresses is _LOOPBACK:  # A refusal comes at once there, so nothing is gained by a race.
        with suppress(ConnectionRefusedError):
            return await _connect(addresses[0], port)
    waiting = list(addresses)
    tried: list[asyncio.Task[socket.socket]] = []
    winner = None
    try:
        while waiting or not all(each.done() for each in tried):
            if waiting:
                tried.append(asyncio.create_task(_connect(waiting.pop(0), port)))
            await asyncio.wait(
                [each for each in tried if not each.done()],
                timeout=_NEXT_ADDRESS_AFTER if waiting else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            if winner := next((t for t in tried if t.done() and not t.exception()), None):
                return winner.result()
        raise (tried and tried[0].exception()) or OSError(errno.EHOSTUNREACH, "it has no address")
    finally:
        for each in tried:
            if each is not winner and not each.cancel() and not each.exception():
                each.result().close()
