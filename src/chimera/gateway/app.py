"""The application: the routes behind the guard, with every error in one form."""

from __future__ import annotations

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import chimera
from chimera import text
from chimera.errors import ChimeraError
from chimera.gateway import page, replies, routes
from chimera.gateway.access import AccessControl
from chimera.gateway.fleet import Fleet
from chimera.gateway.highlight import Highlighter
from chimera.gateway.models import Tightening
from chimera.gateway.replies import Json
from chimera.gateway.tokens import Tokens
from chimera.policy import options, values

_GATEWAYS_OWN = {option.name.rstrip("_") for option in options.OPTIONS}


def make(fleet: Fleet, tokens: Tokens, highlighter: Highlighter) -> ASGIApp:
    app = FastAPI(
        title="Chimera's API",
        version=chimera.__version__,
        description=routes.DESCRIPTION,
        # FastAPI's own pages load their scripts from another site.
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={
            ChimeraError: _failed,
            OSError: _failed,
            RequestValidationError: _invalid,
            HTTPException: _unrouted,
        },
    )
    app.state.fleet, app.state.tokens, app.state.highlighter = fleet, tokens, highlighter
    app.state.listings = {}
    # This only describes the token. The guard checks it, for every address.
    app.include_router(routes.router, dependencies=[Depends(HTTPBearer(auto_error=False))])
    app.include_router(page.router)
    static = page.static_files()

    async def serve_file(request: Request) -> Response:
        content, kind = static[request.scope["path"]]
        return Response(content, media_type=kind)

    for address in static:
        app.add_route(address, serve_file, include_in_schema=False)
    return AccessControl(app, tokens, static)


async def _failed(_: Request, error: Exception) -> Response:
    return replies.failure(error)


async def _unrouted(request: Request, error: HTTPException) -> Response:
    if error.status_code == 400:
        return Json({"error": "the body is not JSON in UTF-8, or is nested too deeply"}, 400)
    asked = f"{request.method} {values.quote(request.scope['path'])}"
    return Json(
        {"error": f"there is no route {asked}; see /docs"}, error.status_code, error.headers
    )


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    flaws = list(error.errors())
    if request.scope["path"] == "/api/sandboxes":
        unknown = {flaw["loc"][-1] for flaw in flaws if flaw["type"] == "extra_forbidden"}
        if fixed := sorted(unknown & _GATEWAYS_OWN):
            return Json(
                {
                    "error": f"only the gateway's command line can give {text.some(fixed)}; "
                    f"a request may tighten {', '.join(Tightening.model_fields)}"
                },
                403,
            )
    told = {str(flaw["loc"][:2]): _explain(flaw) for flaw in flaws[:20]}
    return Json({"error": f"{text.some(list(told.values()), 3)}; see /docs"}, 400)


def _explain(flaw: dict[str, Any]) -> str:
    if flaw["type"] == "json_invalid":
        return f"the body is not JSON at character {flaw['loc'][-1]}"
    name = values.quote(flaw["loc"][:2][-1])
    if flaw["type"] == "extra_forbidden":
        return f"there is no field {name}"
    return f"{name} is missing" if flaw["type"] == "missing" else f"{name} is wrong ({flaw['msg']})"
