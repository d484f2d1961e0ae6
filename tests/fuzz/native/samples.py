"""What each fuzzer starts from."""

import random
import struct

LOAD, INTERPRETER, STACK = 1, 3, 0x6474E551


def elf(*segments, kind=3, entry=0, tail=b""):
    """A segment is its type, flags, offset, address, size in the file and size in memory."""
    fields = (kind, 62, 1, entry, 64, 0, 0, 64, 56, len(segments))
    header = struct.pack("<16sHHIQQQIHHH6x", b"\x7fELF\2\1\1", *fields)
    return header + b"".join(struct.pack("<IIQQ8xQQQ", *each, 4096) for each in segments) + tail


BROKEN_PROGRAMS = {
    "cut-short": elf((LOAD, 6, 8192, 8192, 100, 200)),
    "nameless-interpreter": elf((LOAD, 5, 0, 0, 64, 64), (INTERPRETER, 4, 8, 0, 2, 2)),
}

SCRIPT_LINES = [
    b"#!/bin/echo" + b" " * 300 + b"\n",
    b"#!/bin/echo " + b"a" * 300 + b"\n",
    *(
        b"#!" + b"/bin/echo".rjust(length, b"/") + end
        for length in (252, 253, 254)
        for end in (b"\n", b" a\n", b"")
    ),
    b"#! \t/bin/echo \ta  b \t\n",
    b"#!/bin/echo a ",
    b"#!/bin/echo ",
    b"#!/bin/echo a \0 b\n",
    b"#! \n",
]


def _random(count, size):
    chance = random.Random(0)
    return [chance.randbytes(size) for _ in range(count)]


def _programs():
    for kind, base in ((2, 0x400000), (3, 0)):
        code, data = (LOAD, 5, 0, base, 288, 288), (LOAD, 6, 16, base + 4112, 100, 9000)
        others = (INTERPRETER, 4, 288, 0, 4, 4), (STACK, 7, 0, 0, 0, 0)
        yield elf(code, data, *others, kind=kind, tail=b"/ld\0")
        yield elf(data, kind=kind)


def _instructions():
    leads = ("", "0f", "0f38", "0f3a", "c5f8", "c4e279", "62f17c08", "6648", "2e" * 13)
    return [bytes.fromhex(lead) + rest for lead in leads for rest in _random(4, 12)]


SEEDS = {
    "loader": [*_programs(), *BROKEN_PROGRAMS.values()],
    "script": [*SCRIPT_LINES, b"#!./self a\n", *_programs()],
    "decoder": _instructions(),
    "filter": _random(20, 200),
    "lookup": _random(200, 96),
}
