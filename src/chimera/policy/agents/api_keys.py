"""Keeps from an agent each API key that it would use, and finds the host that the key is for.

A key in a variable becomes a --secret. One in the agent's own files is read again at each start.
"""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from chimera import text
from chimera.errors import UsageError
from chimera.policy import hosts, network, secrets
from chimera.policy.agents import api_settings, catalog, directories
from chimera.policy.agents.catalog import Api
from chimera.policy.options import Policy

_SHORTEST_SECRET = 4
_STORED = re.compile(r"[!#-&(-\[\]-~]{8,8192}")
"""A value that every syntax writes as it is, and that is not found in a file by chance."""
# Codex tells a personal token by this start. Any other holds a private key, which it signs with.
_CODEX_TOKEN, _PERSONAL = "CODEX_ACCESS_TOKEN", "at-"


@dataclass(frozen=True, slots=True, repr=False)
class StoredKey:
    """An API key in an agent's own files, and one host that it may be sent to."""

    name: str
    value: bytes
    source: bytes
    """A file's path, or the name of a variable that holds more than this."""
    host: str

    @property
    def placeholder(self) -> bytes:
        """The same in every run. Of the key it has eight bits, to tell it from its neighbours."""
        own = hashlib.sha256(self.value).hexdigest()[:2]
        place = hashlib.sha256(self.source + b"\0" + self.name.encode()).hexdigest()[:38]
        return kept_start(self.name, self.value) + f"chimera-{place}{own}".encode()


def kept_start(name: str, value: bytes) -> bytes:
    """What a placeholder must share with its key."""
    start = _PERSONAL.encode()
    return start if name == _CODEX_TOKEN and value.startswith(start) else b""


def needed(policy: Policy, home: bytes, argv: tuple[bytes, ...] = ()) -> Policy:
    """The options that the policy's agents need on top of it, with today's variables."""
    settled = {text.decode(entry.partition(b"=")[0]) for entry in policy.env}
    settled |= {each.partition("@")[0] for each in policy.secret}
    secret, passed, listed = [], [], []
    for api, source, url, found in _apis(policy, home, argv):
        if not api.is_in_use:
            continue
        keys = [key for key in api.keys if key not in settled and os.environ.get(key, "").strip()]
        passed += [key for key in keys if _is_needed_itself(key, os.environ[key].strip())]
        keys = [key for key in keys if key not in passed]
        place = api.host
        if url:
            if source not in settled and _is_withheld(source):
                raise UsageError(
                    f"{source} holds a login, so it is withheld; pass it with --env {source}"
                )
            place = str(_host_of(source, url, keys))
        if place and (url or found or api.is_needed) and place not in policy.allow_host:
            if _must_be_listed(hosts.rule("allow_host", place), policy):
                listed.append(place)
        secret += [f"{key}@{place}" for key in keys if place]
    return Policy(
        secret=network.rules("secret", secret),
        allow_host=tuple(dict.fromkeys(listed)),
        allow_http=tuple(_downloads(policy)),
        env=(*map(text.encode, dict.fromkeys(passed)), *_moved_directories(policy)),
    )


def stored(policy: Policy, home: bytes) -> list[StoredKey]:
    """A key is here once for each host. None is where Chimera does not see the requests."""
    found = []
    for api, source, url, values in _apis(policy, home) if catalog.masks_logins(policy) else ():
        with suppress(UsageError):  # No key is sent there, so the agent keeps its own.
            place = str(_host_of(source, url, [source])) if url else api.host
            found += [
                StoredKey(each.name, each.value.encode(), each.source, place)
                for each in values
                if place and _STORED.fullmatch(each.value)
                if not _is_needed_itself(each.name, each.value)
            ]
    return list(dict.fromkeys(found))


def concealed(content: bytes, keys: list[StoredKey]) -> bytes:
    for key in sorted(keys, key=lambda each: -len(each.value)):
        content = re.sub(rb"(?<![\w-])%s(?![\w-])" % re.escape(key.value), key.placeholder, content)
    return content


def has_other_secret(name: bytes, value: bytes) -> bool:
    """Whether a variable that holds several keys has one that is not concealed."""
    items = re.split(rb"[,\n]", value.strip(b"[] "))
    pairs = (re.split(rb"[:=]", item, maxsplit=1) for item in items if b"chimera-" not in item)
    return any(
        name == b"AIDER_API_KEY" or secrets.looks_secret(pair[0].strip(), pair[-1].strip())
        for pair in pairs
        if pair[0].strip()
    )


def _is_needed_itself(name: str, value: str) -> bool:
    """A very short one is no secret, but such as a local server wants."""
    return len(value) < _SHORTEST_SECRET or (name == _CODEX_TOKEN and value[:3] != _PERSONAL)


def _downloads(policy: Policy) -> Iterator[str]:
    """A rule would narrow a host that is open already."""
    for download in (rule for name in policy.agent for rule in catalog.KNOWN[name].downloads):
        name = download.split()[1].partition("/")[0]
        rules = (hosts.rule("allow_host", each) for each in policy.allow_host)
        is_open = any(rule.covers(hosts.Target(name, 443)) for rule in rules)
        if not is_open and _must_be_listed(hosts.rule("allow_host", name), policy):
            yield download


def _moved_directories(policy: Policy) -> Iterator[bytes]:
    """Stored with the workspace, since it may be reviewed in a shell that lacks these."""
    assigned = {entry.partition(b"=")[0] for entry in policy.env if b"=" in entry}
    moving = [(agent, variable) for agent, (variable, _) in directories.MOVED_BY.items()]
    for agent, variable in (*moving, ("claude", b"ANTHROPIC_CONFIG_DIR")):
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
    listed = [hosts.rule("allow_host", each) for each in policy.allow_host]
    # Under nat, a rule for this machine or the local network only adds to the internet.
    names = [each for each in listed if isinstance(each.hosts, str) and not each.is_local]
    return policy.net != "none" and bool(names if policy.net else listed)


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
    policy: Policy, home: bytes, argv: tuple[bytes, ...] = ()
) -> Iterator[tuple[Api, str, str, list[api_settings.AgentSetting]]]:
    """Each with what gives it another URL and that URL, if anything does, and its stored keys."""
    environ = catalog.variables(policy)
    assigned = dict(text.decode(entry).split("=", 1) for entry in policy.env if b"=" in entry)
    for name in policy.agent:
        setup = api_settings.read(name, environ, home, argv)
        for api in setup.apis:
            found = [each for each in setup.stored if each.name in api.keys]
            source = next((each for each in api.moved_by if setup.values.get(each)), "")
            yield api, source, setup.values.get(source, ""), found
            # A project's settings win over the user's, and --env is how the user agrees to them.
            if assigned.get(source) not in (None, "", setup.values.get(source)):
                yield api, source, assigned[source], found
