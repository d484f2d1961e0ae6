"""The copies that an agent is shown of its own files: no keys, and nothing of other projects."""

import json
import os
from collections.abc import Callable

from chimera import paths, text
from chimera.policy.agents import api_keys, api_settings, catalog, logins, own_files
from chimera.policy.agents.logins import LoginFile
from chimera.policy.options import Policy

_TRUSTED = "hasTrustDialogAccepted"
_PREFIXES = {"gemini": ("GEMINI_", "GOOGLE_CLOUD_", "GOOGLE_GENAI_"), "aider": ("AIDER_",)}


def settings(
    policy: Policy, home: bytes, project: bytes, cwd: bytes, shows: Callable[[bytes], bool]
) -> dict[bytes, bytes]:
    """By real path, for the files that need one."""
    environ, copies = catalog.variables(policy), {}
    if "claude" in policy.agent:
        path = os.path.realpath(api_settings.claude_state(environ, home))
        if shows(path) and (content := _for_one_project(path, project, cwd)):
            copies[path] = content
    shared = os.path.realpath(paths.join(home, b".env"))
    if not shows(shared) and (content := _own_variables(policy, shared)):
        copies[paths.join(os.path.realpath(home), b".env")] = content
    stored = api_keys.stored(policy, home)
    for path in {os.path.realpath(key.source) for key in stored if key.source.startswith(b"/")}:
        if path not in copies and shows(path) and not paths.within(path, b"/etc"):
            copies[path] = own_files.head(path, own_files.MAX_SETTINGS)
    for file in catalog.login_files(policy, home):
        path = os.path.realpath(file.path)
        raw = own_files.head(path, logins.MAX_FILE_SIZE + 1) if shows(path) else b""
        if (content := login(policy, file, raw)) != raw:
            copies[path] = content
    # Below --rw a copy would be read-only, and an agent has to write these files.
    writable = policy.sources("rw")
    return {
        path: api_keys.concealed(content, stored)
        for path, content in copies.items()
        if not paths.enclosing(path, writable)
    }


def login(policy: Policy, file: LoginFile, raw: bytes) -> bytes:
    return file.for_guest(raw) if catalog.masks_logins(policy) else raw


def _for_one_project(path: bytes, project: bytes, cwd: bytes) -> bytes | None:
    """Of the directories above, only whether they are trusted matters here."""
    state = own_files.read_json(path)
    kept = dict(state)
    own = {text.decode(each) for each in (project, cwd)}
    above = {text.decode(each) for each in paths.above([cwd])}
    if projects := own_files.table(state, "projects"):
        kept["projects"] = {name: entry for name, entry in projects.items() if name in own}
        for name in sorted(above & projects.keys() - own):
            is_trusted = own_files.table(projects, name).get(_TRUSTED) is True
            kept["projects"][name] = {_TRUSTED: is_trusted}
    kept.pop("githubRepoPaths", None)
    return None if kept == state else json.dumps(kept, indent=2).encode()


def _own_variables(policy: Policy, path: bytes) -> bytes:
    """Gemini CLI and aider read ~/.env, which other programs' secrets share."""
    readers = [name for name in policy.agent if name in _PREFIXES]
    prefixes = tuple(prefix for name in readers for prefix in _PREFIXES[name])
    apis = (api for name in readers for api in catalog.KNOWN[name].apis)
    names = {name for api in apis for name in (*api.keys, *api.moved_by)}
    found = api_settings.dotenv(path) if readers else []
    own = (each for each in found if each.name in names or each.name.startswith(prefixes))
    return text.encode("".join(f"{each.name}='{each.value}'\n" for each in own))
