"""Respells a tree's deletions when a workspace moves from one engine to another.

`Tree` reads both spellings at any time, and each step here keeps the meaning, so a conversion
that is cut short is simply done again.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from chimera import paths
from chimera.linux import folders
from chimera.workspace.manifest import MIXED, PORTABLE
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.workspace.bases import Bases
    from chimera.workspace.store import Stored

_DRAFT = b"whiteout.new"


def new_whiteout() -> bytes:
    """No guest's symlink has this target by chance, even in a copy of another workspace."""
    return b"chimera-deleted-" + os.urandom(16).hex().encode()


def convert(stored: Stored, spelling: str) -> None:
    manifest = stored.manifest
    if manifest.spelling == spelling:
        return
    manifest = manifest._replace(whiteout=manifest.whiteout or new_whiteout())
    with Tree(stored) as tree:
        is_empty = not tree.names(paths.ROOT)
    if not is_empty:
        stored.save(manifest._replace(spelling=MIXED), sync=True)
        _respell(stored, spelling)
    stored.save(manifest._replace(spelling=spelling))


def spell_out(tree: Tree, bases: Bases, folder: bytes) -> None:
    """Give a folder that replaces the host's a whiteout for each name that the guest deleted."""
    for path in bases.children(folder):
        if tree.stat(path) is None:
            tree.white_out(path)


def _respell(stored: Stored, spelling: str) -> None:
    from chimera.workspace.opened import Opened
    from chimera.workspace.progress import SILENT
    from chimera.workspace.state import DELETED, FILE, FOLDER
    from chimera.workspace.walk import walk

    with Opened(stored, SILENT) as opened:
        tree, covering, marked = opened.tree, [], [paths.ROOT]
        tree.spelling = spelling
        for entry in walk(tree, opened.bases):
            folder, name = paths.split(entry.path)
            if entry.new.kind == DELETED:
                folders.remove_tree(stored.fd, _DRAFT)
                tree.expect_whiteouts(folder)
                tree.make_whiteout(stored.fd, _DRAFT)
                os.rename(_DRAFT, name, src_dir_fd=stored.fd, dst_dir_fd=tree.writable(folder))
            elif entry.new.kind in (FILE, FOLDER):
                marked.append(entry.path)
                if entry.new.kind == FOLDER and entry.covers:
                    covering.append(entry.path)
        if spelling == PORTABLE:
            for path in covering:
                spell_out(tree, opened.bases, path)
            for path in marked:
                tree.remove_own_xattrs(path)
