"""Serves the connections of guests whose requests have to be read."""

import asyncio
import dataclasses
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

from chimera.network import sniffing
from chimera.network.credentials.vault import Vault
from chimera.network.http import http1, http2, limits, upstream
from chimera.network.http.backend import HttpBackend
from chimera.network.http.exchange import ExchangeContext, own_response
from chimera.network.http.filter import FilterContext, RequestFilter
from chimera.network.http.har import HarRecorder
from chimera.network.http.judge import Judge, JudgeSettings
from chimera.network.http.match import Origin
from chimera.network.http.messages import EndOfBody, GuestGoneError, HttpRequest, RequestError
from chimera.network.http.oauth import TokenEndpoints
from chimera.network.http.secrets import Secret, Substitutions, echoes, redactions
from chimera.network.http.transport import Transport
from chimera.network.http.trust import HostTrust
from chimera.network.sockets import AddressDeniedError, Outbound
from chimera.policy.hosts import Target
from chimera.policy.requests import RequestRule, SecretRule


class Inspector:
    """Terminates TLS and HTTP for guests. Once the loop runs, only its thread uses this."""

    def __init__(
        self,
        *,
        allow: Sequence[RequestRule],
        deny: Sequence[RequestRule],
        secrets: Sequence[tuple[SecretRule, bytes, bytes]],
        judge: JudgeSettings | None,
        record: bytes | None,
        environ: Mapping[bytes, bytes],
        backend: HttpBackend,
        logins: Vault | None = None,
        download_queries: Callable[[Target], list[str] | None] | None = None,
    ) -> None:
        """Each of `secrets` is a rule, the placeholder and the real value."""
        self._allow, self._deny = allow, deny
        self._secrets = [Secret(*each) for each in secrets]
        self._echoes: dict[tuple[Secret, ...], Substitutions] = {}
        self._authority = None
        self._upstream_context = upstream.UpstreamContext(backend, HostTrust(environ))
        if allow or deny or secrets or judge or download_queries or logins:
            from chimera.network.http import authority

            self._upstream_context.trust.read()
            self._authority = authority.CertificateAuthority()
        hidden = redactions(self._secrets)
        model = Judge(judge, environ, self._upstream_context) if judge else None
        recorder = None if record is None else HarRecorder(record, hidden)
        tokens = TokenEndpoints(logins, self._upstream_context) if logins else None
        self._context = FilterContext(
            backend, model, recorder, hidden, download_queries or (lambda _: None), tokens
        )

    def trust(self) -> tuple[dict[bytes, bytes], dict[bytes, bytes]]:
        """Files for the guest's /dev/chimera, by name, and variables for it."""
        if self._authority is None:
            return {}, {}
        return self._upstream_context.trust.for_guest(self._authority.certificate)

    async def serve(
        self,
        guest: socket.socket,
        target: Target,
        pid: int | None,
        *,
        tls: bool,
        outbound: Outbound | None = None,
    ) -> None:
        """Serves `guest` to its end. It closes that and `outbound`, also if it is cancelled."""
        transport = Transport(guest)
        servers = upstream.Upstream(self._upstream_context, target, tls, outbound)
        try:
            request_filter = self._filter(Origin(target, tls), servers, pid)
            if tls:
                origin = await self._decrypt(guest, transport, request_filter)
                shared = dataclasses.replace(request_filter.shared, origin=origin)
                request_filter = dataclasses.replace(request_filter, shared=shared)
            servers.wants_http2 = transport.is_http2 if tls else await _has_preface(transport)
            if servers.wants_http2:
                await _serve_http2(transport, request_filter)
            else:
                await _serve_http1(transport, request_filter.handle, request_filter.explain_failure)
            await servers.close()
            await transport.finish()
        except (OSError, GuestGoneError):
            pass
        finally:
            transport.close()
            await servers.close()

    async def serve_proxied(
        self,
        guest: socket.socket,
        pid: int | None,
        admit: Callable[[str | None], Awaitable[Target]],
    ) -> None:
        """For plain requests to a proxy, each of which can be for another server.

        `admit` is given a request's URL if it has one, and raises AddressDeniedError.
        """
        transport = Transport(guest)
        latest: dict[Target, upstream.Upstream] = {}

        async def close_latest() -> None:
            if latest:
                await latest.popitem()[1].close()

        async def handle(stream: http1.FromGuest, request: HttpRequest) -> None:
            url = None if request.target.startswith(b"/") else request.target.decode("latin-1")
            if url and not url.lower().startswith("http://"):
                raise RequestError(400, "a proxy takes http:// URLs; use CONNECT for others")
            try:
                target = await admit(url)
            except AddressDeniedError as error:
                raise RequestError(403, str(error.strerror)) from None
            if target not in latest:
                await close_latest()
                latest[target] = upstream.Upstream(self._upstream_context, target, False, None)
            await self._filter(Origin(target, False), latest[target], pid).handle(stream, request)

        try:
            await _serve_http1(transport, handle, lambda error: self._context.loggable(str(error)))
            await transport.finish()
        except (OSError, GuestGoneError):
            pass
        finally:
            transport.close()
            await close_latest()

    def _filter(self, origin: Origin, servers: upstream.Upstream, pid: int | None) -> RequestFilter:
        target, context = origin.target, self._context
        allow = [rule for rule in self._allow if rule.host.covers(target)]
        deny = [rule for rule in self._deny if rule.host.covers(target)]
        known = tuple(each for each in self._secrets if each.rule.host.covers(target))
        if known and known not in self._echoes:
            self._echoes[known] = echoes(known)
        sent = [each for each in known if each.may_go(target, origin.tls)]
        is_registry = context.download_queries(target) is not None
        has_rules = bool(allow or deny or context.judge or is_registry)
        hidden = self._echoes.get(known)
        shared = ExchangeContext(origin, servers, sent, hidden, has_rules, bool(context.recorder))
        return RequestFilter(context, shared, allow, deny, pid)

    async def _decrypt(
        self, guest: socket.socket, transport: Transport, request_filter: RequestFilter
    ) -> Origin:
        target = request_filter.shared.origin.target
        if self._authority is None:
            raise GuestGoneError
        try:
            async with asyncio.timeout(limits.IDLE_SECONDS):
                name = sniffing.server_name(await sniffing.peek(guest, sniffing.has_hello))
                await transport.start_tls(self._authority.context(target.host))
        except (OSError, ValueError) as error:
            why = upstream.cause(error) if isinstance(error, OSError) else "it is not TLS"
            request_filter.log_failure(None, f"the TLS handshake with the guest failed: {why}")
            raise GuestGoneError from None
        return Origin(target, True, name)

    async def close(self) -> None:
        if self._context.recorder:
            self._context.recorder.close()
        if self._context.judge:
            await self._context.judge.close()


async def _has_preface(transport: Transport) -> bool:
    seen = b""
    async with asyncio.timeout(limits.IDLE_SECONDS):
        while len(seen) < len(http2.PREFACE) and http2.PREFACE.startswith(seen):
            if not (data := await transport.read()):
                raise GuestGoneError
            seen += data
    transport.unread(seen)
    return seen.startswith(http2.PREFACE)


async def _serve_http1(
    transport: Transport,
    handle: Callable[[http1.FromGuest, HttpRequest], Awaitable[None]],
    explain: Callable[[RequestError], str],
) -> None:
    guest = http1.FromGuest(transport)
    while True:
        try:
            async with asyncio.timeout(limits.IDLE_SECONDS):
                request = await guest.receive()
            assert isinstance(request, HttpRequest)
            await handle(guest, request)
        except (TimeoutError, GuestGoneError):
            return
        except RequestError as error:
            response, body = own_response(error.status, explain(error))
            response.headers.append((b"Connection", b"close"))
            with suppress(RequestError):
                for part in (response, body, EndOfBody()):
                    await guest.send(part)
            return
        if not guest.start_next():
            return


async def _serve_http2(transport: Transport, request_filter: RequestFilter) -> None:
    async def serve(stream: http2.Http2Stream) -> None:
        request = await stream.receive()
        assert isinstance(request, HttpRequest)
        await request_filter.handle(stream, request)

    def accept(stream: http2.Http2Stream) -> None:
        tasks.add(task := asyncio.create_task(serve(stream)))
        stream.on_failure = task.cancel
        task.add_done_callback(lambda _: finish(task, stream))

    def finish(task: asyncio.Task[None], stream: http2.Http2Stream) -> None:
        tasks.remove(task)
        stream.close()
        if not task.cancelled() and (fault := task.exception()):
            faults.append(fault)
            transport.close()

    tasks: set[asyncio.Task[None]] = set()
    faults: list[BaseException] = []
    try:
        await http2.Http2Connection(transport, accept).run()
    finally:
        if tasks:
            await asyncio.wait(tasks)
    if faults:
        raise faults[0]
