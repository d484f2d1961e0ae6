"""Streams over HTTP/1.1, one after another, by way of h11."""

import asyncio
from collections import deque
from contextlib import suppress
from typing import Self

import h11

from chimera.network.http import limits
from chimera.network.http.messages import (
    EndOfBody,
    GuestGoneError,
    Headers,
    HttpRequest,
    HttpResponse,
    Part,
    RequestError,
    tokens,
    value_of,
    without,
)
from chimera.network.http.transport import Transport

_CHUNKED = (b"Transfer-Encoding", b"chunked")


class _Http1Connection:
    """What both ends of an HTTP/1.1 connection share."""

    def __init__(
        self, transport: Transport, role: type[h11.CLIENT | h11.SERVER], max_head: int
    ) -> None:
        self.transport = transport
        self._h11 = h11.Connection(role, max_head)
        self._max_head = max_head
        self._ready: deque[Part] = deque()
        self._is_chunked = False

    def _failure(self, error: Exception) -> Exception:
        raise NotImplementedError

    def _head(self, event: h11.Request | h11.Response | h11.InformationalResponse) -> Part:
        raise NotImplementedError

    def _event(self, head: HttpRequest | HttpResponse) -> h11.Event:
        raise NotImplementedError

    async def receive(self) -> Part:
        try:
            while not self._ready:
                if not self._parse():
                    self._h11.receive_data(await self.transport.read())
        except (OSError, h11.RemoteProtocolError) as error:
            raise self._failure(error) from None
        return self._ready.popleft()

    def _parse(self) -> bool:
        """False if it needs more bytes."""
        event = self._h11.next_event()
        if isinstance(event, h11.Data):
            pieces = [event.data]
            with suppress(h11.RemoteProtocolError):  # The next call raises it again.
                while isinstance(event := self._h11.next_event(), h11.Data):
                    pieces.append(event.data)
            self._ready.append(b"".join(pieces))
        if isinstance(event, h11.EndOfMessage):
            self._ready.append(EndOfBody(event.headers.raw_items()))
        elif isinstance(event, h11.Request | h11.Response | h11.InformationalResponse):
            # h11 applies its limit only to a head that comes in pieces.
            size = sum(len(name) + len(value) + 4 for name, value in event.headers.raw_items())
            if size + len(getattr(event, "target", b"")) > self._max_head:
                raise h11.RemoteProtocolError("too long", 431)
            self._ready.append(self._head(event))
        elif isinstance(event, h11.ConnectionClosed) or event is h11.PAUSED:
            raise ConnectionResetError
        return bool(self._ready)

    async def send(self, part: Part) -> None:
        data: bytes | None
        try:
            if isinstance(part, bytes):
                data = self._h11.send(h11.Data(part))
            elif isinstance(part, EndOfBody):
                trailers = part.trailers if self._is_chunked else []
                data = self._h11.send(h11.EndOfMessage(headers=trailers))
            else:
                event = self._event(part)
                data = self._h11.send(event)
                if not (part.has_body or isinstance(event, h11.InformationalResponse)):
                    data = (data or b"") + (self._h11.send(h11.EndOfMessage()) or b"")
            self.transport.write(data or b"")
            await self.transport.drain()
        except (OSError, h11.LocalProtocolError) as error:
            raise self._failure(error) from None

    def is_done(self) -> bool:
        return self._h11.our_state is self._h11.their_state is h11.DONE

    def switch(self) -> Transport:
        """After a 101."""
        self.transport.unread(self._h11.trailing_data[0])
        return self.transport


class FromGuest(_Http1Connection):
    """An HTTP/1.1 connection from a guest, on which Chimera is the server."""

    def __init__(self, transport: Transport) -> None:
        super().__init__(transport, h11.SERVER, limits.REQUEST_HEAD)

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, h11.LocalProtocolError):
            return RequestError(502, "the server's answer is not valid in HTTP/1.1")
        if not isinstance(error, h11.RemoteProtocolError) or self._h11.trailing_data[1]:
            return GuestGoneError()
        if error.error_status_hint == 431:
            return RequestError(431, f"the request's head is over {self._max_head >> 10} KiB")
        return RequestError(400, f"the request is not valid HTTP/1.1: {str(error)[:100]}")

    def _head(self, event: h11.Request | h11.Response | h11.InformationalResponse) -> Part:
        assert isinstance(event, h11.Request)
        headers = event.headers.raw_items()
        length = value_of(headers, b"content-length")
        is_chunked = value_of(headers, b"transfer-encoding") is not None
        if is_chunked and length is not None:
            raise h11.RemoteProtocolError("it has both Content-Length and Transfer-Encoding")
        if not event.http_version.startswith(b"1."):
            raise h11.RemoteProtocolError("it names another version")
        if not (has_body := is_chunked or bool(length and int(length))):
            self._h11.next_event()
        host, rest = value_of(headers, b"host"), without(headers, (b"host",))
        version = f"HTTP/{event.http_version.decode()}"
        return HttpRequest(event.method, event.target, host, rest, has_body, version)

    def _event(self, head: HttpRequest | HttpResponse) -> h11.Event:
        assert isinstance(head, HttpResponse)
        status, reason, headers = head.status, head.reason, head.headers
        if status < 200:
            return h11.InformationalResponse(status_code=status, headers=headers, reason=reason)
        has_length = value_of(headers, b"content-length") is not None
        self._is_chunked = not has_length and self._h11.their_http_version == b"1.1"
        if self._h11.their_state is h11.SEND_BODY and status >= 300:
            headers = [*headers, (b"Connection", b"close")]
        return h11.Response(status_code=status, headers=headers, reason=reason)

    async def wait_for_half_close(self) -> None:
        """After the request's end. Returns if the guest shuts its sending side."""
        try:
            data = await self.transport.read()
        except OSError:
            raise GuestGoneError from None
        if data:
            self.transport.unread(data)
            await asyncio.Future()

    def start_next(self) -> bool:
        if self.transport.is_closed or not self.is_done():
            return False
        self._ready.clear()
        self._h11.start_next_cycle()
        return True

    def close(self) -> None:
        if self._h11.our_state in (h11.SEND_BODY, h11.SEND_RESPONSE, h11.ERROR):
            self.transport.close(reset=True)


class ToServer(_Http1Connection):
    """An HTTP/1.1 connection to a server, on which Chimera is the client."""

    def __init__(self, transport: Transport, proxy: tuple[bytes, Headers] | None = None) -> None:
        """`proxy` has what goes before each target, and the proxy's own headers."""
        super().__init__(transport, h11.CLIENT, limits.RESPONSE_HEAD)
        self.proxy = proxy
        self.is_used = False
        self._is_idle = True
        self._method = b""

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, h11.LocalProtocolError):
            return RequestError(400, "the request is not valid in HTTP/1.1")
        if not isinstance(error, h11.RemoteProtocolError) or self._h11.trailing_data[1]:
            return RequestError(502, "the server closed the connection before it had answered")
        if error.error_status_hint == 431:
            return RequestError(502, f"the head of the answer is over {self._max_head >> 10} KiB")
        return RequestError(502, "the server's answer is not valid HTTP/1.1")

    def _head(self, event: h11.Request | h11.Response | h11.InformationalResponse) -> Part:
        assert not isinstance(event, h11.Request)
        headers, status = event.headers.raw_items(), event.status_code
        if tokens(headers, b"transfer-encoding"):
            headers = without(headers, (b"content-length",))
        is_empty = value_of(headers, b"content-length") == b"0"
        is_bodiless = is_empty or status in (204, 304) or self._method == b"HEAD"
        has_body = status >= 200 and not is_bodiless
        if status >= 200 and not has_body:
            self._h11.next_event()
        version = f"HTTP/{event.http_version.decode()}"
        return HttpResponse(status, headers, has_body, event.reason, version)

    def _event(self, head: HttpRequest | HttpResponse) -> h11.Event:
        assert isinstance(head, HttpRequest)
        self._method = head.method
        prefix, extra = self.proxy or (b"", [])
        self._is_chunked = head.has_body and value_of(head.headers, b"content-length") is None
        headers = [(b"Host", head.authority or b""), *head.headers, *extra]
        if self._is_chunked:
            headers.append(_CHUNKED)
        target = prefix if prefix and head.target == b"*" else prefix + head.target
        return h11.Request(method=head.method, target=target, headers=headers)

    def take(self) -> Self | None:
        """Itself, if it is free and the server has not hung up meanwhile."""
        if not self._is_idle:
            return None
        if not self.transport.is_quiet():
            self.transport.close()
            return None
        self._is_idle = False
        return self

    def close(self) -> None:
        if self.is_done() and not self._h11.trailing_data[0]:
            self._ready.clear()
            self._h11.start_next_cycle()
            self._is_idle = self.is_used = True
        else:
            self.transport.close()
