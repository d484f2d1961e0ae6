"""Reads the values of options as people write them: amounts, names, paths and variables.

Most functions take the option's name first, for their errors.
"""

import os
from collections.abc import Iterable
from itertools import islice
from typing import Any

from chimera import paths, text
from chimera.errors import UsageError
from chimera.linux import abi

MAX_VALUES = 10_000
_PATH_MAX = 4096
_MAX_PHRASE = 16384
_WILDCARDS = frozenset(b"*?[")
_MIN_CPU, _MAX_CPU = 0.01, 65536  # A cgroup's least quota is 1 ms in 100.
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


def switch(name: str, value: Any) -> bool:
    if not isinstance(value, int) or value not in (0, 1):
        raise UsageError(f"{flag(name)} takes true or false, without quotes, not {quote(value)}")
    return bool(value)


def choice(name: str, value: Any, choices: tuple[str, ...]) -> str:
    word = value.strip().lower() if isinstance(value, str) else ""
    if word not in choices:
        raise UsageError(f"{flag(name)} takes {' or '.join(choices)}, not {quote(value)}")
    return word


def phrase(name: str, value: Any) -> str:
    words = value.strip() if isinstance(value, str) else ""
    if not words or "\0" in words or len(words) > _MAX_PHRASE:
        raise UsageError(
            f"{flag(name)} takes a text of up to {_MAX_PHRASE:,} characters, not {quote(value)}"
        )
    return words


def seconds(value: Any, flag: str = "--timeout") -> float:
    try:
        word = str(value).strip().lower()
        unit = {"s": 1, "m": 60, "h": 3600, "d": 86400}.get(word[-1:])
        amount = float(word[:-1]) * unit if unit else float(word)
    except ValueError:
        amount = 0
    if not 0 < amount < 1e9:
        raise UsageError(
            f"{flag} takes a positive time such as 600, 90s or 10m, not {quote(value)}"
        )
    return amount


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


def size(name: str, value: Any, least: int, is_rate: bool, is_memory: bool) -> int:
    """K, KB and KiB are all 1,024 bytes, in either case."""
    amount = _number(value)
    if isinstance(value, str):
        word = value.strip().upper()
        word = word.removesuffix("/S") if is_rate else word
        number = word.rstrip("KMGTIB%")
        unit, amount = word[len(number) :], _number(number)
        if unit == "%" and is_memory and amount <= 100:
            amount *= os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 100
        elif unit and unit[0] in "KMGT" and unit[1:] in ("", "B", "IB"):
            amount *= 1024 ** ("KMGT".index(unit[0]) + 1)
        elif unit not in ("", "B"):
            amount = 0
    if not 0 < amount < 1 << 63:
        share = ", or a share of the machine's such as 60%" if is_memory else ""
        raise UsageError(
            f"{flag(name)} takes a size such as 512M or 1.5G{share}, not {quote(value)}"
        )
    if amount < least:
        raise UsageError(
            f"{flag(name)} {quote(value)} is {text.count(int(amount), 'byte')}, too little to "
            f"run anything; give at least {text.size(least).replace('.0', '')}, with a unit"
        )
    return int(amount)


def processors(name: str, value: Any) -> float:
    amount = _number(value)
    if not _MIN_CPU <= amount <= _MAX_CPU:
        raise UsageError(
            f"{flag(name)} takes a number of processors from {_MIN_CPU} to {_MAX_CPU:,}, "
            f"such as 2 or 0.5, not {quote(value)}"
        )
    return float(amount)


def count(name: str, value: Any) -> int:
    amount = _number(value)
    if not 1 <= amount <= _MAX_PIDS or amount != int(amount):
        raise UsageError(
            f"{flag(name)} takes a whole number from 1 to {_MAX_PIDS:,}, not {quote(value)}"
        )
    return int(amount)


def syscalls(name: str, lists: list[Any]) -> tuple[str, ...]:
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


def several(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    if hasattr(value, "items") or not hasattr(value, "__iter__"):
        raise UsageError(f"{flag(name)} takes a string or a list of them, not {quote(value)}")
    items = list(islice(value, MAX_VALUES + 1))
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
    """A directory and a pattern below it, if this --hide is one. See `patterns.anchor`."""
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
    return top, b"/".join([b".", *rest] if first else rest)


def variables(name: str, value: Any) -> tuple[bytes, ...]:
    if hasattr(value, "items"):
        entries = [
            as_bytes(name, key) + (b"" if item is None else b"=" + as_bytes(name, item))
            for key, item in several(name, value.items())
        ]
    else:
        entries = [as_bytes(name, item) for item in several(name, value)]
    if not all(entry.partition(b"=")[0] for entry in entries):
        raise UsageError(f"{flag(name)} takes NAME or NAME=VALUE, and the name is missing")
    return tuple(entries)


def is_name(name: str) -> bool:
    plain = name.replace("-", "").replace("_", "").replace(".", "")
    return name.isascii() and plain.isalnum() and name[0].isalnum() and len(name) <= 64


def is_id(word: str) -> bool:
    return len(word) == 8 and not word.strip("0123456789abcdef")


def check_name(name: Any) -> str:
    if not isinstance(name, str) or not is_name(name):
        raise UsageError(
            f"{text.quote(str(name))} cannot be a name: use up to 64 letters, digits, '.', '_' "
            "and '-', starting with a letter or digit"
        )
    if is_id(name):
        raise UsageError(f"the name {name} looks like a workspace id; choose another")
    return name
