"""What `Sandbox` and `AsyncSandbox` share: the options, the workspace and the events."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from chimera.api.arguments import Path as _Path
from chimera.api.handle import SandboxHandle
from chimera.api.settings import parse_options
from chimera.errors import UsageError, WorkspaceError
from chimera.policy.options import Settings
from chimera.supervisor.asking import Denial
from chimera.workspace.store import Store

if TYPE_CHECKING:
    from chimera.api.workspace import Workspace
    from chimera.syscalls import SystemCalls

_Paths: TypeAlias = _Path | Iterable[_Path] | None
_Words: TypeAlias = str | Iterable[str] | None


class BaseSandbox:
    """The part of a sandbox that neither blocks nor awaits a command."""

    def __init__(
        self,
        *,
        rm: bool = False,
        workspace: str | Workspace | None = None,
        from_: str | os.PathLike[str] | Workspace | None = None,
        name: str | None = None,
        hide: _Paths = None,
        show: _Paths = None,
        env: Mapping[str, str | None] | Iterable[str] | None = None,
        ro: _Paths = None,
        rw: _Paths = None,
        cow: _Paths = None,
        only: _Paths = None,
        tmpfs: _Paths = None,
        socket: _Paths = None,
        net: str | None = None,
        allow_host: _Words = None,
        deny_host: _Words = None,
        publish: int | str | Iterable[int | str] | None = None,
        allow_http: _Words = None,
        deny_http: _Words = None,
        secret: _Words = None,
        judge: str | None = None,
        judge_url: str | None = None,
        judge_model: str | None = None,
        record: _Path | None = None,
        timeout: float | str | None = None,
        mem: int | str | None = None,
        cpu: float | str | None = None,
        pids: int | None = None,
        disk: int | str | None = None,
        io_rbps: int | str | None = None,
        io_wbps: int | str | None = None,
        rootfs: _Path | None = None,
        device: _Paths = None,
        deny_syscall: _Words = None,
        allow_syscall: _Words = None,
        allow_exec: _Paths = None,
        on_deny: str | None = None,
        ask: Callable[[Denial], str] | None = None,
        audit: bool = False,
        guard: bool = False,
        profile: _Paths = None,
        engine: str | None = None,
        strict: bool = False,
        pin: bool = False,
        live: bool = False,
        system_calls: SystemCalls | None = None,
    ) -> None:
        given = dict(locals())
        for key in ("workspace", "from_"):
            given[key] = getattr(given[key], "id", given[key])
        if isinstance(from_, os.PathLike):
            given["from_"] = os.path.abspath(from_)
        if ask is not None and not callable(ask):
            raise UsageError("ask takes a function that gets a Denial and returns the answer")
        settings = parse_options(given)
        if system_calls is not None:
            from chimera import syscalls

            syscalls.wanted(system_calls)
        self._handle = SandboxHandle(settings, system_calls, ask)

    __init__.__qualname__ = "Sandbox"  # what the TypeError for a misspelt keyword calls it

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """A sandbox from options that `parse_options` has checked, here or on another machine."""
        made = cls.__new__(cls)
        made._handle = SandboxHandle(settings, None, None)
        return made

    @property
    def settings(self) -> Settings:
        """Its options, checked. Once it has left a workspace, they are those that resume it."""
        return self._handle.settings

    @property
    def is_kept(self) -> bool:
        """Whether it has ended at least once, and left its workspace behind."""
        return self._handle.is_kept

    @property
    def id(self) -> str:
        """Its workspace's id, which `chimera exec` and the other commands take."""
        if known := self._handle.workspace_id:
            return known
        if self.settings.rm:
            raise WorkspaceError(
                "this sandbox discards its workspace; leave out rm=True to keep it"
            )
        if self.settings.workspace is None:
            raise WorkspaceError("this sandbox has no workspace yet; run a command first")
        with Store().open(self.settings.workspace) as workspace:
            return workspace.id

    @property
    def workspace(self) -> Workspace:
        """Where the commands' writes are kept."""
        from chimera.api.workspace import Workspace

        return Workspace.open(self.id)

    def events(self, *kinds: str) -> list[dict[str, Any]]:
        """The workspace's events so far, oldest first: all of them, or those of these kinds."""
        from chimera.workspace import history

        with Store().open(self.id) as workspace:
            return list(history.read(workspace, kinds or None))
