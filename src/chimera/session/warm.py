"""A sandbox that stays, with its supervisor on a thread of this process."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera.session.callbacks import CallbackAsker
from chimera.session.client import Client, GoneError, NotRunningError
from chimera.session.run import Command, Outcome, Session
from chimera.supervisor.inbox import Inbox
from chimera.supervisor.loop import Loop
from chimera.workspace.store import Store, Stored

if TYPE_CHECKING:
    from chimera.policy.options import Settings
    from chimera.session.live import Live
    from chimera.supervisor.asking import Denial


class Warm:
    """`with_command`: it ends with the first command that it is given."""

    def __init__(
        self,
        settings: Settings,
        say: Callable[[str], None],
        place: Command,
        decide: Callable[[Denial], str] | None = None,
        *,
        with_command: bool = False,
        sums_up: bool = False,
    ) -> None:
        loop = Loop()
        self._inbox = Inbox(loop)
        self.session = Session(settings, say, loop, owns_process=sums_up)
        self.session.asker = CallbackAsker(self._inbox, decide) if decide else None
        self.outcome: Outcome | None = None
        self.id = ""
        self._with_command = with_command
        self._store = Store()
        self._stored: Stored | None = None
        self._failure: BaseException | None = None
        self._settled = threading.Event()
        self._turn = threading.Lock()
        self._thread = threading.Thread(
            target=self._serve, args=(place,), name="chimera supervisor", daemon=True
        )
        self._thread.start()

    def _serve(self, place: Command) -> None:
        # Signals are the main thread's, whose waits only they interrupt.
        _signal.pthread_sigmask(_signal.SIG_BLOCK, range(1, 32))
        try:
            self.outcome = self.session.serve(place, self._ready)
        except BaseException as error:
            self._failure = error
        finally:
            self._inbox.close()
            self._settled.set()

    def _ready(self, live: Live) -> None:
        live.ends_with_command = self._with_command
        self._stored, self.id = Stored(self._store, live.workspace.id), live.workspace.id
        self._settled.set()

    def wait_until_ready(self) -> None:
        """Raises why it could not start, or ends it if the wait is interrupted."""
        try:
            self._settled.wait()
        except BaseException:
            self.close()
            raise
        if not self.id:
            self.close()

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def connect(self) -> Client:
        try:
            with self._turn:
                if self._stored:
                    return Client(self._stored)
        except NotRunningError:
            pass
        self.close()
        raise GoneError(" ".join([f"sandbox {self.id} has ended", *self._remarks()]))

    def _remarks(self) -> list[str]:
        return [f"({remark})" for remark in self.outcome.remarks] if self.outcome else []

    def close(self) -> None:
        """End it. Raises, once, what made it fail."""
        self._inbox.post(self.session.stop)
        self._thread.join()
        with self._turn:
            stored, self._stored = self._stored, None
            failure, self._failure = self._failure, None
        if stored:
            stored.close()
        if failure:
            raise failure
