"""What every request passes first: Host, Origin, the token and the size of its body."""

import re
from collections.abc import Container

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from chimera.gateway.replies import Json
from chimera.gateway.tokens import Tokens

MAX_JSON, MAX_FILE = 16 << 20, 64 << 20
ADMITTED = "chimera.admitted"
"""The key in the scope of a request that brought the token."""

# Any port, since a tunnel changes it. A site that rebinds its name to loopback sends that name.
_HOST = re.compile(rb"(localhost|127\.0\.0\.1|\[::1\])(:\d{1,5})?", re.IGNORECASE)
_HEADERS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    (b"x-content-type-options", b"nosniff"),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"referrer-policy", b"no-referrer"),
    (b"cache-control", b"no-store"),
]


class AccessControl:
    """ASGI middleware that refuses a request, or passes it on with its whole body."""

    def __init__(self, app: ASGIApp, tokens: Tokens, static: Container[str]) -> None:
        """`static`: the page's own files, which a browser must fetch before it has the token."""
        self._app, self._tokens, self._static = app, tokens, static

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def stamped(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        headers = dict(scope["headers"])
        body = self._refusal(scope, headers) or await _body(scope, headers, receive)
        if isinstance(body, Json):
            await body(scope, receive, stamped)
        elif body is not None:
            waiting: list[Message] = [{"type": "http.request", "body": body}]

            async def again() -> Message:
                return waiting.pop() if waiting else await receive()

            # The token has already shut forms out, so `curl -d` needs no header to send JSON.
            headers[b"content-type"] = b"application/json"
            await self._app({**scope, "headers": list(headers.items())}, again, stamped)

    def _refusal(self, scope: Scope, headers: dict[bytes, bytes]) -> Json | None:
        host = headers.get(b"host", b"")
        if not _HOST.fullmatch(host):
            return _error(403, "the Host header must be localhost, 127.0.0.1 or [::1]")
        if headers.get(b"origin", b"http://" + host).lower() != b"http://" + host.lower():
            return _error(403, "only the gateway's own page may call it from a browser")
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and self._tokens.admit(token.strip()):
            scope[ADMITTED] = True
            return None
        if scope["method"] in ("GET", "HEAD") and scope["path"] in self._static:
            return None
        refusal = _error(401, "the token is missing or wrong; send `Authorization: Bearer TOKEN`")
        refusal.headers["www-authenticate"] = "Bearer"
        return refusal


def _error(status: int, message: str) -> Json:
    return Json({"error": message}, status)


async def _body(scope: Scope, headers: dict[bytes, bytes], receive: Receive) -> bytes | Json | None:
    """All of it, so that nothing acts on half. None if the client has gone."""
    limit = (MAX_FILE if scope["method"] == "PUT" else MAX_JSON) if ADMITTED in scope else 0
    body = bytearray()
    while max(len(body), int(headers.get(b"content-length", 0))) <= limit:
        message = await receive()
        if message["type"] == "http.disconnect":
            return None
        body += message.get("body", b"")
        if not message.get("more_body") and len(body) <= limit:
            return bytes(body)
    return _error(413, f"this request's body can have at most {limit >> 20} MiB; send it in parts")
