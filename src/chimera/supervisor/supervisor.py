"""The owner of one sandbox, from its start to its end.

A supervisor holds the workspace's lock and the control socket throughout, and one `ActiveSandbox`
at a time. `state.py` has the table that it follows. All of it runs on one loop: other threads post
calls to that loop, and other processes send requests to the socket.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, NamedTuple

from chimera import errors, jsontext, text
from chimera.control.commands import CommandRequest, CommandResult
from chimera.control.messages import Message, refuse_one_off
from chimera.control.server import ControlConnection, ControlServer
from chimera.engines import failures, selection
from chimera.engines.protocol import CallerJob, Command, Enforcement
from chimera.errors import ChimeraError, SetupError, UsageError
from chimera.linux import host
from chimera.linux.loop import Loop
from chimera.policy.options import Settings
from chimera.policy.visibility.closed import Visibility
from chimera.supervisor import asking, grants
from chimera.supervisor.active import ActiveSandbox, SupervisorContext
from chimera.supervisor.command import RunningCommand
from chimera.supervisor.job_control import JobControl
from chimera.supervisor.policy_history import PolicyHistory
from chimera.supervisor.state import Lifecycle, SandboxState, Trigger
from chimera.supervisor.workspace import OwnedWorkspace
from chimera.workspace.manifest import is_long_lived
from chimera.workspace.progress import SILENT, Progress

if TYPE_CHECKING:
    from chimera.supervisor.exec_handler import ExecHandler
    from chimera.workspace.changes import Delta

_MAX_REASON = 64


class RunResult(NamedTuple):
    """How a sandbox ended, and what it has left."""

    command: CommandResult
    """For a sandbox that served, the status is 0 if it was asked to end, or else SIGKILL's."""
    engine: str
    passed_over: dict[str, str]
    """The engines that `auto` tried first, each with the reason."""
    enforcement: Enforcement
    closed: Visibility | None
    """What the guest had of homes and drives, if its own home was closed."""
    workspace_id: str | None
    """None if no workspace is kept."""
    changes: list["Delta"]
    """Listed only for a supervisor that owns its process."""
    project: bytes
    written_through: tuple[bytes, ...]
    """The host's paths that --rw opened, whose changes no workspace sees."""
    conceal: Callable[[tuple[bytes, ...]], tuple[bytes, ...]]
    """Puts placeholders where words hold the value of a --secret."""


class _Suspension(NamedTuple):
    """Why a sandbox is being restarted, and for whom."""

    reason: bytes
    client: ControlConnection | None
    """None if it restarts for its own sake."""


class Supervisor:
    """Runs one sandbox. Call either `run` or `serve`, once."""

    _active: ActiveSandbox
    """The latest, from the first start on."""

    def __init__(
        self,
        settings: Settings,
        command: CommandRequest,
        say: Callable[[str], None],
        loop: Loop,
        *,
        owns_process: bool = False,
        progress: Progress = SILENT,
        ask: asking.Ask | None = None,
    ) -> None:
        """`owns_process`: this is the command line, which takes over signals and sums up."""
        self._settings, self._command, self._loop, self._asker = settings, command, loop, ask
        self._can_suspend = is_long_lived(command.argv)
        say = _without_repeats(say) if self._can_suspend else say
        self._context = SupervisorContext(
            loop, say, progress, owns_process, self._ask, self._killed
        )
        self._lifecycle = Lifecycle()
        self._workspace = OwnedWorkspace(settings, say, progress)
        self._server = ControlServer(
            loop, self._handle, lambda pid: self._active.instance.is_guest(pid)
        )
        self._policy_history = PolicyHistory()
        self._execs: list[ExecHandler] = []
        self._suspension: _Suspension | None = None
        self._waiting: list[tuple[ControlConnection, Message]] = []
        self._changes: list[Delta] = []
        self._since = time.time()

    @property
    def state(self) -> SandboxState:
        return self._lifecycle.state

    @property
    def running_in(self) -> str | None:
        return self._workspace.id

    @property
    def kept_in(self) -> str | None:
        """The workspace that it has left, even if it failed."""
        return self._workspace.kept_id

    @property
    def is_fresh(self) -> bool:
        """It is up, has not been given a command, and hides all that a new one would."""
        return self.state is SandboxState.RUNNING and self._active.is_fresh

    def keep_workspace(self) -> None:
        """Keep a new workspace even if no command comes to run in it."""
        self._workspace.keep()

    def stop(self) -> None:
        self._lifecycle.fire(Trigger.STOP)

    def run(self) -> RunResult:
        """Start the sandbox, run the command as a job of the caller's, and stop."""
        failures.check_descriptors(self._command.fds)
        with self._supervising(), ExitStack() as at_last:
            job = JobControl(self._loop, self._command.fds)
            at_last.callback(job.close, killed=True)
            self._start(self._settings, job)
            result: CommandResult | None = None
            try:
                result = self._run_job(job)
            finally:
                killed = not result or os.WIFSIGNALED(result.status)
                self._close_instance(lambda: job.close(killed=killed))
        return self._result(result)

    def serve(self, ready: Callable[[str], None], *, keep: bool = True) -> RunResult:
        """Start the sandbox, give `ready` its id, and run clients' commands until it is stopped.

        The command is not run: it gives the working directory and the handler. For `keep`, see
        `keep_workspace`.
        """
        with self._supervising():
            self._start(self._settings)
            if keep:
                self._workspace.keep()
            result = self._serve(lambda: ready(self._active.id))
            starts = 1
            while self.state is SandboxState.SUSPENDED:
                starts += 1
                self._lend_workspace()
                self._start(self._settings_for_restart(starts))
                result = self._serve(self._resume)
        return self._result(result)

    # Starting and stopping

    @contextmanager
    def _supervising(self) -> Iterator[None]:
        """Leaves the workspace on disk and unlocked, and explains errors."""
        began, raised = time.time_ns(), None
        # The server closes last, since clients take that as the sign that the workspace is free.
        with closing(self._server), closing(self._workspace):
            try:
                try:
                    yield
                except Exception as error:
                    self._refuse_waiting(error)
                    raise
                self._workspace.flush(began)
            except errors.HandlerError as error:
                raised = error.raised
            except OSError as error:
                if isinstance(error, ChimeraError):
                    raise
                raise _explained(error, self.kept_in) from error
            finally:
                self._lifecycle.fire(Trigger.FAILED)
                if self.state is SandboxState.STOPPING:
                    self._lifecycle.fire(Trigger.INSTANCE_CLOSED)
                self._server.stop_listening()
        if raised:
            raise raised

    def _start(self, settings: Settings, job: JobControl | None = None) -> None:
        """Without a job, the sandbox is warm."""
        command, workspace = self._command, self._workspace
        try:
            settings = settings._replace(policy=grants.resolve_paths(settings.policy))
            engines = selection.candidates(settings.engine, has_handler=command.handler is not None)
            workspace.open()
            if job and self._context.owns_process:
                job.catch_signals()  # Only now, so that Ctrl-C can end a copy or a download.
            self._active = ActiveSandbox(
                self._context, settings, engines, command, workspace, is_warm=job is None
            )
        except BaseException:
            self._server.stop_listening()
            workspace.abandon()
            raise
        self._lifecycle.fire(Trigger.STARTED)

    def _listen(self, *, is_needed: bool) -> None:
        """A one-off run goes on without, where the state directory cannot hold a socket."""
        try:
            self._server.listen(self._workspace.directory.fd)
        except OSError as error:
            if is_needed:
                hint = "set CHIMERA_HOME to a directory on a local disk"
                raise SetupError(errors.explain(error, "make the control socket", hint)) from None

    def _run_job(self, job: JobControl) -> CommandResult:
        self._listen(is_needed=False)
        request = self._command
        variables = self._active.environment.for_caller(host.variables(), request.environment)
        caller = CallerJob(job.terminal, job.holds_terminal, self._context.owns_process)
        command = Command(
            request.argv, variables.given, request.cwd, timeout=request.timeout, job=caller
        )
        running = RunningCommand(self._active, command, variables.withheld, job)
        try:
            self._loop.run_until(lambda: running.result or not self._is_running())
        finally:
            running.process.kill()
        self.stop()
        assert running.result
        if failure := running.failure:
            raise failures.explain(failure, request.argv[0], request.cwd, running.result.warnings)
        return running.result._replace(interrupted=job.interrupted)

    def _serve(self, announce: Callable[[], None]) -> CommandResult:
        """From one start until the instance is closed."""
        try:
            self._listen(is_needed=True)
            announce()
            self._loop.run_until(lambda: not self._is_running())
            status = signal.SIGKILL if self._lifecycle.cause is Trigger.KILLED else 0
            self._active.check_pin()
            warnings = self._active.hooks.warnings(failed=status != 0)
            return CommandResult(status, warnings=warnings)
        except BaseException:
            self._lifecycle.fire(Trigger.FAILED)
            raise
        finally:
            self._close_instance()

    def _is_running(self) -> bool:
        is_running = self._lifecycle.state is SandboxState.RUNNING
        if is_running and self._active.instance.has_ended:
            self._killed()
            return False
        return is_running

    def _killed(self) -> None:
        self._lifecycle.fire(Trigger.KILLED)

    def _close_instance(self, after_guests: Callable[[], object] = tuple) -> None:
        """Kill the guests, and then settle or discard the workspace."""
        active, workspace = self._active, self._workspace
        if self.state is SandboxState.RUNNING:
            self._lifecycle.fire(Trigger.FAILED)
        suspension = self._suspension if self.state is SandboxState.SUSPENDING else None
        with closing(active):
            try:
                if not suspension:
                    self._server.stop_listening()
                for handler in self._running_execs():
                    handler.cut_short(suspension.reason if suspension else None)
            finally:
                active.stop()
            after_guests()
            if suspension or active.has_run_commands:
                workspace.keep()
            self._changes = active.finish(is_suspending=bool(suspension))
        active.instance.check_handler()
        self._lifecycle.fire(Trigger.INSTANCE_CLOSED)

    def _result(self, command: CommandResult) -> RunResult:
        active = self._active
        spec, started = active.spec, active.started
        visibility = spec.hidden.visibility
        return RunResult(
            command=command,
            engine=started.engine,
            passed_over=started.passed_over,
            enforcement=active.instance.enforcement,
            closed=visibility if spec.home in visibility.closed else None,
            workspace_id=self.kept_in,
            changes=self._changes,
            project=active.project,
            written_through=tuple(dict.fromkeys(spec.policy.sources("rw"))),
            conceal=active.conceal,
        )

    # Suspending

    def _suspend(self, reason: bytes, client: ControlConnection | None) -> None:
        self._suspension = _Suspension(reason, client)
        self._lifecycle.fire(Trigger.SUSPEND)

    def _lend_workspace(self) -> None:
        """The lock goes as a descriptor, so it is never free for a third party to take."""
        if client := self._suspension and self._suspension.client:
            client.lend(b"paused", self._workspace.directory.fd)
            self._loop.run_until(lambda: client.is_peer_done)
        self._lifecycle.fire(Trigger.RESUME)

    def _settings_for_restart(self, starts: int) -> Settings:
        """The paths are stored with the workspace, resolved as they were at the first start."""
        policy = grants.without_paths(self._settings.policy)
        if policy.record:  # A recording begins by replacing its file.
            stem, suffix = os.path.splitext(policy.record)
            policy = policy._replace(record=b"%s.%d%s" % (stem, starts, suffix))
        return self._settings._replace(policy=policy, engine=self._active.started.engine)

    def _resume(self) -> None:
        """The sandbox is up again, and has run nothing yet."""
        assert self._suspension
        reason, client = self._suspension
        self._active.events.write("restart", reason=reason)
        warnings = self._policy_history.replay(self._active.hooks)
        self._suspension = None
        if client:
            client.send(b"resumed", [(b"note", text.encode(each)) for each in warnings])
            client.finish()
        waiting, self._waiting = self._waiting, []
        # A command that started now would be killed by the next suspension in the queue.
        for connection, request in sorted(waiting, key=lambda each: each[1][b"do"] != [b"pause"]):
            connection.dispatch(request)

    def _refuse_waiting(self, error: Exception) -> None:
        """The sandbox will not start again."""
        for connection, _ in self._waiting:
            connection.refuse(error)
        if self._suspension and self._suspension.client:
            self._suspension.client.refuse(error)

    # Requests: see docs/spec/protocol.md.

    def _handle(self, connection: ControlConnection, request: Message) -> None:
        from chimera.supervisor.exec_handler import ExecHandler, send_terminal

        verb = request.word(b"do")
        if verb in (b"exec", b"terminal") and self._should_restart_to_pin():
            self._suspend(b"pin", None)
        if verb == b"status":
            connection.send(b"status", self._status())
            connection.finish()
        elif self._suspension:
            self._waiting.append((connection, request))
        elif not self._is_running():
            pass  # The end of the connection will tell the client that the workspace is free.
        elif verb == b"exec":
            handler = ExecHandler(self._loop, self._active, connection, request)
            self._execs = [*self._running_execs(), handler]
        elif verb == b"terminal":
            send_terminal(self._active, connection)
        elif verb == b"policy":
            connection.send(b"policy", self._policy_history.change(self._active.hooks, request))
            connection.finish()
        elif verb == b"pause":
            reason = request.word(b"reason", b"pause")[:_MAX_REASON]
            if not self._can_suspend:
                raise refuse_one_off(self._active.id, text.show(reason))
            self._suspend(reason, connection)
        elif verb == b"stop":
            self.stop()
        else:
            raise UsageError(f"there is no request {text.quote(verb)}")

    def _should_restart_to_pin(self) -> bool:
        """A pin holds from the next start, which must cost no guest anything."""
        if not (self._can_suspend and self._is_running()) or self._suspension:
            return False
        active = self._active
        return active.has_pending_pin() and not self._running_execs() and active.instance.is_idle()

    def _running_execs(self) -> list["ExecHandler"]:
        return [handler for handler in self._execs if not handler.is_over]

    def _status(self) -> list[tuple[bytes, bytes]]:
        active = self._active
        spec = active.spec
        fields = [
            (b"id", active.id.encode()),
            (b"pid", b"%d" % os.getpid()),
            (b"engine", active.started.engine.encode()),
            (b"since", b"%d" % self._since),
            (b"running", b"%d" % (len(self._running_execs()) + (not spec.is_warm))),
            (b"warm", b"%d" % spec.is_warm),
            (b"kept", b"%d" % spec.is_kept),
            (b"policy", jsontext.dumps(spec.policy.to_json()).encode()),
        ]
        if self._suspension:
            fields.append((b"paused", b"1"))
        if spec.policy.on_deny == "ask" and not self._asker:
            fields.append((b"asking", b"1"))
        return fields

    def _ask(self, denial: asking.Denial, done: Callable[[str], None]) -> None:
        """The owner answers, or else the latest client that has a user to ask."""
        clients = [handler.ask for handler in self._running_execs() if handler.can_ask]
        if ask := self._asker or (clients[-1] if clients else None):
            ask(denial, done)
        else:
            self._loop.after(0, lambda: done(asking.NO))


def _without_repeats(say: Callable[[str], None]) -> Callable[[str], None]:
    """Each restart would give the same warnings again."""
    said: set[str] = set()

    def say_once(warning: str) -> None:
        if warning not in said:
            said.add(warning)
            say(warning)

    return say_once


def _explained(error: OSError, kept_in: str | None) -> SetupError:
    if kept_in is None:
        return SetupError(errors.explain(error, "set up the sandbox"))
    message = errors.explain(error, "record the run's changes")
    return SetupError(f"{message}; workspace {kept_in} is kept")
