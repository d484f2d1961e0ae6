"""The `diff` tool's answer: bounded, and with nothing of the host's that the policy hides."""

from collections.abc import Sequence

from pydantic import BaseModel, Field

from chimera import paths, text
from chimera.api import diff_filter, files
from chimera.workspace import groups, view
from chimera.workspace.apply.proposal import places_of
from chimera.workspace.changes import Changes, Delta
from chimera.workspace.review import gitignore
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.review.risks import Risks
from chimera.workspace.store import Store

MAX_CHANGES = 500
MAX_PATCH = 64 << 10


class Change(BaseModel):
    kind: str
    path: str
    risk: str | None = Field(description="Why the user will be asked to look at it closely.")


class Diff(BaseModel):
    total: int
    changes: list[Change] = Field(description="Up to 500, with the project's own files first.")
    patch: str | None
    notes: list[str]


def diff(workspace_id: str, cwd: bytes, wanted: Sequence[str], *, patch: bool) -> Diff:
    with Store().open(workspace_id) as stored:
        denied = diff_filter.denied(stored)
        with view.reading(stored) as it:
            places, order = places_of(it), list(groups.TITLES)
            named = [it.place(files.expanded(path)) for path in wanted]
            deltas = it.changes.within(named)
            visible = sorted(
                diff_filter.narrow(it.changes, denied, deltas),
                key=lambda delta: order.index(places.group(delta.path)),
            )
            total, shown, notes = len(visible), visible[:MAX_CHANGES], []
            if total > len(shown):
                notes.append(f"left out {total - len(shown):,} changes; give paths to see them")
            risks = Risks(it.changes, places).of(shown)
            edits = None
            if patch:
                kept, note = gitignore.left_out(it.changes, places, visible, named)
                notes += [f"{note}; give their paths to see them"] if note else []
                edits = _patch(it.changes, kept[:MAX_CHANGES], cwd, notes)
    listed = [Change(kind=d.kind, path=text.show(d.path), risk=risks.get(d.path)) for d in shown]
    return Diff(total=total, changes=listed, patch=edits, notes=notes)


def _patch(changes: Changes, deltas: list[Delta], cwd: bytes, notes: list[str]) -> str:
    patch, made = PatchWriter(changes), bytearray()
    for pair in patch.pairs([delta for delta in deltas if not groups.repository(delta.path)]):
        names = [version.path for version in pair if version]
        if any(map(groups.repository, names)):
            continue
        start = cwd if all(paths.within(name, cwd) for name in names) else None
        for line in patch.render(pair, start, binary=False):
            made += line
            if len(made) > MAX_PATCH:
                notes.append(f"the patch is cut at {MAX_PATCH >> 10} KiB; give paths to see more")
                return made[:MAX_PATCH].decode(errors="replace")
    return made.decode(errors="replace")
