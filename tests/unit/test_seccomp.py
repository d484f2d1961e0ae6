"""The assembled seccomp program, run by a small interpreter for both architectures."""

import errno
import random
import struct

import pytest

from chimera.isolation import bpf, seccomp
from chimera.linux import syscalls_aarch64, syscalls_x86_64

# From linux/audit.h and linux/seccomp.h, and on purpose not from the code under test.
X86_64, AARCH64, I386, ARM = 0xC000003E, 0xC00000B7, 0x40000003, 0x40000028
KILL, NOTIFY, ALLOW = 0x80000000, 0x7FC00000, 0x7FFF0000
EPERM, ENOSYS = 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS
TABLES = {X86_64: syscalls_x86_64.NUMBERS, AARCH64: syscalls_aarch64.NUMBERS}
HIGH = 0xFFFFFFFF << 32


def interpret(program, arch, number, *args):
    """The verdict, and how many instructions it took."""
    data = struct.pack("<IIQ6Q", number, arch, 0, *args, *[0] * (6 - len(args)))
    accumulator = position = steps = 0
    while True:
        code, yes, no, operand = struct.unpack_from("<HBBI", program, 8 * position)
        position, steps = position + 1, steps + 1
        if code == 0x06:
            return operand, steps
        if code == 0x20:
            (accumulator,) = struct.unpack_from("<I", data, operand)
        elif code == 0x54:
            accumulator &= operand
        elif code == 0x05:
            position += operand
        else:
            tests = {
                0x15: accumulator == operand,
                0x35: accumulator >= operand,
                0x45: accumulator & operand,
            }
            position += yes if tests[code] else no


@pytest.fixture(params=TABLES, ids=["x86_64", "aarch64"])
def arch(request):
    return request.param


def assembled(arch, trapped=(), *, listening=False, unix_sockets=False):
    table = seccomp.rules(trapped, listening=listening, unix_sockets=unix_sockets)
    return seccomp.program(table, arch, TABLES[arch])


@pytest.mark.parametrize("listening", [False, True])
def test_every_number_gets_its_verdict_in_few_steps(arch, listening):
    program = assembled(arch, ("renameat2",), listening=listening)
    refused = {name for names in seccomp.REFUSED.values() for name in names}
    names = {number: name for name, number in TABLES[arch].items()}
    for number in (*range(1100), 0x40000000, 0x40000001, 0x7FFFFFFF, 0xFFFFFFFF):
        name = names.get(number)
        if name in (None, "clone3"):
            expected = ENOSYS
        elif name in refused:
            expected = NOTIFY if listening else EPERM
        else:
            expected = NOTIFY if listening and name in ("renameat2", "fallocate") else ALLOW
        verdict, steps = interpret(program, arch, number)
        assert verdict == expected, name
        assert steps <= 30


def test_every_refused_name_is_a_system_call():
    assert {name for names in seccomp.REFUSED.values() for name in names} <= set(TABLES[X86_64])


def test_another_architecture_is_killed(arch):
    for other in {I386, ARM, X86_64, AARCH64} - {arch}:
        assert interpret(assembled(arch), other, 1)[0] == KILL


NAMESPACES = (0x20000, 0x2000000, 0x4000000, 0x8000000, 0x10000000, 0x20000000, 0x40000000)


@pytest.mark.parametrize(
    ("name", "args", "verdict"),
    [
        *[(name, [flag | 17], EPERM) for name in ("clone", "unshare") for flag in NAMESPACES],
        ("unshare", [0x80], EPERM),
        ("unshare", [0x400], ALLOW),
        ("clone", [0x3D0F00], ALLOW),
        ("ioctl", [0, 0x5412], EPERM),
        ("ioctl", [0, 0x5412 | HIGH], EPERM),
        ("ioctl", [0, 0x541C], EPERM),
        ("ioctl", [0x5412, 0x5401], ALLOW),
        ("socket", [40 | HIGH, 1], EPERM),
        ("socket", [2, 1], ALLOW),
        ("socket", [1 | HIGH, 1], EPERM),
        ("socketpair", [1, 1 | 0x80000], ALLOW),
        ("socketpair", [1, 2 | 0x80000], EPERM),
        ("socketpair", [1, 3], EPERM),
    ],
)
def test_arguments(arch, name, args, verdict):
    program = assembled(arch, unix_sockets=True)
    assert interpret(program, arch, TABLES[arch][name], *args)[0] == verdict


def test_jumps_too_long_for_one_byte():
    numbers = random.Random(1).sample(range(2000), 900)
    rules = {n: [bpf.Case(bpf.ERRNO | n, ((2, 0xFF, (n & 0xFF,)),))] for n in numbers[:400]}
    program = bpf.assemble(X86_64, set(numbers), rules, ENOSYS)
    for number in range(2010):
        otherwise = ALLOW if number in numbers else ENOSYS
        matching = bpf.ERRNO | number if number in rules else otherwise
        assert interpret(program, X86_64, number, 0, 0, number)[0] == matching
        assert interpret(program, X86_64, number, 0, 0, number + 1)[0] == otherwise
