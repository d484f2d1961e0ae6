"""Reads a workspace's events log, which may be large, still growing, or from someone else."""

import json
import os
import stat
from collections.abc import Iterable, Iterator
from typing import Any, Self

from chimera import errors, events, jsontext, text
from chimera.errors import UsageError, WorkspaceError
from chimera.workspace.store import WorkspaceDir

_CHUNK = 1 << 16
# No event that Chimera writes is nearly this long.
_MAX_LINE = 1 << 20


def read(workspace: WorkspaceDir, kinds: Iterable[str] | None = None) -> Iterator[dict[str, Any]]:
    """The events so far, oldest first. `workspace` must stay open until the first is taken."""
    return _read_all(EventReader(workspace, kinds))


def _read_all(reader: "EventReader") -> Iterator[dict[str, Any]]:
    with reader:
        yield from reader.more()


class EventReader:
    """Follows the log. It skips lines that are no events, and waits for a last line to be whole."""

    def __init__(self, workspace: WorkspaceDir, kinds: Iterable[str] | None = None) -> None:
        self._workspace, self._kinds = workspace, _checked(kinds)
        self._fd: int | None = None
        self._partial = b""
        self._is_overlong = False
        self.damaged = 0
        """How many lines were passed over."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._fd is not None:
            os.close(self._fd)

    def more(self) -> Iterator[dict[str, Any]]:
        """What has been written since the last call. Drops of a wanted kind are wanted too."""
        for line in self._lines():
            event = _parse(line)
            if event is None:
                self.damaged += 1
            elif self._kinds is None or event["kind"] in self._kinds:
                yield event
            elif event["kind"] == "dropped" and event.get("of") in self._kinds:
                yield event

    def _lines(self) -> Iterator[bytes]:
        if self._fd is None:
            self._fd = self._open()
        while self._fd is not None and (chunk := os.read(self._fd, _CHUNK)):
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            if lines and self._is_overlong:
                lines[0], self._is_overlong = b"?", False
            if len(self._partial) > _MAX_LINE:
                self._partial, self._is_overlong = b"", True
            yield from filter(None, lines)

    def _open(self) -> int | None:
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        try:
            fd = os.open(events.FILE, flags, dir_fd=self._workspace.fd)
        except FileNotFoundError:
            return None
        except OSError as error:
            doing = f"read the events of workspace {self._workspace.id}"
            raise WorkspaceError(errors.explain(error, doing)) from None
        if not stat.S_ISREG(os.fstat(fd).st_mode):
            os.close(fd)
            raise self._workspace.damaged("events log", "it is no regular file")
        return fd


def _checked(kinds: Iterable[str] | None) -> tuple[str, ...] | None:
    if kinds is None:
        return None
    wanted = (kinds,) if isinstance(kinds, str) else tuple(kinds)
    for kind in wanted:
        if kind not in events.KINDS:
            raise UsageError(
                f"there is no kind of event {text.quote(str(kind))}; "
                f"the kinds are {', '.join(events.KINDS)}"
            )
    return wanted


_DECODER = json.JSONDecoder(parse_float=jsontext.finite, parse_constant=jsontext.finite)


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        event = _DECODER.decode(line.decode())
    except (ValueError, RecursionError):
        return None
    if not isinstance(event, dict) or not isinstance(event.get("kind"), str):
        return None
    return event if type(event.get("time")) in (int, float) else None
