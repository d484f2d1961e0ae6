"""A sandbox's network as its supervisor sees it.

Loading the network's thread takes longer than starting a sandbox. So with no rule to check, that
waits for a guest's first connection, lookup, datagram or listening socket.
"""

from __future__ import annotations

import errno
import gc
import os
import socket
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from chimera.errors import ChimeraError, SetupError
from chimera.isolation import namespaces
from chimera.linux import abi, host, notify
from chimera.network import guest_settings, namespace

if TYPE_CHECKING:
    from chimera.events import EventLog
    from chimera.isolation.steps import SandboxSpec
    from chimera.linux.loop import Loop
    from chimera.network.broker import ConnectBroker
    from chimera.network.credentials.vault import Vault
    from chimera.policy.options import Policy
    from chimera.supervisor.denials import DenialHandler
    from chimera.supervisor.network_bridge import Keep, NetworkBridge

_CONNECT, _LISTEN = abi.SYSCALLS["connect"], abi.SYSCALLS["listen"]
_LONGEST_ADDRESS = 28


class LazyNetwork:
    """It fulfils `plan.Switchboard`."""

    _referee: Callable[[], DenialHandler]
    _events: EventLog
    _keep: Keep

    def __init__(
        self,
        loop: Loop,
        policy: Policy,
        given: Policy,
        say: Callable[[str], None],
        cwd: bytes,
    ) -> None:
        """`given` is the part of `policy` that was not stored. Raises ChimeraError."""
        self._loop, self._policy, self._given, self._say = loop, policy, given, say
        self._environ = dict(os.environb)
        self._cwd = cwd
        self._local_names = guest_settings.read_loopback_names()
        self._bridge: NetworkBridge | None = None
        self._board: ConnectBroker | None = None
        self._inside: dict[str, int] = {}
        """The sockets in the network namespace, until the network's thread takes them."""
        self._is_shared = self._has_failed = False
        self._is_open = True
        trusted = {}
        if not policy.has_default_network or policy.record or policy.agent:
            trusted = self._loaded().network.trusted
        self.provided = guest_settings.provided(self._local_names, trusted)

    def _loaded(self) -> NetworkBridge:
        if self._bridge is None:
            collects = gc.isenabled()
            gc.disable()  # A guest waits for these imports, which leave no garbage.
            try:
                from chimera.supervisor.network_bridge import NetworkBridge
            finally:
                if collects:
                    gc.enable()
            self._bridge = NetworkBridge(
                self._loop, self._policy, self._given, self._say, self._environ, self._cwd
            )
        return self._bridge

    def start(
        self, at: SandboxSpec, referee: Callable[[], DenialHandler], events: EventLog, keep: Keep
    ) -> None:
        self._referee, self._events, self._keep = referee, events, keep
        self._is_shared = namespaces.shares_network(at)
        if not self._is_shared:
            self._inside = dict(keep(namespace.basics(), []))
            optional = [namespace.low_ports(at.host.uid)]
            if self._bridge is None or self._bridge.network.may_send_datagrams:
                optional += namespace.datagram_routes(at.host.gid)
            for steps in filter(None, optional):
                try:
                    self._inside |= keep(steps, [])
                except SetupError:
                    pass
        if self._bridge:
            self._started()
        for name, fd in self._inside.items():
            if name != namespace.RELAY:  # Until it listens, it counts as hung up.
                self._loop.watch(fd, self._packet_came)

    def _started(self) -> ConnectBroker:
        if self._board is None:
            bridge = self._loaded()
            inside = self._take_sockets()
            self._board = bridge.start(
                self._referee(), self._events, self._keep, inside, self._local_names
            )
        return self._board

    def _take_sockets(self) -> dict[str, int]:
        inside, self._inside = self._inside, {}
        for fd in inside.values():
            self._loop.unwatch(fd)
        return inside

    def _running(self) -> ConnectBroker:
        """For a guest's call. If the network cannot start, the guest goes on without one."""
        if self._is_open and not self._has_failed:
            try:
                return self._started()
            except (ChimeraError, OSError) as error:
                self._has_failed = True
                self._say(f"the sandbox has no network: {error}; `--net host` gives it the host's")
                for fd in self._take_sockets().values():
                    os.close(fd)
        raise OSError(errno.ENETDOWN, os.strerror(errno.ENETDOWN))

    def _packet_came(self, _: int) -> None:
        try:
            self._running()
        except OSError:
            pass

    def _board_for(self, fd: int, done: Callable[[int], None]) -> ConnectBroker | None:
        try:
            return self._running()
        except OSError:
            os.close(fd)
            done(-errno.ENETDOWN)
            return None

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        if board := self._board_for(fd, done):
            board.connect(fd, address, pid, done)

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        if board := self._board_for(fd, done):
            board.bind(fd, address, done)

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None:
        if _is_unix_socket(fd):
            done(_listen_locally(fd, backlog))
        elif board := self._board_for(fd, done):
            board.listen(fd, backlog, done)

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        return self._board.address(fd, of_peer=of_peer) if self._board else b""

    def resolver(self, family: int) -> int:
        return self._running().resolver(family)

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        withheld = guest_settings.PROXY_VARIABLES
        kept = {name: value for name, value in variables.items() if name not in withheld}
        return self._bridge.network.environment(kept) if self._bridge else kept

    def conceal(self, words: tuple[bytes, ...]) -> tuple[bytes, ...]:
        return self._bridge.conceal(words) if self._bridge else words

    def amendment(self, action: str, hosts: list[str]) -> Callable[[], list[str]]:
        """Checks a request of `chimera policy`. The result carries it out, and lists the rules."""
        if not hosts and self._board is None:
            return list
        self._started()
        return self._loaded().amendment(action, hosts)

    @property
    def vault(self) -> Vault:
        return self._loaded().network.vault

    @property
    def last_failure(self) -> str | None:
        """A guest may have seen no more of it than a reset."""
        return self._bridge.last_failure if self._bridge else None

    def trap(self, listener: notify.Listener, call: notify.Notification) -> None:
        """Under the kernel engine. The namespace is the wall, so any call may simply proceed."""
        try:
            if call.number == _CONNECT:
                self._trap_connect(listener, call)
            elif call.number == _LISTEN:
                self._trap_listen(listener, call)
            else:
                self._trap_getpeername(listener, call)
        except OSError:
            listener.proceed(call)

    def _trap_connect(self, listener: notify.Listener, call: notify.Notification) -> None:
        length = min(call.args[2] & 0xFFFFFFFF, _LONGEST_ADDRESS)
        address = notify.read_memory(call, call.args[1], length)
        if int.from_bytes(address[:2], "little") not in abi.INTERNET:
            listener.proceed(call)
            return
        fd = _copy_of(call.thread, call.args[0] & 0xFFFFFFFF)
        is_blocking = os.get_blocking(fd)

        def done(result: int) -> None:
            if not self._is_open:
                return
            if is_blocking and result in (-errno.EINPROGRESS, -errno.EALREADY):
                listener.proceed(call)  # Its own call now only waits for the handshake.
            else:
                listener.answer(call, result)

        if listener.is_waiting(call):
            self.connect(fd, address, call.thread, done)
        else:
            os.close(fd)

    def _trap_listen(self, listener: notify.Listener, call: notify.Notification) -> None:
        def done(result: int) -> None:
            if self._is_open:
                listener.answer(call, result)

        fd = _copy_of(call.thread, call.args[0] & 0xFFFFFFFF)
        # Clients of a Unix socket learn who called listen, so that is left to the guest.
        if not _is_unix_socket(fd) and listener.is_waiting(call):
            self.listen(fd, call.args[1] & 0xFFFFFFFF, done)
        else:
            os.close(fd)
            listener.proceed(call)

    def _trap_getpeername(self, listener: notify.Listener, call: notify.Notification) -> None:
        link = b"/proc/%d/fd/%d" % (call.thread, call.args[0] & 0xFFFFFFFF)
        address = b""
        if self._board and os.readlink(link).startswith(b"socket:"):
            address = self._board.peer(os.stat(link).st_ino)
        room = int.from_bytes(notify.read_memory(call, call.args[2], 4), "little", signed=True)
        if not address or room < 0 or not listener.is_waiting(call):
            listener.proceed(call)
            return
        notify.write_memory(call, call.args[1], address[:room])
        notify.write_memory(call, call.args[2], abi.words(len(address), size=4))
        listener.answer(call, 0)

    def gather(self) -> None:
        if self._bridge:
            self._bridge.gather()

    def close(self) -> None:
        """No guest is left. The events log is still open."""
        if self._is_open:
            self._is_open = False
            for fd in self._take_sockets().values():
                os.close(fd)
            if self._bridge:
                self._bridge.close()


def _is_unix_socket(fd: int) -> bool:
    try:
        return os.getxattr(fd, "system.sockprotoname").startswith(b"UNIX")
    except OSError:
        return False


def _listen_locally(fd: int, backlog: int) -> int:
    """Closes `fd`, and returns the call's result."""
    # SOCK_NONBLOCK only keeps Python from applying its default timeout.
    guest = socket.socket(abi.AF_UNIX, socket.SOCK_NONBLOCK, 0, fd)
    try:
        guest.listen(backlog if 0 <= backlog < 1 << 31 else socket.SOMAXCONN)
    except OSError as error:
        return -(error.errno or errno.EIO)
    finally:
        guest.close()
    return 0


def _copy_of(thread: int, fd: int) -> int:
    """Before Linux 6.9, only a whole process has a pidfd."""
    from chimera.linux import calls

    try:
        process = calls.pidfd_open(thread, os.O_EXCL)  # PIDFD_THREAD
    except OSError:
        status = host.read(b"/proc/%d/status" % thread)
        process = calls.pidfd_open(int(status.partition(b"\nTgid:")[2].split()[0]))
    try:
        return calls.pidfd_getfd(process, fd)
    finally:
        os.close(process)
