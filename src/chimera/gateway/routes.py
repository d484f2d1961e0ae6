"""The routes below /api. They are public, and their docstrings are the OpenAPI description."""

import errno
from collections.abc import Awaitable
from typing import Annotated, TypeVar
from urllib.parse import parse_qsl

from fastapi import APIRouter, Path, Query, Request, Response

from chimera.api import MAX_FILE_SIZE, FileError
from chimera.gateway import exec, models, workspaces
from chimera.gateway.fleet import Fleet, FleetSandbox
from chimera.gateway.replies import LINES, HttpError, Json, StreamReply, while_wanted

DESCRIPTION = """\
Every request needs the header `Authorization: Bearer TOKEN`. An error is \
`{"error": "cause; what to do"}`.

A sandbox goes by its workspace's id or name. `exec`, `files` and `folders` need it running. The \
other routes also work on a workspace that is only kept."""

_T = TypeVar("_T")
_BYTES = "application/octet-stream"
_BINARY = {_BYTES: {"schema": {"type": "string", "format": "binary"}}}
_FILE_STATUSES = {errno.ENOENT: 404, errno.ENOSPC: 507, errno.EDQUOT: 507}
_FILE_STATUSES |= dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), 403)

Id = Annotated[str, Path(description="An id, a unique prefix of one, or a name.")]
PathQuery = Annotated[str, Query(description="Absolute, or relative to the sandbox's `cwd`.")]
PathsQuery = Annotated[list[str] | None, Query(description="Only what is at or below. Can repeat.")]

router = APIRouter(prefix="/api", responses={"4XX": {"model": models.Error}})
_ONE = "/sandboxes/{id}"


def fleet_of(request: Request) -> Fleet:
    fleet: Fleet = request.app.state.fleet
    return fleet


def _paths(request: Request) -> list[str]:
    """FastAPI's own reading would lose the bytes of a name that is no UTF-8."""
    query = request.scope["query_string"].decode("utf-8", "surrogateescape")
    pairs = parse_qsl(query, keep_blank_values=True, errors="surrogateescape")
    return [value for name, value in pairs if name == "path"]


@router.post("/sandboxes", status_code=201, response_model=models.Sandbox)
async def create_sandbox(request: Request, body: models.NewSandbox | None = None) -> Json:
    """Options add to those that the gateway was started with. One that would loosen them gets 403.

    Naming a `workspace` that this gateway runs already gives 200."""
    fleet = fleet_of(request)
    held, is_new = await fleet.start(body or models.NewSandbox())
    return Json(fleet.describe(held), 201 if is_new else 200)


@router.get("/sandboxes", response_model=list[models.Sandbox])
async def list_sandboxes(request: Request) -> Json:
    """Those that this gateway runs, oldest first."""
    fleet = fleet_of(request)
    await fleet.forget_ended()
    return Json([fleet.describe(held) for held in fleet.held.values()])


@router.get(_ONE, response_model=models.Sandbox)
async def get_sandbox(request: Request, id: Id) -> Json:
    fleet = fleet_of(request)
    return Json(fleet.describe(fleet.find(id)))


@router.delete(_ONE, status_code=204)
async def delete_sandbox(request: Request, id: Id) -> Response:
    """Ends its processes. The workspace is kept, unless the sandbox has `rm`."""
    fleet = fleet_of(request)
    await fleet.end(fleet.find(id).id)
    return Response(status_code=204)


@router.post(_ONE + "/exec", response_model=models.Exit, responses={200: {"content": {LINES: {}}}})
async def run_command(request: Request, id: Id, body: models.Exec) -> Response:
    """With `stream`, the lines are `{"stdout": …}` and `{"stderr": …}`, and the last has `status`
    and the fields after it. Closing the connection kills the command."""
    held = fleet_of(request).find(id)
    if body.stream:
        return StreamReply(exec.streamed(held, body))
    return Json(await while_wanted(request.receive, exec.collected(held, body)))


async def _as_guest(held: FleetSandbox, work: Awaitable[_T]) -> _T:
    try:
        with held.use():
            return await work
    except FileError as error:
        raise HttpError(_FILE_STATUSES.get(error.errno or 0, 409), str(error)) from None


@router.get(_ONE + "/files", response_class=Response, responses={200: {"content": _BINARY}})
async def read_file(
    request: Request,
    id: Id,
    path: PathQuery,
    offset: Annotated[int, Query(ge=0, description="Where to start.")] = 0,
    length: Annotated[int | None, Query(ge=0, description="At most this many bytes.")] = None,
) -> Response:
    """Its bytes, as a guest would read them. Over 64 MiB must be read in parts."""
    held, limit = fleet_of(request).find(id), MAX_FILE_SIZE if length is None else length
    target = held.file_path(_paths(request)[-1])
    content = await _as_guest(held, held.box.read_file(target, offset=offset, limit=limit))
    if content.more and length is None:
        raise HttpError(413, f"the file is over {limit >> 20} MiB; give offset and length")
    return Response(content.data, media_type=_BYTES)


@router.put(_ONE + "/files", status_code=204, openapi_extra={"requestBody": {"content": _BINARY}})
async def write_file(request: Request, id: Id, path: PathQuery) -> Response:
    """The body becomes its content, as if a guest wrote it. Directories on the way are made."""
    held = fleet_of(request).find(id)
    target = held.file_path(_paths(request)[-1])
    await _as_guest(held, held.box.write_file(target, await request.body()))
    return Response(status_code=204)


@router.get(_ONE + "/folders", response_model=models.Folder)
async def list_folder(request: Request, id: Id, path: PathQuery = ".") -> Json:
    held = fleet_of(request).find(id)
    target = held.file_path([".", *_paths(request)][-1])
    found = await _as_guest(held, held.box.list_dir(target))
    return Json({"entries": [entry._asdict() for entry in found.entries], "truncated": found.more})


@router.get(_ONE + "/events", response_class=Response, responses={200: {"content": {LINES: {}}}})
async def read_events(
    request: Request,
    id: Id,
    kind: Annotated[str, Query(description="Only these, such as `denied,exit`.")] = "",
    last: Annotated[int | None, Query(ge=0, le=100_000, description="Only the latest.")] = None,
    follow: Annotated[bool, Query(description="Go on until the workspace is gone.")] = False,
) -> Response:
    """One JSON object a line, oldest first."""
    kinds = kind.replace(",", " ").split()
    return StreamReply(workspaces.events(fleet_of(request), id, kinds, last, follow=follow))


@router.get(_ONE + "/diff", response_model=list[models.Change])
async def list_changes(request: Request, id: Id, path: PathsQuery = None) -> Json:
    """Sorted by path. A deleted directory is one change."""
    return await fleet_of(request).run_locked(id, workspaces.diff, _paths(request))


@router.get(_ONE + "/patch", response_class=Response, responses={200: {"content": _BINARY}})
async def read_patch(
    request: Request,
    id: Id,
    path: PathsQuery = None,
    ignored: Annotated[bool, Query(description="Also the files that git ignores.")] = False,
) -> Response:
    """For `git apply` at the top of the project. Without `path`, the project but for `.git` and
    what git ignores. A `Chimera-Warning` header names what is left out."""
    return await fleet_of(request).run_locked(id, workspaces.patch, _paths(request), ignored)


@router.post(_ONE + "/apply", response_model=models.Applied)
async def apply_changes(request: Request, id: Id, body: models.Apply | None = None) -> Json:
    """Takes the project and its repository to the host, or else `paths` or `all`. A conflict, or
    a risky change without `yes`, gives 409 with `paths`, and nothing is written. A running sandbox
    is restarted."""
    return await fleet_of(request).run_locked(id, workspaces.apply, body or models.Apply())


@router.post(_ONE + "/undo", response_model=models.Undone)
async def undo_apply(request: Request, id: Id) -> Json:
    """Restores what the last apply replaced. A running sandbox is restarted."""
    return await fleet_of(request).run_locked(id, workspaces.undo)


@router.post(_ONE + "/checkpoint", response_model=models.Checkpoint)
async def take_checkpoint(request: Request, id: Id) -> Json:
    """Saves the workspace as it is. A running sandbox is restarted."""
    return await fleet_of(request).run_locked(id, workspaces.checkpoint)


@router.post(_ONE + "/rollback", response_model=models.Checkpoint)
async def roll_back(request: Request, id: Id, body: models.Rollback) -> Json:
    """Discards what was written since a checkpoint. A running sandbox is restarted."""
    return await fleet_of(request).run_locked(id, workspaces.rollback, body.checkpoint)


@router.get("/workspaces", response_model=list[models.Workspace])
def list_workspaces(request: Request) -> Json:
    """All that can be opened, oldest first, also those that the command line made."""
    return Json(fleet_of(request).workspaces())


@router.delete("/workspaces/{id}", status_code=204)
async def discard_workspace(
    request: Request,
    id: Id,
    now: Annotated[bool, Query(description="Delete it for good, also from the trash.")] = False,
) -> Response:
    """One that holds unapplied work goes to the trash for seven days. If this gateway runs its
    sandbox, that is ended first."""
    await fleet_of(request).discard(id, now=now)
    return Response(status_code=204)


@router.post("/workspaces/{id}/restore", response_model=models.Restored)
def restore_workspace(request: Request, id: Id) -> Json:
    """Brings one back from the trash. Of several that had one name, that is the last removed."""
    return Json(fleet_of(request).restore(id))
