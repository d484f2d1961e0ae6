"""Changes as a patch in git's format: see git-diff(1), "generating patch text"."""

import base64
import functools
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from chimera import paths
from chimera.linux.dirfd import DirCache
from chimera.workspace import linediff, state
from chimera.workspace.changes import ADDED, REMOVED, Changes, Delta
from chimera.workspace.git import worktrees
from chimera.workspace.state import CHUNK, DIRECTORY, FILE, LINK, State

MAX_TEXT_SIZE = 8 << 20
"""A larger file is treated as binary."""
MAX_BINARY_SIZE = 512 << 20
"""`git apply` refuses a patch of a gigabyte, so a larger file is only named."""

_CONTEXT = 3
_ID_LENGTHS = {"sha1": 40, "sha256": 64}
_ESCAPES = {7: b"\\a", 8: b"\\b", 9: b"\\t", 10: b"\\n", 13: b"\\r", 34: b'\\"', 92: b"\\\\"}


class Version(NamedTuple):
    """One side of a file's change."""

    path: bytes
    state: State
    side: DirCache
    copy: bytes | None = None

    @property
    def mode(self) -> bytes:
        if self.state.kind == LINK:
            return b"120000"
        return b"100755" if self.state.mode & 0o100 else b"100644"

    def chunks(self) -> Iterator[bytes]:
        if self.copy is not None or self.state.kind == LINK:
            yield self.side.readlink(self.path) if self.copy is None else self.copy
            return
        with open(self.side.open(self.path), "rb", 0) as file:
            while chunk := file.read(CHUNK):
                yield chunk

    def text(self) -> bytes | None:
        content = b"".join(self.chunks()) if self.state.size <= MAX_TEXT_SIZE else b"\0"
        return content if linediff.is_text(content) else None

    def blob(self, algorithm: str = "sha1") -> bytes:
        digest = hashlib.new(algorithm, b"blob %d\0" % self.state.size, usedforsecurity=False)
        for chunk in self.chunks():
            digest.update(chunk)
        return digest.hexdigest().encode()


Pair = tuple[Version | None, Version | None]


class PatchWriter:
    """Pairs the old and new version of each changed file, and writes a pair as lines."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._object_format = functools.cache(worktrees.object_format)
        self.inexpressible: list[bytes] = []
        """What git's format cannot say: FIFOs, empty directories, finer modes and xattrs."""

    def pairs(self, deltas: Iterable[Delta]) -> list[Pair]:
        """The two versions of each file, also in deleted directories. Renames are detected."""
        found: list[Pair] = []
        removed: list[Version] = []
        added: list[Version] = []
        for delta in deltas:
            new = Version(delta.path, delta.new, self._changes.tree)
            olds = [] if delta.kind == ADDED else list(self._old_versions(delta))
            if delta.new.kind == DIRECTORY:
                if delta.kind != ADDED or not self._changes.tree.names(delta.path):
                    self.inexpressible.append(delta.path)
            elif olds and olds[0].state.kind == delta.new.kind:
                found.append((olds[0], new))
            else:
                removed += olds
                if delta.new.kind in (FILE, LINK):
                    added.append(new)
                elif delta.kind != REMOVED or not olds:
                    self.inexpressible.append(delta.path)
        found += _match_renames(removed, added)
        return sorted(found, key=lambda pair: (_either(pair).path, pair[1] is not None))

    def _old_versions(self, delta: Delta) -> Iterator[Version]:
        """The base where it was kept, and otherwise what the host has now."""
        changes = self._changes
        copy = changes.bases.content(delta.path, delta.base)
        if copy is not None:
            yield Version(delta.path, delta.base, changes.host, copy)
            return
        below = changes.bases.below(delta.path) if delta.kind == REMOVED else ()
        for path in (delta.path, *(inner for inner, _ in below)):
            now = changes.on_host(path)
            if now.kind == LINK or (now.kind == FILE and state.allows(changes.host, path, os.R_OK)):
                yield Version(path, now, changes.host)

    def render(self, pair: Pair, start: bytes | None, *, binary: bool) -> Iterator[bytes]:
        """Lines of the patch. Names are relative to `start`, or absolute without one."""
        old, new = pair
        names = [
            os.path.relpath(version.path, start) if start else version.path
            for version in (old or _either(pair), new or _either(pair))
        ]
        a, b = _quote(b"a/" + names[0].lstrip(b"/")), _quote(b"b/" + names[1].lstrip(b"/"))
        texts = [version.text() if version else b"" for version in pair]
        huge = any(version and version.state.size > MAX_BINARY_SIZE for version in pair)
        # `git apply` checks a binary patch against its own repository's object ids.
        algorithm = self._object_format(start) if start else "sha1"
        no_blob = b"0" * _ID_LENGTHS[algorithm]
        blobs = [version.blob(algorithm) if version and not huge else no_blob for version in pair]
        header = list(_header(old, new, names, texts))
        if blobs[0] == blobs[1] and not huge:
            if header:
                yield from (b"diff --git %s %s\n" % (a, b), *header)
            else:
                self.inexpressible.append(_either(pair).path)
            return
        yield from (b"diff --git %s %s\n" % (a, b), *header)
        mode = b" " + old.mode if old and new and old.mode == new.mode else b""
        width = 7 if None not in texts else len(no_blob)
        yield b"index %s..%s%s\n" % (blobs[0][:width], blobs[1][:width], mode)
        a, b = a if old else b"/dev/null", b if new else b"/dev/null"
        if texts[0] is not None and texts[1] is not None:
            if texts[0] or texts[1]:
                for mark, name in ((b"---", a), (b"+++", b)):
                    yield b"%s %s%s\n" % (mark, name, b"\t" if b" " in name else b"")
                yield from _hunks(linediff.split(texts[0]), linediff.split(texts[1]))
        elif binary and not huge:
            yield from _literal(new)
        else:
            yield b"Binary files %s and %s differ\n" % (a, b)


def _either(pair: Pair) -> Version:
    version = pair[1] or pair[0]
    assert version
    return version


def _header(
    old: Version | None, new: Version | None, names: list[bytes], texts: list[bytes | None]
) -> Iterator[bytes]:
    if old and new:
        if old.mode != new.mode:
            yield from (b"old mode %s\n" % old.mode, b"new mode %s\n" % new.mode)
        if old.path != new.path:
            yield b"similarity index %d%%\n" % _similarity(*texts)
            yield b"rename from %s\n" % _quote(names[0])
            yield b"rename to %s\n" % _quote(names[1])
    elif old:
        yield b"deleted file mode %s\n" % old.mode
    elif new:
        yield b"new file mode %s\n" % new.mode


def _similarity(old: bytes | None, new: bytes | None) -> int:
    if old == new or old is None or new is None:
        return 100
    before = linediff.split(old)
    edits = linediff.edits(before, linediff.split(new))
    lost = sum(len(line) for edit in edits for line in before[edit.start : edit.end])
    return min(99, 100 * (len(old) - lost) // max(len(old), len(new)))


def _match_renames(removed: list[Version], added: list[Version]) -> list[Pair]:
    """Equal content anywhere, or text that is half the same under an unchanged file name."""
    occupied = {version.path for version in (*removed, *added)}
    # A change of type is never half of a rename.
    twice = {version.path for version in removed} & {version.path for version in added}

    def eligible(version: Version) -> bool:
        is_blocked = version.path in twice or paths.enclosing(paths.parent(version.path), occupied)
        return 0 < version.state.size <= state.MAX_HASHED and not is_blocked

    sizes = {version.state.size for version in added} & {version.state.size for version in removed}
    by_content: dict[tuple[str, bytes], list[Version]] = {}
    by_name: dict[tuple[str, bytes], list[Version]] = {}
    for old in filter(eligible, removed):
        by_name.setdefault((old.state.kind, paths.split(old.path)[1]), []).append(old)
        if old.state.size in sizes:
            by_content.setdefault((old.state.kind, old.blob()), []).append(old)
    origins: dict[bytes, Version] = {}
    for new in filter(eligible, added):
        equal = by_content.get((new.state.kind, new.blob())) if new.state.size in sizes else None
        if equal:
            origins[new.path] = equal.pop(0)
    used = {old.path for old in origins.values()}
    for new in filter(eligible, added):
        namesakes = by_name.get((new.state.kind, paths.split(new.path)[1]), [])
        if len(namesakes) == 1 and new.path not in origins and namesakes[0].path not in used:
            before, after = namesakes[0].text(), new.text()
            if before and after and _similarity(before, after) >= 50:
                origins[new.path] = namesakes[0]
                used.add(namesakes[0].path)
    gone: list[Pair] = [(old, None) for old in removed if old.path not in used]
    return gone + [(origins.get(new.path), new) for new in added]


def _quote(name: bytes) -> bytes:
    escaped = b"".join(
        _ESCAPES.get(byte) or (b"%c" % byte if 32 <= byte < 127 else b"\\%03o" % byte)
        for byte in name
    )
    return name if escaped == name else b'"' + escaped + b'"'


def _hunks(old: list[bytes], new: list[bytes]) -> Iterator[bytes]:
    groups: list[list[linediff.Edit]] = []
    for edit in linediff.edits(old, new):
        if groups and edit.start - groups[-1][-1].end <= 2 * _CONTEXT:
            groups[-1].append(edit)
        else:
            groups.append([edit])
    for group in groups:
        first, last = group[0], group[-1]
        before, after = min(_CONTEXT, first.start), min(_CONTEXT, len(old) - last.end)
        yield b"@@ -%s +%s @@\n" % (
            _span(first.start - before, last.end + after),
            _span(first.new_start - before, last.new_end + after),
        )
        position = first.start - before
        for edit in group:
            yield from _marked(b" ", old[position : edit.start])
            yield from _marked(b"-", old[edit.start : edit.end])
            yield from _marked(b"+", new[edit.new_start : edit.new_end])
            position = edit.end
        yield from _marked(b" ", old[position : position + after])


def _span(start: int, end: int) -> bytes:
    return b"%d" % end if end - start == 1 else b"%d,%d" % (start + (end > start), end - start)


def _marked(mark: bytes, some: list[bytes]) -> Iterator[bytes]:
    for line in some:
        if line.endswith(b"\n"):
            yield mark + line
        else:
            yield from (mark + line + b"\n", b"\\ No newline at end of file\n")


def _literal(new: Version | None) -> Iterator[bytes]:
    yield from (b"GIT binary patch\n", b"literal %d\n" % (new.state.size if new else 0))
    packer = zlib.compressobj()
    packed = b""
    for chunk in new.chunks() if new else ():
        packed += packer.compress(chunk)
        whole = len(packed) - len(packed) % 52
        yield from _base85(packed[:whole])
        packed = packed[whole:]
    yield from _base85(packed + packer.flush())
    yield b"\n"


def _base85(packed: bytes) -> Iterator[bytes]:
    for start in range(0, len(packed), 52):
        piece = packed[start : start + 52]
        length = 64 + len(piece) if len(piece) <= 26 else 70 + len(piece)
        yield b"%c%s\n" % (length, base64.b85encode(piece, pad=True))
