"""Where a guest may connect. Nothing here does any I/O.

A deny wins over every allow. Loopback and link-local addresses are the host's *inner* ones: they
are open only to a rule that names no other addresses. Under an allowlist, private addresses are
open only to a rule that names addresses, so neither `*` nor a name's own records can open them.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from chimera import text
from chimera.errors import UsageError
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, WEB_PORTS, Address, HostRule, Target
from chimera.policy.model import Policy

MOST_LIVE = 1024
PUBLIC, PRIVATE, LOOPBACK, LINK_LOCAL = "public", "private", "loopback", "link-local"

_INNER = {
    ipaddress.ip_network(spelled): kind
    for kind, ranges in {
        LOOPBACK: ("127.0.0.0/8", "0.0.0.0/8", "::1/128", "::/128"),
        # The last three are clouds' metadata services.
        LINK_LOCAL: (
            *("169.254.0.0/16", "fe80::/10"),
            *("100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32"),
        ),
    }.items()
    for spelled in ranges
}
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


@dataclass(frozen=True, slots=True)
class Denied:
    rule: str
    allow: str | None = None
    """The options that would allow it."""


def carried(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, or the address itself."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if address in _NAT64:
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


@lru_cache(maxsize=1024)
def kind_of(address: Address) -> str:
    address = carried(address)
    for inner, kind in _INNER.items():
        if address in inner:
            return kind
    is_site_local = getattr(address, "is_site_local", False)
    return PUBLIC if address.is_global and not (address.is_multicast or is_site_local) else PRIVATE


def _is_inner(rule: HostRule) -> bool:
    named = rule.hosts
    if isinstance(named, str):
        return named == LOCALHOST
    return any(named[0] in inner and named[-1] in inner for inner in _INNER)


def _names_addresses(rule: HostRule) -> bool:
    return rule.hosts == LOCALHOST or not isinstance(rule.hosts, str)


@lru_cache(maxsize=1024)
def host_of(address: Address) -> str:
    return hosts.canonical(str(address))


@dataclass(frozen=True, slots=True)
class Rules:
    allow: tuple[HostRule, ...] = ()
    deny: tuple[HostRule, ...] = ()
    is_closed: bool = False
    """Whether only what `allow` has is open."""
    is_nat: bool = False
    """Whether --net nat was given."""
    live: tuple[tuple[bool, HostRule], ...] = ()
    """Those of `chimera policy`, each after whether it allows. The latest comes first, and wins."""

    @staticmethod
    def of(policy: Policy, by_http: Iterable[HostRule], by_secret: Iterable[HostRule]) -> Rules:
        """The last two are the hosts that --allow-http and --secret name."""
        listed = [hosts.rule("allow_host", each) for each in policy.allow_host]
        by_http = list(by_http)
        if policy.net == "nat":
            is_closed = not all(map(_is_inner, listed))
        else:
            is_narrowed = bool(by_http) or policy.on_deny == "ask"
            is_closed = policy.net == "none" or bool(listed) or (is_narrowed and not policy.judge)
        return Rules(
            (*listed, *by_http, *(() if policy.net == "none" else by_secret)),
            tuple(hosts.rule("deny_host", each) for each in policy.deny_host),
            is_closed,
            policy.net == "nat",
        )

    def amended(self, action: str, given: Iterable[str]) -> Rules:
        live = () if action == "reset" else self.live
        for rule in (hosts.rule("host", each) for each in given):
            if action == "allow" and rule in self.deny:
                raise UsageError(
                    f"--deny-host {text.quote(str(rule))} holds until the sandbox ends; start "
                    "one without it"
                )
            others = tuple(each for each in live if each[1] != rule)
            only_lifts = action == "allow" and (False, rule) in live and self._was_open(rule)
            live = others if only_lifts else ((action == "allow", rule), *others)
        if len(live) > MOST_LIVE:
            raise UsageError(f"at most {MOST_LIVE:,} hosts can be ruled live; use a wildcard")
        return replace(self, live=live)

    def _was_open(self, rule: HostRule) -> bool:
        named = rule.hosts if isinstance(rule.hosts, str) else host_of(rule.hosts[0])
        ports = rule.ports or (*WEB_PORTS, *(r.ports[0] for r in self.allow if r.ports))
        before = replace(self, live=())
        return any(before.for_target(Target(named, port)) is None for port in ports[:16])

    def _grants(self) -> Iterator[HostRule]:
        yield from self.allow
        yield from (rule for allows, rule in self.live if allows)

    def _denial(self, target: Target) -> Denied | None:
        if any(rule.covers(target) for rule in self.deny):
            return Denied("--deny-host")
        for allows, rule in self.live:
            if allows and rule.opens(target):
                break
            if not allows and rule.covers(target):
                return Denied("policy deny")
        return None

    def _unlisted(self, spelled: str, *, is_inner: bool = False) -> Denied:
        keeps_open = "--net nat " * (is_inner and not self.is_closed and not self.is_nat)
        rule = "--allow-host" if self.is_closed else "--net nat"
        return Denied(rule, f"{keeps_open}--allow-host {text.quote(spelled)}")

    def for_name(self, name: str) -> Denied | None:
        """Whether it may be looked up, which it may if any port could be open."""
        if any(rule.ports is None and rule.names(name) for rule in self.deny):
            return Denied("--deny-host")
        for allows, rule in self.live:
            if rule.names(name) and (allows or rule.ports is None):
                return None if allows else Denied("policy deny")
        if not self.is_closed or any(rule.names(name) for rule in self.allow):
            return None
        return self._unlisted(name)

    def for_target(self, target: Target) -> Denied | None:
        address = hosts.address_of("127.0.0.1" if target.host == LOCALHOST else target.host)
        if denied := self._denial(target) or (address and self._denial(_to(address, target))):
            return denied
        kind = kind_of(address) if address else PUBLIC
        if self._is_open(kind, (rule for rule in self._grants() if rule.opens(target))):
            return None
        is_inner = kind in (LOOPBACK, LINK_LOCAL)
        is_usual = target.port in WEB_PORTS and not is_inner
        return self._unlisted(target.host if is_usual else str(target), is_inner=is_inner)

    def for_address(self, target: Target, address: Address) -> Denied | None:
        """For what the name of an allowed target has turned out to mean."""
        meant, kind = _to(address, target), kind_of(address)
        if denied := self._denial(meant) or self._denial(Target(host_of(address), target.port)):
            return denied
        if kind == PUBLIC or self._is_open(kind, (r for r in self._grants() if r.covers(meant))):
            return None
        unlisted = self._unlisted(str(meant), is_inner=kind != PRIVATE)
        return Denied(f"{kind} address", unlisted.allow)

    def _is_open(self, kind: str, matching: Iterator[HostRule]) -> bool:
        if kind in (LOOPBACK, LINK_LOCAL):
            return any(map(_is_inner, matching))
        return not self.is_closed or any(kind == PUBLIC or _names_addresses(r) for r in matching)

    def for_server_name(self, target: Target, name: str) -> Denied | None:
        """For the name that a guest gives in TLS. One server may answer for many sites."""
        named = Target(name, target.port)
        if hosts.is_address(target.host):
            return self._denial(named)
        return self.for_target(named)

    def names_port(self, target: Target) -> bool:
        """Whether the user has opened it by its number, as for another protocol than HTTP."""
        return any(rule.ports and rule.opens(target) for rule in self._grants())


def _to(address: Address, target: Target) -> Target:
    return Target(host_of(carried(address)), target.port)
