"""A workspace's tree and bases in the form in which they travel: free of this machine."""

import base64
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from chimera import paths, text
from chimera.linux import dirfd
from chimera.workspace import state
from chimera.workspace.bases.walk import walk
from chimera.workspace.state import ABSENT, DELETED, DIRECTORY, FIFO, FILE, LINK, OTHER, State
from chimera.workspace.tree import ACCESS_ACL, raw_acl, user_xattrs
from chimera.workspace.view import WorkspaceView

OPAQUE = "opaque"
"""A directory that replaces the host's."""
HARD_LINK = "twin"
"""A further name of the file at `target`."""
DIRECTORIES = (DIRECTORY, OPAQUE)
NO_OWNER = -1
"""Only root's tree keeps owners. This stands for whoever owns the path where it arrives."""

_KINDS = (FILE, DIRECTORY, OPAQUE, LINK, FIFO, DELETED, HARD_LINK)
_TYPES = [str, str, int, int, int, int, int, str, dict, list]
_dumps = json.JSONEncoder(separators=(",", ":")).encode


class PortableEntry(NamedTuple):
    """An entry of a tree, without inodes or anything else that is true on one machine only."""

    path: bytes
    kind: str
    mode: int = 0
    mtime: int = 0
    uid: int = NO_OWNER
    gid: int = NO_OWNER
    size: int = 0
    target: bytes = b""
    xattrs: Mapping[str, bytes] = {}
    """The user's, and the access ACL."""
    parts: tuple[tuple[int, bytes], ...] = ()
    """A file's content, as offsets with the names that its source has for what goes there."""

    @property
    def user_xattrs(self) -> dict[str, bytes]:
        return {name: value for name, value in self.xattrs.items() if name != ACCESS_ACL}

    def encode(self) -> bytes:
        xattrs = {name: base64.b64encode(value).decode() for name, value in self.xattrs.items()}
        parts = [(offset, key.hex()) for offset, key in self.parts]
        row = (text.decode(self.path), *self[1:7], text.decode(self.target), xattrs, parts)
        return _dumps(row).encode() + b"\n"


def decode(line: bytes) -> PortableEntry:
    """Checks the form alone. Raises ValueError."""
    row: Any = json.loads(line)
    if type(row) is not list or list(map(type, row)) != _TYPES or row[1] not in _KINDS:
        raise ValueError("an entry has the wrong form")
    try:
        xattrs = {name: base64.b64decode(value, validate=True) for name, value in row[8].items()}
        parts = tuple((offset, bytes.fromhex(key)) for offset, key in row[9])
    except TypeError:
        raise ValueError("an entry has the wrong form") from None
    if any(type(offset) is not int for offset, _ in parts):
        raise ValueError("an entry has the wrong form")
    return PortableEntry._make((text.encode(row[0]), *row[1:7], text.encode(row[7]), xattrs, parts))


def keeps_owners() -> bool:
    return os.geteuid() == 0


def of(view: WorkspaceView) -> tuple[list[PortableEntry], dict[bytes, State]]:
    """The entries, still without their parts, and the bases. Both are sorted by path."""
    tree, owned = view.tree, keeps_owners()
    view.progress.begin("listing", view.workspace.manifest.entries)
    found: dict[bytes, PortableEntry] = {}
    names: dict[int, list[bytes]] = {}
    for path, new, base, _, status in walk(tree, view.bases):
        view.progress.tick()
        if new.kind in (DELETED, OTHER):  # A socket means nothing once its server has ended.
            if new.kind == DELETED or not base or base.kind != ABSENT:
                found[path] = PortableEntry(path, DELETED)
            continue
        entry = PortableEntry(path, new.kind, new.mode, new.mtime)
        if owned:
            entry = entry._replace(uid=new.uid, gid=new.gid)
        if new.kind == LINK:
            entry = entry._replace(target=tree.readlink(path))
        elif new.kind == DIRECTORY:
            kind = OPAQUE if tree.is_opaque(path) else DIRECTORY
            entry = entry._replace(kind=kind, xattrs=state.directory_xattrs(tree, path))
        elif new.kind == FILE:
            with open(tree.open(path), "rb", 0) as file:
                entry = entry._replace(size=new.size, xattrs=user_xattrs(file.fileno()))
            if status.st_nlink > 1:
                names.setdefault(new.inode, []).append(path)
        if new.kind in (FILE, DIRECTORY):
            if acl := raw_acl(dirfd.through_proc(*tree.locate(path)), ACCESS_ACL):
                entry = entry._replace(xattrs={**entry.xattrs, ACCESS_ACL: acl})
        found[path] = entry

    records = view.bases.records
    bases = {path: _portable(view, path, records[path], owned) for path in sorted(records)}
    for twins in map(sorted, names.values()):
        found.update({path: PortableEntry(path, HARD_LINK, target=twins[0]) for path in twins[1:]})
        # Whether the guest joined these files shows in whether their bases were one. No file of
        # any host has a negative inode, so this is all that the numbers can say.
        numbers: dict[int, int] = {}
        for path in filter(records.__contains__, twins):
            number = numbers.setdefault(records[path].inode, -len(numbers))
            bases[path] = bases[path]._replace(inode=number)
    return [found[path] for path in sorted(found)], bases


def _portable(view: WorkspaceView, path: bytes, base: State, owned: bool) -> State:
    """Elsewhere only content can show that a file is unchanged, so a missing hash is made now."""
    if base.kind == FILE and not base.digest and not paths.enclosing(path, view.hidden):
        with suppress(PermissionError):
            if state.of(view.host.stat(path))[:6] == base[:6]:
                hashed = state.examined(view.host, path, base)
                base = hashed if state.of(view.host.stat(path))[:6] == base[:6] else base
    uid, gid = (base.uid, base.gid) if owned else (NO_OWNER, NO_OWNER)
    return base._replace(ctime=0, inode=0, uid=uid, gid=gid)
