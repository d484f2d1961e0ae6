"""Base records that came from elsewhere: read within limits, and left with no gap."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from chimera.linux import folders
from chimera.workspace import bases, state
from chimera.workspace.state import FOLDER, UNKNOWN, State
from chimera.workspace.store import Stored
from chimera.workspace.tree import Tree
from chimera.workspace.walk import walk

MOST_BASES = 4_000_000
MOST_NESTING = 1 << 35
"""The sum of each path's length times its depth, which is what it costs to look above it."""
# The longest path and link target, with every byte escaped.
_LONGEST_LINE = 512 << 10
_FURTHER_RECORD = re.compile(rb"\]\s*,")


def read_bases(new: Stored) -> dict[bytes, State]:
    """Raises ValueError."""
    if new.has(bases.FILE):
        count = 0
        with open(os.open(bases.FILE, folders.READ, dir_fd=new.fd), "rb") as file:
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise ValueError("a base is too long")
                count += 1 + len(_FURTHER_RECORD.findall(line))
                check_count(count)
    records = bases.read(new.fd)[0]
    check_nesting(records)
    return records


def check_nesting(found: Iterable[bytes]) -> None:
    if sum(len(path) * path.count(b"/") for path in found) > MOST_NESTING:
        raise ValueError("too many of its paths are nested too deeply")


def check_count(count: int) -> None:
    if count > MOST_BASES:
        raise ValueError(f"it has more than {MOST_BASES:,} base records")


def close_gaps(new: Stored, tree: Tree, recorded: bases.Bases) -> None:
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
        left_out = recorded.children(entry.path) if entry.new.kind == FOLDER else ()
        for path in (entry.path, *left_out):
            base = records.get(path) or entry.base
            if base and base.kind in (FOLDER, UNKNOWN) and not base.rest:
                records[path], has_gaps = base._replace(rest=UNKNOWN), True
    if has_gaps:
        bases.write(new.fd, bases.FILE, records)
