"""The sandbox's one seccomp listener. Whatever nobody has asked to hear of is a refusal."""

from __future__ import annotations

import errno
import os
import select

from chimera import plan
from chimera.linux import abi, notify
from chimera.plan import Step
from chimera.supervisor import wire
from chimera.supervisor.launcher import StepError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.events import EventLog
    from chimera.linux.notify import Listener, Notification
    from chimera.plan import Trap
    from chimera.supervisor.launcher import Channel
    from chimera.supervisor.loop import Loop

_NOBODY = -1


class _Verdict(notify.Listener):
    """Stands in for the listener, when a runtime asks in the kernel's place."""

    def __init__(self) -> None:
        self.result = -errno.EPERM

    def proceed(self, call: Notification) -> None:
        self.result = 0

    def answer(self, call: Notification, result: int) -> None:
        self.result = result or self.result


class Traps:
    def __init__(self, loop: Loop, fd: int | None, events: EventLog) -> None:
        self._loop, self._events = loop, events
        self._handlers: dict[int, Trap] = {}
        self.refused: dict[str, int] = {}
        """How often each system call was refused."""
        if fd is not None:
            self._listener = notify.Listener(fd)
            loop.watch(fd, self._ready)

    def route(self, names: tuple[str, ...], handler: Trap) -> None:
        self._handlers.update({abi.SYSCALLS[n]: handler for n in names if n in abi.SYSCALLS})

    def _ready(self, events: int) -> None:
        if not events & select.POLLIN:
            self._loop.unwatch(self._listener.fd)
        elif call := self._listener.receive():
            self._handlers.get(call.number, self.refuse)(self._listener, call)

    def judge(self, number: int, args: tuple[int, ...]) -> int:
        """Nothing says which thread asks, so it goes by a pid that no process has."""
        verdict = _Verdict()
        if number in abi.SYSCALLS.values():
            call = notify.Notification(0, _NOBODY, number, args)
            self._handlers.get(number, self.refuse)(verdict, call)
        return verdict.result

    def refuse(self, listener: Listener, call: Notification) -> None:
        listener.answer(call, -errno.EPERM)
        name = next(name for name, number in abi.SYSCALLS.items() if number == call.number)
        self.refused[name] = self.refused.get(name, 0) + 1
        pid = None if call.thread == _NOBODY else call.thread
        self._events.write("denied", call=name, pid=pid)


class PrivateSockets:
    """Gives the guest Unix sockets that the keeper made in an empty network namespace.

    Such a socket reaches paths as any other does, but no abstract name of the host's. The
    decision rests on register arguments alone, so the guest has nothing to race.
    """

    TRAPPED = ("socket", "socketpair")

    def __init__(self, keeper: Channel, otherwise: Trap) -> None:
        self._keeper, self._otherwise = keeper, otherwise
        self._entered = False

    def __call__(self, listener: Listener, call: Notification) -> None:
        family, kind, protocol = (arg & 0xFFFFFFFF for arg in call.args[:3])
        if family != abi.AF_UNIX:
            self._otherwise(listener, call)
            return
        paired = call.number == abi.SYSCALLS["socketpair"]
        try:
            made = self._make(kind, protocol, paired=paired)
        except StepError as error:
            listener.answer(call, -error.errno)
            return
        try:
            numbers = [listener.install(call, fd, kind & os.O_CLOEXEC) for fd in made]
            if paired:
                notify.write_memory(call, call.args[3], abi.words(*numbers, size=4))
            listener.answer(call, 0 if paired else numbers[0])
        except OSError as error:
            listener.answer(call, -(error.errno or errno.EIO))
        finally:
            for fd in made:
                os.close(fd)

    def _make(self, kind: int, protocol: int, *, paired: bool) -> list[int]:
        steps = [] if self._entered else [Step("unshare", abi.CLONE_NEWNET)]
        if paired:
            steps += [
                Step(
                    "socketpair",
                    abi.AF_UNIX,
                    kind,
                    protocol,
                    plan.FD_B,
                    op=plan.OP_PAIR,
                    into=plan.FD_A,
                )
            ]
            steps += [plan.send("first", plan.FD_A), plan.send("second", plan.FD_B)]
        else:
            steps += [Step("socket", abi.AF_UNIX, kind, protocol, into=plan.FD_A)]
            steps += [plan.send("first", plan.FD_A)]
        steps.append(Step("close_range", plan.FD_A, plan.FD_B, 0))
        request = self._keeper.send(wire.REQUEST_RUN, steps)
        self._keeper.wait(request, alone=True)
        self._entered = True
        return list(request.descriptors.values())
