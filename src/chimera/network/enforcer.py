"""What the parts in the network's thread share: the rules, and the way to the supervisor."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from chimera.network.rules import Denied, Rules

_Result = TypeVar("_Result")


def resolve_threadsafe(future: asyncio.Future[_Result], value: _Result) -> None:
    """From any thread. The network may have ended meanwhile."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(
            lambda: None if future.done() else future.set_result(value)
        )


class SupervisorLink(Protocol):
    """Called in the network's thread."""

    async def deny(
        self,
        *what: str,
        rule: str,
        allow: str | None,
        pid: int | None,
        may_ask: bool = True,
        is_routine: bool = False,
    ) -> bool:
        """`what` is a denial's kind and its subject. See `Outside.deny`."""
        ...

    def log(self, kind: str, /, **details: object) -> None: ...

    async def socket_inside(self, family: int) -> socket.socket:
        """A new TCP socket in the sandbox's network namespace."""
        ...

    def make_room(self, fd: int) -> None:
        """`fd` has just been made, and more will follow."""
        ...


class Enforcer:
    def __init__(self, rules: Rules, supervisor: SupervisorLink, *, asks: bool) -> None:
        self.rules = rules
        """`chimera policy` replaces them, from another thread."""
        self.supervisor, self.asks = supervisor, asks
        self.workspace = "ID"
        self.tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, object]) -> asyncio.Task[Any]:
        task = asyncio.get_running_loop().create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)
        return task

    async def refuse(
        self,
        subject: str,
        denied: Denied,
        pid: int | None,
        *,
        may_ask: bool = True,
        is_routine: bool = False,
    ) -> bool:
        """True if the user lets it go ahead after all."""
        allow = denied.allow
        if denied.rule == "policy deny":
            allow = f"chimera policy allow {self.workspace} --host {subject.split()[0]}"
        return await self.supervisor.deny(
            *("host", subject),
            rule=denied.rule,
            allow=allow,
            pid=pid,
            may_ask=may_ask,
            is_routine=is_routine,
        )
