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
from chimera.linux.loop import Loop

if TYPE_CHECKING:
    from chimera.syscalls import SystemCalls

LAST_WORDS = 2.0
"""Seconds that handlers get to return once their sandbox has ended."""


class Mailboxes:
    def __init__(self, handler: SystemCalls, terms: int, shared: int) -> None:
        self._handler = handler
        size = wire.MAILBOX_COUNT * wire.LETTER_SIZE
        self._maps = [mmap.mmap(fd, size, offset=wire.MAILBOX_OFFSET) for fd in (terms, shared)]
        self._free = list(reversed(range(wire.MAILBOX_COUNT)))
        self._open: dict[int, tuple[Mailbox, threading.Thread]] = {}
        self._leaving: list[threading.Thread] = []
        """They have given up their mailboxes, but may not have ended yet."""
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
            former = None
            if after_exec:  # All of the old program's threads are gone.
                for old, its_thread in self._open.values():
                    if old.process == process and old.replace():
                        former = its_thread
            if not self._free:
                raise refuse(errno.EAGAIN)
            number = self._free.pop()
            place = slice(number * wire.LETTER_SIZE, (number + 1) * wire.LETTER_SIZE)
            ours, theirs = (memoryview(each)[place] for each in self._maps)
            box = Mailbox(ours, theirs, process, pid, tid)
            thread = threading.Thread(
                target=self._attend,
                args=(number, box, former),
                name=f"chimera guest {tid}",
                daemon=True,
            )
            try:
                thread.start()
            except RuntimeError:
                box.release()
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

    def _attend(self, number: int, box: Mailbox, former: threading.Thread | None) -> None:
        raised = None
        try:
            if former:  # An exec's handler returns before the new program's first call comes.
                former.join()
            box.attend(self._handler)
        except BaseException as error:
            raised = error
        with self._lock:
            del self._open[number]
            box.release()
            if raised is None:
                self._free.append(number)
            else:  # The mailbox stays taken: its guest waits until it is killed.
                self._raised.append(raised)
                if self._alarm is not None:
                    os.eventfd_write(self._alarm, 1)
            self._leaving = [each for each in self._leaving if each.is_alive()]
            self._leaving.append(threading.current_thread())
            self._unmap_if_unused()

    def _unmap_if_unused(self) -> None:
        if self._alarm is None and not self._open:
            for each in self._maps:
                each.close()

    def close(self) -> None:
        with self._lock:
            left = [*self._leaving, *(thread for _, thread in self._open.values())]
            for box, _ in self._open.values():
                box.abandon()
        deadline = time.monotonic() + LAST_WORDS
        for thread in left:
            thread.join(max(deadline - time.monotonic(), 0))
        with self._lock:
            alarm, self._alarm = self._alarm, None
            self._unmap_if_unused()
        if alarm is not None:
            if self._loop:
                self._loop.unwatch(alarm)
            os.close(alarm)

    def check(self) -> None:
        """Raises what a handler has raised, even after the command's end."""
        if self._raised:
            raise HandlerError(self._raised[0])
