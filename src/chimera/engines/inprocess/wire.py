"""What the runtime and the supervisor share. native/runtime/wire.h describes it."""

from __future__ import annotations

import fcntl
import os
from _struct import pack, unpack_from

from chimera.errors import SetupError
from chimera.record import Record

ZONE_COW, ZONE_READ_ONLY, ZONE_MASKED, ZONE_DIRECT, ZONE_PRIVATE = range(5)
ZONE_CLOSED_FILE, ZONE_CLOSED_FOLDER = 5, 6
SETTING_BROKER_CONNECT, SETTING_ONE_USER = 1, 2
RULE_SPACE, IDENTITY_SLOTS, IDENTITY_PROBES = 1048576, 65536, 16
ASK_COPY_UP, ASK_REMOVE, ASK_RENAME, ASK_PLACE, ASK_LINK, ASK_OPEN, ASK_CHMOD = range(1, 8)
ASK_CHOWN, ASK_UTIMENS, ASK_SETXATTR, ASK_REMOVEXATTR, ASK_CONNECT, ASK_START_FAILED = range(8, 14)

OWN_COUNT = 4
QUESTION_SIZE = 40
_WORKSPACE_ROOM = 1024
_HEADER = f"IIQ8x64s16s{_WORKSPACE_ROOM}s"
USED_OFFSET = 1128
RULES_OFFSET = USED_OFFSET + IDENTITY_SLOTS // 8
IDENTITIES_OFFSET = RULES_OFFSET + RULE_SPACE
_IDENTITY_SIZE = 32
SHARED_SIZE = IDENTITIES_OFFSET + IDENTITY_SLOTS * _IDENTITY_SIZE
_NO_USER = 0xFFFFFFFF


class Question(Record):
    ask: int
    numbers: tuple[int, ...]
    path: bytes
    other: bytes
    fd: int


def question(raw: bytes, fd: int) -> Question:
    ask, length, *numbers = unpack_from("II4q", raw)
    middle = QUESTION_SIZE + length
    return Question(ask, tuple(numbers), raw[QUESTION_SIZE:middle], raw[middle:], fd)


def handover(own: range, cwd: bytes) -> bytes:
    """The variable that has the runtime search for the first program: see native/runtime/exec.h."""
    numbers = (*own, 0, 0, 0, len(cwd))
    return b"CHIMERA_RUNTIME=" + b"".join(b"%x," % number for number in numbers) + cwd


class Shared:
    """The memory that every guest maps. It is only ever written from here, never read."""

    def __init__(
        self,
        settings: int,
        zones: dict[bytes, int],
        *,
        device: int,
        whiteout: bytes,
        abstract: bytes,
        workspace: bytes,
    ) -> None:
        rules, names = bytearray(), bytearray()
        for path in sorted(zones, key=len, reverse=True):
            spelled = path.rstrip(b"/")
            rules += pack("IHH", 8 * len(zones) + len(names), len(spelled), zones[path])
            names += spelled
        if len(rules) + len(names) > RULE_SPACE or len(workspace) >= _WORKSPACE_ROOM:
            raise SetupError(
                "the policy's paths, or the state folder's, are too long; shorten them"
            )
        self.fd = os.memfd_create("chimera", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, SHARED_SIZE)
        fcntl.fcntl(
            self.fd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
        )
        os.pwrite(
            self.fd, pack(_HEADER, settings, len(zones), device, whiteout, abstract, workspace), 0
        )
        os.pwrite(self.fd, rules + names, RULES_OFFSET)
        self._slots: dict[int, int] = {}
        self._used = bytearray(IDENTITY_SLOTS // 8)

    def _slot(self, copy: int) -> int | None:
        for probe in range(IDENTITY_PROBES):
            slot = (copy + probe) % IDENTITY_SLOTS
            if self._slots.get(slot, copy) == copy:
                return slot
        return None

    def disguise(self, copy: int, original: os.stat_result) -> None:
        """Have the inode `copy` look like the original. In a crowded table it may not."""
        slot = self._slot(copy)
        if slot is None:
            return
        owner = _NO_USER if os.geteuid() in (0, original.st_uid) else original.st_uid
        entry = pack("QQQII", copy, original.st_ino, original.st_dev, owner, 0)
        os.pwrite(self.fd, entry, IDENTITIES_OFFSET + slot * _IDENTITY_SIZE)
        self._slots[slot] = copy
        self._used[slot // 8] |= 1 << slot % 8
        os.pwrite(self.fd, self._used[slot // 8 : slot // 8 + 1], USED_OFFSET + slot // 8)

    def retire(self, copy: int) -> None:
        """The inode has lost its last name, and its number will be used again."""
        slot = self._slot(copy)
        if slot in self._slots:
            os.pwrite(self.fd, pack("I", 1), IDENTITIES_OFFSET + (slot + 1) * _IDENTITY_SIZE - 4)
