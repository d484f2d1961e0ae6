"""HTTP messages, whichever version carries them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Protocol, TypeAlias

Headers: TypeAlias = list[tuple[bytes, bytes]]

_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection proxy-authorization proxy-authenticate "
    b"transfer-encoding upgrade http2-settings te".split()
)


@dataclass(slots=True)
class HttpRequest:
    """The head of a request."""

    method: bytes
    target: bytes
    authority: bytes | None
    """Host or :authority, which `headers` leaves out."""
    headers: Headers
    has_body: bool
    version: str = "HTTP/1.1"


@dataclass(slots=True)
class HttpResponse:
    """The head of a response."""

    status: int
    headers: Headers
    has_body: bool
    reason: bytes = b""
    version: str = "HTTP/1.1"


@dataclass(slots=True)
class EndOfBody:
    """Follows the last piece of a body."""

    trailers: Headers = field(default_factory=list)


Part: TypeAlias = HttpRequest | HttpResponse | bytes | EndOfBody


class RequestError(Exception):
    """A request cannot go on. The guest reads the text, so it quotes nothing that a server sent."""

    def __init__(self, status: int, why: str) -> None:
        super().__init__(why)
        self.status = status


class GuestGoneError(Exception):
    """There is nobody to answer."""


class NotProcessedError(RequestError):
    """An HTTP/2 server says that it has not acted on the request."""


class HttpStream(Protocol):
    """One request and its response, at one end.

    Each way there is a head. If that `has_body`, pieces of it follow, and then an EndOfBody.
    """

    async def receive(self) -> Part: ...

    async def send(self, part: Part) -> None:
        """Returns when there is room for more."""
        ...

    def close(self) -> None:
        """If the exchange is unfinished, the peer can tell, and waiting calls fail."""
        ...


def value_of(headers: Headers, name: bytes) -> bytes | None:
    values = [value for each, value in headers if each.lower() == name]
    return b", ".join(values) if values else None


def tokens(headers: Headers, name: bytes) -> list[bytes]:
    value = value_of(headers, name)
    return [word for each in value.lower().split(b",") if (word := each.strip())] if value else []


def without(headers: Headers, names: Collection[bytes]) -> Headers:
    return [each for each in headers if each[0].lower() not in names]


def end_to_end(headers: Headers) -> Headers:
    return without(headers, _HOP_BY_HOP.union(tokens(headers, b"connection")))


def is_websocket(headers: Headers) -> bool:
    return tokens(headers, b"upgrade") == [b"websocket"]


TO_WEBSOCKET = [(b"Connection", b"Upgrade"), (b"Upgrade", b"websocket")]
