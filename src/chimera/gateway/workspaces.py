"""Diff, apply and events for the API. All but the events block, and so run on threads."""

from __future__ import annotations

import asyncio
import itertools
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable
from typing import Any

from chimera import paths, text
from chimera.api import apply as sequence
from chimera.api import diff_filter
from chimera.api.workspace import Change, describe, outcome
from chimera.errors import ChimeraError, UsageError
from chimera.gateway import fleet, replies
from chimera.gateway.models import Apply
from chimera.gateway.replies import HttpError
from chimera.workspace import groups, history, view
from chimera.workspace.apply import proposal
from chimera.workspace.apply.proposal import Say
from chimera.workspace.progress import SILENT
from chimera.workspace.review import gitignore
from chimera.workspace.review.patch import PatchWriter
from chimera.workspace.review.risks import Risks
from chimera.workspace.store import WorkspaceDir
from chimera.workspace.view import WorkspaceView

MAX_PATCH = 64 << 20

_EVENTS_AT_ONCE = 2000
_LOOK_AGAIN = 0.2

Reply = dict[str, Any]


def _places(it: WorkspaceView, given: Iterable[str]) -> list[bytes]:
    return [it.place(fleet.place(it.stored.manifest.cwd, path)) for path in given]


def _listed(changes: list[Change]) -> list[Reply]:
    return [
        {"kind": each.kind, "path": each.path, "group": each.group, "risk": each.risk}
        for each in changes
    ]


def diff(stored: WorkspaceDir, within: list[str]) -> list[Reply]:
    with view.reading(stored) as it:
        deltas, places = it.changes.within(_places(it, within)), proposal.places_of(it)
        return _listed(describe(deltas, places, Risks(it.changes, places).of(deltas)))


def patch(stored: WorkspaceDir, within: list[str]) -> bytes:
    """Unless paths are given, of the project without its repository and what git ignores."""
    denied = diff_filter.denied(stored)
    with view.reading(stored) as it:
        project, made, found = stored.manifest.project, PatchWriter(it.changes), bytearray()
        named = _places(it, within)
        deltas = diff_filter.narrow(it.changes, denied, it.changes.within(named))
        deltas, _ = gitignore.left_out(it.changes, proposal.places_of(it), deltas, named)
        if not within:
            deltas = [d for d in deltas if paths.within(d.path, project)]
        for pair in made.pairs(deltas):
            if not within and any(groups.repository(each.path) for each in pair if each):
                continue
            for line in made.render(pair, project, binary=True):
                found += line
                if len(found) > MAX_PATCH:
                    raise HttpError(413, f"the patch is over {MAX_PATCH >> 20} MiB; give paths")
        return bytes(found)


def restarting(stored: WorkspaceDir, work: Callable[[Say], Reply]) -> Reply:
    """The work's reply or error, with what became of the sandbox."""
    notes: list[str] = []
    was_running = fleet.is_running(stored)
    try:
        reply = work(notes.append)
    except ChimeraError as error:
        error.args = ("; ".join([str(error), *notes]),)
        raise
    restarted = was_running and bool(notes) and fleet.is_running(stored)
    return {**reply, "restarted": restarted, "notes": notes}


def carry_out(
    stored: WorkspaceDir, asked: sequence.ApplyRequest, reviewer: sequence.Reviewer
) -> Reply:
    warnings: list[str] = []

    def work(say: Say) -> Reply:
        applied, found = sequence.run(stored, asked, reviewer, outcome, SILENT, say)
        warnings.extend(found)
        return {
            "changes": _listed(applied.changes),
            "left": _listed(applied.left),
            "conflicts": applied.conflicts,
            "merged": applied.merged,
            "commits": [
                {
                    "id": each.id,
                    "subject": each.subject,
                    "branch": each.branch,
                    "repository": os.fsdecode(each.repository),
                    "files": list(map(os.fsdecode, each.files)),
                }
                for each in applied.commits
            ],
        }

    reply = restarting(stored, work)
    return {**reply, "notes": [*reply["notes"], *warnings]}


def apply(stored: WorkspaceDir, request: Apply) -> Reply:
    if request.paths == []:
        raise UsageError(
            "paths is empty, which would apply the whole project; name some, or leave it out"
        )
    asked = sequence.request(
        [fleet.place(stored.manifest.cwd, path) for path in request.paths or ()],
        everything=request.all,
        dry_run=request.dry_run,
        skip_conflicts=request.skip_conflicts,
        force=request.force,
        yes=request.yes,
        branch=request.branch
        if isinstance(request.branch, str)
        else ""
        if request.branch
        else None,
    )
    reviewer = sequence.Unattended(
        "skip_conflicts applies the rest", 'review them, then send "yes": true'
    )
    return carry_out(stored, asked, reviewer)


def undo(stored: WorkspaceDir) -> Reply:
    return restarting(
        stored, lambda say: {"restored": list(map(text.decode, proposal.undo(stored, SILENT, say)))}
    )


async def events(
    sandboxes: fleet.Fleet, reference: str, kinds: list[str], last: int | None, *, follow: bool
) -> AsyncGenerator[bytes]:
    """A log can be large, so it is read in pieces, and other requests come in between."""
    with sandboxes.open(reference) as stored, history.EventReader(stored, kinds or None) as reader:
        yield b""
        while True:
            is_last = not follow or sandboxes.is_closing or not os.path.isdir(stored.path)
            more, kept = reader.more(), deque[Reply](maxlen=last)
            while some := list(itertools.islice(more, _EVENTS_AT_ONCE)):
                kept.extend(some)
                if last is None:
                    yield _lines(kept)
                    kept.clear()
                await asyncio.sleep(0)
            if kept:
                yield _lines(kept)
            if is_last:
                return
            last = None
            await asyncio.sleep(_LOOK_AGAIN)


def _lines(some: Iterable[Reply]) -> bytes:
    return b"".join(map(replies.line, some))
