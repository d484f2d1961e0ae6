"""Makes a workspace from elsewhere one of this host: its base records and its manifest."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import closing

from chimera import paths
from chimera.linux import dirfd, host, mounts
from chimera.policy.options import Policy
from chimera.workspace import bases, state, view, whiteouts
from chimera.workspace.bases.walk import walk
from chimera.workspace.manifest import PORTABLE, Manifest
from chimera.workspace.state import DIRECTORY, UNKNOWN, State
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree, can_hold_deletions

MAX_BASES = 4_000_000
MAX_NESTING = 1 << 35
"""The sum of each path's length times its depth, which is what it costs to look above it."""
# The longest path and link target, with every byte escaped.
_MAX_LINE = 512 << 10
_MAX_NAME = 255
_FURTHER_RECORD = re.compile(rb"\]\s*,")


def read_bases(new: WorkspaceDir) -> dict[bytes, State]:
    """Raises ValueError."""
    if new.has(bases.FILE):
        count = 0
        with open(os.open(bases.FILE, dirfd.READ, dir_fd=new.fd), "rb") as file:
            while line := file.readline(_MAX_LINE):
                if len(line) == _MAX_LINE:
                    raise ValueError("a base is too long")
                count += 1 + len(_FURTHER_RECORD.findall(line))
                check_count(count)
    records = bases.read(new.fd)[0]
    if not all(map(paths.is_normal, records)):
        raise ValueError("a base has no absolute path")
    check_paths(records)
    return records


def check_paths(found: Iterable[bytes], so_far: int = 0) -> int:
    """Returns the sum, for a caller that has its paths one by one."""
    total = so_far
    for path in found:
        if len(path) > _MAX_NAME and max(map(len, path.split(b"/"))) > _MAX_NAME:
            raise ValueError(f"a name is too long, at over {_MAX_NAME} bytes")
        total += len(path) * path.count(b"/")
    if total > MAX_NESTING:
        raise ValueError("too many of its paths are nested too deeply")
    return total


def check_count(count: int) -> None:
    if count > MAX_BASES:
        raise ValueError(f"it has more than {MAX_BASES:,} base records")


def local_whiteout_format(new: WorkspaceDir) -> Manifest:
    """For the `Tree` to be filled. This state directory may be unable to hold overlayfs's."""
    local = Manifest(0, b"/", b"/", b"/", (), Policy())
    if can_hold_deletions(new.fd, mounts.current()):
        return local
    return local._replace(whiteout_format=PORTABLE, whiteout=whiteouts.new_whiteout())


def adopt(
    new: WorkspaceDir,
    tree: Tree,
    described: Manifest,
    local: Manifest,
    opaque: Mapping[bytes, bool],
) -> Manifest:
    """Once the tree is filled and the bases are written. `opaque` has each of its directories.

    Returns the manifest to save, which has none of the grants.
    """
    with closing(bases.Bases(new)) as recorded:
        if local.whiteout_format == PORTABLE:
            replacing = {path for path, is_opaque in opaque.items() if is_opaque}
            for path in opaque if replacing else ():
                if paths.enclosing(path, replacing):
                    whiteouts.white_out_deleted(tree, recorded, path)
        _close_gaps(new, tree, recorded)
        entries, size = view.tally(tree, recorded)
    return described._replace(
        created=time.time(),
        name=None,
        whiteout_format=local.whiteout_format,
        whiteout=local.whiteout,
        policy=described.policy.restrictions(),
        unstored=(),  # A stranger must not have the run ask for a secret.
        began=0,
        since=1,  # Any reference of this host's may be news to the guest.
        foreign=True,
        boot=host.boot_id(),
        entries=entries,
        size=size,
    )


def _close_gaps(new: WorkspaceDir, tree: Tree, recorded: bases.Bases) -> None:
    """Mark as unknown whatever has no record, and every listing that is missing.

    The next run would take those for its own doing, and fill them in from this host. `apply` would
    then see no conflict, and a push would carry the host's names and contents away.
    """
    records, has_gaps = recorded.records, False
    for entry in walk(tree, recorded):
        if entry.base is None:
            records[entry.path], has_gaps = state.UNPROVEN, True
        if not entry.covers:
            continue
        left_out = recorded.children(entry.path) if entry.new.kind == DIRECTORY else ()
        for path in (entry.path, *left_out):
            base = records.get(path) or entry.base
            if base and base.kind in (DIRECTORY, UNKNOWN) and not base.rest:
                records[path], has_gaps = base._replace(rest=UNKNOWN), True
    if has_gaps:
        bases.write(new.fd, bases.FILE, records)
