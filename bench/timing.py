"""Times rivals in turns, so that whatever else the machine does falls on all of them alike."""

import random
import signal
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

PATIENCE = 60
"""Seconds that one run may take."""


class NoFigureError(Exception):
    """A rival has no figure. The text says why."""

    word = "failed"


class AbsentError(NoFigureError):
    word = "absent"


Trial = Callable[[], float]
"""Does the work once, checks it, and returns the seconds that count."""

Figure = float | NoFigureError


def timed(work: Callable[[], str]) -> tuple[float, str]:
    with _alarm():
        started = time.perf_counter()
        output = work()
        return time.perf_counter() - started, output


@contextmanager
def _alarm() -> Iterator[None]:
    """subprocess's own time-out waits by polling, which would add to a peer's time."""

    def ring(*_: object) -> None:
        raise NoFigureError(f"it took more than {PATIENCE} s")

    before = signal.signal(signal.SIGALRM, ring)
    signal.alarm(PATIENCE)
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


def medians(trials: Mapping[str, Trial], rounds: int, warm_up: int = 1) -> dict[str, Figure]:
    """The rounds that warm the caches come first. A rival that fails once is out."""
    samples: dict[str, list[float]] = {name: [] for name in trials}
    failures: dict[str, Figure] = {}
    # A run can leave the kernel work to finish, so nobody always follows the same rival.
    order = random.Random(0)
    for _ in range(warm_up + rounds):
        for name in order.sample(list(trials), len(trials)):
            try:
                if name not in failures:
                    samples[name].append(trials[name]())
            except NoFigureError as error:
                failures[name] = error
    return {
        name: failures.get(name) or statistics.median(samples[name][warm_up:]) for name in trials
    }
