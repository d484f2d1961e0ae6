"""Fetches a revision into a new workspace, and verifies every hash on the way."""

from __future__ import annotations

import io
import os
from contextlib import closing

from chimera import events, text
from chimera.errors import UsageError
from chimera.linux import folders
from chimera.remote import arrival, entries, revisions, streams
from chimera.remote.address import parse
from chimera.remote.arrival import MOST_IN_LIST, Arrival
from chimera.remote.bucket import Bucket
from chimera.remote.entries import Entry
from chimera.remote.lineage import Lineage
from chimera.remote.moving import Moves
from chimera.remote.packs import CHUNK, MOST_CHUNKS, Chunks
from chimera.remote.revisions import Revision
from chimera.workspace import bases
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.state import FILE, State
from chimera.workspace.store import Store, Stored


def pinned(url: str) -> str:
    """The URL with its revision's number, which no later push changes the meaning of."""
    address = parse(url)
    with Bucket(address) as bucket:
        return str(address._replace(revision=revisions.find(bucket, address)[0]))


def pull(
    store: Store,
    url: str,
    progress: Progress = SILENT,
    *,
    name: str | None = None,
    moves: Moves | None = None,
) -> Stored:
    """The new workspace is returned open and locked."""
    address = parse(url)
    with Bucket(address) as bucket:
        raw = revisions.find(bucket, address)[1]
        with arrival.new_workspace(store, name, f"pull {address}") as new:
            try:
                revision = revisions.decode(raw)
                Lineage(new).add(raw, revision.packs)
                chunks = Chunks(bucket, revision.packs)
                _build(new, revision, chunks, name, moves or Moves(), progress)
            except (ValueError, OverflowError, RecursionError) as flaw:
                if isinstance(flaw, UsageError):
                    raise
                raise revisions.refusal(address, flaw) from None
    return new


def _build(
    new: Stored,
    revision: Revision,
    chunks: Chunks,
    name: str | None,
    moves: Moves,
    progress: Progress,
) -> None:
    progress.begin("fetching the list of entries")
    found = _entries(chunks, revision.entries)
    for file, stream in ((bases.FILE, revision.bases), (events.FILE, revision.events)):
        with _create(new, file) as out:
            streams.read(chunks, stream, out, MOST_IN_LIST)
    records = bases.read(new.fd)[0]
    for path in records.keys() - {b"/"}:
        arrival.check_path(path)
    described, found, records = moves.carry_out(revision.workspace, found, records)
    if moves:
        arrival.add_ways(found, records)

    places: dict[bytes, list[tuple[bytes, int]]] = {}
    copies, content = _place_copies(records, chunks)
    for entry in found.values():
        for offset, key in entry.parts:
            places.setdefault(key, []).append((entry.path, offset))
            content += chunks.size(key)
    wanted = places.keys() | copies.keys()
    with closing(Arrival(new, found, progress)) as tree, _create(new, bases.COPIES) as out:
        tree.lay_out(content)
        progress.begin("fetching MiB", -(-sum(map(chunks.size, wanted)) // CHUNK))
        done = 0
        for key, piece in chunks.fetch(wanted):
            for path, offset in places.get(key, ()):
                tree.write(path, offset, piece)
            if key in copies:
                out.seek(copies[key])
                out.write(piece)
            for _ in range(done >> 20, (done := done + len(piece)) >> 20):
                progress.tick()
        out.flush()
        tree.finish(described, records, name)


def _create(new: Stored, file: bytes) -> io.BufferedWriter:
    return open(os.open(file, folders.CREATE, 0o600, dir_fd=new.fd), "wb")


def _entries(chunks: Chunks, stream: streams.Stream) -> dict[bytes, Entry]:
    lines = io.BytesIO()
    streams.read(chunks, stream, lines, MOST_IN_LIST)
    lines.seek(0)
    found: dict[bytes, Entry] = {}
    parts = 0
    # The longest line is that of a file with all the content that a workspace may hold.
    for line in iter(lambda: lines.readline(32 << 20), b""):
        entry = entries.decode(line)
        arrival.check_path(entry.path)
        if entry.path in found:
            raise ValueError(f"{text.quote(entry.path[-200:])} comes twice")
        found[entry.path] = entry
        parts += len(entry.parts)
        arrival.check_amounts(len(found), 0)
        if parts > MOST_CHUNKS:
            raise ValueError(f"it has more than {MOST_CHUNKS:,} chunks")
    return found


def _place_copies(records: dict[bytes, State], chunks: Chunks) -> tuple[dict[bytes, int], int]:
    """Point the bases into a file of copies. Returns where each chunk goes, and the length."""
    copies: dict[bytes, int] = {}
    end = 0
    for path, base in records.items():
        if base.kind == FILE and base.copy >= 0 and base.size:
            key = bytes.fromhex(base.digest)
            if key not in copies:
                copies[key] = end
                end += chunks.size(key)
            records[path] = base._replace(copy=copies[key])
    return copies, end
