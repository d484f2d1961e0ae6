"""Turns a sandbox's options, and the paths that come with them, into checked values."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from chimera import text
from chimera.linux import host
from chimera.policy import parsing, values
from chimera.policy.options import AGENTS, Settings
from chimera.policy.visibility import project
from chimera.workspace.store import Store


def parse_options(
    options: Mapping[str, Any],
    command: Sequence[str] = (),
    *,
    cwd: bytes | None = None,
    warn: Callable[[str], None] = text.say,
) -> Settings:
    """Check options, given by the names of `Sandbox`'s keywords, and add what their profiles say.

    Relative paths start at `cwd`, or here. A `command` that starts a known agent gets that agent's
    profile, as under `chimera run`, and `warn` is told what the profile does.
    """
    cwd = cwd or host.working_directory()
    if command and os.path.basename(command[0]) in AGENTS:
        from chimera.api import agents

        return agents.settings_for(dict(options), list(command), cwd, host.home(), warn)
    return parsing.parse(options, cwd, host.home())


def parse_seconds(value: Any, name: str = "timeout") -> float:
    """A number of seconds, or a time such as `10m`. An error calls the value `name`."""
    return values.seconds(value, name)


def state_directory() -> bytes:
    """Where Chimera keeps its own files, which no guest sees. It is made if need be."""
    store = Store()
    store.prepare()
    return store.path


def find_project(cwd: bytes) -> bytes:
    """The directory that a sandbox started in `cwd` shows and applies to by default."""
    return project.find(cwd, host.home())


def absolute_path(path: str | bytes, cwd: bytes, name: str = "path") -> bytes:
    """A path as an option takes it: from `~` or from `cwd`. An error calls it `name`."""
    return values.path(name, path, cwd, host.home())


def expand_home(path: str | bytes) -> bytes:
    """The path, with the user's home for a leading `~`."""
    raw = values.as_bytes("path", path)
    return host.home() + raw[1:] if raw.partition(b"/")[0] == b"~" else raw
