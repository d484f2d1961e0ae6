"""Picks an agent's profile by the command's name, and says in one line what that does."""

from __future__ import annotations

import os
import socket
from typing import Any

from chimera import text
from chimera.cli import console
from chimera.policy import agents, keys, options
from chimera.policy.model import Policy
from chimera.policy.options import Settings
from chimera.workspace.store import Store


def settings_for(given: dict[str, Any], words: list[str], cwd: bytes, home: bytes) -> Settings:
    """For a command that bears an agent's name."""
    name, named = os.path.basename(words[0]), given.get("profile", [])
    settings = options.parse(given, cwd, home)
    if "none" in named and not settings.policy.agent:
        return settings
    stored, is_picked = Policy(), not settings.policy.agent
    if (source := settings.workspace or settings.from_) is not None:
        with Store().open(source) as workspace:
            stored, last = workspace.manifest.policy, workspace.manifest.command
        # Its policy is what the user made of the profile then, and must not be widened now.
        if is_picked and name in stored.agent:
            more = keys.needed(stored.plus(settings.policy), home)
            return settings._replace(policy=settings.policy.plus(more))
        if is_picked and any(os.path.basename(word) == name.encode() for word in last[:1]):
            return settings
    if is_picked:
        stays_shut = stored.net == "none" and settings.policy.net is None
        given = given | {"profile": [name, *named]} | ({"net": "none"} if stays_shut else {})
        settings = options.parse(given, cwd, home)
    if name in settings.policy.agent:
        agents.command(settings.policy, tuple(map(os.fsencode, words)))  # It may refuse.
        if source is None:
            settings = settings._replace(policy=_with_callback(settings.policy, name, words, home))
    if is_picked or name in settings.policy.agent:
        line = _summary(name, stored.plus(settings.policy))
        console.say(line + "; `--profile none` goes without" * is_picked)
    return settings


def _with_callback(policy: Policy, name: str, words: list[str], home: bytes) -> Policy:
    """A browser that signs in is sent to a port of the host's, and the agent waits inside."""
    agent = agents.KNOWN[name]
    if agent.callback is None or not policy.is_relayed or policy.net == "none":
        return policy
    known = {key for api in agent.apis for key in api.keys}
    has_login = os.path.lexists(agents.login_files(policy._replace(agent=(name,)), home)[0].path)
    if (has_login or policy.secret or known & os.environ.keys()) and words[1:2] != ["login"]:
        return policy
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", agent.callback))
        except OSError:
            console.say(f"port {agent.callback} is taken, so no browser can sign {name} in")
            return policy
    return Policy(publish=(f"{agent.callback}:{agent.callback}",)).plus(policy)


def _summary(name: str, policy: Policy) -> str:
    parts = []
    if policy.allow_host and policy.net != "nat":
        parts.append(f"reaches only {text.some(list(policy.allow_host), 2)}")
    if hidden := list(dict.fromkeys(each.partition("@")[0] for each in policy.secret)):
        parts.append(f"gets a placeholder for {text.some(hidden, 2)}")
    if name in policy.agent:
        agent = agents.KNOWN[name]
        parts.append("saves its login to the host")
        parts += ["has its own sandbox off"] * bool(agent.unsandboxed)
        if f"{agent.callback}:{agent.callback}" in policy.publish:
            parts.append(f"signs in on port {agent.callback}")
    return f"profile {name}: " + (", ".join(parts) or "your own options")
