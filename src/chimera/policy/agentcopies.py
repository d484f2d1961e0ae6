"""The copies that an agent is shown of its own files: no keys, and nothing of other projects."""

from __future__ import annotations

import json
import os
from collections.abc import Callable

from chimera import paths, text
from chimera.policy import agentfiles, agents, agentsettings, keys
from chimera.policy.model import Policy

_TRUSTED = "hasTrustDialogAccepted"
_PREFIXES = {"gemini": ("GEMINI_", "GOOGLE_CLOUD_", "GOOGLE_GENAI_"), "aider": ("AIDER_",)}


def settings(
    policy: Policy, home: bytes, project: bytes, cwd: bytes, shows: Callable[[bytes], bool]
) -> dict[bytes, bytes]:
    """By real path, for the files that need one. Logins are not among them."""
    environ, copies = agents.variables(policy), {}
    logins = {os.path.realpath(file.path) for file in agents.login_files(policy, home)}
    if "claude" in policy.agent:
        path = os.path.realpath(agentsettings.claude_state(environ, home))
        if shows(path) and (content := _for_one_project(path, project, cwd)):
            copies[path] = content
    shared = os.path.realpath(paths.join(home, b".env"))
    if not shows(shared) and (content := _own_variables(policy, shared)):
        copies[paths.join(os.path.realpath(home), b".env")] = content
    stored = keys.stored(policy, home)
    for key in stored:
        path = os.path.realpath(key.source)
        if (
            key.source.startswith(b"/")
            and path not in copies
            and path not in logins
            and shows(path)
        ):
            copies[path] = agentfiles.head(path, agentfiles.MAX_SETTINGS)
    return {path: keys.concealed(content, stored) for path, content in copies.items()}


def _for_one_project(path: bytes, project: bytes, cwd: bytes) -> bytes | None:
    """Of the folders above, only whether they are trusted matters here."""
    state = agentfiles.read_json(path)
    kept = dict(state)
    own = {text.decode(each) for each in (project, cwd)}
    above = {text.decode(each) for each in paths.above([cwd])}
    if projects := agentfiles.table(state, "projects"):
        kept["projects"] = {name: entry for name, entry in projects.items() if name in own}
        for name in sorted(above & projects.keys() - own):
            is_trusted = agentfiles.table(projects, name).get(_TRUSTED) is True
            kept["projects"][name] = {_TRUSTED: is_trusted}
    kept.pop("githubRepoPaths", None)
    return None if kept == state else json.dumps(kept, indent=2).encode()


def _own_variables(policy: Policy, path: bytes) -> bytes:
    """Gemini CLI and aider read ~/.env, which other programs' secrets share."""

    readers = [name for name in policy.agent if name in _PREFIXES]
    prefixes = tuple(prefix for name in readers for prefix in _PREFIXES[name])
    apis = (api for name in readers for api in agents.KNOWN[name].apis)
    names = {name for api in apis for name in (*api.keys, *api.moved_by)}
    found = agentsettings.dotenv(path) if readers else []
    own = (each for each in found if each.name in names or each.name.startswith(prefixes))
    return text.encode("".join(f"{each.name}='{each.value}'\n" for each in own))
