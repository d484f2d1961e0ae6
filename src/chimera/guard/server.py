"""The daemon's loop. It never waits for a client: a slow one's events stay in its ring."""

from __future__ import annotations

import os
import resource
import select
import signal
import socket
import stat
import time
from collections.abc import Callable
from typing import Any

from chimera import errors, text
from chimera.errors import ChimeraError, SetupError, UsageError
from chimera.guard import layout, protocol, requests
from chimera.guard.registry import Registry

MOST_CONNECTIONS_EACH = layout.MOST_SANDBOXES_EACH + 32
MOST_CONNECTIONS = 2 * layout.MOST_SANDBOXES

_CHUNK = 1 << 16
_SWEEP_EVERY = 1.0
# A user's requests may take this share of the daemon's time, after so many seconds in one go.
_SHARE, _BURST = 0.5, 30.0
_ALWAYS_TAKEN = ("resume", "sync", "release")


class Budget:
    """Root has none."""

    def __init__(self) -> None:
        self._paid_off: dict[int, float] = {}

    def spend(self, uid: int, began: float, now: float) -> None:
        self._paid_off[uid] = max(self._paid_off.get(uid, 0), began) + (now - began) / _SHARE

    def check(self, uid: int, now: float) -> None:
        if uid and self._paid_off.get(uid, 0) > now + _BURST:
            raise UsageError("you have kept it too busy; try again in a few seconds")


class _Connection:
    def __init__(self, link: socket.socket, caller: requests.Caller, budget: Budget) -> None:
        self.link, self.caller, self._budget = link, caller, budget
        self._incoming, self._outgoing = bytearray(), bytearray()
        self.is_over = False

    def wanted(self) -> dict[int, int]:
        """Nothing more is taken on until all has been sent, which bounds what is held."""
        if self._outgoing:
            return {self.link.fileno(): select.POLLOUT}
        follower = self.caller.follower
        fds = [self.link.fileno(), *([follower.ring.fd] if follower else [])]
        return dict.fromkeys(fds, select.POLLIN)

    def turn(self) -> None:
        try:
            if not self._outgoing:
                self._read()
                self._forward(_CHUNK)
            if self._outgoing:
                del self._outgoing[: self.link.send(self._outgoing[: 4 * _CHUNK])]
        except BlockingIOError:
            pass
        except OSError:
            self.is_over = True

    def _forward(self, room: int) -> None:
        for record in self.caller.follower.ring.take(room) if self.caller.follower else ():
            self._outgoing += protocol.frame(protocol.RECORD, record)

    def _read(self) -> None:
        try:
            chunk = self.link.recv(_CHUNK)
        except BlockingIOError:
            return
        self._incoming += chunk
        self.is_over = not chunk
        try:
            taken = protocol.take(self._incoming, protocol.LONGEST_REQUEST)
            if taken and self._incoming:
                raise ValueError("a request has to wait for the reply to the last")
        except ValueError as error:
            self._outgoing += protocol.message({"error": str(error)})
            self.is_over = True
            return
        if taken:
            reply = self._answer(taken[1])
            self._outgoing += protocol.message(reply)

    def _answer(self, body: bytes) -> dict[str, Any]:
        uid, began = self.caller.peer.uid, time.monotonic()
        try:
            request = requests.parse(body)
            if request.get("do") not in _ALWAYS_TAKEN:
                self._budget.check(uid, began)
            reply = self.caller.answer(request)
            if "made" in reply:  # What was counted is in the ring by now, or is lost.
                self._forward(layout.AUDIT_RING)
            return reply
        except ChimeraError as error:
            return {"error": str(error)}
        except OSError as error:
            return {"error": f"it met an error: {error.strerror}"}
        finally:
            self._budget.spend(uid, began, time.monotonic())


class Server:
    def __init__(self, registry: Registry, door: socket.socket) -> None:
        self._registry, self._door = registry, door
        self._connections: list[_Connection] = []
        self._budget = Budget()

    def run(self, stop: int) -> None:
        """Until `stop` is readable."""
        swept = time.monotonic()
        while True:
            poll, owners = select.poll(), {}
            for connection in self._connections:
                for fd, events in connection.wanted().items():
                    poll.register(fd, events)
                    owners[fd] = connection
            for fd in (stop, self._door.fileno()):
                poll.register(fd, select.POLLIN)
            ready = [fd for fd, _ in poll.poll(_SWEEP_EVERY * 1000)]
            if stop in ready:
                break
            for connection in dict.fromkeys(owners[fd] for fd in ready if fd in owners):
                connection.turn()
                if connection.is_over:
                    self._drop(connection)
            if self._door.fileno() in ready:
                self._accept()
            if time.monotonic() > swept + _SWEEP_EVERY:
                self._registry.sweep()
                swept = time.monotonic()
        while self._connections:
            self._drop(self._connections[0])

    def _accept(self) -> None:
        try:
            link = self._door.accept()[0]
        except OSError:
            return
        link.setblocking(False)
        peer = protocol.peer_of(link)
        uids = [connection.caller.peer.uid for connection in self._connections]
        try:
            is_full = uids.count(peer.uid) >= MOST_CONNECTIONS_EACH or len(uids) >= MOST_CONNECTIONS
            if is_full and peer.uid:
                raise UsageError(
                    f"it takes at most {MOST_CONNECTIONS_EACH} connections from a user, and "
                    f"{MOST_CONNECTIONS:,} in all; stop some sandboxes"
                )
            self._registry.check_outside(peer.pid)
        except UsageError as error:
            with link:
                try:
                    link.send(protocol.message({"error": str(error)}))
                except OSError:
                    pass
            return
        caller = requests.Caller(self._registry, peer)
        self._connections.append(_Connection(link, caller, self._budget))

    def _drop(self, connection: _Connection) -> None:
        self._connections.remove(connection)
        connection.caller.leave()
        connection.link.close()


def _listen(address: str) -> socket.socket:
    """The lock on the pins is held, so a socket that is there is a dead daemon's."""
    door = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        os.makedirs(os.path.dirname(address) or ".", exist_ok=True)
        if os.path.lexists(address) and stat.S_ISSOCK(os.lstat(address).st_mode):
            os.unlink(address)
        os.umask(0o111)
        door.bind(address)
        door.listen(socket.SOMAXCONN)
    except OSError as error:
        door.close()
        raise SetupError(errors.explain(error, f"listen at {text.show(address)}")) from None
    finally:
        os.umask(0o022)
    door.setblocking(False)
    return door


def _tell_systemd() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as link:
            link.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)


def serve(say: Callable[[str], None]) -> None:
    """Until SIGTERM, SIGINT or SIGHUP."""
    if os.geteuid():
        raise SetupError("only root can load the guard's programs; run this with sudo")
    os.umask(0o022)
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    stop, signalled = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signalled)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    address, registry = protocol.address(), Registry()
    try:
        with _listen(address) as door:
            adopted = len(registry.sandboxes)
            again = f", and has adopted {_sandboxes(adopted)}" * bool(adopted)
            say(f"the guard is listening at {text.show(address)}{again}")
            _tell_systemd()
            Server(registry, door).run(stop)
            os.unlink(address)
    finally:
        registry.close()
    if registry.sandboxes:
        say(f"the rules of {_sandboxes(len(registry.sandboxes))} stay in force")


def _sandboxes(count: int) -> str:
    return f"{count} sandbox" + "es" * (count != 1)
