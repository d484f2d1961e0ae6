"""The sandbox's one seccomp listener. Whatever nobody has asked to hear of is a refusal."""

from __future__ import annotations

import errno
import os
import select
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from chimera.engines.launcher import wire
from chimera.engines.launcher.channel import StepError
from chimera.isolation import bpf
from chimera.isolation import steps as plan
from chimera.isolation.steps import Step
from chimera.linux import abi, notify

if TYPE_CHECKING:
    from chimera.engines.launcher.channel import Channel
    from chimera.isolation.bpf import Case
    from chimera.isolation.steps import Trap
    from chimera.linux.loop import Loop
    from chimera.linux.notify import Listener, Notification


class _Relayed(notify.Listener):
    """Stands in for the listener, when a runtime asks in the kernel's place."""

    def __init__(self, done: Callable[[int], None]) -> None:
        self._done = done

    def is_waiting(self, call: Notification) -> bool:
        return os.path.exists(b"/proc/%d" % call.thread)

    def proceed(self, call: Notification) -> bool:
        self._done(0)
        return True

    def answer(self, call: Notification, result: int) -> None:
        self._done(result or -errno.EPERM)


class Attempt:
    """A refused call, which waits until it is settled."""

    def __init__(self, listener: Listener, call: Notification, onward: Trap | None = None) -> None:
        """`onward` takes a call that only --deny-syscall refuses, if it is allowed after all."""
        self._listener, self._call, self._onward = listener, call, onward
        self.name = next(name for name, number in abi.SYSCALLS.items() if number == call.number)
        self.args, self.pid, self.by_default = call.args, call.thread, onward is None

    def is_waiting(self) -> bool:
        return self._listener.is_waiting(self._call)

    def settle(self, is_allowed: bool) -> None:
        if is_allowed:
            (self._onward or _proceed)(self._listener, self._call)
        else:
            self._listener.answer(self._call, -errno.EPERM)


def _proceed(listener: Listener, call: Notification) -> None:
    listener.proceed(call)


class Traps:
    def __init__(
        self,
        loop: Loop,
        fd: int | None,
        denied: Mapping[str, list[Case]],
        refused: Callable[[Attempt], None],
    ) -> None:
        """`denied` is from `build.denied`."""
        self._loop, self._refused = loop, refused
        self._handlers: dict[int, Trap] = {}
        self._denied = {abi.SYSCALLS[name]: cases for name, cases in denied.items()}
        self._listener: Listener | None = None
        if fd is not None:
            # Its own, to close once the guests are gone: until then they would get ENOSYS.
            self._listener = notify.Listener(os.dup(fd))
            loop.watch(self._listener.fd, self._ready)

    def route(self, names: tuple[str, ...], handler: Trap) -> None:
        self._handlers.update({abi.SYSCALLS[n]: handler for n in names if n in abi.SYSCALLS})

    def _ready(self, events: int) -> None:
        listener = self._listener
        assert listener
        if not events & select.POLLIN:
            # POLLERR only means that a signal came while poll waited for the listener's lock.
            if events != select.POLLERR:
                self._loop.unwatch(listener.fd)
        elif call := listener.receive():
            handler = self._handlers.get(call.number)
            if call.number not in self._denied:
                (handler or self.refuse)(listener, call)
            elif bpf.verdict(self._denied[call.number], call.args) == bpf.ALLOW:
                self._refused(Attempt(listener, call, _proceed))
            else:
                self._refused(Attempt(listener, call, handler))

    def judge(
        self, pid: int, call: tuple[int, ...], done: Callable[[int], None], *, by_default: bool
    ) -> None:
        """See `plan.Overseer`."""
        relayed, asked = _Relayed(done), notify.Notification(0, pid, call[0], call[1:])
        if asked.number not in abi.SYSCALLS.values():
            done(-errno.EPERM)
        elif by_default:
            self._handlers.get(asked.number, self.refuse)(relayed, asked)
        else:
            self._refused(Attempt(relayed, asked, _proceed))

    def refuse(self, listener: Listener, call: Notification) -> None:
        self._refused(Attempt(listener, call))

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            self._loop.unwatch(listener.fd)
            os.close(listener.fd)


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
            if paired and listener.is_waiting(call):  # No descriptor can be taken back on EFAULT.
                notify.write_memory(call, call.args[3], b"\xff" * 8)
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
