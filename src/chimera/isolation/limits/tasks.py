"""--pids and --cpu where there is no cgroup for them."""

import os
from collections.abc import Callable

from chimera.isolation.limits import hits, machine_tasks
from chimera.isolation.limits.guests import Census, Guest
from chimera.isolation.limits.hits import LimitHits

# A sandbox this far past its limit forks faster than its processes can be killed one by one.
_RUNAWAY = 1024


class TaskWatch:
    """Counts the guests' threads. RLIMIT_NPROC counts no refusals, so one can go unreported."""

    def __init__(
        self, limit: int, limit_hits: LimitHits, end: Callable[[], None], *, has_rlimit: bool
    ) -> None:
        """`has_rlimit`: the kernel refuses further forks, so this only has to say so."""
        self._limit, self._hits, self._end, self._has_rlimit = limit, limit_hits, end, has_rlimit
        self._count = limit  # until the first look
        self._latest_pid = machine_tasks()[1]
        self._was_full = False

    def is_near(self, short_by: int = 0) -> bool:
        """Whether enough pids have been given out since the last look to reach the limit."""
        latest = machine_tasks()[1]
        created = latest - self._latest_pid
        return not latest or created < 0 or self._count + created >= self._limit - short_by

    def poll(self, census: Census) -> list[Guest]:
        self._latest_pid = machine_tasks()[1]
        guests = census.take()
        self._count = sum(guest.threads for guest in guests)
        if self._has_rlimit:
            self._report_full(self._count)
        elif self._count > self._limit + _RUNAWAY:
            self._hits.add("pids", self._count, hits.ENDED)
            self._end()
        elif self._count > self._limit:
            self._kill_newest([guest for guest in guests if guest.is_alive])
        return guests

    def poll_between_commands(self, census: Census) -> None:
        """A shell that cannot fork may exit at once, and leave the sandbox one short of full."""
        if self.is_near(short_by=1):  # The last look may have missed the shell already.
            was_full = self._was_full
            self.poll(census)
            if self._has_rlimit and self._count == self._limit - 1 > 0:
                self._was_full = was_full
                self._report_full(self._limit)

    def _report_full(self, count: int) -> None:
        if count >= self._limit and not self._was_full:
            self._hits.add("pids", count, hits.REFUSED)
        self._was_full = count >= self._limit

    def _kill_newest(self, alive: list[Guest]) -> None:
        """The newest go, as they are the ones that the kernel would have refused."""
        peak = count = sum(guest.threads for guest in alive)
        killed = 0
        for guest in sorted(alive, key=lambda guest: (guest.start_time, guest.pid), reverse=True):
            if count <= self._limit:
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
