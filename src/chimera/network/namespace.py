"""The keeper's steps that give a network namespace its addresses, routes and sockets.

The namespace has only `lo`. UDP and ping to the outside are routed there too, where raw sockets
pick them up, so no tun device is needed. Every run loads this, so it imports next to nothing.
"""

from struct import pack

from chimera.isolation import steps
from chimera.isolation.steps import Step
from chimera.linux import abi, host

OWN_IPV4 = bytes((198, 18, 255, 1))
OWN_IPV6 = bytes.fromhex("2001 0002 0000 0001 0000 0000 0000 0001")
"""`lo` has these too, or AI_ADDRCONFIG would find neither family in use."""

RELAY, NAME_SERVER, UDP4, UDP6, PING = "relay", "name server", "udp4", "udp6", "ping"
"""The names under which the steps send their sockets."""

_LOWEST_PORT = b"/proc/sys/net/ipv4/ip_unprivileged_port_start"
_LO, _TABLE = 1, 100
_ICMP, _UDP, _ICMPV6 = 1, 17, 58
_RTM_SETLINK, _RTM_NEWADDR, _RTM_NEWROUTE, _RTM_NEWRULE, _RTM_DELRULE = 19, 20, 24, 32, 33
_NLM_F_REQUEST, _NLM_F_CREATE = 1, 0x400
_IFA_LOCAL, _IFA_F_NODAD, _IFLA_GSO_MAX_SEGS = 2, 2, 40
_RTA_OIF, _RTN_UNICAST, _RTN_LOCAL, _RTPROT_STATIC, _RT_TABLE_LOCAL = 4, 1, 2, 4, 255
_FRA_DST, _FRA_PRIORITY, _FRA_IP_PROTO, _FR_ACT_TO_TBL, _FR_ACT_BLACKHOLE = 1, 6, 22, 1, 6


def basics() -> list[Step]:
    name_server = pack("H", abi.AF_INET) + pack("!H4B8x", 53, 127, 0, 0, 1)
    return [
        *_configure(_address(abi.AF_INET, OWN_IPV4), _address(abi.AF_INET6, OWN_IPV6)),
        Step("socket", abi.AF_INET, abi.SOCK_DGRAM, 0, into=steps.FD_A),
        Step("bind", steps.FD_A, name_server, len(name_server)),
        steps.send(NAME_SERVER, steps.FD_A),
        Step("socket", abi.AF_INET, abi.SOCK_STREAM, 0, into=steps.FD_A),
        steps.send(RELAY, steps.FD_A),
        Step("close", steps.FD_A),
    ]


def low_ports(uid: int) -> list[Step]:
    """Lets guests bind the ports that the user can natively. Containers often allow all."""
    try:
        lowest = b"0" if uid == 0 else host.read(_LOWEST_PORT).strip()
    except OSError:
        return []
    if lowest == b"1024":  # as in every new namespace
        return []
    return [*steps.write_file(_LOWEST_PORT, lowest), Step("close", steps.FD_A)]


def datagram_routes(gid: int) -> list[list[Step]]:
    """Each list may fail by itself, as where IPv6 is off. Guests then get ENETUNREACH."""
    # A raw socket would get the segments of a UDP_SEGMENT send as one datagram.
    link = _message(_RTM_SETLINK, pack("4xi8x", _LO), {_IFLA_GSO_MAX_SEGS: pack("I", 1)})
    # By a unicast route the destination is not local, so the kernel cannot answer in its name.
    four = (_route(abi.AF_INET, _RTN_UNICAST), _divert(abi.AF_INET, _UDP))
    # IPv6 has only local routes over `lo`, so its "port unreachable" has to be dropped, by a rule
    # that comes before the one for the local table.
    to_own = {_FRA_DST: OWN_IPV6, _FRA_IP_PROTO: bytes([_ICMPV6])}
    six = (
        _route(abi.AF_INET6, _RTN_LOCAL),
        _rule(_RTM_NEWRULE, abi.AF_INET6, 1, 0, to_own),
        _rule(_RTM_NEWRULE, abi.AF_INET6, 2, _RT_TABLE_LOCAL, {}),
        _rule(_RTM_DELRULE, abi.AF_INET6, 0, _RT_TABLE_LOCAL, {}),
        _divert(abi.AF_INET6, _UDP),
    )
    return [
        [*_raw_socket(UDP4, abi.AF_INET, _UDP), *_configure(link, *four)],
        [*_raw_socket(UDP6, abi.AF_INET6, _UDP), *_configure(*six)],
        [
            *steps.write_file(b"/proc/sys/net/ipv4/ping_group_range", b"%d %d" % (gid, gid)),
            *_raw_socket(PING, abi.AF_INET, _ICMP),
            *_configure(_divert(abi.AF_INET, _ICMP)),
        ],
    ]


def _raw_socket(name: str, family: int, protocol: int) -> list[Step]:
    return [
        Step("socket", family, abi.SOCK_RAW, protocol, into=steps.FD_A),
        steps.send(name, steps.FD_A),
    ]


def _configure(*messages: bytes) -> list[Step]:
    """The kernel carries out each message within the write, and goes on after one that fails."""
    batch = b"".join(messages)
    return [
        Step("socket", abi.AF_NETLINK, abi.SOCK_RAW, 0, into=steps.FD_A),
        Step("write", steps.FD_A, batch, len(batch), subject=b"lo"),
        Step("close", steps.FD_A),
    ]


def _message(kind: int, head: bytes, attributes: dict[int, bytes]) -> bytes:
    body = head + b"".join(
        pack("HH", 4 + len(value), name) + value + bytes(-len(value) % 4)
        for name, value in attributes.items()
    )
    flags = _NLM_F_REQUEST | (0 if kind in (_RTM_SETLINK, _RTM_DELRULE) else _NLM_F_CREATE)
    return pack("IHH8x", 16 + len(body), kind, flags) + body


def _address(family: int, address: bytes) -> bytes:
    head = pack("4BI", family, 8 * len(address), _IFA_F_NODAD, 0, _LO)
    return _message(_RTM_NEWADDR, head, {_IFA_LOCAL: address})


def _route(family: int, kind: int) -> bytes:
    head = pack("B3xBBxB4x", family, _TABLE, _RTPROT_STATIC, kind)
    return _message(_RTM_NEWROUTE, head, {_RTA_OIF: pack("I", _LO)})


def _divert(family: int, protocol: int) -> bytes:
    return _rule(_RTM_NEWRULE, family, 3, _TABLE, {_FRA_IP_PROTO: bytes([protocol])})


def _rule(kind: int, family: int, priority: int, table: int, match: dict[int, bytes]) -> bytes:
    """With no table, it drops what matches."""
    action = _FR_ACT_TO_TBL if table else _FR_ACT_BLACKHOLE
    head = pack("BB2xB2xB4x", family, 8 * len(match.get(_FRA_DST, b"")), table, action)
    return _message(kind, head, {_FRA_PRIORITY: pack("I", priority), **match})
