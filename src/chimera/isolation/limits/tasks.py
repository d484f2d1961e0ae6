"""--pids and --cpu where there is no cgroup for them."""

from __future__ import annotations

import os
from collections.abc import Callable

from chimera.isolation.limits import hits, machine_tasks
from chimera.isolation.limits.guests import Census, Guest
from chimera.isolation.limits.hits import Hits

# A sandbox this far past its limit forks faster than its processes can be killed one by one.
_RUNAWAY = 1024


class TaskWatch:
    def __init__(self, most: int, record: Hits, end: Callable[[], None], *, is_held: bool) -> None:
        """`is_held`: the kernel refuses further forks, and all that is left to do is to say so."""
        self._most, self._hits, self._end, self._is_held = most, record, end, is_held
        self._count = most  # until the first look
        self._latest_pid = machine_tasks()[1]
        self._was_full = False

    def is_near(self, short_by: int = 0) -> bool:
        """Whether enough pids have been given out since the last look to reach the limit."""
        latest = machine_tasks()[1]
        born = latest - self._latest_pid
        return not latest or born < 0 or self._count + born >= self._most - short_by

    def look(self, census: Census) -> list[Guest]:
        self._latest_pid = machine_tasks()[1]
        guests = census.take()
        self._count = sum(guest.threads for guest in guests)
        if self._is_held:
            self._note_full(self._count)
        elif self._count > self._most + _RUNAWAY:
            self._hits.add("pids", self._count, hits.ENDED)
            self._end()
        elif self._count > self._most:
            self._thin_out([guest for guest in guests if guest.is_alive])
        return guests

    def look_between_commands(self, census: Census) -> None:
        """A shell that cannot fork may exit at once, and leave the sandbox one short of full."""
        if self.is_near(short_by=1):  # The last look may have missed the shell already.
            was_full = self._was_full
            self.look(census)
            if self._is_held and self._count == self._most - 1 > 0:
                self._was_full = was_full
                self._note_full(self._most)

    def _note_full(self, count: int) -> None:
        if count >= self._most and not self._was_full:
            self._hits.add("pids", count, hits.REFUSED)
        self._was_full = count >= self._most

    def _thin_out(self, alive: list[Guest]) -> None:
        """The newest go, as they are the ones that the kernel would have refused."""
        peak = count = sum(guest.threads for guest in alive)
        killed = 0
        for guest in sorted(alive, key=lambda guest: (guest.born, guest.pid), reverse=True):
            if count <= self._most:
                break
            count -= guest.threads
            killed += guest.kill()
        if killed:
            self._hits.add("pids", peak, hits.KILLED, killed)


def choose_processors(count: int) -> set[int]:
    """From a random one on, so that sandboxes do not all crowd on the first."""
    allowed = sorted(os.sched_getaffinity(0))
    first = int.from_bytes(os.urandom(2)) % len(allowed)
    return set((allowed[first:] + allowed[:first])[:count])


def keep_on(processors: set[int], guests: list[Guest]) -> None:
    """A thread is free to widen its affinity, so it is put back."""
    for guest in guests:
        for thread in guest.thread_ids() if guest.threads > 1 else [guest.pid]:
            try:
                if not os.sched_getaffinity(thread) <= processors:
                    os.sched_setaffinity(thread, processors)
            except OSError:
                pass  # It has ended.
