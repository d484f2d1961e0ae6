"""The event loop: descriptors, timers, idle tasks, and calls from other threads."""

import os
import select
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import TypeAlias

Timer: TypeAlias = tuple[float, Callable[[], object]]


class Loop:
    """One thread's poll loop. It stands in for asyncio, which is slow to import."""

    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._timers: list[Timer] = []
        self._idle_tasks: list[Generator[object, None, None]] = []

    def watch(self, fd: int, ready: Callable[[int], None], events: int = select.POLLIN) -> None:
        """`ready` gets the poll events."""
        self._watchers[fd] = ready
        self._poll.register(fd, events)

    def unwatch(self, fd: int) -> None:
        if self._watchers.pop(fd, None):
            self._poll.unregister(fd)

    def after(self, seconds: float, due: Callable[[], object]) -> Timer:
        timer = (time.monotonic() + seconds, due)
        self._timers.append(timer)
        self._timers.sort(key=lambda timer: timer[0])
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None and timer in self._timers:
            self._timers.remove(timer)

    def idle_task(self, work: Iterator[object], *, first: bool = False) -> None:
        """Work that can be dropped, in steps short enough for a guest to wait on one."""
        self._idle_tasks.insert(0 if first else len(self._idle_tasks), _forgiving(work))

    def drop_tasks(self) -> None:
        while self._idle_tasks:
            self._idle_tasks.pop().close()
        self._timers.clear()

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._idle_tasks:
                wait: float | None = 0
            elif self._timers:
                wait = min(max(self._timers[0][0] - time.monotonic(), 0), 3600) * 1000
            else:
                wait = None
            ready = self._poll.poll(wait)
            # One watcher may close another's descriptor, and a third get its number.
            for fd, events, watcher in [(*each, self._watchers.get(each[0])) for each in ready]:
                if watcher and self._watchers.get(fd) is watcher:
                    watcher(events)
            if self._timers and self._timers[0][0] <= time.monotonic():
                self._timers.pop(0)[1]()
            elif self._idle_tasks and not ready:
                try:
                    next(self._idle_tasks[0])
                except StopIteration:
                    self._idle_tasks.pop(0)


def _forgiving(work: Iterator[object]) -> Generator[object, None, None]:
    """Idle tasks read directories that others are changing. The run goes on if one fails."""
    with suppress(OSError):
        yield from work


class CallQueue:
    """Lets other threads have functions called in the loop."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._lock = threading.Lock()
        self._posted: list[Callable[[], object]] = []
        self._eventfd: int | None = os.eventfd(0)
        loop.watch(self._eventfd, self.take)

    def post(self, work: Callable[[], object]) -> None:
        """From any thread. After `close` it is dropped."""
        with self._lock:
            if self._eventfd is not None:
                self._posted.append(work)
                os.eventfd_write(self._eventfd, 1)

    def take(self, _: int = 0) -> None:
        """In the loop: do what has been posted so far."""
        with self._lock:
            if self._eventfd is None or not self._posted:
                return
            os.eventfd_read(self._eventfd)
            posted, self._posted = self._posted, []
        for work in posted:
            work()

    def close(self) -> None:
        with self._lock:
            fd, self._eventfd = self._eventfd, None
        if fd is not None:
            self._loop.unwatch(fd)
            os.close(fd)
