"""Remembers what `chimera policy` has changed, to do it again when the sandbox restarts."""

from chimera.control.messages import Message
from chimera.errors import UsageError
from chimera.supervisor.hooks import SupervisorHooks


class PolicyHistory:
    """A denial of a path that a restart no longer finds has lapsed, but still filters diffs."""

    def __init__(self) -> None:
        self._actions: dict[tuple[bytes, bytes], bytes] = {}
        """The last action on each field and subject."""
        self._real_paths: dict[bytes, set[bytes]] = {}
        """What each denied path came to hide."""
        self._lapsed: set[bytes] = set()

    def change(self, hooks: SupervisorHooks, request: Message) -> list[tuple[bytes, bytes]]:
        """Serves a `policy` request. Returns the reply's fields."""
        action, named = request.word(b"action", b"show"), request.get(b"path", [])
        asked, before = dict(request), hooks.covered
        if action == b"allow" and self._lapsed.intersection(named):  # Nothing covers those.
            asked[b"path"] = [path for path in named if path not in self._lapsed]
            asked[b"action"] = [action if asked[b"path"] or b"host" in asked else b"show"]
        reply = hooks.change(asked)
        if action == b"reset":
            self._actions.clear()
            self._lapsed.clear()
        self._lapsed.difference_update(named)
        if action == b"deny":
            for path in named:
                self._real_paths.setdefault(path, set()).update(hooks.covered - before)
        for field in request.keys() - {b"chimera", b"do", b"action"}:
            for subject in request[field]:
                self._actions.pop((field, subject), None)
                self._actions[field, subject] = action
        covered = hooks.covered.union(
            self._lapsed, *map(self._real_paths.__getitem__, self._lapsed)
        )
        return reply + [(b"covered", path) for path in sorted(covered)]

    def replay(self, hooks: SupervisorHooks) -> list[str]:
        """Returns warnings. A denial that cannot be enforced raises, unless its path has gone."""
        warnings = []
        self._lapsed.clear()
        for (field, subject), action in self._actions.items():
            try:
                hooks.change({b"action": [action], field: [subject]})
            except UsageError as error:
                if action == b"deny":
                    warnings.append(f"a live denial has lapsed: {error}")
                    if field == b"path":
                        self._lapsed.add(subject)
        return warnings
