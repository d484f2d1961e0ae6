"""Puts the network of one sandbox together, and runs its thread."""

from __future__ import annotations

import asyncio
import signal
import socket
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from chimera.linux import host
from chimera.network import nameserver, namespace
from chimera.network.broker import ConnectBroker
from chimera.network.credentials.vault import Vault
from chimera.network.discovery.destinations import Destinations
from chimera.network.enforcer import Enforcer, SupervisorLink
from chimera.network.inspection import Inspection
from chimera.network.outbound import proxies
from chimera.network.outbound.dialer import Dialer
from chimera.network.rules import Rules
from chimera.network.tcp import publishing
from chimera.network.tcp.loopback import Loopback, Namespaced, Simulated
from chimera.network.tcp.proxy import TcpProxy
from chimera.network.tcp.relay import SpliceRelay
from chimera.policy.options import Policy
from chimera.policy.visibility import project

_TO_END = 10  # in seconds. A guest can make a connect of ours wait.


class Network:
    """Its own methods are for the supervisor's thread."""

    def __init__(
        self, policy: Policy, environ: Mapping[bytes, bytes], cwd: bytes, supervisor: SupervisorLink
    ) -> None:
        """Raises ChimeraError for what cannot work, before there is a sandbox."""
        self._supervisor = supervisor
        self.vault = Vault.of(policy, environ)
        if self.vault.secrets:
            self.vault.wipe_command_line()
        known = Destinations(policy, environ, project.find(cwd, host.home()))
        self._inspection = inspection = Inspection(policy, self.vault, environ, known)
        rules = Rules.of(policy, inspection.allowed_hosts, self.vault.hosts, known)
        self.gate = Enforcer(rules, supervisor, asks=policy.on_deny == "ask")
        self._dialler = Dialer(self.gate, proxies.Proxies(environ), inspection.is_ruled)
        inspection.outside = self._dialler
        self._board: ConnectBroker | None = None
        self._thread: threading.Thread | None = None
        self._owned = owned = ExitStack()
        self._loop = asyncio.SelectorEventLoop()
        owned.callback(self._loop.close)
        self._ending: asyncio.Future[None] = self._loop.create_future()
        self._published: list[tuple[socket.socket, int]] = []
        try:
            for outer, _, inner in (each.partition(":") for each in policy.publish):
                doors = publishing.open_asked(int(outer))
                self._published += [(owned.enter_context(door), int(inner)) for door in doors]
            self.trusted, self._variables = inspection.trust()
            """The certificate stores that guests are to get, by name."""
        except BaseException:
            self.close()
            raise

    @property
    def may_send_datagrams(self) -> bool:
        """An allowlist opens UDP only by a port's number."""
        rules = self.gate.rules
        return not rules.is_closed or any(rule.ports for rule in rules.allow)

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        return self.vault.environment({**variables, **self._variables})

    def start(
        self,
        inside: Mapping[str, int],
        local_names: list[list[bytes]],
        say: Callable[[str], None],
    ) -> ConnectBroker:
        """It owns `inside`, the sockets that `namespace` has made, if there is one."""
        owned, gate = self._owned, self.gate
        made = {name: owned.enter_context(socket.socket(fileno=fd)) for name, fd in inside.items()}
        loopback: Loopback = Simulated()
        if made:
            loopback = Namespaced(self._supervisor)
        door = made.pop(namespace.RELAY, None) or owned.enter_context(socket.socket())
        relay = SpliceRelay()
        owned.callback(relay.close)
        server = nameserver.NameServer(
            gate,
            self._dialler,
            local_names,
            looks_ahead=not self._inspection.has_judge,
            is_inspected=bool(self.trusted),
        )
        if name_socket := made.pop(namespace.NAME_SERVER, None):
            name_socket.setblocking(False)
            self._loop.call_soon(server.serve_datagrams, name_socket, lambda: None)
        carrier = TcpProxy(gate, self._dialler, self._inspection, relay, server.name_of)
        board = self._board = ConnectBroker(
            self._loop, gate, server, carrier, loopback, publishing.listen(door, 0)
        )
        owned.callback(board.close)
        self._loop.call_soon(board.open, self._published, made, say)
        self._thread = threading.Thread(target=self._run, name="chimera-network", daemon=True)
        self._thread.start()
        return board

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for others.
        with self._owned:
            self._loop.run_until_complete(self._until_the_end())

    async def _until_the_end(self) -> None:
        await self._ending
        await self.vault.finish_renewals()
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
