"""The event loop: descriptors, timers, and chores that run when nothing else is waiting."""

from __future__ import annotations

import select
import time
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, TypeAlias

if TYPE_CHECKING:
    Timer: TypeAlias = tuple[float, Callable[[], object]]


class Loop:
    def __init__(self) -> None:
        self._poll = select.poll()
        self._watchers: dict[int, Callable[[int], None]] = {}
        self._timers: list[Timer] = []
        self._chores: list[Generator[object, None, None]] = []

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

    def chore(self, work: Iterator[object], *, first: bool = False) -> None:
        """Work that can be dropped, in steps short enough for a guest to wait on one."""
        self._chores.insert(0 if first else len(self._chores), _forgiving(work))

    def drop_chores(self) -> None:
        while self._chores:
            self._chores.pop().close()
        self._timers.clear()

    def run_until(self, done: Callable[[], object]) -> None:
        while not done():
            if self._chores:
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
            elif self._chores and not ready:
                try:
                    next(self._chores[0])
                except StopIteration:
                    self._chores.pop(0)


def _forgiving(work: Iterator[object]) -> Generator[object, None, None]:
    """A chore reads folders that others are changing. If it trips, the run goes on without it."""
    try:
        yield from work
    except OSError:
        pass
