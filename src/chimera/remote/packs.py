"""Chunks, which go by their SHA-256, and the packs that hold many of them in one object.

A pack starts with its index, and is named by the index's hash and length. So a name vouches for
the index, and the index for every chunk.
"""

import hashlib
import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chimera.remote.bucket import Bucket, ObjectMissingError, StorageError

DIRECTORY = "_chimera/packs"
CHUNK = 1 << 20
PACK = 8 << 20
MAX_IN_PACK = 1 << 16
MAX_CHUNKS = 4_000_000

_ROW = struct.Struct(">32sII")
_NAME = re.compile(r"([0-9a-f]{64})-([1-9][0-9]{0,4})")
_SAMPLE = 4096
# Reading this much that is not wanted costs less than another request.
_GAP = 256 << 10


class DamagedPackError(ValueError):
    """A pack is missing, cut short or altered."""

    def __init__(self, pack: str, flaw: str) -> None:
        super().__init__(flaw)
        self.key = f"{DIRECTORY}/{pack}"


class ChunkLocation(NamedTuple):
    """Where a chunk lies in a pack."""

    pack: str
    start: int
    packed_size: int
    size: int
    """If it is more than `packed_size`, the chunk is compressed."""


def digest(content: bytes | memoryview) -> bytes:
    return hashlib.sha256(content).digest()


def is_name(name: object) -> bool:
    found = _NAME.fullmatch(name) if isinstance(name, str) else None
    return found is not None and int(found[2]) <= MAX_IN_PACK


def batches(chunks: Iterable[tuple[bytes, bytes]]) -> Iterator[list[tuple[bytes, bytes]]]:
    """Hashes with their contents, a pack's worth at a time."""
    batch, size = [], 0
    for chunk in chunks:
        batch.append(chunk)
        size += len(chunk[1])
        if size >= PACK or len(batch) == MAX_IN_PACK:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def build(batch: list[tuple[bytes, bytes]]) -> tuple[str, bytes]:
    """The name and content of a pack."""
    rows, bodies = [], []
    for key, content in batch:
        bodies.append(_compressed(content))
        rows.append(_ROW.pack(key, len(bodies[-1]), len(content)))
    index = b"".join(rows)
    return f"{digest(index).hex()}-{len(rows)}", b"".join([index, *bodies])


def _compressed(content: bytes) -> bytes:
    """zlib is slowest on what it cannot shrink, so a large chunk is sampled first."""
    if len(content) > 8 * _SAMPLE:
        sample = content[len(content) // 2 :][:_SAMPLE]
        if len(zlib.compress(sample, 1)) > _SAMPLE * 0.95:
            return content
    packed = zlib.compress(content, 1)
    return packed if len(packed) < len(content) else content


def _read(bucket: Bucket, pack: str, start: int, length: int) -> memoryview:
    try:
        content = bucket.read(f"{DIRECTORY}/{pack}", start, length)
    except ObjectMissingError:
        raise DamagedPackError(pack, "is missing") from None
    except StorageError as error:
        if "range" not in str(error).lower() or bucket.size(f"{DIRECTORY}/{pack}") > start:
            raise
        content = memoryview(b"")
    if len(content) != length:
        raise DamagedPackError(pack, "is cut short")
    return content


def read_index(
    bucket: Bucket, pack: str, listed_size: int | None = None
) -> dict[bytes, ChunkLocation]:
    expected, _, count = pack.partition("-")
    start = int(count) * _ROW.size
    if listed_size is not None and listed_size < start:
        raise DamagedPackError(pack, "is cut short")
    index = _read(bucket, pack, 0, start)
    if digest(index).hex() != expected:
        raise DamagedPackError(pack, "does not match its hash")
    locations = {}
    for key, packed_size, size in _ROW.iter_unpack(index):
        if not 0 < packed_size <= size <= CHUNK:
            raise DamagedPackError(pack, "has an index that makes no sense")
        locations[key] = ChunkLocation(pack, start, packed_size, size)
        start += packed_size
    if listed_size not in (None, start):
        raise DamagedPackError(pack, "is cut short")
    return locations


class Chunks:
    """The chunks of some packs."""

    def __init__(self, bucket: Bucket, packs: list[str]) -> None:
        if sum(int(pack.partition("-")[2]) for pack in packs) > MAX_CHUNKS:
            raise ValueError(f"it has more than {MAX_CHUNKS:,} chunks")
        self._bucket = bucket
        self._locations: dict[bytes, ChunkLocation] = {}
        for locations in bucket.each(lambda pack: read_index(bucket, pack), packs):
            self._locations.update(locations)

    def size(self, key: bytes) -> int:
        if key not in self._locations:
            raise ValueError(f"none of its packs has the chunk {key.hex()[:64]}")
        return self._locations[key].size

    def fetch(self, keys: Iterable[bytes]) -> Iterator[tuple[bytes, bytes]]:
        """Each of these chunks once, verified, in any order."""
        for found in self._bucket.each(self._fetch_run, self._runs(keys)):
            yield from found

    def _runs(self, keys: Iterable[bytes]) -> Iterator[list[tuple[ChunkLocation, bytes]]]:
        """Neighbours that one request can read."""
        run: list[tuple[ChunkLocation, bytes]] = []
        pack, end, weight = "", 0, 0
        for chunk, key in sorted((self._locations[key], key) for key in set(keys)):
            if run and (chunk.pack != pack or chunk.start > end + _GAP or weight >= PACK):
                yield run
                run, weight = [], 0
            weight += chunk.size + (chunk.start - end if run else 0)
            run.append((chunk, key))
            pack, end = chunk.pack, chunk.start + chunk.packed_size
        if run:
            yield run

    def _fetch_run(self, run: list[tuple[ChunkLocation, bytes]]) -> list[tuple[bytes, bytes]]:
        first, last = run[0][0], run[-1][0]
        length = last.start + last.packed_size - first.start
        body = _read(self._bucket, first.pack, first.start, length)
        found = []
        for chunk, key in run:
            packed = body[chunk.start - first.start :][: chunk.packed_size]
            try:
                if chunk.packed_size == chunk.size:
                    content = bytes(packed)
                else:
                    content = zlib.decompressobj().decompress(packed, chunk.size)
            except zlib.error:
                content = b""
            if len(content) != chunk.size or digest(content) != key:
                raise DamagedPackError(chunk.pack, "does not match its hash")
            found.append((key, content))
        return found
