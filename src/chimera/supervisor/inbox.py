"""Lets other threads have something done in the loop."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from chimera.supervisor.loop import Loop


class Inbox:
    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._posted: list[Callable[[], object]] = []
        self._bell: int | None = os.eventfd(0)
        loop.watch(self._bell, self.take)

    def post(self, work: Callable[[], object]) -> None:
        """From any thread. After `close` it is dropped."""
        with self._lock:
            if self._bell is not None:
                self._posted.append(work)
                os.eventfd_write(self._bell, 1)

    def take(self, _: int = 0) -> None:
        """In the loop: do what has been posted so far."""
        with self._lock:
            if self._bell is None or not self._posted:
                return
            os.eventfd_read(self._bell)
            posted, self._posted = self._posted, []
        for work in posted:
            work()

    def close(self) -> None:
        with self._lock:
            bell, self._bell = self._bell, None
        if bell is not None:
            self._loop.unwatch(bell)
            os.close(bell)
