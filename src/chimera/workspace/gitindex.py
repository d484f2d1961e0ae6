"""A git index without its cached stat data: see gitformat-index(5)."""

from __future__ import annotations

import struct

# Extensions that only speed git up.
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")
EXTENDED = 0x4000
HASH_SIZES = (20, 32)
MALFORMED = (ValueError, IndexError, struct.error)

Span = tuple[int, int, int]
"""Where an entry starts, where its name starts, and where that ends, after its NUL."""


def is_index(path: bytes) -> bool:
    if not path.endswith(b"/index"):
        return False
    _, found, inner = path.rpartition(b"/.git/")
    return bool(found) and (inner == b"index" or inner.startswith((b"worktrees/", b"modules/")))


def essence(content: bytes) -> bytes:
    """The same for indexes that stage the same things. What is no index is its own essence."""
    for hash_size in HASH_SIZES:
        try:
            return _parse(content, hash_size)
        except MALFORMED:
            continue
    return b"raw " + content


def spans(content: bytes, hash_size: int) -> tuple[int, list[Span], list[tuple[bytes, bytes]]]:
    """The version, where the entries lie, and the extensions. Raises one of MALFORMED."""
    signature, version, count = struct.unpack_from(">4sII", content)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    entries, extensions = [], []
    start = 12
    for _ in range(count):
        name = start + 42 + hash_size
        (flags,) = struct.unpack_from(">H", content, name - 2)
        if flags & EXTENDED:
            name += 2
        if version == 4:
            last = name
            while content[last] & 0x80:  # how much of the previous name to drop
                last += 1
            end = following = content.index(b"\0", last + 1) + 1
        else:
            end = content.index(b"\0", name) + 1
            if min(end - 1 - name, 0xFFF) != flags & 0xFFF:
                raise ValueError
            following = end + (start - end) % 8
        entries.append((start, name, end))
        start = following
    while start < len(content) - hash_size:
        extension, length = struct.unpack_from(">4sI", content, start)
        extensions.append((extension, content[start : start + 8 + length]))
        start += 8 + length
    if start != len(content) - hash_size:
        raise ValueError
    return version, entries, extensions


def _parse(content: bytes, hash_size: int) -> bytes:
    version, entries, extensions = spans(content, hash_size)
    kept = bytearray(b"index %d " % (version == 4))
    for start, _, end in entries:
        kept += content[start + 24 : start + 28] + content[start + 40 : end]
    return bytes(kept) + b"".join(whole for name, whole in extensions if name not in _CACHES)
