"""The messages on a sandbox's control socket. docs/spec/protocol.md describes them."""

import os
import socket
from collections.abc import Iterable, Sequence
from struct import pack, unpack_from

from chimera import text
from chimera.errors import UsageError, WorkspaceError

VERSION = b"1"
MAX_BYTES = 8 << 20
LAST_SIGNAL = 64
MAX_DESCRIPTORS = 54
"""The launcher takes 64, and the terminal and an engine's own go along."""

_LENGTH = 4
# Plain numbers, since each operation on an enum costs a warm command microseconds.
_CLOEXEC, _TRUNCATED = int(socket.MSG_CMSG_CLOEXEC), int(socket.MSG_CTRUNC)
_CONTROL_SPACE = socket.CMSG_SPACE(4 * MAX_DESCRIPTORS)


class Message(dict[bytes, list[bytes]]):
    """Each key's values, in their order. The accessors raise UsageError."""

    def word(self, key: bytes, default: bytes | None = None) -> bytes:
        if key in self:
            return self[key][-1]
        if default is None:
            raise UsageError(f"the message lacks the field {text.show(key)}")
        return default

    def string(self, key: bytes, default: bytes | None = None) -> str:
        return text.decode(self.word(key, default))

    def numbers(self, key: bytes, most: int) -> list[int]:
        words = self.get(key, [])
        if not all(word.isdigit() and len(word) < 20 and int(word) <= most for word in words):
            raise UsageError(f"the field {text.show(key)} takes a number from 0 to {most:,}")
        return list(map(int, words))

    def number(self, key: bytes, most: int = 1 << 62) -> int | None:
        return self.numbers(key, most)[-1] if key in self else None


def refuse_one_off(workspace_id: str, reason: str) -> WorkspaceError:
    return WorkspaceError(
        f"workspace {workspace_id} is in use by a one-off run, which the {reason} would kill; "
        f"wait until it has ended, or end it with `chimera stop {workspace_id}`"
    )


def encode(fields: Iterable[tuple[bytes, bytes]]) -> bytes:
    body = b"".join([b"%s=%s\0" % field for field in fields])
    if len(body) > MAX_BYTES:
        raise UsageError(f"a command and its environment can come to {MAX_BYTES >> 20} MiB in all")
    return pack("<I", len(body)) + body


def rights(fds: Sequence[int]) -> list[tuple[int, int, bytes]]:
    return [(socket.SOL_SOCKET, socket.SCM_RIGHTS, pack(f"{len(fds)}i", *fds))] if fds else []


class MessageReader:
    """Puts one connection's messages together. A message's descriptors come no later than it."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._buffer = bytearray()
        self._fds: list[int] = []

    def fill(self, flags: int = 0) -> bool:
        """One read. False at the end."""
        try:
            data, control, got, _ = self._connection.recvmsg(
                1 << 16, _CONTROL_SPACE, _CLOEXEC | int(flags)
            )
        except ConnectionError:
            return False
        for _, kind, raw in control:
            if kind == socket.SCM_RIGHTS:
                self._fds += unpack_from(f"{len(raw) // 4}i", raw)
        if got & _TRUNCATED or len(self._fds) > MAX_DESCRIPTORS:
            raise UsageError(
                f"a command can be given at most {MAX_DESCRIPTORS} descriptors, "
                "and `ulimit -n` must leave room for them"
            )
        self._buffer += data
        return bool(data)

    def take(self) -> Message | None:
        if len(self._buffer) < _LENGTH:
            return None
        end = _LENGTH + unpack_from("<I", self._buffer)[0]
        if end > _LENGTH + MAX_BYTES:
            raise UsageError(f"a message can have at most {MAX_BYTES >> 20} MiB")
        if len(self._buffer) < end:
            return None
        *fields, rest = bytes(self._buffer[_LENGTH:end]).split(b"\0")
        del self._buffer[:end]
        message, is_malformed = Message(), bool(rest)
        for field in fields:
            key, equals, value = field.partition(b"=")
            is_malformed |= not equals
            message.setdefault(key, []).append(value)
        if is_malformed:
            raise UsageError("each field of a message is KEY=VALUE with a NUL after it")
        return message

    def take_descriptors(self) -> list[int]:
        fds, self._fds = self._fds, []
        return fds

    def close(self) -> None:
        for fd in self.take_descriptors():
            os.close(fd)
