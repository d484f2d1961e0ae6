"""Reads the registries of each ecosystem from the user's and the system's settings."""

import re
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from chimera.network.discovery import settings
from chimera.network.discovery.ecosystems import ECOSYSTEMS, Ecosystem
from chimera.network.discovery.files import HostFiles
from chimera.policy import hosts
from chimera.policy.hosts import Target

_PORTS = {"http": 80, "https": 443, "ssh": 22, "git": 9418}
_URL = re.compile(r"""(?i)\b(?:https?|ssh)://[^\s,|"']+""")


class PackageRegistry(NamedTuple):
    """The server and the path of a registry."""

    target: Target
    path: str
    """Of its URL, with a slash at the end."""


class FoundRegistries(NamedTuple):
    """The registries and the CA file of one ecosystem."""

    usual: list[PackageRegistry]
    named: list[PackageRegistry]
    is_replaced: bool
    """Whether the settings put another registry in the place of the usual one."""
    ca_file: str

    @property
    def in_use(self) -> list[PackageRegistry]:
        return self.named if self.is_replaced else [*self.named, *self.usual]


def target_of(url: str) -> Target | None:
    with suppress(ValueError, KeyError):
        parts = urlsplit(url)
        host = hosts.canonical((parts.hostname or "").encode("idna").decode())
        return Target(host, parts.port or _PORTS[parts.scheme])
    return None


def find(files: HostFiles) -> dict[str, FoundRegistries]:
    return {name: _find(each, files) for name, each in ECOSYSTEMS.items()}


def _find(ecosystem: Ecosystem, files: HostFiles) -> FoundRegistries:
    values = settings.values(
        ecosystem, files, ("main", "extra", "ca"), ("://", "cert", "cafile", "cainfo")
    )
    usual = [PackageRegistry(Target(host, 443), "/") for host in ecosystem.usual.split()]
    main = _registries(values["main"])
    return FoundRegistries(
        usual,
        [*main, *_registries(values["extra"])],
        bool(main) and not any(each.target.host in ecosystem.usual.split() for each in main),
        files.expand(values["ca"][-1]) if values["ca"] else "",
    )


def _registries(values: list[str]) -> list[PackageRegistry]:
    return [
        PackageRegistry(target, urlsplit(url).path.rstrip("/") + "/")
        for value in values
        for url in _URL.findall(value)
        if (target := target_of(url))
    ]
