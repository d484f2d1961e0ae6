"""Renews an agent's login in the guest's stead, so that the host gets only what a vendor issued.

The guest holds a placeholder for the refresh token. When that comes to the token endpoint, Chimera
writes a request of its own with the host's token, saves the answer, and only then passes it on.
Nothing of the guest's request goes along that could select another account or narrow the grant.
"""

import asyncio
import base64
import dataclasses
import fcntl
import json
import os
import time
from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.parse import parse_qsl, urlencode

from chimera import paths
from chimera.network.credentials.host_login import HostLogin
from chimera.network.credentials.vault import Vault
from chimera.network.http import client, codings, match, messages
from chimera.network.http.exchange import Exchange
from chimera.network.http.har import HarEntry
from chimera.network.http.match import Origin
from chimera.network.http.messages import Headers, HttpRequest, HttpResponse, RequestError
from chimera.network.http.upstream import UpstreamContext
from chimera.network.sockets import UnreachableError
from chimera.policy import requests
from chimera.policy.agents import logins
from chimera.policy.agents.logins import Fields, Grant

MAX_BODY = 64 << 10
RENEWALS_PER_MINUTE = 20
_SECONDS = 30
_LOCK_SECONDS = 10
_MIN_SECONDS_LEFT = 600
"""An access token with this many seconds left is handed over, not renewed."""
_PASSED = ("client_id", "client_secret")
_PASSED_TO_SERVERS = (*_PASSED, "resource", "audience", "client_assertion", "client_assertion_type")
_HEADERS = (b"user-agent", b"accept", b"anthropic-beta", b"originator", b"x-goog-api-client")
_FRAMING = (b"content-length", b"content-encoding", b"accept-encoding", b"expect", b"alt-svc")
_JSON, _FORM = b"application/json", b"application/x-www-form-urlencoded"


class TokenEndpoints:
    """Answers guests' requests to the OAuth token endpoints of agents' logins."""

    def __init__(self, vault: Vault, context: UpstreamContext) -> None:
        self._vault, self._context = vault, context
        self._lock = asyncio.Lock()
        self._recent: deque[float] = deque(maxlen=RENEWALS_PER_MINUTE)

    async def serve(self, exchange: Exchange, entry: HarEntry, origin: Origin) -> bool:
        """Whether it has answered the request. Otherwise that is to be relayed."""
        request, path = entry.request, match.path_of(entry.request)
        near = [
            (login, endpoint)
            for login in self._vault.logins
            for endpoint in login.endpoints
            if endpoint.target == origin.target
        ]
        if near and _revokes(path):
            why = "the sandbox blocked this, as it could end your login; sign out on the host"
            await exchange.answer(403, why)
            return True
        here = [(login, each) for login, each in near if each.has(origin.target, origin.tls, path)]
        if not here or request.method != b"POST":
            return False
        await exchange.peek(MAX_BODY, _SECONDS)
        if not entry.sent.is_over or entry.sent.size > MAX_BODY:
            raise RequestError(
                400, f"a request for a token must come whole, in {MAX_BODY >> 10} KB"
            )
        asked = _parameters(request, entry.sent.start)
        token = _string(asked, "refresh_token")
        for login, _ in here:
            if self._grant(login, token, origin, path):
                # A guest that hangs up must not leave the token spent and the new one unread.
                renewal = asyncio.create_task(self._renew(login, request, origin, asked))
                self._vault.track(renewal)
                await _reply(exchange, *await asyncio.shield(renewal))
                return True
        if logins.is_placeholder(token):
            await _reply(exchange, *_signed_out())
            return True
        vendors = [login for login, each in here if each in login.file.vendors]
        if not vendors:
            return False
        headers = messages.without(messages.end_to_end(request.headers), _FRAMING)
        response, body = await self._post(
            origin, dataclasses.replace(request, headers=headers), entry.sent.start
        )
        for login in vendors if response.status == 200 else ():
            _note_sign_in(login, asked, _object(body))
        await _reply(exchange, response, body)
        return True

    def _grant(self, login: HostLogin, token: str, origin: Origin, path: str) -> Grant | None:
        """A token goes only to its own endpoint, though one file may name several."""
        grant = login.grant_for(token)
        own = login.file.endpoints(grant) if grant else ()
        return grant if any(each.has(origin.target, origin.tls, path) for each in own) else None

    async def _renew(
        self, login: HostLogin, request: HttpRequest, origin: Origin, asked: Fields
    ) -> tuple[HttpResponse, bytes]:
        token, path = asked["refresh_token"], match.path_of(request)
        async with self._lock, _locked(paths.parent(login.target)):
            if not (grant := self._grant(login, token, origin, path)):
                return _signed_out()
            if answer := _unused_token(login, grant):
                response, body = _json(200, answer)
            else:
                self._admit()
                response, body = await self._post(origin, *_renewal(request, asked, grant))
                answer = _object(body)
                if response.status == 200 and _string(answer, "access_token"):
                    login.renew(dataclasses.replace(grant, fields=dict(grant.fields)), answer)
                    name, file = login.file.agent, login.file.path
                    self._context.backend.log("login", agent=name, path=file)
        if logins.is_placeholder(token):
            body = json.dumps(answer).encode() if answer else body  # in one known form
            for real in filter(None, (_string(answer, "refresh_token"), grant.refresh)):
                body = body.replace(json.dumps(real)[1:-1].encode(), token.encode())
        return response, body

    def _admit(self) -> None:
        if self._vault.is_ending:
            raise RequestError(503, "the sandbox is ending")
        now = time.monotonic()
        if len(self._recent) == RENEWALS_PER_MINUTE and now - self._recent[0] < 60:
            raise RequestError(
                429, f"a login is renewed at most {RENEWALS_PER_MINUTE} times a minute"
            )
        self._recent.append(now)

    async def _post(
        self, origin: Origin, request: HttpRequest, body: bytes
    ) -> tuple[HttpResponse, bytes]:
        context, name = self._context, origin.target.host if origin.tls else None
        request = dataclasses.replace(request, has_body=True, version="HTTP/1.1")
        try:
            async with asyncio.timeout(_SECONDS):
                outbound = await context.backend.dial(origin.target, plain_http=not origin.tls)
                response, answer = await client.exchange(
                    outbound, context.trust, name, request, body
                )
            return response, codings.start_of(answer, response.headers, client.MAX_ANSWER)[0]
        except TimeoutError:
            raise RequestError(504, f"the server sent no answer in {_SECONDS} s") from None
        except UnreachableError as error:
            raise RequestError(502, error.strerror or str(error)) from None
        except (OSError, ValueError):
            raise RequestError(502, "the server's answer could not be read") from None


def _revokes(path: str) -> bool:
    try:
        ends = (each.lower().rstrip("/").rpartition("/")[2] for each in requests.readings(path))
    except ValueError:
        return True
    return any(each.startswith(("revoke", "revocation")) for each in ends)


def _is_json(request: HttpRequest) -> bool:
    return b"json" in (messages.value_of(request.headers, b"content-type") or b"").lower()


def _parameters(request: HttpRequest, body: bytes) -> Fields:
    return _object(body) if _is_json(request) else dict(parse_qsl(body.decode(errors="replace")))


def _object(body: bytes) -> Fields:
    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(body), dict):
            return found
    return {}


def _string(fields: Fields, name: str) -> str:
    value = fields.get(name)
    return value if isinstance(value, str) else ""


def _renewal(guests: HttpRequest, asked: Fields, grant: Grant) -> tuple[HttpRequest, bytes]:
    names = _PASSED_TO_SERVERS if grant.server else _PASSED
    fields = {"grant_type": "refresh_token", "refresh_token": grant.refresh}
    fields |= {name: value for name in names if (value := _string(asked, name)) and value.isascii()}
    # To ask for no scope is to ask for all that were granted.
    if (wanted := _string(asked, "scope").split()) and grant.scopes:
        fields["scope"] = " ".join(dict.fromkeys([*filter(str.isascii, wanted), *grant.scopes]))
    headers: Headers = [
        (name, value)
        for name, value in guests.headers
        if name.lower() in _HEADERS or (grant.server and name.lower() == b"authorization")
    ]
    headers.append((b"Content-Type", _JSON if _is_json(guests) else _FORM))
    body = json.dumps(fields) if _is_json(guests) else urlencode(fields)
    path = guests.target.partition(b"?")[0]
    return HttpRequest(b"POST", path, guests.authority, headers, True), body.encode()


def _unused_token(login: HostLogin, grant: Grant) -> Fields:
    """What the host or another sandbox has got meanwhile. Renewing might invalidate it."""
    left = grant.seconds_left(time.time())
    expires_soon = left is not None and left < _MIN_SECONDS_LEFT
    if grant.access in login.given or not grant.access or expires_soon:
        return {}
    login.given.add(grant.access)
    answer = {
        "access_token": grant.access,
        "token_type": "Bearer",
        "refresh_token": grant.refresh,
        "id_token": grant.id_token,
        "expires_in": left and int(left),
        "scope": " ".join(grant.scopes),
    }
    return {name: value for name, value in answer.items() if value}


def _note_sign_in(login: HostLogin, asked: Fields, answer: Fields) -> None:
    """So that the user learns whose login it is from the vendor, and not from the guest."""
    claims = {}
    with suppress(ValueError, IndexError):
        claims = _object(base64.urlsafe_b64decode(_string(answer, "id_token").split(".")[1] + "=="))
    named = answer.get("account")
    account = _string(named, "email_address") if isinstance(named, dict) else ""
    traded = {_string(asked, name) for name in ("refresh_token", "subject_token")} - {""}
    tokens = (_string(answer, name) for name in ("access_token", "refresh_token", "id_token"))
    account = account or _string(claims, "email") or login.account_of(traded)
    login.note_issued(list(filter(None, tokens)), account)


@asynccontextmanager
async def _locked(directory: bytes) -> AsyncIterator[None]:
    """Two sandboxes must not spend one token. The wait is bounded, as a guest may hold the lock."""
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        yield
        return
    try:
        deadline = time.monotonic() + _LOCK_SECONDS
        while time.monotonic() < deadline:
            try:
                fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                await asyncio.sleep(0.05)
                continue
            except OSError:
                pass  # This file system has no locks.
            break
        yield
    finally:
        os.close(fd)


def _json(status: int, fields: Fields) -> tuple[HttpResponse, bytes]:
    return HttpResponse(status, [(b"Content-Type", _JSON)], True), json.dumps(fields).encode()


def _signed_out() -> tuple[HttpResponse, bytes]:
    why = "chimera: the host has no login that is renewed here"
    return _json(400, {"error": "invalid_grant", "error_description": why})


async def _reply(exchange: Exchange, response: HttpResponse, body: bytes) -> None:
    headers = messages.without(messages.end_to_end(response.headers), _FRAMING)
    headers.append((b"Content-Length", b"%d" % len(body)))
    await exchange.reply(HttpResponse(response.status, headers, True, response.reason), body)
