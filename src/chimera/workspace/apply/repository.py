"""What an apply must know of git: a reference is worthless without the objects that it names."""

import re
from collections.abc import Container

from chimera import paths
from chimera.linux.dirfd import MISSING, DirCache
from chimera.workspace import groups, state
from chimera.workspace.apply.steps import Swap
from chimera.workspace.state import DIRECTORY

_OBJECTS = re.compile(rb"/\.git/(modules/.+/)?objects(/([0-9a-f]{2}|pack)(/|\Z)|\Z)", re.DOTALL)
_REFERENCES = re.compile(rb"/refs/|/reftable/|/(HEAD|packed-refs|index)\Z")


def is_object(path: bytes) -> bool:
    """A loose object, a pack, or a directory of them."""
    return b"/objects" in path and bool(_OBJECTS.search(path))


def rank(swap: Swap) -> int:
    """Objects come before the refs that name them, and nothing is removed before all is there."""
    if is_object(swap.path):
        # Git finds a pack by its index, so the pack is the first to come and the last to go.
        is_pack = swap.path.endswith(b".pack")
        return 1 - is_pack if swap.pieces else 5 + is_pack
    if not swap.pieces:
        return 4
    return 3 if groups.repository(swap.path) else 2


def is_used_since(host: DirCache, repository: bytes, when: int, but: Container[bytes] = ()) -> bool:
    """Whether the host's git has written a reference or an index, which may name any object."""
    pending = [repository]
    while pending:
        path = pending.pop()
        try:
            now = state.NOTHING if path in but or is_object(path) else state.of(host.stat(path))
            if now.kind == DIRECTORY:
                pending += [paths.join(path, name) for name in host.names(path)]
            elif now.mtime > when and _REFERENCES.search(path, len(repository)):
                return True
        except (PermissionError, *MISSING):
            return True
    return False
