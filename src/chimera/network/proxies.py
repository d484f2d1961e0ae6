"""The host's proxy settings, as curl reads them."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import unquote_to_bytes, urlsplit

from chimera.errors import SetupError, UsageError
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, HostRule, Target

VARIABLES = frozenset(
    spell(prefix + kind)
    for kind in (b"http_proxy", b"https_proxy", b"all_proxy", b"no_proxy", b"ftp_proxy")
    for prefix in (b"", b"npm_config_")
    for spell in (bytes.lower, bytes.upper)
) | {b"npm_config_proxy", b"NPM_CONFIG_PROXY", b"PIP_PROXY", b"CARGO_HTTP_PROXY"}
"""Guests get none of these, since they would try to reach the proxy by themselves."""


@dataclass(frozen=True, slots=True)
class Proxy:
    host: str
    port: int
    headers: Mapping[bytes, bytes]


class Proxies:
    def __init__(self, environ: Mapping[bytes, bytes]) -> None:
        self._plain = _proxy(*_setting(environ, b"http_proxy", b"all_proxy"))
        self._other = _proxy(*_setting(environ, b"https_proxy", b"all_proxy"))
        spared = _setting(environ, b"no_proxy")[1].replace(",", " ").split()
        self._spared = [rule for entry in spared for rule in _spared(entry)]

    @property
    def are_set(self) -> bool:
        return bool(self._plain or self._other)

    def spares(self, host: str) -> bool:
        return any(rule.ports is None and rule.names(host) for rule in self._spared)

    def leading_to(self, target: Target, *, plain_http: bool) -> Proxy | None:
        address = hosts.address_of(target.host)
        if target.host == LOCALHOST or (address and address.is_loopback):
            return None
        if any(rule.covers(target) for rule in self._spared):
            return None
        return self._plain if plain_http else self._other


def _setting(environ: Mapping[bytes, bytes], *names: bytes) -> tuple[str, str]:
    for name in (spelled for each in names for spelled in (each, each.upper())):
        if value := environ.get(name, b"").strip():
            return name.decode(), os.fsdecode(value)
    return "", ""


def _proxy(name: str, url: str) -> Proxy | None:
    """The error leaves the URL out, since that may hold a password."""
    if not url:
        return None
    with suppress(ValueError):
        parts = urlsplit(url if "://" in url else "http://" + url)
        if parts.scheme == "http" and parts.hostname:
            headers = {}
            if parts.username is not None:
                login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
                headers[b"proxy-authorization"] = b"Basic " + base64.b64encode(login)
            return Proxy(parts.hostname, parts.port or 80, headers)
    raise SetupError(
        f"network rules work through a proxy of the form http://HOST:PORT, and {name} names "
        "another kind; change or unset it"
    )


def _spared(entry: str) -> list[HostRule]:
    """A name stands for its subdomains too. What is no host is passed over, as clients do."""
    bare = entry if entry == "*" else entry.lstrip("*").lstrip(".")
    found = []
    for spelled in (bare, "*." + bare):
        with suppress(UsageError):
            found.append(hosts.rule("no_proxy", spelled))
    return found
