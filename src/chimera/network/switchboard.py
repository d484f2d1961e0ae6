"""Takes each connect of a guest's, and connects that socket to the relay or refuses.

The guest's socket only ever reaches one listener on loopback. Its source port tells which call an
accepted connection belongs to, so there is no address in the guest's memory to swap.
"""

from __future__ import annotations

import asyncio
import errno
import ipaddress
import os
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera.network import addresses, carrying, dns, names, relay, rules
from chimera.network.addresses import LOOPBACK, Borrowed, fail
from chimera.network.carrying import Call, Carrier
from chimera.network.loopback import HostPorts, Loopback, Simulated
from chimera.network.outside import RefusedError, UnreachableError
from chimera.network.rules import Denied
from chimera.policy.hosts import LOCALHOST, Address, Target

if TYPE_CHECKING:
    from chimera.network.gate import Gate

MOST_CONNECTIONS = 2048
"""At a time, in both directions together."""
MOST_RESOLVERS = 512
# For so many seconds a connect waits for the server's answer, so that it fails as it would
# natively. A program that did not mean to wait is held up only for a server that is near.
_BLOCKING_WAIT, _NEAR_WAIT = 1.0, 0.05
_TO_ARRIVE = 10
_MOST_PEERS = 4 * MOST_CONNECTIONS
_TOO_MANY = Denied(f"the limit of {MOST_CONNECTIONS:,} connections")
_OWN = frozenset(map(ipaddress.ip_address, names.OWN_ADDRESSES))
_NAME_SERVER = Call(Target(LOCALHOST, dns.PORT), None)


class Switchboard:
    """It fulfils `plan.Switchboard`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        gate: Gate,
        server: names.NameServer,
        carrier: Carrier,
        loopback: Loopback,
        door: socket.socket,
    ) -> None:
        """`door` listens on the guests' 127.0.0.1."""
        self._loop, self._gate, self._names, self._carrier = loop, gate, server, carrier
        self._loopback, self._door, self._port = loopback, door, door.getsockname()[1]
        self._expected: dict[tuple[str, int], asyncio.Future[socket.socket]] = {}
        self._peers: dict[int, bytes] = {}
        """What each socket was to connect to, by inode."""
        self._calls: dict[asyncio.Task[object], Call] = {}
        self._count = 0
        self._resolvers: set[socket.socket] = set()
        self._host_ports = HostPorts()

    def open(self, published: list[tuple[socket.socket, int]]) -> None:
        """In the network's thread, as all but the methods of the protocol are."""
        self._loop.add_reader(self._door.fileno(), self._accept)
        for door, port in published:
            self._gate.spawn(self._publish(door, port))

    def _take(
        self, fd: int, done: Callable[[int], None], act: Callable[[Borrowed], Awaitable[object]]
    ) -> None:
        async def run() -> None:
            result: object = -errno.EIO
            try:
                with Borrowed(fd) as guest:
                    result = await act(guest)
            except OSError as error:
                result = -(error.errno or errno.EIO)
            finally:
                done(result if isinstance(result, int) else 0)

        self._loop.call_soon_threadsafe(lambda: self._gate.spawn(run()))

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        self._take(fd, done, lambda guest: self._connect(guest, address, pid))

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        async def act(guest: Borrowed) -> None:
            self._simulated().bind(guest, address)

        self._take(fd, done, act)

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None:
        async def act(guest: Borrowed) -> None:
            self._simulated().listen(guest, backlog)

        self._take(fd, done, act)

    def _simulated(self) -> Simulated:
        if not isinstance(self._loopback, Simulated):
            raise fail(errno.EPERM)
        return self._loopback

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        if of_peer:
            return self.peer(os.fstat(fd).st_ino)
        with Borrowed(os.dup(fd)) as guest:
            return self._simulated().address(guest)

    def peer(self, inode: int) -> bytes:
        return self._peers.get(inode, b"")

    def resolver(self, family: int) -> int:
        self._simulated()
        if len(self._resolvers) >= MOST_RESOLVERS:
            raise fail(errno.ENOBUFS)
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._gate.supervisor.make_room(theirs.fileno())
        ours.setblocking(False)
        version = 6 if family == socket.AF_INET6 else 4
        theirs.bind(b"\0chimera-udp%d:%s" % (version, os.urandom(12).hex().encode()))
        self._resolvers.add(ours)

        def ended() -> None:
            self._resolvers.discard(ours)
            ours.close()

        self._loop.call_soon_threadsafe(self._names.serve_datagrams, ours, ended)
        return theirs.detach()

    async def _connect(self, guest: Borrowed, raw: bytes, pid: int) -> int:
        address, port = addresses.read(raw)
        is_local = address.is_loopback or address.is_unspecified
        is_simulated = isinstance(self._loopback, Simulated)
        if not is_simulated and address in _OWN:
            return guest.connect(raw)
        if not guest.is_tcp:
            if not is_local and not self._names.name_of(address):  # getaddrinfo tries each.
                subject = f"{Target(rules.host_of(address), port)} over UDP"
                await self._gate.refuse(
                    subject, Denied("default"), pid, may_ask=False, is_routine=True
                )
            return -errno.ENETUNREACH if is_simulated else guest.connect(raw)
        if int.from_bytes(raw[:2], "little") != guest.family:
            return -errno.EAFNOSUPPORT
        if not guest.is_idle:  # The kernel says how far it has come, whatever the address.
            return guest.connect(addresses.spell(guest.family, LOOPBACK, self._port))
        self._peers.pop(guest.inode, None)
        target = Target(self._host_at(address), port)
        if target == _NAME_SERVER.target:
            return self._put_through(guest, raw, _NAME_SERVER)
        denied = self._gate.rules.for_target(target)
        if denied and is_local:
            result = self._loopback.connect(guest, raw)
            if result != -errno.ECONNREFUSED:
                self._remember(guest, raw if is_simulated else b"")
                return result
            if port not in self._host_ports:
                return result
        if denied and not await self._gate.refuse(str(target), denied, pid, is_routine=is_local):
            return -errno.ECONNREFUSED if is_local else -errno.EACCES
        if self._count >= MOST_CONNECTIONS:
            await self._gate.refuse(str(target), _TOO_MANY, pid, may_ask=False, is_routine=True)
            return -errno.ECONNREFUSED
        self._count += 1
        try:
            return self._put_through(guest, raw, await self._place(guest, target, pid))
        finally:
            self._count -= 1

    def _host_at(self, address: Address) -> str:
        if address.is_unspecified:
            return LOCALHOST
        return self._names.name_of(address) or rules.host_of(address)

    async def _place(self, guest: Borrowed, target: Target, pid: int) -> Call:
        call = None
        try:
            call = await self._carrier.place(target, pid)
            wait = _NEAR_WAIT * carrying.is_near(call)
            wait = _BLOCKING_WAIT if os.get_blocking(guest.fd) else wait
            if call.dialling:
                await asyncio.sleep(0)  # One turn of the loop is enough for a server on this host.
                if wait and not call.dialling.done():
                    await asyncio.wait([call.dialling], timeout=wait)
                if call.dialling.done():
                    call.dialling.result()
        except BaseException as error:
            if isinstance(error, UnreachableError) and not isinstance(error, RefusedError):
                self._log(target, pid, error=error.strerror)
            if call:
                call.hang_up()
            raise
        return call

    def _log(self, target: Target, pid: int | None, **details: object) -> None:
        self._gate.supervisor.log("connect", host=target.host, port=target.port, **details, pid=pid)

    def _remember(self, guest: Borrowed, raw: bytes) -> None:
        if raw:
            self._peers[guest.inode] = addresses.spell(guest.family, *addresses.read(raw))
        if len(self._peers) > _MOST_PEERS:
            del self._peers[next(iter(self._peers))]

    def _put_through(self, guest: Borrowed, raw: bytes, call: Call) -> int:
        result = addresses.result_of(lambda: guest.on_loopback(self._port))
        result = result or guest.connect(addresses.spell(guest.family, LOOPBACK, self._port))
        if result not in (0, -errno.EINPROGRESS):
            call.hang_up()
            return result
        self._remember(guest, raw)
        if call is not _NAME_SERVER:
            self._log(call.target, call.pid)
        end = guest.own_end
        arrival = self._expected[end] = self._loop.create_future()
        self._accept()
        self._count += 1
        task = self._gate.spawn(self._serve(end, arrival, call))
        self._calls[task] = call
        task.add_done_callback(self._served)
        return result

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
        self, end: tuple[str, int], arrival: asyncio.Future[socket.socket], call: Call
    ) -> None:
        try:
            if not arrival.done():
                await asyncio.wait_for(arrival, _TO_ARRIVE)
        except TimeoutError:
            self._expected.pop(end, None)
            return
        with arrival.result() as guest:
            try:
                if call is _NAME_SERVER:
                    await self._names.serve_stream(guest)
                else:
                    await self._carrier.carry(guest, call)
            except BaseException as error:
                if isinstance(error, UnreachableError) and not isinstance(error, RefusedError):
                    self._log(call.target, call.pid, error=error.strerror)
                relay.reset(guest)
                call.hang_up(relay.reset)
                if not isinstance(error, OSError):
                    raise

    async def _publish(self, door: socket.socket, port: int) -> None:
        while True:
            try:
                caller, _ = await self._loop.sock_accept(door)
            except OSError:  # out of descriptors
                await asyncio.sleep(0.1)
                continue
            self._gate.supervisor.make_room(caller.fileno())
            if self._count >= MOST_CONNECTIONS:
                relay.reset(caller)
            else:
                self._count += 1
                self._gate.spawn(self._let_in(caller, port))

    async def _let_in(self, caller: socket.socket, port: int) -> None:
        guest = None
        try:
            guest = await self._loopback.enter(port)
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

        def verdicts(by: rules.Rules, call: Call) -> list[Denied | None]:
            named = [by.for_address(call.target, each) for each in call.addresses]
            return [by.for_target(call.target), *named]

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
        self._loopback.close()
