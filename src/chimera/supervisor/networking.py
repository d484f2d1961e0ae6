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
from contextlib import suppress
from typing import TYPE_CHECKING

from chimera.engines.protocol import Instance
from chimera.errors import ChimeraError
from chimera.events import EventLog
from chimera.linux import abi
from chimera.linux.loop import Loop
from chimera.linux.sockets import is_unix_socket
from chimera.network import guest_settings, namespace
from chimera.policy.options import Policy

if TYPE_CHECKING:
    from chimera.network.broker import ConnectBroker
    from chimera.network.credentials.vault import Vault
    from chimera.supervisor.denials import DenialHandler
    from chimera.supervisor.network_bridge import NetworkBridge


class LazyNetwork:
    """The `NetworkHooks` of a sandbox, which starts the network's thread on first use."""

    _denials: Callable[[], DenialHandler]
    _events: EventLog
    _instance: Instance

    def __init__(
        self, loop: Loop, policy: Policy, given: Policy, say: Callable[[str], None], cwd: bytes
    ) -> None:
        """`given` is the part of `policy` that was not stored. Raises ChimeraError."""
        self._loop, self._policy, self._given, self._say = loop, policy, given, say
        self._environ = dict(os.environb)
        self._cwd = cwd
        self._local_names = guest_settings.read_loopback_names()
        self._bridge: NetworkBridge | None = None
        self._broker: ConnectBroker | None = None
        self._inside: dict[str, int] = {}
        """The sockets in the network namespace, until the network's thread takes them."""
        self._has_failed = False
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
        self, instance: Instance, denials: Callable[[], DenialHandler], events: EventLog
    ) -> None:
        self._denials, self._events, self._instance = denials, events, instance
        datagrams = self._bridge is None or self._bridge.network.may_send_datagrams
        self._inside = instance.network_sockets(datagrams=datagrams)
        if self._bridge:
            self._started()
        for name, fd in self._inside.items():
            if name != namespace.RELAY:  # Until it listens, it counts as hung up.
                self._loop.watch(fd, self._packet_came)

    def _started(self) -> ConnectBroker:
        if self._broker is None:
            bridge = self._loaded()
            inside = self._take_sockets()
            self._broker = bridge.start(
                self._denials(), self._events, self._instance, inside, self._local_names
            )
        return self._broker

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
        with suppress(OSError):
            self._running()

    def _broker_for(self, fd: int, done: Callable[[int], None]) -> ConnectBroker | None:
        try:
            return self._running()
        except OSError:
            os.close(fd)
            done(-errno.ENETDOWN)
            return None

    def connect(self, fd: int, address: bytes, pid: int, done: Callable[[int], None]) -> None:
        if broker := self._broker_for(fd, done):
            broker.connect(fd, address, pid, done)

    def bind(self, fd: int, address: bytes, done: Callable[[int], None]) -> None:
        if broker := self._broker_for(fd, done):
            broker.bind(fd, address, done)

    def listen(self, fd: int, backlog: int, done: Callable[[int], None]) -> None:
        if is_unix_socket(fd):
            done(_listen_locally(fd, backlog))
        elif broker := self._broker_for(fd, done):
            broker.listen(fd, backlog, done)

    def address(self, fd: int, *, of_peer: bool) -> bytes:
        return self._broker.address(fd, of_peer=of_peer) if self._broker else b""

    def peer(self, inode: int) -> bytes:
        return self._broker.peer(inode) if self._broker else b""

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
        if not hosts and self._broker is None:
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

    def flush_events(self) -> None:
        if self._bridge:
            self._bridge.flush_events()

    def close(self) -> None:
        """No guest is left. The events log is still open."""
        if self._is_open:
            self._is_open = False
            for fd in self._take_sockets().values():
                os.close(fd)
            if self._bridge:
                self._bridge.close()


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
