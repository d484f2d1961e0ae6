"""A `Review` as the page wants it: a compact list, and the rows of one item's diff."""

import itertools
from collections.abc import Iterator
from typing import Any

from chimera.api import GROUP_TITLES, FileDiff, ReviewItem, Workspace
from chimera.gateway import hunks, workspaces
from chimera.gateway.highlight import Highlighter

_MAX_ROWS, _MAX_FILES = 20_000, 200
_MORE = "there is more; `chimera workspace diff --patch` shows all of it"
_WITHHELD = "hidden from the sandbox; `chimera workspace diff --patch` shows it"
_SUSPECT = "The machine went down before this workspace was safely on disk."


class PageReview:
    """It holds no descriptor and no lock, so it can be kept for as long as the page shows it."""

    def __init__(self, workspace: Workspace) -> None:
        self._review = workspace.review()
        self.id, self.revision = workspace.id, self._review.revision

    def as_json(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "time": self._review.time,
            "can_undo": self._review.can_undo,
            "warning": _SUSPECT if self._review.is_suspect else "",
            "groups": GROUP_TITLES,
            "items": list(map(_row, self._review)),
        }

    def details(self, index: int, highlighter: Highlighter, *, as_guest: bool) -> dict[str, Any]:
        """Of a bundle, the content of what is risky, and the names of the rest."""
        item, sections, rows_left = self._review[index], [], _MAX_ROWS
        opening = self._review.files(item, only_risky=item.is_bundle, as_guest=as_guest)
        with opening as (files, is_partial):
            for title, rows in self._sections(item, files, is_partial, highlighter):
                some = list(itertools.islice(rows, rows_left + 1))
                sections.append({"title": title, "rows": some})
                rows_left -= len(some)
                if rows_left < 0 or len(sections) >= _MAX_FILES:
                    some.append(hunks.message(_MORE))
                    return {"files": sections, "is_cut": True}
        return {"files": sections, "is_cut": False}

    def _sections(
        self, item: ReviewItem, files: list[FileDiff], is_partial: bool, highlighter: Highlighter
    ) -> Iterator[tuple[str, Iterator[hunks.Row]]]:
        if is_partial:
            yield "", iter([hunks.message(_WITHHELD)])
        if item.commits:
            lines = [f"{name}, in a commit: {why}" for name, why in item.commits.risks.items()]
            yield "", map(hunks.message, [*lines, *item.commits.lines])
        for file in files:
            is_own = file.path == item.path and not item.is_bundle
            title = f"{file.name} ({file.risk})" if file.risk else file.name
            yield "" if is_own else title, hunks.rows(file, highlighter)
        if item.is_bundle:
            changes = (change for change in self._review.changes(item) if change.is_file)
            yield "", (hunks.message(f"{change.kind} {change.name}") for change in changes)

    def apply(self, picked: list[int]) -> dict[str, Any]:
        items = [self._review[index] for index in picked]
        with workspaces.RestartWatch(self.id) as watch:
            applied = self._review.apply(items, watch)
        return watch.reply(applied.warnings)


def _row(item: ReviewItem) -> list[Any]:
    """A list, and only the facts that apply, since there can be very many."""
    facts = {
        "risk": item.risk,
        "obstacle": item.obstacle,
        "directory": item.is_directory,
        "merged": item.is_merged,
        "outside": item.is_outside,
        "forceable": item.can_force,
        "lost": item.lost,
        "from": item.renamed_from,
        "committed": item.is_committed,
        "stays": item.stays,
        "label": item.commits and item.commits.label,
        "switches": item.commits and item.commits.switches,
        "remark": item.detail != "file, mode 644" and item.detail,
    }
    name = "~/." if item.name == "~/" else item.name  # The page needs a last name for each row.
    applying = {key: value for key, value in facts.items() if value}
    return [item.group, name, item.kind, int(item.is_default), applying]
