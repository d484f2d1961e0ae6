"""Joins a sandbox's network to its supervisor, whose loop alone may log, ask and kill."""

from __future__ import annotations

import asyncio
import errno
import os
import socket
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, TypeAlias, TypeVar

from chimera import plan, text
from chimera.errors import SetupError, UsageError
from chimera.linux import abi, calls, host, notify
from chimera.network.gate import settle
from chimera.network.service import Network
from chimera.plan import Step
from chimera.session.room import make_room
from chimera.supervisor.denials import Refusal
from chimera.supervisor.inbox import Inbox
from chimera.walls import namespaces

if TYPE_CHECKING:
    from chimera.events import EventLog
    from chimera.network.switchboard import Switchboard
    from chimera.policy.model import Policy
    from chimera.session.referee import Referee
    from chimera.supervisor.loop import Loop

_Keep: TypeAlias = Callable[[list[Step], list[int]], dict[str, int]]
_Result = TypeVar("_Result")
_CONNECT = abi.SYSCALLS["connect"]
_LONGEST_ADDRESS = 28
# In seconds. Waking the loop for each event would take the GIL from its own connection.
_LOG_EVERY = 0.02


class Networking:
    """It fulfils `network.gate.Supervisor`."""

    _referee: Referee
    _events: EventLog
    _keep: _Keep
    _board: Switchboard

    def __init__(
        self, loop: Loop, policy: Policy, given: Policy, say: Callable[[str], None]
    ) -> None:
        """`given` is the part of `policy` that was not stored."""
        self._network = network = Network(policy, dict(os.environb), self)
        self._loop, self._inbox = loop, Inbox(loop)
        self._unwritten: deque[tuple[str, dict[str, object]]] = deque()
        self._is_due = False
        self._is_open = True
        self.last_failure: str | None = None
        """A guest may have seen no more of it than a reset."""
        self.provided = network.provided
        self.make_room = make_room
        for name in dict.fromkeys(each.partition("@")[0] for each in network.vault.unset):
            if any(each.startswith(name + "@") for each in given.secret):
                self.close()
                raise UsageError(f"--secret {name}: that variable is empty or not set; export it")
            say(f"{name} is not set, so this run goes without that --secret")

    def start(
        self, at: plan.Situation, referee: Referee, events: EventLog, keep: _Keep
    ) -> Switchboard:
        self._referee, self._events, self._keep = referee, events, keep
        self._network.gate.workspace = referee.workspace_id
        inside = None
        if not namespaces.shares_network(at):
            inside = self._make(abi.AF_INET, tcp=abi.SOCK_STREAM, udp=abi.SOCK_DGRAM)
            with suppress(SetupError):
                inside |= self._make(abi.AF_INET6, six=abi.SOCK_DGRAM)
        self._board = self._network.start(inside)
        return self._board

    def _make(self, family: int, **kinds: int) -> dict[str, int]:
        steps = []
        for name, kind in kinds.items():
            steps += [Step("socket", family, kind, 0, into=plan.FD_A), plan.send(name, plan.FD_A)]
        return self._keep([*steps, Step("close", plan.FD_A)], [])

    def environment(self, variables: Mapping[bytes, bytes]) -> dict[bytes, bytes]:
        return self._network.environment(variables)

    def conceal(self, words: tuple[bytes, ...]) -> tuple[bytes, ...]:
        return tuple(map(self._network.vault.conceal, words))

    def amendment(self, action: str, hosts: list[str]) -> Callable[[], list[str]]:
        """Checks a request of `chimera policy`. The result carries it out, and lists the rules."""
        rules = self._network.gate.rules.amended(action, hosts)

        def carry_out() -> list[str]:
            lifted = self._network.gate.rules.live if action == "reset" else ()
            for each in (*hosts, *(str(rule) for _, rule in lifted)):
                self._events.write("policy", action=action, host=each)
            self._network.amend(rules)
            return [f"{'allow' if allows else 'deny'} {rule}" for allows, rule in rules.live[::-1]]

        return carry_out

    def trap(self, listener: notify.Listener, call: notify.Notification) -> None:
        """Under the kernel engine. The namespace is the wall, so any call may simply proceed."""
        try:
            (self._connect if call.number == _CONNECT else self._name_peer)(listener, call)
        except OSError:
            listener.proceed(call)

    def _connect(self, listener: notify.Listener, call: notify.Notification) -> None:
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
            self._board.connect(fd, address, call.thread, done)
        else:
            os.close(fd)

    def _name_peer(self, listener: notify.Listener, call: notify.Notification) -> None:
        link = b"/proc/%d/fd/%d" % (call.thread, call.args[0] & 0xFFFFFFFF)
        is_socket = os.readlink(link).startswith(b"socket:")
        address = self._board.peer(os.stat(link).st_ino) if is_socket else b""
        room = int.from_bytes(notify.read_memory(call, call.args[2], 4), "little", signed=True)
        if not address or room < 0 or not listener.is_waiting(call):
            listener.proceed(call)
            return
        notify.write_memory(call, call.args[1], address[:room])
        notify.write_memory(call, call.args[2], abi.words(len(address), size=4))
        listener.answer(call, 0)

    async def _in_the_loop(self, work: Callable[[Callable[[_Result], None]], None]) -> _Result:
        result: asyncio.Future[_Result] = asyncio.Future()
        self._inbox.post(self._write_events)  # so that the log keeps its order
        self._inbox.post(lambda: work(lambda value: settle(result, value)))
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
            return self._is_open and (pid is None or os.path.exists(f"/proc/{pid}"))

        return await self._in_the_loop(
            lambda finish: self._referee.refuse(
                refusal, pid, finish, is_waiting if may_ask else None, is_routine=is_routine
            )
        )

    def log(self, kind: str, /, **details: object) -> None:
        if kind == "connect" and "error" in details:
            self.last_failure = text.escape(str(details["error"]))
        self._unwritten.append((kind, details))
        if not self._is_due:
            self._is_due = True
            self._inbox.post(lambda: self._loop.after(_LOG_EVERY, self._write_events))

    def _write_events(self) -> None:
        self._is_due = False
        while self._unwritten:
            kind, details = self._unwritten.popleft()
            self._events.write(kind, **details)

    async def socket_inside(self, family: int) -> socket.socket:
        def make(finish: Callable[[int], None]) -> None:
            try:
                finish(self._make(family, tcp=abi.SOCK_STREAM)["tcp"] if self._is_open else -1)
            except (SetupError, OSError):
                finish(-1)

        fd: int = await self._in_the_loop(make)
        if fd < 0:
            raise OSError(errno.ECONNREFUSED, os.strerror(errno.ECONNREFUSED))
        return socket.socket(fileno=fd)

    def gather(self) -> None:
        self._inbox.take()
        self._write_events()

    def close(self) -> None:
        """No guest is left. The events log is still open."""
        if self._is_open:
            self._is_open = False
            self._network.close()
            self.gather()
            self._inbox.close()


def _copy_of(thread: int, fd: int) -> int:
    """Before Linux 6.9, only a whole process has a pidfd."""
    try:
        process = calls.pidfd_open(thread, os.O_EXCL)  # PIDFD_THREAD
    except OSError:
        status = host.read(b"/proc/%d/status" % thread)
        process = calls.pidfd_open(int(status.partition(b"\nTgid:")[2].split()[0]))
    try:
        return calls.pidfd_getfd(process, fd)
    finally:
        os.close(process)
