"""Gets back the variables that say where credentials and Chimera's own state lie.

Clients start an MCP server with only a few variables. Without these, what they moved would not be
hidden, and the workspace would be kept where the user's own `chimera` does not look.
"""

import os

from chimera.linux import host
from chimera.policy.agents import directories
from chimera.policy.visibility import credential_paths, tool_paths

_MAX_ANCESTORS = 32
_MOVED_BY = (
    tool_paths.CONFIG,
    tool_paths.CACHE,
    tool_paths.DATA,
    tool_paths.STATE,
    *credential_paths.MOVED_BY,
    *directories.MOVED_BY.values(),
)
_NAMES = {b"CHIMERA_HOME", b"ANTHROPIC_CONFIG_DIR", *(variable for variable, _ in _MOVED_BY)}


def inherit_path_variables() -> None:
    """Set those that this process lacks, from its ancestors that have the same HOME.

    The nearest comes first. One may keep its own environment from being read, as Codex does.
    """
    pid = os.getppid()
    for _ in range(_MAX_ANCESTORS):
        try:
            entries = host.read(b"/proc/%d/environ" % pid).split(b"\0")
        except OSError:
            entries = []
        theirs = {name: value for name, _, value in (each.partition(b"=") for each in entries)}
        if entries and theirs.get(b"HOME") != os.environb.get(b"HOME"):
            return
        for name in _NAMES.intersection(theirs):
            os.environb.setdefault(name, theirs[name])
        try:
            pid = int(host.stat_fields(pid)[1])
        except OSError:
            return
