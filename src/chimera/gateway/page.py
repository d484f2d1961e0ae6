"""The page's files, and the routes that only it uses. None of them is public."""

import os
from importlib import resources

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel

from chimera.api import Workspace, home
from chimera.gateway.replies import HttpError, Json
from chimera.gateway.review import PageReview
from chimera.gateway.routes import fleet_of

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_PAGES = {"index.html": "/", "docs.html": "/docs"}
# A list of 50,000 changes takes about 50 MB.
_MAX_LISTINGS = 3

router = APIRouter(prefix="/page", include_in_schema=False)


def static_files() -> dict[str, tuple[bytes, str]]:
    """The content and type for each address."""
    return {
        _PAGES.get(file.name, f"/static/{file.name}"): (file.read_bytes(), _TYPES[ending])
        for file in (resources.files("chimera.gateway") / "static").iterdir()
        if (ending := file.name.rpartition(".")[2]) in _TYPES
    }


class _Picks(BaseModel):
    """The items that were ticked, by their places in the list of that revision."""

    revision: str
    picked: list[int]


def _listing(request: Request, id: str, revision: str) -> PageReview:
    found: PageReview | None = request.app.state.listings.get(revision)
    if found is None or found.id != id:
        raise HttpError(410, "this list of changes has expired; review the new one")
    return found


@router.post("/session")
async def session(request: Request) -> Json:
    creates = fleet_of(request).ceiling is not None
    token = request.app.state.tokens.made
    return Json({"token": token, "creates": creates, "home": os.fsdecode(home())})


@router.get("/{id}/changes")
async def changes(request: Request, id: str) -> Json:
    def listed(workspace: Workspace) -> tuple[PageReview, Json]:
        made = PageReview(workspace)
        return made, Json(made.as_json())

    listing, reply = await fleet_of(request).run_locked(id, listed)
    kept: dict[str, PageReview] = request.app.state.listings
    kept[listing.revision] = listing
    for revision in list(kept)[:-_MAX_LISTINGS]:
        del kept[revision]
    return reply


@router.get("/{id}/changes/{revision}/{index}")
async def details(request: Request, id: str, revision: str, index: int) -> Response:
    listing, highlighter = _listing(request, id, revision), request.app.state.highlighter
    as_guest = fleet_of(request).ceiling is not None
    return await fleet_of(request).run_locked(
        id, lambda _: Json(listing.details(index, highlighter, as_guest=as_guest))
    )


@router.post("/{id}/apply")
async def apply(request: Request, id: str, body: _Picks) -> Json:
    listing = _listing(request, id, body.revision)
    return Json(await fleet_of(request).run_locked(id, lambda _: listing.apply(body.picked)))
