"""The events of --audit. They record attempts, which have not yet succeeded or failed."""

import os
import socket

from chimera import jsontext, text
from chimera.events import EventLog
from chimera.linux import abi

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class AuditLog:
    """A path or an address is None if it could not be read."""

    def __init__(self, events: EventLog) -> None:
        self._events = events

    def opens(self, pid: int, path: bytes | None, flags: int) -> None:
        name = "null" if path is None else jsontext.dumps(text.decode(path))
        writes = "true" if flags & _WRITING and not flags & os.O_PATH else "false"
        self._events.write_encoded("open", f',"path":{name},"write":{writes},"pid":{pid}', "open")

    def executes(self, pid: int | None, path: bytes | None, command: list[bytes]) -> None:
        self._events.write("exec", path=path, command=command, pid=pid)

    def connects(self, pid: int, address: bytes | None, path: bytes = b"") -> None:
        """`path` is the socket file that the address names, made absolute."""
        self._events.write(
            "connect", address=path or (address and format_address(address)), pid=pid
        )


def socket_file(address: bytes) -> bytes:
    is_local = int.from_bytes(address[:2], "little") == abi.AF_UNIX
    return address[2:].partition(b"\0")[0] if is_local else b""


def format_address(address: bytes) -> bytes | str:
    family, port = int.from_bytes(address[:2], "little"), int.from_bytes(address[2:4], "big")
    if family == abi.AF_INET and len(address) >= 8:
        return f"{socket.inet_ntop(family, address[4:8])}:{port}"
    if family == abi.AF_INET6 and len(address) >= 24:
        return f"[{socket.inet_ntop(family, address[8:24])}]:{port}"
    if family == abi.AF_UNIX:
        return socket_file(address) or b"@" + address[3:].rstrip(b"\0")
    return f"family {family}"
