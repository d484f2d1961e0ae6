"""Proxies' URLs, and the host's variables that name them, as curl reads them."""

import binascii
import os
from collections.abc import Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import NamedTuple

from chimera.errors import UsageError
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, HostRule, Target

_PORTS = {
    "http": 80,
    "https": 443,
    **dict.fromkeys(("socks4", "socks4a", "socks5", "socks5h"), 1080),
}


class Proxy(NamedTuple):
    """An HTTP or SOCKS proxy, as a URL names it."""

    scheme: str
    host: str
    """As the URL has it, which is what its certificate has to bear."""
    target: Target
    login: tuple[bytes, bytes] | None = None
    is_optional: bool = False
    """Whether some clients ignore the setting, so that they work while the proxy is down."""

    @property
    def is_socks(self) -> bool:
        return self.scheme.startswith("socks")

    @property
    def headers(self) -> dict[bytes, bytes]:
        if self.login is None:
            return {}
        login = binascii.b2a_base64(b":".join(self.login), newline=False)
        return {b"proxy-authorization": b"Basic " + login}

    def __repr__(self) -> str:
        return f"<proxy {self.scheme}://{self.target}>"  # without the password


class MalformedProxy(NamedTuple):
    """A variable that names no proxy. As natively, only what would go through it fails."""

    variable: str


ADDRESSED_PROXY: ContextVar[Proxy | None] = ContextVar("proxy", default=None)
"""The proxy that the guest itself has addressed, for the tasks that serve that connection."""


def parse(url: str) -> Proxy:
    """Raises ValueError, which may quote a password."""
    from urllib.parse import unquote_to_bytes, urlsplit

    url = url.strip().strip("\"'")
    parts = urlsplit(url if "://" in url else "http://" + url)
    scheme = "socks5h" if parts.scheme == "socks" else parts.scheme
    if scheme not in _PORTS or not parts.hostname:
        raise ValueError("no proxy's URL")
    login = None
    if parts.username is not None:
        user, password = os.fsencode(parts.username), os.fsencode(parts.password or "")
        login = unquote_to_bytes(user), unquote_to_bytes(password)
    target = Target(hosts.canonical(parts.hostname), parts.port or _PORTS[scheme])
    return Proxy(scheme, parts.hostname, target, login)


class ProxyVariables:
    """The proxies that the host's variables name, and the hosts that `no_proxy` exempts."""

    def __init__(self, environ: Mapping[bytes, bytes]) -> None:
        self.environ = environ
        self._plain = _proxy(*_setting(environ, b"http_proxy", b"all_proxy"))
        self._other = _proxy(*_setting(environ, b"https_proxy", b"all_proxy"))
        no_proxy = _setting(environ, b"no_proxy")[1].replace(",", " ").split()
        self._no_proxy = [rule for entry in no_proxy for rule in _no_proxy(entry)]

    @property
    def are_set(self) -> bool:
        return bool(self._plain or self._other)

    def bypasses(self, host: str) -> bool:
        return any(rule.ports is None and rule.names(host) for rule in self._no_proxy)

    def for_target(self, target: Target, *, plain_http: bool) -> Proxy | MalformedProxy | None:
        address = hosts.address_of(target.host)
        if target.host == LOCALHOST or (address and address.is_loopback):
            return None
        if addressed := ADDRESSED_PROXY.get():
            return addressed
        if any(rule.covers(target) for rule in self._no_proxy):
            return None
        return self._plain if plain_http else self._other


def _setting(environ: Mapping[bytes, bytes], *names: bytes) -> tuple[str, str]:
    for name in (written for each in names for written in (each, each.upper())):
        if value := environ.get(name, b"").strip():
            return name.decode(), os.fsdecode(value)
    return "", ""


def _proxy(name: str, url: str) -> Proxy | MalformedProxy | None:
    """curl and wget ignore HTTP_PROXY in upper case, while Python, Go and npm use it."""
    is_optional = name == "HTTP_PROXY"
    try:
        return parse(url)._replace(is_optional=is_optional) if url else None
    except ValueError:
        return None if is_optional else MalformedProxy(name)


def _no_proxy(entry: str) -> list[HostRule]:
    """A name stands for its subdomains too. What is no host is passed over, as clients do."""
    bare = entry if entry == "*" else entry.lstrip("*").lstrip(".")
    found = []
    for written in (bare, "*." + bare):
        with suppress(UsageError):
            found.append(hosts.rule("no_proxy", written))
    return found
