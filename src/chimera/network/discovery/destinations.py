"""The destinations that need no flag, because the host's settings name them.

Nothing is read, and no parser is imported, before a rule asks.
"""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING

from chimera.network.discovery.own_addresses import OwnAddresses
from chimera.network.proxies import Proxy
from chimera.policy.hosts import LOCALHOST, Address, Target
from chimera.policy.options import Policy

if TYPE_CHECKING:
    from chimera.network.discovery.files import HostFiles
    from chimera.network.discovery.registries import FoundRegistries, PackageRegistry


class Destinations:
    """Implements `rules.HostFacts` from the host's settings and routing table."""

    def __init__(self, policy: Policy, environ: Mapping[bytes, bytes], project: bytes) -> None:
        self._policy, self._environ, self._project = policy, environ, project
        self._own = OwnAddresses()

    def is_own(self, address: Address) -> bool:
        return address in self._own

    @cached_property
    def _files(self) -> HostFiles:
        from chimera.network.discovery.files import HostFiles

        return HostFiles(self._environ, self._project, self._policy.sources("rw"))

    @cached_property
    def _ecosystems(self) -> dict[str, FoundRegistries]:
        from chimera.network.discovery import registries

        return registries.find(self._files)

    @cached_property
    def registries(self) -> Collection[Target]:
        """The usual ones, and those that settings name."""
        return _targets(each for e in self._ecosystems.values() for each in (*e.usual, *e.named))

    def registries_of(self, ecosystem: str) -> Collection[Target]:
        found = self._ecosystems[ecosystem]
        return _targets((*found.usual, *found.named))

    @cached_property
    def downloads(self) -> Mapping[Target, list[str]]:
        """The registries that tools will use, each with the paths at which they ask by POST."""
        from chimera.network.discovery.ecosystems import ECOSYSTEMS

        found: dict[Target, list[str]] = {}
        for name, ecosystem in self._ecosystems.items():
            for target, path in ecosystem.in_use:
                queries = found.setdefault(_as_seen(target), [])
                queries += [path + each for each in ECOSYSTEMS[name].queries]
        return found

    @cached_property
    def remotes(self) -> Collection[Target]:
        from chimera.network.discovery.git import GitSettings

        return set(map(_as_seen, GitSettings(self._files).remotes()))

    @cached_property
    def proxies(self) -> Mapping[Target, Proxy]:
        """Those that Chimera can answer for, which it cannot if the guest expects TLS."""
        from chimera.network.discovery import proxies

        found = proxies.find(self._files)
        found.sort(key=lambda proxy: proxy.login is not None)  # The last for an address counts.
        return {_as_seen(p.target): p for p in found if p.scheme != "https"}

    def ca_variables(self) -> dict[bytes, bytes]:
        """The files of certificates that settings name, as the variables that would name them."""
        from chimera.network.discovery.ecosystems import ECOSYSTEMS

        return {
            ECOSYSTEMS[name].ca_variable.encode(): os.fsencode(found.ca_file)
            for name, found in self._ecosystems.items()
            if self._files.settings(found.ca_file)
        }

    def close(self) -> None:
        self._own.close()


def _targets(registries: Iterable[PackageRegistry]) -> set[Target]:
    return {_as_seen(each.target) for each in registries}


def _as_seen(target: Target) -> Target:
    """As a guest's connection to it is named: clients take these hosts for loopback unasked."""
    is_local = target.host.endswith("." + LOCALHOST) or target.host in ("0.0.0.0", "::")
    return Target(LOCALHOST, target.port) if is_local else target
