"""Reads references, reflogs and indexes as data, so that no git looks at a guest's `.git`."""

import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

from chimera import paths
from chimera.linux import dirfd
from chimera.workspace import gitindex
from chimera.workspace.git.command import GitError
from chimera.workspace.tree import substitutes

BRANCHES, TAGS, STASH, HEAD = b"refs/heads/", b"refs/tags/", b"refs/stash", b"HEAD"
APPLIED, UNDONE = b"chimera: apply", b"chimera: undo"
"""The messages in the host's reflogs."""
TREE, GITLINK, SYMLINK, REGULAR, EXECUTABLE = 0o40000, 0o160000, 0o120000, 0o100644, 0o100755
MODES = (GITLINK, SYMLINK, REGULAR, EXECUTABLE)
EMPTY_BLOBS = [
    hashlib.new(name, b"blob 0\0", usedforsecurity=False).hexdigest() for name in ("sha1", "sha256")
]

_ID = rb"[0-9a-f]{40}(?:[0-9a-f]{24})?"
_PACKED = re.compile(rb"^(%s) (refs/[^\n]+)$" % _ID, re.MULTILINE)
_LOGGED = re.compile(rb"^(%s) (%s) [^\t\n]*> (\d{1,18}) [+-]\d+\t?([^\n\0]*)$" % (_ID, _ID), re.M)
# git-check-ref-format(1)
_BAD_REF = re.compile(rb"[\0- ~^:?*\[\\\x7f]|\.\.|@\{|//|/\.|\.lock(/|\Z)|[./]\Z")
_BAD_PART = re.compile(rb"(\A|/)(\.{0,2}|\.git[. ]*|git~1)(/|\Z)", re.IGNORECASE)
_STAGE, _INTENT_TO_ADD, _SKIP_WORKTREE = 0x3000, 0x2000 << 16, 0x4000 << 16

Read = Callable[[bytes], bytes | None]


class GitEntry(NamedTuple):
    """An entry of a git tree or an index."""

    mode: int
    id: str


class ReflogEntry(NamedTuple):
    """One line of a reflog."""

    old: str | None
    new: str | None
    time: int
    message: bytes


class Index(NamedTuple):
    """What a git index stages."""

    entries: dict[bytes, GitEntry]
    """A sparse index has directories too, whose names end in a slash."""
    skipped: set[bytes]
    intended: set[bytes]
    """Those of `git add --intent-to-add`, which are not among the entries."""
    is_unmerged: bool


def read(side: dirfd.DirCache, path: bytes) -> bytes | None:
    found = substitutes.read(side, path)
    return found[0] if found else None


def is_ref_name(name: bytes) -> bool:
    return name.startswith(b"refs/") and not _BAD_REF.search(name)


def is_tracked_name(name: bytes) -> bool:
    return not _BAD_PART.search(name) and b"\0" not in name


def short(ref: bytes) -> bytes:
    return ref.removeprefix(BRANCHES).removeprefix(TAGS)


def object_id(content: bytes | None) -> str | None:
    """None for anything else, also for the id of all zeros."""
    word = (content or b"").strip()
    return word.decode() if re.fullmatch(_ID, word) and word.strip(b"0") else None


def head_ref(content: bytes | None) -> bytes:
    """The branch that the content of a HEAD names, or HEAD if it is detached."""
    name = (content or b"").removeprefix(b"ref:").strip()
    return name if name.startswith(BRANCHES) and is_ref_name(name) else HEAD


def packed_refs(content: bytes | None) -> dict[bytes, str]:
    return {name: id.decode() for id, name in _PACKED.findall(content or b"") if is_ref_name(name)}


def host_refs(host: dirfd.DirCache, directory: bytes) -> dict[bytes, str]:
    """Loose ones are read first, since `git pack-refs` removes them last."""
    loose, pending = {}, [b"refs"]
    while pending:
        name = pending.pop()
        path = paths.join(directory, name)
        try:
            pending += [name + b"/" + inner for inner in host.names(path)]
        except dirfd.MISSING:
            if is_ref_name(name) and (id := object_id(read(host, path))):
                loose[name] = id
    return packed_refs(read(host, directory + b"/packed-refs")) | loose


def reflog(content: bytes | None) -> list[ReflogEntry]:
    return [
        ReflogEntry(object_id(old), object_id(new), int(time), message)
        for old, new, time, message in _LOGGED.findall(content or b"")
    ]


def index(directory: bytes, read_file: Read) -> Index:
    content = read_file(directory + b"/index")
    if content is None:
        return Index({}, set(), set(), False)
    decoded = gitindex.decode(content, lambda name: read_file(paths.join(directory, name)) or b"")
    if decoded is None:
        raise GitError("its index is damaged")
    entries, skipped, intended = {}, set(), set()
    for name, flags, head in decoded.entries:
        if flags & _INTENT_TO_ADD:
            intended.add(name)
        else:
            entries[name] = GitEntry(int.from_bytes(head[24:28]), head[40:].hex())
        if flags & _SKIP_WORKTREE:
            skipped.add(name)
    return Index(entries, skipped, intended, any(each.flags & _STAGE for each in decoded.entries))
