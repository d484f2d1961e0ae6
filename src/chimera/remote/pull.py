"""Fetches a revision into a new workspace, and verifies every hash on the way."""

import io
import os
import re
import tempfile
from contextlib import closing
from typing import IO, Literal

from chimera import events, paths, text
from chimera.errors import UsageError
from chimera.linux import dirfd
from chimera.remote import builder, entries, revisions, streams
from chimera.remote.address import parse
from chimera.remote.bucket import Bucket
from chimera.remote.builder import MAX_LIST_SIZE, WorkspaceBuilder
from chimera.remote.entries import HARD_LINK, PortableEntry
from chimera.remote.lineage import Lineage
from chimera.remote.packs import CHUNK, MAX_CHUNKS, Chunks
from chimera.remote.path_map import PathMap
from chimera.remote.revisions import Revision
from chimera.workspace import bases
from chimera.workspace.archive import foreign
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.state import ABSENT, FILE, State
from chimera.workspace.store import Store, WorkspaceDir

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
    moves: PathMap | None = None,
    purpose: Purpose = "keep",
) -> WorkspaceDir:
    """The new workspace is returned open and locked."""
    address = parse(url)
    with Bucket(address) as bucket:
        raw = revisions.find(bucket, address)[1]
        with builder.new_workspace(store, name, f"pull {address}", unseen=purpose != "keep") as new:
            try:
                revision = revisions.decode(raw)
                Lineage(new).add(raw, revision.packs)
                chunks = Chunks(bucket, revision.packs)
                _build(new, revision, chunks, moves or PathMap(), progress, purpose)
            except (ValueError, OverflowError, RecursionError) as flaw:
                if isinstance(flaw, UsageError):
                    raise
                raise revisions.refusal(address, flaw) from None
    return new


def _build(
    new: WorkspaceDir,
    revision: Revision,
    chunks: Chunks,
    moves: PathMap,
    progress: Progress,
    purpose: Purpose,
) -> None:
    progress.begin("fetching the list of entries")
    found = _entries(new, chunks, revision.entries)
    for file, stream in ((bases.FILE, revision.bases), (events.FILE, revision.events)):
        with _create(new, file) as out:
            streams.read(chunks, stream, out, MAX_LIST_SIZE)
    records = foreign.read_bases(new)
    for path in records.keys() - {b"/"}:
        builder.check_path(path)
    described, found, records = moves.carry_out(revision.workspace, found, records)
    if moves:
        builder.add_parents(found, records)

    places: dict[bytes, list[tuple[bytes, int]]] = {}
    copies, content = _place_copies(records, chunks)
    for entry in (_to_compare(found, records) if purpose == "list" else found).values():
        for offset, key in entry.parts:
            places.setdefault(key, []).append((entry.path, offset))
            content += chunks.size(key)
    wanted = places.keys() | copies.keys()
    with closing(WorkspaceBuilder(new, found, progress)) as tree, _create(new, bases.COPIES) as out:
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


def _create(new: WorkspaceDir, file: bytes) -> io.BufferedWriter:
    return open(os.open(file, dirfd.CREATE, 0o600, dir_fd=new.fd), "wb")


def _to_compare(
    found: dict[bytes, PortableEntry], records: dict[bytes, State]
) -> dict[bytes, PortableEntry]:
    """The files whose content has a say in a listing."""
    wanted = set()
    for path, entry in found.items():
        if entry.kind not in (FILE, HARD_LINK):
            continue
        recorded = paths.enclosing(path, records)
        base = records[recorded] if recorded else None
        if base and recorded != path:
            base = bases.implied_by(base)
        if not base or base.kind != ABSENT or _READ_IN_LISTING.search(paths.split(path)[1]):
            wanted.add(entry.target if entry.kind == HARD_LINK else path)
    return {path: found[path] for path in wanted & found.keys()}


def _entries(
    new: WorkspaceDir, chunks: Chunks, stream: streams.ChunkTree
) -> dict[bytes, PortableEntry]:
    with tempfile.TemporaryFile(dir=new.path) as lines:
        streams.read(chunks, stream, lines, MAX_LIST_SIZE)
        lines.seek(0)
        return _decoded(lines)


def _decoded(lines: IO[bytes]) -> dict[bytes, PortableEntry]:
    found: dict[bytes, PortableEntry] = {}
    parts = 0
    # The longest line is that of a file with all the content that a workspace may hold.
    for line in iter(lambda: lines.readline(32 << 20), b""):
        entry = entries.decode(line)
        builder.check_path(entry.path)
        if entry.path in found:
            raise ValueError(f"{text.quote(entry.path[-200:])} comes twice")
        found[entry.path] = entry
        parts += len(entry.parts)
        builder.check_amounts(len(found), 0)
        if parts > MAX_CHUNKS:
            raise ValueError(f"it has more than {MAX_CHUNKS:,} chunks")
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
