"""Files that Chimera puts in the tree for the length of a run, and that are no guest's change.

There are two kinds: a settings file with its secrets blanked, and a git index in which the hidden
files are marked. They are listed in FILE before they are in the tree, so that whoever opens the
workspace after a crash can take them out.
"""

import hashlib
import os
import stat
from collections.abc import Mapping
from typing import NamedTuple

from chimera import jsontext, paths, text
from chimera.linux import dirfd, host
from chimera.workspace import gitindex
from chimera.workspace.tree import Tree

FILE = b"substitutes.json"
MAX_SIZE = 256 << 20
_DRAFT = FILE + b".draft"


class Substitute(NamedTuple):
    """What tells whether a guest has changed a substituted file."""

    digest: str
    """Of its content while the guest has not changed it. An index is unmarked for this."""
    mode: int
    marks: Mapping[bytes, int] = {}
    """For an index: the bits that were set, by the entries' names."""
    is_guests: bool = False
    """An earlier run left this index, so it stays."""


def digest(content: bytes) -> str:
    return hashlib.sha256(gitindex.without_stat_data(content)).hexdigest()


def announce(workspace: int, listed: Mapping[bytes, Substitute]) -> None:
    rows = {}
    for path, each in listed.items():
        marks = {text.decode(name): bits for name, bits in each.marks.items()}
        rows[text.decode(path)] = {**each._asdict(), "marks": marks}
    dirfd.replace_file(workspace, FILE, jsontext.dumps(rows).encode())


def announced(workspace: int) -> dict[bytes, Substitute]:
    try:
        rows = jsontext.loads(host.read(FILE, workspace))
    except (FileNotFoundError, ValueError):
        return {}  # It was just removed, or the machine went down before it was on disk.
    return {
        text.encode(path): Substitute(**row)._replace(
            marks={text.encode(name): bits for name, bits in row["marks"].items()}
        )
        for path, row in rows.items()
    }


def write(tree: Tree, path: bytes, content: bytes, like: os.stat_result, mode: int) -> None:
    """In one step. git tells by its index's time which files to read, so that is kept too."""
    dirfd.remove_tree(tree.workspace, _DRAFT)
    fd = os.open(_DRAFT, dirfd.CREATE, 0o600, dir_fd=tree.workspace)
    try:
        dirfd.write_all(fd, content)
        if like[4:6] != os.fstat(fd)[4:6] and host.can_give(like.st_uid, like.st_gid):
            os.chown(fd, like.st_uid, like.st_gid)
        os.chmod(fd, mode)
        os.utime(fd, ns=(like.st_atime_ns, like.st_mtime_ns))
    finally:
        os.close(fd)
    directory, name = paths.split(path)
    os.rename(_DRAFT, name, src_dir_fd=tree.workspace, dst_dir_fd=tree.writable(directory))


def read(side: dirfd.DirCache, path: bytes) -> tuple[bytes, os.stat_result] | None:
    """A regular file of the tree or the host, if it is there and not too large."""
    try:
        status = side.stat(path)
        if not status or not stat.S_ISREG(status.st_mode) or status.st_size > MAX_SIZE:
            return None
        with open(side.open(path), "rb") as file:
            return file.read(MAX_SIZE), os.fstat(file.fileno())
    except (PermissionError, *dirfd.MISSING):
        return None


def beside(index: bytes, name: bytes, tree: Tree) -> bytes:
    """The shared part of a split index, as the guest has it."""
    path = paths.join(paths.parent(index), name)
    with dirfd.DirCache(paths.ROOT) as top:
        found = read(tree, path) or read(top, path)
    return found[0] if found else b""


def _unmarked(
    tree: Tree, path: bytes, substitute: Substitute
) -> tuple[bytes, os.stat_result] | None:
    found = read(tree, path)
    if found is None or not substitute.marks:
        return found
    content, status = found
    return gitindex.unmark(content, substitute.marks, lambda name: beside(path, name, tree)), status


def _is_untouched(
    tree: Tree, substitute: Substitute, content: bytes, status: os.stat_result
) -> bool:
    """git gives each new index the mode that the umask says."""
    has_its_mode = bool(substitute.marks) or tree.mode(status) == substitute.mode
    return has_its_mode and digest(content) == substitute.digest


def untouched(tree: Tree) -> set[bytes]:
    """Those that a running guest has left as they were."""
    return {
        path
        for path, substitute in announced(tree.workspace).items()
        if (found := _unmarked(tree, path, substitute)) and _is_untouched(tree, substitute, *found)
    }


def take_out(tree: Tree) -> None:
    """Call when every guest has ended. What a guest changed stays, but loses its marks."""
    for path, substitute in announced(tree.workspace).items():
        if found := _unmarked(tree, path, substitute):
            content, status = found
            if not substitute.is_guests and _is_untouched(tree, substitute, content, status):
                os.unlink(paths.split(path)[1], dir_fd=tree.writable(paths.parent(path)))
            elif substitute.marks:
                write(tree, path, content, status, tree.mode(status))
    for name in (_DRAFT, FILE):
        dirfd.remove_tree(tree.workspace, name)
