"""Logs denials, and keeps the count of them for the exit summary."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from chimera import text

if TYPE_CHECKING:
    from chimera.events import EventLog

_MOST_COUNTED, _MOST_SHOWN = 512, 8
_SPELLED = {
    **{"call": "the system call {}", "exec": "running {}", "path": "opening {}"},
    **{"host": "a connection to {}", "request": "the request {}", "socket": "the host's socket {}"},
}
# Node tries this at every start, and does without.
_ROUTINE = ("call", "io_uring_setup")


class Refusal(NamedTuple):
    kind: str
    """A key of _SPELLED. It names the event's field that holds the subject."""
    subject: str
    rule: str
    """`default`, or the option that refuses it."""
    allow: str | None = None
    """The option or command that would allow it."""


def describe(kind: str, subject: str) -> str:
    return _SPELLED.get(kind, "{}").format(text.show(subject))


class Denials:
    def __init__(self, events: EventLog, workspace_id: str) -> None:
        self._events, self._id = events, workspace_id
        self._counts: dict[tuple[str, str], tuple[Refusal, int]] = {}
        """The latest comes last."""
        self._total = 0
        self._remarks: dict[bool, list[str]] = {}

    def add(self, refusal: Refusal, pid: int | None, **more: str) -> None:
        details = {refusal.kind: refusal.subject, "rule": refusal.rule, "allow": refusal.allow}
        self._events.write("denied", **details, pid=pid, **more)
        key = (refusal.kind, refusal.subject)
        self._counts[key] = (refusal, self._counts.pop(key, (refusal, 0))[1] + 1)
        if len(self._counts) > _MOST_COUNTED:
            del self._counts[next(iter(self._counts))]
        self._total += 1
        self._remarks.clear()

    def remarks(self, *, failed: bool) -> list[str]:
        """A line stays the same until what it counts happens again."""
        if failed not in self._remarks:
            self._remarks[failed] = self._sum_up(failed=failed)
        return self._remarks[failed]

    def _sum_up(self, *, failed: bool) -> list[str]:
        lines, barred = [], {}
        for key, (refusal, count) in self._counts.items():
            if refusal.kind == "call" and refusal.rule == "default" and not refusal.allow:
                if key != _ROUTINE:
                    barred[refusal.subject] = count
                    continue
            lines.append((key, f"denied {describe(*key)} {_times(count)}; {_way_out(refusal)}"))
        # Programs try a socket such as D-Bus's in passing, too.
        told = [line for key, line in lines if failed or (key != _ROUTINE and key[0] != "socket")]
        shown = told[-_MOST_SHOWN:]
        if barred:
            what = f"system call{'s' * (len(barred) > 1)} {text.some(sorted(barred))}"
            shown.append(f"denied the {what} {_times(sum(barred.values()))}; no option allows that")
        if len(told) > _MOST_SHOWN:
            listing = f"chimera events {self._id} --kind denied"
            shown.append(f"{text.count(self._total, 'denial')} in all; see `{listing}`")
        return shown


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _way_out(refusal: Refusal) -> str:
    if refusal.allow:
        return f"`{refusal.allow}` allows it"
    return "no option allows that" if refusal.rule == "default" else f"{refusal.rule} refuses it"
