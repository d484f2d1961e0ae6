"""A sandbox from start to end, for one command or for all that its clients bring."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import engines, errors, paths, text
from chimera.control.commands import CommandRequest, CommandResult
from chimera.engines.launcher import wire
from chimera.engines.launcher.process import Invocation
from chimera.engines.launcher.stdio import Streams
from chimera.errors import ChimeraError, SetupError
from chimera.events import EventLog
from chimera.isolation.limits import Limits
from chimera.isolation.steps import PROVIDED, ProvidedFile, SandboxSpec
from chimera.linux import host, mounts
from chimera.policy import secrets
from chimera.policy.visibility import blanked_files, hidden_paths, project, shown_paths
from chimera.supervisor import grants
from chimera.supervisor.active import ActiveSandbox
from chimera.supervisor.box import Box
from chimera.supervisor.job_control import JobControl
from chimera.supervisor.pinning import AutoPin
from chimera.workspace.manifest import Manifest
from chimera.workspace.progress import SILENT
from chimera.workspace.store import Store

if TYPE_CHECKING:
    from chimera.linux.loop import Loop
    from chimera.policy.options import Policy, Settings
    from chimera.supervisor.asking import Ask
    from chimera.supervisor.bases import BaseTracker
    from chimera.supervisor.logins import AgentLogins
    from chimera.supervisor.substitution import Substitution
    from chimera.workspace.changes import Delta
    from chimera.workspace.progress import Progress
    from chimera.workspace.store import WorkspaceDir

_KILLED = 9


class Supervisor:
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
        self._workspace: WorkspaceDir | None = None
        self._before: Manifest | None = None
        self._dormant: tuple[bytes, ...] = ()
        self._loop = loop
        self._live: ActiveSandbox | None = None
        self._logins: AgentLogins | None = None
        self._substitution: Substitution | None = None
        self._started = self._is_to_stop = False
        self.asker: Ask | None = None
        self.workspace_id: str | None = None
        """Set once there is a workspace that stays."""
        self.changes: list[Delta] = []
        self.project = paths.ROOT
        self.written_through: tuple[bytes, ...] = ()
        """The host's paths that --rw opened, whose changes no workspace sees."""
        self.conceal: Callable[[tuple[bytes, ...]], tuple[bytes, ...]] = tuple
        """Puts placeholders where words hold the value of a --secret."""

    def run(self, command: CommandRequest) -> CommandResult:
        return self._explained(command, None)

    def serve(
        self, command: CommandRequest, ready: Callable[[ActiveSandbox], None]
    ) -> CommandResult:
        """Stay until told to end. `command` is not run: it gives the place and the handler."""
        return self._explained(command, ready)

    @property
    def running_in(self) -> str | None:
        return self._live.workspace.id if self._live else None

    def stop(self) -> None:
        """From the loop, of a sandbox that stays."""
        self._is_to_stop = True
        if self._live:
            self._live.stop()

    def _explained(
        self, command: CommandRequest, ready: Callable[[ActiveSandbox], None] | None
    ) -> CommandResult:
        try:
            began = time.time_ns()
            outcome = self._run(command, ready)
            self._flush(began)
            return outcome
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
            if self._live:
                self._live.hang_up()
        raise raised

    def _flush(self, began: int) -> None:
        """A new workspace with no changes holds nothing to lose."""
        workspace = self._workspace
        if workspace and self.workspace_id and (self._before or workspace.manifest.entries):
            from chimera.workspace import durability

            durability.flush(workspace, began)

    def _run(
        self, command: CommandRequest, ready: Callable[[ActiveSandbox], None] | None
    ) -> CommandResult:
        policy = grants.resolve_paths(self._settings.policy)
        streams = Streams(command.fds)
        choices = engines.candidates(self._settings.engine, handled=command.handler is not None)
        box = Box(self._loop, choices, streams, warm=ready is not None)
        job = outcome = None
        try:
            self._open_existing()
            if self._before:
                stored_policy, notes = grants.still_valid(self._before.policy)
                asked, policy = policy, stored_policy.plus(policy)
                notes += grants.inherited(asked, policy)
                self._dormant = grants.dormant(self._before.policy, policy)
                notes += [
                    f"the secret in --env {name} was not stored; give --env {name}=VALUE again"
                    for name in map(text.quote, self._not_given_again())
                ]
                for note in notes:
                    self._say(note)
            self.written_through = tuple(dict.fromkeys(policy.sources("rw")))
            if ready is None:
                job = JobControl(self._loop, command.fds, owns_signals=self._owns_process)
            live, fds = self._set_up(box, command, policy, streams, warm=ready is not None)
            if job:
                outcome = self._attend(live, job, command._replace(fds=fds))
            elif ready:
                outcome = self._stay(live, ready)
        finally:
            try:
                self._tear_down(box, job, killed=not outcome or os.WIFSIGNALED(outcome.status))
            finally:
                box.close()
                if box.limits:
                    box.limits.close()
                if self._live and self._live.books:
                    self._live.books.close()
        box.engine.verdict()
        assert outcome
        return outcome

    def _set_up(
        self, box: Box, command: CommandRequest, policy: Policy, streams: Streams, *, warm: bool
    ) -> tuple[ActiveSandbox, dict[int, int]]:
        host.check_proc()
        this_host = host.current()
        box.limits = Limits(policy, this_host)
        box.launch(this_host, policy)  # It makes the namespaces while we plan.
        if policy.is_relayed or policy.record:
            from chimera.supervisor.networking import LazyNetwork

            box.networking = LazyNetwork(
                self._loop, policy, self._settings.policy, self._say, self._project(command.cwd)
            )
            self.conceal = box.networking.conceal
            policy = policy._replace(env=self.conceal(policy.env))

        self._store.prepare()
        table = mounts.current()
        request = self._request(command, policy)
        files = blanked_files.candidates(policy, request)
        included = tuple(file.path for file in files if file.is_included)
        visibility = shown_paths.find(policy, request._replace(included=included), table)
        policy, unseen = grants.without_unseen(policy, visibility)
        self._dormant += unseen
        hidden = hidden_paths.find(policy, self._store.path, table, visibility, request.needed)
        grants.check_visible(policy, hidden, command.cwd)
        hidden, copies, read_only = blanked_files.find(files, policy, request, hidden, table)
        if self._workspace:
            grants.check_not_closed(command.cwd, visibility, self._workspace)
        if notice := grants.home_notice(policy, visibility):
            self._say(notice)
        # The working directory may exist only in the workspace.
        above = filter(visibility.shows, (command.cwd, *paths.ancestors(command.cwd)))
        near = next(filter(os.path.isdir, above))
        situation = SandboxSpec(
            *(policy, this_host, table, hidden, near, host.home(), 0, streams.terminal),
            handler=command.handler,
            is_warm=warm,
            is_kept=not self._settings.rm,
            provided=box.networking.provided if box.networking else (),
        )
        for number, (path, content) in enumerate(read_only.items()):
            cover = ProvidedFile(PROVIDED + b"/settings-%d" % number, content, (path,))
            situation = situation._replace(provided=(*situation.provided, cover))
        workspace = self._begin(command, situation, box.likely_spelling)
        events = EventLog(workspace.fd)
        live = self._live = ActiveSandbox(
            self._loop, workspace, box, events, keeps=not self._settings.rm
        )
        live.is_warm, live.asker = warm, self.asker
        if policy.agent:
            from chimera.supervisor.logins import AgentLogins

            self._logins = AgentLogins(live, situation, self._say)
        if policy.pin or policy.agent or self._before:
            from chimera.supervisor import pinning

            pin = pinning.prepare(workspace, situation, self._progress, self._say)
            situation = situation._replace(pin=pin)
        if not (situation.pin or policy.live):
            may_pin = warm or live.keeps
            live.autopin = AutoPin(self._loop, workspace, command.cwd, may_pin=may_pin)
        if (work_trees := hidden_paths.by_work_tree(hidden)) or copies:
            from chimera.supervisor.substitution import Substitution

            self._substitution = Substitution(workspace)
            self._substitution.put_in(situation, copies, work_trees)
        if not warm:
            live.open_books()
        fds = box.build(workspace, situation, events, note=live.note, ask=live.ask, end=live.end)
        self._open_door(live)
        for note in box.notes:
            self._say(note)
        return live, fds

    def _project(self, cwd: bytes) -> bytes:
        """A workspace keeps to the project that it began in, unless an import chose that."""
        before, home = self._before, host.home()
        if before is None or before.foreign:
            return self._settings.project or project.find(cwd, home)
        return before.cwd if paths.within(home, before.project) else before.project

    def _request(self, command: CommandRequest, policy: Policy) -> shown_paths.RunContext:
        top, home = self._project(command.cwd), host.home()
        variables = host.variables()
        program = command.program or command.argv[0]
        needed: tuple[bytes, ...] = ()
        if policy.agent:
            from chimera.policy.agents import catalog

            needed = tuple(catalog.shown_paths(policy, home, top, command.cwd))
        return shown_paths.RunContext(
            top, command.cwd, home, variables, program, command.typed, needed=needed
        )

    def _open_door(self, live: ActiveSandbox) -> None:
        live.open_door()

    def _attend(
        self, live: ActiveSandbox, job: JobControl, command: CommandRequest
    ) -> CommandResult:
        environment, withheld = live.environment(host.variables(), command.environment)
        flags = 0 if self._owns_process else wire.SPAWN_RELAY
        flags |= wire.SPAWN_SENTINEL if job.terminal is not None else 0
        call = Invocation(
            *(command.argv, environment, command.cwd, command.fds),
            live.time_limit(command.timeout),
            flags,
            job.terminal if job.holds_terminal else None,
        )
        self._started = True
        running = live.start(call, job)
        live.box.watch_soon(live.workspace)
        try:
            self._loop.run_until(lambda: running.is_over or live.is_over)
        finally:
            running.close()
        self._started = not running.failed_to_start
        if failure := running.failure:
            running.check_started(live.warnings(failed=True) + live.why_missing(failure, call))
        status = _KILLED if running.status is None else running.status
        live.events.write(
            "exit", status=os.waitstatus_to_exitcode(status), timeout=running.timed_out
        )
        timeout = call.timeout if running.timed_out else None
        return _outcome(live, status)._replace(
            timeout=timeout, interrupted=job.interrupted, withheld=withheld
        )

    def _stay(self, live: ActiveSandbox, ready: Callable[[ActiveSandbox], None]) -> CommandResult:
        self._started = True
        ready(live)
        self._loop.run_until(lambda: live.is_over or self._is_to_stop)
        self._started = not live.is_provisional or live.has_run
        return _outcome(live, 0 if live.was_asked_to_end else _KILLED)

    def _tear_down(self, box: Box, job: JobControl | None, *, killed: bool) -> None:
        live = self._live
        try:
            if live:
                live.close_door()
        finally:
            box.end()
        if job:
            job.close(killed=killed)
        if logins := self._logins:
            self._logins = None
            logins.close(may_ask=self._owns_process)
        if live:
            if live.is_warm and self._started and not live.commands:
                live.open_books(afresh=True)
            live.events.close()
        self._finish(box, live.books if live else None, started=self._started)
        if live and live.autopin:
            live.autopin.promote()

    def _open_existing(self) -> None:
        settings = self._settings
        if settings.workspace is not None:
            self._workspace = workspace = self._store.open(settings.workspace)
            workspace.lock()
            workspace.refuse_unfinished()
            if workspace.needs_recovery():
                from chimera.workspace import view

                with view.locked(workspace, "recover", self._progress):
                    pass
        elif settings.from_ is not None:
            self._workspace = workspace = self._copy_of(settings.from_)
        else:
            return
        if workspace.manifest.entries:
            from chimera.workspace.bases import unchanged

            unchanged.drop(workspace)
        self._progress.end()
        self._before = workspace.manifest
        if workspace.manifest.suspect:
            self._say(f"the machine went down before workspace {workspace.id} was safely on disk")

    def _copy_of(self, reference: str) -> WorkspaceDir:
        from chimera import remote

        if remote.is_outside(self._store, reference):
            from chimera.remote import sources

            return sources.start_from(self._store, reference, self._progress, self._say)
        from chimera.workspace import manage

        with self._store.open(reference) as source:
            return manage.branch(source, None, self._progress)

    def _begin(
        self, command: CommandRequest, situation: SandboxSpec, spelling: str
    ) -> WorkspaceDir:
        before, env = self._before, situation.policy.env
        stored_env, unstored = secrets.storable(env)
        given = secrets.given_secrets(env, os.environb)
        fresh = Manifest(
            created=time.time(),
            cwd=situation.cwd,
            project=project.find(situation.cwd, situation.home),
            home=situation.home,
            command=secrets.concealed(self.conceal(command.shown or command.argv), given),
            policy=situation.policy._replace(ro=situation.policy.ro + self._dormant, record=None),
        )
        if not before and spelling != fresh.spelling:
            from chimera.workspace.whiteouts import new_whiteout

            # ext4 writes a file out as soon as it replaces another, so the first should be right.
            fresh = fresh._replace(spelling=spelling, whiteout=new_whiteout())
        manifest = (before or fresh)._replace(
            command=fresh.command,
            policy=fresh.policy._replace(env=stored_env),
            unstored=(*self._not_given_again(), *unstored),
            name=self._settings.name or (before.name if before else None),
            hidden=situation.hidden.protected,
            closed=tuple(sorted(situation.hidden.visibility.closed)),
            shown=tuple(sorted(situation.hidden.visibility.shown)),
            began=time.time_ns(),
            boot=host.boot_id(),
        )
        self.project = manifest.project
        if self._workspace:
            # A manifest that a power cut tore would take the earlier runs' work with it.
            self._workspace.save(manifest, sync=not self._settings.rm)
        else:
            self._workspace = self._store.create(manifest)
        return self._workspace

    def _not_given_again(self) -> list[bytes]:
        given = {entry.partition(b"=")[0] for entry in self._settings.policy.env}
        return [name for name in self._before.unstored if name not in given] if self._before else []

    def _tidy(self, box: Box) -> None:
        """For a workspace that is kept."""
        box.tidy()
        if substitution := self._substitution:
            self._substitution = None
            substitution.take_out()

    def _finish(self, box: Box, books: BaseTracker | None, *, started: bool) -> None:
        workspace = self._workspace
        if workspace is None:
            return
        resumed = self._settings.workspace is not None
        if self._settings.rm or not (started or resumed):
            workspace.discard()
            return
        if started:
            self.workspace_id = workspace.id
        self._tidy(box)
        if started and books:
            self.changes = books.settle(self._progress, summarise=self._owns_process)
            self._progress.end()
        elif self._before and workspace.manifest is not self._before:
            # Options that could not be met are not stored. The tree may have been respelled.
            now = workspace.manifest
            workspace.save(self._before._replace(spelling=now.spelling, whiteout=now.whiteout))


def _outcome(live: ActiveSandbox, status: int) -> CommandResult:
    box = live.box
    hidden, warnings = box.situation.hidden, live.warnings(failed=status != 0)
    if live.autopin:
        live.autopin.check()
        warnings += [] if live.is_warm else live.autopin.warnings()  # Each client has had its own.
    closed = hidden.visibility if box.situation.home in hidden.visibility.closed else None
    engine = (box.engine.name, box.passed_over)
    return CommandResult(status, None, False, [], hidden.credentials, warnings, *engine, closed)
