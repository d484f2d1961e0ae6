"""Paths, SRC:DEST, patterns and variables, as people write them."""

from __future__ import annotations

import os
from typing import Any

from chimera import paths, text
from chimera.errors import UsageError
from chimera.policy.values import flag, spelled

MOST_VALUES = 10_000
_PATH_MAX = 4096
_WILDCARDS = frozenset(b"*?[")


def several(name: str, value: Any) -> list[Any]:
    if isinstance(value, str | bytes | os.PathLike):
        return [value]
    if hasattr(value, "items") or not hasattr(value, "__iter__"):
        raise UsageError(f"{flag(name)} takes a string or a list of them, not {spelled(value)}")
    items = [item for item, _ in zip(value, range(MOST_VALUES + 1), strict=False)]
    if len(items) > MOST_VALUES:
        raise UsageError(f"{flag(name)} takes at most {MOST_VALUES:,} values")
    return items


def as_bytes(name: str, value: Any) -> bytes:
    try:
        raw = os.fsencode(value)
    except UnicodeError:
        raise UsageError(
            f"{flag(name)}: this locale's encoding cannot spell {spelled(value)}; use a UTF-8 one"
        ) from None
    except TypeError:
        raise UsageError(f"{flag(name)} takes strings, not {spelled(value)}") from None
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
                f"{flag(name)} {spelled(raw)} has more than one SRC:DEST; write \\: for a colon "
                "that ends a folder's name"
            )
        if len(sides) == 2 and sides[1].endswith((b":ro", b":rw")):
            raise UsageError(
                f"{flag(name)} {spelled(raw)}: the option says how it is shown, --ro or --rw; "
                f"leave out {text.decode(sides[1][-3:])}"
            )
        sides = [side.replace(b"\0", b":") for side in sides]
    source = path(name, sides[0], cwd, home)
    return source, source if len(sides) == 1 else paths.normal(path(name, sides[1], cwd, home))


def has_wildcard(name: bytes) -> bool:
    return not _WILDCARDS.isdisjoint(name)


def pattern(value: Any, cwd: bytes, home: bytes) -> tuple[bytes, bytes] | None:
    """A folder and a pattern below it, if this --hide is one. See `hiding.patterns.pin`."""
    raw = as_bytes("hide", value)
    if isinstance(value, os.PathLike) or not has_wildcard(raw):
        return None
    path("hide", raw, cwd, home)
    parts = raw.split(b"/")
    first = next(index for index, part in enumerate(parts) if has_wildcard(part))
    rest = [part for part in parts[first:] if part not in (b"", b".")]
    if b".." in rest:
        raise UsageError(f"--hide {spelled(raw)}: `..` cannot follow a wildcard; leave it out")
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
