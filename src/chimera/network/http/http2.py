"""Streams over HTTP/2, by way of h2. A peer's window opens only as its data is passed on."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from h2.settings import SettingCodes, Settings
from hpack import Decoder, Encoder, HeaderTuple

from chimera.network.http import limits
from chimera.network.http.messages import (
    EndOfBody,
    GuestGoneError,
    Headers,
    HttpRequest,
    HttpResponse,
    NotProcessedError,
    Part,
    RequestError,
    value_of,
    without,
)
from chimera.network.http.transport import CHUNK_SIZE, Transport

PREFACE = b"PRI * HTTP/2.0\r\n"
# Of a stream and of the connection. A server is far away, so it needs more.
_GUEST_WINDOWS, _SERVER_WINDOWS = (512 << 10, 8 << 20), (2 << 20, 32 << 20)
_MAX_WAITING_HEADS = 64
_MAX_BACKLOG = 2 << 20
_HEADER_TABLE = 4096

# hpack logs every header at DEBUG, which would put secrets in the embedding program's log.
# The filter drops only what this module's tasks cause.
_is_ours = ContextVar("chimera_http2", default=False)
for _name in ("hpack.hpack", "hpack.table"):
    logging.getLogger(_name).addFilter(lambda _: not _is_ours.get())


class _TolerantDecoder(Decoder):
    """Mends two heads that clients take, and for which h2 would end the whole connection.

    One has blanks around a value. The other is a 304 with the length of the body that it lacks.
    """

    def decode(self, data: bytes, raw: bool = False) -> list[HeaderTuple]:
        fields: list[Any] = list(super().decode(data, raw))
        if fields[:1] == [(b":status", b"304")]:
            fields = [each for each in fields if each[0] != b"content-length"]
        return [type(each)(each[0], each[1].strip(b" \t")) for each in fields]


class _BoundedEncoder(Encoder):
    """h2 would keep as many of the headers that it sends as the peer allows, up to 4 GiB."""

    @property
    def header_table_size(self) -> int:
        return self.header_table.maxsize

    @header_table_size.setter
    def header_table_size(self, value: int) -> None:
        Encoder.header_table_size.fset(self, min(value, _HEADER_TABLE))  # type: ignore[attr-defined]


class _GracefulConnection(H2Connection):
    """h2 takes GOAWAY for the end, but servers send it before their last answers.

    Nothing public changes that, which is why pyproject.toml has an upper bound on h2.
    """

    def _receive_goaway_frame(self, frame: Any) -> tuple[list[Any], list[events.Event]]:
        event = events.ConnectionTerminated()
        event.last_stream_id = frame.last_stream_id
        return [], [event]


class Http2Connection:
    """An HTTP/2 connection, from a guest or to a server."""

    def __init__(
        self, transport: Transport, accept: Callable[[Http2Stream], None] | None = None
    ) -> None:
        """With `accept`, which is given each new stream, the peer is a guest."""
        self.transport, self._accept = transport, accept
        self.is_client = accept is None
        self.streams: dict[int, Http2Stream] = {}
        self.settled = asyncio.Event()
        """The peer's settings have come, or never will."""
        self._is_ending = False
        self.h2 = _GracefulConnection(
            H2Configuration(client_side=self.is_client, header_encoding=None)
        )
        window, whole = _SERVER_WINDOWS if self.is_client else _GUEST_WINDOWS
        max_head = limits.RESPONSE_HEAD if self.is_client else limits.REQUEST_HEAD
        settings = {
            SettingCodes.ENABLE_PUSH: 0,
            SettingCodes.INITIAL_WINDOW_SIZE: window,
            SettingCodes.MAX_CONCURRENT_STREAMS: limits.STREAMS,
            SettingCodes.MAX_FRAME_SIZE: CHUNK_SIZE,
            SettingCodes.MAX_HEADER_LIST_SIZE: max_head,
        }
        self.h2.local_settings = Settings(self.is_client, settings)
        self.h2.max_inbound_frame_size = CHUNK_SIZE
        self.h2.decoder, self.h2.encoder = _TolerantDecoder(max_head), _BoundedEncoder()
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(whole)
        self.flush()

    def flush(self) -> None:
        self.transport.write(self.h2.data_to_send())

    def take(self) -> Http2Stream | None:
        """A new stream to the server, if it has room. Send its head before any wait."""
        if self._is_ending or len(self.streams) >= self.h2.remote_settings.max_concurrent_streams:
            return None
        return Http2Stream(self, self.h2.get_next_available_stream_id())

    async def run(self) -> None:
        _is_ours.set(True)
        why = "the server closed the connection before it had answered"
        try:
            while data := await self.transport.read():
                for event in self.h2.receive_data(data):
                    self._handle(event)
                self.flush()
                if self.transport.backlog > _MAX_BACKLOG:  # It sends pings, and reads no answers.
                    await self.transport.drain()
        except (H2Error, ValueError):
            why = "the server's answer is not valid HTTP/2, or its head is too long"
            self.flush()
        except OSError:
            pass
        finally:
            self._is_ending = True
            self.settled.set()
            for stream in list(self.streams.values()):
                stream.fail(RequestError(502, why))
            if self.is_client:
                self.transport.close()

    def _handle(self, event: events.Event) -> None:
        stream = self.streams.get(getattr(event, "stream_id", 0))
        if isinstance(event, events.RequestReceived) and self._accept:
            stream = Http2Stream(self, event.stream_id)
            stream.handle(event)
            self._accept(stream)
        elif stream:
            stream.handle(event)
        elif isinstance(event, events.DataReceived):
            self.h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
        elif isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            self.settled.set()
            for each in self.streams.values():
                each.window_opened.set()
        elif isinstance(event, events.ConnectionTerminated) and self.is_client:
            self._is_ending = True
            for number, each in self.streams.items():
                if number > (event.last_stream_id or 0):
                    each.fail(NotProcessedError(502, "the server is closing the connection"))
            self.close_if_drained()

    def close_if_drained(self) -> None:
        if self.is_client and self._is_ending and not self.streams:
            self.transport.close()


class Http2Stream:
    """One request and its response on an HTTP/2 connection."""

    def __init__(self, connection: Http2Connection, number: int) -> None:
        self._connection, self._h2, self._number = connection, connection.h2, number
        connection.streams[number] = self
        self._ready: deque[HttpRequest | HttpResponse | EndOfBody | bytearray] = deque()
        self._changed, self.window_opened = asyncio.Event(), asyncio.Event()
        self._failure: Exception | None = None
        self._is_received = self._is_sent = False
        self.on_failure: Callable[[], object] | None = None

    def handle(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            if padding := event.flow_controlled_length - len(event.data):
                self._h2.acknowledge_received_data(padding, self._number)
            last = self._ready[-1] if self._ready else None
            if isinstance(last, bytearray) and len(last) < CHUNK_SIZE:
                last += event.data
            elif event.data:
                self._ready.append(bytearray(event.data))
        elif isinstance(event, events.RequestReceived | events.ResponseReceived):
            self._is_received = event.stream_ended is not None
            self._ready.append(_head(event.headers, not self._is_received))
        elif isinstance(event, events.InformationalResponseReceived):
            if len(self._ready) < _MAX_WAITING_HEADS:
                self._ready.append(_head(event.headers, False))
        elif isinstance(event, events.TrailersReceived | events.StreamEnded):
            if not self._is_received:
                self._ready.append(EndOfBody(_plain(getattr(event, "headers", []))))
            self._is_received = True
        elif isinstance(event, events.StreamReset):
            is_refused = event.error_code == ErrorCodes.REFUSED_STREAM
            kind = NotProcessedError if is_refused else RequestError
            self.fail(kind(502, "the server reset the stream"))
        elif isinstance(event, events.WindowUpdated):
            self.window_opened.set()
        self._changed.set()

    def fail(self, failure: Exception) -> None:
        """What has come already can still be received."""
        if self._failure is None:
            self._failure = failure if self._connection.is_client else GuestGoneError()
            self._changed.set()
            self.window_opened.set()
            if self.on_failure:
                self.on_failure()

    async def receive(self) -> Part:
        while not self._ready:
            if self._failure:
                raise self._failure
            self._changed.clear()
            await self._changed.wait()
        part = self._ready.popleft()
        if not isinstance(part, bytearray):
            return part
        self._acknowledge(len(part))
        return bytes(part)

    def _acknowledge(self, size: int) -> None:
        with suppress(H2Error):
            self._h2.acknowledge_received_data(size, self._number)
        self._connection.flush()

    async def send(self, part: Part) -> None:
        try:
            if self._failure:
                raise self._failure
            if isinstance(part, bytes):
                await self._send_data(part)
            else:
                self._send_headers(part)
                self._connection.flush()
                await self._connection.transport.drain()
        except (H2Error, OSError):
            self.fail(RequestError(502, "the server could not be sent the request in HTTP/2"))
            raise self._failure or GuestGoneError() from None

    def _send_headers(self, part: HttpRequest | HttpResponse | EndOfBody) -> None:
        if isinstance(part, EndOfBody):
            headers, is_last = part.trailers, True
        elif isinstance(part, HttpResponse):
            headers = [(b":status", b"%d" % part.status), *part.headers]
            is_last = part.status >= 200 and not part.has_body
        else:
            scheme = b"https" if self._connection.transport.is_tls else b"http"
            headers = [(b":method", part.method), (b":scheme", scheme), (b":path", part.target)]
            headers += [(b":authority", part.authority or b""), *part.headers]
            is_last = not part.has_body
        _is_ours.set(True)
        if headers:
            self._h2.send_headers(self._number, headers, end_stream=is_last)
        else:
            self._h2.end_stream(self._number)
        self._is_sent = is_last

    async def _send_data(self, data: bytes) -> None:
        sent = 0
        while sent < len(data):
            await self._connection.transport.drain()
            if self._failure:
                raise self._failure
            end = min(len(data), sent + self._h2.local_flow_control_window(self._number))
            if end <= sent:
                self.window_opened.clear()
                await self.window_opened.wait()
                continue
            step = self._h2.max_outbound_frame_size
            for start in range(sent, end, step):
                self._h2.send_data(self._number, data[start : min(start + step, end)])
            sent = end
            self._connection.flush()

    def close(self, code: ErrorCodes | None = None) -> None:
        connection = self._connection
        if connection.streams.pop(self._number, None) is None:
            return
        self.on_failure = None
        self.fail(RequestError(502, "the request was given up"))
        if not (self._is_sent and self._is_received):
            answered = ErrorCodes.NO_ERROR if self._is_sent else ErrorCodes.INTERNAL_ERROR
            usual = ErrorCodes.CANCEL if connection.is_client else answered
            # A reset of a stream that has not begun would end h2's whole connection.
            if self._number in self._h2.streams:
                with suppress(H2Error):
                    self._h2.reset_stream(self._number, code or usual)
        self._acknowledge(sum(len(each) for each in self._ready if isinstance(each, bytearray)))
        self._ready.clear()
        connection.close_if_drained()

    def refuse(self) -> None:
        """Tells the guest that it may safely try again."""
        self.close(ErrorCodes.REFUSED_STREAM)


def _plain(headers: Iterable[Any]) -> Headers:
    return [(name, value) for name, value in headers if not name.startswith(b":")]


def _head(fields: Iterable[Any], has_body: bool) -> HttpRequest | HttpResponse:
    named, headers = dict(fields), _plain(fields)
    if b":status" in named:
        # h2 tells an interim answer by the first character alone.
        if len(named[b":status"]) != 3 or (status := int(named[b":status"])) < 100 or status == 101:
            raise ValueError("no status")
        return HttpResponse(status, headers, has_body, version="HTTP/2")
    # h2 has checked that the two agree if there are both.
    authority = named.get(b":authority") or value_of(headers, b"host")
    method, target = named[b":method"], named.get(b":path", b"")
    return HttpRequest(method, target, authority, without(headers, (b"host",)), has_body, "HTTP/2")
