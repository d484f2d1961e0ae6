"""Puts the network of one sandbox together, and runs its thread."""

from __future__ import annotations

import asyncio
import errno
import os
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import ExitStack

from chimera import plan
from chimera.errors import SetupError, explain
from chimera.network import dns, names, proxies
from chimera.network.carrying import Carrier
from chimera.network.dialling import Dialler
from chimera.network.gate import Gate, Supervisor
from chimera.network.inspection import Inspection
from chimera.network.loopback import Loopback, Namespaced, Simulated
from chimera.network.relay import Relay
from chimera.network.rules import Rules
from chimera.network.switchboard import Switchboard
from chimera.network.vault import Vault
from chimera.policy import network
from chimera.policy.model import Policy

_COVERED = {
    b"resolv.conf": (b"/etc/resolv.conf",),
    b"hosts": (b"/etc/hosts",),
    b"ca-bundle.pem": (
        b"/etc/ssl/certs/ca-certificates.crt",
        b"/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
        b"/etc/ca-certificates/extracted/tls-ca-bundle.pem",
        b"/var/lib/ca-certificates/ca-bundle.pem",
    ),
    b"cacerts": (b"/etc/ssl/certs/java/cacerts", b"/etc/pki/ca-trust/extracted/java/cacerts"),
}
_BACKLOG = 4096
_TO_END = 10  # in seconds. A guest can make a connect of ours wait.


class Network:
    """Its own methods are for the supervisor's thread."""

    def __init__(
        self, policy: Policy, environ: Mapping[bytes, bytes], supervisor: Supervisor
    ) -> None:
        """Raises ChimeraError for what cannot work, before there is a sandbox."""
        self._supervisor = supervisor
        self.vault = Vault(policy.secret, environ)
        if self.vault.secrets:
            self.vault.wipe_command_line()
        self._inspection = inspection = Inspection(policy, self.vault, environ)
        rules = Rules.of(policy, inspection.allowed_hosts, self.vault.hosts)
        self.gate = Gate(rules, supervisor, asks=policy.on_deny == "ask")
        self._dialler = Dialler(self.gate, proxies.Proxies(environ), inspection.is_ruled)
        inspection.outside = self._dialler
        self._board: Switchboard | None = None
        self._thread: threading.Thread | None = None
        self._owned = owned = ExitStack()
        self._loop = asyncio.SelectorEventLoop()
        owned.callback(self._loop.close)
        self._ending: asyncio.Future[None] = self._loop.create_future()
        try:
            ports = map(network.published, policy.publish)
            self._published = [(owned.enter_context(_door(outer)), inner) for outer, inner in ports]
            trusted, self._variables = inspection.trust()
        except BaseException:
            self.close()
            raise
        files = {b"resolv.conf": names.SETTINGS, b"hosts": names.hosts_file(), **trusted}
        self.provided = tuple(
            plan.Provided(plan.PROVIDED + b"/" + name, content, _covered(name))
            for name, content in files.items()
        )

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        kept = {name: value for name, value in variables.items() if name not in proxies.VARIABLES}
        return self.vault.environment(kept | self._variables)

    def start(self, inside: Mapping[str, int] | None) -> Switchboard:
        """`inside` has new sockets of the network namespace: `tcp`, `udp` and maybe `six`."""
        owned, gate = self._owned, self.gate
        made = {
            k: owned.enter_context(socket.socket(fileno=fd)) for k, fd in (inside or {}).items()
        }
        loopback: Loopback = Simulated()
        if made:
            Namespaced.furnish(made["udp"], made.get("six"))
            made["udp"].bind(("127.0.0.1", dns.PORT))
            made["udp"].setblocking(False)
            loopback = Namespaced(self._supervisor)
        door = _listen(made.get("tcp") or owned.enter_context(socket.socket()), 0)
        relay = Relay()
        owned.callback(relay.close)
        server = names.NameServer(gate, self._dialler, looks_ahead=not self._inspection.has_judge)
        carrier = Carrier(gate, self._dialler, self._inspection, relay)
        board = self._board = Switchboard(self._loop, gate, server, carrier, loopback, door)
        owned.callback(board.close)
        self._loop.call_soon(board.open, self._published)
        if made:
            self._loop.call_soon(server.serve_datagrams, made["udp"], lambda: None)
        self._thread = threading.Thread(target=self._run, name="chimera-network", daemon=True)
        self._thread.start()
        return board

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for others.
        with self._owned:
            self._loop.run_until_complete(self._until_the_end())

    async def _until_the_end(self) -> None:
        await self._ending
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await self._inspection.close()

    def amend(self, rules: Rules) -> None:
        before, self.gate.rules = self.gate.rules, rules
        if self._board and rules != before:
            self._loop.call_soon_threadsafe(self._board.review, before)

    def close(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        self._loop.call_soon_threadsafe(self._ending.set_result, None)
        self._thread.join(_TO_END)


def _covered(name: bytes) -> tuple[bytes, ...]:
    """A symlink is covered itself, since what it leads to may be replaced at any time."""
    there = filter(os.path.lexists, _COVERED.get(name, ()))
    found = (os.path.join(os.path.realpath(os.path.dirname(p)), os.path.basename(p)) for p in there)
    return tuple(dict.fromkeys(path for path in found if not os.path.isdir(path)))


def _listen(door: socket.socket, port: int) -> socket.socket:
    door.setblocking(False)
    door.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    door.bind(("127.0.0.1", port))
    door.listen(_BACKLOG)
    return door


def _door(port: int) -> socket.socket:
    door = socket.socket()
    try:
        door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return _listen(door, port)
    except OSError as error:
        door.close()
        other = 8000 + port if error.errno == errno.EACCES else port % 65535 + 1
        way_out = f"choose another port of the host's, as in --publish {other}:{port}"
        raise SetupError(explain(error, f"publish port {port}", way_out)) from None
