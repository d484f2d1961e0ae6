"""Undoes the compression of a body, a bounded piece at a time."""

import zlib
from collections.abc import Iterator

from chimera.network.http.messages import Headers, tokens
from chimera.network.http.transport import CHUNK_SIZE

READABLE = (b"gzip", b"x-gzip", b"deflate", b"identity")


class BodyDecoder:
    """Decompresses a body. It raises ValueError for an unknown coding, and for damage."""

    def __init__(self, headers: Headers) -> None:
        codings = [each for each in tokens(headers, b"content-encoding") if each != b"identity"]
        if len(codings) > 1 or (codings and codings[0] not in READABLE):
            raise ValueError("an unknown coding")
        self.is_needed = bool(codings)
        self._inflater: zlib._Decompress | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        if not self.is_needed:
            yield data
            return
        is_full = False
        while data or is_full:
            if self._inflater is None or self._inflater.eof:
                # Some servers send deflate without zlib's header.
                has_header = data[0] == 0x1F or data[0] & 0x8F == 8
                self._inflater = zlib.decompressobj(47 if has_header else -15)
            try:
                piece = self._inflater.decompress(data, CHUNK_SIZE)
            except zlib.error:
                raise ValueError("damaged") from None
            is_over = self._inflater.eof
            data = self._inflater.unused_data if is_over else self._inflater.unconsumed_tail
            is_full = len(piece) == CHUNK_SIZE and not is_over
            yield piece

    def finish(self) -> None:
        if self._inflater and not self._inflater.eof:
            raise ValueError("cut short")


def start_of(body: bytes, headers: Headers, limit: int) -> tuple[bytes, bool]:
    """At most `limit` bytes of the decoded body, and whether that was all. Raises ValueError."""
    found = b""
    for piece in BodyDecoder(headers).feed(body):
        found += piece
        if len(found) > limit:
            return found[:limit], False
    return found, True
