"""Decides each request on one connection, has it relayed or refused, and logs it."""

import base64
import dataclasses
import re
from collections.abc import Callable

from chimera import text
from chimera.network.http import har, http2, limits, match, secrets
from chimera.network.http.backend import HttpBackend
from chimera.network.http.exchange import Exchange, ExchangeContext
from chimera.network.http.har import HarEntry, HarRecorder
from chimera.network.http.judge import Judge, Verdict
from chimera.network.http.match import RuleDecision
from chimera.network.http.messages import (
    GuestGoneError,
    HttpRequest,
    HttpStream,
    NotProcessedError,
    RequestError,
)
from chimera.network.http.oauth import TokenEndpoints
from chimera.network.http.secrets import Substitutions
from chimera.policy.hosts import Target
from chimera.policy.requests import RequestRule

_MAX_LOGGED = 2048


@dataclasses.dataclass(slots=True)
class FilterContext:
    """What the filters of a sandbox share."""

    backend: HttpBackend
    judge: Judge | None
    recorder: HarRecorder | None
    redactions: Substitutions
    download_queries: Callable[[Target], list[str] | None]
    tokens: TokenEndpoints | None = None
    busy: int = 0

    def loggable(self, raw: bytes | str) -> str:
        """A guest's or a model's text, fit for a log."""
        raw = raw if isinstance(raw, bytes) else text.encode(raw)
        found = text.escape(text.decode(self.redactions.whole(raw)))
        return found if len(found) <= _MAX_LOGGED else found[:_MAX_LOGGED] + "..."


@dataclasses.dataclass(frozen=True, slots=True)
class RequestFilter:
    """Applies the HTTP rules to the requests of one connection."""

    context: FilterContext
    shared: ExchangeContext
    allow: list[RequestRule]
    deny: list[RequestRule]
    pid: int | None

    async def handle(self, guest: HttpStream, request: HttpRequest) -> None:
        context = self.context
        entry = HarEntry(request, self.shared.origin.url)
        entry.notes["rule"] = None
        exchange = Exchange(guest, entry, self.shared, lambda: self._log(entry))
        if context.recorder:
            context.recorder.begin(entry)
        context.busy += 1
        try:
            try:
                if context.busy > limits.REQUESTS:
                    raise RequestError(
                        503, f"{limits.REQUESTS:,} requests are under way; try again"
                    )
                await self._pass(exchange, entry)
            except RequestError as error:
                entry.notes["error"] = context.loggable(str(error))
                if isinstance(error, NotProcessedError) and isinstance(guest, http2.Http2Stream):
                    guest.refuse()
                elif not entry.answered:
                    why = f"{self._subject(request)} failed: {entry.notes['error']}"
                    await exchange.answer(error.status, why)
        except (GuestGoneError, RequestError):
            pass
        finally:
            context.busy -= 1
            if not entry.answered:
                self._log(entry)
            if context.recorder:
                context.recorder.finish(entry)
            guest.close()

    async def _pass(self, exchange: Exchange, entry: HarEntry) -> None:
        context, request, origin = self.context, entry.request, self.shared.origin
        unfit = match.normalize(request, origin)
        decision = unfit or match.decide(request, origin, self.allow, self.deny)
        queries = context.download_queries(origin.target)
        if queries is not None and decision.is_allowed is not False:
            decision = match.unless_download(request, origin, queries) or decision
        if decision.is_allowed is None:
            if context.judge:
                decision = await self._judged(context.judge, exchange, entry)
            elif self.allow:
                why = f"no --allow-http rule for {origin.authority} matches it"
                option = match.option_for(request, origin)
                decision = RuleDecision(False, "--allow-http", why, option)
        entry.notes["rule"] = decision.rule
        if decision.is_allowed is False:
            subject, allow = self._subject(request), decision.allow
            allow = allow and re.sub(r"\[secret \w+\]", "*", context.loggable(allow))
            is_approved = await context.backend.deny(
                "request", subject, decision.rule or "", allow, self.pid
            )
            if unfit or not is_approved:
                hint = f" The user can allow it with: {allow}" if allow else ""
                why = context.loggable(decision.why).rstrip(".")
                entry.notes["denied"] = True
                return await exchange.answer(403, f"the sandbox blocked {subject}: {why}.{hint}")
            entry.notes["rule"] = "--ask"
        if self.shared.secrets:
            secrets.move_to_header(request, origin.target.host)
        if not (context.tokens and await context.tokens.serve(exchange, entry, origin)):
            await exchange.relay()

    async def _judged(self, judge: Judge, exchange: Exchange, entry: HarEntry) -> RuleDecision:
        request, context = entry.request, self.context
        headers = secrets.redacted(request.headers, context.redactions)
        if len(request.target) + sum(len(a) + len(b) for a, b in headers) > limits.JUDGE_HEAD:
            why = f"the request's head is over {limits.JUDGE_HEAD >> 10} KiB"
            verdict, is_cached = Verdict(False, why, is_failure=True), False
        else:
            await exchange.peek(limits.JUDGE_BODY, limits.JUDGE_BODY_SECONDS)
            body, is_all = entry.sent.shown(request.headers, context.redactions, limits.JUDGE_BODY)
            shown: dict[str, object] = {
                "method": context.loggable(request.method),
                "url": entry.origin + context.redactions.whole(request.target).decode(),
                "headers": [f"{a.decode('latin-1')}: {b.decode('latin-1')}" for a, b in headers],
            }
            if (message := har.as_text(body, is_all)) is None:
                shown["body_in_base64"] = base64.b64encode(body).decode()
            else:
                shown["body"] = message
            verdict, is_cached = await judge.ask(shown | {"body_is_complete": is_all})
        word = "error" if verdict.is_failure else "allow" if verdict.is_allowed else "deny"
        details = {"verdict": word, "reason": context.loggable(verdict.reason), "cached": is_cached}
        context.backend.log("judge", **self._named(entry), **details, pid=self.pid)
        why = "the judge gave no verdict" if verdict.is_failure else "the judge denied it"
        option = match.option_for(request, self.shared.origin)
        return RuleDecision(verdict.is_allowed, "--judge", f"{why}: {verdict.reason}", option)

    def _url(self, target: bytes) -> str:
        return self.shared.origin.url + self.context.loggable(target if target[:1] == b"/" else b"")

    def _subject(self, request: HttpRequest) -> str:
        path = request.target.partition(b"?")[0]
        return f"{self.context.loggable(request.method)} {self._url(path)}"

    def _named(self, entry: HarEntry) -> dict[str, str]:
        request = entry.request
        return {"method": self.context.loggable(request.method), "url": self._url(request.target)}

    def _log(self, entry: HarEntry) -> None:
        details = {"status": entry.response.status or None, **entry.notes, "pid": self.pid}
        self.context.backend.log("request", **self._named(entry), **details)

    def explain_failure(self, error: RequestError) -> str:
        """Logs a request that could not be read, and returns the words for the guest."""
        self.log_failure(error.status, str(error))
        return self.context.loggable(str(error))

    def log_failure(self, status: int | None, why: str) -> None:
        """Of a connection that brought no request that could be read."""
        url, error = self.shared.origin.url, self.context.loggable(why)
        details = {"status": status, "rule": None, "error": error, "pid": self.pid}
        self.context.backend.log("request", method=None, url=url, **details)
