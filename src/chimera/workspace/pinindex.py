"""Tells a pin's git index the inodes and ctimes of the pin's files: see gitformat-index(5).

Otherwise a guest's git would read every file again, and its plumbing would call them all changed.
"""

from __future__ import annotations

import hashlib
import os
import struct
from collections.abc import Mapping

from chimera import paths
from chimera.workspace import gitindex

_LOW = 0xFFFFFFFF
_HASHES = {20: "sha1", 32: "sha256"}
_CTIME, _INODE = struct.Struct(">II"), struct.Struct(">I")
_INODE_AT = 20


def restamped(
    content: bytes, project: bytes, tree: bytes, sources: Mapping[bytes, tuple[int, ...]]
) -> bytes:
    """Only an entry that had the host file's inode and ctime changes. git checks the rest."""
    for size, name in _HASHES.items():
        try:
            version, spans, _ = gitindex.spans(content, size)
        except gitindex.MALFORMED:
            continue
        if version == 4:  # Its names are compressed. git will refresh it.
            break
        result, prefix = bytearray(content[:-size]), paths.join(project, b"")
        for start, first, end in spans:
            path = prefix + content[first : end - 1]
            source = sources.get(path)
            if source and content.startswith(_ctime(source[3]), start):
                if content.startswith(_INODE.pack(source[0] & _LOW), start + _INODE_AT):
                    try:
                        copy = os.lstat(tree + path)
                    except OSError:
                        continue
                    result[start : start + _CTIME.size] = _ctime(copy.st_ctime_ns)
                    _INODE.pack_into(result, start + _INODE_AT, copy.st_ino & _LOW)
        return bytes(result) + hashlib.new(name, result, usedforsecurity=False).digest()
    return content


def _ctime(nanoseconds: int) -> bytes:
    seconds, rest = divmod(nanoseconds, 10**9)
    return _CTIME.pack(seconds & _LOW, rest)
