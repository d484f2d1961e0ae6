"""Sends a workspace: first the chunks that the directory lacks, and last the revision."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from chimera import events, text
from chimera.errors import ConflictError, UsageError, WorkspaceError
from chimera.linux import dirfd
from chimera.remote import builder, entries, packs, revisions, streams
from chimera.remote.address import Address, parse
from chimera.remote.bucket import Bucket, ListedObject, ObjectExistsError, StorageError
from chimera.remote.entries import HARD_LINK, PortableEntry
from chimera.remote.leaks import Leaks
from chimera.remote.lineage import Lineage
from chimera.remote.packs import CHUNK, ChunkLocation
from chimera.remote.revisions import Revision
from chimera.workspace import bases, manifest, view
from chimera.workspace.apply.execution import refusal
from chimera.workspace.archive import foreign
from chimera.workspace.progress import SILENT, Progress
from chimera.workspace.state import FILE, State
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree.sparse import extents

# Besides its own packs, a push looks into the directory's newest: this many, and one for each MiB.
_MIN_OTHER_PACKS = 24


class Pushed(NamedTuple):
    """The result of a push."""

    address: Address
    """With the revision."""
    is_new: bool
    """False if the newest revision was the same already."""
    sent: int
    """In bytes."""


def refuse(found: dict[bytes, str]) -> None:
    what = "nothing was pushed, since these look like credentials"
    raise refusal(what, found, "remove them, or pass yes=True")


def push(
    workspace: WorkspaceDir,
    url: str,
    progress: Progress = SILENT,
    *,
    force: bool = False,
    confirm: Callable[[dict[bytes, str]], None] = refuse,
) -> Pushed:
    """`confirm` gets what looks like credentials before anything is sent, and raises to stop."""
    address = parse(url)
    if address.revision:
        raise UsageError(f"a push makes the next revision; leave out @{address.revision}")
    address = address._replace(name=address.name or workspace.manifest.name or workspace.id)
    with (
        view.locked(workspace, "push", progress) as opened,
        Bucket(address, writing=True) as bucket,
    ):
        workspace.refuse_unfinished()
        lineage = Lineage(workspace)
        number, newest = _newest(bucket, address, lineage, force=force)
        plan = _PushPlan(opened, _known(bucket, lineage, newest, workspace.manifest.size, progress))
        try:
            revision = plan.make()
        except ValueError as flaw:
            raise WorkspaceError(
                f"workspace {workspace.id} cannot be pushed, since {flaw}; remove some of that in "
                f"a `chimera run -w {workspace.id}`"
            ) from None
        if newest and not plan.new and _is_same(newest, revision):
            return Pushed(address._replace(revision=number), False, 0)
        if plan.leaks.found:
            progress.end()
            confirm(dict(sorted(plan.leaks.found.items())))
        names, sent = _send(bucket, plan, progress)
        revision = revision._replace(packs=sorted({*revision.packs, *names}))
        raw = revision.encode()
        lineage.add(raw, revision.packs)  # First, so that no crash makes its own push a stranger's.
        _commit(bucket, address._replace(revision=number + 1), raw)
        return Pushed(address._replace(revision=number + 1), True, sent + len(raw))


def _newest(
    bucket: Bucket, address: Address, lineage: Lineage, *, force: bool
) -> tuple[int, Revision | None]:
    found = revisions.numbered(bucket, address.name)
    if not found:
        return 0, None
    raw = revisions.read(bucket, address.name, found[max(found)])
    if not (force or lineage.has(raw)):
        raise ConflictError(
            f"nothing was pushed, since {address} has a revision (@{max(found)}) that this "
            "workspace does not come from; push to another name, or use --force to go on top of it"
        )
    try:
        return max(found), revisions.decode(raw)
    except ValueError:
        return max(found), None


def _is_same(old: Revision, new: Revision) -> bool:
    return old == new._replace(workspace=new.workspace._replace(created=old.workspace.created))


def _known(
    bucket: Bucket, lineage: Lineage, newest: Revision | None, size: int, progress: Progress
) -> dict[bytes, ChunkLocation]:
    """Chunks that are there. A pack that is missing or cut short has none, so a push mends it."""
    listed = [each for each in bucket.listing(packs.DIRECTORY)[0] if packs.is_name(each.name)]
    listed.sort(key=lambda each: each.modified, reverse=True)
    own = {*lineage.packs, *(newest.packs if newest else ())}
    chosen = [each for each in listed if each.name in own]
    chosen += [each for each in listed if each.name not in own][: _MIN_OTHER_PACKS + (size >> 20)]

    def index(pack: ListedObject) -> dict[bytes, ChunkLocation]:
        try:
            return packs.read_index(bucket, pack.name, pack.size)
        except packs.DamagedPackError:
            return {}

    known: dict[bytes, ChunkLocation] = {}
    budget = packs.MAX_CHUNKS // 2
    progress.begin("looking at packs", len(chosen))
    for locations in bucket.each(index, chosen):
        progress.tick()
        budget -= len(locations)
        if budget < 0:
            break
        known.update({key: location for key, location in locations.items() if key not in known})
    return known


class _ChunkSource(NamedTuple):
    """Where a chunk can be read again, so that it need not stay in memory."""

    file: bytes
    """A path in the tree, or the name of one of the workspace's own files."""
    offset: int
    size: int


class _PushPlan:
    """Hashes everything, and notes where each chunk that must be sent can be read again."""

    def __init__(self, opened: view.WorkspaceView, known: dict[bytes, ChunkLocation]) -> None:
        self._view, self._known = opened, known
        self._used: set[str] = set()
        self._content = 0
        self.new: dict[bytes, _ChunkSource | bytes] = {}
        self._fresh: set[bytes] = set()
        self.leaks = Leaks(opened)

    def make(self) -> Revision:
        """Raises ValueError for what no pull would take."""
        opened, described = self._view, self._view.workspace.manifest
        found, records = entries.of(opened)
        opened.progress.begin("hashing", len(found))
        lines = [self._with_parts(entry).encode() for entry in found]
        records = {path: self._with_copy(path, base) for path, base in records.items()}
        builder.check_amounts(len(found), self._content)
        foreign.check_count(len(records))
        foreign.check_paths(records)
        foreign.check_paths(entry.path for entry in found)
        portable = described._replace(
            created=time.time(),
            name=None,
            policy=described.policy.restrictions(),
            whiteout_format=manifest.OVERLAY,
            whiteout=b"",
            since=0,
            boot="",
        )
        return Revision(
            portable,
            self._stream(lines),
            self._stream(list(bases.encode(records.items()))),
            streams.gather(self._events(), self._keep),
            sorted(self._used),
        )

    def _keep(self, content: bytes, source: _ChunkSource | None = None) -> bytes:
        key = packs.digest(content)
        if key in self._known:
            self._used.add(self._known[key].pack)
        elif key not in self.new:
            self.new[key] = source or content
        return key

    def _stream(self, lines: list[bytes]) -> streams.ChunkTree:
        _check_list(sum(map(len, lines)))
        return streams.gather(map(self._keep, streams.cut(lines)), self._keep)

    def _with_parts(self, entry: PortableEntry) -> PortableEntry:
        self._view.progress.tick()
        if entry.kind == HARD_LINK and entry.target in self._fresh:
            self.leaks.file(entry.path)
        if entry.kind != FILE or not entry.size:
            return entry
        parts, start = [], b""
        with open(self._view.tree.open(entry.path), "rb", 0) as file:
            for offset, size in _pieces(file.fileno(), entry.size):
                content = os.pread(file.fileno(), size, offset)
                start = start or content
                parts.append((offset, self._keep(content, _ChunkSource(entry.path, offset, size))))
                self._content += size
        if any(key in self.new for _, key in parts):
            self._fresh.add(entry.path)
            self.leaks.file(entry.path, start)
        return entry._replace(parts=tuple(parts))

    def _with_copy(self, path: bytes, base: State) -> State:
        """A copy is one chunk, and the base's digest is its hash."""
        content = self._view.bases.content(path, base)
        if not content or packs.digest(content).hex() != base.digest:
            return base._replace(copy=0 if content == b"" else -1)
        self._content += len(content)
        if self._keep(content, _ChunkSource(bases.COPIES, base.copy, base.size)) in self.new:
            self.leaks.copy(path, content)
        return base._replace(copy=0)

    def _events(self) -> Iterator[bytes]:
        if not self._view.workspace.has(events.FILE):
            return
        offset = 0
        with open(self._open(events.FILE), "rb") as file:
            _check_list(os.fstat(file.fileno()).st_size)
            for piece in streams.cut(iter(lambda: file.readline(CHUNK), b"")):
                key = self._keep(piece, _ChunkSource(events.FILE, offset, len(piece)))
                if key in self.new:
                    self.leaks.history(piece)
                offset += len(piece)
                yield key

    def _open(self, file: bytes) -> int:
        if file.startswith(b"/"):
            return self._view.tree.open(file)
        return os.open(file, dirfd.READ, dir_fd=self._view.workspace.fd)

    def size(self) -> int:
        return sum(
            len(each) if isinstance(each, bytes) else each.size for each in self.new.values()
        )

    def contents(self) -> Iterator[tuple[bytes, bytes]]:
        for key, source in self.new.items():
            if isinstance(source, bytes):
                yield key, source
                continue
            with open(self._open(source.file), "rb", 0) as file:
                content = os.pread(file.fileno(), source.size, source.offset)
            if packs.digest(content) != key:
                raise WorkspaceError(
                    f"{text.show(source.file)} changed in the workspace during the push; try again"
                )
            yield key, content


def _check_list(size: int) -> None:
    if size > builder.MAX_LIST_SIZE:
        raise ValueError(
            f"its entries, bases or events take over {builder.MAX_LIST_SIZE >> 30} GiB"
        )


def _pieces(fd: int, size: int) -> Iterator[tuple[int, int]]:
    """All but the holes, cut at each multiple of CHUNK."""
    for offset, length in extents(fd, size):
        end = offset + length
        while offset < end:
            piece = min(CHUNK - offset % CHUNK, end - offset)
            yield offset, piece
            offset += piece


def _send(bucket: Bucket, plan: _PushPlan, progress: Progress) -> tuple[list[str], int]:
    def put(batch: list[tuple[bytes, bytes]]) -> tuple[str, int, int]:
        size = sum(len(content) for _, content in batch)
        name, body = packs.build(batch)
        batch.clear()
        bucket.write(f"{packs.DIRECTORY}/{name}", body)
        return name, size, len(body)

    names, sent, done = [], 0, 0
    progress.begin("sending MiB", -(-plan.size() // CHUNK))
    for name, size, packed_size in bucket.each(put, packs.batches(plan.contents())):
        names.append(name)
        sent += packed_size
        for _ in range(done >> 20, (done := done + size) >> 20):
            progress.tick()
    return names, sent


def _commit(bucket: Bucket, address: Address, raw: bytes) -> None:
    key = revisions.key_of(address.name, address.revision)
    try:
        bucket.write(key, raw, only_new=True)
    except ObjectExistsError:
        # If an answer was lost, the retry has met the first attempt.
        with suppress(StorageError):
            if bucket.read(key, 0, len(raw)) == raw:
                return
        raise ConflictError(
            f"another push to {address._replace(revision=0)} came first, so this one lost; "
            "push to another name, or use --force to go on top of it"
        ) from None
