"""The sandbox's one seccomp listener. Whatever nobody has asked to hear of is a refusal."""

import errno
import os
import select
from collections.abc import Callable, Mapping
from typing import TypeAlias

from chimera.engines.protocol import DeniedSyscall
from chimera.isolation import bpf
from chimera.isolation.bpf import Case
from chimera.linux import abi
from chimera.linux.loop import Loop
from chimera.linux.notify import Listener, Notification

Trap: TypeAlias = Callable[[Listener, Notification], None]
"""Answers a system call that seccomp sent to the supervisor."""


def proceed(listener: Listener, call: Notification) -> None:
    listener.proceed(call)


class Traps:
    """Routes each trapped call to what answers it, or reports it as denied."""

    def __init__(
        self,
        loop: Loop,
        fd: int | None,
        denied: Mapping[str, list[Case]],
        can_allow: Callable[[str, tuple[int, ...]], bool],
        deny: Callable[[DeniedSyscall], None],
    ) -> None:
        """`denied` and `can_allow` are from the `Confinement`."""
        self._loop, self._can_allow, self._deny = loop, can_allow, deny
        self._handlers: dict[int, Trap] = {}
        self._denied = {abi.SYSCALLS[name]: cases for name, cases in denied.items()}
        self._listener: Listener | None = None
        if fd is not None:
            # Its own, to close once the guests are gone: until then they would get ENOSYS.
            listener = self._listener = Listener(os.dup(fd))
            loop.watch(listener.fd, lambda events: self._ready(listener, events))

    def route(self, names: tuple[str, ...], handler: Trap) -> None:
        self._handlers.update({abi.SYSCALLS[n]: handler for n in names if n in abi.SYSCALLS})

    def _ready(self, listener: Listener, events: int) -> None:
        if not events & select.POLLIN:
            # POLLERR only means that a signal came while poll waited for the listener's lock.
            if events != select.POLLERR:
                self._loop.unwatch(listener.fd)
        elif call := listener.receive():
            if call.number not in self._denied:
                self.dispatch(listener, call)
            elif bpf.verdict(self._denied[call.number], call.args) == bpf.ALLOW:
                self.refuse(listener, call, proceed)
            else:
                self.refuse(listener, call, self._handlers.get(call.number))

    def dispatch(self, listener: Listener, call: Notification) -> None:
        """For a call that is trapped whatever --deny-syscall says."""
        self._handlers.get(call.number, self.refuse)(listener, call)

    def refuse(self, listener: Listener, call: Notification, onward: Trap | None = None) -> None:
        """`onward` takes a call that only --deny-syscall refuses, if it is allowed after all."""
        name = next(name for name, number in abi.SYSCALLS.items() if number == call.number)

        def settle(is_allowed: bool) -> None:
            if is_allowed:
                (onward or proceed)(listener, call)
            else:
                listener.answer(call, -errno.EPERM)

        can_allow = onward is not None or self._can_allow(name, call.args)
        self._deny(
            DeniedSyscall(name, call.thread, can_allow, settle, lambda: listener.is_waiting(call))
        )

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            self._loop.unwatch(listener.fd)
            os.close(listener.fd)
