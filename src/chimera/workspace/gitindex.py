"""Reads and edits a git index as bytes: see gitformat-index(5).

Two indexes are compared without their cached stat data. `mark` tells git not to look for some
entries in the work tree. `skip-worktree` is what stash and reset heed. In a sparse checkout git
drops that bit from a path that exists, so `assume-unchanged` is set as well.
"""

import hashlib
import os
import struct
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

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


def without_stat_data(content: bytes) -> bytes:
    """The same for indexes that stage the same things. What is no index is its own essence."""
    for hash_size in HASH_SIZES:
        try:
            return _parse(content, hash_size)
        except MALFORMED:
            continue
    return b"raw " + content


def find_spans(content: bytes, hash_size: int) -> tuple[int, list[Span], list[tuple[bytes, bytes]]]:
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
    version, entries, extensions = find_spans(content, hash_size)
    kept = bytearray(b"index %d " % (version == 4))
    for start, _, end in entries:
        kept += content[start + 24 : start + 28] + content[start + 40 : end]
    return bytes(kept) + b"".join(whole for name, whole in extensions if name not in _CACHES)


# The flags of an entry, with the extended ones in the upper half.
_ASSUME_UNCHANGED, _STAGE, _SKIP_WORKTREE = 0x8000, 0x3000, 0x4000 << 16
_MARKS = _ASSUME_UNCHANGED | _SKIP_WORKTREE
_LENGTH = 0xFFF
# These hold offsets or positions, which a rewrite spoils. git does without them.
_POSITIONAL = (b"EOIE", b"IEOT", b"FSMN", b"link")

ReadShared = Callable[[bytes], bytes]
"""Gives the content of a file beside the index, or nothing."""


class _IndexEntry(NamedTuple):
    """An entry, with its stat data and object id left as bytes in `head`."""

    name: bytes
    flags: int
    head: bytes


class _IndexFile(NamedTuple):
    """An index, parsed as far as writing it again needs."""

    is_compressed: bool
    hash_size: int
    entries: list[_IndexEntry]
    extensions: list[bytes]


def mark(
    content: bytes, hidden: Container[bytes], shared: ReadShared
) -> tuple[bytes, dict[bytes, int]]:
    """Marks the entries at or below the `hidden` names. Also returns the bits that it set."""
    index = decode(content, shared)
    added = {}
    for at, entry in enumerate(index.entries if index else ()):
        name = entry.name
        while name and name not in hidden:
            name = name.rpartition(b"/")[0]
        if index and name and not entry.flags & _STAGE and (bits := _MARKS & ~entry.flags):
            added[entry.name] = bits
            index.entries[at] = entry._replace(flags=entry.flags | bits)
    return (_encode(index) if index and added else content), added


def unmark(content: bytes, added: Mapping[bytes, int], shared: ReadShared) -> bytes:
    index = decode(content, shared)
    if index is None:
        return content
    entries = [
        each._replace(flags=each.flags & ~added[each.name]) if each.name in added else each
        for each in index.entries
    ]
    return _encode(index._replace(entries=entries))


def decode(content: bytes, shared: ReadShared) -> _IndexFile | None:
    for hash_size in HASH_SIZES:
        try:
            version, spans, extensions = find_spans(content, hash_size)
            entries = _entries(content, version, spans, hash_size)
            if link := dict(extensions).get(b"link"):
                entries = _joined(entries, link[8:], hash_size, shared)
        except MALFORMED:
            continue
        kept = [whole for name, whole in extensions if name not in _POSITIONAL]
        return _IndexFile(version == 4, hash_size, entries, kept)
    return None


def _entries(content: bytes, version: int, spans: list[Span], hash_size: int) -> list[_IndexEntry]:
    entries, name = [], b""
    for start, at, end in spans:
        head = start + 40 + hash_size
        flags = int.from_bytes(content[head + 2 : at] + content[head : head + 2])
        kept = 0
        if version == 4:
            dropped = content[at] & 0x7F
            while content[at] & 0x80 and dropped <= len(name):
                at += 1
                dropped = (dropped + 1) << 7 | content[at] & 0x7F
            at, kept = at + 1, len(name) - dropped
        name = name[: max(kept, 0)] + content[at : end - 1]
        if kept < 0 or len(name) > 4 * _LENGTH:
            raise ValueError
        entries.append(_IndexEntry(name, flags & ~(EXTENDED | _LENGTH), content[start:head]))
    return entries


def _joined(
    own: list[_IndexEntry], link: bytes, hash_size: int, shared: ReadShared
) -> list[_IndexEntry]:
    """The entries of a split index, which are changes to those of a shared one."""
    if not any(link[:hash_size]):
        return own
    content = shared(b"sharedindex." + link[:hash_size].hex().encode())
    version, spans, _ = find_spans(content, hash_size)
    entries = _entries(content, version, spans, hash_size)
    deleted: set[int] = set()
    replaced: list[int] = []
    if bitmaps := link[hash_size:]:
        second = 12 + 8 * int.from_bytes(bitmaps[4:8])
        deleted = set(_set_bits(bitmaps, len(entries)))
        replaced = list(_set_bits(bitmaps[second:], len(entries)))
    for number, at in enumerate(replaced):
        entries[at] = own[number]._replace(name=entries[at].name)
    kept = [entry for at, entry in enumerate(entries) if at not in deleted]
    by_key = {(e.name, e.flags & _STAGE): e for e in (*kept, *own[len(replaced) :])}
    return [by_key[key] for key in sorted(by_key)]


def _set_bits(bitmap: bytes, count: int) -> Iterator[int]:
    """Of an EWAH bitmap, in which a word tells a run of equal words and how many others follow."""
    words = struct.unpack_from(f">{int.from_bytes(bitmap[4:8])}Q", bitmap, 8)
    position = literals = 0
    for word in words:
        if literals:
            yield from (position + bit for bit in range(64) if word >> bit & 1)
            position, literals = position + 64, literals - 1
        else:
            run, literals = 64 * (word >> 1 & 0xFFFFFFFF), word >> 33
            if word & 1:
                yield from range(position, min(position + run, count))
            position += run


def _encode(index: _IndexFile) -> bytes:
    is_extended = any(entry.flags >> 16 for entry in index.entries)
    version = 4 if index.is_compressed else 3 if is_extended else 2
    content = bytearray(struct.pack(">4sII", b"DIRC", version, len(index.entries)))
    previous = b""
    for name, flags, head in index.entries:
        low = flags & 0xFFFF | min(len(name), _LENGTH)
        head += struct.pack(">HH", low | EXTENDED, flags >> 16) if flags >> 16 else low.to_bytes(2)
        if index.is_compressed:
            common = len(os.path.commonprefix((previous, name)))
            content += head + _number(len(previous) - common) + name[common:] + b"\0"
        else:
            content += head + name + bytes(8 - (len(head) + len(name)) % 8)
        previous = name
    content += b"".join(index.extensions)
    checksum = hashlib.new("sha1" if index.hash_size == 20 else "sha256", usedforsecurity=False)
    checksum.update(content)
    return bytes(content) + checksum.digest()


def _number(value: int) -> bytes:
    digits = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        digits.append(0x80 | value & 0x7F)
    return bytes(reversed(digits))
