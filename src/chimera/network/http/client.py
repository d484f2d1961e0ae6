"""One request of Chimera's own, with a small body each way."""

from __future__ import annotations

from chimera.network.http import http1, upstream
from chimera.network.http.messages import End, FailedError, HttpRequest, HttpResponse
from chimera.network.http.transport import Transport
from chimera.network.http.trust import HostTrust
from chimera.network.outbound.backend import Outbound

MAX_ANSWER = 1 << 20


async def exchange(
    line: Outbound, trust: HostTrust, tls_name: str | None, request: HttpRequest, body: bytes
) -> tuple[HttpResponse, bytes]:
    """It closes `line`. Raises FailedError and OSError."""
    wire = Transport(line.socket)
    request.headers += [(b"Content-Length", b"%d" % len(body)), (b"Accept-Encoding", b"identity")]
    try:
        if tls_name:
            await upstream.secure(wire, trust, tls_name)
        origin = f"http://{(request.authority or b'').decode()}"
        server = http1.ToServer(wire, upstream.through_proxy(line, origin))
        for each in (request, body, End()):
            await server.send(each)
        response, answer = HttpResponse(0, [], False), b""
        while not isinstance(part := await server.receive(), End):
            if isinstance(part, HttpResponse):
                if (response := part).status >= 200 and not part.has_body:
                    break
            elif isinstance(part, bytes) and len(answer := answer + part) > MAX_ANSWER:
                raise FailedError(502, "its answer is too long")
        return response, answer
    finally:
        wire.close()
