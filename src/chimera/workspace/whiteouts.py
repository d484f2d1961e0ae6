"""Converts a tree from one whiteout format to the other, when another engine takes it over.

`Tree` reads both formats at any time, and each step here keeps the meaning, so a conversion that
is cut short is simply done again.
"""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from chimera import paths
from chimera.workspace.manifest import MIXED, PORTABLE
from chimera.workspace.progress import SILENT
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree

if TYPE_CHECKING:
    from chimera.workspace.bases import Bases


def new_whiteout() -> bytes:
    """No guest's symlink has this target by chance, even in a copy of another workspace."""
    return b"chimera-deleted-" + os.urandom(16).hex().encode()


def convert(workspace: WorkspaceDir, whiteout_format: str) -> None:
    manifest = workspace.manifest
    if manifest.whiteout_format == whiteout_format:
        return
    manifest = manifest._replace(whiteout=manifest.whiteout or new_whiteout())
    with Tree(workspace) as tree:
        is_empty = not tree.names(paths.ROOT)
    if not is_empty:
        workspace.save(manifest._replace(whiteout_format=MIXED), sync=True)
        _rewrite(workspace, whiteout_format)
    workspace.save(manifest._replace(whiteout_format=whiteout_format))


def white_out_deleted(tree: Tree, bases: Bases, directory: bytes) -> None:
    """Give a directory that replaces the host's a whiteout for each name that the guest deleted."""
    for path in bases.children(directory):
        if tree.stat(path) is None:
            tree.white_out(path)


def _rewrite(workspace: WorkspaceDir, whiteout_format: str) -> None:
    # These load hashlib, which a run that writes nothing does without.
    from chimera.workspace.bases.walk import walk
    from chimera.workspace.state import DELETED, DIRECTORY, FILE
    from chimera.workspace.view import WorkspaceView

    with WorkspaceView(workspace, SILENT) as view:
        tree, covering, marked = view.tree, [], [paths.ROOT]
        tree.whiteout_format = whiteout_format
        for entry in walk(tree, view.bases):
            if entry.new.kind == DELETED:
                tree.replace_with_whiteout(entry.path)
            elif entry.new.kind in (FILE, DIRECTORY):
                marked.append(entry.path)
                if entry.new.kind == DIRECTORY and entry.covers:
                    covering.append(entry.path)
        if whiteout_format == PORTABLE:
            for path in covering:
                white_out_deleted(tree, view.bases, path)
            for path in marked:
                tree.remove_own_xattrs(path)
