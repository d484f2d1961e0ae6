"""HOST[:PORT] as rules write it: names, wildcards, addresses and ranges."""

import ipaddress
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from chimera.errors import UsageError
from chimera.policy.values import flag, quote

Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address
Range: TypeAlias = ipaddress.IPv4Network | ipaddress.IPv6Network

LOCALHOST = "localhost"
"""Stands for 127.0.0.1 and ::1 too."""
WEB_PORTS = (80, 443)
_LOCAL = ("127.0.0.1", "::1")
_IN_NAMES = frozenset("abcdefghijklmnopqrstuvwxyz0123456789-_")
_MAX_RULE = 300


@dataclass(frozen=True, slots=True)
class Target:
    """Where a guest wants to go."""

    host: str
    """From `canonical`."""
    port: int

    def __str__(self) -> str:
        return f"{bracketed(self.host)}:{self.port}"


@dataclass(frozen=True, slots=True)
class HostRule:
    """The hosts and ports that one rule is about."""

    hosts: str | Range
    """A name, `*.` before one, `*` for all, or addresses."""
    ports: range | None = None
    """None if the rule gives none. What that means depends on the option."""

    def names(self, host: str) -> bool:
        """For a `canonical` host. A wildcard covers subdomains at any depth, and only those."""
        if not isinstance(self.hosts, str):
            addresses = _LOCAL if host == LOCALHOST else (host,)
            return any(each in self.hosts for each in filter(None, map(address_of, addresses)))
        if self.hosts.startswith("*"):
            return host.endswith(self.hosts[1:]) and (self.hosts == "*" or not address_of(host))
        return host == self.hosts

    def covers(self, target: Target) -> bool:
        """With no port, on every port."""
        return self.names(target.host) and (self.ports is None or target.port in self.ports)

    def opens(self, target: Target) -> bool:
        """With no port, on 80 and 443."""
        return self.names(target.host) and target.port in (self.ports or WEB_PORTS)

    @property
    def is_local(self) -> bool:
        return self.hosts == LOCALHOST if isinstance(self.hosts, str) else self.hosts.is_loopback

    def __str__(self) -> str:
        hosts = self.hosts
        if not isinstance(hosts, str):
            hosts = str(hosts.network_address if hosts.num_addresses == 1 else hosts)
        if self.ports is None:
            return hosts
        first, last = self.ports[0], self.ports[-1]
        ports = str(first) if first == last else f"{first}-{last}"
        return f"{bracketed(hosts)}:{'*' if len(self.ports) == 65535 else ports}"


def bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host


@lru_cache(maxsize=1024)
def address_of(host: str) -> Address | None:
    if ":" not in host and not host[-1:].isdigit():
        return None
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def is_address(host: str) -> bool:
    return host == LOCALHOST or address_of(host) is not None


def canonical(host: str) -> str:
    """The one form of a name or an address. Raises ValueError if it is neither."""
    bare = host[1:-1] if host.startswith("[") and host.endswith("]") and ":" in host else host
    if "%" not in bare and (address := address_of(bare)):
        return LOCALHOST if str(address) in _LOCAL else str(address)
    name = host.lower().removesuffix(".")
    labels = name.split(".")
    if len(name) > 253 or not all(0 < len(each) < 64 and {*each} <= _IN_NAMES for each in labels):
        raise ValueError("no host name")
    # The C library reads 0x7f.1 and 2130706433 as addresses.
    if labels[-1].isdigit() or labels[-1].startswith("0x"):
        raise ValueError("no host name")
    return name


def rule(option: str, given: object) -> HostRule:
    """`option` is the name of the one that `given` is a value of."""

    def wrong(hint: str) -> UsageError:
        return UsageError(f"{flag(option)} cannot take the host {quote(given)}; {hint}")

    usual = "give a name, '*.example.com', an address or a range, with :PORT if you like"
    if not isinstance(given, str) or not 0 < len(word := given.strip()) <= _MAX_RULE:
        raise wrong(usual)
    if "://" in word:
        raise wrong(f"leave out the URL's other parts: {quote(word.split('/')[2])}")
    if "," in word or " " in word:
        raise wrong("give one host at a time, and repeat the option")
    hosts, ports = word, None
    if "]:" in word or word.count(":") == 1:
        hosts, _, last = word.rpartition(":")
        if (ports := port_range(last)) is None:
            raise wrong("a port is a number from 1 to 65535, a range such as 8000-8099, or *")
    if hosts.startswith("[") and hosts.endswith("]"):
        hosts = hosts[1:-1]
    if hosts.startswith("."):
        raise wrong(f"for its subdomains, write {quote('*' + word)}")
    try:
        return HostRule(_hosts(hosts), ports)
    except ValueError as error:
        if "host bits" in str(error):
            raise wrong(f"its range is {ipaddress.ip_network(hosts, strict=False)}") from None
        if "/" in hosts and not address_of(hosts.partition("/")[0]):
            raise wrong("a path belongs in --allow-http or --deny-http") from None
        raise wrong(usual) from None


def _hosts(word: str) -> str | Range:
    if word == "*":
        return word
    if "/" in word and "%" not in word:
        found = ipaddress.ip_network(word)
        if found.num_addresses > 1:
            inner = getattr(found.network_address, "ipv4_mapped", None)
            return ipaddress.ip_network((inner, found.prefixlen - 96)) if inner else found
        word = str(found.network_address)
    rest = word.removeprefix("*.")
    name = canonical(rest if rest.isascii() else _in_ascii(rest))
    if address := address_of(name):
        if rest != word:
            raise ValueError("a wildcard before an address")
        return ipaddress.ip_network(address)
    return name if rest == word else "*." + name


def _in_ascii(name: str) -> str:
    encoded = name.encode("idna").decode()
    if encoded.encode().decode("idna") != name.lower():  # Clients differ on such as ß.
        raise ValueError("a name with several encodings")
    return encoded


def port_range(word: str) -> range | None:
    first, dash, last = ("1-65535" if word == "*" else word).partition("-")
    ends = (first, last if dash else first)
    if not all(each.isascii() and each.isdigit() and len(each) <= 5 for each in ends):
        return None
    low, high = map(int, ends)
    return range(low, high + 1) if 0 < low <= high < 65536 else None
