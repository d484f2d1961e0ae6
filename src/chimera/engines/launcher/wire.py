"""The bytes that go to and come from the launcher. native/launcher/wire.h describes them."""

from struct import pack, unpack
from typing import NamedTuple

from chimera.engines import failures
from chimera.isolation.steps import OP_CALL, Step
from chimera.linux import abi

KEEPER_CHANNEL, INIT_CHANNEL = 3, 4
MAX_PASSED, MAX_COMMANDS = 64, failures.MAX_COMMANDS
REQUEST_RUN, REQUEST_FORK, REQUEST_SPAWN = 1, 2, 3
SPAWN_RELAY, SPAWN_SENTINEL, SPAWN_SESSION, SPAWN_TERMINAL = 1, 2, 4, 8
REPORT_DONE, REPORT_FAILED, REPORT_DESCRIPTOR, REPORT_STARTED = 1, 2, 3, 4
REPORT_STATUS, REPORT_HEARD, REPORT_ENDED = 5, 6, 7

REPORT_SIZE = 16
_HEADER_WORDS = 4
_STEP_WORDS = 10
_UNUSED = [(0,) * (6 - used) for used in range(7)]


class Report(NamedTuple):
    """One message from the keeper or init about a request."""

    kind: int
    id: int
    step: int
    value: int
    fd: int = -1
    pid: int = 0
    """The sender, as this process numbers it."""


def request(kind: int, request_id: int, flags: int, base: int) -> bytes:
    return pack("4I", kind, request_id, flags, base)


def report(raw: bytes, fd: int, pid: int) -> Report:
    kind, request_id, step, value = unpack("IIii", raw)
    return Report(kind, request_id, step, value, fd, pid)


def program(steps: list[Step]) -> bytes:
    """The header and the steps; then the strings and arrays; then the relocations."""
    words = [8 * _HEADER_WORDS, len(steps), 0, 0]
    start = 8 * (_HEADER_WORDS + _STEP_WORDS * len(steps))
    heap = bytearray()
    relocations: list[int] = []
    numbers = abi.SYSCALLS
    for step in steps:
        words += (
            step.op,
            numbers[step.name] if step.op == OP_CALL else 0,
            step.into,
            step.tolerate,
        )
        for arg in step.args:
            if isinstance(arg, int):
                words.append(arg)
                continue
            relocations.append(8 * len(words))
            if isinstance(arg, bytes):
                words.append(start + len(heap))
                heap += arg
                heap += bytes(8 - len(heap) % 8)
            else:
                words.append(_array(arg, start, heap, relocations))
        words += _UNUSED[len(step.args)]
    words[2:4] = start + len(heap), len(relocations)
    return pack(f"{len(words)}q", *words) + heap + pack(f"{len(relocations)}q", *relocations)


def _array(
    items: tuple[int | bytes, ...], start: int, heap: bytearray, relocations: list[int]
) -> int:
    values: list[int] = []
    strings, pointers = [], []
    position = start + len(heap)
    for item in items:
        if isinstance(item, bytes):
            pointers.append(8 * len(values))
            values.append(position)
            strings.append(item)
            position += len(item) + 1
        else:
            values.append(item)
    heap += b"\0".join(strings)
    heap += bytes(8 - len(heap) % 8)
    position = start + len(heap)
    relocations += [position + offset for offset in pointers]
    heap += pack(f"{len(values)}q", *values)
    return position
