"""The gateway's sandboxes: starting them within its policy, finding them, and ending idle ones."""

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

from chimera import AsyncSandbox, Workspace, api, text
from chimera.api import Policy, PolicyCeiling, Settings, WorkspaceInfo, Workspaces
from chimera.errors import ChimeraError, UsageError, WorkspaceError
from chimera.gateway.models import NewSandbox, Tightening
from chimera.gateway.replies import HttpError
from chimera.text import say

_T = TypeVar("_T")
_Args = TypeVarTuple("_Args")
_REAP_INTERVAL = 5
_TRASH_HINT = "use `chimera workspace`"


@dataclass(frozen=True)
class FleetConfig:
    """What the gateway's command line says about its sandboxes."""

    ceiling: PolicyCeiling | None
    """None for a review: no workspace is made, and each keeps its policy."""
    max_sandboxes: int
    max_idle: float


class FleetSandbox:
    """A sandbox that the gateway keeps up, and how long it has been idle."""

    def __init__(self, box: AsyncSandbox, cwd: bytes) -> None:
        """`box` has been started."""
        self.box, self.workspace, self.cwd = box, box.workspace, cwd
        self.id, self.rm = box.id, box.settings.rm
        self.since, self._last_used, self._users = time.time(), time.monotonic(), 0
        self._is_closed = False

    @contextmanager
    def use(self) -> Iterator[None]:
        # Once closed, a sandbox would start again for each command.
        if self._is_closed:
            raise _not_running(self.id)
        self._users += 1
        try:
            yield
        finally:
            self._users -= 1
            self.touch()

    def touch(self) -> None:
        self._last_used = time.monotonic()

    @property
    def idle(self) -> float:
        return 0 if self._users else time.monotonic() - self._last_used

    @property
    def is_up(self) -> bool:
        """`chimera stop`, a limit or a denial may have ended it."""
        with suppress(FileNotFoundError, WorkspaceError):
            return self.workspace.in_use
        return False

    def has_commands(self) -> bool:
        """Those of `chimera exec` count too. It blocks."""
        with suppress(ChimeraError, OSError), api.RunningSandbox(self.id) as sandbox:
            return bool(sandbox.status(_REAP_INTERVAL).running)
        return False

    def file_path(self, path: str) -> str | bytes:
        """For a file route, which leaves `~` to the guest."""
        return path if path.partition("/")[0] == "~" else resolve_path(self.cwd, path)

    async def close(self) -> None:
        self._is_closed = True
        await self.box.close()


def resolve_path(cwd: bytes, path: str) -> bytes:
    if not path:
        raise UsageError("a path is empty; give `.` for the sandbox's own directory")
    return os.path.join(cwd, api.expand_home(path))


def _not_running(key: str) -> HttpError:
    return HttpError(
        404, f'sandbox {key} is not running here; POST {{"workspace": "{key}"}} to /api/sandboxes'
    )


def _refuse(flags: list[str], what: str, hint: str) -> None:
    if flags:
        raise HttpError(403, f"{what} is looser than the gateway in {text.some(flags)}; {hint}")


class Fleet:
    """The gateway's sandboxes, by id, and the workspaces that its policy lets it touch."""

    def __init__(self, config: FleetConfig) -> None:
        self._config, self.ceiling = config, config.ceiling
        self._workspaces = Workspaces()
        self.held: dict[str, FleetSandbox] = {}
        self.is_closing = False
        self._starting = 0
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def open(self, reference: str) -> Workspace:
        """Any workspace, running or not, unless it may hold what the gateway's policy hides."""
        try:
            workspace = self._workspaces.find(reference)
        except WorkspaceError as error:
            raise HttpError(404, str(error)) from None
        if self.ceiling and workspace.id not in self.held:
            hint = f"use `chimera workspace review --web {workspace.id}`"
            self._check_hides_enough(workspace.info(), hint)
        return workspace

    def _check_hides_enough(self, info: WorkspaceInfo, hint: str) -> None:
        if self.ceiling and info.policy is not None:
            _refuse(self.ceiling.shows_more(info.policy), f"workspace {info.id}", hint)

    def key_of(self, reference: str) -> str:
        return reference if reference in self.held else self.open(reference).id

    def find(self, reference: str) -> FleetSandbox:
        key = self.key_of(reference)
        if key in self.held and self.held[key].is_up:
            return self.held[key]
        raise _not_running(key)

    def _lock(self, key: str) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    async def run_locked(
        self, reference: str, work: Callable[[Workspace, *_Args], _T], *args: *_Args
    ) -> _T:
        """On a thread. Requests queue here, since a wait for the workspace's lock is short."""
        key = self.key_of(reference)
        async with self._lock(key):
            with self.held[key].use() if key in self.held else nullcontext():
                return await asyncio.to_thread(lambda: work(self.open(key), *args))

    async def start(self, request: NewSandbox) -> tuple[FleetSandbox, bool]:
        """The sandbox, and whether it is new."""
        await self.forget_ended()
        if request.workspace is None:
            return await self._admit(lambda: self._new_settings(request)), True
        if request.model_dump(exclude_defaults=True).keys() != {"workspace"}:
            raise UsageError("a workspace is resumed with its stored options; give nothing else")
        key = self.key_of(request.workspace)
        async with self._lock(key):
            if held := self.held.get(key):
                with held.use():
                    return held, False
            return await self._admit(lambda: self._resumed_settings(key)), True

    async def _admit(self, prepare: Callable[[], tuple[Settings, bytes]]) -> FleetSandbox:
        if self.is_closing:
            raise HttpError(503, "the gateway is stopping")
        if len(self.held) + self._starting >= (limit := self._config.max_sandboxes):
            count = "1 sandbox" if limit == 1 else f"{limit} sandboxes"
            raise HttpError(429, f"the gateway has {count}; delete one, or raise --max-sandboxes")
        self._starting += 1
        try:
            settings, cwd = await asyncio.to_thread(prepare)
            box = AsyncSandbox.from_settings(settings)
            await box.start(cwd=cwd)
            try:
                held = self.held[box.id] = FleetSandbox(box, cwd)
            except BaseException:
                await box.close()
                raise
        finally:
            self._starting -= 1
        return held

    def _new_settings(self, request: NewSandbox) -> tuple[Settings, bytes]:
        if (ceiling := self.ceiling) is None:
            raise HttpError(403, "a review makes no new workspace; use `chimera gateway`")
        cwd = ceiling.cwd
        if request.cwd is not None:
            cwd = os.path.realpath(api.absolute_path(request.cwd, cwd, "cwd"))
            if not os.path.isdir(cwd):
                raise UsageError(f"cwd {text.show(cwd)} is not a directory")
        given = {name: getattr(request, name) for name in (*Tightening.model_fields, "name", "rm")}
        settings = ceiling.with_options(given, cwd)
        _refuse(ceiling.looser(settings.policy), "this sandbox", "a request can only tighten")
        if exposed := ceiling.exposed_paths(settings.policy, cwd):
            cause = f"{text.show(exposed[0])} is closed to this gateway's sandboxes"
            raise HttpError(403, f"{cause}; start the gateway with --show {text.quote(exposed[0])}")
        return settings, cwd

    def _resumed_settings(self, key: str) -> tuple[Settings, bytes]:
        info, ceiling = self.open(key).info(), self.ceiling
        # An imported workspace does not choose its own project.
        project = api.find_project(ceiling.cwd if ceiling else b"/")
        settings = Settings(Policy(), workspace=key, project=project)
        if ceiling:
            assert info.policy is not None
            flags = ceiling.looser(info.policy)
            if ceiling.settings.rm:
                flags.append("--rm")
            _refuse(flags, f"workspace {key}", f"use `chimera run -w {key}`")
            settings = settings._replace(engine=ceiling.settings.engine)
        return settings, os.fsencode(info.cwd)

    async def end(self, key: str) -> None:
        async with self._lock(key):
            if held := self.held.pop(key, None):
                await held.close()

    async def discard(self, reference: str, *, now: bool) -> None:
        try:
            key = self.key_of(reference)
        except HttpError as error:
            trashed = self._workspaces.trash(reference) if now and error.status == 404 else []
            if len(trashed) != 1:
                raise
            self._check_hides_enough(trashed[0], _TRASH_HINT)
            await asyncio.to_thread(self._workspaces.remove, trashed[0].id, now=True)
            return
        was_rm = key in self.held and self.held[key].rm
        await self.end(key)
        if not was_rm:
            await self.run_locked(key, lambda workspace: workspace.remove(now=now))

    def restore(self, reference: str) -> dict[str, Any]:
        reporter, trashed = api.CapturingReporter(), []
        try:
            if trashed := self._workspaces.trash(reference):
                self._check_hides_enough(trashed[-1], _TRASH_HINT)
                reference = trashed[-1].id
            restored = Workspaces(reporter).restore(reference)
        except WorkspaceError as error:
            raise HttpError(409 if trashed else 404, str(error)) from None
        return {"id": restored.id, "notes": reporter.warnings}

    async def _end_quietly(self, key: str) -> None:
        try:
            await self.end(key)
        except (ChimeraError, OSError) as error:
            say(f"sandbox {key}: {error}")

    async def forget_ended(self) -> None:
        for key in [key for key, held in self.held.items() if not held.is_up]:
            await self._end_quietly(key)

    async def reap(self) -> None:
        """End idle sandboxes, for as long as the gateway runs."""
        idle = self._config.max_idle
        while True:
            await asyncio.sleep(min(idle / 4, _REAP_INTERVAL))
            with suppress(OSError):  # such as a lack of descriptors, which passes
                await self.forget_ended()
            for key, held in list(self.held.items()):
                if held.idle > idle and await asyncio.to_thread(held.has_commands):
                    held.touch()
                if held.idle > idle and key in self.held:
                    await self._end_quietly(key)
                    say(f"let go of sandbox {key}, which was idle for {text.age(idle)}")

    async def close(self) -> None:
        self.is_closing = True
        while self.held or self._starting:
            await asyncio.gather(*map(self._end_quietly, list(self.held)), asyncio.sleep(0.01))

    def workspaces(self) -> list[dict[str, Any]]:
        rows = []
        for key in self._workspaces.ids():
            with suppress(FileNotFoundError, WorkspaceError):
                rows.append(self._row(self._workspaces.find(key)))
        return sorted(rows, key=itemgetter("created"))

    def _row(self, workspace: Workspace) -> dict[str, Any]:
        info, held = workspace.info(), self.held.get(workspace.id)
        return {
            "id": info.id,
            "name": info.name,
            "created": info.created,
            "command": list(map(_as_utf8, info.command)),
            "project": _as_utf8(info.project),
            "running": workspace.is_running,
            "held": held is not None,
            "rm": bool(held and held.rm),
        }

    def describe(self, held: FleetSandbox) -> dict[str, Any]:
        facts = {"id": held.id, "name": self.open(held.id).name, "cwd": text.decode(held.cwd)}
        return {**facts, "rm": held.rm, "since": held.since, "idle": round(held.idle, 3)}


def _as_utf8(name: str) -> str:
    """A reply does not depend on the gateway's locale."""
    return text.decode(os.fsencode(name))
