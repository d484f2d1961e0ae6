"""Picks an agent's profile by the command's name, and says in one line what that does."""

import os
import socket
from collections.abc import Callable, Iterator
from typing import Any

from chimera import paths, text
from chimera.policy import layers, parsing
from chimera.policy.agents import api_keys, api_settings, catalog, own_files
from chimera.policy.options import Policy, Settings
from chimera.workspace.store import Store


def settings_for(
    given: dict[str, Any], words: list[str], cwd: bytes, home: bytes, warn: Callable[[str], None]
) -> Settings:
    """For a command that bears an agent's name."""
    name, named = os.path.basename(words[0]), given.get("profile", [])
    argv, settings = tuple(map(os.fsencode, words)), parsing.parse(given, cwd, home)
    if "none" in named and not settings.policy.agent:
        return settings
    stored, is_picked = Policy(), not settings.policy.agent
    if (source := settings.workspace or settings.from_) is not None:
        with Store().open(source) as workspace:
            stored, last = workspace.manifest.policy, workspace.manifest.command
        # Its policy is what the user made of the profile then, and must not be widened now.
        if is_picked and name in stored.agent:
            more = api_keys.needed(stored.plus(settings.policy), home, argv)
            return settings._replace(policy=settings.policy.plus(more))
        if is_picked and any(os.path.basename(word) == name.encode() for word in last[:1]):
            return settings
    if is_picked:
        stays_offline = stored.net == "none" and settings.policy.net is None
        given = given | {"profile": [name, *named]} | ({"net": "none"} if stays_offline else {})
        settings = parsing.parse(given, cwd, home)
    if name in settings.policy.agent:
        catalog.command(settings.policy, argv)  # It may refuse.
        if name == "codex":  # Its arguments can choose another provider.
            typed = layers.parse({"secret": given.get("secret", [])}, cwd, home).policy
            more = api_keys.needed(settings.policy._replace(secret=typed.secret), home, argv)
            settings = settings._replace(policy=settings.policy.plus(more))
        if source is None:
            policy = _with_callback(settings.policy, name, words, home, warn)
            settings = settings._replace(policy=policy)
    if is_picked or name in settings.policy.agent:
        line = _summary(name, stored.plus(settings.policy))
        warn(f"{line}; `--profile none` goes without" if is_picked else line)
    if name in settings.policy.agent:
        for warning in _warnings(name, settings.policy, cwd, home):
            warn(warning)
    return settings


def _warnings(name: str, policy: Policy, cwd: bytes, home: bytes) -> Iterator[str]:
    environ = catalog.variables(policy)
    setup = api_settings.read(name, environ, home)
    if name == "claude":
        variable = "ANTHROPIC_BASE_URL"
        for file in (b".claude/settings.local.json", b".claude/settings.json"):
            url = own_files.table(own_files.read_json(paths.join(cwd, file)), "env").get(variable)
            agreed = (setup.values.get(variable), text.decode(environ.get(variable.encode(), b"")))
            if isinstance(url, str) and url:
                if url not in agreed:
                    yield (
                        f"the project's {file.decode()} moves the API, and no key follows it; if "
                        f"you trust that server, add --env {text.quote(f'{variable}={url[:300]}')}"
                    )
                break
    names = {key for api in setup.apis for key in api.keys}
    has_key = any(map(setup.values.get, names))
    if not has_key and (hint := _keyring_hint(name, environ, home)):
        yield f"{name} keeps its login in the keyring, which no sandbox can reach; {hint}"


def _keyring_hint(name: str, environ: dict[bytes, bytes], home: bytes) -> str | None:
    """None unless the agent's only login can be there."""
    directory = catalog.directory(name, environ, home)
    if name == "codex" and not os.path.exists(directory + b"/auth.json"):
        uses_keyring = catalog.codex_store(environ, home) in ("keyring", "auto")
        return "sign in once with `chimera run codex login`" if uses_keyring else None
    if name == "gemini" and not os.path.exists(directory + b"/gemini-credentials.json"):
        if environ.get(b"GEMINI_FORCE_ENCRYPTED_FILE_STORAGE") == b"true":
            return "unset GEMINI_FORCE_ENCRYPTED_FILE_STORAGE, and sign in again"
        if b'"gemini-api-key"' in own_files.head(directory + b"/settings.json"):
            return "set GEMINI_API_KEY"
    return None


def _with_callback(
    policy: Policy, name: str, words: list[str], home: bytes, warn: Callable[[str], None]
) -> Policy:
    """A browser that signs in is sent to a port of the host's, and the agent waits inside."""
    agent = catalog.KNOWN[name]
    if agent.callback is None or not policy.is_relayed or policy.net == "none":
        return policy
    known = {key for api in agent.apis for key in api.keys}
    has_login = os.path.lexists(catalog.login_files(policy._replace(agent=(name,)), home)[0].path)
    has_key = policy.secret or known & os.environ.keys() or api_keys.stored(policy, home)
    if (has_login or has_key) and words[1:2] != ["login"]:
        return policy
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", agent.callback))
        except OSError:
            warn(f"port {agent.callback} is taken, so no browser can sign {name} in")
            return policy
    return Policy(publish=(f"{agent.callback}:{agent.callback}",)).plus(policy)


def _summary(name: str, policy: Policy) -> str:
    parts = []
    if policy.allow_host and policy.net != "nat":
        parts.append(f"reaches only {text.some(list(policy.allow_host), 2)}")
    if hidden := list(dict.fromkeys(each.partition("@")[0] for each in policy.secret)):
        parts.append(f"gets a placeholder for {text.some(hidden, 2)}")
    if name in policy.agent:
        agent = catalog.KNOWN[name]
        parts.append("has its login renewed on the host")
        if name in ("claude", "codex"):
            parts.append("has its own sandbox off")
        if f"{agent.callback}:{agent.callback}" in policy.publish:
            parts.append(f"signs in on port {agent.callback}")
    return f"profile {name}: " + (", ".join(parts) or "your own options")
