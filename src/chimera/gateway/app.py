"""The application: the routes behind access control, with every error in one form."""

from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

import chimera
from chimera import text
from chimera.api import OPTIONS
from chimera.errors import ChimeraError
from chimera.gateway import page, replies, routes
from chimera.gateway.access import AccessControl
from chimera.gateway.fleet import Fleet
from chimera.gateway.highlight import Highlighter
from chimera.gateway.models import Tightening
from chimera.gateway.replies import Json
from chimera.gateway.tokens import Tokens

_GATEWAYS_OWN = {option.name.rstrip("_") for option in OPTIONS}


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
    # This only describes the token. AccessControl checks it, for every address.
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
    asked = f"{request.method} {_quote(request.scope['path'])}"
    message = f"there is no route {asked}; see /docs"
    return Json({"error": message}, error.status_code, error.headers)


async def _invalid(request: Request, error: RequestValidationError) -> Response:
    problems = list(error.errors())
    if request.scope["path"] == "/api/sandboxes":
        unknown = {each["loc"][-1] for each in problems if each["type"] == "extra_forbidden"}
        if fixed := sorted(unknown & _GATEWAYS_OWN):
            cause = f"only the gateway's command line can give {text.some(fixed)}"
            hint = f"a request may tighten {', '.join(Tightening.model_fields)}"
            return Json({"error": f"{cause}; {hint}"}, 403)
    explained = {str(problem["loc"][:2]): _explain(problem) for problem in problems[:20]}
    return Json({"error": f"{text.some(list(explained.values()), 3)}; see /docs"}, 400)


def _explain(problem: dict[str, Any]) -> str:
    if problem["type"] == "json_invalid":
        return f"the body is not JSON at character {problem['loc'][-1]}"
    name = _quote(problem["loc"][:2][-1])
    if problem["type"] == "extra_forbidden":
        return f"there is no field {name}"
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name} is wrong ({problem['msg']})"


def _quote(value: object) -> str:
    """A client's word, however long."""
    word = str(value)
    return text.quote(word if len(word) <= 80 else word[:77] + "...")
