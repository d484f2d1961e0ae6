"""A sandbox without a command: its launcher, view and walls, from set-up to tear-down."""

from __future__ import annotations

import errno
import os

from chimera import engines, plan
from chimera.errors import SetupError
from chimera.plan import Step
from chimera.supervisor import wire
from chimera.supervisor.launcher import Launcher, StepError
from chimera.supervisor.traps import PrivateSockets, Traps
from chimera.walls import build, landlock, namespaces

TYPE_CHECKING = False
if TYPE_CHECKING:
    from chimera.events import EventLog
    from chimera.linux.host import Host
    from chimera.plan import Engine, Situation, View
    from chimera.supervisor.launcher import Channel, Request
    from chimera.supervisor.loop import Loop
    from chimera.supervisor.streams import Streams
    from chimera.supervisor.watcher import Watcher
    from chimera.workspace.store import Stored

# A command that ends sooner than this is not worth watching the project for.
_WATCH_AFTER = 0.3
# The host may remove a path between the look at it and the step that uses it.
_MOST_RETRIES = 8


class Box:
    def __init__(self, loop: Loop, engine: str, streams: Streams) -> None:
        self._loop, self._streams = loop, streams
        self._engine_type = engines.choose(engine)
        self._engine: Engine | None = None
        self._launched: tuple[Launcher, Request] | None = None
        self._descriptors: dict[str, int] = {}
        self._watcher: Watcher | None = None
        self.engine_name = self._engine_type.name
        self.notes: list[str] = []
        self.refused: dict[str, int] = {}

    @property
    def init(self) -> Channel:
        assert self._launched
        return self._launched[0].init

    def launch(self, host: Host, net: str | None, lacking: frozenset[bytes] = frozenset()) -> None:
        """Start the launcher on the namespaces, and don't wait for it."""
        launcher = Launcher(self._loop)
        steps = [Step("chdir", b"/"), *namespaces.enter(host, net, lacking), landlock.ASK_ABI]
        self._launched = (launcher, launcher.keeper.send(wire.REQUEST_FORK, steps))

    def build(self, workspace: Stored, situation: Situation, events: EventLog) -> dict[int, int]:
        """Finish the set-up. Returns the descriptors to give to the command."""
        self._engine = engine = self._engine_type(workspace)
        retries = _MOST_RETRIES
        while True:
            try:
                situation, view = self._attempt(engine, workspace, situation)
                break
            except FileNotFoundError:
                if not retries:
                    raise
                retries -= 1
            except StepError as error:
                step = error.step
                optional = engine.can_lack(step) or build.can_lack(situation, step, error.errno)
                if optional and step.subject not in situation.lacking:
                    situation = situation._replace(lacking=situation.lacking | {step.subject})
                elif error.errno == errno.ENOENT and retries:
                    retries -= 1
                else:
                    raise SetupError(_explain(error)) from None
            self.close()
            self.launch(situation.host, situation.policy.net, situation.lacking)
        self.notes = view.notes + build.notes(situation)
        self._attach(engine, situation, view, events)
        if view.chore:
            self._loop.chore(view.chore, first=True)
        if view.refresh:
            self._loop.after(_WATCH_AFTER, lambda: self._watch(workspace, view.refresh))
        return self._streams.adopt(self._descriptors)

    def _attempt(
        self, engine: Engine, workspace: Stored, situation: Situation
    ) -> tuple[Situation, View]:
        assert self._launched
        launcher, entering = self._launched
        # If this process is killed, the keeper holds the lock until the guests are gone.
        hold = [Step("dup3", plan.PASSED, plan.FD_LOCK, 0)]
        situation = situation._replace(landlock=max(launcher.keeper.wait(entering, alone=True), 0))
        launcher.keeper.send(wire.REQUEST_RUN, hold, [workspace.fd])
        begun: list[Request] = []
        view = engine.prepare(
            situation, lambda steps: begun.append(launcher.init.send(wire.REQUEST_RUN, steps))
        )
        outputs = self._streams.outputs
        passed = list(range(plan.PASSED, plan.PASSED + len(outputs)))
        steps = self._streams.steps() + view.steps
        steps += build.seal(situation, view, engine.trapped, passed)
        for request in begun:  # Init exits at a failure, and unread requests would hide its report.
            launcher.init.wait(request)
        building = launcher.init.send(wire.REQUEST_RUN, steps, outputs)
        self._descriptors = building.descriptors
        launcher.init.wait(building)
        return situation, view

    def _attach(self, engine: Engine, situation: Situation, view: View, events: EventLog) -> None:
        assert self._launched
        if not build.is_listening(situation):
            return
        traps = Traps(self._loop, self._descriptors["listener"], events)
        keeper = self._launched[0].keeper

        def refresh() -> None:
            keeper.wait(keeper.send(wire.REQUEST_RUN, view.refresh), alone=True)

        traps.route(engine.trapped, engine.attach(self._descriptors, refresh))
        if build.needs_private_sockets(situation):
            sockets = PrivateSockets(keeper, traps.refuse)
            traps.route(sockets.TRAPPED, sockets)
        self.refused = traps.refused

    def _watch(self, workspace: Stored, refresh: list[Step]) -> None:
        from chimera.supervisor.watcher import Watcher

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
        self._loop.drop_chores()
        self._streams.finish()
        if self._watcher:
            self._watcher.close()
            self._watcher = None
        self._close_descriptors()
        if self._launched:
            self._launched[0].end()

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


def _explain(error: StepError) -> str:
    if error.errno == errno.ENOSPC and error.step.name in ("unshare", "clone"):
        cause = "this host allows no more namespaces (user.max_user_namespaces)"
    elif error.errno in (errno.EPERM, errno.EACCES):
        cause = f"this host refuses a step that the sandbox needs ({error.step})"
    elif error.errno in (errno.ENOSPC, errno.EDQUOT):
        return f"{error}; free some space in the state folder and try again"
    else:
        cause = str(error)
    return f"{cause}; `chimera doctor` says what this host lacks"
