"""Passes on a WebSocket once its handshake is done."""

import asyncio
import codecs
import errno

from wsproto.frame_protocol import CloseReason, FrameProtocol, Opcode, ParseFailed

from chimera.network.http import limits
from chimera.network.http.secrets import Scrubber, Substitutions
from chimera.network.http.transport import Transport

_MAX_CONTROL = 125


class _Frames:
    """Takes the secrets out of what a server sends."""

    def __init__(self, substitutions: Substitutions) -> None:
        self._substitutions, self._scrubber = substitutions, Scrubber(substitutions)
        self._in, self._out = FrameProtocol(True, []), FrameProtocol(False, [])
        self._text = codecs.getincrementaldecoder("utf-8")("replace")

    def feed(self, data: bytes) -> bytes:
        try:
            return self._scrub(data)
        except ParseFailed:
            raise OSError(errno.EPROTO, "a frame is not valid") from None

    def _scrub(self, data: bytes) -> bytes:
        self._in.receive_bytes(data)
        result = bytearray()
        for frame in self._in.received_frames():
            payload, is_last = frame.payload, frame.message_finished
            if isinstance(payload, tuple):
                reason = self._substitutions.whole(payload[1].encode()).decode(errors="replace")
                has_code = payload[0] != CloseReason.NO_STATUS_RCVD
                result += self._out.close(payload[0], reason) if has_code else self._out.close()
            elif isinstance(payload, str):
                piece = self._scrubber.feed(payload.encode(), is_last=is_last)
                result += self._out.send_data(self._text.decode(piece, is_last), is_last)
            elif frame.opcode is Opcode.BINARY:
                piece = self._scrubber.feed(bytes(payload), is_last=is_last)
                result += self._out.send_data(piece, is_last)
            else:
                control = self._out.ping if frame.opcode is Opcode.PING else self._out.pong
                result += control(self._substitutions.whole(bytes(payload))[:_MAX_CONTROL])
        return bytes(result)


async def relay(guest: Transport, server: Transport, substitutions: Substitutions | None) -> None:
    change = _Frames(substitutions).feed if substitutions else bytes
    up = asyncio.create_task(guest.copy_to(server))
    down = asyncio.create_task(server.copy_to(guest, change))
    try:
        await asyncio.wait([up, down], return_when=asyncio.FIRST_COMPLETED)
        await asyncio.wait([up, down], timeout=limits.LINGER_SECONDS)
    finally:
        guest.close()
        server.close()
        await asyncio.gather(up, down)
