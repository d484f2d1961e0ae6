"""A workspace's events log: one JSON object a line, appended by the supervisor alone.

A guest can provoke events at will, so each kind has an allowance that refills over a day. Past it,
events are only counted. Nothing is rotated away, since a flood could then erase what came before.
"""

import os
import time
from collections.abc import Callable, Sequence

from chimera import jsontext

FILE = b"events.jsonl"
KINDS = (
    *("start", "exit", "denied", "allowed", "exec", "open", "connect", "publish"),
    *("request", "judge", "policy", "limit", "dropped", "apply", "undo", "login"),
    *("checkpoint", "rollback", "restart"),
)
LONGEST_COMMAND = 32768

_DAY = 86400
# In bytes. Each refused call has an allowance of its own, so that none crowds out another.
ALLOWANCES = {"open": 256 << 20, "exec": 64 << 20, "start": 64 << 20, "denied": 256 << 10}
_OTHER_ALLOWANCE = 32 << 20


class _Allowance:
    """A token bucket of bytes, for one kind of event."""

    __slots__ = ("left", "since", "size")

    def __init__(self, kind: str) -> None:
        self.size = ALLOWANCES.get(kind, _OTHER_ALLOWANCE)
        self.left: float = self.size
        self.since = time.monotonic()

    def take(self, amount: int) -> bool:
        now = time.monotonic()
        self.left = min(self.size, self.left + (now - self.since) * self.size / _DAY)
        self.since = now
        if self.left < amount:
            return False
        self.left -= amount
        return True


class EventLog:
    """The writing end of the log."""

    def __init__(
        self, directory: int, conceal: Callable[[Sequence[bytes]], Sequence[bytes]] = tuple
    ) -> None:
        """`conceal` takes the secrets out of a command line."""
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        self._fd = os.open(FILE, flags, 0o600, dir_fd=directory)
        size = os.fstat(self._fd).st_size
        self._is_torn = size > 0 and os.pread(self._fd, 1, size - 1) != b"\n"
        self._allowances: dict[str, _Allowance] = {}
        self._unreported: dict[str, int] = {}
        self.dropped = 0
        """How many events were left out, in all."""
        self._conceal = conceal

    def write(self, kind: str, /, **details: object) -> None:
        if kind == "exit":
            self._report_drops()
        if isinstance(command := details.get("command"), list | tuple):
            command = details["command"] = self._conceal(command)
            details.update(_clipped(command))
        source = kind
        if kind == "denied":  # The first detail says what was denied.
            source += str(details.get("call") or next(iter(details), ""))
        members = "," + jsontext.dumps(details)[1:-1] if details else ""
        self.write_encoded(kind, members, source)

    def write_encoded(self, kind: str, members: str, source: str) -> None:
        """For events that come by the thousand. Each of the JSON `members` follows a comma."""
        allowance = self._allowances.get(source)
        if allowance is None:
            allowance = self._allowances[source] = _Allowance(kind)
        line = _line(kind, members)
        if not (allowance.take(len(line)) and self._append(line)):
            self.count_lost(kind, 1)

    def count_lost(self, kind: str, count: int) -> None:
        self.dropped += count
        self._unreported[kind] = self._unreported.get(kind, 0) + count

    def _append(self, line: bytes) -> bool:
        if self._is_torn:
            line = b"\n" + line
        try:
            self._is_torn = os.write(self._fd, line) < len(line)
        except OSError:
            return False  # A full disk must not end the command that could free it.
        return not self._is_torn

    def _report_drops(self, *, is_last: bool = False) -> None:
        for kind, count in list(self._unreported.items()):
            line = _line("dropped", f',"of":"{kind}","count":{count}')
            allowance = self._allowances.setdefault("dropped", _Allowance("dropped"))
            if (is_last or allowance.take(len(line))) and self._append(line):
                del self._unreported[kind]

    def close(self) -> None:
        self._report_drops(is_last=True)
        os.close(self._fd)


def _line(kind: str, members: str) -> bytes:
    return f'{{"time":{time.time():.6f},"kind":"{kind}"{members}}}\n'.encode()


def _clipped(command: Sequence[bytes]) -> dict[str, object]:
    room, kept = LONGEST_COMMAND, []
    for word in command:
        kept.append(word[:room])
        room -= len(word) + 1
        if room < 0:
            return {"command": kept, "cut": True}
    return {}
