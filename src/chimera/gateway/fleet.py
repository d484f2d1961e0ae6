"""The gateway's sandboxes: starting them within its policy, finding them, and ending idle ones."""

from __future__ import annotations

import asyncio
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from chimera import text
from chimera.api import files
from chimera.api.async_sandbox import AsyncSandbox
from chimera.api.handle import SandboxHandle
from chimera.control.client import ControlClient
from chimera.errors import ChimeraError, UsageError, WorkspaceError
from chimera.gateway import closed, rules
from chimera.gateway.models import NewSandbox, Tightening
from chimera.gateway.replies import HttpError
from chimera.linux import host
from chimera.policy import options, values
from chimera.policy.options import Policy, Settings
from chimera.policy.visibility import project
from chimera.supervisor import grants
from chimera.text import say
from chimera.workspace import manage, store, trash
from chimera.workspace.store import Store, WorkspaceDir

_T = TypeVar("_T")
_LOOK_AGAIN = 5


@dataclass(frozen=True)
class FleetConfig:
    settings: Settings | None
    """With pinned paths. None for a review: no workspace is made, and each keeps its policy."""
    cwd: bytes
    most: int
    idle: float


class FleetSandbox(AsyncSandbox):
    """A sandbox that stays up until `end`. Making one blocks."""

    def __init__(self, settings: Settings, cwd: bytes) -> None:
        self._lifetime = self.lifetime = SandboxHandle(settings, None, None)
        first = self.lifetime.hold(cwd, shared=True)
        self.lifetime.enter()
        self.lifetime.release(first)
        self.key, self.cwd, self.rm = first.sandbox.id, cwd, settings.rm
        self.since, self.used, self.users = time.time(), time.monotonic(), 0

    @contextmanager
    def use(self) -> Iterator[None]:
        # Outside its block, a sandbox would start again for each command.
        if not self.lifetime.is_up:
            raise _not_running(self.key)
        self.users += 1
        try:
            yield
        finally:
            self.users, self.used = self.users - 1, time.monotonic()

    @property
    def idle(self) -> float:
        return 0 if self.users else time.monotonic() - self.used

    def place(self, path: str) -> bytes:
        """For a file tool, which leaves `~` to the guest."""
        word = values.as_bytes("path", path) if path else b""
        return word if files.is_in_home(word) else place(self.cwd, path)

    def end(self) -> None:
        self.lifetime.leave(for_good=True)


def place(cwd: bytes, path: str) -> bytes:
    if not path:
        raise UsageError("a path is empty; give `.` for the sandbox's own directory")
    return os.path.join(cwd, files.expanded(values.as_bytes("path", path)))


def is_running(stored: WorkspaceDir) -> bool:
    """A sandbox that was killed has left its socket, but not its lock."""
    with WorkspaceDir(stored.store, stored.id) as probe:
        return probe.has(store.CONTROL) and not probe.try_lock()


def _not_running(key: str) -> HttpError:
    return HttpError(
        404, f'sandbox {key} is not running here; POST {{"workspace": "{key}"}} to /api/sandboxes'
    )


def _refuse(flags: list[str], what: str, hint: str) -> None:
    if flags:
        message = f"{what} is looser than the gateway in {text.some(flags)}; {hint}"
        raise HttpError(403, message)


class Fleet:
    def __init__(self, terms: FleetConfig) -> None:
        self.terms, self.store = terms, Store()
        self.held: dict[str, FleetSandbox] = {}
        self.is_closing = False
        self._starting = 0
        self._turns: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def open(self, reference: str) -> WorkspaceDir:
        """Any workspace, running or not, unless it may hold what the gateway's policy hides."""
        try:
            stored = self.store.open(reference)
        except WorkspaceError as error:
            raise HttpError(404, str(error)) from None
        try:
            if (settings := self.terms.settings) and stored.id not in self.held:
                flags = rules.shows_more(settings.policy, stored.manifest.policy)
                hint = f"use `chimera workspace review --web {stored.id}`"
                _refuse(flags, f"workspace {stored.id}", hint)
        except BaseException:
            stored.close()
            raise
        return stored

    def key_of(self, reference: str) -> str:
        if reference in self.held:
            return reference
        with self.open(reference) as stored:
            return stored.id

    def find(self, reference: str) -> FleetSandbox:
        key = self.key_of(reference)
        if key in self.held and self._is_up(key):
            return self.held[key]
        raise _not_running(key)

    def _is_up(self, key: str) -> bool:
        """`chimera stop`, a limit or a denial may have ended it."""
        with suppress(FileNotFoundError, WorkspaceError), WorkspaceDir(self.store, key) as stored:
            return not stored.try_lock()
        return False

    def _turn(self, key: str) -> asyncio.Lock:
        return self._turns.setdefault(key, asyncio.Lock())

    async def in_turn(self, reference: str, work: Callable[[WorkspaceDir], _T]) -> _T:
        """On a thread. Requests take turns here, since the workspace's lock has little patience."""

        def opened() -> _T:
            with self.open(key) as stored:
                return work(stored)

        key = self.key_of(reference)
        async with self._turn(key):
            if held := self.held.get(key):
                with held.use():
                    return await asyncio.to_thread(opened)
            return await asyncio.to_thread(opened)

    async def start(self, request: NewSandbox) -> tuple[FleetSandbox, bool]:
        """The sandbox, and whether it is new."""
        await self.forget_ended()
        if request.workspace is None:
            return await self._admit(lambda: FleetSandbox(*self._new(request))), True
        if request.model_dump(exclude_defaults=True).keys() != {"workspace"}:
            raise UsageError("a workspace is resumed with its stored options; give nothing else")
        key = self.key_of(request.workspace)
        async with self._turn(key):
            if held := self.held.get(key):
                with held.use():
                    return held, False
            return await self._admit(lambda: FleetSandbox(*self._resumed(key))), True

    async def _admit(self, make: Callable[[], FleetSandbox]) -> FleetSandbox:
        if self.is_closing:
            raise HttpError(503, "the gateway is stopping")
        if len(self.held) + self._starting >= self.terms.most:
            most = f"{self.terms.most} sandbox{'es' * (self.terms.most > 1)}"
            raise HttpError(429, f"the gateway has {most}; delete one, or raise --max-sandboxes")
        self._starting += 1
        try:
            held = await asyncio.to_thread(make)
        finally:
            self._starting -= 1
        self.held[held.key] = held
        return held

    def _new(self, request: NewSandbox) -> tuple[Settings, bytes]:
        base, cwd, home = self.terms.settings, self.terms.cwd, host.home()
        if base is None:
            raise HttpError(403, "a review makes no new workspace; use `chimera gateway`")
        if request.cwd is not None:
            cwd = os.path.realpath(values.path("cwd", request.cwd, cwd, home))
            if not os.path.isdir(cwd):
                raise UsageError(f"cwd {text.show(cwd)} is not a directory")
        given = {name: getattr(request, name) for name in (*Tightening.model_fields, "name")}
        asked = options.parse(given, cwd, home)
        # Pinning again shows if a path that the gateway grants has come to lead elsewhere.
        policy = grants.resolve_paths(base.policy.plus(asked.policy))
        _refuse(rules.looser(base.policy, policy), "this sandbox", "a request can only tighten")
        closed.check(base.policy, self.terms.cwd, policy, cwd)
        return base._replace(policy=policy, name=asked.name, rm=base.rm or request.rm), cwd

    def _resumed(self, key: str) -> tuple[Settings, bytes]:
        base = self.terms.settings or Settings(Policy())
        with self.open(key) as stored:
            manifest = stored.manifest
        if self.terms.settings:
            flags = rules.looser(base.policy, manifest.policy) + ["--rm"] * base.rm
            _refuse(flags, f"workspace {key}", f"use `chimera run -w {key}`")
        own = project.find(self.terms.cwd, host.home())  # An imported workspace chooses none.
        return Settings(Policy(), workspace=key, engine=base.engine, project=own), manifest.cwd

    async def end(self, key: str) -> None:
        async with self._turn(key):
            if held := self.held.pop(key, None):
                await asyncio.to_thread(held.end)

    async def discard(self, reference: str, *, now: bool) -> None:
        try:
            key = self.key_of(reference)
        except HttpError as error:
            if not (now and error.status == 404 and len(trash.find(self.store, reference)) == 1):
                raise
            await asyncio.to_thread(trash.delete, self.store, self._trashed(reference))
            return
        was_rm = key in self.held and self.held[key].rm
        await self.end(key)
        if not was_rm:
            await self.in_turn(key, lambda stored: manage.remove(stored, now=now))

    def restore(self, reference: str) -> dict[str, Any]:
        entry = self._trashed(reference)
        note = trash.restore(self.store, entry)
        return {"id": entry.id, "notes": [note] if note else []}

    def _trashed(self, reference: str) -> trash.TrashEntry:
        """As for `open`, the gateway's policy decides which ones it may touch."""
        try:
            entry = trash.latest(self.store, reference)
        except WorkspaceError as error:
            raise HttpError(404, str(error)) from None
        if (settings := self.terms.settings) and (its := entry.manifest()):
            flags = rules.shows_more(settings.policy, its.policy)
            _refuse(flags, f"workspace {entry.id}", "use `chimera workspace`")
        return entry

    async def _end_quietly(self, key: str) -> None:
        try:
            await self.end(key)
        except (ChimeraError, OSError) as error:
            say(f"sandbox {key}: {error}")

    async def forget_ended(self) -> None:
        for key in [key for key in self.held if not self._is_up(key)]:
            await self._end_quietly(key)

    async def reap(self) -> None:
        """For as long as the gateway runs."""
        idle = self.terms.idle
        while True:
            await asyncio.sleep(min(idle / 4, _LOOK_AGAIN))
            with suppress(OSError):  # such as a lack of descriptors, which passes
                await self.forget_ended()
            for key, held in list(self.held.items()):
                if held.idle > idle and await asyncio.to_thread(self._has_commands, key):
                    held.used = time.monotonic()
                if held.idle > idle and key in self.held:
                    await self._end_quietly(key)
                    say(f"let go of sandbox {key}, which was idle for {text.age(idle)}")

    def _has_commands(self, key: str) -> bool:
        """Those of `chimera exec` count too."""
        with (
            suppress(ChimeraError, OSError),
            WorkspaceDir(self.store, key) as stored,
            ControlClient(stored, _LOOK_AGAIN) as client,
        ):
            return bool(client.request(b"status").number(b"running"))
        return False

    async def close(self) -> None:
        self.is_closing = True
        while self.held or self._starting:
            await asyncio.gather(*map(self._end_quietly, list(self.held)), asyncio.sleep(0.01))

    def workspaces(self) -> list[dict[str, Any]]:
        rows = []
        for key in self.store.ids():
            with (
                suppress(FileNotFoundError, WorkspaceError),
                WorkspaceDir(self.store, key) as stored,
            ):
                its, held = stored.manifest, self.held.get(key)
                row: dict[str, Any] = {"id": key, "name": its.name, "created": its.created}
                row |= {"command": list(map(text.decode, its.command))}
                row |= {"project": text.decode(its.project), "running": is_running(stored)}
                rows.append({**row, "held": held is not None, "rm": bool(held and held.rm)})
        return sorted(rows, key=itemgetter("created"))

    def describe(self, held: FleetSandbox) -> dict[str, Any]:
        with self.open(held.key) as stored:
            facts = {"id": held.key, "name": stored.manifest.name, "cwd": text.decode(held.cwd)}
        return {**facts, "rm": held.rm, "since": held.since, "idle": round(held.idle, 3)}
