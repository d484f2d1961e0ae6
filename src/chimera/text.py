"""Names, commands and numbers as text that is safe to print and easy to read."""

import sys
from collections.abc import Iterable

_NAMED = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
_PLAIN = frozenset("abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_@%+=:,./-")


def decode(raw: bytes) -> str:
    """Lossless text for any bytes, the same in every locale."""
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def escape(text: str, keep: str = "") -> str:
    """Spell out each character that could move the cursor, restyle or reorder a terminal's text."""
    if text.isprintable():
        return text
    return "".join(
        char
        if char.isprintable() or char in keep
        else _NAMED.get(char) or "".join(f"\\x{byte:02x}" for byte in _bytes_of(char))
        for char in text
    )


def _bytes_of(char: str) -> bytes:
    return encode(char) if "\udc80" <= char <= "\udcff" else char.encode("utf-8", "surrogatepass")


def show(name: bytes | str) -> str:
    """A name on one line. Different names never look the same, so backslashes are doubled."""
    return escape((decode(name) if isinstance(name, bytes) else name).replace("\\", "\\\\"))


def quote(word: bytes | str) -> str:
    """A word that a shell reads back unchanged, and that is safe to print."""
    text = decode(word) if isinstance(word, bytes) else word
    if text and _PLAIN.issuperset(text):
        return text
    if text.isprintable():
        return "'" + text.replace("'", "'\\''") + "'"
    return "$'" + show(text).replace("'", "\\'") + "'"


def command_line(words: Iterable[bytes | str]) -> str:
    return " ".join(map(quote, words))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def some(items: list[str], most: int = 5) -> str:
    rest = len(items) - most
    return ", ".join(items[:most]) + (f" and {rest:,} more" if rest > 0 else "")


def size(amount: float) -> str:
    for unit in "BKMG":
        if amount < 1000:
            return f"{amount:.1f}{unit}" if amount < 10 and unit != "B" else f"{amount:.0f}{unit}"
        amount /= 1024
    return f"{amount:.1f}T"


def age(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{seconds // length:.0f}{unit}"
    return f"{max(seconds, 0):.0f}s"


def say(note: str) -> None:
    print(f"chimera: {note}", file=sys.stderr)
