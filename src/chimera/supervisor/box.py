"""A sandbox without a command: its launcher, view and walls, from set-up to tear-down."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from chimera import engines
from chimera.engines.launcher import confinement, wire
from chimera.engines.launcher.channel import Launcher, StepError
from chimera.engines.path_checks import loosely_hidden
from chimera.errors import SetupError
from chimera.isolation import landlock, limits, namespaces, seccomp
from chimera.isolation import steps as plan
from chimera.isolation.steps import Step
from chimera.supervisor.monitor import Monitor

if TYPE_CHECKING:
    from chimera.engines.kernel.watcher import Watcher
    from chimera.engines.launcher.channel import Channel, LauncherRequest
    from chimera.engines.launcher.stdio import Streams
    from chimera.events import EventLog
    from chimera.isolation.limits import Limits
    from chimera.isolation.steps import Engine, SandboxSpec, View
    from chimera.linux.host import Host
    from chimera.linux.loop import Loop, Timer
    from chimera.policy.options import Policy
    from chimera.supervisor.asking import Ask
    from chimera.supervisor.networking import LazyNetwork
    from chimera.workspace.store import WorkspaceDir

# A command that ends sooner than this is not worth watching the project for.
_WATCH_AFTER = 0.3
# The host may remove a path between the look at it and the step that uses it.
_MAX_RETRIES = 8
_ASK_DOCTOR = "; `chimera doctor` says what this host lacks"


class _OutdatedError(SetupError):
    pass


class Box:
    def __init__(self, loop: Loop, candidates: list[str], streams: Streams, *, warm: bool) -> None:
        """`warm`: it is for commands that will bring their own descriptors later."""
        self._warm = warm
        self._loop, self._streams = loop, streams
        self._candidates = candidates
        self._engine: Engine | None = None
        self._launched: tuple[Launcher, LauncherRequest] | None = None
        self._descriptors: dict[str, int] = {}
        self._watcher: Watcher | None = None
        self._refresh: list[Step] = []
        self.passed_over: dict[str, str] = {}
        self.notes: list[str] = []
        self.outputs = list(streams.outputs)
        """See `plan.Running`."""
        self.limits: Limits | None = None
        self.oversight: Monitor | None = None
        self.networking: LazyNetwork | None = None

    @property
    def init(self) -> Channel:
        assert self._launched
        return self._launched[0].init

    @property
    def root(self) -> int | None:
        """The guest's root directory, if it has one of its own."""
        return self._descriptors.get("root")

    @property
    def keeper_pid(self) -> int:
        assert self._launched
        return self._launched[0].pid

    @property
    def engine(self) -> Engine:
        assert self._engine
        return self._engine

    @property
    def likely_spelling(self) -> str:
        """That of the engine which is tried first."""
        return engines.load(self._candidates[0]).spelling

    def launch(self, host: Host, policy: Policy, lacking: frozenset[bytes] = frozenset()) -> None:
        """Start the launcher on the namespaces, and don't wait for it."""
        launcher = Launcher(self._loop)
        entering = namespaces.enter(host, lacking, own_network=policy.has_own_network)
        steps = [Step("chdir", b"/"), *entering, landlock.ASK_ABI]
        try:
            if self.limits:
                self.limits.admit(launcher.pid)
        except BaseException:
            launcher.close()
            raise
        self._launched = (launcher, launcher.keeper.send(wire.REQUEST_FORK, steps))

    def build(
        self,
        workspace: WorkspaceDir,
        situation: SandboxSpec,
        events: EventLog,
        *,
        note: Callable[[bytes, str], None],
        ask: Ask,
        end: Callable[[], None],
    ) -> dict[int, int]:
        """Finish the set-up. Returns the descriptors to give to the command."""
        self.situation = situation
        view = self._choose(workspace)
        assert self._launched
        assert self.limits
        self.notes = view.notes + confinement.notes(self.situation, view) + self.limits.notes
        self.oversight = Monitor(
            *(self._loop, self._launched[0], self.engine, self.situation, view),
            *(self._descriptors, self.outputs, events),
            workspace=workspace,
            networking=self.networking,
            note=note,
            ask=ask,
            end=end,
        )
        self.limits.watch(self._loop, workspace, events, end)
        self.oversight.route(limits.TRAPPED, self.limits.trap)
        if self.situation.policy.guard:
            self.oversight.start_guard()
        if view.idle_task:
            self._loop.idle_task(view.idle_task, first=True)
        self._refresh = view.refresh
        return self._streams.adopt(self._descriptors)

    def _choose(self, workspace: WorkspaceDir) -> View:
        """An engine that only falls short goes to the back of the queue."""
        queue = [(name, len(self._candidates) > 1) for name in self._candidates]
        for name, exacting in queue:
            if self._engine:
                self.tidy()
                self.launch(self.situation.host, self.situation.policy, self.situation.lacking)
            engine = engines.load(name)(workspace)
            if exacting and engine.falls_short(self.situation):
                self.passed_over[name] = (
                    "overlayfs could not show this directory or home faithfully"
                )
                queue.append((name, False))
                self._engine = None
                continue
            self._engine = engine
            try:
                return self._raise(engine, workspace)
            except SetupError as error:
                self.passed_over[name] = str(error)
        reasons = self.passed_over
        if len(set(reasons.values())) == 1:
            raise SetupError(reasons.popitem()[1])
        told = "; ".join(
            f"{name}: {why.removesuffix(_ASK_DOCTOR)}" for name, why in reasons.items()
        )
        raise SetupError(f"no engine can run this ({told}){_ASK_DOCTOR}")

    def _raise(self, engine: Engine, workspace: WorkspaceDir) -> View:
        """Try one engine, again and again without whatever turns out to be missing."""
        retries = _MAX_RETRIES
        while True:
            try:
                return self._attempt(engine, workspace)
            except (FileNotFoundError, _OutdatedError):
                if not retries:
                    raise
                retries -= 1
            except StepError as error:
                lack = self._lack(engine, error)
                if lack and lack not in self.situation.lacking:
                    self.situation = self.situation._replace(
                        lacking=self.situation.lacking | {lack}
                    )
                    if lack in (namespaces.ALL, namespaces.PROC) and not engine.in_process:
                        raise SetupError(_explain(error)) from None
                elif error.errno == errno.ENOENT and retries:
                    retries -= 1
                else:
                    raise SetupError(_explain(error)) from None
            self.close()
            self.launch(self.situation.host, self.situation.policy, self.situation.lacking)

    def _lack(self, engine: Engine, error: StepError) -> bytes | None:
        """What a failed step shows this host to lack, if some engine can do without that."""
        assert self._launched
        step = error.step
        if confinement.shows_no_seccomp(step, error.errno):
            return seccomp.FILTERS
        if engine.can_lack(step) or confinement.can_lack(self.situation, step, error.errno):
            return step.subject
        if self._launched[1].failure is error:
            return namespaces.ALL
        return namespaces.PROC if step.subject == namespaces.PROC else None

    def _attempt(self, engine: Engine, workspace: WorkspaceDir) -> View:
        assert self._launched
        launcher, entering = self._launched
        # If this process is killed, the keeper holds the lock until the guests are gone.
        hold = [Step("dup3", plan.PASSED, plan.FD_LOCK, 0)]
        version = max(launcher.keeper.wait(entering, alone=True), 0)
        situation = self.situation = self.situation._replace(landlock=version)
        if namespaces.shares_processes(situation) and not engine.in_process:
            raise SetupError(f"this host refuses namespaces{_ASK_DOCTOR}")
        if seccomp.FILTERS in situation.lacking and not engine.confines:
            raise SetupError(f"this host refuses seccomp filters{_ASK_DOCTOR}")
        launcher.keeper.send(wire.REQUEST_RUN, hold, [workspace.fd])
        engine.check(situation)
        if workspace.manifest.spelling != engine.spelling:
            from chimera.workspace import whiteouts

            whiteouts.convert(workspace, engine.spelling)
        begun: list[LauncherRequest] = []
        view = engine.prepare(
            situation, lambda steps: begun.append(launcher.init.send(wire.REQUEST_RUN, steps))
        )
        if situation.policy.strict and (
            gaps := confinement.gaps(situation, view) + loosely_hidden(situation)
        ):
            raise SetupError(f"--strict refuses, since {'; '.join(gaps)}")
        outputs = self._streams.outputs
        passed = list(range(plan.PASSED, plan.PASSED + len(outputs)))
        steps = view.steps if engine.in_process else self._streams.steps() + view.steps
        if self._warm and not engine.in_process:
            # So that /dev/stdout can be opened again, whatever file that will be. Only through a
            # descriptor that it was given can a guest reach the host's root.
            steps = [plan.open_as(plan.FD_HOST, b"/", os.O_PATH), *steps]
            passed.append(plan.FD_HOST)
        assert self.limits
        steps = (
            steps
            + self.limits.steps(situation)
            + confinement.seal(situation, view, engine.trapped, passed)
        )
        building = launcher.init.send(wire.REQUEST_RUN, steps, outputs)
        self._descriptors = building.descriptors
        if view.confirm and not view.confirm():
            raise _OutdatedError(
                "the host's directories keep changing during the set-up; try again"
            )
        for request in (*begun, building):  # Init exits at the first failure.
            launcher.init.wait(request)
        return view

    def begin_refresh(self) -> Callable[[], object]:
        """Have guests see what has changed on the host. Returns the way to wait for that."""
        assert self._launched
        if not self._refresh:
            return lambda: None
        keeper = self._launched[0].keeper
        request = keeper.send(wire.REQUEST_RUN, self._refresh)
        return lambda: keeper.wait(request, alone=True)

    def watch_soon(self, workspace: WorkspaceDir) -> Timer | None:
        """Cancel it if the command ends first. A user has only 128 inotify instances."""
        if self._watcher or not self._refresh or self.situation.pin:
            return None
        return self._loop.after(_WATCH_AFTER, lambda: self._watch(workspace, self._refresh))

    def _watch(self, workspace: WorkspaceDir, refresh: list[Step]) -> None:
        from chimera.engines.kernel.watcher import Watcher

        if self._watcher:
            return
        assert self._launched
        keeper, manifest = self._launched[0].keeper, workspace.manifest
        try:
            self._watcher = Watcher(
                self._loop,
                manifest.project,
                {*manifest.hidden, *manifest.policy.rw, b"/proc", b"/sys", b"/dev"},
                lambda: keeper.send(wire.REQUEST_RUN, refresh),
            )
        except OSError:
            pass  # Out of inotify instances: the guest keeps seeing what it first looked up.

    def end(self) -> None:
        """Kill every guest. The view may take a moment longer to be unmounted."""
        self._loop.drop_tasks()
        self._streams.finish()
        if self._watcher:
            self._watcher.close()
            self._watcher = None
        self._close_descriptors()
        if self._launched:
            self._launched[0].end()
        if self.networking:
            self.networking.close()
        if self.oversight:
            self.oversight.close()
        if self._engine:
            self._engine.close()

    def _close_descriptors(self) -> None:
        while self._descriptors:
            fd = self._descriptors.popitem()[1]
            self._loop.unwatch(fd)
            os.close(fd)

    def tidy(self) -> None:
        """For a workspace that is kept."""
        self.close()
        if self._engine:
            self._engine.finish()

    def close(self) -> None:
        self._close_descriptors()
        if self._launched:
            launcher, self._launched = self._launched[0], None
            launcher.close()
        if self._engine:
            self._engine.close()


def _explain(error: StepError) -> str:
    if error.step is confinement.COPY_PROBE:
        return confinement.NO_SOCKET_COPIES
    if error.errno == errno.ENOSPC and error.step.name in ("unshare", "clone"):
        cause = "this host allows no more namespaces (user.max_*_namespaces, or 32 are nested)"
        cause += "; if only network namespaces are lacking, --net host does without"
    elif error.errno == errno.E2BIG and error.step.name == "landlock_restrict_self":
        return "outer sandboxes hold all 16 layers of Landlock; run Chimera outside some of them"
    elif error.errno in (errno.EPERM, errno.EACCES):
        cause = f"this host refuses a step that the sandbox needs ({error.step})"
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}; free some space in the state directory and try again"
    else:
        cause = str(error)
    return cause + _ASK_DOCTOR
