"""Applies the rules to a connection, and reports each denial to the supervisor."""

import asyncio
import errno
import socket
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, Protocol, TypeVar

from chimera.network.rules import Denied, Rules
from chimera.network.sockets import AddressDeniedError, UnreachableError
from chimera.policy.hosts import Target

_Result = TypeVar("_Result")


def resolve_threadsafe(future: asyncio.Future[_Result], value: _Result) -> None:
    """From any thread. The network may have ended meanwhile."""
    with suppress(RuntimeError):
        future.get_loop().call_soon_threadsafe(
            lambda: None if future.done() else future.set_result(value)
        )


class SupervisorLink(Protocol):
    """What the network needs of the supervisor. It is called in the network's thread."""

    async def deny(
        self,
        *what: str,
        rule: str,
        allow: str | None,
        pid: int | None,
        may_ask: bool = True,
        is_routine: bool = False,
    ) -> bool:
        """`what` is a denial's kind and its subject. See `HttpBackend.deny`."""
        ...

    def log(self, kind: str, /, **details: object) -> None: ...

    async def socket_inside(self, family: int) -> socket.socket:
        """A new TCP socket in the sandbox's network namespace."""
        ...

    def make_room(self, fd: int) -> None:
        """`fd` has just been made, and more will follow."""
        ...


class Enforcer:
    """Holds the rules in force, and takes each denied connection or lookup to the supervisor."""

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

    async def admit(self, target: Target, pid: int, *, is_routine: bool) -> bool:
        """Whether a guest's connect goes ahead, by the rules or else by the user's answer."""
        denied = self.rules.check_connect(target)
        return denied is None or await self.appeal(str(target), denied, pid, is_routine=is_routine)

    async def appeal(
        self,
        subject: str,
        denied: Denied,
        pid: int | None,
        *,
        may_ask: bool = True,
        is_routine: bool = False,
    ) -> bool:
        """Reports a denial. True if the user lets it go ahead after all."""
        allow = denied.allow
        if denied.rule == "policy deny":
            allow = f"chimera policy allow {self.workspace} --host {subject.split()[0]}"
        return await self.supervisor.deny(
            "host",
            subject,
            rule=denied.rule,
            allow=allow,
            pid=pid,
            may_ask=may_ask,
            is_routine=is_routine,
        )

    async def appeal_or_raise(self, subject: str, denied: Denied, pid: int | None) -> None:
        """Returns only if the user lets it go ahead. The error's text is for the guest."""
        if not await self.appeal(subject, denied, pid):
            hint = f"; `{denied.allow}` allows it" if denied.allow else ""
            raise AddressDeniedError(errno.EACCES, f"the sandbox refuses {subject}{hint}")

    def log_connect(self, target: Target, pid: int | None, **details: object) -> None:
        self.supervisor.log("connect", host=target.host, port=target.port, **details, pid=pid)

    def log_failure(self, target: Target, pid: int | None, error: BaseException) -> None:
        """Logs a server that cannot be reached. A denial is logged already."""
        if isinstance(error, UnreachableError) and not isinstance(error, AddressDeniedError):
            self.log_connect(target, pid, error=error.strerror)
