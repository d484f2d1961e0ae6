"""Puts a sandbox's questions to a function of the user's."""

from __future__ import annotations

import threading
from collections.abc import Callable

from chimera.errors import HandlerError, UsageError
from chimera.supervisor import asking
from chimera.supervisor.inbox import Inbox


class CallbackAsker:
    """The function runs on a thread of its own, so that other guests go on meanwhile."""

    def __init__(self, inbox: Inbox, decide: Callable[[asking.Denial], str]) -> None:
        self._inbox, self._decide = inbox, decide

    def __call__(self, denial: asking.Denial, done: Callable[[str], None]) -> None:
        threading.Thread(target=self._ask, args=(denial, done), daemon=True).start()

    def _ask(self, denial: asking.Denial, done: Callable[[str], None]) -> None:
        try:
            answer = self._decide(denial)
            if answer not in asking.ANSWERS:
                choices = ", ".join(map(repr, asking.ANSWERS))
                raise UsageError(f"ask returned {answer!r}; return one of {choices}")
        except BaseException as error:
            failure = HandlerError(error)

            def fail() -> None:
                raise failure

            self._inbox.post(fail)
        else:
            self._inbox.post(lambda: done(answer))
