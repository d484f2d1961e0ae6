"""One request of Chimera's own, with a small body each way."""

from chimera.network.http import http1, upstream
from chimera.network.http.messages import EndOfBody, HttpRequest, HttpResponse, RequestError
from chimera.network.http.transport import Transport
from chimera.network.http.trust import HostTrust
from chimera.network.sockets import Outbound

MAX_ANSWER = 1 << 20


async def exchange(
    outbound: Outbound, trust: HostTrust, tls_name: str | None, request: HttpRequest, body: bytes
) -> tuple[HttpResponse, bytes]:
    """It closes `outbound`. Raises RequestError and OSError."""
    transport = Transport(outbound.socket)
    request.headers += [(b"Content-Length", b"%d" % len(body)), (b"Accept-Encoding", b"identity")]
    try:
        if tls_name:
            await upstream.secure(transport, trust, tls_name)
        origin = f"http://{(request.authority or b'').decode()}"
        server = http1.ToServer(transport, upstream.through_proxy(outbound, origin))
        for each in (request, body, EndOfBody()):
            await server.send(each)
        response, answer = HttpResponse(0, [], False), b""
        while not isinstance(part := await server.receive(), EndOfBody):
            if isinstance(part, HttpResponse):
                if (response := part).status >= 200 and not part.has_body:
                    break
            elif isinstance(part, bytes) and len(answer := answer + part) > MAX_ANSWER:
                raise RequestError(502, "its answer is too long")
        return response, answer
    finally:
        transport.close()
