"""Asking the user about a denial: the question, its answers, and the guests that wait for one."""

import threading
import time
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from chimera.errors import HandlerError, UsageError
from chimera.linux.loop import CallQueue

Ask: TypeAlias = Callable[["Denial", Callable[[str], None]], None]
"""Puts the question without waiting. The callback gets one of ANSWERS, later, in the loop."""

ONCE, NO, ALWAYS, KILL = ANSWERS = ("once", "no", "always", "kill")
MAX_WAITING = 64
MAX_NOES = 3
"""After this many in a row for one subject, the answer is no for a while, without asking."""
QUIET_SECONDS = 60


class Denial(NamedTuple):
    """Something that a guest tried and the policy refuses."""

    kind: str
    """`call` for a system call, `host` for a connection, `request` for one over HTTP."""
    subject: str
    """The call's name, `HOST:PORT`, or the method and the URL."""
    program: str = ""
    """The name that the guest's process goes by, which it can choose."""


class CallbackAsker:
    """Asks a function of the user's, on a thread of its own, so that other guests go on."""

    def __init__(self, calls: CallQueue, decide: Callable[[Denial], str]) -> None:
        self._calls, self._decide = calls, decide

    def __call__(self, denial: Denial, done: Callable[[str], None]) -> None:
        threading.Thread(target=self._ask, args=(denial, done), daemon=True).start()

    def _ask(self, denial: Denial, done: Callable[[str], None]) -> None:
        try:
            answer = self._decide(denial)
            if answer not in ANSWERS:
                choices = ", ".join(map(repr, ANSWERS))
                raise UsageError(f"ask returned {answer!r}; return one of {choices}")
        except BaseException as error:
            failure = HandlerError(error)

            def fail() -> None:
                raise failure

            self._calls.post(fail)
        else:
            self._calls.post(lambda: done(answer))


class Waiter:
    """A guest that waits for the user's answer."""

    def __init__(
        self, denial: Denial, is_waiting: Callable[[], bool], settle: Callable[[str], None]
    ) -> None:
        self.denial, self.is_waiting, self.settle = denial, is_waiting, settle
        self.key = (denial.kind, denial.subject)


class QuestionQueue:
    """Puts one question at a time, and keeps a flood of them from the user.

    Every answer but `once` holds for all that wait for the same thing.
    """

    def __init__(self, ask: Ask, granted: Callable[[Denial, str], None]) -> None:
        """`granted` hears of each yes that the user gives."""
        self._ask, self._granted = ask, granted
        self._waiting: list[Waiter] = []
        self._is_asking = False
        self._always: set[tuple[str, str]] = set()
        self._noes: dict[tuple[str, str], tuple[int, float]] = {}
        """How many came in a row, and when the last did."""

    def put(self, waiter: Waiter) -> None:
        if waiter.key in self._always:
            waiter.settle(ALWAYS)
        elif self._recent_noes(waiter.key) >= MAX_NOES or len(self._waiting) >= MAX_WAITING:
            waiter.settle(NO)
        else:
            self._waiting.append(waiter)
            self._ask_next()

    def _recent_noes(self, key: tuple[str, str]) -> int:
        count, when = self._noes.get(key, (0, 0))
        return count if time.monotonic() - when < QUIET_SECONDS else 0

    def _ask_next(self) -> None:
        while self._waiting and not self._is_asking:
            if self._waiting[0].is_waiting():
                self._is_asking = True
                self._ask(self._waiting[0].denial, self._answered)
            else:
                self._waiting.pop(0).settle(NO)

    def _answered(self, answer: str) -> None:
        if not self._waiting:  # The sandbox has ended.
            return
        first = self._waiting[0]
        if answer in (ONCE, ALWAYS):
            self._noes.pop(first.key, None)
            if answer == ALWAYS:
                self._always.add(first.key)
            self._granted(first.denial, answer)
        else:
            self._noes[first.key] = (self._recent_noes(first.key) + 1, time.monotonic())
        alike = [first] if answer == ONCE else [w for w in self._waiting if w.key == first.key]
        self._waiting = [waiter for waiter in self._waiting if waiter not in alike]
        for waiter in alike:
            waiter.settle(answer)
        self._is_asking = False
        self._ask_next()

    def close(self) -> None:
        waiting, self._waiting = self._waiting, []
        for waiter in waiting:
            waiter.settle(NO)
