"""The work behind the routes that read or change a workspace. All but `events` blocks."""

import asyncio
import itertools
import os
from collections import deque
from collections.abc import AsyncGenerator, Iterable
from typing import Any, Self

from fastapi import Response

from chimera.api import CapturingReporter, Change, Reviewer, Workspace, Workspaces
from chimera.errors import ChimeraError, UsageError
from chimera.gateway import fleet, models, replies
from chimera.gateway.replies import HttpError, Json

MAX_PATCH = 64 << 20
WARNING_HEADER = "Chimera-Warning"

_MAX_HEADER = 1000
_EVENTS_AT_ONCE = 2000
_POLL_INTERVAL = 0.2

Reply = dict[str, Any]


class RestartWatch(CapturingReporter):
    """Surrounds work that may restart a sandbox, and adds its warnings to the reply or error."""

    def __init__(self, workspace_id: str) -> None:
        super().__init__()
        self.workspace = Workspaces(self).find(workspace_id)
        self._was_running = self.workspace.is_running

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, ChimeraError):
            error.args = ("; ".join([str(error), *self.warnings]),)

    def reply(self, more_warnings: Iterable[str] = ()) -> Reply:
        restarted = self._was_running and bool(self.warnings) and self.workspace.is_running
        return {"restarted": restarted, "notes": [*self.warnings, *more_warnings]}


class _HttpReviewer(Reviewer):
    """Names the options as a request gives them."""

    skip_hint = "skip_conflicts applies the rest"
    yes_hint = 'review them, then send "yes": true'


def _paths(workspace: Workspace, given: Iterable[str]) -> list[bytes]:
    cwd = os.fsencode(workspace.info().cwd)
    return [fleet.resolve_path(cwd, path) for path in given]


def _listed(changes: list[Change]) -> list[Reply]:
    return [
        {"kind": each.kind, "path": each.path, "group": each.group, "risk": each.risk}
        for each in changes
    ]


def diff(workspace: Workspace, within: list[str]) -> Json:
    return Json(_listed(workspace.diff(*_paths(workspace, within))))


def patch(workspace: Workspace, within: list[str], ignored: bool) -> Response:
    with workspace.compare(*_paths(workspace, within), as_guest=True) as comparison:
        made = comparison.patch(ignored=ignored)
        content = made.read(MAX_PATCH)
    if content is None:
        raise HttpError(413, f"the patch is over {MAX_PATCH >> 20} MiB; give paths")
    response = Response(content, media_type="application/octet-stream")
    hint = made.ignored and f"{made.ignored}; ignored=true or a path adds them"
    for warning in filter(None, (hint, made.omitted)):
        # A warning has no control characters, but a guest chose the names in it.
        value = warning.encode("ascii", "backslashreplace")[:_MAX_HEADER].decode().strip()
        response.headers.append(WARNING_HEADER, value)
    return response


def apply(workspace: Workspace, request: models.Apply) -> Json:
    if request.paths == []:
        raise UsageError(
            "paths is empty, which would apply the whole project; name some, or leave it out"
        )
    with RestartWatch(workspace.id) as watch:
        applied = watch.workspace.apply(
            *_paths(watch.workspace, request.paths or ()),
            all=request.all,
            dry_run=request.dry_run,
            skip_conflicts=request.skip_conflicts,
            force=request.force,
            yes=request.yes,
            branch=request.branch,
            reviewer=_HttpReviewer(),
        )
    reply = {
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
    return Json(reply | watch.reply(applied.warnings))


def undo(workspace: Workspace) -> Json:
    with RestartWatch(workspace.id) as watch:
        restored = watch.workspace.undo().restored
    return Json({"restored": restored, **watch.reply()})


def checkpoint(workspace: Workspace) -> Json:
    with RestartWatch(workspace.id) as watch:
        taken = watch.workspace.checkpoint()
    return Json({"checkpoint": taken, **watch.reply()})


def rollback(workspace: Workspace, to: str) -> Json:
    with RestartWatch(workspace.id) as watch:
        watch.workspace.rollback(to)
    return Json({"checkpoint": to, **watch.reply()})


async def events(
    sandboxes: fleet.Fleet, reference: str, kinds: list[str], last: int | None, *, follow: bool
) -> AsyncGenerator[bytes]:
    """A log can be large, so it is read in pieces, and other requests come in between."""
    workspace = Workspaces().find(sandboxes.key_of(reference))
    with workspace.events(*kinds) as reader:
        yield b""
        while True:
            is_last = not follow or sandboxes.is_closing or not workspace.exists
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
            await asyncio.sleep(_POLL_INTERVAL)


def _lines(some: Iterable[Reply]) -> bytes:
    return b"".join(map(replies.line, some))
