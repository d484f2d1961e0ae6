"""Notices a guest's connect to a socket file, under an engine that has no runtime to report it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from chimera.isolation.seccomp import INTERNET_LENGTHS
from chimera.linux import abi, notify

if TYPE_CHECKING:
    from chimera.isolation.steps import Overseer, Trap

_LOCAL = abi.words(abi.AF_UNIX, size=2)


def watching(overseer: Overseer, onward: Trap | None) -> Trap:
    """The view is what refuses the call, so nothing depends on what is read here."""

    def trap(listener: notify.Listener, call: notify.Notification) -> None:
        length, path = call.args[2] & 0xFFFFFFFF, b""
        if length not in INTERNET_LENGTHS:
            try:
                address = notify.read_memory(call, call.args[1], min(length, 128))
                path = address[2:].partition(b"\0")[0] if address.startswith(_LOCAL) else b""
            except OSError:
                pass
        if path.startswith(b"/") and listener.is_waiting(call):
            overseer.notice_socket(call.thread, path)
        if onward:
            onward(listener, call)
        else:
            listener.proceed(call)

    return trap
