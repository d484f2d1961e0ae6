"""Long lists of lines as trees of chunks, so that a changed line changes only a few small ones.

Where a chunk ends depends on its last line alone. An insertion therefore moves no other boundary.
"""

import io
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import IO, NamedTuple

from chimera import text
from chimera.remote.packs import CHUNK, Chunks

MAX_DEPTH = 8
_LINES = 64
"""In a chunk, on average."""
_MIN_LINES = 8
_MAX_IN_LEVEL = 64 << 20


class ChunkTree(NamedTuple):
    """The root of one list."""

    depth: int
    """How many levels of chunks that list hashes lie between `top` and the content."""
    top: list[str]


def cut(lines: Iterable[bytes]) -> Iterator[bytes]:
    piece, count = bytearray(), 0
    for line in lines:
        piece += line
        count += 1
        while len(piece) >= CHUNK:
            yield bytes(piece[:CHUNK])
            del piece[:CHUNK]
        if piece and count >= _MIN_LINES and zlib.crc32(line) % _LINES == 0:
            yield bytes(piece)
            piece, count = bytearray(), 0
    if piece:
        yield bytes(piece)


def gather(keys: Iterable[bytes], keep: Callable[[bytes], bytes]) -> ChunkTree:
    """The stream of these chunks. `keep` stores a further chunk, and returns its hash."""
    top, depth = [key.hex() for key in keys], 0
    while len(top) > _MIN_LINES:
        top = [keep(piece).hex() for piece in cut(f"{key}\n".encode() for key in top)]
        depth += 1
    return ChunkTree(depth, top)


def read(chunks: Chunks, stream: ChunkTree, out: IO[bytes], limit: int) -> None:
    """Raises ValueError."""
    keys = stream.top
    for _ in range(stream.depth):
        level = io.BytesIO()
        _scatter(chunks, keys, level, _MAX_IN_LEVEL)
        listed = level.getvalue().decode("latin-1")
        keys = [listed[start : start + 64] for start in range(0, len(listed), 65)]
    _scatter(chunks, keys, out, limit)


def _scatter(chunks: Chunks, keys: list[str], out: IO[bytes], limit: int) -> None:
    places: dict[bytes, list[int]] = {}
    end = 0
    for key in map(bytes.fromhex, keys):
        places.setdefault(key, []).append(end)
        end += chunks.size(key)
    if end > limit:
        raise ValueError(f"one of its lists is larger than {text.size(limit)}")
    for key, content in chunks.fetch(places):
        for offset in places[key]:
            out.seek(offset)
            out.write(content)
