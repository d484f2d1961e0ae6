"""Takes each connect of a guest's, and refuses it or connects that socket to the TCP proxy.

The guest's socket only ever reaches one listener on loopback. Its source port tells which connect
an accepted connection belongs to, so there is no address in the guest's memory to swap.
"""

import asyncio
import errno
import os
import socket
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress

from chimera.network import dns, nameserver, rules, sockets
from chimera.network.enforcer import Enforcer
from chimera.network.rules import Denied
from chimera.network.sockets import LOOPBACK, GuestSocket, fail
from chimera.network.tcp import relay
from chimera.network.tcp.handshake import DeferredHandshake
from chimera.network.tcp.loopback import HostPorts, Loopback, SimulatedLoopback
from chimera.network.tcp.proxy import TcpConnection, TcpProxy
from chimera.network.tcp.publishing import PortPublisher
from chimera.network.udp import UdpForwarder
from chimera.policy.hosts import LOCALHOST, Address, Target

MAX_CONNECTIONS = 2048
"""At a time, in both directions together."""
MAX_RESOLVERS = 512
# For so many seconds a connect waits for the server's answer, and after that it is in progress.
# A program that did not mean to wait is held up only for a server that is near.
_BLOCKING_WAIT, _NEAR_WAIT = 1.0, 0.05
_ACCEPT_TIMEOUT = 10
_MAX_PEERS = 4 * MAX_CONNECTIONS
_TOO_MANY = Denied(f"the limit of {MAX_CONNECTIONS:,} connections")
_End = tuple[str, int]
"""The address and the port of a guest's socket."""
_NAME_SERVER = TcpConnection(Target(LOCALHOST, dns.PORT), None)


class ConnectBroker:
    """Answers guests' connect, bind and listen. It implements the engines' `NetworkHooks`."""

    _publisher: PortPublisher

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        enforcer: Enforcer,
        server: nameserver.NameServer,
        tcp_proxy: TcpProxy,
        loopback: Loopback,
        listener: socket.socket,
    ) -> None:
        """`listener` listens on the guests' 127.0.0.1."""
        self._loop, self._enforcer = loop, enforcer
        self._nameserver, self._tcp_proxy = server, tcp_proxy
        self._loopback, self._listener, self._port = loopback, listener, listener.getsockname()[1]
        self._expected: dict[_End, asyncio.Future[socket.socket]] = {}
        self._peers: dict[int, bytes] = {}
        """What each socket was to connect to, by inode."""
        self._connections: dict[asyncio.Task[object], TcpConnection] = {}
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
        self._loop.add_reader(self._listener.fileno(), self._accept)
        self._publisher = PortPublisher(self._enforcer, self._accept_published, published, say)
        if raw:
            self._datagrams = UdpForwarder(self._enforcer, self._decide_datagrams, raw)

    def _submit(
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

        self._loop.call_soon_threadsafe(lambda: self._enforcer.spawn(run()))

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        self._submit(fd, done, lambda guest: self._connect(guest, address, pid))

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        async def act(guest: GuestSocket) -> None:
            self._simulated().bind(guest, address)

        self._submit(fd, done, act)

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None:
        async def act(guest: GuestSocket) -> None:
            limit = backlog if 0 <= backlog < 1 << 31 else socket.SOMAXCONN
            if guest_listener := self._loopback.listen(guest, limit):
                self._publisher.add(guest_listener)

        self._submit(fd, done, act)

    def _simulated(self) -> SimulatedLoopback:
        if not isinstance(self._loopback, SimulatedLoopback):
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
        self._enforcer.supervisor.make_room(theirs.fileno())
        ours.setblocking(False)
        version = 6 if family == socket.AF_INET6 else 4
        mark = b":" if self._enforcer.rules.has_allowlist else b"+"
        theirs.bind(b"\0chimera-udp%d%s%s" % (version, mark, os.urandom(12).hex().encode()))
        self._resolvers.add(ours)

        def ended() -> None:
            self._resolvers.discard(ours)
            ours.close()

        self._loop.call_soon_threadsafe(self._nameserver.serve_datagrams, ours, ended)
        return theirs.detach()

    async def _connect(self, guest: GuestSocket, raw: bytes, pid: int) -> int:
        address, port = sockets.unpack_address(raw)
        is_local = address.is_loopback or address.is_unspecified
        is_simulated = isinstance(self._loopback, SimulatedLoopback)
        if not is_simulated and address in sockets.OWN:
            return guest.connect(raw)
        if not guest.is_tcp:
            return await self._connect_datagrams(guest, raw, pid)
        if int.from_bytes(raw[:2], "little") != guest.family:
            return -errno.EAFNOSUPPORT
        if not guest.is_idle:  # The kernel says how far it has come, whatever the address.
            return guest.connect(sockets.pack_address(guest.family, LOOPBACK, self._port))
        self._peers.pop(guest.inode, None)
        target = Target(LOCALHOST if address.is_unspecified else rules.host_of(address), port)
        if target == _NAME_SERVER.target:
            return self._connect_now(guest, raw, _NAME_SERVER)
        # Unless the user has opened the host's port, a guest's own server comes first.
        if is_local and self._enforcer.rules.check_datagram(target):
            result = self._loopback.connect(guest, raw)
            if result != -errno.ECONNREFUSED:
                self._remember(guest.inode, _as_peer(guest, raw) if is_simulated else b"")
                return result
            if self._publisher.has(port) or port not in self._host_ports:
                return result
        target, chosen = self._target_for(address, target)
        if not await self._enforcer.admit(target, pid, is_routine=is_local):
            return -errno.ECONNREFUSED if is_local else -errno.EACCES
        if self._count >= MAX_CONNECTIONS:
            await self._enforcer.appeal(str(target), _TOO_MANY, pid, may_ask=False, is_routine=True)
            return -errno.ECONNREFUSED
        self._count += 1
        try:
            connection = await self._open_connection(guest, target, pid, chosen)
            if connection.dialing and not connection.dialing.done():
                return await self._connect_deferred(guest, raw, connection)
            return self._connect_now(guest, raw, connection)
        finally:
            self._count -= 1

    def _target_for(self, address: Address, literal: Target) -> tuple[Target, Address | None]:
        """What a guest means by an address, and that address if it is a name's real one."""
        if name := self._nameserver.name_of(address):
            return Target(name, literal.port), None
        in_force = self._enforcer.rules
        named = [Target(name, literal.port) for name in self._nameserver.names_at(address)]
        is_local = address.is_loopback or address.is_unspecified
        if is_local and not in_force.check_connect(literal):
            return literal, None
        for target in named:  # Settings may name a mirror even on loopback.
            is_closed = is_local and in_force.check_connect(target)
            if not (is_closed or in_force.check_address(target, address)):
                return target, address
        if named and not is_local and in_force.check_connect(literal):
            return named[0], address
        return literal, None

    async def _connect_datagrams(self, guest: GuestSocket, raw: bytes, pid: int) -> int:
        """It sends nothing. Programs do it to sort addresses, and to learn their own."""
        address, port = sockets.unpack_address(raw)
        if isinstance(self._loopback, SimulatedLoopback):
            return -errno.ENETUNREACH
        if not sockets.is_inside(address) and not self._nameserver.name_of(address):
            if self._datagrams is None and self._enforcer.rules.has_allowlist:
                target = Target(rules.host_of(address), port)
                subject = f"{target} over UDP"
                denied = self._enforcer.rules.check_connect(target) or Denied("default")
                await self._enforcer.appeal(subject, denied, pid, may_ask=False, is_routine=True)
            elif address.version == 6:  # Where the host has no route for it, IPv4 is to come first.
                with socket.socket(socket.AF_INET6, socket.SOCK_DGRAM) as probe:
                    probe.connect((str(address), port))
        return guest.connect(raw)

    async def _decide_datagrams(self, address: Address, port: int) -> Address | None:
        target, _ = self._target_for(address, Target(rules.host_of(address), port))
        real = None if self._nameserver.name_of(address) else address
        subject = f"{target} over UDP" if port else f"{target.host} by ping"
        try:
            verdict = await self._tcp_proxy.admit_datagrams(target, real)
        except OSError:
            return None
        if not isinstance(verdict, Denied):
            self._enforcer.log_connect(target, None, protocol="udp" if port else "icmp")
            return verdict
        if verdict.allow and not port:  # No rule names ping.
            verdict = Denied(verdict.rule, "--net host")
        await self._enforcer.appeal(subject, verdict, None, may_ask=False, is_routine=True)
        return None

    async def _open_connection(
        self, guest: GuestSocket, target: Target, pid: int, chosen: Address | None
    ) -> TcpConnection:
        connection = None
        try:
            connection = await self._tcp_proxy.open(target, pid, chosen)
            wait = _NEAR_WAIT if connection.is_near else 0
            if os.get_blocking(guest.fd):
                wait = _BLOCKING_WAIT
            if connection.dialing:
                await asyncio.sleep(
                    0
                )  # One iteration of the loop is enough for a server on this host.
                if wait and not connection.dialing.done():
                    await asyncio.wait([connection.dialing], timeout=wait)
                if connection.dialing.done():
                    connection.dialing.result()
        except BaseException as error:
            self._enforcer.log_failure(target, pid, error)
            if connection:
                connection.close_outbound()
            raise
        return connection

    def _remember(self, inode: int, peer: bytes) -> None:
        if peer:
            self._peers[inode] = peer
        if len(self._peers) > _MAX_PEERS:
            del self._peers[next(iter(self._peers))]

    def _connect_now(self, guest: GuestSocket, raw: bytes, connection: TcpConnection) -> int:
        result = guest.connect_loopback(self._port)
        if result not in (0, -errno.EINPROGRESS):
            connection.close_outbound()
            return result
        self._remember(guest.inode, _as_peer(guest, raw))
        if connection is not _NAME_SERVER:
            self._enforcer.log_connect(connection.target, connection.pid)
        end = guest.own_end
        arrival = self._expected[end] = self._loop.create_future()
        self._accept()
        self._begin(connection, self._serve(end, arrival, connection))
        return result

    async def _connect_deferred(
        self, guest: GuestSocket, raw: bytes, connection: TcpConnection
    ) -> int:
        """The server has yet to answer, so the guest's connect stays in progress."""
        try:
            handshake = await DeferredHandshake.make(self._loopback)
        except OSError:  # The guest then sees a failure only as a reset.
            return self._connect_now(guest, raw, connection)
        result = guest.connect_loopback(handshake.port)
        if result != -errno.EINPROGRESS:
            handshake.close()
            connection.close_outbound()
            return result
        self._enforcer.log_connect(connection.target, connection.pid)
        serving = self._serve_later(
            handshake, guest.own_end, guest.inode, _as_peer(guest, raw), connection
        )
        self._begin(connection, serving).add_done_callback(lambda _: handshake.close())
        return result

    async def _serve_later(
        self,
        handshake: DeferredHandshake,
        end: _End,
        inode: int,
        peer: bytes,
        connection: TcpConnection,
    ) -> None:
        assert connection.dialing
        try:
            await connection.dialing
        except OSError as error:
            self._enforcer.log_connect(connection.target, connection.pid, error=error.strerror)
            await handshake.refuse()
            return
        self._remember(inode, peer)
        with suppress(OSError):
            await self._serve_accepted(await handshake.complete(end), connection)

    def _begin(
        self, connection: TcpConnection, serving: Coroutine[None, None, None]
    ) -> asyncio.Task[object]:
        self._count += 1
        task = self._enforcer.spawn(serving)
        self._connections[task] = connection
        task.add_done_callback(self._served)
        return task

    def _served(self, task: asyncio.Task[object]) -> None:
        self._count -= 1
        self._connections.pop(task).close_outbound()

    def _accept(self) -> None:
        """On the host's network, any process could connect here."""
        try:
            guest, end = self._listener.accept()
        except OSError:
            return
        self._enforcer.supervisor.make_room(guest.fileno())
        arrival = self._expected.pop(end, None)
        if arrival is None or arrival.done():
            relay.reset(guest)
        else:
            guest.setblocking(False)
            arrival.set_result(guest)

    async def _serve(
        self, end: _End, arrival: asyncio.Future[socket.socket], connection: TcpConnection
    ) -> None:
        try:
            if not arrival.done():
                await asyncio.wait_for(arrival, _ACCEPT_TIMEOUT)
        except TimeoutError:
            self._expected.pop(end, None)
            return
        await self._serve_accepted(arrival.result(), connection)

    async def _serve_accepted(self, guest: socket.socket, connection: TcpConnection) -> None:
        with guest:
            try:
                if connection is _NAME_SERVER:
                    await self._nameserver.serve_stream(guest)
                elif connection.is_to_proxy:
                    from chimera.network.tcp.proxy_server import ProxyServer

                    name_of = self._nameserver.name_of
                    server = ProxyServer(guest, connection, self._enforcer, name_of)
                    await server.serve(self._tcp_proxy)
                else:
                    await self._tcp_proxy.serve(guest, connection)
            except BaseException as error:
                self._enforcer.log_failure(connection.target, connection.pid, error)
                relay.reset(guest)
                connection.close_outbound(relay.reset)
                if not isinstance(error, OSError):
                    raise

    def _accept_published(self, client: socket.socket, port: int, address: Address | None) -> None:
        self._enforcer.supervisor.make_room(client.fileno())
        if self._count >= MAX_CONNECTIONS:
            relay.reset(client)
        else:
            self._count += 1
            self._enforcer.spawn(self._forward_published(client, port, address))

    async def _forward_published(
        self, client: socket.socket, port: int, address: Address | None
    ) -> None:
        guest = None
        try:
            guest = await self._loopback.connect_from_host(port, address)
            self._enforcer.supervisor.log("connect", published=port)
            await self._tcp_proxy.relay.join(guest, client)
        except OSError:
            for each in filter(None, (client, guest)):
                relay.reset(each)
        finally:
            self._count -= 1
            for each in filter(None, (client, guest)):
                each.close()

    def apply_rules(self, before: rules.Rules) -> None:
        """Cuts the connections that the rules allowed before, or left to the user, and now deny."""
        now = self._enforcer.rules
        if self._datagrams:
            self._datagrams.apply_rules()

        def verdicts(in_force: rules.Rules, connection: TcpConnection) -> list[Denied | None]:
            target = connection.target
            is_limited = in_force.download_queries(target) is not None
            return [
                in_force.check_connect(target),
                Denied("downloads only") if is_limited else None,
                *(in_force.check_address(target, each) for each in connection.addresses),
            ]

        for task, connection in self._connections.items():
            changes = zip(verdicts(before, connection), verdicts(now, connection), strict=True)
            if connection is not _NAME_SERVER and any(new and new != old for old, new in changes):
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
    return sockets.pack_address(guest.family, *sockets.unpack_address(raw))
