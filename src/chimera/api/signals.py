"""Signals, for a front end that has this process to itself."""

import os
import signal
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


def ending_signals() -> list[int]:
    """The signals at which a server should end. One that is ignored, as under nohup, stays so."""
    return not_ignored((signal.SIGINT, signal.SIGTERM, signal.SIGHUP))


def not_ignored(numbers: Iterable[int]) -> list[int]:
    return [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]


@contextmanager
def signal_pipe(numbers: Iterable[int]) -> Iterator[int]:
    """A descriptor from which to read the numbers of these signals, which do nothing else."""
    reading, writing = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    earlier = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    handlers = {number: signal.signal(number, lambda *_: None) for number in numbers}
    try:
        yield reading
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        signal.set_wakeup_fd(earlier)
        os.close(reading)
        os.close(writing)
