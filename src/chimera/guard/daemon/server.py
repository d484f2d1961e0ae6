"""The daemon's loop. It never waits for a client: a slow one's events stay in its ring."""

import os
import resource
import select
import signal
import socket
import stat
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from chimera import errors, text
from chimera.errors import ChimeraError, SetupError, UsageError
from chimera.guard import layout, protocol
from chimera.guard.daemon import quotas, requests
from chimera.guard.daemon.registry import GuardRegistry

MAX_CONNECTIONS_EACH = layout.MAX_SANDBOXES_EACH + 32
MAX_CONNECTIONS = 2 * layout.MAX_SANDBOXES

_CHUNK = 1 << 16
_SWEEP_EVERY = 1.0
_ACCEPTED_AT_ONCE = 64


class _DaemonConnection:
    """The buffers and the framing of one client's connection."""

    def __init__(self, sock: socket.socket, handler: requests.RequestHandler, account: int) -> None:
        self.sock, self.handler, self.account = sock, handler, account
        self._incoming, self._outgoing = bytearray(), bytearray()
        self.is_over = False

    def wanted(self) -> dict[int, int]:
        """Nothing more is taken on until all has been sent, which bounds what is held."""
        if self._outgoing:
            return {self.sock.fileno(): select.POLLOUT}
        subscriber = self.handler.subscriber
        fds = [self.sock.fileno(), *([subscriber.ring.fd] if subscriber else [])]
        return dict.fromkeys(fds, select.POLLIN)

    def serve(self) -> None:
        try:
            if not self._outgoing:
                self._read()
                self._forward(_CHUNK)
            if self._outgoing:
                del self._outgoing[: self.sock.send(self._outgoing[: 4 * _CHUNK])]
        except BlockingIOError:
            pass
        except OSError:
            self.is_over = True

    def _forward(self, limit: int) -> None:
        for record in self.handler.subscriber.ring.take(limit) if self.handler.subscriber else ():
            self._outgoing += protocol.frame(protocol.RECORD, record)

    def _read(self) -> None:
        try:
            chunk = self.sock.recv(_CHUNK)
        except BlockingIOError:
            return
        self._incoming += chunk
        self.is_over = not chunk
        try:
            taken = protocol.take(self._incoming, protocol.MAX_REQUEST)
            if taken and self._incoming:
                raise ValueError("a request has to wait for the reply to the last")
        except ValueError as error:
            self._outgoing += protocol.message({"error": str(error)})
            self.is_over = True
            return
        if taken:
            reply = self._answer(taken[1])  # Records that it forwards go first.
            self._outgoing += protocol.message(reply)

    def _answer(self, body: bytes) -> dict[str, Any]:
        try:
            reply = self.handler.answer(requests.parse(body))
            if "made" in reply:  # What was counted is in the ring by now, or is lost.
                self._forward(layout.AUDIT_RING)
            return reply
        except ChimeraError as error:
            return {"error": str(error)}
        except OSError as error:
            return {"error": f"it met an error: {error.strerror}"}


class GuardServer:
    """Polls the listener and the connections, and shares its time out among the users."""

    def __init__(self, registry: GuardRegistry, listener: socket.socket) -> None:
        self._registry, self._listener = registry, listener
        self._connections: list[_DaemonConnection] = []
        self._held: Counter[int] = Counter()
        self._budget = quotas.TimeBudget()

    def run(self, stop: int) -> None:
        """Until `stop` is readable."""
        swept = time.monotonic()
        while self._round(stop):
            if time.monotonic() > swept + _SWEEP_EVERY:
                self._registry.sweep(self._budget)
                swept = time.monotonic()
        while self._connections:
            self._drop(self._connections[0])

    def _round(self, stop: int) -> bool:
        """A user who is over the budget is left out until that is paid off."""
        now, worked = time.monotonic(), time.thread_time()
        waits = {account: self._budget.wait(account, now) for account in self._held}
        poll, owners = select.poll(), {}
        for connection in self._connections:
            if not waits[connection.account]:
                for fd, events in connection.wanted().items():
                    poll.register(fd, events)
                    owners[fd] = connection
        for fd in (stop, self._listener.fileno()):
            poll.register(fd, select.POLLIN)
        timeout = min([_SWEEP_EVERY, *filter(None, waits.values())])
        ready = [fd for fd, _ in poll.poll(timeout * 1000)]
        if stop in ready:
            return False
        due = dict.fromkeys(owners[fd] for fd in ready if fd in owners)
        polling = (time.thread_time() - worked) / max(len(due), 1)
        for connection in due:
            began = time.monotonic()
            if not self._budget.wait(connection.account, began):
                connection.serve()
                if connection.is_over:
                    self._drop(connection)
                self._budget.spend(connection.account, began - polling, time.monotonic())
        if self._listener.fileno() in ready:
            self._accept()
        return True

    def _accept(self) -> None:
        for _ in range(_ACCEPTED_AT_ONCE):
            began = time.monotonic()
            try:
                sock = self._listener.accept()[0]
            except OSError:
                return
            peer = protocol.peer_of(sock)
            account = quotas.account_of(peer.uid)
            self._admit(sock, peer, account)
            self._budget.spend(account, began, time.monotonic())

    def _admit(self, sock: socket.socket, peer: protocol.Peer, account: int) -> None:
        sock.setblocking(False)
        try:
            is_full = len(self._connections) >= MAX_CONNECTIONS
            is_full |= self._held[account] >= MAX_CONNECTIONS_EACH
            if is_full and account != quotas.ROOT:
                raise UsageError(
                    f"it takes at most {MAX_CONNECTIONS_EACH} connections from a user, and "
                    f"{MAX_CONNECTIONS:,} in all; stop some sandboxes"
                )
            self._registry.check_outside(peer.pid)
        except UsageError as error:
            with sock, suppress(OSError):
                sock.send(protocol.message({"error": str(error)}))
            return
        handler = requests.RequestHandler(self._registry, peer)
        self._connections.append(_DaemonConnection(sock, handler, account))
        self._held[account] += 1

    def _drop(self, connection: _DaemonConnection) -> None:
        self._connections.remove(connection)
        self._held[connection.account] -= 1
        connection.handler.leave()
        connection.sock.close()


def _listen(address: str) -> socket.socket:
    """The lock on the pins is held, so a socket that is there is a dead daemon's."""
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        os.makedirs(os.path.dirname(address) or ".", exist_ok=True)
        if os.path.lexists(address) and stat.S_ISSOCK(os.lstat(address).st_mode):
            os.unlink(address)
        os.umask(0o111)
        listener.bind(address)
        listener.listen(socket.SOMAXCONN)
    except OSError as error:
        listener.close()
        raise SetupError(errors.explain(error, f"listen at {text.show(address)}")) from None
    finally:
        os.umask(0o022)
    listener.setblocking(False)
    return listener


def _notify_systemd() -> None:
    if address := os.environ.get("NOTIFY_SOCKET"):
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sock:
            sock.sendto(b"READY=1", "\0" + address[1:] if address[0] == "@" else address)


def serve(say: Callable[[str], None]) -> None:
    """Until SIGTERM, SIGINT or SIGHUP."""
    if os.geteuid():
        raise SetupError("only root can load the guard's programs; run this with sudo")
    os.umask(0o022)
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    stop, signalled = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(signalled)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)
    address, registry = protocol.address(), GuardRegistry()
    try:
        with _listen(address) as listener:
            adopted = len(registry.sandboxes)
            again = f", and has adopted {_sandboxes(adopted)}" if adopted else ""
            say(f"the guard is listening at {text.show(address)}{again}")
            _notify_systemd()
            GuardServer(registry, listener).run(stop)
            os.unlink(address)
    finally:
        registry.close()
    if registry.sandboxes:
        say(f"the rules of {_sandboxes(len(registry.sandboxes))} stay in force")


def _sandboxes(count: int) -> str:
    return "1 sandbox" if count == 1 else f"{count} sandboxes"
