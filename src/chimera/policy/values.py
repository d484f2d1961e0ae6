"""Sizes, counts and names of system calls, as people write them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from chimera import text
from chimera.errors import UsageError
from chimera.linux import abi

# Below these no program starts, so the unit has probably been forgotten.
_LEAST = {"mem": 4 << 20, "disk": 64 << 10, "io_rbps": 4 << 10, "io_wbps": 4 << 10}
_LEAST_CPU, _MOST_CPU = 0.01, 65536  # A cgroup's least quota is 1 ms in 100.
_MOST_PIDS = 1 << 22  # the kernel's PID_MAX_LIMIT
_MOST_DIGITS = 30


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def spelled(value: Any) -> str:
    """A value for an error message, however long or odd."""
    if isinstance(value, int) and value.bit_length() > 128:
        return "a number that large"
    word = text.decode(value) if isinstance(value, bytes) else str(value)
    return text.quote(word if len(word) <= 80 else word[:77] + "...")


def nearest(word: str, known: Iterable[str]) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word[:80].lower(), list(known), 1, 0.6)), None)


def _number(value: Any) -> float:
    """NaN, which fails every comparison, for all but a plain decimal number."""
    if isinstance(value, str):
        value = value.strip()
        digits = value.replace(".", "", 1)
        if digits.isascii() and digits.isdigit() and len(digits) <= _MOST_DIGITS:
            return float(value) if "." in value else int(value)
    elif isinstance(value, int | float) and not isinstance(value, bool):
        return value
    return float("nan")


def size(name: str, value: Any) -> int:
    """K, KB and KiB are all 1,024 bytes, in either case."""
    amount = _number(value)
    if isinstance(value, str):
        word = value.strip().upper()
        word = word.removesuffix("/S") if name.startswith("io_") else word
        number = word.rstrip("KMGTIB%")
        unit, amount = word[len(number) :], _number(number)
        if unit == "%" and name == "mem" and amount <= 100:
            amount *= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 100
        elif unit and unit[0] in "KMGT" and unit[1:] in ("", "B", "IB"):
            amount *= 1024 ** ("KMGT".index(unit[0]) + 1)
        elif unit not in ("", "B"):
            amount = 0
    if not 0 < amount < 1 << 63:
        share = ", or a share of the machine's such as 60%" * (name == "mem")
        raise UsageError(
            f"{flag(name)} takes a size such as 512M or 1.5G{share}, not {spelled(value)}"
        )
    if amount < _LEAST[name]:
        raise UsageError(
            f"{flag(name)} {spelled(value)} is {text.count(int(amount), 'byte')}, too little to "
            f"run anything; give at least {text.size(_LEAST[name]).replace('.0', '')}, with a unit"
        )
    return int(amount)


def processors(value: Any) -> float:
    amount = _number(value)
    if not _LEAST_CPU <= amount <= _MOST_CPU:
        raise UsageError(
            f"--cpu takes a number of processors from {_LEAST_CPU} to {_MOST_CPU:,}, such as 2 or "
            f"0.5, not {spelled(value)}"
        )
    return float(amount)


def processes(value: Any) -> int:
    amount = _number(value)
    if not 1 <= amount <= _MOST_PIDS or amount != int(amount):
        raise UsageError(
            f"--pids takes a whole number from 1 to {_MOST_PIDS:,}, not {spelled(value)}"
        )
    return int(amount)


def calls(name: str, lists: list[Any]) -> tuple[str, ...]:
    """A call that only the other architecture has is left out, so one profile serves both."""
    found: dict[str, None] = {}
    for item in lists:
        words = item.replace(",", " ").lower().split() if isinstance(item, str) else []
        if not words:
            raise UsageError(
                f"{flag(name)} takes names of system calls such as ptrace, not {spelled(item)}"
            )
        for word in words:
            if word in abi.SYSCALLS:
                found[word] = None
            elif not _is_known_elsewhere(word):
                near = nearest(word, abi.SYSCALLS)
                way_out = f"did you mean {near}?" if near else "`man 2 syscalls` lists them"
                raise UsageError(
                    f"{flag(name)}: there is no system call {spelled(word)}; {way_out}"
                )
    return tuple(found)


def _is_known_elsewhere(call: str) -> bool:
    from chimera.linux import syscalls_aarch64, syscalls_x86_64

    return call in syscalls_x86_64.NUMBERS or call in syscalls_aarch64.NUMBERS
