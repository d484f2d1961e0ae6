"""Decides where a guest may connect. It does no I/O: `HostFacts` says what the host has.

A deny wins over every allow. Without an allowlist the internet is open, and so are the *implied*
destinations: registries, proxies and the project's remotes. Loopback and link-local addresses are
*host-only*: they are open only to a rule that names no other addresses. The host's other addresses
and the local network are open only to a rule that names addresses or the exact name, so that no
wildcard opens them.
"""

import ipaddress
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Protocol, Self

from chimera import text
from chimera.errors import UsageError
from chimera.network.proxies import Proxy
from chimera.policy import hosts
from chimera.policy.hosts import LOCALHOST, WEB_PORTS, Address, HostRule, Range, Target
from chimera.policy.options import Policy

MAX_LIVE = 1024
PUBLIC, PRIVATE, LOOPBACK, LINK_LOCAL = "public", "private", "loopback", "link-local"
OWN, MULTICAST = "host's own", "multicast"


def _ranges(kind: str, *written: str) -> dict[Range, str]:
    return dict.fromkeys(map(ipaddress.ip_network, written), kind)


_HOST_ONLY = {
    **_ranges(LOOPBACK, "127.0.0.0/8", "0.0.0.0/8", "::1/128", "::/128"),
    **_ranges(LINK_LOCAL, "169.254.0.0/16", "fe80::/10"),
    # Clouds' metadata services.
    **_ranges(LINK_LOCAL, "100.100.100.200/32", "168.63.129.16/32", "fd00:ec2::/32"),
}
_LOCAL_NETWORK = {
    **_ranges(PRIVATE, "10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"),
    **_ranges(PRIVATE, "fc00::/7", "fec0::/10"),
    **_ranges(MULTICAST, "224.0.0.0/4", "255.255.255.255/32", "ff00::/8"),
}
_KINDS = _HOST_ONLY | _LOCAL_NETWORK
_NAT64 = (ipaddress.ip_network("64:ff9b::/96"), ipaddress.ip_network("64:ff9b:1::/48"))
_INTERNET = HostRule("*", range(1, 65536))
_LOCAL_DOMAINS = tuple(
    ".localhost .localdomain .local .internal .intranet .lan .home .home.arpa .corp".split()
)
PROFILE_HOSTS = {
    "pip": ("pypi.org", "files.pythonhosted.org"),
    "npm": ("registry.npmjs.org", "registry.yarnpkg.com"),
    "cargo": ("crates.io", "index.crates.io", "static.crates.io"),
}
"""A workspace stores a profile's hosts and not its name, so these stand for the profile."""


class HostFacts(Protocol):
    """What the rules need to know of the host. `discovery.destinations` finds it out."""

    def is_own(self, address: Address) -> bool: ...

    def registries_of(self, ecosystem: str) -> Collection[Target]: ...

    @property
    def registries(self) -> Collection[Target]: ...

    @property
    def downloads(self) -> Mapping[Target, list[str]]: ...

    @property
    def remotes(self) -> Collection[Target]: ...

    @property
    def proxies(self) -> Mapping[Target, Proxy]: ...


@dataclass(frozen=True, slots=True)
class Denied:
    """The rule that refuses something."""

    rule: str
    allow: str | None = None
    """The options that would allow it."""


def embedded_ipv4(address: Address) -> Address:
    """The IPv4 address that an IPv6 one leads to, or the address itself."""
    if isinstance(address, ipaddress.IPv4Address):
        return address
    if any(address in each for each in _NAT64):
        return ipaddress.IPv4Address(int(address) & 0xFFFFFFFF)
    return address.ipv4_mapped or address.sixtofour or address


@lru_cache(maxsize=1024)
def kind_of(address: Address) -> str:
    """By its range alone, so it is never OWN."""
    address = embedded_ipv4(address)
    return next((kind for among, kind in _KINDS.items() if address in among), PUBLIC)


def _is_within(rule: HostRule, ranges: Iterable[Range]) -> bool:
    """Whether one of the ranges has all the addresses that it names."""
    named = rule.hosts
    if isinstance(named, str):
        return named == LOCALHOST
    return any(
        embedded_ipv4(named[0]) in each and embedded_ipv4(named[-1]) in each for each in ranges
    )


def _is_host_only(rule: HostRule) -> bool:
    return _is_within(rule, _HOST_ONLY)


def _is_local(rule: HostRule, facts: HostFacts | None) -> bool:
    """Whether it names only addresses that `nat` closes."""
    if _is_within(rule, _KINDS):
        return True
    if isinstance(rule.hosts, str) or not (facts and _is_exact(rule)):
        return False
    return facts.is_own(rule.hosts[0]) or facts.is_own(embedded_ipv4(rule.hosts[0]))


def _names_addresses(rule: HostRule) -> bool:
    return rule.hosts == LOCALHOST or not isinstance(rule.hosts, str)


def _is_exact(rule: HostRule) -> bool:
    named = rule.hosts
    return not named.startswith("*") if isinstance(named, str) else named.num_addresses == 1


@lru_cache(maxsize=1024)
def host_of(address: Address) -> str:
    return hosts.canonical(str(address))


@dataclass(frozen=True, slots=True)
class Rules:
    """The host rules of one sandbox. Each `check_` method returns None for what is allowed."""

    allow: tuple[HostRule, ...] = ()
    deny: tuple[HostRule, ...] = ()
    has_allowlist: bool = False
    """Whether only what `allow` has is open."""
    is_nat: bool = False
    """Whether --net nat was given."""
    live: tuple[tuple[bool, HostRule], ...] = ()
    """Those of `chimera policy`, each after whether it allows. The latest comes first, and wins."""
    facts: HostFacts | None = None
    implies: bool = True
    """Whether there are implied destinations at all."""
    ecosystems: tuple[str, ...] = ()
    """Those whose profiles are in the allowlist, which opens their mirrors too."""
    may_download: bool = False
    """Whether registries are open for downloads, beside the allowlist."""
    unlimited: tuple[HostRule, ...] = ()
    """Those of `allow` that lift that limit. A secret does not: a mirror may need a login."""

    @classmethod
    def of(
        cls,
        policy: Policy,
        by_http: Iterable[HostRule],
        by_secret: Iterable[HostRule],
        facts: HostFacts | None = None,
    ) -> Self:
        """`by_http` and `by_secret` are the hosts that --allow-http and --secret name."""
        listed = [hosts.rule("allow_host", each) for each in policy.allow_host]
        by_http = list(by_http)
        if _INTERNET in listed:
            has_allowlist = False
        elif policy.net == "nat":
            has_allowlist = not all(_is_local(each, facts) for each in listed)
        else:
            is_narrowed = bool(by_http) or policy.on_deny == "ask"
            has_allowlist = (
                policy.net == "none" or bool(listed) or (is_narrowed and not policy.judge)
            )
        return cls(
            (*listed, *by_http, *(() if policy.net == "none" else by_secret)),
            tuple(hosts.rule("deny_host", each) for each in policy.deny_host),
            has_allowlist,
            policy.net == "nat",
            facts=facts,
            implies=policy.net != "none" or bool(listed),
            ecosystems=tuple(
                name for name, own in PROFILE_HOSTS.items() if {*own} <= {*policy.allow_host}
            ),
            may_download=has_allowlist and bool(policy.agent) and policy.net != "none",
            unlimited=(*listed, *by_http),
        )

    def amended(self, action: str, given: Iterable[str]) -> Self:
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
        if len(live) > MAX_LIVE:
            raise UsageError(f"at most {MAX_LIVE:,} hosts can be ruled live; use a wildcard")
        return replace(self, live=live)

    def _was_open(self, rule: HostRule) -> bool:
        named = rule.hosts if isinstance(rule.hosts, str) else host_of(rule.hosts[0])
        ports = rule.ports or (*WEB_PORTS, *(r.ports[0] for r in self.allow if r.ports))
        before = replace(self, live=())
        return any(before.check_connect(Target(named, port)) is None for port in ports[:16])

    def _allow_rules(self) -> Iterator[HostRule]:
        yield from self.allow
        yield from (rule for allows, rule in self.live if allows)

    def _check_deny_rules(self, target: Target) -> Denied | None:
        if any(rule.covers(target) for rule in self.deny):
            return Denied("--deny-host")
        for allows, rule in self.live:
            if allows and rule.opens(target):
                break
            if not allows and rule.covers(target):
                return Denied("policy deny")
        return None

    def kind_of(self, address: Address) -> str:
        kind = kind_of(address)
        if kind in (PUBLIC, PRIVATE) and self.facts:
            forms = {address, embedded_ipv4(address)}
            return OWN if any(map(self.facts.is_own, forms)) else kind
        return kind

    def _hint(self, written: str) -> str:
        """The options that open an address, and close nothing."""
        option = f"--allow-host {text.quote(written)}"
        stays = self.has_allowlist or self.is_nat or _INTERNET in self.allow
        return option if stays else f"--net nat {option}"

    def _not_allowed(self, written: str) -> Denied:
        return Denied("--allow-host" if self.has_allowlist else "--net nat", self._hint(written))

    def _implied(self, *, with_remotes: bool = True) -> Iterator[Collection[Target]]:
        """What is open wherever it resolves. Each collection is found only when it is reached."""
        if not (self.facts and self.implies):
            return
        if self.has_allowlist:
            yield from map(self.facts.registries_of, self.ecosystems)
            if self.may_download:
                yield self.facts.downloads
        else:
            yield self.facts.registries
            if with_remotes:
                yield self.facts.remotes

    def _implies(self, target: Target, kind: str) -> bool:
        """A project may come from anyone, and link-local addresses hand out a cloud's keys."""
        return any(target in each for each in self._implied(with_remotes=kind != LINK_LOCAL))

    def implies_name(self, name: str) -> bool:
        proxies = self.facts.proxies if self.facts and self.implies else ()
        return any(each.host == name for some in (proxies, *self._implied()) for each in some)

    def proxy_at(self, target: Target) -> Proxy | None:
        """The proxy that Chimera answers for there, unless the user has opened just that port."""
        is_opened = any(
            rule.ports and len(rule.ports) == 1 and rule.opens(target) and _is_exact(rule)
            for rule in self._allow_rules()
        )
        if is_opened or not (self.facts and self.implies):
            return None
        return self.facts.proxies.get(target)

    def download_queries(self, target: Target) -> list[str] | None:
        """If only downloads are allowed there, the paths that may be sent a POST too."""
        if not (self.may_download and self.facts) or target not in self.facts.downloads:
            return None
        if any(target in self.facts.registries_of(each) for each in self.ecosystems):
            return None
        is_limited = replace(self, allow=self.unlimited, implies=False).check_server(target)
        return self.facts.downloads[target] if is_limited else None

    def check_lookup(self, name: str) -> Denied | None:
        """Whether it may be looked up, which it may if any port could be open."""
        if any(rule.ports is None and rule.names(name) for rule in self.deny):
            return Denied("--deny-host")
        for allows, rule in self.live:
            if rule.names(name) and (allows or rule.ports is None):
                return None if allows else Denied("policy deny")
        if not self.has_allowlist or any(rule.names(name) for rule in self.allow):
            return None
        return None if self.implies_name(name) else self._not_allowed(name)

    def check_connect(self, target: Target) -> Denied | None:
        """The decision on a guest's connect. `check_address` follows once a name is resolved."""
        denied = self.check_server(target)
        is_liftable = denied and denied.allow
        return None if is_liftable and self.proxy_at(target) else denied

    def check_server(self, target: Target) -> Denied | None:
        """The same where Chimera does not answer in a proxy's place."""
        address = hosts.address_of("127.0.0.1" if target.host == LOCALHOST else target.host)
        if denied := self._check_deny_rules(target):
            return denied
        if address and (denied := self._check_deny_rules(_target_at(address, target))):
            return denied
        kind = self.kind_of(address) if address else PUBLIC
        granting = (rule for rule in self._allow_rules() if rule.opens(target))
        if self._is_open(kind, granting) or self._implies(target, kind):
            return None
        is_usual = target.port in WEB_PORTS and kind == PUBLIC
        return self._not_allowed(target.host if is_usual else str(target))

    def check_address(self, target: Target, address: Address) -> Denied | None:
        """For what the name of an allowed target has turned out to mean."""
        meant, kind = _target_at(address, target), self.kind_of(address)
        literal = Target(host_of(address), target.port)
        if denied := self._check_deny_rules(meant) or self._check_deny_rules(literal):
            return denied
        forms = (meant, literal)
        # Under an allowlist the name's rule has chosen the port. Otherwise any name could.
        takes = HostRule.covers if self.has_allowlist else HostRule.opens
        granting = (rule for rule in self._allow_rules() if any(takes(rule, t) for t in forms))
        if kind == PUBLIC or self._is_open(kind, granting):
            return None
        if kind in (PRIVATE, OWN) and any(map(_is_exact, self._naming(target))):
            return None
        # A name server that blocks a name answers 0.0.0.0, which Linux takes for loopback.
        if not address.is_unspecified and self._implies(target, kind):
            return None
        return Denied(f"{kind} address", self._hint(str(meant)))

    def check_datagram(self, target: Target, address: Address | None = None) -> Denied | None:
        """For UDP, which no setting opens."""
        bare = replace(self, implies=False)
        return bare.check_address(target, address) if address else bare.check_server(target)

    def check_unresolved(self, target: Target) -> Denied | None:
        """For an allowed name that only a proxy can look up, so that no address is checked."""
        is_local = "." not in target.host or target.host.endswith(_LOCAL_DOMAINS)
        if (target.port in WEB_PORTS and not is_local) or self.is_named(target):
            return None
        option = f"--allow-host {text.quote(str(target))}"
        if not (self.has_allowlist or _INTERNET in self.allow):
            option = f"--allow-host '*:*' {option}"
        return Denied("an address that only the proxy knows", option)

    def is_named(self, target: Target) -> bool:
        """Whether the user or their settings have chosen that name, or its domain."""
        return any(self._naming(target)) or self._implies(target, PUBLIC)

    def _naming(self, target: Target) -> Iterator[HostRule]:
        return (rule for rule in self._allow_rules() if rule.hosts != "*" and rule.opens(target))

    def _is_open(self, kind: str, matching: Iterator[HostRule]) -> bool:
        if kind in (LOOPBACK, LINK_LOCAL):
            return any(map(_is_host_only, matching))
        if kind == PUBLIC:
            return not self.has_allowlist or any(matching)
        return any(map(_names_addresses, matching))

    def check_server_name(self, target: Target, name: str) -> Denied | None:
        """For the name that a guest gives in TLS. One server may answer for many sites."""
        named = Target(name, target.port)
        if hosts.is_address(target.host):
            return self._check_deny_rules(named)
        return self.check_server(named)

    def names_port(self, target: Target) -> bool:
        """Whether the user has opened it by its number, as for another protocol than HTTP."""
        return any(rule.ports and rule.opens(target) for rule in self._allow_rules())


def _target_at(address: Address, target: Target) -> Target:
    return Target(host_of(embedded_ipv4(address)), target.port)
