"""Fetches a revision into a new workspace, and verifies every hash on the way."""

from __future__ import annotations

import io
import os
import re
import tempfile
from contextlib import closing
from typing import IO, Literal

from chimera import events, paths, text
from chimera.errors import UsageError
from chimera.linux import folders
from chimera.remote import arrival, entries, revisions, streams
from chimera.remote.address import parse
from chimera.remote.arrival import MOST_IN_LIST, Arrival
from chimera.remote.bucket import Bucket
from chimera.remote.entries import TWIN, Entry
from chimera.remote.lineage import Lineage
from chimera.remote.moving import Moves
from chimera.remote.packs import CHUNK, MOST_CHUNKS, Chunks
from chimera.remote.revisions import Revision
from chimera.workspace import bases
from chimera.workspace.archive import foreign
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.state import ABSENT, FILE, State
from chimera.workspace.store import Store, Stored

Purpose = Literal["keep", "read", "list"]
"""Only one to keep can be found by others. In one to list, most added files are mere holes."""

# Review reads git's settings and pointers, to tell whether they are risky.
_READ_IN_LISTING = re.compile(rb"git|config|commondir")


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
    purpose: Purpose = "keep",
) -> Stored:
    """The new workspace is returned open and locked."""
    address = parse(url)
    with Bucket(address) as bucket:
        raw = revisions.find(bucket, address)[1]
        with arrival.new_workspace(store, name, f"pull {address}", unseen=purpose != "keep") as new:
            try:
                revision = revisions.decode(raw)
                Lineage(new).add(raw, revision.packs)
                chunks = Chunks(bucket, revision.packs)
                _build(new, revision, chunks, moves or Moves(), progress, purpose)
            except (ValueError, OverflowError, RecursionError) as flaw:
                if isinstance(flaw, UsageError):
                    raise
                raise revisions.refusal(address, flaw) from None
    return new


def _build(
    new: Stored,
    revision: Revision,
    chunks: Chunks,
    moves: Moves,
    progress: Progress,
    purpose: Purpose,
) -> None:
    progress.begin("fetching the list of entries")
    found = _entries(new, chunks, revision.entries)
    for file, stream in ((bases.FILE, revision.bases), (events.FILE, revision.events)):
        with _create(new, file) as out:
            streams.read(chunks, stream, out, MOST_IN_LIST)
    records = foreign.read_bases(new)
    for path in records.keys() - {b"/"}:
        arrival.check_path(path)
    described, found, records = moves.carry_out(revision.workspace, found, records)
    if moves:
        arrival.add_ways(found, records)

    places: dict[bytes, list[tuple[bytes, int]]] = {}
    copies, content = _place_copies(records, chunks)
    for entry in (_to_compare(found, records) if purpose == "list" else found).values():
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
        tree.finish(described, records)


def _create(new: Stored, file: bytes) -> io.BufferedWriter:
    return open(os.open(file, folders.CREATE, 0o600, dir_fd=new.fd), "wb")


def _to_compare(found: dict[bytes, Entry], records: dict[bytes, State]) -> dict[bytes, Entry]:
    """The files whose content has a say in a listing."""
    wanted = set()
    for path, entry in found.items():
        if entry.kind not in (FILE, TWIN):
            continue
        recorded = paths.enclosing(path, records)
        base = records[recorded] if recorded else None
        if base and recorded != path:
            base = bases.implied_by(base)
        if not base or base.kind != ABSENT or _READ_IN_LISTING.search(paths.split(path)[1]):
            wanted.add(entry.target if entry.kind == TWIN else path)
    return {path: found[path] for path in wanted & found.keys()}


def _entries(new: Stored, chunks: Chunks, stream: streams.Stream) -> dict[bytes, Entry]:
    with tempfile.TemporaryFile(dir=new.path) as lines:
        streams.read(chunks, stream, lines, MOST_IN_LIST)
        lines.seek(0)
        return _decoded(lines)


def _decoded(lines: IO[bytes]) -> dict[bytes, Entry]:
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
    foreign.check_paths(found)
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
