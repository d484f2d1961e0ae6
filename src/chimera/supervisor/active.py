"""A sandbox from one start to the next stop: an engine's instance, and all that serves it."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from chimera import paths
from chimera.control.commands import CommandRequest
from chimera.engines import selection
from chimera.engines.protocol import Command, GuestProcess, ProcessListener
from chimera.errors import ChimeraError
from chimera.events import EventLog
from chimera.isolation.spec import PROVIDED, ProvidedFile, SandboxSpec
from chimera.linux import host, mounts
from chimera.linux.loop import Loop
from chimera.policy.options import Policy, Settings
from chimera.policy.visibility import blanked_files, hidden_paths, shown_paths
from chimera.supervisor import grants, pinning
from chimera.supervisor.asking import Ask
from chimera.supervisor.bases import BaseTracker, DeferredBaseTracker
from chimera.supervisor.environment import GuestEnvironment
from chimera.supervisor.hooks import SupervisorHooks
from chimera.supervisor.networking import LazyNetwork
from chimera.supervisor.workspace import OwnedWorkspace
from chimera.workspace.manifest import is_long_lived
from chimera.workspace.progress import Progress

if TYPE_CHECKING:
    from chimera.workspace.changes import Delta


class SupervisorContext(NamedTuple):
    """What a supervisor gives to each of its starts."""

    loop: Loop
    say: Callable[[str], None]
    progress: Progress
    owns_process: bool
    ask: Ask
    """Puts a denial to the user."""
    killed: Callable[[], None]
    """Tells the supervisor that a limit or a denial calls for the sandbox's end."""


class ActiveSandbox:
    """It is up when the constructor returns. To end it, call `stop`, `finish` and `close`."""

    def __init__(
        self,
        context: SupervisorContext,
        settings: Settings,
        engines: list[str],
        command: CommandRequest,
        workspace: OwnedWorkspace,
        *,
        is_warm: bool,
    ) -> None:
        """`is_warm`: clients will bring the commands, and `command` only says where it starts."""
        self._context, self._workspace = context, workspace
        self._on_stop, self._on_finish = ExitStack(), ExitStack()
        self._on_tidy, self._on_close = ExitStack(), ExitStack()
        self._network: LazyNetwork | None = None
        self._bases: BaseTracker | DeferredBaseTracker | None = None
        self._autopin: pinning.AutoPin | None = None
        self._is_up = False
        self._spawned = self._failed_to_start = 0
        try:
            self._start(settings, engines, command, is_warm=is_warm)
        except BaseException:
            with self._on_close, self._on_tidy, self._on_finish:
                self.stop()
            raise

    def _start(
        self, settings: Settings, engines: list[str], command: CommandRequest, *, is_warm: bool
    ) -> None:
        context, workspace = self._context, self._workspace
        loop, say = context.loop, context.say
        policy, dormant = workspace.combine(settings.policy)
        host.check_proc()
        this_host = host.current()
        selector = selection.EngineSelector(loop, engines, policy, this_host)
        self._on_close.callback(selector.close)
        project = workspace.project(command.cwd)
        if policy.is_relayed or policy.record:
            self._network = LazyNetwork(loop, policy, settings.policy, say, project)
            self._on_close.callback(self._network.close)
            policy = policy._replace(env=self.conceal(policy.env))
        spec, blanked, unseen = self._make_spec(policy, this_host, command, project)
        spec = spec._replace(is_warm=is_warm, is_kept=not settings.rm)

        shown = self.conceal(command.listed_as or command.argv)
        directory = workspace.begin(spec, shown, dormant + unseen, selector.whiteout_format)
        self.id, self.project = directory.id, directory.manifest.project
        self.environment = GuestEnvironment(spec.policy, self._network, self.id)
        self.events = EventLog(directory.fd, self.environment.conceal)
        self._on_finish.callback(self.events.close)
        self.spec = self._prepare_tree(spec, blanked, command.cwd)
        if self.spec.is_kept and not is_warm:
            self._track_bases()

        self.hooks = SupervisorHooks(
            loop,
            self.spec,
            directory,
            self.events,
            self._network,
            before_write=self._before_write,
            ask=context.ask,
            end=context.killed,
        )
        self._on_stop.callback(self.hooks.close)
        if self._network:
            self._on_stop.callback(self._network.close)
        self.started = selector.start(self.spec, directory, self.hooks)
        self.instance = instance = self.started.instance
        self._on_close.callback(instance.close, tidy=False)
        self._on_tidy.callback(instance.close, tidy=True)
        self._on_stop.callback(instance.stop)
        self._is_up = True
        self.hooks.attach(instance)
        if is_long_lived(command.argv) and not self.spec.is_kept:
            self._bases = DeferredBaseTracker(
                loop, directory, self._refresh, lambda: self._spawned > 0
            )
            self._on_close.callback(self._bases.close)
        for warning in instance.enforcement.warnings:
            say(warning)

    def _make_spec(
        self, policy: Policy, this_host: host.Host, command: CommandRequest, project: bytes
    ) -> tuple[SandboxSpec, dict[bytes, bytes], tuple[bytes, ...]]:
        """Works out what guests have of the host.

        Also returns the settings files with their secrets blanked, and the --ro paths left out.
        """
        workspace, home, cwd = self._workspace, host.home(), command.cwd
        workspace.store.prepare()
        table = mounts.current()
        needed: tuple[bytes, ...] = ()
        if policy.agent:
            from chimera.policy.agents import catalog

            needed = tuple(catalog.shown_paths(policy, home, project, cwd))
        program = command.program or command.argv[0]
        run = shown_paths.RunContext(
            project, cwd, home, host.variables(), program, command.typed, needed=needed
        )
        files = blanked_files.candidates(policy, run)
        included = tuple(file.path for file in files if file.is_included)
        visibility = shown_paths.find(policy, run._replace(included=included), table)
        policy, unseen = grants.without_unseen(policy, visibility)
        hidden = hidden_paths.find(policy, workspace.store.path, table, visibility, needed)
        grants.check_visible(policy, hidden, cwd)
        hidden, blanked, read_only = blanked_files.find(files, policy, run, hidden, table)
        if not workspace.is_new:
            grants.check_not_closed(cwd, visibility, workspace.directory)
        if notice := grants.home_notice(policy, visibility):
            self._context.say(notice)

        provided = list(self._network.provided if self._network else ())
        for number, (path, content) in enumerate(read_only.items()):
            provided.append(ProvidedFile(PROVIDED + b"/settings-%d" % number, content, (path,)))
        # The working directory may exist only in the workspace.
        above = filter(visibility.shows, (cwd, *paths.ancestors(cwd)))
        spec = SandboxSpec(
            policy=policy,
            host=this_host,
            mounts=table,
            hidden=hidden,
            cwd=next(filter(os.path.isdir, above)),
            home=home,
            fds=command.fds,
            handler=command.handler,
            provided=tuple(provided),
        )
        return spec, blanked, unseen

    def _prepare_tree(
        self, spec: SandboxSpec, blanked: dict[bytes, bytes], cwd: bytes
    ) -> SandboxSpec:
        """Readies the workspace's tree for an engine. Returns the spec with its pin."""
        context, directory, policy = self._context, self._workspace.directory, spec.policy
        if policy.agent:
            from chimera.supervisor.logins import AgentLogins

            vault = self._network.vault if self._network else None
            logins = AgentLogins(
                context.loop, directory, spec, self.events, vault, self._refresh, context.say
            )
            self._on_finish.callback(logins.close, may_ask=context.owns_process)
        if policy.pin or policy.agent or not self._workspace.is_new:
            spec = spec._replace(
                pin=pinning.prepare(directory, spec, context.progress, context.say)
            )
        if not (spec.pin or policy.live):
            may_pin = spec.is_warm or spec.is_kept
            self._autopin = pinning.AutoPin(context.loop, directory, cwd, may_pin=may_pin)
        if (tracked := hidden_paths.by_work_tree(spec.hidden)) or blanked:
            from chimera.supervisor.substitution import Substitution

            substitution = Substitution(directory)
            self._on_tidy.callback(substitution.take_out)
            substitution.put_in(spec, blanked, tracked)
        return spec

    def _track_bases(self) -> BaseTracker | DeferredBaseTracker:
        """In a warm sandbox, what the host did before the first command is no conflict."""
        if self._bases is None:
            self._bases = BaseTracker(
                self._context.loop,
                self._workspace.directory,
                self._refresh,
                afresh=self.spec.is_warm,
            )
            self._on_close.callback(self._bases.close)
        return self._bases

    def _before_write(self, path: bytes, fate: str) -> None:
        if self._bases:
            self._bases.before_write(path, fate)

    def _refresh(self) -> None:
        if self._is_up:
            self.instance.refresh()

    # While it is up

    def conceal(self, words: tuple[bytes, ...]) -> tuple[bytes, ...]:
        """Puts placeholders where words hold the value of a --secret."""
        return self._network.conceal(words) if self._network else words

    def spawn(self, command: Command, listener: ProcessListener) -> GuestProcess:
        """Whoever listens has to call `count_failure` if the program never runs."""
        policy = self.spec.policy
        grants.check_not_closed(command.cwd, self.spec.hidden.visibility, self._workspace.directory)
        argv = command.argv
        if policy.agent:
            from chimera.policy.agents import catalog

            argv = catalog.command(policy, argv)
        if self.spec.is_kept:
            self._track_bases()
        if self._bases and self._spawned:
            self._bases.copies.check(may_remove=True)
        self.check_pin()
        argv = self.conceal(argv)
        self.events.write("start", command=argv, cwd=command.cwd, engine=self.started.engine)
        self._spawned += 1
        try:
            return self.instance.spawn(command._replace(argv=argv), listener)
        except ChimeraError:
            self.count_failure()
            raise

    def count_failure(self) -> None:
        self._failed_to_start += 1

    @property
    def has_run_commands(self) -> bool:
        return self._spawned > self._failed_to_start

    @property
    def is_fresh(self) -> bool:
        return not (self._spawned or self.instance.has_ended or self.newly_matched())

    def newly_matched(self) -> list[bytes]:
        """The paths that have come to match a pattern of --hide since the start."""
        spec = self.spec
        if not spec.policy.hide_patterns:
            return []
        state = self._workspace.store.path
        now = hidden_paths.find(spec.policy, state, spec.mounts, spec.hidden.visibility)
        protected = spec.hidden.protected
        return sorted(path for path in now.asked if not paths.enclosing(path, protected))

    def follow_host(self) -> None:
        """Bring up to date the tree's copies that no guest has changed."""
        if self._bases and not self.instance.has_ended:
            self._bases.copies.check()

    def check_pin(self) -> None:
        if self._autopin:
            self._autopin.check()

    def has_pending_pin(self) -> bool:
        self.check_pin()
        return bool(self._autopin and self._autopin.is_pending)

    def pin_warnings(self) -> list[str]:
        """Call when a command has ended. Each is given once."""
        return self._autopin.warnings() if self._autopin else []

    # Ending

    def stop(self) -> None:
        """No guest is left on return."""
        self._context.loop.drop_tasks()
        self._is_up = False
        self._on_stop.close()

    def finish(self, *, is_suspending: bool) -> list["Delta"]:
        """Give each change its base, or discard the workspace. Returns the changes to sum up."""
        context, workspace = self._context, self._workspace
        self._on_finish.close()
        if is_suspending:
            workspace.keep_for_restart()
        elif workspace.discard_unless_kept():
            return []
        self._on_tidy.close()
        changes = []
        if not workspace.is_wanted:
            workspace.restore_manifest()
        elif self.spec.is_kept or is_suspending:
            summarise = context.owns_process and not is_suspending
            changes = self._track_bases().settle(context.progress, summarise=summarise)
            context.progress.end()
        if self._autopin:
            self._autopin.promote()
        return changes

    def close(self) -> None:
        self._context.loop.drop_tasks()
        with self._on_finish:
            self._on_close.close()
