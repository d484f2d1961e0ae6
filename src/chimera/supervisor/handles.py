"""A sandbox that stays: with its supervisor on a thread of this process, or in another one."""

from __future__ import annotations

import atexit
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

from chimera.control.client import ControlClient, GoneError, NotRunningError, joining
from chimera.control.commands import CommandRequest, CommandResult
from chimera.linux.loop import CallQueue, Loop
from chimera.linux.rlimit import raise_nofile_limit
from chimera.supervisor.asking import CallbackAsker
from chimera.supervisor.lasting import Lasting
from chimera.supervisor.supervisor import Supervisor
from chimera.workspace.manifest import SERVE
from chimera.workspace.store import Store, WorkspaceDir

if TYPE_CHECKING:
    from chimera.policy.options import Settings
    from chimera.supervisor.active import ActiveSandbox
    from chimera.supervisor.asking import Denial


class SupervisorThread:
    """Unless `keep` is called, it leaves a new workspace behind only if a command has run."""

    fields: tuple[tuple[bytes, bytes], ...] = ()
    """What each of its commands is sent with."""

    def __init__(
        self,
        settings: Settings,
        say: Callable[[str], None],
        place: CommandRequest,
        decide: Callable[[Denial], str] | None = None,
        *,
        sums_up: bool = False,
    ) -> None:
        loop = Loop()
        self._calls = CallQueue(loop)
        kind = Lasting if place.argv == SERVE else Supervisor
        self.session = kind(settings, say, loop, owns_process=sums_up)
        self.session.asker = CallbackAsker(self._calls, decide) if decide else None
        self.outcome: CommandResult | None = None
        self.id = ""
        self._live: ActiveSandbox | None = None
        self._owner = os.getpid()
        self._store = Store()
        self._stored: WorkspaceDir | None = None
        self._failure: BaseException | None = None
        self._settled = threading.Event()
        self._turn = threading.Lock()
        self._thread = threading.Thread(
            target=self._serve, args=(place,), name="chimera supervisor", daemon=True
        )
        self._thread.start()
        _up.add(self)

    def _serve(self, place: CommandRequest) -> None:
        # Signals are the main thread's, whose waits only they interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        try:
            self.outcome = self.session.serve(place, self._ready)
        except BaseException as error:
            self._failure = error
        finally:
            self._calls.close()
            self._settled.set()

    def _ready(self, live: ActiveSandbox) -> None:
        self._live, live.is_provisional = live, True
        self._stored, self.id = WorkspaceDir(self._store, live.workspace.id), live.workspace.id
        raise_nofile_limit(self._stored.fd)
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

    def keep(self) -> None:
        assert self._live
        self._live.is_provisional = False

    @property
    def kept_in(self) -> str | None:
        """The workspace that it has left."""
        return self.session.workspace_id

    @property
    def is_fresh(self) -> bool:
        """It is up, has not been given a command, and hides all that a new one would."""
        live = self._live
        if not live or live.commands or live.is_over or not self._thread.is_alive():
            return False
        return not live.newly_matched()

    def connect(self) -> ControlClient:
        try:
            with self._turn:
                if self._stored:
                    return ControlClient(self._stored)
        except NotRunningError:
            pass
        self.close()
        raise GoneError(" ".join([f"sandbox {self.id} has ended", *self._warnings()]))

    def _warnings(self) -> list[str]:
        return [f"({warning})" for warning in self.outcome.warnings] if self.outcome else []

    def explain_end(self) -> None:
        """It has ended under a command. Raises what made it fail, if anything did."""
        self.close()

    def close(self) -> None:
        """End it. Raises, once, what made it fail."""
        if os.getpid() != self._owner:  # a forked copy
            return
        self._calls.post(self.session.stop)
        self._thread.join()
        _up.discard(self)
        with self._turn:
            stored, self._stored = self._stored, None
            failure, self._failure = self._failure, None
        if stored:
            stored.close()
        if failure:
            raise failure


_up: set[SupervisorThread] = set()


@atexit.register
def _close_all() -> None:
    """Otherwise they would end as at a crash, and a workspace to be discarded would stay."""
    with ExitStack() as ending:
        for warm in list(_up):
            ending.callback(warm.close)


class RemoteSupervisor:
    """Another's sandbox, used like a `SupervisorThread`. It goes on when this is closed."""

    kept_in = None
    is_fresh = False

    def __init__(self, stored: WorkspaceDir, settings: Settings, *, keeps: bool) -> None:
        self.keeps = keeps
        self.id, self._store, self.fields = stored.id, stored.store, joining(settings)

    def connect(self) -> ControlClient:
        with WorkspaceDir(self._store, self.id) as stored:
            return ControlClient(stored)

    def keep(self) -> None:
        pass

    explain_end = close = keep


def join(stored: WorkspaceDir, settings: Settings) -> RemoteSupervisor | None:
    """None if no sandbox runs there. One that was killed has left its socket."""
    try:
        with ControlClient(stored) as client:
            keeps = bool(client.request(b"status").number(b"kept"))
    except (NotRunningError, GoneError):
        return None
    return RemoteSupervisor(stored, settings, keeps=keeps)
