"""The handlers: one prints each call, and one counts them."""

import os
import select
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from chimera import syscalls
from chimera.syscalls import NoResult, SystemCall, SystemCalls
from chimera.tracing import arguments
from chimera.tracing.signatures import SIGNATURES, UNKNOWN

_POLL_INTERVAL = 0.1
"""Seconds between looks for a call that blocks. It is shown when two looks have found it."""


class TraceOutput:
    """Writes at once, so that a trace is whole up to a crash. A failure leaves the guest alone."""

    def __init__(self, fd: int) -> None:
        self._fd, self._is_terminal = fd, os.isatty(fd)
        self.error: OSError | None = None
        """What stopped the writing."""

    def write(self, lines: str) -> None:
        if self._is_terminal:  # The guest has the foreground, which matters under `stty tostop`.
            signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTOU])
        data = lines.encode()
        while data and not self.error:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:  # A guest that shares the stream has set O_NONBLOCK.
                waiting = select.poll()
                waiting.register(self._fd, select.POLLOUT)
                waiting.poll()
            except OSError as error:
                self.error = error


@dataclass(eq=False)
class _PendingCall:
    """The first half of the line of a call that has not returned."""

    tid: int
    text: str


class CallPrinter(SystemCalls):
    """Writes a line to `fd` for each call, when it returns.

    One that blocks, or that another thread's call overtakes, gets two lines instead. So the lines
    are in the order in which the calls began, and at most one call has begun unseen.
    """

    def __init__(self, calls: Collection[str] | None, fd: int) -> None:
        self.calls, self._output = calls, TraceOutput(fd)
        self._lock = threading.Lock()
        self._unseen: _PendingCall | None = None
        self._first_tid: int | None = None
        self._are_several = False
        self._finished = threading.Event()

    def handle(self, call: SystemCall) -> None:
        signature = SIGNATURES.get(call.name, UNKNOWN)
        kinds, known = list(enumerate(signature.kinds)), signature.known_before
        comma = ", " if 0 < known < len(kinds) else ""
        head = f"{call.name}({_format_arguments(call, kinds[:known])}{comma}"
        pending = _PendingCall(call.tid, head)
        self._begin(pending)
        result = syscalls.perform(call)
        rest = f"{_format_arguments(call, kinds[known:], result)}) = "
        rest += arguments.format_result(signature, result)
        with self._lock:
            if self._unseen is pending:
                self._unseen = None
                self._print(call.tid, pending.text + rest)
            else:
                self._show_unseen()
                self._print(call.tid, f"<... {call.name} resumed>{rest}")

    def finish(self) -> OSError | None:
        """Call when the sandbox has ended. Returns what stopped the writing, if anything did."""
        self._finished.set()
        with self._lock:
            self._show_unseen()
        return self._output.error

    def _begin(self, pending: _PendingCall) -> None:
        with self._lock:
            if self._first_tid is None:
                self._first_tid = pending.tid
                threading.Thread(target=self._watch, daemon=True).start()
            self._are_several |= pending.tid != self._first_tid
            self._show_unseen()
            self._unseen = pending

    def _watch(self) -> None:
        before = None
        while not self._finished.wait(_POLL_INTERVAL):
            with self._lock:
                if self._unseen is before:
                    self._show_unseen()
                before = self._unseen

    def _show_unseen(self) -> None:
        if self._unseen:
            self._print(self._unseen.tid, f"{self._unseen.text.rstrip()} <unfinished ...>")
            self._unseen = None

    def _print(self, tid: int, line: str) -> None:
        self._output.write(f"[pid {tid}] {line}\n" if self._are_several else f"{line}\n")


def _format_arguments(
    call: SystemCall, kinds: Iterable[tuple[int, str]], result: int | NoResult | None = None
) -> str:
    words = (arguments.format_argument(call, index, kind, result) for index, kind in kinds)
    return ", ".join(word for word in words if word is not None)


@dataclass
class _CallStats:
    """One row of the table."""

    seconds: float = 0
    calls: int = 0
    errors: int = 0

    def row(self, name: str, all_seconds: float) -> str:
        share = 100 * self.seconds / (all_seconds or 1)
        each = 1e6 * self.seconds / (self.calls or 1)
        errors = self.errors or ""
        return f"{share:6.2f} {self.seconds:11.6f} {each:11.0f} {self.calls:9} {errors:9} {name}\n"


class CallCounter(SystemCalls):
    """Writes a table to `fd` at the end. Its times are by the clock, with the trip to Python."""

    def __init__(self, calls: Collection[str] | None, fd: int) -> None:
        self.calls, self._output = calls, TraceOutput(fd)
        self._lock = threading.Lock()
        self._stats: defaultdict[str, _CallStats] = defaultdict(_CallStats)

    def handle(self, call: SystemCall) -> None:
        began = time.perf_counter()
        result = syscalls.perform(call)
        seconds = time.perf_counter() - began
        with self._lock:
            stats = self._stats[call.name]
            stats.seconds += seconds
            stats.calls += result is not NoResult.PUT_OFF
            stats.errors += isinstance(result, int) and result < 0

    def finish(self) -> OSError | None:
        """Call when the sandbox has ended. Returns what stopped the writing, if anything did."""
        with self._lock:
            rows = sorted(self._stats.items(), key=lambda row: -row[1].seconds)
        total = _CallStats(
            sum(stats.seconds for _, stats in rows),
            sum(stats.calls for _, stats in rows),
            sum(stats.errors for _, stats in rows),
        )
        rule = " ".join("-" * width for width in (6, 11, 11, 9, 9, 16)) + "\n"
        body = "".join(stats.row(name, total.seconds) for name, stats in rows)
        head = "% time     seconds  usecs/call     calls    errors syscall\n"
        self._output.write(head + rule + body + rule + total.row("total", total.seconds))
        return self._output.error
