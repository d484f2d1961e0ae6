"""Runs one command in a sandbox of its own."""

from __future__ import annotations

import os
import time

from chimera import engines, errors, paths
from chimera.errors import ChimeraError, SetupError, UsageError
from chimera.events import EventLog
from chimera.hiding import resolve
from chimera.linux import host, mounts
from chimera.plan import Situation
from chimera.policy import secrets
from chimera.record import Record
from chimera.session import grants
from chimera.session.box import Box
from chimera.supervisor.books import Books
from chimera.supervisor.command import Running
from chimera.supervisor.job import Job
from chimera.supervisor.streams import Streams
from chimera.workspace import witness
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import SILENT
from chimera.workspace.store import Store

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from chimera.policy.options import Settings
    from chimera.supervisor.loop import Loop
    from chimera.syscalls import SystemCalls
    from chimera.workspace.changes import Delta
    from chimera.workspace.progress import Progress
    from chimera.workspace.store import Stored

_KILLED = 9


class Command(Record):
    argv: tuple[bytes, ...]
    cwd: bytes
    fds: Mapping[int, int]
    """Each of the guest's descriptors, and the one of this process that it is a copy of."""
    environment: Mapping[bytes, bytes] | None = None
    timeout: float | None = None
    shown: tuple[bytes, ...] | None = None
    """What listings call it, if not `argv`."""
    handler: SystemCalls | None = None


class Outcome(Record):
    status: int
    """A wait status."""
    timeout: float | None
    """The time limit, if it was hit."""
    interrupted: bool
    withheld: list[bytes]
    credentials: tuple[bytes, ...]
    refused: dict[str, int]
    engine: str
    passed_over: dict[str, str]
    """The engines that `auto` tried first, each with the reason."""


def working_directory() -> bytes:
    try:
        return os.getcwdb()
    except OSError:
        raise UsageError("the working directory no longer exists; change to another") from None


def find_project(cwd: bytes) -> bytes:
    """The git work tree around `cwd`, or `cwd`."""
    for folder in (cwd, *paths.ancestors(cwd)):
        if os.access(paths.join(folder, b".git"), os.F_OK):
            return folder
    return cwd


class Session:
    def __init__(
        self,
        settings: Settings,
        say: Callable[[str], None],
        loop: Loop,
        *,
        owns_process: bool = False,
        progress: Progress = SILENT,
    ) -> None:
        """`owns_process`: this is the command line, which takes over signals and sums up."""
        self._settings, self._say = settings, say
        self._owns_process, self._progress = owns_process, progress
        self._store = Store()
        self._workspace: Stored | None = None
        self._before: Manifest | None = None
        self._loop = loop
        self.workspace_id: str | None = None
        """Set once there is a workspace that stays."""
        self.changes: list[Delta] = []
        self.project = paths.ROOT

    def run(self, command: Command) -> Outcome:
        try:
            return self._run(command)
        except errors.HandlerError as error:
            raised = error.raised
        except OSError as error:
            if isinstance(error, ChimeraError):
                raise
            kept = f"workspace {self.workspace_id} is kept" if self.workspace_id else ""
            doing = "record the run's changes" if kept else "set up the sandbox"
            message = errors.explain(error, doing)
            raise SetupError(f"{message}; {kept}" if kept else message) from error
        finally:
            if self._workspace:
                self._workspace.close()
        raise raised

    def _run(self, command: Command) -> Outcome:
        policy = grants.pin(self._settings.policy)
        streams = Streams(command.fds)
        choices = engines.candidates(self._settings.engine, handled=command.handler is not None)
        box = Box(self._loop, choices, streams)
        books = job = events = None
        status = _KILLED
        started = False
        try:
            self._open_existing()
            if self._before:
                stored_policy, notes = grants.still_valid(self._before.policy)
                policy = stored_policy.plus(policy)
                for note in notes:
                    self._say(note)
            job = Job(self._loop, command.fds, owns_signals=self._owns_process)
            this_host = host.current()
            box.launch(this_host, policy.net)  # It makes the namespaces while we plan.

            self._store.prepare()
            table = mounts.current()
            hidden = resolve.resolve(policy, self._store.path, table)
            grants.check_visible(policy, hidden, command.cwd)
            home = host.home()
            # The working directory may exist only in the workspace.
            near = next(filter(os.path.isdir, (command.cwd, *paths.ancestors(command.cwd))))
            situation = Situation(policy, this_host, table, hidden, near, home, 0, streams.terminal)
            situation = situation._replace(handler=command.handler)
            workspace = self._begin(command, situation)
            books = None if self._settings.rm else Books(self._loop, workspace)
            events = EventLog(workspace.fd)
            witness.pass_tick(workspace.fd, workspace.manifest.began)
            fds = box.build(workspace, situation, events, books)
            for note in box.notes:
                self._say(note)

            environment, withheld = secrets.guest_environment(
                dict(os.environb), command.environment, policy.env
            )
            environment[b"CHIMERA_WORKSPACE"] = workspace.id.encode()
            events.write("start", command=command.argv, cwd=command.cwd, engine=box.engine.name)
            timeout = min(
                (t for t in (policy.timeout, command.timeout) if t is not None), default=None
            )
            relay = not self._owns_process
            started = True
            running = Running(
                box.init, box.engine, job, command.argv, environment, command.cwd, fds, relay=relay
            )
            try:
                running.wait(self._loop, timeout)
            except ChimeraError:
                started = not running.failed_to_start
                raise
            status = _KILLED if running.status is None else running.status
            events.write(
                "exit", status=os.waitstatus_to_exitcode(status), timeout=running.timed_out
            )
            timeout = timeout if running.timed_out else None
            outcome = Outcome(
                status,
                timeout,
                job.interrupted,
                withheld,
                hidden.credentials,
                box.refused,
                box.engine.name,
                box.passed_over,
            )
        finally:
            try:
                box.end()
                if job:
                    job.close(killed=os.WIFSIGNALED(status))
                if events:
                    events.close()
                self._finish(box, books, started=started)
            finally:
                box.close()
                if books:
                    books.close()
        box.engine.verdict()
        return outcome

    def _open_existing(self) -> None:
        settings = self._settings
        if settings.workspace is not None:
            self._workspace = workspace = self._store.open(settings.workspace)
            workspace.lock()
            workspace.refuse_unfinished()
            if workspace.manifest.began or workspace.manifest.boot not in ("", host.boot_id()):
                from chimera.workspace import opened

                with opened.locked(workspace, "recover", self._progress):
                    pass
        elif settings.from_ is not None:
            from chimera.workspace import branch

            with self._store.open(settings.from_) as source:
                self._workspace = workspace = branch.branch(source, None, self._progress)
        else:
            return
        self._progress.end()
        self._before = workspace.manifest
        if workspace.manifest.suspect:
            self._say(f"the machine went down before workspace {workspace.id} was safely on disk")

    def _begin(self, command: Command, situation: Situation) -> Stored:
        before = self._before
        fresh = Manifest(
            created=time.time(),
            cwd=situation.cwd,
            project=find_project(situation.cwd),
            home=situation.home,
            command=command.shown or command.argv,
            policy=situation.policy,
        )
        manifest = (before or fresh)._replace(
            command=fresh.command,
            policy=fresh.policy,
            name=self._settings.name or (before.name if before else None),
            hidden=situation.hidden.protected,
            began=time.time_ns(),
            boot=host.boot_id(),
        )
        self.project = manifest.project
        if self._workspace:
            self._workspace.save(manifest)
        else:
            self._workspace = self._store.create(manifest)
        return self._workspace

    def _finish(self, box: Box, books: Books | None, *, started: bool) -> None:
        workspace = self._workspace
        if workspace is None:
            return
        resumed = self._settings.workspace is not None
        if self._settings.rm or not (started or resumed):
            workspace.discard()
            return
        if started:
            self.workspace_id = workspace.id
        box.tidy()
        if started and books:
            self.changes = books.settle(self._progress, summarise=self._owns_process)
            self._progress.end()
        elif self._before and workspace.manifest is not self._before:
            # Options that could not be met are not stored. The tree may have been respelled.
            now = workspace.manifest
            workspace.save(self._before._replace(spelling=now.spelling, whiteout=now.whiteout))
