"""Marks entries of a git index as not to be looked for in the work tree, and unmarks them.

`skip-worktree` is what stash and reset heed. In a sparse checkout git drops that bit from a path
that exists, so `assume-unchanged` is set as well. See gitformat-index(5).
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from chimera.workspace import gitindex

# The flags of an entry, with the extended ones in the upper half.
_ASSUME_UNCHANGED, _STAGE, _SKIP_WORKTREE = 0x8000, 0x3000, 0x4000 << 16
_MARKS = _ASSUME_UNCHANGED | _SKIP_WORKTREE
_LENGTH = 0xFFF
# These hold offsets or positions, which a rewrite spoils. git does without them.
_POSITIONAL = (b"EOIE", b"IEOT", b"FSMN", b"link")

ReadShared = Callable[[bytes], bytes]
"""Gives the content of a file beside the index, or nothing."""


class _Entry(NamedTuple):
    name: bytes
    flags: int
    head: bytes


class _Index(NamedTuple):
    is_compressed: bool
    hash_size: int
    entries: list[_Entry]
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


def decode(content: bytes, shared: ReadShared) -> _Index | None:
    for hash_size in gitindex.HASH_SIZES:
        try:
            version, spans, extensions = gitindex.spans(content, hash_size)
            entries = _entries(content, version, spans, hash_size)
            if link := dict(extensions).get(b"link"):
                entries = _joined(entries, link[8:], hash_size, shared)
        except gitindex.MALFORMED:
            continue
        kept = [whole for name, whole in extensions if name not in _POSITIONAL]
        return _Index(version == 4, hash_size, entries, kept)
    return None


def _entries(
    content: bytes, version: int, spans: list[gitindex.Span], hash_size: int
) -> list[_Entry]:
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
        entries.append(_Entry(name, flags & ~(gitindex.EXTENDED | _LENGTH), content[start:head]))
    return entries


def _joined(own: list[_Entry], link: bytes, hash_size: int, shared: ReadShared) -> list[_Entry]:
    """The entries of a split index, which are changes to those of a shared one."""
    if not any(link[:hash_size]):
        return own
    content = shared(b"sharedindex." + link[:hash_size].hex().encode())
    version, spans, _ = gitindex.spans(content, hash_size)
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


def _encode(index: _Index) -> bytes:
    is_extended = any(entry.flags >> 16 for entry in index.entries)
    version = 4 if index.is_compressed else 3 if is_extended else 2
    content = bytearray(struct.pack(">4sII", b"DIRC", version, len(index.entries)))
    previous = b""
    for name, flags, head in index.entries:
        low = flags & 0xFFFF | min(len(name), _LENGTH)
        head += (
            struct.pack(">HH", low | gitindex.EXTENDED, flags >> 16)
            if flags >> 16
            else low.to_bytes(2)
        )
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
    spelled = [value & 0x7F]
    while value := value >> 7:
        value -= 1
        spelled.append(0x80 | value & 0x7F)
    return bytes(reversed(spelled))
