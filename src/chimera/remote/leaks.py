"""What in one workspace should not leave unannounced: credentials, and what this host hides."""

import os
from collections.abc import Iterator

from chimera import events, paths, text
from chimera.linux import dirfd, mounts
from chimera.policy import secrets
from chimera.policy.options import Policy
from chimera.policy.visibility import hidden_paths
from chimera.remote import credentials, streams
from chimera.workspace.bases.walk import walk
from chimera.workspace.state import CHUNK, FILE
from chimera.workspace.tree.sparse import extents
from chimera.workspace.view import WorkspaceView

HISTORY = b"the commands that were run"
"""Stands for the events and the manifest among the paths that look like credentials."""

_MIN_SECRET_LENGTH = 8
_MAX_WARNINGS = 30


class Leaks:
    """Scans what is about to leave. `found` then has each suspect, with the reason."""

    def __init__(self, view: WorkspaceView) -> None:
        self._view = view
        self.found: dict[bytes, str] = {}
        policy = view.workspace.manifest.policy
        # Without --show and the agent, so that what those revealed counts too.
        usual = hidden_paths.find(
            Policy(env=policy.env), view.workspace.store.path, mounts.current()
        )
        self._hidden = view.hidden.union(usual.kinds)
        self._values: dict[bytes, bytes] = {}
        named = [text.encode(each.partition("@")[0]) for each in policy.secret]
        named += view.workspace.manifest.unstored
        for name, is_given, value in (each.partition(b"=") for each in (*policy.env, *named)):
            value = value if is_given else os.environb.get(name, b"")
            is_secret = len(value) >= _MIN_SECRET_LENGTH and secrets.looks_secret(name, value)
            if is_secret and not value.startswith(b"/"):
                self._values[value] = name
        command = b" ".join(view.workspace.manifest.command)
        if len(command) > events.LONGEST_COMMAND:  # The events have only its start.
            self.history(command)

    def _variable(self, content: bytes) -> str | None:
        held = (name for value, name in self._values.items() if value in content)
        return next((f"the value of {text.show(name)}" for name in held), None)

    def _reason(self, path: bytes, start: bytes) -> str | None:
        if reason := credentials.in_file(path, start):
            return reason
        if paths.enclosing(path, self._hidden):
            return "it is hidden from guests"
        return (held := self._variable(start)) and f"it holds {held}"

    def file(self, path: bytes, start: bytes | None = None) -> None:
        """A file of the tree, with its first chunk if that is at hand."""
        if start is None:
            with open(self._view.tree.open(path), "rb", 0) as file:
                fd = file.fileno()
                offset, length = next(iter(extents(fd, os.fstat(fd).st_size)), (0, 0))
                start = os.pread(fd, min(length, CHUNK), offset)
        if start and (reason := self._reason(path, start)):
            self.found[path] = reason

    def copy(self, path: bytes, content: bytes) -> None:
        if reason := self._reason(path, content):
            self.found.setdefault(path, f"its old content goes too, and {reason}")

    def history(self, piece: bytes) -> None:
        if held := credentials.in_commands(piece) or self._variable(piece):
            self.found[HISTORY] = f"they hold {held}"


def in_workspace(view: WorkspaceView) -> dict[bytes, str]:
    leaks = Leaks(view)
    view.progress.begin("looking for credentials", view.workspace.manifest.entries)
    for entry in walk(view.tree, view.bases):
        view.progress.tick()
        if entry.new.kind == FILE and entry.new.size:
            leaks.file(entry.path)
    for path, base in view.bases.records.items():
        if content := view.bases.content(path, base):
            leaks.copy(path, content)
    if view.workspace.has(events.FILE):
        with open(os.open(events.FILE, dirfd.READ, dir_fd=view.workspace.fd), "rb") as log:
            for piece in streams.cut(iter(lambda: log.readline(CHUNK), b"")):
                leaks.history(piece)
    return dict(sorted(leaks.found.items()))


def warnings(found: dict[bytes, str]) -> Iterator[str]:
    for path, reason in list(found.items())[:_MAX_WARNINGS]:
        yield f"looks like a credential: {text.show(path)}: {reason}"
    if len(found) > _MAX_WARNINGS:
        yield f"and {len(found) - _MAX_WARNINGS:,} more"
