"""Relays one request to the server and its response to the guest, each piece as it comes."""

import asyncio
import dataclasses
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import quote

from chimera.network.http import codings, http1, http2, limits, messages, secrets, websocket
from chimera.network.http.har import HarEntry
from chimera.network.http.match import REROUTING, Origin
from chimera.network.http.messages import (
    EndOfBody,
    GuestGoneError,
    Headers,
    HttpRequest,
    HttpResponse,
    HttpStream,
    NotProcessedError,
    Part,
    RequestError,
    tokens,
    without,
)
from chimera.network.http.secrets import Scrubber, Secret, Substitutions
from chimera.network.http.upstream import Upstream

_REPEATABLE = (b"GET", b"HEAD", b"OPTIONS")
_COMPRESSING = (b"accept-encoding", b"grpc-accept-encoding", b"sec-websocket-extensions")
_UNREADABLE = "the answer is compressed in a way that Chimera cannot search for secrets"


@dataclasses.dataclass(frozen=True, slots=True)
class ExchangeContext:
    """What the requests on one connection have in common."""

    origin: Origin
    upstream: Upstream
    secrets: Sequence[Secret]
    """Those that may be sent."""
    echoes: Substitutions | None
    has_rules: bool
    is_recorded: bool


class Exchange:
    """One request and its response, on their way between the guest and a server."""

    def __init__(
        self,
        guest: HttpStream,
        entry: HarEntry,
        shared: ExchangeContext,
        on_status: Callable[[], None],
    ) -> None:
        """`on_status` is called once the status is known, before the guest gets it."""
        self._guest, self._entry, self._shared, self._on_status = guest, entry, shared, on_status
        self._request = entry.request
        self._peeked: deque[Part] = deque()
        self._is_peeked = self._is_continued = False
        self._echoes = shared.echoes
        self._interruption: Exception | None = None
        self._timeout: asyncio.Timeout | None = None
        self._has_response = False

    async def peek(self, size: int, seconds: float) -> None:
        """Reads over `size` bytes of the body into the entry, if they come in time."""
        self._is_peeked = True
        if not self._request.has_body:
            return
        if tokens(self._request.headers, b"expect") == [b"100-continue"]:
            self._is_continued = True
            await self._inform(HttpResponse(100, [], False, b"Continue"))
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._entry.sent.is_over and self._entry.sent.size <= size:
                    self._peeked.append(await self._from_guest())

    async def _from_guest(self) -> Part:
        part = await self._guest.receive()
        if isinstance(part, EndOfBody):
            self._entry.sent.is_over = True
            return EndOfBody([] if self._is_peeked else _trailers(part))  # The judge is shown none.
        if isinstance(part, bytes) and (self._shared.is_recorded or self._is_peeked):
            self._entry.sent.add(part)
        return part

    async def _inform(self, response: HttpResponse) -> None:
        if self._request.version != "HTTP/1.0":
            await self._guest.send(response)

    async def _to_guest(self, part: HttpResponse | bytes | EndOfBody) -> None:
        entry = self._entry
        if isinstance(part, HttpResponse):
            entry.response, entry.answered = part, time.time()
            self._on_status()
        elif isinstance(part, EndOfBody):
            entry.received.is_over = True
        elif not part:
            return
        elif self._shared.is_recorded:
            entry.received.add(part)
        await self._guest.send(part)

    async def answer(self, status: int, message: str) -> None:
        """With Chimera's own words."""
        response, body = own_response(status, message, self._request.method)
        if b"trailers" in tokens(self._request.headers, b"te") and _is_grpc(self._request):
            response.has_body = False  # Its clients show no body.
            response.headers = [
                (b"content-type", b"application/grpc"),
                (b"grpc-status", b"7" if status == 403 else b"14"),  # denied, or unavailable
                (b"grpc-message", quote(body.strip(), " /:'*").encode()),
            ]
        await self.reply(response, body)

    async def reply(self, response: HttpResponse, body: bytes) -> None:
        await self._to_guest(response)
        if response.has_body:
            await self._to_guest(body)
            await self._to_guest(EndOfBody())

    async def relay(self) -> None:
        shared, request = self._shared, self._request
        name = shared.origin.host_in(request.authority or b"") or shared.origin.target.host
        for is_last_try in (request.has_body, True):
            server = await shared.upstream.open(name)
            # A server may close a connection that it thought idle just as a request is sent.
            may_be_stale = isinstance(server, http1.ToServer) and server.is_used
            try:
                return await self._relay_to(server)
            except RequestError as error:
                is_safe = may_be_stale and request.method in _REPEATABLE and error.status == 502
                may_retry = is_safe or isinstance(error, NotProcessedError)
                if is_last_try or self._has_response or not may_retry:
                    raise
            finally:
                server.close()

    def _outgoing(self, *, is_proxied: bool) -> HttpRequest:
        shared, given = self._shared, self._request.headers
        headers = messages.end_to_end(given)
        if shared.has_rules:
            headers = [each for each in headers if _as_cgi(each[0]) not in REROUTING]
        if self._is_continued:
            headers = without(headers, (b"expect",))
        if shared.echoes:
            headers = [*without(headers, _COMPRESSING), (b"Accept-Encoding", b"identity")]
        elif shared.is_recorded and (offers := tokens(headers, b"accept-encoding")):
            kept = [each for each in offers if each.split(b";")[0].strip() in codings.READABLE]
            headers = without(headers, (b"accept-encoding",))
            headers.append((b"Accept-Encoding", b", ".join(kept) or b"identity"))
        if shared.secrets and shared.echoes and not is_proxied:
            headers, names, back = secrets.reveal(headers, shared.secrets)
            if names:
                self._entry.notes["secrets"] = names
            if back:
                self._echoes = Substitutions({**shared.echoes.pairs, **back})
        if b"trailers" in tokens(given, b"te"):
            headers.append((b"TE", b"trailers"))
        if messages.is_websocket(given):
            headers += messages.TO_WEBSOCKET
        return dataclasses.replace(self._request, headers=headers)

    async def _relay_to(self, server: http1.ToServer | http2.Http2Stream) -> None:
        is_proxied = isinstance(server, http1.ToServer) and server.proxy is not None
        await server.send(self._outgoing(is_proxied=is_proxied))
        upload = asyncio.create_task(self._upload(server))
        try:
            response = await self._response(server)
            if response.status != 101:
                return await self._download(server, response)
        except RequestError as error:
            raise self._interruption or error from None
        finally:
            upload.cancel()
            await asyncio.wait([upload])
        guest = self._guest
        is_sound = messages.is_websocket(response.headers) and not (
            self._echoes and tokens(response.headers, b"sec-websocket-extensions")
        )
        if not (
            is_sound and isinstance(guest, http1.FromGuest) and isinstance(server, http1.ToServer)
        ):
            raise RequestError(502, "the server switched to something that was not asked for")
        response = self._cleaned(response)
        response.headers += messages.TO_WEBSOCKET
        await self._to_guest(response)
        await websocket.relay(guest.switch(), server.switch(), self._echoes)

    async def _upload(self, server: http1.ToServer | http2.Http2Stream) -> None:
        """Sends the body, and then watches for the guest's leaving."""
        try:
            is_over, is_reading = not self._request.has_body, True
            while not is_over:
                part = self._peeked.popleft() if self._peeked else await self._from_guest()
                is_over = isinstance(part, EndOfBody)
                try:
                    if is_reading:
                        await server.send(part)
                except RequestError as error:
                    if error.status == 400:
                        raise
                    is_reading = False  # A server that stops reading may still have answered.
                if is_reading and self._timeout and not self._timeout.expired():
                    now = asyncio.get_running_loop().time()
                    self._timeout.reschedule(now + limits.ANSWER_SECONDS)
            if isinstance(self._guest, http1.FromGuest) and isinstance(server, http1.ToServer):
                await self._guest.wait_for_half_close()
                await self._forward_half_close(server)
        except (RequestError, GuestGoneError) as error:
            self._interruption = error
            if isinstance(server, http1.ToServer):
                server.transport.close()
            else:
                server.close()

    async def _forward_half_close(self, server: http1.ToServer) -> None:
        """Without TLS, some clients shut their sending side and still wait for the answer."""
        if not server.transport.is_tls:
            await server.transport.end()
            before = None
            while before != (before := server.transport.received):
                await asyncio.sleep(limits.HALF_CLOSED_SECONDS)
        raise GuestGoneError

    async def _response(self, server: HttpStream) -> HttpResponse:
        try:
            async with asyncio.timeout(limits.ANSWER_SECONDS) as self._timeout:
                while True:
                    response = await server.receive()
                    assert isinstance(response, HttpResponse)
                    self._has_response = True
                    if response.status >= 200 or response.status == 101:
                        return response
                    await self._inform(self._cleaned(response))
        except TimeoutError:
            seconds = f"{limits.ANSWER_SECONDS:g}"
            raise RequestError(504, f"the server sent no answer in {seconds} s") from None
        finally:
            self._timeout = None

    def _cleaned(self, response: HttpResponse) -> HttpResponse:
        # Alt-Svc would send the client to QUIC or to another port, where nothing is open.
        response.headers = without(messages.end_to_end(response.headers), (b"alt-svc",))
        if self._echoes:
            response.headers = self._echoes.headers(response.headers)
            response.reason = self._echoes.whole(response.reason)
        return response

    async def _download(self, server: HttpStream, response: HttpResponse) -> None:
        if self._echoes and response.has_body:
            try:
                return await self._download_scrubbed(server, response, self._echoes)
            except ValueError:
                raise RequestError(502, _UNREADABLE) from None
        await self._to_guest(self._cleaned(response))
        if response.has_body:
            while isinstance(part := await server.receive(), bytes):
                await self._to_guest(part)
            await self._to_guest(EndOfBody(_trailers(part)))

    async def _download_scrubbed(
        self, server: HttpStream, response: HttpResponse, substitutions: Substitutions
    ) -> None:
        decoder, scrubber = codings.BodyDecoder(response.headers), Scrubber(substitutions)
        if tokens(response.headers, b"grpc-encoding") not in ([], [b"identity"]):
            raise ValueError
        is_stream = messages.value_of(response.headers, b"content-length") is None
        if decoder.is_needed or not substitutions.keeps_length:
            response.headers = without(response.headers, (b"content-length", b"content-encoding"))
        await self._to_guest(self._cleaned(response))
        while True:
            may_release = is_stream and scrubber.can_release
            try:
                async with asyncio.timeout(limits.RELEASE_SECONDS if may_release else None):
                    part = await server.receive()
            except TimeoutError:
                await self._to_guest(scrubber.release())
                continue
            if not isinstance(part, bytes):
                break
            for piece in decoder.feed(part):
                await self._to_guest(scrubber.feed(piece))
                if decoder.is_needed:
                    await asyncio.sleep(0)
        decoder.finish()
        await self._to_guest(scrubber.feed(b"", is_last=True))
        await self._to_guest(EndOfBody(substitutions.headers(_trailers(part))))


def _trailers(end: Part) -> Headers:
    assert isinstance(end, EndOfBody)
    return end.trailers and without(messages.end_to_end(end.trailers), (b"host", b"content-length"))


def _is_grpc(request: HttpRequest) -> bool:
    kinds = tokens(request.headers, b"content-type")
    return any(each.partition(b"+")[0] == b"application/grpc" for each in kinds)


def _as_cgi(name: bytes) -> bytes:
    return name.lower().replace(b"_", b"-")


def own_response(status: int, message: str, method: bytes = b"") -> tuple[HttpResponse, bytes]:
    body = f"chimera: {message}\n".encode(errors="replace")
    headers = [
        (b"Content-Type", b"text/plain; charset=utf-8"),
        (b"Content-Length", b"%d" % len(body)),
        (b"X-Content-Type-Options", b"nosniff"),
        (b"Cache-Control", b"no-store"),
        (b"X-Chimera", b"denied" if status == 403 else b"failed"),
    ]
    reason = HTTPStatus(status).phrase.encode()
    return HttpResponse(status, headers, method != b"HEAD", reason), body
