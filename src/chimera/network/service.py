"""Puts the network of one sandbox together, and runs its thread."""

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
from chimera.network.inspection import Inspection, allowed_hosts
from chimera.network.outbound.dialer import Dialer
from chimera.network.proxies import ProxyVariables
from chimera.network.rules import Rules
from chimera.network.tcp import publishing
from chimera.network.tcp.loopback import Loopback, NamespaceLoopback, SimulatedLoopback
from chimera.network.tcp.proxy import TcpProxy
from chimera.network.tcp.relay import SpliceRelay
from chimera.policy.options import Policy
from chimera.policy.visibility import project

_STOP_TIMEOUT = 10  # in seconds. A guest can make a connect of ours wait.


class Network:
    """One sandbox's network. Its own methods are for the supervisor's thread."""

    def __init__(
        self, policy: Policy, environ: Mapping[bytes, bytes], cwd: bytes, supervisor: SupervisorLink
    ) -> None:
        """Raises ChimeraError for what cannot work, before there is a sandbox."""
        self._supervisor = supervisor
        self.vault = Vault.of(policy, environ)
        if self.vault.secrets:
            self.vault.wipe_command_line()
        destinations = Destinations(policy, environ, project.find(cwd, host.home()))
        rules = Rules.of(policy, allowed_hosts(policy), self.vault.hosts, destinations)
        self._enforcer = enforcer = Enforcer(rules, supervisor, asks=policy.on_deny == "ask")
        self._dialer = Dialer(
            enforcer, ProxyVariables(environ), lambda target: inspection.is_ruled(target)
        )
        inspection = Inspection(policy, self.vault, environ, destinations, enforcer, self._dialer)
        self._inspection = inspection
        self._broker: ConnectBroker | None = None
        self._thread: threading.Thread | None = None
        self._owned = owned = ExitStack()
        self._loop = asyncio.SelectorEventLoop()
        owned.callback(self._loop.close)
        self._ending: asyncio.Future[None] = self._loop.create_future()
        self._published: list[tuple[socket.socket, int]] = []
        try:
            for outer, _, inner in (each.partition(":") for each in policy.publish):
                listeners = publishing.open_requested(int(outer))
                self._published += [(owned.enter_context(each), int(inner)) for each in listeners]
            self.trusted, self._variables = inspection.trust()
            """The certificate stores that guests are to get, by name."""
        except BaseException:
            self.close()
            raise

    @property
    def rules(self) -> Rules:
        return self._enforcer.rules

    @property
    def may_send_datagrams(self) -> bool:
        """An allowlist opens UDP only by a port's number."""
        return not self.rules.has_allowlist or any(rule.ports for rule in self.rules.allow)

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        return self.vault.environment({**variables, **self._variables})

    def start(
        self,
        inside: Mapping[str, int],
        local_names: list[list[bytes]],
        say: Callable[[str], None],
        workspace_id: str,
    ) -> ConnectBroker:
        """It owns `inside`, the sockets that `namespace` has made, if there is one."""
        owned, enforcer = self._owned, self._enforcer
        enforcer.workspace = workspace_id
        made = {name: owned.enter_context(socket.socket(fileno=fd)) for name, fd in inside.items()}
        loopback: Loopback = SimulatedLoopback()
        if made:
            loopback = NamespaceLoopback(self._supervisor)
        listener = made.pop(namespace.RELAY, None) or owned.enter_context(socket.socket())
        relay = SpliceRelay()
        owned.callback(relay.close)
        server = nameserver.NameServer(
            enforcer,
            self._dialer,
            local_names,
            resolves_early=not self._inspection.has_judge,
            is_inspected=bool(self.trusted),
        )
        if name_socket := made.pop(namespace.NAME_SERVER, None):
            name_socket.setblocking(False)
            self._loop.call_soon(server.serve_datagrams, name_socket, lambda: None)
        tcp_proxy = TcpProxy(enforcer, self._dialer, self._inspection, relay)
        broker = self._broker = ConnectBroker(
            self._loop, enforcer, server, tcp_proxy, loopback, publishing.listen(listener, 0)
        )
        owned.callback(broker.close)
        self._loop.call_soon(broker.open, self._published, made, say)
        self._thread = threading.Thread(target=self._run, name="chimera-network", daemon=True)
        self._thread.start()
        return broker

    def _run(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # They are for others.
        with self._owned:
            self._loop.run_until_complete(self._serve_until_closed())

    async def _serve_until_closed(self) -> None:
        await self._ending
        await self.vault.finish_renewals()
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)
        await self._inspection.close()

    def amend(self, rules: Rules) -> None:
        before, self._enforcer.rules = self._enforcer.rules, rules
        if self._broker and rules != before:
            self._loop.call_soon_threadsafe(self._broker.apply_rules, before)

    def close(self) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        self._loop.call_soon_threadsafe(self._ending.set_result, None)
        self._thread.join(_STOP_TIMEOUT)
