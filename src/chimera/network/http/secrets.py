"""Puts real values in the place of placeholders, and the other way round. It does no I/O.

In a stream, only bytes that could start a value are held back, and a few of those are released
after a pause. So a server that streams its input back lets a guest guess a value byte by byte.
"""

import base64
import binascii
import html
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import quote, quote_plus

from chimera import text
from chimera.errors import UsageError
from chimera.network.http import limits, messages
from chimera.network.http.messages import Headers, HttpRequest
from chimera.policy.hosts import Target
from chimera.policy.requests import SecretRule

_GOOGLE = ("generativelanguage.googleapis.com", "aiplatform.googleapis.com")
_GOOGLE_HEADER = b"x-goog-api-key"
_GOOGLE_KEY = re.compile(rb"key=(chimera-[0-9a-f]+)")
_MIN_BASE64 = 8  # Anything shorter would turn up by chance.
_CREDENTIAL = re.compile(
    rb"auth(?!or$)|cookie|token|secret|passw|session|signature|(?<!ket)[-_i]key"
)


@dataclass(frozen=True, slots=True, repr=False)
class Secret:
    """A real value, its placeholder, and the hosts that may get it."""

    rule: SecretRule
    placeholder: bytes
    value: bytes

    def __post_init__(self) -> None:
        if not self.value or re.search(rb"[\0-\x1f\x7f]|\A | \Z", self.value):
            raise UsageError(
                f"--secret {self.rule}: the value is empty, or has a line end, a control character "
                "or a blank at one end, so no header can carry it; correct the variable"
            )

    def may_go(self, target: Target, tls: bool) -> bool:
        host = self.rule.host
        return host.covers(target) and (tls or (host.is_local and host.ports is not None))


def _encodings(value: bytes) -> list[bytes]:
    """As servers write a value into URLs, JSON and HTML, and in the midst of base64."""
    word = text.decode(value)
    in_urls = [quote(value, ""), quote(value), quote_plus(value), quote(value, "!*'()")]
    in_urls += [re.sub("%..", lambda found: found[0].lower(), each) for each in in_urls]
    in_json = json.dumps(word)[1:-1]
    others = [in_json, in_json.replace("/", "\\/"), json.dumps(value.decode("latin-1"))[1:-1]]
    for special, digits in (("<>&", "04x"), ("<>&='", "04x"), ("<>&+'`", "04X")):  # Go, Gson, .NET
        others.append("".join(f"\\u{ord(c):{digits}}" if c in special else c for c in in_json))
    others += [json.dumps(word, ensure_ascii=False)[1:-1], html.escape(word)]
    found = [value, *map(text.encode, in_urls + others)]
    for shift in range(3):
        # Only the characters that do not depend on what is around it.
        start, end = (0, 2, 3)[shift], (shift + len(value)) * 4 // 3
        core = base64.b64encode(bytes(shift) + value)[start:end]
        if len(core) < _MIN_BASE64:
            core = b""
        found += [core, core.translate(bytes.maketrans(b"+/", b"-_"))]
    return found


class Substitutions:
    """Replaces each of some byte strings, leftmost and then longest first."""

    def __init__(self, pairs: Mapping[bytes, bytes]) -> None:
        self.pairs = pairs
        self.keeps_length = all(len(old) == len(new) for old, new in pairs.items())

    def whole(self, data: bytes) -> bytes:
        return self.split(data, is_last=True)[0]

    def headers(self, headers: Headers) -> Headers:
        return [(self.whole(name), self.whole(value)) for name, value in headers]

    def split(self, data: bytes, *, is_last: bool = False) -> tuple[bytes, bytes]:
        """The part that is done, and an end that may be the start of a string to replace."""
        hits = []
        for old in self.pairs:
            offset = data.find(old)
            while offset >= 0:
                hits.append((offset, -len(old), old))
                offset = data.find(old, offset + 1)
        done, pieces = 0, []
        held = len(data) if is_last else self._partial_match(data, 0)
        for offset, _, old in sorted(hits):
            if done <= offset < held:
                pieces += [data[done:offset], self.pairs[old]]
                if (done := offset + len(old)) > held:
                    held = self._partial_match(data, done)
        return b"".join([*pieces, data[done:held]]), data[held:]

    def _partial_match(self, data: bytes, start: int) -> int:
        first = len(data)
        for old in self.pairs:
            offset = max(start, len(data) - len(old) + 1) - 1
            while (offset := data.find(old[0], offset + 1, first)) >= 0:
                if old.startswith(data[offset:]):
                    first = offset
        return first


class Scrubber:
    """`Substitutions` for bytes that come in pieces."""

    def __init__(self, substitutions: Substitutions) -> None:
        self._substitutions, self._held = substitutions, b""
        self._given = 0
        """How many of the held bytes have been released."""
        self._limit = min(limits.RELEASED, min(map(len, substitutions.pairs)) // 6)

    def feed(self, data: bytes, *, is_last: bool = False) -> bytes:
        done, self._held = self._substitutions.split(self._held + data, is_last=is_last)
        given, self._given = self._given, max(self._given - len(done), 0)
        return done[given:]

    @property
    def can_release(self) -> bool:
        return self._given < len(self._held) <= self._limit

    def release(self) -> bytes:
        """The few bytes that are held. Should a secret follow after all, its rest is replaced."""
        given, self._given = self._given, len(self._held)
        return self._held[given:]


def echoes(secrets: Iterable[Secret]) -> Substitutions:
    """From real values to placeholders."""
    pairs: dict[bytes, bytes] = {}
    for each in secrets:
        for old, new in zip(_encodings(each.value), _encodings(each.placeholder), strict=True):
            if old:
                pairs.setdefault(old, new)
    return Substitutions(pairs)


def redactions(secrets: Sequence[Secret]) -> Substitutions:
    """From real values and placeholders to the names of their variables."""
    return Substitutions(
        {
            old: b"[secret %b]" % each.rule.name.encode()
            for each in secrets
            for old in (*_encodings(each.value), *_encodings(each.placeholder))
            if old
        }
    )


def redacted(headers: Headers, substitutions: Substitutions) -> Headers:
    """Also without the credentials that are the guest's own, as far as their names tell."""
    return [
        (name, b"[redacted, %d bytes]" % len(value) if _CREDENTIAL.search(name.lower()) else value)
        for name, value in substitutions.headers(headers)
    ]


def reveal(
    headers: Headers, secrets: Sequence[Secret]
) -> tuple[Headers, list[str], dict[bytes, bytes]]:
    """Headers with the real values, the names of those, and the way back for Basic credentials."""
    substitutions = Substitutions({each.placeholder: each.value for each in secrets})
    result, seen, back = [], [], {}
    for name, value in headers:
        seen.append(value)
        new = substitutions.whole(value)
        if value[:6].lower() == b"basic " and (plain := _from_base64(value[6:].strip())):
            seen.append(plain)
            if (filled := substitutions.whole(plain)) != plain:
                new = value[:6] + base64.b64encode(filled)
                back[new[6:]] = base64.b64encode(plain)
        result.append((name, new))
    used = {each.rule.name for each in secrets if any(each.placeholder in one for one in seen)}
    return result, sorted(used), back


def _from_base64(word: bytes) -> bytes:
    try:
        return base64.b64decode(word + b"=" * (-len(word) % 4), validate=True)
    except binascii.Error:
        return b""


def move_to_header(request: HttpRequest, host: str) -> None:
    """Moves a placeholder from the URL to a header, where an API takes its key in either.

    No secret is put into a URL, which servers log and repeat. aider sends Gemini's key in one.
    """
    path, _, query = request.target.partition(b"?")
    if host not in _GOOGLE and not re.search(rb"/models/[^/]+:\w+\Z", path):
        return
    parameters = query.split(b"&")
    if found := next(filter(None, map(_GOOGLE_KEY.fullmatch, parameters)), None):
        rest = b"&".join(each for each in parameters if each != found[0])
        request.target = path + b"?" + rest if rest else path
        request.headers = messages.without(request.headers, (_GOOGLE_HEADER,))
        request.headers.append((_GOOGLE_HEADER, found[1]))
