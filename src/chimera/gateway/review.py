"""A workspace's changes as the page lists them, and applying exactly what a reviewer saw."""

from __future__ import annotations

import copy
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

from chimera import paths, text
from chimera.api import diff_filter, review
from chimera.api.review import Item
from chimera.errors import UsageError
from chimera.gateway import hunks, workspaces
from chimera.gateway.highlight import Highlighter
from chimera.linux.dirfd import DirCache
from chimera.workspace import groups, store, view
from chimera.workspace.apply import consent, proposal
from chimera.workspace.bases import Bases
from chimera.workspace.changes import REMOVED, Changes, Delta
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.state import DIRECTORY
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.tree import Tree

_MAX_ROWS, _MAX_FILES = 20_000, 200
_MORE = "there is more; `chimera workspace diff --patch` shows all of it"
_CLOSED = "hidden from the sandbox; `chimera workspace diff --patch` shows it"
_SUSPECT = "The machine went down before this workspace was safely on disk."


class _KnownBases(Bases):
    """Records that were read before. Reading them for each file would take longer than its diff."""

    def __init__(self, stored: WorkspaceDir, earlier: Bases) -> None:
        vars(self).update(vars(earlier), _stored=stored, _copies=None)


class PageReview:
    """It holds no descriptor and no lock, so it can be kept for as long as the page shows it."""

    def __init__(self, stored: WorkspaceDir) -> None:
        self.id, self.revision, self.time = stored.id, os.urandom(8).hex(), time.time()
        with view.reading(stored) as it:
            self._whole = proposal.propose(it, everything=True)
            self._changes, self._places = it.changes, self._whole.places
            self._items = list(review.gather(it, self._whole, None).items())
        plan = self._whole.plan
        self._fixed = {path for path, each in plan.obstacles.items() if not each.is_conflict}
        self._fixed.update(delta.path for delta in plan.hidden)
        self._merged = set(plan.merged)
        self._can_undo = stored.has(store.UNDO) or bool(stored.unfinished())
        self._warning = _SUSPECT * stored.manifest.suspect

    def as_json(self) -> dict[str, Any]:
        return {
            "revision": self.revision,
            "time": self.time,
            "can_undo": self._can_undo,
            "warning": self._warning,
            "groups": groups.TITLES,
            "items": [self._row(path, item) for path, item in self._items],
        }

    def _short(self, path: bytes) -> str:
        short = self._places.short(path)
        return "~/." if short == "~/" else short  # The page needs a last name for each row.

    def _row(self, path: bytes, item: Item) -> list[Any]:
        """A list, and only the facts that apply, since there can be very many."""
        last = item.deltas[-1]
        if not item.is_bundle:
            path = last.path  # A directory of dependencies may have just one change.
        is_directory = (last.base if last.kind == REMOVED else last.new).kind == DIRECTORY
        more: dict[str, Any] = {"risk": item.risk, "obstacle": item.obstacle}
        more["folder"], more["merged"] = is_directory or item.is_bundle, path in self._merged
        more["outside"] = item.is_outside
        if item.obstacle:
            more["forceable"] = not any(paths.enclosing(d.path, self._fixed) for d in item.deltas)
            lost = consent.lost(review.in_the_way(self._whole.plan, item.deltas))
            more["lost"] = list(map(self._short, lost))
        if item.kind == review.RENAMED:
            more["from"] = self._short(item.deltas[0].path)
        more["committed"], more["stays"] = item.is_committed, item.stays
        if item.history:
            more["folder"], more["label"] = False, item.history.label
            more["switches"] = item.history.switches
        elif item.is_bundle:
            more["remark"] = f"{text.count(len(item.deltas), 'change')}, applied together"
        elif last.kind == REMOVED and is_directory:
            held = sum(1 for _ in self._changes.bases.below(path))
            more["remark"] = f"with {text.count(held, 'path')} in it"
        elif (warning := review.warning(last)) != "file, mode 644":
            more["remark"] = warning
        kind = item.kind.strip() or (item.deltas[0].kind if item.deltas[0].path == path else "M")
        facts = {name: value for name, value in more.items() if value}
        return [item.group, self._short(path), kind, int(item.picked), facts]

    def _item(self, index: int) -> Item:
        if not 0 <= index < len(self._items):
            raise UsageError(f"this list has no change {index}")
        return self._items[index][1]

    def details(
        self, stored: WorkspaceDir, index: int, highlighter: Highlighter, *, as_guest: bool
    ) -> dict[str, Any]:
        """`as_guest` leaves out what the sandbox may not read."""
        item, changes = self._item(index), copy.copy(self._changes)
        visible = item.deltas
        if as_guest:
            visible = diff_filter.narrow(changes, diff_filter.denied(stored), visible)
        with (
            view.explained(f"read workspace {stored.id}"),
            Tree(stored, locked=stored.try_lock()) as changes.tree,
            DirCache(paths.ROOT) as changes.host,
            closing(_KnownBases(stored, changes.bases)) as changes.bases,
        ):
            files, room = [], _MAX_ROWS
            for title, rows in self._files(changes, item, visible, highlighter):
                some = list(itertools.islice(rows, room + 1))
                files.append({"title": title, "rows": some})
                room -= len(some)
                if room < 0 or len(files) >= _MAX_FILES:
                    some.append(hunks.warning(_MORE))
                    return {"files": files, "is_cut": True}
        return {"files": files, "is_cut": False}

    def _files(
        self, changes: Changes, item: Item, visible: list[Delta], highlighter: Highlighter
    ) -> Iterator[tuple[str, Iterator[hunks.Row]]]:
        """Of a repository, the content of what is risky, and the names of the rest."""
        patch, risks = PatchWriter(changes), self._whole.risks
        if len(visible) < len(item.deltas):
            yield "", iter([hunks.warning(_CLOSED)])
        if item.history:
            lines = [
                f"{self._short(path)}, in a commit: {reason}"
                for path, reason in item.history.risks.items()
            ]
            yield "", map(hunks.warning, [*lines, *item.history.lines])
        shown = [d for d in visible if not item.is_bundle or d.path in risks]
        for pair in patch.pairs(shown):
            path = next(version.path for version in reversed(pair) if version)
            is_own = path == item.deltas[-1].path and not item.is_bundle
            title = self._short(path) + (f" ({risks[path]})" if path in risks else "")
            yield "" if is_own else title, hunks.rows(patch, pair, highlighter)
        if item.is_bundle:
            yield "", (hunks.warning(f"{d.kind} {self._short(d.path)}") for d in item.files)

    def apply(self, stored: WorkspaceDir, picked: list[int]) -> dict[str, Any]:
        deltas = [delta for index in sorted(set(picked)) for delta in self._item(index).deltas]
        picks = review.Picks(deltas, self._whole)
        done = workspaces.carry_out(stored, picks.request, picks)
        return {"restarted": done["restarted"], "notes": done["notes"]}
