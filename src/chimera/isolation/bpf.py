"""Assembles a seccomp program as a binary search over system call numbers."""

from collections.abc import Mapping
from struct import pack
from typing import NamedTuple

KILL = 0x80000000
ERRNO = 0x00050000
NOTIFY = 0x7FC00000
ALLOW = 0x7FFF0000

LOAD, AND, RETURN = 0x20, 0x54, 0x06
JUMP, IF_EQUAL, IF_AT_LEAST, IF_ANY_BIT = 0x05, 0x15, 0x35, 0x45
_NUMBER, _ARCH, _ARGUMENTS = 0, 4, 16


class Case(NamedTuple):
    """A verdict for calls in which each argument, under its mask, has one of some values.

    Only an argument's low half is looked at. The kernel ignores the high half of an int, so a
    test of all 64 bits could be dodged by setting it.
    """

    verdict: int
    tests: tuple[tuple[int, int, tuple[int, ...] | None], ...] = ()
    """Each is (index, mask, values). With None for the values, any bit of the mask matches."""


def verdict(cases: list[Case], args: tuple[int, ...]) -> int:
    """What the assembled cases say to these arguments."""
    for case in cases:
        if all(
            args[index] & mask if values is None else args[index] & mask in values
            for index, mask, values in case.tests
        ):
            return case.verdict
    return ALLOW


def _op(code: int, operand: int, yes: int = 0, no: int = 0) -> bytes:
    return pack("HBBI", code, yes, no, operand)


def _case(case: Case) -> bytes:
    """Returns the verdict, or falls through."""
    code = _op(RETURN, case.verdict)
    for index, mask, values in reversed(case.tests):
        skip = len(code) // 8
        if values is None:
            test = _op(IF_ANY_BIT, mask, no=skip)
        else:
            test = _op(AND, mask)
            for left, value in zip(range(len(values) - 1, -1, -1), values, strict=True):
                test += _op(IF_EQUAL, value, yes=left, no=0 if left else skip)
        code = _op(LOAD, _ARGUMENTS + 8 * index) + test + code
    return code


def _search(spans: list[tuple[int, bytes]]) -> bytes:
    """Each span is the lowest number that it covers, and its code."""
    if len(spans) == 1:
        return spans[0][1]
    middle = len(spans) // 2
    lower, upper = _search(spans[:middle]), _search(spans[middle:])
    pivot, distance = spans[middle][0], len(lower) // 8
    if distance < 256:
        return _op(IF_AT_LEAST, pivot, yes=distance) + lower + upper
    return _op(IF_AT_LEAST, pivot, no=1) + _op(JUMP, distance) + lower + upper


def assemble(arch: int, known: set[int], rules: Mapping[int, list[Case]], unknown: int) -> bytes:
    """Known calls that no case matches are allowed. A call of another ABI kills its process."""
    allow, refuse = _op(RETURN, ALLOW), _op(RETURN, unknown)
    spans: list[tuple[int, bytes]] = []
    for number in range(max(known) + 2):
        code = allow if number in known else refuse
        if number in rules:
            cases = rules[number]
            code = b"".join(map(_case, cases)) + (allow if cases[-1].tests else b"")
        if not spans or spans[-1][1] != code:
            spans.append((number, code))
    check = _op(LOAD, _ARCH) + _op(IF_EQUAL, arch, yes=1) + _op(RETURN, KILL)
    return check + _op(LOAD, _NUMBER) + _search(spans)
