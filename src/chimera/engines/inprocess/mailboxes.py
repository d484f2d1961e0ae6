"""A sandbox's mailboxes, each with the thread that runs the user's handler for one guest thread."""

from __future__ import annotations

import errno
import mmap
import os
import threading
import time
from typing import TYPE_CHECKING

from chimera.engines.inprocess import wire
from chimera.engines.inprocess.handles import refuse
from chimera.engines.inprocess.mailbox import Mailbox
from chimera.errors import HandlerError

if TYPE_CHECKING:
    from chimera.plan import Loop
    from chimera.syscalls import SystemCalls

LAST_WORDS = 2.0
"""Seconds that handlers get to return once their sandbox has ended."""


class Mailboxes:
    def __init__(self, handler: SystemCalls, terms: int, shared: int) -> None:
        self._handler = handler
        size = wire.MAILBOX_COUNT * wire.LETTER_SIZE
        self._ours, self._theirs = (
            memoryview(mmap.mmap(fd, size, offset=wire.MAILBOX_OFFSET)) for fd in (terms, shared)
        )
        self._free = list(reversed(range(wire.MAILBOX_COUNT)))
        self._open: dict[int, tuple[Mailbox, threading.Thread]] = {}
        self._lock = threading.Lock()
        self._raised: list[BaseException] = []
        self._alarm: int | None = os.eventfd(0)
        self._loop: Loop | None = None

    def serve(self, loop: Loop) -> None:
        assert self._alarm is not None
        self._loop = loop
        loop.watch(self._alarm, self._sound)

    def _sound(self, _: int) -> None:
        raise HandlerError(self._raised[0])

    def open(self, process: int, pid: int, tid: int, after_exec: int) -> int:
        """`process` is the caller's pid here, which the kernel vouches for."""
        with self._lock:
            if after_exec:  # All of the old program's threads are gone.
                for old, _ in self._open.values():
                    if old.process == process:
                        old.abandon()
            if not self._free:
                raise refuse(errno.EAGAIN)
            number = self._free.pop()
            place = slice(number * wire.LETTER_SIZE, (number + 1) * wire.LETTER_SIZE)
            box = Mailbox(self._ours[place], self._theirs[place], process, pid, tid)
            thread = threading.Thread(
                target=self._attend, args=(number, box), name=f"chimera guest {tid}", daemon=True
            )
            try:
                thread.start()
            except RuntimeError:
                self._free.append(number)
                raise refuse(errno.EAGAIN) from None
            self._open[number] = (box, thread)
        return number

    def take_gift(self, process: int, number: int) -> int:
        box = self._open.get(number, (None,))[0]
        if box is None or box.process != process or not box.gifts:
            raise refuse(errno.EBADF)
        try:
            return box.gifts.pop()
        except IndexError:
            raise refuse(errno.EBADF) from None

    def _attend(self, number: int, box: Mailbox) -> None:
        try:
            box.attend(self._handler)
        except BaseException as error:
            with self._lock:  # The mailbox stays taken: its guest waits until it is killed.
                self._raised.append(error)
                if self._alarm is not None:
                    os.eventfd_write(self._alarm, 1)
            return
        with self._lock:
            del self._open[number]
            self._free.append(number)

    def close(self) -> None:
        with self._lock:
            left = list(self._open.values())
        for box, _ in left:
            box.abandon()
        deadline = time.monotonic() + LAST_WORDS
        for _, thread in left:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            alarm, self._alarm = self._alarm, None
        if alarm is not None:
            if self._loop:
                self._loop.unwatch(alarm)
            os.close(alarm)

    def check(self) -> None:
        """Raises what a handler has raised, even after the command's end."""
        if self._raised:
            raise HandlerError(self._raised[0])
