"""Reads the registries and proxies of each ecosystem from the user's and the system's settings."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from chimera.network import proxies
from chimera.network.discovery import formats
from chimera.network.discovery.ecosystems import ECOSYSTEMS, JAVA_OPTIONS, Ecosystem, Keys
from chimera.network.discovery.files import HostFiles
from chimera.network.proxies import Proxy
from chimera.policy import hosts
from chimera.policy.hosts import Target

_PORTS = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_URL = re.compile(r"""(?i)\b(?:https?|ssh)://[^\s,|"']+""")
_VARIABLE = re.compile(r"\$\{(?:env\.)?(\w+)(?::?-([^}]*))?\??\}")
_NO_PROXY = ("", "false", "null", "none", "direct", "_none_")


class Registry(NamedTuple):
    target: Target
    path: str
    """Of its URL, with a slash at the end."""


class Found(NamedTuple):
    """What there is for one ecosystem."""

    usual: list[Registry]
    named: list[Registry]
    is_replaced: bool
    """Whether the settings put another registry in the place of the usual one."""
    proxies: list[Proxy]
    ca_file: str

    @property
    def in_use(self) -> list[Registry]:
        return self.named if self.is_replaced else [*self.named, *self.usual]


def target_of(url: str) -> Target | None:
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        host = hosts.canonical((parts.hostname or "").encode("idna").decode())
        return Target(host, parts.port or _PORTS[parts.scheme])
    return None


def find(files: HostFiles) -> dict[str, Found]:
    variables = [
        (name, value) for name, value in files.variables.items() if _may_matter(name, value)
    ]
    return {name: _find(each, files, variables) for name, each in ECOSYSTEMS.items()}


def java_proxies(files: HostFiles) -> list[Proxy]:
    options = (files.variables.get(name, "") for name in JAVA_OPTIONS)
    return parse_proxies([url for each in options if each for _, url in formats.java(each)])


def parse_proxies(urls: list[str]) -> list[Proxy]:
    found = []
    for url in urls:
        if url.strip().lower() not in _NO_PROXY:
            with suppress(ValueError):
                found.append(proxies.parse(url))
    return found


def _may_matter(name: str, value: str) -> bool:
    return "://" in value or name.lower().endswith("proxy")


def _find(ecosystem: Ecosystem, files: HostFiles, variables: list[tuple[str, str]]) -> Found:
    values: dict[str, list[str]] = {role: [] for role in Keys._fields}
    for keys, key, value in _settings(ecosystem, files, variables):
        for role, pattern in keys._asdict().items():
            if pattern and re.fullmatch(pattern, key.replace("_", "-"), re.IGNORECASE):
                values[role].append(_expanded(value, files))
                break
    usual = [Registry(Target(host, 443), "/") for host in ecosystem.usual.split()]
    main = _registries(values["main"])
    return Found(
        usual,
        [*main, *_registries(values["extra"])],
        bool(main) and not any(each.target.host in ecosystem.usual.split() for each in main),
        parse_proxies(values["proxy"]),
        files.expand(values["ca"][-1]) if values["ca"] else "",
    )


def _settings(
    ecosystem: Ecosystem, files: HostFiles, variables: list[tuple[str, str]]
) -> Iterator[tuple[Keys, str, str]]:
    for name, value in variables:
        yield ecosystem.variables, name, value
    for source in ecosystem.sources:
        for pattern in filter(None, map(files.expand, source.paths.split())):
            for content in map(files.settings, files.matching(pattern)):
                # Most files name no host, and so cost no parser's import.
                if "://" in content or re.search("(?i)proxy|cert|cafile|cainfo", content):
                    with suppress(ValueError, RecursionError):
                        yield from ((source.keys, *pair) for pair in source.parse(content))


def _expanded(value: str, files: HostFiles) -> str:
    if "${" not in value:
        return value
    return _VARIABLE.sub(lambda found: files.variables.get(found[1]) or found[2] or "", value)


def _registries(values: list[str]) -> list[Registry]:
    return [
        Registry(target, urlsplit(url).path.rstrip("/") + "/")
        for value in values
        for url in _URL.findall(value)
        if (target := target_of(url))
    ]
