"""What the runtime and the supervisor share. native/runtime/wire.h describes it."""

import fcntl
import mmap
import os
import time
from struct import pack, unpack_from
from typing import NamedTuple

from chimera.errors import SetupError
from chimera.linux import abi, host

ZONE_COW, ZONE_READ_ONLY, ZONE_MASKED, ZONE_DIRECT, ZONE_PRIVATE = range(5)
ZONE_CLOSED_FILE, ZONE_CLOSED_DIRECTORY, ZONE_SYSTEM, ZONE_ABSENT, ZONE_ANCESTOR = range(5, 10)
ZONE_MASKED_READ_ONLY, ZONE_MASKED_BELOW, ZONE_MASKED_BELOW_READ_ONLY = range(10, 13)
SETTING_BROKER_CONNECT, SETTING_ONE_USER, SETTING_NO_LANDLOCK, SETTING_HANDLERS = 1, 2, 4, 8
SETTING_DENIED_CALLS, SETTING_PROGRAMS, SETTING_AUDIT = 16, 32, 64
SETTING_RELAYED, SETTING_HOSTS_NETWORK, SETTING_FILTERED_SIGNALS = 128, 256, 512
SETTING_PINNED = 1024
LIVE_SLOTS, COMMAND_SIZE, TOP_NAME_SLOTS, LOADER_SITES = 256, 32769, 256, 32
RULE_SPACE, IDENTITY_SLOTS, IDENTITY_PROBES, FILTER_SLOTS = 1048576, 65536, 16, 1024
ASK_COPY_UP, ASK_REMOVE, ASK_RENAME, ASK_REPLACE_WHITEOUT, ASK_LINK, ASK_OPEN, ASK_CHMOD = range(
    1, 8
)
ASK_CHOWN, ASK_UTIMENS, ASK_SETXATTR, ASK_REMOVEXATTR, ASK_CONNECT = range(8, 13)
ASK_FILTER, ASK_IS_GUEST, ASK_MAILBOX, ASK_DESCRIPTOR, ASK_CALL, ASK_PROGRAM = range(13, 19)
ASK_RESOLVER, ASK_BIND, ASK_LISTEN, ASK_ADDRESS = range(19, 23)
TELL_OPEN, TELL_EXEC, TELL_CONNECT, TELL_HIDDEN, TELL_SOCKET, TELL_TRANSLATIONS = range(23, 29)
SHARED_CACHE_SLOTS, SHARED_CACHE_SIGNAL, LOAD_ADDRESS_SLOTS = 512, 33, 2048
MAILBOX_OFFSET, MAILBOX_COUNT, MESSAGE_SIZE = 4194304, 4096, 131072
MESSAGE_CALL, MESSAGE_RESULT, MESSAGE_FINISH, MESSAGE_PROCEED, MESSAGE_PERFORM = range(1, 6)
MESSAGE_READ, MESSAGE_STRING, MESSAGE_WRITE, MESSAGE_DESCRIPTOR, MESSAGE_EXIT = range(6, 11)

OWN_COUNT = 6
REQUEST_HEADER_SIZE = 40
BODY_OFFSET, DATA_OFFSET = 8, 136
RESTART = -4098
_WORKSPACE_SIZE, _WANTED_BITS = 1024, 512
_HEADER = f"IIQ64s16s{_WORKSPACE_SIZE}s{_WANTED_BITS // 8}s{_WANTED_BITS // 8}sQQ"
LIVE_COUNT_OFFSET, RULES_OFFSET = 1248, 1264
FILTER_OFFSET = RULES_OFFSET + RULE_SPACE
LIVE_OFFSET, LIVE_RULE_SIZE = FILTER_OFFSET + 8 * FILTER_SLOTS, 4104
SEED_OFFSET = LIVE_OFFSET + LIVE_SLOTS * LIVE_RULE_SIZE
PIN_OFFSET, PIN_SIZE = SEED_OFFSET + 16 + 16 * SHARED_CACHE_SLOTS, 65536
CONFIG_SIZE = PIN_OFFSET + PIN_SIZE
CHANGES_OFFSET, RENAMING_OFFSET, TOPS_OFFSET = 32, 40, 48
USED_OFFSET = TOPS_OFFSET + TOP_NAME_SLOTS + 8 * (1 + LOADER_SITES)
IDENTITIES_OFFSET = USED_OFFSET + IDENTITY_SLOTS // 8
_IDENTITY_SIZE = 32
SHARED_SIZE = (
    IDENTITIES_OFFSET
    + IDENTITY_SLOTS * _IDENTITY_SIZE
    + 8 * (1 + LOAD_ADDRESS_SLOTS + SHARED_CACHE_SLOTS)
)
_RENAME_TIMEOUT = 0.25  # seconds
_NO_USER = 0xFFFFFFFF
_SEAL_SIZE = abi.F_SEAL_SHRINK | abi.F_SEAL_GROW | abi.F_SEAL_SEAL


class RuntimeRequest(NamedTuple):
    """One message from a runtime. `enum ask` says what the fields mean."""

    ask: int
    numbers: tuple[int, ...]
    path: bytes
    other: bytes
    fd: int


def parse_request(raw: bytes, fd: int) -> RuntimeRequest:
    ask, length, *numbers = unpack_from("II4q", raw)
    middle = REQUEST_HEADER_SIZE + length
    return RuntimeRequest(ask, tuple(numbers), raw[REQUEST_HEADER_SIZE:middle], raw[middle:], fd)


def handover(own: range, pipe: int, cwd: bytes) -> bytes:
    """The variable that has the runtime search for the first program: see native/runtime/exec.h."""
    numbers = (*own, 0, pipe, 0, len(cwd))
    return b"CHIMERA_RUNTIME=" + b"".join(b"%x," % number for number in numbers) + cwd


def _memory(size: int, *, with_mailboxes: bool) -> int:
    fd = host.memory_file("chimera", abi.MFD_ALLOW_SEALING)
    os.ftruncate(fd, MAILBOX_OFFSET + MAILBOX_COUNT * MESSAGE_SIZE if with_mailboxes else size)
    return fd


def make_config(
    settings: int,
    zones: dict[bytes, int],
    *,
    device: int,
    whiteout: bytes,
    abstract: bytes,
    workspace: bytes,
    wanted: frozenset[int] | None,
    denied: frozenset[int],
    filters: bytes,
) -> int:
    """A file with what the runtime is to go by. No guest may get it before `seal`."""
    rules, names = bytearray(), bytearray()
    for path in sorted(zones, key=len, reverse=True):
        encoded = path.rstrip(b"/")
        rules += pack("IHH", 8 * len(zones) + len(names), len(encoded), zones[path])
        names += encoded
    if len(rules) + len(names) > RULE_SPACE or len(workspace) >= _WORKSPACE_SIZE:
        raise SetupError("the policy's paths, or the state directory's, are too long; shorten them")
    assert len(filters) <= 8 * FILTER_SLOTS
    bits = (1 << _WANTED_BITS) - 1 if wanted is None else sum(1 << number for number in wanted)
    header = pack(
        _HEADER,
        settings,
        len(zones),
        device,
        whiteout,
        abstract,
        workspace,
        bits.to_bytes(_WANTED_BITS // 8, "little"),
        sum(1 << number for number in denied).to_bytes(_WANTED_BITS // 8, "little"),
        0,
        len(filters) // 8,
    )
    fd = _memory(CONFIG_SIZE, with_mailboxes=bool(settings & SETTING_HANDLERS))
    os.pwrite(fd, header + rules + names, 0)
    os.pwrite(fd, filters, FILTER_OFFSET)
    return fd


def add_pin(fd: int, tree: bytes, roots: tuple[bytes, ...], live: tuple[bytes, ...]) -> None:
    encoded = b"\0".join((tree, *roots, b"", *live, b"", b""))
    if len(encoded) > PIN_SIZE:
        raise SetupError("the paths of the project's ignored directories are too long; use --live")
    os.pwrite(fd, encoded, PIN_OFFSET)


def seal(fd: int) -> mmap.mmap:
    """From now on only a mapping that exists already, such as the result, can write to it."""
    mapping = mmap.mmap(fd, CONFIG_SIZE)
    fcntl.fcntl(fd, abi.F_ADD_SEALS, abi.F_SEAL_FUTURE_WRITE | _SEAL_SIZE)
    return mapping


class SharedMemory:
    """The memory that every guest can write to. What is read from it decides only a wait."""

    def __init__(self, *, with_mailboxes: bool) -> None:
        self.fd = _memory(SHARED_SIZE, with_mailboxes=with_mailboxes)
        fcntl.fcntl(self.fd, abi.F_ADD_SEALS, _SEAL_SIZE)
        self._changes = self._stuck = 0
        self._tops: set[bytes] = set()
        self._slots: dict[int, int] = {}
        self._used = bytearray(IDENTITY_SLOTS // 8)

    def await_renames(self) -> None:
        """A guest that was killed or stopped in the middle of one is waited for only once."""
        deadline = time.monotonic() + _RENAME_TIMEOUT
        while (count := unpack_from("Q", os.pread(self.fd, 8, RENAMING_OFFSET))[0]) > self._stuck:
            if time.monotonic() > deadline:
                break
            time.sleep(0.00005)
        self._stuck = count

    def count_change(self) -> None:
        """Call before a change to the tree, and again after it."""
        self._changes += 1
        os.pwrite(self.fd, pack("Q", self._changes), CHANGES_OFFSET)

    def expect(self, path: bytes) -> None:
        """Call before the tree has anything at the first name of this path."""
        top, mark = path[1:].partition(b"/")[0], 0
        if top not in self._tops:
            for byte in top:
                mark = (mark * 31 + byte) % TOP_NAME_SLOTS
            os.pwrite(self.fd, b"\1", TOPS_OFFSET + mark)
            if len(self._tops) < TOP_NAME_SLOTS:
                self._tops.add(top)

    def _slot(self, copy: int) -> int | None:
        for probe in range(IDENTITY_PROBES):
            slot = (copy + probe) % IDENTITY_SLOTS
            if self._slots.get(slot, copy) == copy:
                return slot
        return None

    def map_identity(self, copy: int, original: os.stat_result) -> None:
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

    def unmap_identity(self, copy: int) -> None:
        """The inode has lost its last name, and its number will be used again."""
        slot = self._slot(copy)
        if slot in self._slots:
            os.pwrite(self.fd, pack("I", 1), IDENTITIES_OFFSET + (slot + 1) * _IDENTITY_SIZE - 4)
