"""Makes a --secret of each API key that an agent would use, for the host that it would go to."""

from __future__ import annotations

import json
import os
import tomllib
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from urllib.parse import urlsplit

from chimera import text
from chimera.errors import UsageError
from chimera.policy import agentfolders, agents, hosts, network, secrets
from chimera.policy.agents import Api
from chimera.policy.model import Policy

_LARGEST_SETTINGS = 1 << 20
_SHORTEST_SECRET = 4


def needed(policy: Policy, home: bytes) -> Policy:
    """The options that the policy's agents need on top of it, with today's variables."""
    environ = agents.variables(policy)
    settled = {text.decode(entry.partition(b"=")[0]) for entry in policy.env}
    settled |= {each.partition("@")[0] for each in policy.secret}
    secret, passed, moved = [], [], []
    for api, source, url in _apis(policy, environ, home):
        keys = [key for key in api.keys if key not in settled and os.environ.get(key, "").strip()]
        stand_ins = [key for key in keys if len(os.environ[key].strip()) < _SHORTEST_SECRET]
        passed += stand_ins  # such as a local server wants
        keys = [key for key in keys if key not in stand_ins]
        place = api.host
        if url:
            if source not in settled and _is_withheld(source):
                raise UsageError(
                    f"{source} holds a login, so it is withheld; pass it with --env {source}"
                )
            rule = _host_of(source, url, keys)
            moved += [rule] * _must_be_listed(rule, policy)
            place = str(rule)
        secret += [f"{key}@{place}" for key in keys if place]
    return Policy(
        secret=network.rules("secret", secret),
        allow_host=tuple(dict.fromkeys(map(str, moved))),
        env=(*map(text.encode, passed), *_moved_folders(policy)),
    )


def _moved_folders(policy: Policy) -> Iterator[bytes]:
    """Stored with the workspace, since it may be reviewed in a shell that lacks these."""
    assigned = {entry.partition(b"=")[0] for entry in policy.env if b"=" in entry}
    for agent, (variable, _) in agentfolders.MOVED_BY.items():
        value = os.environb.get(variable, b"")
        if agent in policy.agent and variable not in assigned and value.startswith(b"/"):
            yield variable + b"=" + value


def _is_withheld(name: str) -> bool:
    value = os.environb.get(text.encode(name))
    return value is not None and secrets.looks_secret(text.encode(name), value)


def _must_be_listed(rule: hosts.HostRule, policy: Policy) -> bool:
    """Listing it must neither open a network that is shut, nor close one that is open."""
    if policy.net == "nat" and rule.is_local:
        return True
    others = [each for each in policy.allow_host if not hosts.rule("allow_host", each).is_local]
    return policy.net != "none" and bool(others if policy.net else policy.allow_host)


def _host_of(source: str, url: str, keys: list[str]) -> hosts.HostRule:
    """Its errors do not quote the URL, which may hold a password."""
    try:
        parts = urlsplit(url.strip())
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
        name = hosts.canonical(parts.hostname or "")
    except (ValueError, KeyError):
        raise UsageError(
            f"{source} is not a URL such as https://example.com/v1; mend it, or use --profile none"
        ) from None
    if name in ("0.0.0.0", "::"):
        raise UsageError(f"{source} has the address {name}, which is no host's; write localhost")
    rule = hosts.rule("allow_host", str(hosts.Target(name, port)))
    if keys and parts.scheme != "https" and not rule.is_local:
        raise UsageError(
            f"{source} is plain HTTP, over which no --secret is sent; use https, or let the agent "
            f"have the key itself with --env {text.quote(keys[0])}"
        )
    return rule


def _apis(
    policy: Policy, environ: Mapping[bytes, bytes], home: bytes
) -> Iterator[tuple[Api, str, str]]:
    """Each with the name of what gives it another URL, and that URL; or with nothing twice."""
    for name in policy.agent:
        values: dict[str, Any] = {text.decode(k): text.decode(v) for k, v in environ.items()}
        apis, folder = agents.KNOWN[name].apis, agents.folder(name, environ, home)
        if name == "claude":
            values |= _table(_read(folder + b"/settings.json", json.loads), "env")
        elif name == "codex":
            settings = _read(folder + b"/config.toml", tomllib.loads)
            values["openai_base_url"] = settings.get("openai_base_url")
            chosen = _table(_table(settings, "model_providers"), settings.get("model_provider"))
            if url := chosen.get("base_url"):
                values["base_url"], key = url, chosen.get("env_key")
                keys = [key] if isinstance(key, str) and key.isidentifier() else []
                keys += ["CODEX_API_KEY"] * (chosen.get("requires_openai_auth") is True)
                apis = (Api(tuple(keys), None, ("base_url",)),)
        for api in apis:
            source = next((each for each in api.moved_by if values.get(each)), "")
            yield api, source, str(values[source]) if source else ""


def _read(path: bytes, parse: Callable[[str], Any]) -> dict[str, Any]:
    """Empty if it cannot be read, which the agent will say in its own words."""
    try:
        if os.path.isfile(path):
            with open(path, "rb") as file:
                found = parse(file.read(_LARGEST_SETTINGS).decode("utf-8-sig"))
            return found if isinstance(found, dict) else {}
    except (OSError, ValueError, RecursionError):
        pass
    return {}


def _table(settings: dict[str, Any], name: object) -> dict[str, Any]:
    found = settings.get(name) if isinstance(name, str) else None
    return found if isinstance(found, dict) else {}
