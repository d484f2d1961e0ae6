"""Sizes, counts and names of system calls, as people write them.

Paths, SRC:DEST, patterns and variables, as people write them.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import abi

# Below these no program starts, so the unit has probably been forgotten.
_LEAST = {"mem": 4 << 20, "disk": 64 << 10, "io_rbps": 4 << 10, "io_wbps": 4 << 10}
_LEAST_CPU, _MAX_CPU = 0.01, 65536  # A cgroup's least quota is 1 ms in 100.
_MAX_PIDS = 1 << 22  # the kernel's PID_MAX_LIMIT
_MAX_DIGITS = 30


def flag(name: str) -> str:
    return "--" + name.rstrip("_").replace("_", "-")


def quote(value: Any) -> str:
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
        if digits.isascii() and digits.isdigit() and len(digits) <= _MAX_DIGITS:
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
            f"{flag(name)} takes a size such as 512M or 1.5G{share}, not {quote(value)}"
        )
    if amount < _LEAST[name]:
        raise UsageError(
            f"{flag(name)} {quote(value)} is {text.count(int(amount), 'byte')}, too little to "
            f"run anything; give at least {text.size(_LEAST[name]).replace('.0', '')}, with a unit"
        )
    return int(amount)


def processors(value: Any) -> float:
    amount = _number(value)
    if not _LEAST_CPU <= amount <= _MAX_CPU:
        raise UsageError(
            f"--cpu takes a number of processors from {_LEAST_CPU} to {_MAX_CPU:,}, such as 2 or "
            f"0.5, not {quote(value)}"
        )
    return float(amount)


def processes(value: Any) -> int:
    amount = _number(value)
    if not 1 <= amount <= _MAX_PIDS or amount != int(amount):
        raise UsageError(f"--pids takes a whole number from 1 to {_MAX_PIDS:,}, not {quote(value)}")
    return int(amount)


def calls(name: str, lists: list[Any]) -> tuple[str, ...]:
    """A call that only the other architecture has is left out, so one profile serves both."""
    found: dict[str, None] = {}
    for item in lists:
        words = item.replace(",", " ").lower().split() if isinstance(item, str) else []
        if not words:
            raise UsageError(
                f"{flag(name)} takes names of system calls such as ptrace, not {quote(item)}"
            )
        for word in words:
            if word in abi.SYSCALLS:
                found[word] = None
            elif not _is_known_elsewhere(word):
                near = nearest(word, abi.SYSCALLS)
                hint = f"did you mean {near}?" if near else "`man 2 syscalls` lists them"
                raise UsageError(f"{flag(name)}: there is no system call {quote(word)}; {hint}")
    return tuple(found)


def _is_known_elsewhere(call: str) -> bool:
    from chimera.linux import syscalls_aarch64, syscalls_x86_64

    return call in syscalls_x86_64.NUMBERS or call in syscalls_aarch64.NUMBERS


MAX_VALUES = 10_000
_PATH_MAX = 4096
_WILDCARDS = frozenset(b"*?[")


def several(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    if hasattr(value, "items") or not hasattr(value, "__iter__"):
        raise UsageError(f"{flag(name)} takes a string or a list of them, not {quote(value)}")
    items = [item for item, _ in zip(value, range(MAX_VALUES + 1), strict=False)]
    if len(items) > MAX_VALUES:
        raise UsageError(f"{flag(name)} takes at most {MAX_VALUES:,} values")
    return items


def as_bytes(name: str, value: Any) -> bytes:
    try:
        raw = os.fsencode(value)
    except UnicodeError:
        raise UsageError(
            f"{flag(name)}: this locale's encoding cannot spell {quote(value)}; use a UTF-8 one"
        ) from None
    except TypeError:
        raise UsageError(f"{flag(name)} takes strings, not {quote(value)}") from None
    if b"\0" in raw:
        raise UsageError(f"a value of {flag(name)} holds a NUL byte")
    return raw


def expand_user(raw: bytes) -> bytes:
    """Given bytes, Python 3.11's own fails on a `~name` that is not ASCII."""
    return os.fsencode(os.path.expanduser(os.fsdecode(raw)))


def path(name: str, value: Any, cwd: bytes, home: bytes) -> bytes:
    """Absolute. A `..` stays, since only the disk knows where it leads."""
    raw = as_bytes(name, value)
    if not raw:
        raise UsageError(f"{flag(name)} got an empty path; is a shell variable unset?")
    if len(raw) >= _PATH_MAX:
        raise UsageError(f"{flag(name)} takes paths of under {_PATH_MAX:,} bytes")
    raw = home + raw[1:] if raw == b"~" or raw.startswith(b"~/") else expand_user(raw)
    parts = os.path.join(cwd, raw).split(b"/")
    return b"/" + b"/".join(part for part in parts if part not in (b"", b"."))


def mapping(name: str, value: Any, cwd: bytes, home: bytes) -> tuple[bytes, bytes]:
    """SRC and DEST, which are equal for a plain path. No look at the disk decides which it is.

    A colon divides them only before an absolute path, and not after a backslash.
    """
    raw = as_bytes(name, value)
    sides = [raw]
    if not isinstance(value, os.PathLike):
        sides = []
        for piece in raw.replace(b"\\:", b"\0").split(b":"):
            if not sides or piece.startswith((b"/", b"~/")) or piece == b"~":
                sides.append(piece)
            else:
                sides[-1] += b":" + piece
        if len(sides) > 2:
            raise UsageError(
                f"{flag(name)} {quote(raw)} has more than one SRC:DEST; write \\: for a colon "
                "that ends a directory's name"
            )
        if len(sides) == 2 and sides[1].endswith((b":ro", b":rw")):
            raise UsageError(
                f"{flag(name)} {quote(raw)}: the option says how it is shown, --ro or --rw; "
                f"leave out {text.decode(sides[1][-3:])}"
            )
        sides = [side.replace(b"\0", b":") for side in sides]
    source = path(name, sides[0], cwd, home)
    return source, source if len(sides) == 1 else paths.normal(path(name, sides[1], cwd, home))


def has_wildcard(name: bytes) -> bool:
    return not _WILDCARDS.isdisjoint(name)


def pattern(value: Any, cwd: bytes, home: bytes) -> tuple[bytes, bytes] | None:
    """A directory and a pattern below it, if this --hide is one. See `hiding.patterns.pin`."""
    raw = as_bytes("hide", value)
    if isinstance(value, os.PathLike) or not has_wildcard(raw):
        return None
    path("hide", raw, cwd, home)
    parts = raw.split(b"/")
    first = next(index for index, part in enumerate(parts) if has_wildcard(part))
    rest = [part for part in parts[first:] if part not in (b"", b".")]
    if b".." in rest:
        raise UsageError(f"--hide {quote(raw)}: `..` cannot follow a wildcard; leave it out")
    top = path("hide", b"/".join(parts[:first]) + b"/", cwd, home) if first else cwd
    return top, b"./" * bool(first) + b"/".join(rest)


def variables(value: Any) -> tuple[bytes, ...]:
    if hasattr(value, "items"):
        entries = [
            as_bytes("env", name) + (b"" if item is None else b"=" + as_bytes("env", item))
            for name, item in several("env", value.items())
        ]
    else:
        entries = [as_bytes("env", item) for item in several("env", value)]
    if not all(entry.partition(b"=")[0] for entry in entries):
        raise UsageError("--env takes NAME or NAME=VALUE, and the name is missing")
    return tuple(entries)
