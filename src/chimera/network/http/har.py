"""Keeps inspected traffic in a HAR 1.2 file, which is whole JSON after every entry."""

import base64
import datetime
import json
import os
import re
import stat
import time
from contextlib import suppress
from urllib.parse import parse_qsl

from chimera import errors, text
from chimera.errors import SetupError, UsageError
from chimera.linux import dirfd
from chimera.network.http import codings, limits, secrets
from chimera.network.http.messages import Headers, HttpRequest, HttpResponse, value_of
from chimera.network.http.secrets import Substitutions

_START = b'{"log":{"version":"1.2","creator":{"name":"Chimera","version":"1"},"entries":['
_END = b"\n]}}\n"
_NOTE = b'\n],"comment":"%d more requests are left out, for lack of room"}}\n'


class CapturedBody:
    """The start of a body and its whole size, for the record and the judge."""

    def __init__(self) -> None:
        self.start, self.size, self.is_over = b"", 0, False

    def add(self, data: bytes) -> None:
        self.size += len(data)
        if len(self.start) < limits.RECORDED_BODY:
            self.start += data[: limits.RECORDED_BODY - len(self.start)]

    def shown(
        self, headers: Headers, substitutions: Substitutions, limit: int
    ) -> tuple[bytes, bool]:
        """Its start, decoded and without secrets, and whether that is all of it."""
        try:
            data, is_all = codings.start_of(self.start, headers, limit)
        except ValueError:
            return b"", False
        is_all = is_all and self.is_over and self.size == len(self.start)
        return substitutions.split(data, is_last=is_all)[0], is_all


class HarEntry:
    """A request as the guest sent it, and the response as the guest got it."""

    def __init__(self, request: HttpRequest, origin: str) -> None:
        self.request, self.origin = request, origin
        self.response = HttpResponse(0, [], False)
        self.sent, self.received = CapturedBody(), CapturedBody()
        self.sent.is_over = not request.has_body
        self.notes: dict[str, object] = {}
        self.began, self.answered = time.time(), 0.0

    def document(self, substitutions: Substitutions) -> dict[str, object]:
        request, response, now = self.request, self.response, time.time()
        target = substitutions.whole(request.target).decode("latin-1")
        query = parse_qsl(target.partition("?")[2], keep_blank_values=True)
        host = [(b"Host", request.authority or b"")]
        asked = _message(request.version, host + request.headers, self.sent, substitutions) | {
            "method": substitutions.whole(request.method).decode("latin-1"),
            "url": self.origin + target,
            "queryString": [{"name": name, "value": value} for name, value in query],
        }
        if request.has_body:
            asked["postData"] = _content(self.sent, request.headers, substitutions, "_encoding")
        location = substitutions.whole(value_of(response.headers, b"location") or b"")
        content = _content(self.received, response.headers, substitutions, "encoding")
        answer = _message(response.version, response.headers, self.received, substitutions) | {
            "status": response.status,
            "statusText": substitutions.whole(response.reason).decode("latin-1"),
            "content": {"size": self.received.size, **content},
            "redirectURL": location.decode("latin-1"),
        }
        answered = self.answered or now
        wait, receive = (
            round(max(s, 0) * 1000, 3) for s in (answered - self.began, now - answered)
        )
        began = datetime.datetime.fromtimestamp(self.began, datetime.UTC)
        return {
            "startedDateTime": began.isoformat(timespec="milliseconds"),
            "time": round(wait + receive, 3),
            "request": asked,
            "response": answer,
            "cache": {},
            "timings": {"send": 0, "wait": wait, "receive": receive},
            **{f"_{name}": value for name, value in self.notes.items()},
        }


def _message(
    version: str, headers: Headers, body: CapturedBody, substitutions: Substitutions
) -> dict[str, object]:
    fields = [
        {"name": name.decode("latin-1"), "value": value.decode("latin-1")}
        for name, value in secrets.redacted(headers, substitutions)
    ]
    sizes = {"headersSize": -1, "bodySize": body.size}
    return {"httpVersion": version, "cookies": [], "headers": fields, **sizes}


def _content(
    body: CapturedBody, headers: Headers, substitutions: Substitutions, encoding: str
) -> dict[str, object]:
    kind = substitutions.whole(value_of(headers, b"content-type") or b"").decode("latin-1")
    data, is_all = body.shown(headers, substitutions, limits.RECORDED_BODY)
    found: dict[str, object] = {"mimeType": kind}
    if (message := as_text(data, is_all)) is None:
        found |= {"text": base64.b64encode(data).decode(), encoding: "base64"}
    else:
        found["text"] = message
    if body.size and not is_all:
        found["comment"] = "only the start is kept" if data else "it could not be decoded"
    return found


def as_text(data: bytes, is_all: bool) -> str | None:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        is_cut = not is_all and error.reason == "unexpected end of data"
        return data[: error.start].decode() if is_cut else None


class HarRecorder:
    """Appends finished requests to the file of --record."""

    def __init__(self, path: bytes, substitutions: Substitutions) -> None:
        self._substitutions = substitutions
        self._unfinished: dict[HarEntry, None] = {}
        self._size, self._left_out = len(_START), 0
        try:
            self._fd = _create(path)
        except OSError as error:
            doing = f"write {text.show(path)}"
            raise SetupError(errors.explain(error, doing, "give --record another path")) from None

    def begin(self, entry: HarEntry) -> None:
        self._unfinished[entry] = None

    def finish(self, entry: HarEntry) -> None:
        if self._unfinished.pop(entry, True) or self._fd < 0:
            return
        if not self._left_out:
            line = b",\n" if self._size > len(_START) else b"\n"
            line += json.dumps(entry.document(self._substitutions), separators=(",", ":")).encode()
            if self._size + len(line) <= limits.RECORD and self._write_at_end(line + _END):
                self._size += len(line)
                return
        self._left_out += 1
        for end in (_NOTE % self._left_out, _END):  # On a full disk, only the second may fit.
            if self._write_at_end(end):
                with suppress(OSError):
                    os.ftruncate(self._fd, self._size + len(end))
                return

    def _write_at_end(self, data: bytes) -> bool:
        try:
            return os.pwrite(self._fd, data, self._size) == len(data)
        except OSError:
            return False

    def close(self) -> None:
        for entry in list(self._unfinished):
            self.finish(entry)
        if self._fd >= 0:
            os.close(self._fd)
            self._fd = -1


def _create(path: bytes) -> int:
    """An earlier guest may have left a link there, so nothing that exists is written to."""
    above, name = os.path.split(path)
    directory = os.open(above or b".", os.O_PATH | os.O_DIRECTORY)
    draft = b".chimera-%b.har" % os.urandom(8).hex().encode()
    try:
        if not _may_replace(directory, name or b"."):
            raise UsageError(
                f"--record would replace {text.show(path)}, which is not a HAR file; "
                "remove it or give another path"
            )
        fd = os.open(draft, dirfd.CREATE, 0o600, dir_fd=directory)
        try:
            dirfd.write_all(fd, _START + _END)
            os.rename(draft, name, src_dir_fd=directory, dst_dir_fd=directory)
        except OSError:
            os.close(fd)
            os.unlink(draft, dir_fd=directory)
            raise
        return fd
    finally:
        os.close(directory)


def _may_replace(directory: int, name: bytes) -> bool:
    try:
        if not stat.S_ISREG(os.stat(name, dir_fd=directory, follow_symlinks=False).st_mode):
            return False
    except FileNotFoundError:
        return True
    with open(os.open(name, dirfd.READ, dir_fd=directory), "rb") as file:
        return bool(re.match(rb'\Z|\s*\{\s*"log"\s*:', file.read(256)))
