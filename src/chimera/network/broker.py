"""Takes each connect of a guest's, and connects that socket to the relay or refuses.

The guest's socket only ever reaches one listener on loopback. Its source port tells which call an
accepted connection belongs to, so there is no address in the guest's memory to swap.
"""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera.network import dns, nameserver, rules, sockets
from chimera.network.outbound.backend import AddressDeniedError, UnreachableError
from chimera.network.rules import Denied
from chimera.network.sockets import LOOPBACK, GuestSocket, fail
from chimera.network.tcp import proxy, relay
from chimera.network.tcp.handshake import Handshake
from chimera.network.tcp.loopback import HostPorts, Loopback, Simulated
from chimera.network.tcp.proxy import TcpConnection, TcpProxy
from chimera.network.tcp.publishing import Publisher
from chimera.network.udp import UdpForwarder
from chimera.policy.hosts import LOCALHOST, Address, Target

if TYPE_CHECKING:
    from chimera.network.enforcer import Enforcer

MAX_CONNECTIONS = 2048
"""At a time, in both directions together."""
MAX_RESOLVERS = 512
# For so many seconds a connect waits for the server's answer, and after that it is in progress.
# A program that did not mean to wait is held up only for a server that is near.
_BLOCKING_WAIT, _NEAR_WAIT = 1.0, 0.05
_TO_ARRIVE = 10
_MAX_PEERS = 4 * MAX_CONNECTIONS
_TOO_MANY = Denied(f"the limit of {MAX_CONNECTIONS:,} connections")
_NAME_SERVER = TcpConnection(Target(LOCALHOST, dns.PORT), None)


class ConnectBroker:
    """It fulfils `plan.Switchboard`."""

    _publisher: Publisher

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        gate: Enforcer,
        server: nameserver.NameServer,
        carrier: TcpProxy,
        loopback: Loopback,
        door: socket.socket,
    ) -> None:
        """`door` listens on the guests' 127.0.0.1."""
        self._loop, self._gate, self._names, self._carrier = loop, gate, server, carrier
        self._loopback, self._door, self._port = loopback, door, door.getsockname()[1]
        self._expected: dict[tuple[str, int], asyncio.Future[socket.socket]] = {}
        self._peers: dict[int, bytes] = {}
        """What each socket was to connect to, by inode."""
        self._calls: dict[asyncio.Task[object], TcpConnection] = {}
        self._count = 0
        self._resolvers: set[socket.socket] = set()
        self._host_ports = HostPorts()
        self._datagrams: UdpForwarder | None = None

    def open(
        self,
        published: list[tuple[socket.socket, int]],
        raw: Mapping[str, socket.socket],
        say: Callable[[str], None],
    ) -> None:
        """In the network's thread, as all but the methods of the protocol are."""
        self._loop.add_reader(self._door.fileno(), self._accept)
        self._publisher = Publisher(self._gate, self._take_caller, published, say)
        if raw:
            self._datagrams = UdpForwarder(self._gate, self._decide_datagrams, raw)

    def _take(
        self, fd: int, done: Callable[[int], None], act: Callable[[GuestSocket], Awaitable[object]]
    ) -> None:
        async def run() -> None:
            result: object = -errno.EIO
            try:
                with GuestSocket(fd) as guest:
                    result = await act(guest)
            except OSError as error:
                result = -(error.errno or errno.EIO)
            finally:
                done(result if isinstance(result, int) else 0)

        self._loop.call_soon_threadsafe(lambda: self._gate.spawn(run()))

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        self._take(fd, done, lambda guest: self._connect(guest, address, pid))

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        async def act(guest: GuestSocket) -> None:
            self._simulated().bind(guest, address)

        self._take(fd, done, act)

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None:
        async def act(guest: GuestSocket) -> None:
            most = backlog if 0 <= backlog < 1 << 31 else socket.SOMAXCONN
            if listener := self._loopback.listen(guest, most):
                self._publisher.add(listener)

        self._take(fd, done, act)

    def _simulated(self) -> Simulated:
        if not isinstance(self._loopback, Simulated):
            raise fail(errno.EPERM)
        return self._loopback

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        if of_peer:
            return self.peer(os.fstat(fd).st_ino)
        with GuestSocket(os.dup(fd)) as guest:
            return self._simulated().address(guest)

    def peer(self, inode: int) -> bytes:
        return self._peers.get(inode, b"")

    def resolver(self, family: int) -> int:
        self._simulated()
        if len(self._resolvers) >= MAX_RESOLVERS:
            raise fail(errno.ENOBUFS)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._gate.supervisor.make_room(theirs.fileno())
        ours.setblocking(False)
        version = 6 if family == socket.AF_INET6 else 4
        mark = b":" if self._gate.rules.is_closed else b"+"
        theirs.bind(b"\0chimera-udp%d%s%s" % (version, mark, os.urandom(12).hex().encode()))
        self._resolvers.add(ours)

        def ended() -> None:
            self._resolvers.discard(ours)
            ours.close()

        self._loop.call_soon_threadsafe(self._names.serve_datagrams, ours, ended)
        return theirs.detach()

    async def _connect(self, guest: GuestSocket, raw: bytes, pid: int) -> int:
        address, port = sockets.read(raw)
        is_local = address.is_loopback or address.is_unspecified
        is_simulated = isinstance(self._loopback, Simulated)
        if not is_simulated and address in sockets.OWN:
            return guest.connect(raw)
        if not guest.is_tcp:
            return await self._connect_datagrams(guest, raw, pid)
        if int.from_bytes(raw[:2], "little") != guest.family:
            return -errno.EAFNOSUPPORT
        if not guest.is_idle:  # The kernel says how far it has come, whatever the address.
            return guest.connect(sockets.spell(guest.family, LOOPBACK, self._port))
        self._peers.pop(guest.inode, None)
        target = Target(LOCALHOST if address.is_unspecified else rules.host_of(address), port)
        if target == _NAME_SERVER.target:
            return self._put_through(guest, raw, _NAME_SERVER)
        # Unless the user has opened the host's port, a guest's own server comes first.
        if is_local and self._gate.rules.for_datagram(target):
            result = self._loopback.connect(guest, raw)
            if result != -errno.ECONNREFUSED:
                self._remember(guest.inode, _as_peer(guest, raw) if is_simulated else b"")
                return result
            if self._publisher.has(port) or port not in self._host_ports:
                return result
        target, chosen = self._meant(address, target)
        denied = self._gate.rules.for_target(target)
        if denied and not await self._gate.refuse(str(target), denied, pid, is_routine=is_local):
            return -errno.ECONNREFUSED if is_local else -errno.EACCES
        if self._count >= MAX_CONNECTIONS:
            await self._gate.refuse(str(target), _TOO_MANY, pid, may_ask=False, is_routine=True)
            return -errno.ECONNREFUSED
        self._count += 1
        try:
            call = await self._place(guest, target, pid, chosen)
            if call.dialling and not call.dialling.done():
                return await self._put_off(guest, raw, call)
            return self._put_through(guest, raw, call)
        finally:
            self._count -= 1

    def _meant(self, address: Address, literal: Target) -> tuple[Target, Address | None]:
        """What a guest means by an address, and that address if it is a name's real one."""
        if name := self._names.name_of(address):
            return Target(name, literal.port), None
        by = self._gate.rules
        named = [Target(name, literal.port) for name in self._names.names_at(address)]
        if address.is_loopback or address.is_unspecified:  # Settings may name a mirror there.
            if not by.for_target(literal):
                return literal, None
            named = [t for t in named if not (by.for_target(t) or by.for_address(t, address))]
        if target := next((each for each in named if not by.for_address(each, address)), None):
            return target, address
        return (named[0], address) if named and by.for_target(literal) else (literal, None)

    async def _connect_datagrams(self, guest: GuestSocket, raw: bytes, pid: int) -> int:
        """It sends nothing. Programs do it to sort addresses, and to learn their own."""
        address, port = sockets.read(raw)
        if isinstance(self._loopback, Simulated):
            return -errno.ENETUNREACH
        if not sockets.is_inside(address) and not self._names.name_of(address):
            if self._datagrams is None and self._gate.rules.is_closed:
                subject = f"{Target(rules.host_of(address), port)} over UDP"
                denied = self._gate.rules.for_target(Target(rules.host_of(address), port))
                await self._gate.refuse(
                    subject, denied or Denied("default"), pid, may_ask=False, is_routine=True
                )
            elif address.version == 6:  # Where the host has no route for it, IPv4 is to come first.
                with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
                    probe.connect((str(address), port))
        return guest.connect(raw)

    async def _decide_datagrams(self, address: Address, port: int) -> Address | None:
        target, _ = self._meant(address, Target(rules.host_of(address), port))
        real = None if self._names.name_of(address) else address
        subject = f"{target} over UDP" if port else f"{target.host} by ping"
        try:
            verdict = await self._carrier.admit_datagrams(target, real)
        except OSError:
            return None
        if not isinstance(verdict, Denied):
            self._log(target, None, protocol="udp" if port else "icmp")
            return verdict
        if verdict.allow and not port:  # No rule names ping.
            verdict = Denied(verdict.rule, "--net host")
        await self._gate.refuse(subject, verdict, None, may_ask=False, is_routine=True)
        return None

    async def _place(
        self, guest: GuestSocket, target: Target, pid: int, chosen: Address | None
    ) -> TcpConnection:
        call = None
        try:
            call = await self._carrier.place(target, pid, chosen)
            wait = _NEAR_WAIT * proxy.is_near(call)
            wait = _BLOCKING_WAIT if os.get_blocking(guest.fd) else wait
            if call.dialling:
                await asyncio.sleep(0)  # One turn of the loop is enough for a server on this host.
                if wait and not call.dialling.done():
                    await asyncio.wait([call.dialling], timeout=wait)
                if call.dialling.done():
                    call.dialling.result()
        except BaseException as error:
            if isinstance(error, UnreachableError) and not isinstance(error, AddressDeniedError):
                self._log(target, pid, error=error.strerror)
            if call:
                call.hang_up()
            raise
        return call

    def _log(self, target: Target, pid: int | None, **details: object) -> None:
        self._gate.supervisor.log("connect", host=target.host, port=target.port, **details, pid=pid)

    def _remember(self, inode: int, peer: bytes) -> None:
        if peer:
            self._peers[inode] = peer
        if len(self._peers) > _MAX_PEERS:
            del self._peers[next(iter(self._peers))]

    def _put_through(self, guest: GuestSocket, raw: bytes, call: TcpConnection) -> int:
        result = sockets.result_of(lambda: guest.on_loopback(self._port))
        result = result or guest.connect(sockets.spell(guest.family, LOOPBACK, self._port))
        if result not in (0, -errno.EINPROGRESS):
            call.hang_up()
            return result
        self._remember(guest.inode, _as_peer(guest, raw))
        if call is not _NAME_SERVER:
            self._log(call.target, call.pid)
        end = guest.own_end
        arrival = self._expected[end] = self._loop.create_future()
        self._accept()
        self._begin(call, self._serve(end, arrival, call))
        return result

    async def _put_off(self, guest: GuestSocket, raw: bytes, call: TcpConnection) -> int:
        """The server has yet to answer, so the guest's connect stays in progress."""
        try:
            handshake = await Handshake.make(self._loopback)
        except OSError:  # The guest then sees a failure only as a reset.
            return self._put_through(guest, raw, call)
        result = sockets.result_of(lambda: guest.on_loopback(handshake.port))
        result = result or guest.connect(sockets.spell(guest.family, LOOPBACK, handshake.port))
        if result != -errno.EINPROGRESS:
            handshake.close()
            call.hang_up()
            return result
        self._log(call.target, call.pid)
        serving = self._serve_later(
            handshake, guest.own_end, guest.inode, _as_peer(guest, raw), call
        )
        self._begin(call, serving).add_done_callback(lambda _: handshake.close())
        return result

    async def _serve_later(
        self,
        handshake: Handshake,
        end: tuple[str, int],
        inode: int,
        peer: bytes,
        call: TcpConnection,
    ) -> None:
        assert call.dialling
        try:
            await call.dialling
        except OSError as error:
            self._log(call.target, call.pid, error=error.strerror)
            await handshake.refuse()
            return
        self._remember(inode, peer)
        with suppress(OSError):
            await self._carry(await handshake.complete(end), call)

    def _begin(
        self, call: TcpConnection, serving: Coroutine[None, None, None]
    ) -> asyncio.Task[object]:
        self._count += 1
        task = self._gate.spawn(serving)
        self._calls[task] = call
        task.add_done_callback(self._served)
        return task

    def _served(self, task: asyncio.Task[object]) -> None:
        self._count -= 1
        self._calls.pop(task).hang_up()

    def _accept(self) -> None:
        """On the host's network, any process could connect here."""
        try:
            guest, end = self._door.accept()
        except OSError:
            return
        self._gate.supervisor.make_room(guest.fileno())
        arrival = self._expected.pop(end, None)
        if arrival is None or arrival.done():
            relay.reset(guest)
        else:
            guest.setblocking(False)
            arrival.set_result(guest)

    async def _serve(
        self, end: tuple[str, int], arrival: asyncio.Future[socket.socket], call: TcpConnection
    ) -> None:
        try:
            if not arrival.done():
                await asyncio.wait_for(arrival, _TO_ARRIVE)
        except TimeoutError:
            self._expected.pop(end, None)
            return
        await self._carry(arrival.result(), call)

    async def _carry(self, guest: socket.socket, call: TcpConnection) -> None:
        with guest:
            try:
                if call is _NAME_SERVER:
                    await self._names.serve_stream(guest)
                else:
                    await self._carrier.carry(guest, call)
            except BaseException as error:
                if isinstance(error, UnreachableError) and not isinstance(
                    error, AddressDeniedError
                ):
                    self._log(call.target, call.pid, error=error.strerror)
                relay.reset(guest)
                call.hang_up(relay.reset)
                if not isinstance(error, OSError):
                    raise

    def _take_caller(self, caller: socket.socket, port: int, address: Address | None) -> None:
        self._gate.supervisor.make_room(caller.fileno())
        if self._count >= MAX_CONNECTIONS:
            relay.reset(caller)
        else:
            self._count += 1
            self._gate.spawn(self._let_in(caller, port, address))

    async def _let_in(self, caller: socket.socket, port: int, address: Address | None) -> None:
        guest = None
        try:
            guest = await self._loopback.enter(port, address)
            self._gate.supervisor.log("connect", published=port)
            await self._carrier.relay.join(guest, caller)
        except OSError:
            for each in filter(None, (caller, guest)):
                relay.reset(each)
        finally:
            self._count -= 1
            for each in filter(None, (caller, guest)):
                each.close()

    def review(self, before: rules.Rules) -> None:
        """Cuts the connections that the rules allowed before, or left to the user, and now deny."""
        now = self._gate.rules
        if self._datagrams:
            self._datagrams.review()

        def verdicts(by: rules.Rules, call: TcpConnection) -> list[Denied | None]:
            named = [by.for_address(call.target, each) for each in call.addresses]
            is_limited = by.download_queries(call.target) is not None
            return [
                by.for_target(call.target),
                Denied("downloads only") if is_limited else None,
                *named,
            ]

        for task, call in self._calls.items():
            changes = zip(verdicts(before, call), verdicts(now, call), strict=True)
            if call is not _NAME_SERVER and any(new and new != old for old, new in changes):
                task.cancel()

    def close(self) -> None:
        for each in list(self._resolvers):
            each.close()
        for arrival in self._expected.values():
            with suppress(asyncio.InvalidStateError, asyncio.CancelledError):
                arrival.result().close()
        self._publisher.close()
        if self._datagrams:
            self._datagrams.close()
        self._loopback.close()


def _as_peer(guest: GuestSocket, raw: bytes) -> bytes:
    return sockets.spell(guest.family, *sockets.read(raw))
