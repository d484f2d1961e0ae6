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
from chimera.network import rules, sniffing
from chimera.network.enforcer import Enforcer, resolve_threadsafe
from chimera.network.outbound import tunnels
from chimera.network.proxies import MalformedProxy, Proxy, ProxyVariables
from chimera.network.sockets import Outbound, UnreachableError
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, WEB_PORTS, Address, Target

if TYPE_CHECKING:
    from chimera.network.http.trust import HostTrust

CONNECT_TIMEOUT = 30
"""In seconds, for a server or a proxy to accept a connection."""
_NEXT_ADDRESS_AFTER = 0.25  # RFC 8305
_PROXIED_LOOKUP_TIMEOUT = 1  # How long a lookup may take where it is only a check.
_FALLBACK_TIMEOUT = 5
_CACHE_SECONDS, _MISS_CACHE_SECONDS = 30, 2
_MAX_CACHED, _MAX_LOOKUPS, _MAX_ADDRESSES = 4096, 32, 16
_LOOPBACK = (ipaddress.ip_address("127.0.0.1"), ipaddress.ip_address("::1"))


class Dialer:
    """Resolves names, checks their addresses, and connects directly or through a proxy."""

    def __init__(
        self, enforcer: Enforcer, proxies: ProxyVariables, is_ruled: Callable[[Target], bool]
    ) -> None:
        """`is_ruled` says whether there are HTTP rules for a target."""
        self._enforcer, self._proxies, self._is_ruled = enforcer, proxies, is_ruled
        self._cache: dict[str, tuple[float, asyncio.Future[Sequence[Address] | OSError]]] = {}
        self._lookups = asyncio.Semaphore(_MAX_LOOKUPS)
        self.log = enforcer.supervisor.log

    async def deny(
        self, kind: str, subject: str, rule: str, allow: str | None, pid: int | None
    ) -> bool:
        return await self._enforcer.supervisor.deny(kind, subject, rule=rule, allow=allow, pid=pid)

    async def look_up(self, name: str) -> Sequence[Address]:
        """For the name server. Behind a proxy, a name need not be known here."""
        if self._proxies.are_set and not self._proxies.bypasses(name):
            return ()
        return await self._addresses(name)

    async def _addresses(self, host: str) -> Sequence[Address]:
        if host == LOCALHOST:
            return _LOOPBACK
        if address := hosts.address_of(host):
            return [address]
        until, finding = self._cache.get(host, (0, None))
        if finding is None or until < time.monotonic():
            finding = self._enforcer.spawn(self._find(host))
            self._cache.pop(host, None)
            self._cache[host] = (time.monotonic() + _CACHE_SECONDS, finding)
            if len(self._cache) > _MAX_CACHED:
                del self._cache[next(iter(self._cache))]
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
                written = dict.fromkeys(str(row[4][0]).partition("%")[0] for row in rows)
                found = [a for a in map(hosts.address_of, written) if a][:_MAX_ADDRESSES]
            except OSError as error:
                found = error
            resolve_threadsafe(result, found)

        async with self._lookups:
            threading.Thread(target=ask, name="chimera-lookup", daemon=True).start()
            found = await result
        if isinstance(found, OSError) and not self._proxies.are_set and name in self._cache:
            self._cache[name] = (time.monotonic() + _MISS_CACHE_SECONDS, self._cache[name][1])
        return found

    async def check(
        self, target: Target, pid: int | None, *, plain_http: bool
    ) -> Sequence[Address]:
        """The addresses that an allowed target may be reached at. Raises UnreachableError."""
        has_proxy = self._proxies.for_target(target, plain_http=plain_http) is not None
        if hosts.is_address(target.host):
            return await self._addresses(target.host)
        timeout = CONNECT_TIMEOUT
        if has_proxy:
            timeout = _PROXIED_LOOKUP_TIMEOUT if target.port in WEB_PORTS else _FALLBACK_TIMEOUT
        try:
            async with asyncio.timeout(timeout):
                found = await self._addresses(target.host)
        except OSError as error:
            if has_proxy:
                if denied := self._enforcer.rules.check_unresolved(target):
                    await self._enforcer.appeal_or_raise(str(target), denied, pid)
                return ()
            why = f"cannot find {target.host}: {error.strerror or 'the lookup timed out'}"
            raise UnreachableError(errno.EHOSTUNREACH, why) from None
        verdicts = {address: self._verdict(target, address) for address in found}
        allowed = [address for address, denied in verdicts.items() if denied is None]
        refused = [(address, denied) for address, denied in verdicts.items() if denied]
        if refused and (has_proxy or not allowed):  # A proxy could pick any of them.
            address, denied = refused[0]
            await self._enforcer.appeal_or_raise(f"{target} at {address}", denied, pid)
            return [address]
        return allowed

    def _verdict(self, target: Target, address: Address) -> rules.Denied | None:
        """HTTP rules for an address are not to be dodged by a name that leads there."""
        meant = Target(rules.host_of(address), target.port)
        if self._is_ruled(meant) and not self._is_ruled(target):
            option = f"--allow-host {text.quote(str(meant))}"
            is_registry = self._enforcer.rules.download_queries(meant) is not None
            return rules.Denied("an HTTP rule for that address", option if is_registry else None)
        return self._enforcer.rules.check_address(target, address)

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
        proxy = self._proxies.for_target(target, plain_http=plain_http)
        kinds = {self._enforcer.rules.kind_of(each) for each in addresses or ()}
        if proxy is None or (kinds and kinds <= {rules.LOOPBACK, rules.OWN}):
            return await self._directly(target, addresses, CONNECT_TIMEOUT)
        # On other ports most clients know nothing of proxies, and most proxies take no CONNECT.
        may_go_directly = bool(addresses) and target.port not in WEB_PORTS
        if may_go_directly and (isinstance(proxy, MalformedProxy) or rules.PUBLIC not in kinds):
            with suppress(UnreachableError):
                return await self._directly(target, addresses, _FALLBACK_TIMEOUT)
        if isinstance(proxy, MalformedProxy):
            why = f"{proxy.variable} is no URL of an HTTP or SOCKS proxy; change or unset it"
            raise UnreachableError(errno.EHOSTUNREACH, f"cannot reach {target}: {why}")
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                return await self._through(proxy, target, addresses or (), plain_http=plain_http)
        except OSError as error:
            is_declined = isinstance(error, tunnels.DeclinedError) and not proxy.is_socks
            if proxy.is_optional or (may_go_directly and is_declined):
                with suppress(UnreachableError):
                    return await self._directly(target, addresses, _FALLBACK_TIMEOUT)
            raise _unreachable(f"the host's proxy, for {target}", error) from None

    async def _directly(
        self, target: Target, addresses: Sequence[Address] | None, timeout: float
    ) -> Outbound:
        try:
            async with asyncio.timeout(timeout):
                addresses = await self._addresses(target.host) if addresses is None else addresses
                return Outbound(await _first_to_accept(addresses, target.port))
        except OSError as error:
            raise _unreachable(str(target), error) from None

    async def _through(
        self, proxy: Proxy, target: Target, addresses: Sequence[Address], *, plain_http: bool
    ) -> Outbound:
        sock = await _first_to_accept(await self._addresses(proxy.host), proxy.target.port)
        if proxy.scheme == "https":
            sock = await tunnels.start_tls(sock, proxy.host, self._trust, self._enforcer)
        if plain_http and not proxy.is_socks:
            return Outbound(sock, proxy.headers)
        try:
            await tunnels.request(sock, proxy, self._target_for_proxy(proxy, target, addresses))
        except BaseException:
            sock.close()
            raise
        return Outbound(sock)

    def _target_for_proxy(
        self, proxy: Proxy, target: Target, addresses: Sequence[Address]
    ) -> Target:
        """A proxy's own lookup could give another address than the one that was checked.

        So it is given that address, but on the web's ports, where proxies decide by the name.
        """
        takes_names = proxy.scheme not in ("socks4", "socks5")
        if not addresses:
            return target
        if takes_names and (target.port in WEB_PORTS or self._enforcer.rules.is_named(target)):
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
        return UnreachableError(errno.ETIMEDOUT, f"{whom} did not answer in {CONNECT_TIMEOUT} s")
    number = error.errno if error.errno and error.errno > 0 else errno.EHOSTUNREACH
    return UnreachableError(number, f"cannot reach {whom}: {error.strerror}")


async def connected(sock: socket.socket, address: tuple[str, int]) -> socket.socket:
    """Closes `sock` if it fails. A near server has answered before the first look."""
    try:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        number = sock.connect_ex(address)
        number = sock.connect_ex(address) if number == errno.EINPROGRESS else number
        if number == errno.EALREADY:
            await sniffing.ready(writable=sock)
            number = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if number:
            raise OSError(number, os.strerror(number))
    except BaseException:
        sock.close()
        raise
    return sock


async def _connect(address: Address, port: int) -> socket.socket:
    family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
    sock = await connected(socket.socket(family), (str(address), port))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    return sock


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
