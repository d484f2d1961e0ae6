"""Handles on a warm sandbox, whose supervisor is on a thread of this process or in another one.

Either way, commands go through the control socket.
"""

import atexit
import os
import signal
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress

from chimera import jsontext
from chimera.control.client import ControlClient, GoneError, NotRunningError
from chimera.control.commands import CommandRequest
from chimera.errors import UsageError
from chimera.linux.loop import CallQueue, Loop
from chimera.linux.rlimit import raise_nofile_limit
from chimera.policy.options import Settings
from chimera.supervisor import grants
from chimera.supervisor.asking import CallbackAsker, Denial
from chimera.supervisor.supervisor import RunResult, Supervisor
from chimera.workspace.store import Store, WorkspaceDir


class SupervisorThread:
    """Runs a supervisor on a thread of its own.

    Unless `keep` is called, it leaves a new workspace behind only if a command has run.
    """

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
        ask = CallbackAsker(self._calls, decide) if decide else None
        self._supervisor = Supervisor(settings, place, say, loop, owns_process=sums_up, ask=ask)
        self.result: RunResult | None = None
        self.id = ""
        self._owner = os.getpid()
        self._store = Store()
        self._directory: WorkspaceDir | None = None
        self._failure: BaseException | None = None
        self._ready_or_failed = threading.Event()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, name="chimera supervisor", daemon=True)
        self._thread.start()
        _running.add(self)

    def _serve(self) -> None:
        # Signals are the main thread's, whose waits only they interrupt.
        signal.pthread_sigmask(signal.SIG_BLOCK, range(1, 32))
        try:
            self.result = self._supervisor.serve(self._ready, keep=False)
        except BaseException as error:
            self._failure = error
        finally:
            self._calls.close()
            self._ready_or_failed.set()

    def _ready(self, workspace_id: str) -> None:
        self._directory, self.id = WorkspaceDir(self._store, workspace_id), workspace_id
        raise_nofile_limit(self._directory.fd)
        self._ready_or_failed.set()

    def wait_until_ready(self) -> None:
        """Raises why it could not start, or ends it if the wait is interrupted."""
        try:
            self._ready_or_failed.wait()
        except BaseException:
            self.close()
            raise
        if not self.id:
            self.close()

    def keep(self) -> None:
        self._calls.post(self._supervisor.keep_workspace)

    @property
    def kept_in(self) -> str | None:
        """The workspace that it has left."""
        return self._supervisor.kept_in

    @property
    def is_fresh(self) -> bool:
        return self._thread.is_alive() and self._supervisor.is_fresh

    def connect(self) -> ControlClient:
        with suppress(NotRunningError), self._lock:
            if self._directory:
                return ControlClient(self._directory)
        self.close()
        warnings = self.result.command.warnings if self.result else ()
        raise GoneError(f"sandbox {self.id} has ended" + "".join(f" ({each})" for each in warnings))

    def explain_end(self) -> None:
        """It has ended under a command. Raises what made it fail, if anything did."""
        self.close()

    def close(self) -> None:
        """End it. Raises, once, what made it fail."""
        if os.getpid() != self._owner:  # a forked copy
            return
        self._calls.post(self._supervisor.stop)
        self._thread.join()
        _running.discard(self)
        with self._lock:
            directory, self._directory = self._directory, None
            failure, self._failure = self._failure, None
        if directory:
            directory.close()
        if failure:
            raise failure


_running: set[SupervisorThread] = set()


@atexit.register
def _close_all() -> None:
    """Otherwise they would end as at a crash, and a workspace to be discarded would stay."""
    with ExitStack() as ending:
        for thread in list(_running):
            ending.callback(thread.close)


class RemoteSupervisor:
    """Another's sandbox, used like a `SupervisorThread`. It goes on when this is closed."""

    kept_in = None
    is_fresh = False

    def __init__(self, directory: WorkspaceDir, settings: Settings, *, keeps: bool) -> None:
        if settings.name is not None:
            raise UsageError("a running sandbox cannot be renamed; leave out --name")
        self.id, self._store, self.keeps = directory.id, directory.store, keeps
        policy = grants.resolve_paths(settings.policy)
        rest = jsontext.dumps(policy._replace(env=(), timeout=None).to_json())
        self.fields = [(b"pass", entry) for entry in policy.env]
        """The options go with each command, for the sandbox to check against its own."""
        self.fields += [(b"policy", rest.encode()), (b"engine", settings.engine.encode())]
        if policy.timeout is not None:
            self.fields.append((b"timeout", b"%r" % policy.timeout))

    def connect(self) -> ControlClient:
        with WorkspaceDir(self._store, self.id) as directory:
            return ControlClient(directory)

    def keep(self) -> None:
        pass

    explain_end = close = keep


def join(directory: WorkspaceDir, settings: Settings) -> RemoteSupervisor | None:
    """None if no sandbox runs there. One that was killed has left its socket."""
    try:
        with ControlClient(directory) as client:
            keeps = bool(client.request(b"status").number(b"kept"))
    except (NotRunningError, GoneError):
        return None
    return RemoteSupervisor(directory, settings, keeps=keeps)
