"""Answers `chimera policy`: the rules that are added while a sandbox runs, until it ends."""

import os
from collections.abc import Mapping

from chimera import errors, jsontext, paths, text
from chimera.engines.path_checks import SYSTEM
from chimera.engines.protocol import PathHider
from chimera.errors import SetupError, UsageError
from chimera.events import EventLog
from chimera.isolation.spec import SandboxSpec
from chimera.linux import mounts
from chimera.policy.visibility.hidden_paths import MISSING
from chimera.supervisor.networking import LazyNetwork

MAX_PATHS = 128
_ACTIONS = (b"show", b"deny", b"allow", b"reset")
_FIELDS = {b"chimera", b"do", b"action", b"path", b"host"}


class LivePolicy:
    """The paths and hosts that have been denied or allowed since the sandbox started."""

    def __init__(
        self,
        spec: SandboxSpec,
        hider: PathHider,
        network: LazyNetwork | None,
        events: EventLog,
    ) -> None:
        self._network = network
        self._spec, self._hider, self._events = spec, hider, events
        self._denied: dict[bytes, list[bytes]] = {}
        """Each path as it was given, and the real ones that it stands for."""
        self.covered: set[bytes] = set()
        self._guarded: set[bytes] = set()
        """What --guard denies, which is not to be lifted."""

    def use_guard(self, hider: PathHider, guarded: list[bytes]) -> None:
        """`hider` takes over what has been hidden so far."""
        self._hider, self._guarded = hider, set(guarded)

    def answer(self, request: Mapping[bytes, list[bytes]]) -> list[tuple[bytes, bytes]]:
        action, given = request.get(b"action", [b"show"])[-1], request.get(b"path", [])
        for field in request.keys() - _FIELDS:
            raise UsageError(f"this sandbox knows no rule for a {text.quote(field)}")
        if action not in _ACTIONS:
            raise UsageError(f"the action is show, deny, allow or reset, not {text.quote(action)}")
        hosts = list(map(text.decode, request.get(b"host", [])))
        if bool(given or hosts) != (action in (b"deny", b"allow")):
            raise UsageError("deny and allow need a path or a host, and show and reset take none")
        if hosts and not self._network:
            raise UsageError(
                "this sandbox's network cannot be changed while it runs; start it with "
                "neither --net host nor --net none"
            )
        if not all(path.startswith(b"/") for path in given):
            raise UsageError("a path has to be absolute")
        warnings: list[str] = []
        amend = self._network and self._network.amendment(action.decode(), hosts)
        if action == b"deny":
            warnings = self._deny(given) if given else []
        elif action != b"show":
            warnings = self._lift(list(self._denied) if action == b"reset" else self._named(given))
        gap = self._hider.gap if self._denied and action in (b"show", b"deny") else None
        return [
            (b"policy", jsontext.dumps(self._spec.policy.to_json()).encode()),
            *[(b"denied", path) for path in self._denied],
            *[(b"host", text.encode(rule)) for rule in (amend() if amend else ())],
            (b"enforced", b"runtime" if self._hider.gap else b"kernel"),
            *[(b"note", text.encode(warning)) for warning in [*warnings, *filter(None, [gap])]],
        ]

    def _deny(self, given: list[bytes]) -> list[str]:
        if self._hider.gap and self._spec.policy.strict:
            raise SetupError(f"--strict refuses, since {self._hider.gap}")
        wanted = {path: self._meanings(path) for path in given}  # All are checked first.
        if len(self.covered.union(*wanted.values())) > MAX_PATHS:
            raise UsageError(
                f"at most {MAX_PATHS} paths can be denied; deny a directory above them"
            )
        warnings = []
        for path, meanings in wanted.items():
            if not meanings:
                warnings.append(f"{text.show(path)} is hidden already")
                continue
            try:
                for real in meanings:
                    if real not in self.covered:
                        warnings += self._hider.hide(real)
                        self.covered.add(real)
                    if real not in self._denied.setdefault(path, []):
                        self._denied[path].append(real)
            except OSError as error:
                raise SetupError(errors.explain(error, f"deny {text.show(path)}")) from None
            self._events.write("policy", action="deny", path=path)
        return warnings

    def _meanings(self, path: bytes) -> list[bytes]:
        """The guest may have pointed a symlink on the way elsewhere, so the host's counts too."""
        on_host = os.path.realpath(path)
        fixed = {each for each, kind in self._spec.hidden.kinds.items() if kind != MISSING}
        fixed |= self._guarded
        found: dict[bytes, None] = {}
        failure = None
        for name in (path, on_host, *mounts.aliases(on_host, self._spec.mounts)):
            try:
                found[self._hider.resolve(name)] = None
            except OSError as error:
                failure = failure or error
        is_closed = os.path.lexists(on_host) and not self._spec.hidden.shows(on_host)
        if failure and not (found or is_closed or paths.enclosing(on_host, fixed)):
            if above := paths.enclosing(on_host, self.covered):
                raise UsageError(f"{text.show(path)} is denied, as part of {text.show(above)}")
            raise UsageError(
                f"cannot find {text.show(path)} in the sandbox: {failure.strerror}; "
                "deny a path that exists, such as the directory above"
            )
        for real in found:
            if real == paths.ROOT or paths.enclosing(real, SYSTEM):
                raise UsageError(f"{text.show(real)} cannot be denied; give a narrower path")
        return [real for real in found if not paths.enclosing(real, fixed)]

    def _named(self, given: list[bytes]) -> list[bytes]:
        named = []
        for path in given:
            real = os.path.realpath(path)
            alike = [key for key, its in self._denied.items() if key == path or real in its]
            if not alike:
                above = paths.enclosing(real, self.covered)
                raise UsageError(
                    f"{text.show(path)} is denied as part of {text.show(above)}; allow that"
                    if above
                    else f"`chimera policy deny` has not denied {text.show(path)}, and allow lifts "
                    "nothing else; for more, start the sandbox with other options"
                )
            named += alike
        return list(dict.fromkeys(named))

    def _lift(self, named: list[bytes]) -> list[str]:
        lifted = set()
        for path in named:
            others = {real for key, its in self._denied.items() if key != path for real in its}
            for real in self.covered.intersection(self._denied[path]) - others:
                self._hider.reveal(real)
                self.covered.remove(real)
            lifted.update(self._denied.pop(path))
            self._events.write("policy", action="allow", path=path)
        return [
            f"{text.show(real)} stays denied, as part of {text.show(above)}"
            for real in sorted(lifted)
            if (above := paths.enclosing(real, self.covered))
        ]
