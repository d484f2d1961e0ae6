"""A git index without its cached stat data: see gitformat-index(5)."""

from __future__ import annotations

import struct

# Extensions that only speed git up.
_CACHES = (b"TREE", b"UNTR", b"FSMN", b"EOIE", b"IEOT")
_EXTENDED = 0x4000


def is_index(path: bytes) -> bool:
    if not path.endswith(b"/index"):
        return False
    _, found, inner = path.rpartition(b"/.git/")
    return bool(found) and (inner == b"index" or inner.startswith((b"worktrees/", b"modules/")))


def essence(content: bytes) -> bytes:
    """The same for indexes that stage the same things. What is no index is its own essence."""
    for hash_size in (20, 32):
        try:
            return _parse(content, hash_size)
        except (ValueError, IndexError, struct.error):
            continue
    return b"raw " + content


def _parse(content: bytes, hash_size: int) -> bytes:
    signature, version, count = struct.unpack_from(">4sII", content)
    if signature != b"DIRC" or version not in (2, 3, 4):
        raise ValueError
    kept = bytearray(b"index %d " % (version == 4))
    start = 12
    for _ in range(count):
        name = start + 42 + hash_size
        (flags,) = struct.unpack_from(">H", content, name - 2)
        if flags & _EXTENDED:
            name += 2
        if version == 4:
            while content[name] & 0x80:  # how much of the previous name to drop
                name += 1
            end = following = content.index(b"\0", name + 1) + 1
        else:
            end = content.index(b"\0", name) + 1
            if min(end - 1 - name, 0xFFF) != flags & 0xFFF:
                raise ValueError
            following = end + (start - end) % 8
        kept += content[start + 24 : start + 28] + content[start + 40 : end]
        start = following
    while start < len(content) - hash_size:
        extension, length = struct.unpack_from(">4sI", content, start)
        if extension not in _CACHES:
            kept += content[start : start + 8 + length]
        start += 8 + length
    if start != len(content) - hash_size:
        raise ValueError
    return bytes(kept)
