"""Turns what the programs report into the fields of events, and counts what never came."""

import errno
import os
import socket
from collections.abc import Sequence
from typing import Any

from chimera import paths
from chimera.guard import layout
from chimera.linux import abi

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_RESTARTS = range(512, 517)
_CALLS = {number: name for name, number in abi.SYSCALLS.items()}


def decode(record: bytes) -> tuple[int, dict[str, Any]]:
    """Its kind and fields. For a refused path, `rule` is what `rules.id_of` gives."""
    kind, pid, result, detail, size, end = layout.HEADER.unpack_from(record)
    data = record[layout.HEADER.size :]
    path, rest = _path(data[:size], end), data[size:]
    fields: dict[str, Any]
    if kind == layout.REFUSED_PATH:
        return kind, {"rule": detail, "pid": pid}
    if kind == layout.REFUSED_CALL:
        number = detail - (detail >> 63 << 64)
        fields = {"call": _CALLS.get(number, "unknown"), "rule": "seccomp", "allow": None}
        fields |= {} if number in _CALLS else {"number": number}
        fields |= {} if result else {"error": "SIGSYS"}
    elif kind == layout.CONNECT:
        fields = {"address": address(rest, path)}
    elif kind == layout.OPEN:
        is_resolved = result >= 0 and not rest
        fields = {"path": path if is_resolved else _given_path(path, rest)}
        fields["write"] = bool(detail & _WRITING)
    elif result < 0:
        fields = {"path": _given_path(path, rest)}
    else:
        fields = {"path": path, "command": rest.removesuffix(b"\0").split(b"\0") if rest else []}
        fields |= {"cut": True} if detail > len(rest) else {}
    if result < 0:
        number = errno.EINTR if -result in _RESTARTS else -result
        fields["error"] = errno.errorcode.get(number, str(number))
    return kind, {**fields, "pid": pid}


def _path(names: bytes, end: int) -> bytes | None:
    joined = b"/".join(reversed(names.split(b"\0")[:-1]))
    if end == layout.AT_ROOT:
        return b"/" + joined
    if end == layout.DETACHED:
        return joined or None
    return b".../" + joined if joined else None


def _given_path(directory: bytes | None, string: bytes) -> bytes | None:
    name = string.partition(b"\0")[0]
    if not string or name.startswith(b"/") or directory is None:
        return name or None
    return paths.join(directory, name) if name else directory


def address(raw: bytes, directory: bytes | None = None) -> bytes | str | None:
    """`directory` is where a socket's relative path starts."""
    if len(raw) < 2:
        return None
    family, port = int.from_bytes(raw[:2], "little"), int.from_bytes(raw[2:4], "big")
    if family == socket.AF_INET and len(raw) >= 8:
        return f"{socket.inet_ntop(family, raw[4:8])}:{port}"
    if family == socket.AF_INET6 and len(raw) >= 24:
        return f"[{socket.inet_ntop(family, raw[8:24])}]:{port}"
    if family != socket.AF_UNIX:
        return f"family {family}"
    if raw[2:3].strip(b"\0"):
        return _given_path(directory, raw[2:])
    return b"@" + raw[3:].rstrip(b"\0")


class LossCounter:
    """Counts lost events against the kernel's count, so even those that a dying daemon took."""

    def __init__(self) -> None:
        self.known = [0] * len(layout.KINDS)
        """Those that have come, and those that were given up."""

    def losses(self, made: Sequence[int]) -> dict[str, int]:
        """Since the last call. All of `made` that is still to come must have come."""
        lost: dict[str, int] = {}
        for kind, name in enumerate(layout.KINDS):
            if (missing := made[kind] - self.known[kind]) > 0:
                lost[name] = lost.get(name, 0) + missing
                self.known[kind] = made[kind]
        return lost
