"""Answers one connection's requests. Anyone on the machine can send them, so nothing is trusted.

A connection rules only the sandbox that it has registered, and no request names a cgroup's path,
but for root's `watch`.
"""

import json
from typing import Any, TypeVar

from chimera import text
from chimera.errors import UsageError
from chimera.guard import layout
from chimera.guard.daemon.registry import GuardedSandbox, GuardRegistry, Subscriber
from chimera.guard.protocol import Peer
from chimera.policy import options

_T = TypeVar("_T")


def parse(body: bytes) -> dict[str, Any]:
    try:
        request = json.loads(body)
    except (ValueError, RecursionError):
        request = None
    if not isinstance(request, dict):
        raise UsageError("a request is a JSON object")
    if request.get("version") != layout.VERSION:
        raise UsageError("it is of another version of Chimera; install the same for both")
    return request


def _field(request: dict[str, Any], name: str, kind: type[_T]) -> _T:
    value = request.get(name)
    if type(value) is not kind:
        raise UsageError(f"a request's {name} has to be of the type {kind.__name__}")
    return value


def _path(value: object) -> bytes:
    try:
        if isinstance(value, str) and "\0" not in value:
            return text.encode(value)
    except UnicodeError:
        pass
    raise UsageError("a path has to be text without a NUL")


def rules_in(request: dict[str, Any]) -> dict[bytes, int]:
    """A path that is both denied and exempt is denied."""
    effects = (("exempt", layout.EXEMPT), ("deny", layout.DENY))
    return {_path(path): effect for name, effect in effects for path in _field(request, name, list)}


class RequestHandler:
    """Answers the requests of one connection, with the rights of its peer."""

    def __init__(self, registry: GuardRegistry, peer: Peer) -> None:
        self._registry, self.peer = registry, peer
        self.subscriber: Subscriber | None = None

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        """Raises ChimeraError or OSError."""
        do = _field(request, "do", str)
        if do == "status":
            return self._status(_field(request, "after", int))
        if do in ("register", "resume", "watch"):
            if self.subscriber:
                raise UsageError("a connection follows one cgroup")
            begin = {"register": self._register, "resume": self._resume, "watch": self._watch}
            self.subscriber = begin[do](request)
            self.subscriber.is_connected = True
            return {"cgroup": self.subscriber.key}
        if do == "sync" and self.subscriber:
            return {"made": self._registry.made(self.subscriber)}
        if do == "rules" and isinstance(self.subscriber, GuardedSandbox):
            self._registry.rule(self.subscriber, rules_in(request))
            return {}
        if do in ("sync", "rules"):
            raise UsageError("this connection has registered no sandbox")
        if do == "release":
            self.leave()
            return {}
        raise UsageError(f"it knows no request {text.quote(do[:40])}")

    def _status(self, after: int) -> dict[str, Any]:
        """One sandbox at a time, which bounds the size of a reply."""
        everyone = self._registry.sandboxes
        visible = (key for key, each in everyone.items() if self.peer.uid in (0, each.uid))
        key = min((key for key in visible if key > after), default=None)
        return {} if key is None else {"cgroup": key, "sandbox": everyone[key].describe()}

    def _register(self, request: dict[str, Any]) -> Subscriber:
        workspace, init = _field(request, "workspace", str), _field(request, "pid", int)
        if not options.is_id(workspace) or not 0 < init < 1 << 31:
            raise UsageError("a sandbox is registered by its workspace's id and its init's pid")
        audits = _field(request, "audit", bool)
        return self._registry.register(self.peer, init, workspace, rules_in(request), audits=audits)

    def _resume(self, request: dict[str, Any]) -> Subscriber:
        sandbox = self._registry.sandboxes.get(_field(request, "cgroup", int))
        if not sandbox or (sandbox.uid, sandbox.supervisor) != (self.peer.uid, self.peer.pid):
            raise UsageError("you have started no sandbox with that cgroup")
        if sandbox.is_connected:
            raise UsageError("another connection follows that sandbox")
        return sandbox

    def _watch(self, request: dict[str, Any]) -> Subscriber:
        if self.peer.uid:
            raise UsageError(
                "only root can watch a cgroup; for a sandbox of yours, use `chimera events ID -f`"
            )
        return self._registry.watch(_path(request.get("path")))

    def leave(self) -> None:
        subscriber, self.subscriber = self.subscriber, None
        if subscriber:
            self._registry.leave(subscriber)
