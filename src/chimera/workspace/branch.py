"""A new workspace that starts as a copy of another."""

from __future__ import annotations

import time

from chimera import events, paths
from chimera.linux import host
from chimera.linux.folders import Folders
from chimera.workspace import bases, opened, pins, store
from chimera.workspace.copying import copy_tree
from chimera.workspace.progress import Progress


def branch(source: store.Stored, name: str | None, progress: Progress) -> store.Stored:
    """The copy is returned open and locked. It has no apply to undo."""
    with opened.locked(source, "copy", progress) as original:
        source.refuse_unfinished()
        copy = source.store.create_unseen()
        try:
            progress.begin("copying", source.manifest.entries)
            with Folders(store.TREE, copy.fd) as tree:
                copy_tree(original.tree, paths.ROOT, tree, paths.ROOT, progress.tick)
            with Folders(b".", source.fd) as old, Folders(b".", copy.fd) as new:
                for file in filter(
                    source.has, (bases.FILE, bases.COPIES, events.FILE, store.LINEAGE)
                ):
                    copy_tree(old, b"/" + file, new, b"/" + file, progress.tick)
            for file in (pins.FILE, pins.PENDING):
                pins.share(source.fd, copy.fd, file, file)
            copy.save(source.manifest._replace(created=time.time(), name=None, boot=host.boot_id()))
            copy.reveal(name)
        except BaseException:
            copy.discard()
            copy.close()
            raise
    return copy
