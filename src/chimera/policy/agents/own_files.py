"""What an agent sees of the home directory: its own set-up, and this project's conversations."""

import json
import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from chimera import paths, text
from chimera.policy.agents import directories

# Below the agent's own directory, beside its logins.
_SETTINGS = {
    "claude": b"""settings.json settings.local.json keybindings.json remote-settings.json
        policy-limits.json .claude.json agents commands hooks output-styles plugins rules skills
        themes workflows scripts bin local""",
    "codex": b"""hooks.json models_cache.json version.json installation_id .sandbox_migration
        .personality_migration agents hooks packages plugins prompts rules skills themes scripts
        bin .tmp/plugins .tmp/plugins.sha .tmp/marketplaces""",
    "gemini": b"""settings.json keybindings.json google_accounts.json installation_id state.json
        trustedFolders.json trusted_hooks.json policy_integrity.json mcp-server-enablement.json
        extension_integrity.json acknowledgments agents commands extensions hooks policies skills
        scripts bin tmp/bin""",
    "aider": b"analytics.json installs.json caches",
}
# Instructions and what they import, profiles, and the scripts of hooks and status lines.
_SETTINGS_ENDINGS = (b".md", b".toml", b".sh", b".py", b".js", b".mjs", b".cjs", b".ts")
_IN_HOME = {
    "claude": b".claude.json .local/share/claude .local/bin/claude",
    "codex": b".agents/skills .agents/plugins",
    "gemini": b".agents/skills",
    "aider": b".aider.conf.yml .aider.model.settings.yml .aider.model.metadata.json",
}
# Read in each directory above the project.
_INSTRUCTIONS = {"claude": (b"CLAUDE.md", b"CLAUDE.local.md", b"AGENTS.md")}
# Variables that name a file of settings.
_NAMED_BY = {
    "codex": (b"CODEX_CA_CERTIFICATE",),
    "gemini": (
        b"GEMINI_CLI_SYSTEM_SETTINGS_PATH",
        b"GEMINI_CLI_SYSTEM_DEFAULTS_PATH",
        b"GEMINI_CLI_TRUSTED_FOLDERS_PATH",
        b"GEMINI_SYSTEM_MD",
    ),
    "aider": (b"AIDER_MODEL_SETTINGS_FILE", b"AIDER_MODEL_METADATA_FILE"),
}

MAX_CONVERSATIONS = 50
"""Where each is a path of its own, only the latest are shown."""
_MAX_SEARCHED = 2000
_HEAD_SIZE = 8192
MAX_SETTINGS = 64 << 20
_CLAUDE_NAME_LENGTH = 200
_CWD = re.compile(rb'"cwd":\s*("(?:[^"\\]|\\.)*")')


def shown(
    agent: str, environ: Mapping[bytes, bytes], home: bytes, project: bytes, cwd: bytes
) -> Iterator[bytes]:
    directory = paths.normal(directories.candidates(agent, environ, [home])[0])
    own = [*directories.LOGINS[agent], *_SETTINGS[agent].split()]
    own += [name for name in names(directory) if name.endswith(_SETTINGS_ENDINGS)]
    yield from (paths.join(directory, name) for name in own)
    yield from (paths.join(home, name) for name in _IN_HOME[agent].split())
    for above in paths.above([project]):
        yield from (paths.join(above, name) for name in _INSTRUCTIONS.get(agent, ()))
    for variable in _NAMED_BY.get(agent, ()):
        if (value := os.environb.get(variable, b"")).startswith(b"/") and os.path.isfile(value):
            yield paths.normal(value)
    if agent == "claude":
        console = paths.normal(directories.console_candidates(environ, [home])[0])
        yield from (console + name for name in (b"/active_config", b"/configs", b"/credentials"))
        yield from _claude_conversations(directory, {project, cwd})
    elif agent == "codex":
        yield from islice(_codex_conversations(directory, project, cwd), MAX_CONVERSATIONS)
    elif agent == "gemini":
        yield from _gemini_conversations(directory, {project, cwd})


def _claude_conversations(directory: bytes, starts: set[bytes]) -> Iterator[bytes]:
    """Its memory of the project lies among them."""
    top = directory + b"/projects"
    for start in starts:
        name = _claude_name(text.decode(start))
        yield (own := paths.join(top, name))
        transcripts = [paths.join(own, each) for each in names(own) if each.endswith(b".jsonl")]
        for transcript in sorted(transcripts, key=_mtime, reverse=True)[:MAX_CONVERSATIONS]:
            session = paths.split(transcript)[1].removesuffix(b".jsonl")
            if session.strip(b"."):
                extras = (directory + b"/file-history/" + session, directory + b"/tasks/" + session)
                yield from filter(os.path.isdir, extras)


def _claude_name(path: str) -> bytes:
    """As JavaScript makes it, from UTF-16 units. A long one is cut, and ends in a hash."""
    units = memoryview(path.encode("utf-16", "surrogatepass")[2:]).cast("H")
    name = re.sub("[^A-Za-z0-9]", "-", "".join(map(chr, units)))
    if len(name) <= _CLAUDE_NAME_LENGTH:
        return name.encode()
    number = 0
    for unit in units:
        number = (number * 31 + unit) % (1 << 32)
    number, digits = min(number, (1 << 32) - number), ""
    while number:
        number, digit = divmod(number, 36)
        digits = "0123456789abcdefghijklmnopqrstuvwxyz"[digit] + digits
    return f"{name[:_CLAUDE_NAME_LENGTH]}-{digits}".encode()


def _codex_conversations(directory: bytes, project: bytes, cwd: bytes) -> Iterator[bytes]:
    """They are filed by date, and only the first line of each says where it took place."""
    for path in islice(_latest_first(directory + b"/sessions", depth=4), _MAX_SEARCHED):
        if path.endswith(b".jsonl") and (found := _CWD.search(head(path))):
            with suppress(ValueError):
                start = text.encode(json.loads(found[1]))
                if start in (project, cwd):
                    yield path


def _gemini_conversations(directory: bytes, starts: set[bytes]) -> Iterator[bytes]:
    for top in (directory + b"/tmp", directory + b"/history"):
        for name in names(top)[:_MAX_SEARCHED]:
            if head(b"%s/%s/.project_root" % (top, name)).strip() in starts:
                yield paths.join(top, name)


def _latest_first(path: bytes, depth: int) -> Iterator[bytes]:
    if not depth:
        yield path
        return
    for name in sorted(names(path), reverse=True):
        yield from _latest_first(paths.join(path, name), depth - 1)


def names(directory: bytes) -> list[bytes]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _mtime(path: bytes) -> float:
    try:
        return os.lstat(path).st_mtime
    except OSError:
        return 0


def head(path: bytes, size: int = _HEAD_SIZE) -> bytes:
    with suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        return file.read(size) or b""
    return b""


def read_json(path: bytes) -> dict[str, Any]:
    return _read(path, json.loads)


def read_toml(path: bytes) -> dict[str, Any]:
    return _read(path, tomllib.loads)


def _read(path: bytes, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Empty if it cannot be read, which the agent will say in its own words."""
    try:
        found = parse(head(path, MAX_SETTINGS).decode("utf-8-sig"))
    except (ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def table(settings: Mapping[str, Any], name: object) -> dict[str, Any]:
    found = settings.get(name) if isinstance(name, str) else None
    return found if isinstance(found, dict) else {}
