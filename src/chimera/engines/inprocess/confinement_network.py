"""What network rules need of the walls, beyond a network namespace."""

from __future__ import annotations

import errno
import socket

from chimera.isolation import bpf
from chimera.isolation.bpf import Case
from chimera.linux import abi

_ALL, _SOCKET_TYPE = 0xFFFFFFFF, 0xF
_NETLINK_ROUTE = 0
# Options that send a packet elsewhere than to the address that the supervisor connects to, or
# put the connection off until a send names one.
_DETOURS = {
    socket.SOL_SOCKET: (socket.SO_BINDTODEVICE, 62),  # and SO_BINDTOIFINDEX
    socket.IPPROTO_IP: (socket.IP_OPTIONS, 50),  # and IP_UNICAST_IF
    socket.IPPROTO_IPV6: (socket.IPV6_RTHDR, 6, 76),  # and IPV6_2292PKTOPTIONS, IPV6_UNICAST_IF
    socket.IPPROTO_TCP: (30,),  # TCP_FASTOPEN_CONNECT
}


def add_rules(table: dict[str, list[Case]], refuse: int) -> None:
    """On the host's network, leaves guests TCP sockets that only the supervisor can put to use.

    `connect` is refused already.
    """
    internet, stream = (0, _ALL, abi.INTERNET), (1, _SOCKET_TYPE, (abi.SOCK_STREAM,))
    table["socket"] += [
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)),
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_NETLINK,)), (2, _ALL, (_NETLINK_ROUTE,)))),
        Case(bpf.ALLOW, (internet, stream, (2, _ALL, (0, socket.IPPROTO_TCP)))),
        Case(bpf.ERRNO | errno.EPROTONOSUPPORT, (internet, stream)),
        Case(bpf.ERRNO | errno.EACCES),
    ]
    table["socketpair"] += [
        Case(bpf.ALLOW, ((0, _ALL, (abi.AF_UNIX,)),)),
        Case(bpf.ERRNO | errno.EOPNOTSUPP),
    ]
    table["listen"] = [Case(refuse)]
    for name, index in (("sendto", 3), ("sendmsg", 2), ("sendmmsg", 3)):
        table[name] = [Case(bpf.ERRNO | errno.EOPNOTSUPP, ((index, socket.MSG_FASTOPEN, None),))]
    table["setsockopt"] = [
        Case(bpf.ERRNO | errno.ENOPROTOOPT, ((1, _ALL, (level,)), (2, _ALL, options)))
        for level, options in _DETOURS.items()
    ]
