"""Decides each request on one connection, has it carried or refused, and logs it."""

from __future__ import annotations

import base64
import dataclasses
import re
from collections.abc import Callable

from chimera import text
from chimera.network.http import har, http2, limits, match, secrets
from chimera.network.http.exchange import Exchange, Route
from chimera.network.http.har import HarEntry, HarRecorder
from chimera.network.http.judge import Judge, Verdict
from chimera.network.http.match import Ruling
from chimera.network.http.messages import (
    FailedError,
    GuestGoneError,
    HttpRequest,
    HttpStream,
    UnheardError,
)
from chimera.network.http.oauth import TokenEndpoints
from chimera.network.http.secrets import Substitutions
from chimera.network.outbound.backend import HttpBackend
from chimera.policy.hosts import Target
from chimera.policy.requests import RequestRule

_LONGEST_LOGGED = 2048


@dataclasses.dataclass(slots=True)
class FilterContext:
    """What the gates of a sandbox share."""

    outside: HttpBackend
    judge: Judge | None
    recorder: HarRecorder | None
    redactions: Substitutions
    download_queries: Callable[[Target], list[str] | None]
    tokens: TokenEndpoints | None = None
    busy: int = 0

    def words(self, raw: bytes | str) -> str:
        """A guest's or a model's text, fit for a log."""
        raw = raw if isinstance(raw, bytes) else text.encode(raw)
        found = text.escape(text.decode(self.redactions.whole(raw)))
        return found if len(found) <= _LONGEST_LOGGED else found[:_LONGEST_LOGGED] + "..."


@dataclasses.dataclass(frozen=True, slots=True)
class RequestFilter:
    office: FilterContext
    route: Route
    allow: list[RequestRule]
    deny: list[RequestRule]
    pid: int | None

    async def handle(self, guest: HttpStream, request: HttpRequest) -> None:
        office = self.office
        entry = HarEntry(request, self.route.place.origin)
        entry.notes["rule"] = None
        exchange = Exchange(guest, entry, self.route, lambda: self._log(entry))
        if office.recorder:
            office.recorder.begin(entry)
        office.busy += 1
        try:
            try:
                if office.busy > limits.REQUESTS:
                    raise FailedError(503, f"{limits.REQUESTS:,} requests are under way; try again")
                await self._pass(exchange, entry)
            except FailedError as error:
                entry.notes["error"] = office.words(str(error))
                if isinstance(error, UnheardError) and isinstance(guest, http2.Http2Stream):
                    guest.refuse()
                elif not entry.answered:
                    why = f"{self._subject(request)} failed: {entry.notes['error']}"
                    await exchange.answer(error.status, why)
        except (GuestGoneError, FailedError):
            pass
        finally:
            office.busy -= 1
            if not entry.answered:
                self._log(entry)
            if office.recorder:
                office.recorder.finish(entry)
            guest.close()

    async def _pass(self, exchange: Exchange, entry: HarEntry) -> None:
        office, request, place = self.office, entry.request, self.route.place
        unfit = match.tidy(request, place)
        ruling = unfit or match.decide(request, place, self.allow, self.deny)
        queries = office.download_queries(place.target)
        if queries is not None and ruling.is_allowed is not False:
            ruling = match.unless_download(request, place, queries) or ruling
        if ruling.is_allowed is None:
            if office.judge:
                ruling = await self._judged(office.judge, exchange, entry)
            elif self.allow:
                why = f"no --allow-http rule for {place.authority} matches it"
                ruling = Ruling(False, "--allow-http", why, match.option_for(request, place))
        entry.notes["rule"] = ruling.rule
        if ruling.is_allowed is False:
            subject, allow = self._subject(request), ruling.allow
            allow = allow and re.sub(r"\[secret \w+\]", "*", office.words(allow))
            is_let = await office.outside.deny(
                "request", subject, ruling.rule or "", allow, self.pid
            )
            if unfit or not is_let:
                hint = f" The user can allow it with: {allow}" if allow else ""
                why = office.words(ruling.why).rstrip(".")
                entry.notes["denied"] = True
                return await exchange.answer(403, f"the sandbox blocked {subject}: {why}.{hint}")
            entry.notes["rule"] = "--ask"
        if self.route.secrets:
            secrets.move_to_header(request, place.target.host)
        if not (office.tokens and await office.tokens.serve(exchange, entry, place)):
            await exchange.relay()

    async def _judged(self, judge: Judge, exchange: Exchange, entry: HarEntry) -> Ruling:
        request, office = entry.request, self.office
        headers = secrets.redacted(request.headers, office.redactions)
        if len(request.target) + sum(len(a) + len(b) for a, b in headers) > limits.JUDGE_HEAD:
            why = f"the request's head is over {limits.JUDGE_HEAD >> 10} KiB"
            verdict, is_cached = Verdict(False, why, is_failure=True), False
        else:
            await exchange.peek(limits.JUDGE_BODY, limits.JUDGE_BODY_SECONDS)
            body, is_all = entry.sent.shown(request.headers, office.redactions, limits.JUDGE_BODY)
            shown: dict[str, object] = {
                "method": office.words(request.method),
                "url": entry.origin + office.redactions.whole(request.target).decode(),
                "headers": [f"{a.decode('latin-1')}: {b.decode('latin-1')}" for a, b in headers],
            }
            if (words := har.as_text(body, is_all)) is None:
                shown["body_in_base64"] = base64.b64encode(body).decode()
            else:
                shown["body"] = words
            verdict, is_cached = await judge.ask(shown | {"body_is_complete": is_all})
        word = "error" if verdict.is_failure else "allow" if verdict.is_allowed else "deny"
        details = {"verdict": word, "reason": office.words(verdict.reason), "cached": is_cached}
        office.outside.log("judge", **self._named(entry), **details, pid=self.pid)
        why = "the judge gave no verdict" if verdict.is_failure else "the judge denied it"
        option = match.option_for(request, self.route.place)
        return Ruling(verdict.is_allowed, "--judge", f"{why}: {verdict.reason}", option)

    def _url(self, target: bytes) -> str:
        return self.route.place.origin + self.office.words(target if target[:1] == b"/" else b"")

    def _subject(self, request: HttpRequest) -> str:
        return f"{self.office.words(request.method)} {self._url(request.target.partition(b'?')[0])}"

    def _named(self, entry: HarEntry) -> dict[str, str]:
        request = entry.request
        return {"method": self.office.words(request.method), "url": self._url(request.target)}

    def _log(self, entry: HarEntry) -> None:
        details = {"status": entry.response.status or None, **entry.notes, "pid": self.pid}
        self.office.outside.log("request", **self._named(entry), **details)

    def explain_failure(self, error: FailedError) -> str:
        """Logs a request that could not be read, and returns the words for the guest."""
        self.log_failure(error.status, str(error))
        return self.office.words(str(error))

    def log_failure(self, status: int | None, why: str) -> None:
        """Of a connection that brought no request that could be read."""
        url, error = self.route.place.origin, self.office.words(why)
        details = {"status": status, "rule": None, "error": error, "pid": self.pid}
        self.office.outside.log("request", method=None, url=url, **details)
