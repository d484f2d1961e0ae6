"""Decides what becomes of a guest that has tried something which is refused, and logs that."""

from collections.abc import Callable
from typing import NamedTuple

from chimera import text
from chimera.engines.protocol import DeniedSyscall
from chimera.events import EventLog
from chimera.isolation.spec import SandboxSpec
from chimera.supervisor import asking
from chimera.supervisor.asking import Denial, QuestionQueue, Waiter

_MAX_COUNTED, _MAX_SHOWN = 512, 8
_PHRASES = {
    "call": "the system call {}",
    "exec": "running {}",
    "path": "opening {}",
    "host": "a connection to {}",
    "request": "the request {}",
    "socket": "the host's socket {}",
}
# Node tries this at every start, and does without.
_ROUTINE = ("call", "io_uring_setup")


class Refusal(NamedTuple):
    """What was refused, by which rule, and how to allow it."""

    kind: str
    """A key of _PHRASES. It names the event's field that holds the subject."""
    subject: str
    rule: str
    """`default`, or the option that refuses it."""
    allow: str | None = None
    """The option or command that would allow it."""


def describe(kind: str, subject: str) -> str:
    return _PHRASES.get(kind, "{}").format(text.show(subject))


class DenialLog:
    """Writes the events of denials, and counts them for the summary at a command's end."""

    def __init__(self, events: EventLog, workspace_id: str) -> None:
        self._events, self._id = events, workspace_id
        self._counts: dict[tuple[str, str], tuple[Refusal, int]] = {}
        """The latest comes last."""
        self._total = 0
        self._warnings: dict[bool, list[str]] = {}

    def add(self, refusal: Refusal, pid: int | None, **more: str) -> None:
        details = {refusal.kind: refusal.subject, "rule": refusal.rule, "allow": refusal.allow}
        self._events.write("denied", **details, pid=pid, **more)
        key = (refusal.kind, refusal.subject)
        self._counts[key] = (refusal, self._counts.pop(key, (refusal, 0))[1] + 1)
        if len(self._counts) > _MAX_COUNTED:
            del self._counts[next(iter(self._counts))]
        self._total += 1
        self._warnings.clear()

    def warnings(self, *, failed: bool) -> list[str]:
        """A line stays the same until what it counts happens again."""
        if failed not in self._warnings:
            self._warnings[failed] = self._sum_up(failed=failed)
        return self._warnings[failed]

    def _sum_up(self, *, failed: bool) -> list[str]:
        lines, forbidden = [], {}
        for key, (refusal, count) in self._counts.items():
            if refusal.kind == "call" and refusal.rule == "default" and not refusal.allow:
                if key != _ROUTINE:
                    forbidden[refusal.subject] = count
                    continue
            lines.append((key, f"denied {describe(*key)} {_times(count)}; {_hint(refusal)}"))
        # Programs try a socket such as D-Bus's in passing, too.
        wanted = [line for key, line in lines if failed or (key != _ROUTINE and key[0] != "socket")]
        shown = wanted[-_MAX_SHOWN:]
        if forbidden:
            what = f"system call{'s' if len(forbidden) > 1 else ''} {text.some(sorted(forbidden))}"
            shown.append(
                f"denied the {what} {_times(sum(forbidden.values()))}; no option allows that"
            )
        if len(wanted) > _MAX_SHOWN:
            listing = f"chimera events {self._id} --kind denied"
            shown.append(f"{text.count(self._total, 'denial')} in all; see `{listing}`")
        return shown


def _times(count: int) -> str:
    return "once" if count == 1 else f"{count:,} times"


def _hint(refusal: Refusal) -> str:
    if refusal.allow:
        return f"`{refusal.allow}` allows it"
    return "no option allows that" if refusal.rule == "default" else f"{refusal.rule} refuses it"


class DenialHandler:
    """Applies --on-deny: refuses, asks the user, or kills the sandbox."""

    def __init__(
        self,
        spec: SandboxSpec,
        events: EventLog,
        workspace_id: str,
        *,
        ask: asking.Ask,
        kill: Callable[[], None],
        process_name: Callable[[int], str | None],
    ) -> None:
        self._spec, self._events, self.workspace_id = spec, events, workspace_id
        self._ask, self._kill, self._process_name = ask, kill, process_name
        self._denials = DenialLog(events, workspace_id)
        self._questions: QuestionQueue | None = None
        self._killed: list[str] = []

    def warnings(self, *, failed: bool) -> list[str]:
        return self._denials.warnings(failed=failed) + self._killed

    def refuse_call(self, call: DeniedSyscall) -> None:
        if call.name in self._spec.policy.deny_syscall:
            refusal = Refusal("call", call.name, "--deny-syscall")
        else:
            allow = f"--allow-syscall {call.name}" if call.can_allow else None
            refusal = Refusal("call", call.name, "default", allow)
        self.refuse(refusal, call.pid, call.settle, call.is_waiting if call.can_allow else None)

    def refuse(
        self,
        refusal: Refusal,
        pid: int | None,
        settle: Callable[[bool], None],
        is_waiting: Callable[[], bool] | None = None,
        *,
        is_routine: bool = False,
    ) -> None:
        """`settle` gets whether to let it go ahead. Only with `is_waiting` is the user asked.

        Ordinary programs try what `is_routine`, so that never kills.
        """
        # Node tries this at every start, and does without it.
        is_probe = (refusal.subject, refusal.rule) == ("io_uring_setup", "default")
        on_deny = None if is_probe else self._spec.policy.on_deny
        on_deny = None if is_routine and on_deny == "kill" else on_deny

        def conclude(answer: str) -> None:
            is_allowed = answer in (asking.ONCE, asking.ALWAYS)
            if not is_allowed:
                self._denials.add(refusal, pid)
            if answer == asking.KILL and not self._killed:
                why = "as --on-deny kill says" if on_deny == "kill" else "as you chose"
                what = describe(refusal.kind, refusal.subject)
                self._killed = [f"killed the sandbox for {what}, {why}"]
                self._kill()
            settle(is_allowed)

        if on_deny != "ask" or is_waiting is None:
            conclude(asking.KILL if on_deny == "kill" else asking.NO)
            return
        self._questions = self._questions or QuestionQueue(self._ask, self._granted)
        program = self._process_name(pid) if pid else None
        denial = Denial(refusal.kind, refusal.subject, program or "")
        self._questions.put(Waiter(denial, is_waiting, conclude))

    def _granted(self, denial: Denial, answer: str) -> None:
        self._events.write("allowed", **{denial.kind: denial.subject}, answer=answer)

    def refuse_exec(self, pid: int | None, program: bytes) -> None:
        is_named = not program.endswith(b" (deleted)")
        allow = f"--allow-exec {text.quote(program)}" if is_named else None
        refusal = Refusal("exec", text.decode(program), "--allow-exec", allow)
        self.refuse(refusal, pid, lambda _: None)

    def notice_hidden(self, pid: int, cover: bytes, *, is_live: bool, **more: str) -> None:
        """Ordinary tools try such paths, and not every engine sees it, so this never kills."""
        hidden, quoted = self._spec.hidden, text.quote(cover)
        if is_live:
            rule, allow = "policy deny", f"chimera policy allow {self.workspace_id} --path {quoted}"
        elif cover in hidden.state:
            return
        elif cover in hidden.credentials and cover not in self._spec.policy.hide:
            rule, allow = "default", f"--show {quoted}"
        else:
            rule, allow = "--hide", None
        self._denials.add(Refusal("path", text.decode(cover), rule, allow), pid, **more)

    def notice_shadow_file(self, pid: int, path: bytes, **more: str) -> None:
        self._denials.add(Refusal("path", text.decode(path), "--guard"), pid, **more)

    def notice_socket(self, pid: int, path: bytes) -> None:
        refusal = Refusal("socket", text.decode(path), "default", f"--socket {text.quote(path)}")
        self._denials.add(refusal, pid)

    def close(self) -> None:
        if self._questions:
            self._questions.close()
