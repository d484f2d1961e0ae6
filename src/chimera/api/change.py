"""`Change`. It is apart from `diff`, whose plain listing would take longer with `dataclasses`."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from chimera import text
from chimera.workspace.changes import REMOVED, Delta
from chimera.workspace.groups import ProjectPlaces
from chimera.workspace.state import FILE


@dataclass(frozen=True, slots=True)
class Change:
    """One path that the sandbox added, modified or deleted."""

    kind: str
    """`A`, `M` or `D`. A deleted directory is one change."""
    path: str
    group: str
    """`project`, `git`, `dependencies`, `scratch` or `elsewhere`."""
    risk: str | None
    """Why `apply` needs a yes for it, if it does."""
    type: str = field(default=FILE, compare=False)
    """What is there, or was before a deletion, as `diff --json` names it."""

    def __str__(self) -> str:
        return f"{self.kind} {text.show(self.path)}"


def as_changes(
    deltas: Iterable[Delta], places: ProjectPlaces, risks: Mapping[bytes, str]
) -> list[Change]:
    return [
        Change(
            kind,
            os.fsdecode(path),
            places.group(path),
            risks.get(path),
            (base if kind == REMOVED else new).kind,
        )
        for path, kind, new, base in deltas
    ]
