"""The `diff` tool's answer: bounded, and with nothing of the host's that the policy hides."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from chimera import text
from chimera.api import Patch, Workspaces, expand_home

MAX_CHANGES = 500
MAX_PATCH = 64 << 10


class ListedChange(BaseModel):
    """One path that was added (A), modified (M) or deleted (D)."""

    kind: str
    path: str
    risk: str | None = Field(description="Why the user will be asked to look at it closely.")


class Diff(BaseModel):
    """What the sandbox has changed so far."""

    total: int
    changes: list[ListedChange] = Field(
        description="Up to 500, with the project's own files first."
    )
    patch: str | None
    notes: list[str]


def diff(workspace_id: str, cwd: bytes, wanted: Sequence[str], *, patch: bool) -> Diff:
    workspace, edits, notes = Workspaces().find(workspace_id), None, []
    with workspace.compare(*map(expand_home, wanted), as_guest=True) as comparison:
        shown = comparison.changes(limit=MAX_CHANGES)
        if (rest := comparison.count - len(shown)) > 0:
            notes.append(f"left out {rest:,} changes; give paths to see them")
        if patch:
            made = comparison.patch(cwd, outside=True, git="none", limit=MAX_CHANGES)
            if made.ignored:
                notes.append(f"{made.ignored}; give their paths to see them")
            edits = _bounded(made, notes)
    listed = [ListedChange(kind=c.kind, path=text.show(c.path), risk=c.risk) for c in shown]
    return Diff(total=comparison.count, changes=listed, patch=edits, notes=notes)


def _bounded(patch: Patch, notes: list[str]) -> str:
    content = bytearray()
    for line in (line for file in patch.files for line in file.readable_lines()):
        content += line
        if len(content) > MAX_PATCH:
            notes.append(f"the patch is cut at {MAX_PATCH >> 10} KiB; give paths to see more")
            break
    return content[:MAX_PATCH].decode(errors="replace")
