"""Joins the network's thread to the supervisor, whose loop alone may log, ask and kill."""

import asyncio
import errno
import os
import socket
from collections import deque
from collections.abc import Callable, Mapping
from typing import TypeVar

from chimera import text
from chimera.engines.protocol import Instance
from chimera.errors import SetupError, UsageError
from chimera.events import EventLog
from chimera.linux.loop import CallQueue, Loop
from chimera.linux.rlimit import raise_nofile_limit
from chimera.network.broker import ConnectBroker
from chimera.network.enforcer import resolve_threadsafe
from chimera.network.service import Network
from chimera.policy.options import Policy
from chimera.supervisor.denials import DenialHandler, Refusal

_Result = TypeVar("_Result")
# In seconds. Waking the loop for each event would take the GIL from its own connection.
_LOG_EVERY = 0.02


class NetworkBridge:
    """Fulfils `network.enforcer.SupervisorLink`."""

    _denials: DenialHandler
    _events: EventLog
    _instance: Instance

    def __init__(
        self,
        loop: Loop,
        policy: Policy,
        given: Policy,
        say: Callable[[str], None],
        environ: Mapping[bytes, bytes],
        cwd: bytes,
    ) -> None:
        """`given` is the part of `policy` that was not stored."""
        network = Network(policy, environ, cwd, self)
        self.network: Network = network
        self._loop, self._calls, self._say = loop, CallQueue(loop), say
        self._unwritten: deque[tuple[str, dict[str, object]]] = deque()
        self._is_due = False
        self._is_open = True
        self.last_failure: str | None = None
        self.make_room = raise_nofile_limit
        for name in dict.fromkeys(each.partition("@")[0] for each in network.vault.unset):
            if any(each.startswith(name + "@") for each in given.secret):
                self.close()
                raise UsageError(f"--secret {name}: that variable is empty or not set; export it")
            say(f"{name} is not set, so this run goes without that --secret")

    def start(
        self,
        denials: DenialHandler,
        events: EventLog,
        instance: Instance,
        inside: Mapping[str, int],
        local_names: list[list[bytes]],
    ) -> ConnectBroker:
        """See `Network.start`."""
        self._denials, self._events, self._instance = denials, events, instance
        return self.network.start(inside, local_names, self._announce, denials.workspace_id)

    def _announce(self, message: str) -> None:
        self._calls.post(lambda: self._say(message))

    def conceal(self, words: tuple[bytes, ...]) -> tuple[bytes, ...]:
        return tuple(map(self.network.vault.conceal, words))

    def amendment(self, action: str, hosts: list[str]) -> Callable[[], list[str]]:
        """Checks a request of `chimera policy`. The result carries it out, and lists the rules."""
        rules = self.network.rules.amended(action, hosts)

        def carry_out() -> list[str]:
            lifted = self.network.rules.live if action == "reset" else ()
            for each in (*hosts, *(str(rule) for _, rule in lifted)):
                self._events.write("policy", action=action, host=each)
            self.network.amend(rules)
            return [f"{'allow' if allows else 'deny'} {rule}" for allows, rule in rules.live[::-1]]

        return carry_out

    async def _in_the_loop(self, work: Callable[[Callable[[_Result], None]], None]) -> _Result:
        result: asyncio.Future[_Result] = asyncio.Future()
        self._calls.post(self._write_events)  # so that the log keeps its order
        self._calls.post(lambda: work(lambda value: resolve_threadsafe(result, value)))
        return await result

    async def deny(
        self,
        *what: str,
        rule: str,
        allow: str | None,
        pid: int | None,
        may_ask: bool = True,
        is_routine: bool = False,
    ) -> bool:
        kind, subject = (text.decode(word) for word in self.conceal(tuple(map(text.encode, what))))
        refusal = Refusal(kind, subject, rule, allow)

        def is_waiting() -> bool:
            return self._is_open and (pid is None or self._instance.process_name(pid) is not None)

        return await self._in_the_loop(
            lambda finish: self._denials.refuse(
                refusal, pid, finish, is_waiting if may_ask else None, is_routine=is_routine
            )
        )

    def log(self, kind: str, /, **details: object) -> None:
        if kind == "connect" and "error" in details:
            self.last_failure = text.escape(str(details["error"]))
        self._unwritten.append((kind, details))
        if not self._is_due:
            self._is_due = True
            self._calls.post(lambda: self._loop.after(_LOG_EVERY, self._write_events))

    def _write_events(self) -> None:
        self._is_due = False
        while self._unwritten:
            kind, details = self._unwritten.popleft()
            self._events.write(kind, **details)

    async def socket_inside(self, family: int) -> socket.socket:
        def make(finish: Callable[[int], None]) -> None:
            try:
                finish(self._instance.open_socket(family) if self._is_open else -1)
            except (SetupError, OSError):
                finish(-1)

        fd: int = await self._in_the_loop(make)
        if fd < 0:
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        return socket.socket(fileno=fd)

    def flush_events(self) -> None:
        self._calls.take()
        self._write_events()

    def close(self) -> None:
        """No guest is left. The events log is still open."""
        if self._is_open:
            self._is_open = False
            self.network.close()
            self.flush_events()
            self._calls.close()
